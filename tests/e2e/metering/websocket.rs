//! OpenAI's Responses over a WebSocket.

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tungstenite::Message;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::*;

type Socket = WebSocketStream<TokioIo<Upgraded>>;

async fn say(socket: &mut Socket, message: Value) {
    socket.send(Message::text(message.to_string())).await.unwrap();
}

/// Uses the whole output limit, unless the call's `input` asks it to reject, to hang, or to act as
/// if it had been steered.
async fn provide(mut socket: Socket) {
    while let Some(Ok(message)) = socket.next().await {
        let Ok(call) = serde_json::from_slice::<Value>(&message.into_data()) else { continue };
        let output = call["max_output_tokens"].as_u64().unwrap_or(7);
        let response =
            json!({"model": "m", "usage": {"input_tokens": 10, "output_tokens": output}});
        let event = |kind: &str, response: &Value| json!({"type": kind, "stream_id": call["stream_id"], "response": response});
        if call["input"] == "reject" {
            say(&mut socket, event("error", &Value::Null)).await;
            continue;
        }
        say(&mut socket, event("response.created", &json!({"usage": null}))).await;
        if call["input"] == "steered" {
            say(&mut socket, event("response.steer.accepted", &Value::Null)).await;
        }
        if call["input"] != "hang" {
            say(&mut socket, event("response.completed", &response)).await;
        }
    }
}

async fn connect(world: &World, more: &str, settings: Value) -> (Postern, Agent, Socket) {
    world.streaming_origin(&["api.openai.com"], async |it| accept_websocket(it, provide)).await;
    let postern = start(world, more).await;
    let agent = Agent::new(&postern, settings).await;
    let key = [("authorization", &*agent.session.bearer("openai"))];
    let socket = agent.client.websocket("https://api.openai.com/v1/responses", &key).await.unwrap();
    (postern, agent, socket)
}

fn create(limit: u64) -> Value {
    json!({"type": "response.create", "model": "m", "max_output_tokens": limit})
}

/// The event that ends a call.
async fn outcome(socket: &mut Socket) -> Value {
    loop {
        let Message::Text(text) = soon("an event", socket.next()).await.unwrap().unwrap() else {
            continue;
        };
        let event: Value = serde_json::from_str(&text).unwrap();
        if event["type"] != "response.created" && event["type"] != "response.steer.accepted" {
            return event;
        }
    }
}

#[test]
fn each_message_is_authorized_held_and_charged() {
    in_world(async |world| {
        let (postern, agent, mut socket) =
            connect(world, "models = [\"m\"]", json!({"budget_usd": 0.05})).await;
        for (key, value, code) in [
            ("model", json!("big"), json!("not_allowed")),
            ("model", Value::Null, json!("bad_request")),
            ("tools", json!([{"type": "mcp"}]), json!("not_allowed")),
            ("type", json!("response.steer"), json!("unmetered")),
            ("input", json!("reject"), Value::Null),
        ] {
            let mut call = create(100);
            call[key] = value;
            say(&mut socket, call).await;
            let event = outcome(&mut socket).await;
            assert_eq!((&event["type"], &event["error"]["code"]), (&json!("error"), &code));
        }
        assert_eq!(agent.spent(&postern).await, Usd::ZERO);

        let text = create(3000).to_string();
        let (start, end) = text.split_at(20);
        for frame in [
            Frame::message(start.to_owned(), OpCode::Data(Data::Text), false),
            Frame::ping(Vec::new()),
            Frame::message(end.to_owned(), OpCode::Data(Data::Continue), true),
        ] {
            socket.send(Message::Frame(frame)).await.unwrap();
        }
        say(&mut socket, create(3000)).await;
        say(&mut socket, create(3000)).await;
        let output = |event: Value| event["response"]["usage"]["output_tokens"].as_u64().unwrap();
        assert_eq!(output(outcome(&mut socket).await), 3000);
        assert!((1900..2000).contains(&output(outcome(&mut socket).await)));
        assert_eq!(outcome(&mut socket).await["error"]["code"], "budget_exhausted");

        let entries = agent.entries(&postern).await;
        assert_eq!((entries.len(), &entries[0]["cost_usd"]), (2, &json!("0.03001")));
        for entry in entries {
            postern
                .audited(json!({"request_id": entry["request_id"], "cost_usd": entry["cost_usd"]}))
                .await;
        }
    });
}

