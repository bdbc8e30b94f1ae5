//! What a profile or a budget refuses, and what goes on working.

use super::*;

fn fix(reply: Reply, code: &str) -> String {
    reply.expect_refusal(code).json()["fix"].as_str().unwrap().to_owned()
}

#[test]
fn models_and_provider_tools_are_held_to_the_profile() {
    in_world(async |world| {
        anthropic(world, 10).await;
        let postern = start(world, "models = [\"m\"]\nprovider_tools = [\"web_search\"]").await;
        let agent = Agent::new(&postern, json!({})).await;
        let with = async |key: &str, value: Value| {
            let mut body = message(10);
            body[key] = value;
            agent.call(MESSAGES, body).await
        };
        with("tools", json!([{"type": "web_search_20250305"}, {"name": "own"}])).await.expect(200);
        for (key, value, line) in [
            ("model", json!("big"), "\"big\" to `models`"),
            ("fallbacks", json!([{"model": "big"}]), "\"big\" to `models`"),
            ("tools", json!([{"type": "advisor_20260301", "model": "big"}]), "\"big\" to `models`"),
            ("tools", json!([{"type": "web_fetch_20250910"}]), "\"web_fetch\" to `provider_tools`"),
            ("mcp_servers", json!([{"url": "https://a.test"}]), "\"mcp\" to `provider_tools`"),
        ] {
            let id =
                with(key, value).await.expect_refusal("not_allowed").json()["request_id"].clone();
            let audited = postern.audited(json!({ "request_id": id })).await;
            assert_eq!(audited["fix"], format!("add {line} in [profile.default]"));
        }
    });
}

#[test]
fn a_budget_refuses_what_it_cannot_meter() {
    in_world(async |world| {
        let provider = world.origin(&["api.openai.com"], ok).await;
        let postern =
            start(world, "allow = ['api.openai.com']\n[prices]\nunknown = 'refuse'").await;
        let capped = Agent::new(&postern, json!({"budget_usd": 100})).await;
        let free = Agent::new(&postern, json!({})).await;
        let unknown = json!({"model": "new"});
        assert!(fix(capped.call(CHAT, &unknown).await, "unmetered").contains("[price.\"new\"]"));
        for (line, body) in [
            (CHAT, unknown),
            (RESPONSES, json!({"model": "m", "background": true})),
            (RESPONSES, json!({"model": "m", "tools": [{"type": "image_generation"}]})),
            ("POST https://api.openai.com/v1/images/generations", json!({})),
            ("POST https://api.openai.com/v1/audio/speech", json!({})),
        ] {
            capped.call(line, &body).await.expect(402).expect_refusal("unmetered");
            free.call(line, &body).await.expect(200);
        }
        let unpriced = Agent::new(&postern, json!({})).await;
        unpriced.call(CHAT, json!({"model": "new"})).await.expect(200);
        unpriced.settled(&postern).await;
        for command in [&["session", "show"][..], &["usage", "--session"]] {
            let shown = postern.cli(&[command, &[&unpriced.session.id]].concat()).await.ok();
            assert!(shown.contains("unpriced") && !shown.contains("0.00"), "{shown}");
        }
        // An `allow` rule for the host is no way round: each of these is refused or charged.
        for path in [
            "/v1/batches",
            "/v1/chat/completions/",
            "/v1/Chat/completions",
            "/v1//chat/completions",
        ] {
            let reply =
                capped.call(&format!("POST https://api.openai.com{path}"), message(1)).await;
            let sent = provider.seen().len() - 6;
            assert_eq!(capped.entries(&postern).await.len(), sent, "{path}: {reply:?}");
        }
    });
}

#[test]
fn free_operations_work_at_the_cap_and_a_higher_budget_counts_at_once() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], ok).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 0})).await;
        let refused = agent.call(MESSAGES, message(10)).await.expect(402);
        assert_eq!(refused.header("x-should-retry"), Some("false"));
        assert_eq!(refused.json()["error"]["type"], "billing_error");
        agent.call(&format!("{MESSAGES}/count_tokens"), message(10)).await.expect(200);
        agent.call("GET https://api.anthropic.com/v1/models", "").await.expect(200);

        let path = format!("/v1/sessions/{}", agent.session.id);
        postern.admin("PATCH", &path, json!({"budget_usd": 1})).await.expect(200);
        agent.call(MESSAGES, message(10)).await.expect(200);
    });
}

#[test]
fn stored_input_holds_a_whole_window_unless_its_size_is_known() {
    in_world(async |world| {
        let answer = json!({"id": "resp_1", "usage": {"input_tokens": 900, "output_tokens": 100}});
        world.origin(&["api.openai.com"], move |_| respond(200, &[JSON], answer.to_string())).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 0.1})).await;
        let after = |id: Option<&str>| json!({"model": "m", "max_output_tokens": 100, "previous_response_id": id});
        agent.call(RESPONSES, after(Some("resp_1"))).await.expect_refusal("budget_exhausted");
        agent.call(RESPONSES, after(None)).await.expect(200);
        agent.call(RESPONSES, after(Some("resp_1"))).await.expect(200);
    });
}

#[test]
fn a_host_of_ones_own_is_metered_on_every_way_in() {
    in_world(async |world| {
        let answer = json!({"usage": {"prompt_tokens": 100, "completion_tokens": 10}});
        world.origin(&["llm.test"], move |_| respond(200, &[JSON], answer.to_string())).await;
        let own = r#"
            [profile.own]
            services = ["own"]
            [service.own]
            hosts = ["llm.test"]
            secret = "env:KEY"
            operations.chat = { request = "POST /chat", meter = "openai-chat" }
        "#;
        let (postern, sandbox) = (start(world, own).await, world.sandbox().await);
        let session =
            postern.session_for(&sandbox, json!({"profile": "own", "budget_usd": 1})).await;
        for way in [Way::Transparent, Way::Connect, Way::Gateway("own")] {
            let key = [("authorization", &*session.bearer("own"))];
            let call = request("POST https://llm.test/chat", &key, message(10).to_string());
            sandbox.client(way).session(&session).send(call).await.expect(200);
        }
        let named = json!({"service": "own", "method": "chat", "args": message(10)});
        let call = request("POST http://postern.internal/api/proxy", &[], named.to_string());
        sandbox.client(Way::Transparent).send(call).await.expect(200);
        eventually("four charges", async || postern.usage(&session).await["cost_usd"] == "0.0008")
            .await;
    });
}
