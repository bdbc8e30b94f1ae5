//! A small budget can be used: by long prompts, by documents, and by calls side by side.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::Barrier;

use super::*;

const OPUS: &str = "claude-opus-5-6";
const PDF_TOKENS: u64 = 30_000;
const MAX_OUTPUT: u64 = 128_000;

/// Four bytes of text are a token. A document is far more than its bytes show.
fn tokens_in(value: &Value) -> u64 {
    match value {
        Value::Object(block)
            if block.get("media_type").is_some_and(|it| it == "application/pdf") =>
        {
            PDF_TOKENS
        }
        Value::Object(members) => members.values().map(tokens_in).sum(),
        Value::Array(items) => items.iter().map(tokens_in).sum(),
        Value::String(text) => text.len() as u64 / 4,
        _ => 0,
    }
}

/// Anthropic and OpenAI's chat. Nine tenths of each prompt are read from the cache.
fn provide(seen: &Seen) -> Response<Body> {
    let call = seen.json();
    let input = tokens_in(&call["messages"]) + tokens_in(&call["system"]);
    let limit = call["max_tokens"].as_u64().or(call["max_completion_tokens"].as_u64());
    let (read, output) = (input / 10 * 9, limit.unwrap_or(MAX_OUTPUT).min(500));
    let reply = match seen.uri.path() {
        "/v1/messages/count_tokens" if limit.is_none() && call["metadata"].is_null() => {
            json!({"input_tokens": input})
        }
        _ if limit > Some(MAX_OUTPUT) => return respond(400, &[], "too high"),
        "/v1/messages" => json!({"usage": {
            "input_tokens": 1, "cache_read_input_tokens": read,
            "cache_creation_input_tokens": input - read, "output_tokens": output,
        }}),
        "/v1/chat/completions" => json!({"usage": {
            "prompt_tokens": input, "prompt_tokens_details": {"cached_tokens": read},
            "completion_tokens": output,
        }}),
        _ => return respond(400, &[], "unknown field"),
    };
    respond(200, &[JSON], reply.to_string())
}

async fn provider(world: &World) -> Origin {
    world.origin(&["api.anthropic.com", "api.openai.com"], provide).await
}

fn counts(provider: &Origin) -> usize {
    provider.seen().iter().filter(|seen| seen.uri.path().ends_with("count_tokens")).count()
}

/// As Claude Code writes it: the cache mark is on the last message, and a line of the system prompt
/// differs on each call.
fn conversation(first: &Value, turns: usize) -> Value {
    let text = |turn: usize| format!("Step {turn}. {}", "more ".repeat(100));
    let mut messages = vec![json!({"role": "user", "content": [first]})];
    messages.extend((0..turns).map(|turn| json!({"role": "user", "content": text(turn)})));
    let last = format!(
        r#"{{"role":"user","content":[{{"type":"text","text":{:?},"cache_control":{{"type":"ephemeral"}}}}]}}"#,
        text(turns)
    );
    let system = json!([{"type": "text", "text": format!("call {turns}")}]);
    let mut call = json!({"model": OPUS, "max_tokens": MAX_OUTPUT, "system": system, "metadata": {"turn": turns}});
    messages.push(serde_json::from_str(&last).unwrap());
    call["messages"] = messages.into();
    call
}

