//! Capture: what is kept, what never is, and for how long.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::tokens::{call, issue};
use crate::support::*;

const CAPTURED: &str = "\n[profile.watched]\nextends = 'default'\ncapture = true\nallow = ['*.test']\ndeny = ['closed.test']";

fn config(more: &str) -> String {
    format!("{}{CAPTURED}\n{more}", Office::CONFIG)
}

async fn export(postern: &Postern, session: &Session) -> Value {
    let har = postern.cli(&["session", "export", &session.id]).await.ok();
    serde_json::from_str::<Value>(&har).unwrap()["log"].take()
}

async fn entries(postern: &Postern, session: &Session, count: usize) -> Vec<Value> {
    eventually(&format!("{count} entries"), async || {
        let entries = export(postern, session).await["entries"].as_array().unwrap().clone();
        Some(entries).filter(|it| it.len() == count)
    })
    .await
}

/// Text that does not compress to less than half.
fn noise(length: usize) -> String {
    let bytes = std::iter::repeat_with(postern::domain::random_bytes::<1024>);
    bytes.take(length / 2048).map(hex::encode).collect()
}

#[test]
fn only_a_session_or_profile_that_asks_is_captured() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let mut postern = world.postern(&config("")).await;
        let plain = postern.session(json!({ "profile": "default" })).await;
        postern.fetch(&plain, "https://open.test/before").await.expect(200);
        let nothing = postern.cli(&["session", "export", &plain.id]).await;
        assert!(nothing.stderr.contains("nothing of") && nothing.stdout.contains("\"entries\":[]"));
        assert!(!postern.ca_path().with_file_name("captures.db").exists());

        for (flag, path) in [("--capture", "during"), ("--capture=false", "after")] {
            postern.cli(&["session", "update", &plain.id, flag]).await.ok();
            postern.fetch(&plain, &format!("https://open.test/{path}")).await.expect(200);
        }
        let watched = postern.session(json!({ "profile": "watched" })).await;
        postern.cli(&["session", "update", &watched.id, "--capture=false"]).await.ok();
        postern.ask_model(&watched, "test-model").await.expect(200);
        postern.fetch(&watched, "https://closed.test/no?a=1").await.expect(403);
        postern.restart().await;

        let [during] = entries(&postern, &plain, 1).await.try_into().unwrap();
        assert_eq!(during["request"]["url"], "https://open.test/during");
        let [call, refused] = entries(&postern, &watched, 2).await.try_into().unwrap();
        assert!(call["request"]["postData"]["text"].as_str().unwrap().contains("hello"));
        assert!(call["response"]["content"]["text"].as_str().unwrap().contains("output_tokens"));
        assert_eq!(call["_postern"], postern.audited(json!({ "model": "test-model" })).await);
        let timing = |name: &str| call["timings"][name].as_f64().unwrap().max(0.0);
        let sum: f64 =
            ["blocked", "dns", "connect", "send", "wait", "receive"].map(timing).iter().sum();
        assert!((sum - call["time"].as_f64().unwrap()).abs() < 0.01, "{call}");
        assert_eq!(refused["response"]["status"], 403);
        assert_eq!(refused["request"]["queryString"], json!([{ "name": "a", "value": "1" }]));
        let read = postern.events(&format!("session={}", watched.id)).await;
        assert!(read.iter().any(|event| event["type"] == "session.capture_read"));
    });
}

