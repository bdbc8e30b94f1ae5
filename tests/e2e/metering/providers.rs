//! Everyday calls of each provider pass under a budget, and are charged fairly.

use std::time::Instant;

use super::*;

const HOSTS: &str = r#"
    service.azure = { preset = "azure-openai", hosts = "acme.openai.azure.com", secret = "env:KEY" }
    service.router = { preset = "openrouter", secret = "env:KEY" }
    service.local = { hosts = "llm.test", secret = "env:KEY", operations.chat = { request = "POST /chat", meter = "openai-chat" } }
"#;
const AZURE: &str = "https://acme.openai.azure.com/openai";
const ROUTER: &str = "POST https://openrouter.ai/api/v1/chat/completions";
const LOCAL: &str = "POST https://llm.test/chat";

pub async fn start_all(world: &World, more: &str) -> Postern {
    let config = CONFIG.replace(r#""europe"]"#, r#""europe", "azure", "router", "local"]"#);
    let key = [("KEY", "sk-real-0123456789-abcdefghij")];
    world.postern_with(&format!("{HOSTS}{config}{more}"), &key).await
}

async fn five_dollars(postern: &Postern) -> Agent {
    Agent::new(postern, json!({"budget_usd": 5})).await
}

fn json_reply(body: Value) -> Response<Body> {
    respond(200, &[JSON], body.to_string())
}

#[test]
fn everyday_calls_work_under_a_budget() {
    in_world(async |world| {
        let hosts = [
            "api.openai.com",
            "acme.openai.azure.com",
            "bedrock-runtime.us-east-1.amazonaws.com",
            "bedrock.us-east-1.amazonaws.com",
            "generativelanguage.googleapis.com",
        ];
        let usage = json!({"input_tokens": 1000, "output_tokens": 0, "prompt_tokens": 1000, "completion_tokens": 0});
        let reply = json!({"usage": usage, "usageMetadata": {"promptTokenCount": 1000}});
        let provider = world.origin(&hosts, move |_| json_reply(reply.clone())).await;
        let postern = start_all(world, "").await;
        let (runtime, google) =
            (format!("https://{}", hosts[2]), format!("https://{}/v1beta", hosts[4]));
        let long = json!({"model": "gpt-6.3-astra", "input": "word ".repeat(40_000)});
        let model = |name: &str| json!({"model": name});
        for (line, body, cost) in [
            (format!("{RESPONSES}/compact"), long.clone(), "0.008"),
            (format!("POST {AZURE}/v1/responses/compact"), long, "0.008"),
            (format!("POST {AZURE}/v1/responses/resp_1/cancel"), json!({}), "0"),
            (
                format!("POST {runtime}/openai/v1/chat/completions"),
                model("openai.gpt-oss-120b-1:0"),
                "0.00015",
            ),
            (
                format!("POST {runtime}/openai/v1/responses"),
                model("openai.gpt-oss-120b-1:0"),
                "0.00015",
            ),
            (format!("GET https://{}/inference-profiles", hosts[3]), Value::Null, "0"),
            (
                format!("POST {runtime}/model/amazon.titan-embed-text-v2:0/invoke"),
                json!({"inputText": "a"}),
                "0.00002",
            ),
            // No table lists it, so it is priced as the other embeddings are.
            (
                format!("POST {runtime}/model/cohere.embed-v9/invoke"),
                json!({"texts": ["a"]}),
                "0.0001",
            ),
            (
                format!("POST {google}/models/gemini-embedding-001:embedContent"),
                json!({"content": {}}),
                "0.00015",
            ),
            (
                format!("POST {google}/models/gemini-embedding-001:batchEmbedContents"),
                json!({"requests": []}),
                "0.00015",
            ),
            (format!("POST {google}/openai/embeddings"), model("gemini-embedding-001"), "0.00015"),
        ] {
            let agent = five_dollars(&postern).await;
            let body = if body.is_null() { String::new() } else { body.to_string() };
            agent.call(&line, &body).await.expect(200);
            assert_eq!(provider.last().body, body, "{line}");
            assert_eq!(agent.spent(&postern).await, cost.parse().unwrap(), "{line}");
        }
    });
}

#[test]
fn a_search_on_its_own_needs_the_provider_tool_and_pays_its_fee() {
    in_world(async |world| {
        world.origin(&["api.openai.com"], |_| json_reply(json!({"output": "found"}))).await;
        let commands = json!({"search_query": [{"q": "a"}, {"q": "b"}], "open": [{"ref_id": "c"}]});
        let (line, search) = (
            "POST https://api.openai.com/v1/alpha/search",
            json!({"model": "gpt-6.3-astra", "commands": commands}),
        );
        let postern = start(world, "").await;
        five_dollars(&postern).await.call(line, &search).await.expect_refusal("not_allowed");
        postern.reload(&format!("{CONFIG}provider_tools = ['web_search']")).await.expect(200);
        let agent = five_dollars(&postern).await;
        agent.call(line, &search).await.expect(200);
        assert_eq!(agent.only_entry(&postern).await["cost_usd"], "0.03");
        let poor = Agent::new(&postern, json!({"budget_usd": 0.02})).await;
        poor.call(line, &search).await.expect_refusal("budget_exhausted");
    });
}

#[test]
fn openrouter_is_told_the_highest_price_that_is_held_for() {
    in_world(async |world| {
        // It picks the most expensive host that it may, and writes all that it may.
        let route = |seen: &Seen| {
            let call = seen.json();
            let price = |of: &str| usd(&call["provider"]["max_price"][of]);
            let (input, output) =
                (seen.body.len() as u64 / 4, call["max_tokens"].as_u64().unwrap());
            let cost = price("prompt").times(input, 1_000_000)
                + price("completion").times(output, 1_000_000);
            let usage = json!({"prompt_tokens": input, "completion_tokens": output, "cost": cost.nanos() as f64 / 1e9});
            json_reply(json!({"model": "openai/gpt-oss-120b", "usage": usage}))
        };
        let (router, postern) =
            (world.origin(&["openrouter.ai"], route).await, start_all(world, "").await);
        for model in ["openai/gpt-oss-120b", "openai/gpt-oss-120b:nitro", "openrouter/auto"] {
            let agent = Agent::new(&postern, json!({"budget_usd": 0.5})).await;
            let call =
                json!({"model": model, "max_tokens": 60_000, "provider": {"sort": "latency"}});
            while agent.call(ROUTER, &call).await.status == 200 {}
            let spent = agent.spent(&postern).await;
            assert!(
                ("0.48".parse().unwrap()..="0.5".parse().unwrap()).contains(&spent),
                "{model}: ${spent}"
            );
            assert!(agent.entries(&postern).await.iter().all(|entry| entry["estimated"] == false));
            assert_eq!(router.last().json()["provider"]["sort"], "latency");
        }
        let own = json!({"model": "openai/gpt-oss-120b", "max_tokens": 1, "provider": {"max_price": {"prompt": 0.01, "image": 1}}});
        five_dollars(&postern).await.call(ROUTER, own).await.expect(200);
        let expected = json!({"prompt": "0.01", "completion": "2.00", "image": 1});
        assert_eq!(router.last().json()["provider"]["max_price"], expected);
    });
}

#[test]
fn a_call_is_sent_again_without_what_the_host_rejects() {
    in_world(async |world| {
        let strict = |seen: &Seen| {
            let call = seen.json();
            let usage =
                json!({"prompt_tokens": 1000, "num_cached_tokens": 900, "completion_tokens": 10});
            match call["max_tokens"].as_u64() {
                _ if !call["stream_options"].is_null() => {
                    respond(422, &[], "extra_forbidden: stream_options")
                }
                Some(8193..) => respond(400, &[], "max_tokens: 99999 is too large, at most 8192"),
                _ if call["messages"] == "wrong" => respond(400, &[], "x".repeat(100_000)),
                _ => respond(200, &[EVENTS], events(&[json!({"choices": [{}], "usage": usage})])),
            }
        };
        let (host, postern) =
            (world.origin(&["llm.test"], strict).await, start_all(world, "").await);
        let agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
        for sent in [3, 4] {
            let reply = agent.call(LOCAL, json!({"model": "m", "stream": true})).await.expect(200);
            assert_eq!(
                (reply.header("x-postern-output-limit"), host.seen().len()),
                (Some("8192"), sent)
            );
        }
        let entries = agent.entries(&postern).await;
        assert_eq!((entries.len(), &entries[0]["tokens"]), (2, &tokens(100, 900, 0, 10)));

        // Any other error reaches the client whole, and so does one about its own settings.
        let other = Agent::new(&postern, json!({})).await;
        let reply =
            other.call(LOCAL, json!({"model": "m", "stream": true, "messages": "wrong"})).await;
        assert_eq!(reply.expect(400).body.len(), 100_000);
        let own = json!({"model": "m", "stream": true, "stream_options": {"include_usage": true}});
        other.call(LOCAL, own).await.expect(422);
    });
}

#[test]
fn a_stream_that_fails_before_any_output_costs_nothing() {
    in_world(async |world| {
        let replay = |seen: &Seen| {
            respond(200, &[EVENTS], events(seen.json()["events"].as_array().unwrap()))
        };
        world.origin(&["api.anthropic.com", "api.openai.com"], replay).await;
        let postern = start(world, "").await;
        let overloaded = json!({"type": "error", "error": {"type": "overloaded_error"}});
        let started = json!({"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}});
        let created = json!({"type": "response.created", "response": {"instructions": "Be brief.", "error": null}});
        let failed = json!({"type": "response.failed", "response": {"error": {"code": "server_error"}, "usage": null}});
        let reasoning =
            json!({"type": "response.output_item.added", "item": {"type": "reasoning"}});
        for (line, stream, is_free) in [
            (MESSAGES, json!([overloaded]), true),
            (MESSAGES, json!([started, overloaded]), true),
            (RESPONSES, json!([created, failed]), true),
            (CHAT, json!([{"error": {"message": "busy"}}]), true),
            (MESSAGES, json!([started, {"delta": {"text": "Hi"}}, overloaded]), false),
            (RESPONSES, json!([created, reasoning, failed]), false),
            (RESPONSES, json!([created]), false),
        ] {
            let agent = five_dollars(&postern).await;
            let call = json!({"model": "m", "stream": true, "text": "word ".repeat(80_000), "events": stream});
            agent.call(line, call).await.expect(200);
            assert_eq!(agent.spent(&postern).await == Usd::ZERO, is_free, "{stream}");
        }
    });
}

#[test]
fn a_premium_tier_is_held_for_and_charged() {
    in_world(async |world| {
        let serve = |seen: &Seen| {
            let call = seen.json();
            let output = call["max_tokens"].as_u64().or(call["max_output_tokens"].as_u64());
            let usage = json!({"input_tokens": 10, "output_tokens": output, "speed": call["speed"], "inference_geo": call["inference_geo"]});
            json_reply(json!({"service_tier": "priority", "usage": usage}))
        };
        world.origin(&["api.anthropic.com", "api.openai.com"], serve).await;
        let postern = start(world, "").await;
        for (line, call, output_price) in [
            (
                MESSAGES,
                json!({"model": "claude-opus-5-6", "max_tokens": 5000, "speed": "fast", "inference_geo": "us"}),
                "44.00",
            ),
            // The account's default, which no request names.
            (RESPONSES, json!({"model": "gpt-5.6-sol", "max_output_tokens": 5000}), "60.00"),
        ] {
            let agent = Agent::new(&postern, json!({"budget_usd": 1})).await;
            while agent.call(line, &call).await.status == 200 {}
            assert_eq!(agent.entries(&postern).await[0]["lines"][1]["price_usd"], output_price);
            let spent = agent.spent(&postern).await;
            assert!(("0.98".parse().unwrap()..="1".parse().unwrap()).contains(&spent), "${spent}");
        }
    });
}

/// The provider takes two seconds over its deltas, or the client over reading them.
#[test]
fn a_slow_model_is_charged_for_its_text_and_a_slow_reader_for_the_time() {
    const STEP: Duration = Duration::from_millis(100);
    const STEPS: usize = 20;
    const TOKENS_A_SECOND: f64 = 150.0;
    in_world(async |world| {
        let (opened, mut senders) = tokio::sync::mpsc::unbounded_channel();
        let open = move |_: &Seen| {
            let (sender, response) = streamed(&[EVENTS, ("content-encoding", "gzip")]);
            opened.send(sender).ok();
            response
        };
        world.origin(&["api.anthropic.com"], open).await;
        let postern = start(world, "").await;
        for (model_is_slow, padding) in [(true, 0), (false, 1 << 20)] {
            let delta = events(&[json!({"delta": {"text": "a"}, "padding": "x".repeat(padding)})]);
            let (agent, packed) = (Agent::new(&postern, json!({})).await, gzip(delta.as_bytes()));
            let (call, began) = (json!({"model": "m", "stream": true}), Instant::now());
            let (mut body, mut read) = (agent.open(MESSAGES, call).await.into_body(), 0);
            let sender = senders.recv().await.unwrap();
            if !model_is_slow {
                // Compressed, all of it is there at once, and more than the sockets hold.
                sender.send(packed.repeat(3 * STEPS)).await;
            }
            for step in 1..=STEPS {
                tokio::time::sleep(STEP).await;
                if model_is_slow {
                    sender.send(packed.clone()).await;
                }
                while read < step * delta.len() {
                    let frame = http_body_util::BodyExt::frame(&mut body).await.unwrap().unwrap();
                    read += frame.into_data().unwrap().len();
                }
            }
            drop(body);
            let output = agent.only_entry(&postern).await["tokens"]["output"].as_f64().unwrap();
            // A busy machine only adds to the time that has passed, and to what is charged for it.
            let (charged, passed) = (output / TOKENS_A_SECOND, began.elapsed().as_secs_f64());
            let is_right = if model_is_slow { charged < passed - 1.0 } else { charged > 1.5 };
            assert!(is_right, "{charged} of {passed} s, with a padding of {padding}");
        }
    });
}