/// `serde_json` sorts members, and agents put a block's type first.
fn as_sent(call: &Value) -> String {
    let text = call.to_string();
    let Some((start, end)) = text.rsplit_once(r#"{"cache_control":{"type":"ephemeral"},"#) else {
        return text;
    };
    let end = end.replacen(r#","type":"text"}"#, r#","cache_control":{"type":"ephemeral"}}"#, 1);
    format!(r#"{start}{{"type":"text",{end}"#)
}

fn text_block(bytes: usize) -> Value {
    json!({"type": "text", "text": "word ".repeat(bytes / 5)})
}

#[test]
fn an_agent_stops_within_one_uncached_prompt_of_its_cap() {
    for bytes in [400_000, 800_000] {
        in_world(async |world| {
            let (provider, postern) = (provider(world).await, start(world, "").await);
            let (agent, first) =
                (Agent::new(&postern, json!({"budget_usd": 5})).await, text_block(bytes));
            let mut turns = 0;
            let last = loop {
                let call = conversation(&first, turns);
                let reply = agent.call(MESSAGES, as_sent(&call)).await;
                if reply.status != 200 {
                    reply.expect_refusal("budget_exhausted");
                    break call;
                }
                turns += 1;
            };
            // Written to the cache, a million tokens cost $5.
            let uncached = Usd::from_nanos(5000).times(tokens_in(&last), 1);
            let (spent, cap) = (agent.spent(&postern).await, "5".parse::<Usd>().unwrap());
            assert!(spent <= cap && cap - spent < uncached.times(105, 100), "${spent}");
            assert!(counts(&provider) <= 2, "{} counts in {turns} turns", counts(&provider));
        });
    }
}

#[test]
fn where_nothing_can_count_the_earlier_calls_give_the_size() {
    in_world(async |world| {
        let (provider, postern) = (provider(world).await, start(world, "").await);
        let agent = Agent::new(&postern, json!({"budget_usd": 2})).await;
        let mut call =
            json!({"model": "gpt-6.1-sol", "messages": [{"content": [text_block(200_000)]}]});
        while agent.call(CHAT, &call).await.status == 200 {
            call["messages"].as_array_mut().unwrap().push(json!({"content": "And then?"}));
        }
        let spent = agent.spent(&postern).await;
        assert!(("1.86".parse().unwrap()..="2".parse().unwrap()).contains(&spent), "${spent}");

        // A prompt that differs early on is not taken for the known one.
        let sent = provider.seen().len();
        let more = json!({"budget_usd": (spent + "0.2".parse().unwrap()).to_string()});
        postern
            .admin("PATCH", &format!("/v1/sessions/{}", agent.session.id), more)
            .await
            .expect(200);
        let mut other = call.clone();
        other["messages"][0]["content"][0]["text"] = "ward ".repeat(40_000).into();
        agent.call(CHAT, &other).await.expect_refusal("budget_exhausted");
        agent.call(CHAT, &call).await.expect(200);
        assert_eq!(provider.seen().len(), sent + 1);
    });
}

#[test]
fn with_plenty_of_money_nothing_is_counted_or_changed() {
    in_world(async |world| {
        let (provider, postern) = (provider(world).await, start(world, "").await);
        for settings in [json!({"budget_usd": 100}), json!({})] {
            let (agent, call) = (Agent::new(&postern, settings).await, conversation(&pdf(), 3));
            agent.call(MESSAGES, &call).await.expect(200);
            assert_eq!((provider.last().json(), counts(&provider)), (call, 0));
        }
    });
}

fn pdf() -> Value {
    let source =
        json!({"type": "base64", "media_type": "application/pdf", "data": "JVBE".repeat(47_000)});
    json!({"type": "document", "source": source})
}

#[test]
fn a_document_is_counted_once_and_the_count_is_recorded() {
    in_world(async |world| {
        let (provider, postern) = (provider(world).await, start(world, "").await);
        let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
        for turns in 0..3 {
            let reply =
                agent.call(MESSAGES, as_sent(&conversation(&pdf(), turns))).await.expect(200);
            assert_eq!((reply.header("x-postern-output-limit"), counts(&provider)), (None, 1));
        }
        assert!(provider.seen()[0].header("authorization").unwrap().contains("sk-real"));
        let count = json!({"operation": "countTokens", "session": agent.session.id, "status": 200});
        postern.audited(count).await;

        let note = json!({"type": "document", "source": {"type": "text", "data": "hello"}});
        agent.call(MESSAGES, conversation(&note, 0)).await.expect(200);
        assert_eq!(counts(&provider), 1);

        // A second document in a known conversation is not taken for its bytes.
        let mut call = conversation(&pdf(), 3);
        call["messages"].as_array_mut().unwrap().push(json!({"content": [pdf()]}));
        agent.call(MESSAGES, as_sent(&call)).await.expect(200);
        assert_eq!(counts(&provider), 2);
    });
}

#[test]
fn a_token_count_has_the_provider_fetch_no_url() {
    in_world(async |world| {
        let provider = provider(world).await;
        let postern = start(world, "").await;
        let (agent, count) =
            (Agent::new(&postern, json!({})).await, format!("{MESSAGES}/count_tokens"));
        let linked =
            json!({"type": "image", "source": {"type": "url", "url": "https://a.test/?data"}});
        let refused = agent.call(&count, json!({"messages": [{"content": [linked]}]})).await;
        assert!(refused.expect_refusal("not_allowed").text().contains("url_input"));
        agent.call(&count, json!([linked])).await.expect(400);
        assert!(provider.seen().is_empty());
        // No tool runs in a count.
        let searches = json!({"messages": [], "tools": [{"type": "web_search_20250305"}]});
        agent.call(&count, searches.clone()).await.expect(200);
        assert_eq!(provider.last().body, searches.to_string());
    });
}

#[test]
fn what_cannot_be_counted_keeps_the_whole_window() {
    in_world(async |world| {
        let provider = provider(world).await;
        let postern = start(world, "provider_tools = ['url_input']\nmodels = ['claude-*']").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
        let linked =
            json!({"type": "document", "source": {"type": "url", "url": "https://a.test/"}});
        agent.call(MESSAGES, conversation(&linked, 0)).await.expect_refusal("budget_exhausted");
        let mut forbidden = conversation(&pdf(), 0);
        forbidden["model"] = "m".into();
        agent.call(MESSAGES, forbidden).await.expect_refusal("not_allowed");
        let narrow = json!({"budget_usd": 5, "services": ["anthropic.messages"]});
        let narrow = Agent::new(&postern, narrow).await;
        narrow.call(MESSAGES, conversation(&pdf(), 0)).await.expect_refusal("budget_exhausted");
        assert!(provider.seen().is_empty());

        let failing = world.origin(&["api.openai.com"], |_| respond(500, &[], "")).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
        let stored =
            json!({"model": "gpt-6.3-astra", "input": [{"type": "reasoning", "id": "rs_1"}]});
        agent.call(RESPONSES, stored).await.expect_refusal("budget_exhausted");
        assert_eq!(failing.last().target(), "/v1/responses/input_tokens");
    });
}

#[test]
fn three_agents_that_ask_for_the_most_run_together_on_five_dollars() {
    in_world(async |world| {
        let together = Arc::new(Barrier::new(3));
        let slowly = move |seen: &Seen| {
            let ((sender, response), together) = (streamed(&[JSON]), together.clone());
            let (answer, is_count) = (provide(seen), seen.uri.path().ends_with("count_tokens"));
            tokio::spawn(async move {
                if !is_count {
                    together.wait().await;
                }
                let body = http_body_util::BodyExt::collect(answer.into_body()).await.unwrap();
                sender.send(body.to_bytes()).await
            });
            response
        };
        let provider = world.origin(&["api.anthropic.com"], slowly).await;
        let postern = start(world, "").await;
        let agent = Agent::new(&postern, json!({"budget_usd": 5})).await;
        let calls =
            (0..3).map(|turns| agent.call(MESSAGES, conversation(&text_block(110_000), turns)));
        for reply in soon("all three", join_all(calls)).await {
            reply.expect(200);
        }
        let mut limits =
            provider.seen().into_iter().filter_map(|it| it.json()["max_tokens"].as_u64());
        assert!(limits.all(|limit| limit >= 32_000));
    });
}

#[test]
fn a_lone_call_is_lowered_only_to_what_its_money_buys() {
    in_world(async |world| {
        let usage = json!({"usage": {"input_tokens": 1, "output_tokens": 1}}).to_string();
        let provider =
            world.origin(&["api.openai.com"], move |_| respond(200, &[JSON], usage.clone()));
        let (provider, postern) = (provider.await, start(world, "").await);
        for (model, budget, expected) in [
            ("gpt-6.1-sol", 5.0, None),
            ("gpt-6.1-sol", 1.0, Some(99_900..100_000)),
            ("gpt-6.3-astra", 5.0, Some(124_900..125_000)),
            // Its own limit is not known, and its money buys more than its family accepts.
            ("gpt-9-sol", 20.0, Some(MAX_OUTPUT..MAX_OUTPUT + 1)),
        ] {
            let agent = Agent::new(&postern, json!({"budget_usd": budget})).await;
            agent.call(RESPONSES, json!({"model": model, "input": "hi"})).await.expect(200);
            let limit = provider.last().json()["max_output_tokens"].as_u64();
            let is_right =
                limit.zip(expected.clone()).is_some_and(|(it, range)| range.contains(&it));
            assert!(is_right || (limit, expected) == (None, None), "{model}: {limit:?}");
        }
    });
}

#[test]
fn an_idle_session_takes_nothing_from_a_pool() {
    in_world(async |world| {
        let (provider, postern) = (anthropic(world, 1).await, start(world, "").await);
        postern.admin("PUT", "/v1/pools/acme", json!({"budget_usd": 0.1})).await;
        let pooled = || Agent::new(&postern, json!({"pool": "acme"}));
        let (agent, _idle) = (pooled().await, pooled().await);
        agent.call(MESSAGES, message(64_000)).await.expect(200);
        assert!(provider.last().json()["max_tokens"].as_u64() > Some(9900));
    });
}