#[test]
fn no_secret_token_or_presigned_url_is_kept() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let gzip = |text: &[u8]| {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(text).unwrap();
            encoder.finish().unwrap()
        };
        let mirror = move |seen: &Seen| {
            let location = "https://b.test/k?X-Amz-Signature=canary1&X-Amz-Expires=60";
            let headers = [
                ("content-encoding", "gzip"),
                ("set-cookie", "id=canary2"),
                ("location", location),
            ];
            respond(201, &headers, gzip(&seen.body))
        };
        world.origin(&["mirror.test"], mirror).await;
        let postern = world.postern(&config("")).await;
        let other = postern.session(json!({ "profile": "default" })).await;
        let session = postern.session(json!({ "profile": "watched" })).await;
        let (token, client) = (&session.token, postern.client(Way::Connect).session(&session));

        let login = STANDARD.encode(format!("x:{token}"));
        // No request has needed the service's key yet.
        let url = "https://s3.test/k?X-Amz-Credential=canary3&X-Amz-Signature=canary4";
        let text = format!("kept {token} {login} {} {} {url}", other.token, Office::KEY);
        let line =
            format!("POST https://mirror.test/{token}?api_key=canary5&sig=canary6&q={token}");
        let headers =
            [("authorization", "Bearer canary7"), ("cookie", "canary8"), ("x-note", token)];
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for body in [text.clone().into_bytes(), gzip(text.as_bytes()), utf16] {
            client.send(request(&line, &headers, body)).await.expect(201);
        }

        let entries = entries(&postern, &session, 3).await;
        let all = Value::from(entries.clone()).to_string().replace("\\u0000", "");
        for secret in ["canary", &token[4..20], &token[40..68], &other.token[4..20], &login[16..48]]
        {
            assert!(!all.contains(secret), "{secret} is in {all}");
        }
        let response = &entries[0]["response"]["content"]["text"];
        assert!(response.as_str().unwrap().starts_with("kept pst_****"), "{response}");
        for binary in &entries[1..] {
            assert_eq!(binary["request"]["postData"]["text"], "");
        }
    });
}

#[test]
fn a_body_a_session_and_the_whole_each_have_a_limit() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let sink = world.origin(&["sink.test"], ok).await;
        let limits =
            "[captures]\nmax_body = '1 MiB'\nmax_session_size = '1 MiB'\nmax_size = '2 MiB'";
        let postern = world.postern(&config(limits)).await;
        let (body, mut sessions) = (noise(3 << 20), Vec::new());
        for _ in 0..2 {
            let session = postern.session(json!({ "profile": "watched" })).await;
            let client = postern.client(Way::Connect).session(&session);
            for _ in 0..4 {
                client.send(request("PUT https://sink.test/", &[], body.clone())).await.expect(200);
                assert_eq!(sink.last().body.len(), body.len());
            }
            eventually("two to be skipped", async || {
                export(&postern, &session).await["_skipped"] == 2
            })
            .await;
            sessions.push(session);
        }
        let sent = &entries(&postern, &sessions[1], 2).await[0]["request"];
        assert_eq!(
            (&sent["bodySize"], &sent["postData"]["_truncated"]),
            (&json!(3 << 20), &json!(true))
        );
        assert!(sent["postData"]["text"] == body[..1 << 20]);
        let first = export(&postern, &sessions[0]).await;
        assert!(first["entries"].as_array().unwrap().len() < 2, "the oldest is still there");
        assert_eq!(postern.metric("postern_captures_total", &[("result", "skipped")]).await, 4.0);
    });
}

#[test]
fn a_body_that_expands_without_end_or_is_never_read_is_marked() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let postern = world.postern(&config("")).await;
        let session = postern.session(json!({ "profile": "watched" })).await;
        let client = postern.client(Way::Connect).session(&session);
        let bomb = zstd::encode_all(&vec![b'a'; 64 << 20][..], 1).unwrap();
        for coding in ["zstd", "gzip, zstd"] {
            let upload =
                request("PUT https://open.test/", &[("content-encoding", coding)], bomb.clone());
            client.send(upload).await.expect(200);
        }
        client.send(request("PUT https://closed.test/", &[], "text")).await.expect(403);
        let bodies = entries(&postern, &session, 3).await.into_iter().map(|mut it| {
            let body = it["request"]["postData"].take();
            (body["text"].as_str().unwrap().len(), body["comment"].is_string())
        });
        assert_eq!(Vec::from_iter(bodies), [(4 << 20, true), (0, true), (0, true)]);
    });
}

