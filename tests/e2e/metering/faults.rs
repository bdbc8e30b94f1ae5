//! Clients that leave, answers that break, and requests that make no sense.

use http_body_util::BodyExt;
use tokio::sync::mpsc;

use super::*;

/// A provider whose answers the test writes.
async fn by_hand(
    world: &World,
    kind: (&'static str, &'static str),
) -> mpsc::UnboundedReceiver<BodySender> {
    let (hand, answers) = mpsc::unbounded_channel();
    let answer = move |_: &Seen| {
        let (sender, response) = streamed(&[kind]);
        hand.send(sender).unwrap();
        response
    };
    world.origin(&["api.anthropic.com"], answer).await;
    answers
}

fn first_event() -> String {
    events(&[json!({"message": {"usage": {"input_tokens": 40, "output_tokens": 1}}})])
}

#[test]
fn a_stream_whose_client_leaves_is_cancelled_and_estimated() {
    in_world(async |world| {
        let (mut answers, postern) = (by_hand(world, EVENTS).await, start(world, "").await);
        for http2 in [false, true] {
            let mut agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
            agent.client = agent.client.http2(http2);
            let call = json!({"model": "m", "max_tokens": 5000, "stream": true});
            let (mut stream, answer) =
                (agent.open(MESSAGES, call).await, answers.recv().await.unwrap());
            answer.send(first_event()).await;
            let event = soon("the first event", stream.frame()).await.unwrap().unwrap();
            assert_eq!(event.into_data().unwrap(), first_event());
            drop(stream);
            soon("the provider to be told", answer.closed()).await;

            let entry = agent.only_entry(&postern).await;
            assert_eq!(
                (&entry["estimated"], &entry["tokens"]["input"]),
                (&json!(true), &json!(40))
            );
            assert!(entry["tokens"]["output"].as_u64() > Some(0));
            postern
                .audited(json!({"request_id": entry["request_id"], "cost_usd": entry["cost_usd"]}))
                .await;
        }
    });
}