#[test]
fn lanes_run_side_by_side_and_a_call_that_is_left_is_estimated() {
    in_world(async |world| {
        let (postern, agent, mut socket) = connect(world, "", json!({})).await;
        let (mut slow, mut quick) = (create(5000), create(20));
        (slow["stream_id"], slow["input"], quick["stream_id"]) =
            ("a".into(), "hang".into(), "b".into());
        for message in [slow, quick, json!({"type": "response.steer", "stream_id": "b"})] {
            let ends = message["input"].is_null();
            say(&mut socket, message).await;
            if ends {
                assert_eq!(outcome(&mut socket).await["stream_id"], "b");
            }
        }
        drop(socket);
        let entries = agent.entries(&postern).await;
        let summary: Vec<_> =
            entries.iter().map(|it| json!([it["estimated"], it["tokens"]["output"]])).collect();
        assert_eq!(summary[..2], [json!([false, 20]), json!([false, 7])]);
        assert_eq!((summary.len(), &summary[2][0]), (3, &json!(true)));
    });
}

#[test]
fn a_socket_is_aborted_when_any_call_that_runs_on_it_is_no_longer_allowed() {
    for input in ["hang", "steered"] {
        in_world(async move |world| {
            let (postern, _, mut socket) = connect(world, "", json!({})).await;
            let call = |model: &str, input: &str| json!({"type": "response.create", "model": model, "stream_id": model, "input": input});
            let allow = async |models: Value| {
                postern.reload(&format!("{CONFIG}models = {models}")).await.expect(200);
            };
            say(&mut socket, call("first", input)).await;
            say(&mut socket, call("done", "")).await;
            while outcome(&mut socket).await["stream_id"] != "done" {}

            allow(json!(["first", "m"])).await;
            say(&mut socket, call("m", "")).await;
            assert_eq!(outcome(&mut socket).await["type"], "response.completed");

            allow(json!(["m"])).await;
            assert!(matches!(soon("the cut", socket.next()).await, Some(Err(_))), "{input}");
            if input == "hang" {
                postern.audited(json!({"error": "revoked", "estimated": true})).await;
            }
        });
    }
}

#[test]
fn steered_lanes_count_as_open_requests() {
    in_world(async |world| {
        let (_postern, _, mut socket) = connect(world, "max_connections = 1", json!({})).await;
        let mut endings = Vec::new();
        for lane in ["a", "b", "c", "d"] {
            let mut call = create(5);
            (call["stream_id"], call["input"]) = (lane.into(), "steered".into());
            say(&mut socket, call).await;
            endings.push(outcome(&mut socket).await["error"]["code"].take());
        }
        // The upgrade is the fourth.
        assert_eq!(json!(endings), json!([null, null, null, "rate_limited"]));
    });
}

#[test]
fn a_session_at_its_limit_of_streams_can_still_interrupt() {
    in_world(async |world| {
        let (postern, _, mut socket) = connect(world, "max_connections = 1", json!({})).await;
        for lane in ["a", "b", "c", "d"] {
            let mut call = create(5);
            (call["stream_id"], call["input"]) = (lane.into(), "hang".into());
            say(&mut socket, call).await;
        }
        assert_eq!(outcome(&mut socket).await["error"]["code"], "rate_limited");
        say(&mut socket, json!({"type": "response.interrupt", "response_id": "r"})).await;
        // This provider takes any message for a call, so its reply shows that the message arrived.
        assert_eq!(outcome(&mut socket).await["type"], "response.completed", "{}", postern.log());
    });
}

#[test]
fn calls_count_against_the_rate() {
    in_world(async |world| {
        let (_postern, _, mut socket) = connect(world, "requests_per_second = 2", json!({})).await;
        eventually("a call to be over the rate", async || {
            say(&mut socket, create(5)).await;
            (outcome(&mut socket).await["error"]["code"] == "rate_limited").then_some(())
        })
        .await;
        eventually("the socket to take calls again", async || {
            say(&mut socket, create(5)).await;
            (outcome(&mut socket).await["type"] == "response.completed").then_some(())
        })
        .await;
    });
}

#[test]
fn a_message_counts_against_the_sessions_memory() {
    in_world(async |world| {
        let (postern, _, mut socket) = connect(world, "max_memory = '8 MiB'", json!({})).await;
        let mut call = create(5);
        call["input"] = "a".repeat(2 << 20).into();
        for _ in 0..5 {
            say(&mut socket, call.clone()).await;
            assert_eq!(outcome(&mut socket).await["type"], "response.completed");
        }
        socket.send(Message::text(" ".repeat(8 << 20))).await.ok();
        let refusal = postern.audited(json!({ "code": "too_large" })).await;
        assert!(refusal.to_string().contains("max_memory"), "{refusal}");
    });
}

#[test]
fn a_budget_binds_a_socket_that_was_open_before_it() {
    in_world(async |world| {
        let (postern, agent, mut socket) = connect(world, "", json!({})).await;
        let mut ask = async |message| {
            say(&mut socket, message).await;
            outcome(&mut socket).await
        };
        let output = |event: Value| event["response"]["usage"]["output_tokens"].as_u64().unwrap();
        assert_eq!(output(ask(create(3000)).await), 3000);

        let path = format!("/v1/sessions/{}", agent.session.id);
        postern.admin("PATCH", &path, json!({"budget_usd": 0.05})).await.expect(200);
        assert_eq!(ask(json!({"type": "response.steer"})).await["error"]["code"], "unmetered");
        assert!((1900..2000).contains(&output(ask(create(3000)).await)));
        assert_eq!(ask(create(3000)).await["error"]["code"], "budget_exhausted");
        assert!(agent.spent(&postern).await <= "0.05".parse().unwrap());
    });
}