#[test]
fn a_capture_is_erased_after_its_retention() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let mut postern = world.postern(&config("")).await;
        let session = postern.session(json!({ "profile": "watched" })).await;
        postern.fetch(&session, "https://open.test/").await.expect(200);
        entries(&postern, &session, 1).await;
        postern.reload(&config("[captures]\nretention = '1s'")).await.expect(200);
        entries(&postern, &session, 0).await;

        postern.restart().await;
        entries(&postern, &session, 0).await;
        postern.reload(&config("")).await.expect(200);
        assert_eq!(export(&postern, &session).await["entries"], json!([]));
    });
}

#[test]
fn any_node_of_a_fleet_gives_the_whole_conversation_in_pages() {
    in_world(async |world| {
        world.write("anthropic.key", Office::KEY);
        let provider = |seen: &Seen| {
            let text = format!("answer {}", seen.json()["messages"].as_array().unwrap().len() / 2);
            let usage = json!({ "input_tokens": 7, "output_tokens": 1000 });
            let events = [
                json!({ "type": "content_block_delta", "delta": { "text": text } }),
                json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": usage }),
            ];
            let stream = events.map(|event| format!("data: {event}\n\n")).concat();
            respond(200, &[("content-type", "text/event-stream")], stream)
        };
        world.origin(&["api.anthropic.com"], provider).await;
        let _database = Database::new(world).await;
        let nodes: [_; 2] = world.fleet(&config(Database::FLEET)).await;
        let session = nodes[0].session(json!({ "profile": "watched" })).await;
        let mut messages = Vec::new();
        for turn in 0..5 {
            messages.push(json!({ "role": "user", "content": format!("question {turn}") }));
            let body = json!({ "model": "test-model", "max_tokens": 1000, "stream": true, "messages": messages });
            let key = [("x-api-key", session.placeholder("anthropic"))];
            let call =
                request("POST https://api.anthropic.com/v1/messages", &key, body.to_string());
            nodes[turn % 2].client(Way::Connect).session(&session).send(call).await.expect(200);
            messages.push(json!({ "role": "assistant", "content": format!("answer {turn}") }));
        }
        entries(&nodes[1], &session, 5).await;

        let (mut turns, mut after) = (Vec::new(), Some(String::new()));
        while let Some(cursor) = after {
            let path = format!("/v1/sessions/{}/conversation?limit=2{cursor}", session.id);
            let page = nodes[0].read(&path).await;
            turns.extend_from_slice(page["turns"].as_array().unwrap());
            after = page["next"].as_str().map(|next| format!("&after={next}"));
        }
        assert_eq!(turns.len(), 5);
        for (number, turn) in turns.iter().enumerate() {
            let said = |role, text| json!([{ "role": role, "kind": "text", "text": format!("{text} {number}") }]);
            assert_eq!(
                (&turn["input"], &turn["output"]),
                (&said("user", "question"), &said("assistant", "answer"))
            );
            assert_eq!((&turn["cost_usd"], &turn["model"]), (&json!("0.01"), &json!("test-model")));
        }
    });
}

#[test]
fn a_resumed_session_shows_a_pools_admin_only_what_was_captured_in_that_pool() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let postern = world.postern(&config("")).await;
        for pool in ["first", "second"] {
            postern
                .admin("PUT", &format!("/v1/pools/{pool}"), json!({ "budget_usd": 1 }))
                .await
                .expect(200);
            let session =
                json!({ "id": "one", "profile": "watched", "pool": pool, "idle_timeout": "3s" });
            let session = postern.session(session).await;
            postern.fetch(&session, &format!("https://open.test/{pool}")).await.expect(200);
            eventually("its expiry", async || {
                postern.read("/v1/sessions/one").await["state"] == "expired"
            })
            .await;
        }
        let token =
            issue(&postern, json!({ "name": "t", "role": "admin", "pool": "second" })).await;
        let har = call(&postern, &token, "GET", "/v1/sessions/one/har", Value::Null)
            .await
            .expect(200)
            .json();
        let [entry] = &har["log"]["entries"].as_array().unwrap()[..] else { panic!("{har}") };
        assert_eq!(entry["request"]["url"], "https://open.test/second");
    });
}
