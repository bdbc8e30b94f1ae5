//! What can happen while a request is held.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const MIB: usize = 1 << 20;

#[test]
fn nothing_is_sent_after_the_client_has_left() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, LONG_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        for (size, http2) in [(0, false), (3 * MIB, false), (0, true), (3 * MIB, true)] {
            let line = format!("POST https://api.test/{size}-{http2}");
            let client = client.clone().http2(http2);
            tokio::select! {
                reply = client.send(request(&line, &[], vec![b'x'; size])) => panic!("{reply:?}"),
                () = postern.until_held(1) => {}
            }
            postern.until_held(0).await;
            let id = postern.answer("session").await["id"].take();
            // One that leaves at once looks like one that has only closed its sending side.
            let line = postern.audited(json!({ "approval": id, "decision": "deny" })).await;
            assert!(line["error"] == "cancelled" || line["code"] == "approval_pending", "{line}");
        }

        // TCP does not say whether this one has left, so it is not held.
        let mut stream = client.stream("http://api.test/").await.unwrap();
        stream.write_all(b"DELETE /a HTTP/1.1\r\nhost: api.test\r\n\r\n").await.unwrap();
        stream.shutdown().await.unwrap();
        postern.answer("once").await;
        soon("the connection's end", stream.read_to_end(&mut Vec::new())).await.ok();
        assert_eq!(origin.connections(), 0);
    });
}

#[test]
fn a_large_body_is_held_whole_or_not_at_all_and_never_approved_once() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, LONG_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        let body = |size: usize| Vec::from_iter((0..size).map(|at| (at % 251) as u8));
        let put = async |size| {
            client.send(request(&format!("PUT https://api.test/{size}"), &[], body(size))).await
        };
        let (reply, _) = tokio::join!(put(MIB), postern.answer("once"));
        assert!(reply.status == 200 && origin.last().body == body(MIB));

        let (reply, ()) = tokio::join!(put(5 * MIB), async {
            postern.until_held(1).await;
            assert!(postern.metric("postern_memory_used_bytes", &[]).await > 5.0 * MIB as f64);
            let approval = postern.asked().await;
            assert_eq!(approval["decisions"], json!(["session", "deny"]));
            postern.decide(id_of(&approval), "once").await.expect(400);
            postern.answer("session").await;
        });
        assert!(reply.status == 200 && origin.last().body == body(5 * MIB));

        let id = put(17 * MIB).await.pending();
        postern.decide(&id, "session").await.expect(200);
        assert!(put(17 * MIB).await.status == 200 && origin.last().body == body(17 * MIB));
    });
}

#[test]
fn the_policy_and_the_session_still_count_after_the_wait() {
    in_world(async |world| {
        let origin = world.origin(&["a.test", "b.test", "c.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, LONG_WAIT]).await;
        let reload = async |more| {
            postern.until_held(1).await;
            // The held request began under one config, and is decided under the next.
            postern.write_config(&profile(&[ANY_HOST, LONG_WAIT, more]));
            postern.admin("POST", "/v1/reload", Value::Null).await.expect(200);
        };
        postern.config_became_unknown();
        let get = async |url| postern.fetch(&session, url).await;
        tokio::join!(get("https://a.test/"), reload("deny = ['a.test']"))
            .0
            .expect_refusal("denied");
        postern.answer("once").await;
        get("https://a.test/").await.expect_refusal("denied");
        assert_eq!(origin.connections(), 0);
        tokio::join!(get("https://b.test/"), reload("allow = ['b.test']")).0.expect(200);

        let client = postern.client(Way::Connect).session(&session);
        let (reply, _) =
            tokio::join!(client.try_send(request("GET https://c.test/", &[], "")), async {
                postern.until_held(1).await;
                postern.admin("DELETE", &format!("/v1/sessions/{}", session.id), Value::Null).await
            });
        assert!(reply.is_err(), "{reply:?}");
        let line = postern.audited(json!({ "host": "c.test", "error": "revoked" })).await;
        assert_eq!(postern.state_of(line["approval"].as_str().unwrap()).await, "expired");
        assert_eq!(origin.seen().len(), 1);
    });
}

#[test]
fn a_wait_ends_and_its_approval_stays_open() {
    in_world(async |world| {
        world.origin(&["docs.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, "ask_timeout = '300ms'"]).await;
        let id = postern.fetch(&session, "https://docs.test/").await.pending();
        let line = postern.audited(json!({ "code": "approval_pending", "approval": id })).await;
        assert!(line["duration_ms"].as_f64() >= Some(300.0), "{line}");
        let log = postern.dir.join("audit.jsonl");
        let learnt = postern.cli(&["learn", log.to_str().unwrap()]).await.ok();
        assert!(learnt.contains("docs.test"), "{learnt}");
        postern.decide(&id, "once").await.expect(200);
        postern.fetch(&session, "https://docs.test/").await.expect(200);
        postern.audited(json!({ "decision": "allow", "approval": id })).await;
    });
}

#[test]
fn held_requests_use_the_session_s_streams() {
    in_world(async |world| {
        let (postern, session) = start(world, &[ANY_HOST, LONG_WAIT, "max_connections = 2"]).await;
        let client = postern.client(Way::Connect).session(&session).http2(true);
        let mut connection = client.connect("https://docs.test/").await.unwrap();
        let held = (0..8).map(|_| connection.another().unwrap());
        let held = held.map(async |mut it| it.get("https://docs.test/").await).collect::<Vec<_>>();
        let (replies, ()) = tokio::join!(join_all(held), async {
            postern.until_held(8).await;
            connection.get("https://docs.test/").await.expect_refusal("rate_limited");
            postern.answer("deny").await;
        });
        assert!(replies.iter().all(|reply| reply.refusal() == Some("not_allowed")));
    });
}

#[test]
fn a_crash_keeps_the_record_of_a_held_request_and_its_approval() {
    in_world(async |world| {
        let (mut postern, session) = start(world, &[ANY_HOST, LONG_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        let held = client.try_send(request("GET https://docs.test/", &[], ""));
        let (_, id) = tokio::join!(held, async {
            let id = postern.asked().await["id"].take();
            let journal = postern.dir.join("state/open-requests/*");
            let has_it = |path| {
                String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default())
                    .contains(id.as_str().unwrap())
            };
            let files = || glob::glob(journal.to_str().unwrap()).unwrap().flatten();
            eventually("the journal", async || files().any(has_it)).await;
            postern.kill().await;
            id
        });
        postern.start().await;
        postern.audited(json!({ "approval": id, "error": "crashed" })).await;
        assert_eq!(postern.asked().await["id"], id);
    });
}