/// As Codex uses it: a warm-up, a call that is interrupted, and one that continues it. Neither of
/// the first two reports usage.
#[test]
fn a_warm_up_and_an_interrupted_response_can_be_continued_on_five_dollars() {
    async fn provide(mut socket: Socket) {
        let mut id = 0;
        while let Some(Ok(message)) = socket.next().await {
            let call: Value = serde_json::from_slice(&message.into_data()).unwrap_or_default();
            let interrupts = call["type"] == "response.interrupt";
            id += u64::from(!interrupts);
            let usage = (id == 3).then(|| json!({"input_tokens": 10, "output_tokens": 1}));
            let response = json!({"id": format!("resp_{id}"), "usage": usage});
            let kinds = match (interrupts, id) {
                (true, _) => &["response.incomplete", "response.interrupt.accepted"][..],
                (false, 2) => &["response.created", "response.in_progress"],
                _ => &["response.created", "response.completed"],
            };
            for kind in kinds {
                say(&mut socket, json!({"type": kind, "response": response})).await;
            }
        }
    }
    in_world(async |world| {
        let hosts = ["api.openai.com", "acme.openai.azure.com"];
        world.streaming_origin(&hosts, async |it| accept_websocket(it, provide)).await;
        let postern = super::providers::start_all(world, "").await;
        for (service, url) in [
            ("openai", "https://api.openai.com/v1/responses"),
            ("azure", "https://acme.openai.azure.com/openai/v1/responses"),
        ] {
            let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
            let key = [("authorization", &*agent.session.bearer(service))];
            let mut socket = agent.client.websocket(url, &key).await.unwrap();
            let create = |key: &str, value: Value| json!({"type": "response.create", "model": "gpt-6.3-astra", key: value});
            for (message, events) in [
                (create("generate", false.into()), &["completed"][..]),
                (create("previous_response_id", "resp_1".into()), &["in_progress"]),
                (
                    json!({"type": "response.interrupt", "response_id": "resp_2"}),
                    &["incomplete", "interrupt.accepted"],
                ),
                (create("previous_response_id", "resp_2".into()), &["completed"]),
            ] {
                say(&mut socket, message).await;
                for kind in events {
                    assert_eq!(outcome(&mut socket).await["type"], format!("response.{kind}"));
                }
            }
            assert_eq!(agent.entries(&postern).await.len(), 3);
        }
    });
}

#[test]
fn an_error_about_an_interrupt_does_not_make_a_call_free() {
    async fn provide(mut socket: Socket) {
        socket.next().await;
        socket.next().await;
        say(&mut socket, json!({"type": "error", "error": {"message": "no such response"}})).await;
        say(&mut socket, json!({"type": "response.output_text.delta", "delta": "Hello"})).await;
        socket.next().await;
    }
    in_world(async |world| {
        world.streaming_origin(&["api.openai.com"], async |it| accept_websocket(it, provide)).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
        let key = [("authorization", &*agent.session.bearer("openai"))];
        let socket = agent.client.websocket("https://api.openai.com/v1/responses", &key);
        let mut socket = socket.await.unwrap();
        say(&mut socket, create(100)).await;
        say(&mut socket, json!({"type": "response.interrupt", "response_id": "none"})).await;
        assert_eq!(outcome(&mut socket).await["type"], "error");
        assert_eq!(outcome(&mut socket).await["delta"], "Hello");
        drop(socket);
        assert!(agent.spent(&postern).await > Usd::ZERO);
    });
}

#[test]
fn each_call_is_captured_with_its_events() {
    in_world(async |world| {
        let (postern, agent, mut socket) = connect(world, "capture = true", json!({})).await;
        for input in ["one", "reject"] {
            say(&mut socket, json!({"type": "response.create", "model": "m", "input": input}))
                .await;
            outcome(&mut socket).await;
        }
        let path = format!("/v1/sessions/{}", agent.session.id);
        let turns = eventually("both turns", async || {
            let turns = postern.read(&format!("{path}/conversation")).await["turns"].take();
            Some(turns).filter(|it| it[1].is_object())
        });
        let turns = turns.await;
        assert_eq!(
            (&turns[0]["input"][0]["text"], &turns[1]["status"]),
            (&json!("one"), &json!(400))
        );
        let har = postern.read(&format!("{path}/har")).await;
        let events = har["log"]["entries"][0]["response"]["content"]["text"].as_str().unwrap();
        assert!(events.contains("response.created") && events.contains("response.completed"));
    });
}