#[test]
fn a_whole_response_is_read_to_its_end_when_its_client_leaves() {
    in_world(async |world| {
        let (hand, mut waiting) = mpsc::unbounded_channel();
        let answer = move |_| {
            let (give, given) = tokio::sync::oneshot::channel();
            hand.send(give).unwrap();
            async { given.await.unwrap() }
        };
        world.streaming_origin(&["api.anthropic.com"], answer).await;
        let postern = start(world, "").await;
        for (http2, after_head) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
            agent.client = agent.client.http2(http2);
            let client = agent.clone();
            let call = tokio::spawn(async move { client.open(MESSAGES, message(5000)).await });
            let (give, (sender, response)) = (waiting.recv().await.unwrap(), streamed(&[JSON]));
            let mut head = Some((give, response));
            if let Some((give, response)) = head.take_if(|_| after_head) {
                give.send(response).unwrap();
            } else {
                call.abort();
            }
            drop(call.await);
            // A round trip, by which the proxy has had its chance to notice.
            postern.usage(&agent.session).await;
            head.into_iter().for_each(|(give, response)| give.send(response).unwrap());
            sender.send(r#"{"usage": {"input_tokens": 40, "#).await;
            sender.send(r#""output_tokens": 4321}}"#).await;
            drop(sender);
            let entry = agent.only_entry(&postern).await;
            assert_eq!(
                (&entry["estimated"], &entry["tokens"]),
                (&json!(false), &tokens(40, 0, 0, 4321))
            );
        }
    });
}

#[test]
fn ending_a_session_stops_a_call_that_has_outlived_its_client() {
    in_world(async |world| {
        let (mut answers, postern) = (by_hand(world, JSON).await, start(world, "").await);
        let agent = Agent::new(&postern, json!({})).await;
        drop(agent.open(MESSAGES, message(5000)).await);
        let answer = answers.recv().await.unwrap();
        postern.usage(&agent.session).await;
        postern.admin("DELETE", &format!("/v1/sessions/{}", agent.session.id), Value::Null).await;
        soon("the call to be dropped", answer.closed()).await;
        postern.audited(json!({"operation": "messages", "estimated": true})).await;
    });
}

#[test]
fn no_broken_response_is_free() {
    in_world(async |world| {
        let answer = |seen: &Seen| match seen.header("x-fault").unwrap() {
            "empty" => respond(200, &[JSON], ""),
            "text" => respond(200, &[EVENTS], "<html>"),
            "negative" => {
                respond(200, &[JSON], r#"{"usage":{"input_tokens":-1,"output_tokens":-1}}"#)
            }
            "deep" => respond(200, &[JSON], "[".repeat(1 << 20)),
            "endless" => {
                respond(200, &[EVENTS], format!("data: {{\"x\":\"{}", "x".repeat(16 << 20)))
            }
            "gzip" => respond(200, &[JSON, ("content-encoding", "gzip")], "not gzip"),
            "coding" => respond(200, &[JSON, ("content-encoding", "compress")], "?"),
            "timeout" => respond(504, &[], "the model took too long"),
            _ => {
                let (sender, response) = streamed(&[EVENTS]);
                tokio::spawn(sender.abort());
                response
            }
        };
        world.origin(&["api.anthropic.com"], answer).await;
        let postern = start(world, "").await;
        for fault in
            ["empty", "text", "negative", "deep", "endless", "gzip", "coding", "timeout", "reset"]
        {
            let agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
            let call =
                agent.request(MESSAGES, &[("x-fault", fault)], message(100).to_string().into());
            agent.client.try_send(call).await.ok();
            let entry = agent.only_entry(&postern).await;
            assert_eq!(entry["estimated"], true, "{fault}");
            assert!((1..1_400_000).contains(&usd(&entry["cost_usd"]).nanos()), "{fault}: {entry}");
        }
    });
}

#[test]
fn a_call_that_never_reaches_the_provider_costs_nothing() {
    in_world(async |world| {
        let (provider, postern) = (anthropic(world, 10).await, start(world, "").await);
        let agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
        for body in [
            "",
            "{\"model\":",
            r#"{"model":"m","max_tokens":1,"max_tokens":64000}"#,
            r#"{"model":"m","max_tokens":1,"Max_Tokens":64000}"#,
            r#"{"model":"m","max_tokens":-1}"#,
            &format!("{{\"a\":{}", "[".repeat(100_000)),
        ] {
            agent.call(MESSAGES, body).await.expect_refusal("bad_request");
        }
        let bomb = zstd::encode_all(&vec![b' '; 129 << 20][..], 1).unwrap();
        for (body, code) in [(bomb, "too_large"), (b"not zstd".into(), "bad_request")] {
            let call = agent.request(MESSAGES, &[("content-encoding", "zstd")], body);
            agent.client.send(call).await.expect_refusal(code);
        }
        world.addresses(&["api.openai.com"]);
        agent.call(CHAT, message(100)).await.expect_refusal("upstream_unreachable");
        assert!(provider.seen().is_empty() && agent.entries(&postern).await.is_empty());
    });
}

#[test]
fn a_compressed_request_is_authorized_lowered_and_metered() {
    in_world(async |world| {
        let provider = anthropic(world, u64::MAX).await;
        let postern = start(world, "models = [\"m\"]").await;
        for coding in ["zstd", "gzip"] {
            let agent = Agent::new(&postern, json!({"budget_usd": 0.1})).await;
            let send = async |body: String| {
                let body = match coding {
                    "zstd" => zstd::encode_all(body.as_bytes(), 1).unwrap(),
                    _ => gzip(body.as_bytes()),
                };
                agent
                    .client
                    .send(agent.request(MESSAGES, &[("content-encoding", coding)], body))
                    .await
            };
            send(json!({"model": "claude-opus-4-5"}).to_string())
                .await
                .expect_refusal("not_allowed");
            let reply = send(message(64_000).to_string()).await.expect(200);
            let limit = &provider.last().json()["max_tokens"];
            assert_eq!(reply.header("x-postern-output-limit"), Some(&*limit.to_string()));
            assert_eq!(&agent.only_entry(&postern).await["tokens"]["output"], limit);
        }
    });
}

#[test]
fn a_call_that_came_with_trailers_goes_out_whole_with_its_new_length() {
    in_world(async |world| {
        let provider = anthropic(world, u64::MAX).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 0.1})).await;
        let (sender, body) = channel();
        tokio::spawn(async move {
            sender.send(message(64_000).to_string()).await;
            let checksum = ("x-checksum".parse().unwrap(), "1".parse().unwrap());
            sender.trailers(http::HeaderMap::from_iter([checksum])).await;
        });
        let call = agent.request(MESSAGES, &[], Vec::new()).map(|_| body);
        agent.client.clone().http2(true).send(call).await.expect(200);
        let seen = provider.last();
        assert_eq!(seen.headers["content-length"], seen.body.len().to_string());
        assert!(seen.json()["max_tokens"].as_u64() < Some(64_000));
    });
}

#[test]
fn a_chat_stream_is_asked_for_usage_and_its_client_never_sees_it() {
    in_world(async |world| {
        const TEXT: &str = r#"data: {"choices":[{"delta":{"content":"Hi"}}]"#;
        let answer = |seen: &Seen| {
            assert_eq!(seen.json()["stream_options"], json!({"include_usage": true}));
            let last = events(&[
                json!({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}),
            ]);
            respond(200, &[EVENTS], format!("{TEXT},\"usage\":null}}\n\n{last}data: [DONE]\n\n"))
        };
        world.origin(&["api.openai.com"], answer).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({})).await;
        let reply = agent.call(CHAT, json!({"model": "m", "stream": true})).await;
        assert_eq!(reply.text(), format!("{TEXT}}}\n\ndata: [DONE]\n\n"));
        assert_eq!(agent.only_entry(&postern).await["cost_usd"], "0.000029");
    });
}

#[test]
fn the_debug_log_follows_a_call_by_its_id_and_has_no_credential() {
    in_world(async |world| {
        anthropic(world, 5).await;
        let key = "sk-real-0123456789-abcdefghij";
        let postern = world.postern_with(CONFIG, &[("KEY", key), ("POSTERN_LOG", "debug")]).await;
        let agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
        agent.call(MESSAGES, message(5)).await.expect(200);
        let id = postern.audited(json!({"status": 200})).await["request_id"].take();

        let log = postern.log();
        let mut lines = log.lines().filter(|line| line.contains(id.as_str().unwrap()));
        for step in ["evaluated", "holding", "DNS lookup", "dialling", "connected", "settling"] {
            assert!(lines.any(|line| line.contains(step)), "no {step:?} in its place:\n{log}");
        }
        for credential in [key, &agent.session.token, agent.session.placeholder("anthropic")] {
            assert!(!log.contains(credential), "{log}");
        }
    });
}

#[test]
fn a_call_that_spans_an_upgrade_and_a_migration_is_charged_what_it_used() {
    in_world(async |world| {
        let mut responses = by_hand(world, JSON).await;
        let mut postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({ "budget_usd": 1 })).await;
        let open = agent.open(MESSAGES, message(1000)).await;

        let database = rusqlite::Connection::open(postern.dir.join("state/postern.db")).unwrap();
        let migration =
            "ALTER TABLE ledger ADD COLUMN later TEXT; UPDATE postern SET format = format + 1";
        database.execute_batch(migration).unwrap();
        postern.upgrade().await;

        let sender = responses.recv().await.unwrap();
        sender
            .send(json!({"usage": {"input_tokens": 1000, "output_tokens": 100}}).to_string())
            .await;
        drop(sender);
        Reply::read(open).await.unwrap().expect(200);
        assert_eq!(postern.process().wait().await, 0);
        assert_eq!(agent.spent(&postern).await, usd(&json!("0.002")));
    });
}

#[test]
fn a_hold_of_the_old_process_counts_against_the_cap_in_the_new_one() {
    in_world(async |world| {
        let (mut responses, postern) = (by_hand(world, JSON).await, start(world, "").await);
        // Each call may cost a cent.
        let agent = Agent::new(&postern, json!({ "budget_usd": 0.015 })).await;
        let open = agent.open(MESSAGES, message(1000)).await;
        let sender = responses.recv().await.unwrap();
        postern.upgrade().await;

        let mut second = std::pin::pin!(agent.open(MESSAGES, message(1000)));
        assert!(tokio::time::timeout(Duration::from_secs(1), &mut second).await.is_err());
        assert!(responses.is_empty());
        sender.send(json!({"usage": {"input_tokens": 10, "output_tokens": 10}}).to_string()).await;
        drop(sender);
        Reply::read(open).await.unwrap().expect(200);
        assert_eq!(soon("the money that was freed", second).await.status(), 200);
    });
}
