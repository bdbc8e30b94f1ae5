use super::*;
use crate::domain::Code;
use Dialect::*;

const GEMINI: &str = "/v1beta/models/m:generateContent";

fn worst(dialect: Dialect, body: impl ToString) -> Usd {
    let path = if dialect == Gemini { GEMINI } else { "/model/m/call" };
    quote(&read(dialect, path, body).unwrap(), "x").worst()
}

/// The body that goes out when $0.05 is held.
fn fitted(dialect: Dialect, path: &str, body: &str) -> String {
    let call = read(dialect, path, body).unwrap();
    let sent = quote(&call, "x").fit(&call, usd("0.05")).body;
    let sent = String::from_utf8(sent.to_vec()).unwrap();
    // The new limit makes the body a few bytes longer.
    assert!(quote(&read(dialect, path, &sent).unwrap(), "x").worst() < usd("0.0501"), "{sent}");
    sent
}

#[test]
fn what_parsers_could_read_differently_is_refused() {
    for body in [
        r#"{"model":"m","model":"big"}"#,
        r#"{"model":"m","mod\u0065l":"big"}"#,
        r#"{"model":"m","Model":"big"}"#,
        r#"{"model":"m","MAX_TOKENS":1}"#,
        r#"{"model":"m","max_tokens":1,"max_to\u212aens":9}"#,
        r#"{"model":"m","max_tokens":-1}"#,
        r#"{"model":"m","max_tokens":"9"}"#,
        r#"{"model":"m","n":1e999}"#,
        r#"{"model":"m","tools":[{"type":"function","type":"web_search"}]}"#,
        r#"{"model":"m","stream":"true"}"#,
        r#"{"model":["m"]}"#,
        r#"{"model":"m"}{"model":"big"}"#,
        r#"{"model":"m"} 1"#,
        r#"[{"model":"m"}]"#,
        r#"{"model":"m",}"#,
        r#"{"model":"m",/**/"n":9}"#,
        r#"{"model":"m""#,
        "",
    ] {
        assert_eq!(
            read(OpenaiChat, "/", body).err().map(|it| it.code),
            Some(Code::BadRequest),
            "{body}"
        );
    }
    let twice = r#"{"generationConfig":{},"generation_config":{"candidate_count":8}}"#;
    assert!(read(Gemini, GEMINI, twice).is_err());
    assert!(read(Gemini, GEMINI, r#"{"generationConfig":[{"candidateCount":8}]}"#).is_err());
    let inside = "\u{feff}{\"messages\":[{\"model\":1,\"model\":2}],\"model\":\"m\"}\r\n";
    assert_eq!(read(OpenaiChat, "/", inside).unwrap().model(), Some("m"));
}

#[test]
fn only_the_limits_change_when_a_call_is_lowered() {
    assert_eq!(
        fitted(
            AnthropicMessages,
            "/",
            r#"{ "max_tokens" : 64000,"model":"m","thinking":{"budget_tokens":32000},"t":1.10}"#
        ),
        r#"{ "max_tokens" : 4966,"model":"m","thinking":{"budget_tokens":3725},"t":1.10}"#
    );
    assert_eq!(
        fitted(OpenaiChat, "/", r#"{"model":"m","n":2,"stream":true,"stream_options":null}"#),
        r#"{"max_tokens":2480,"model":"m","n":2,"stream":true,"stream_options":{"include_usage":true}}"#
    );
    assert_eq!(fitted(Gemini, GEMINI, "{ }"), r#"{"generationConfig":{"maxOutputTokens":4974} }"#);
    assert_eq!(
        fitted(Gemini, GEMINI, r#"{"generation_config":{"max_output_tokens":0}}"#),
        r#"{"generation_config":{"max_output_tokens":4969}}"#
    );
    assert!(fitted(BedrockConverse, "/model/m/converse", "{}").contains("maxTokens"));
    assert!(fitted(OpenaiResponses, "/", r#"{"model":"m"}"#).contains("max_output_tokens"));
}

#[test]
fn a_call_that_fits_goes_unchanged() {
    let body = r#"{ "model": "m", "max_tokens": 10.0 }"#;
    let call = read(OpenaiChat, "/", body).unwrap();
    let mut quote = quote(&call, "x");
    assert_eq!(quote.fit(&call, quote.worst()).body, body);
}

#[test]
fn input_that_is_not_in_the_request_may_fill_the_window() {
    let message =
        |part: Value| json!({"model": "m", "max_tokens": 1, "messages": [{"content": [part]}]});
    let window = usd("0.1");
    for (dialect, body) in [
        (AnthropicMessages, message(json!({"type": "document", "source": {"data": "JVBE"}}))),
        (AnthropicMessages, message(json!({"source": {"type": "file", "file_id": "f"}}))),
        (
            AnthropicMessages,
            json!({"model": "m", "max_tokens": 1, "thread": {"previous_message_id": "a"}}),
        ),
        (OpenaiChat, message(json!({"file": {"file_id": "f"}}))),
        (
            AnthropicMessages,
            message(json!({"type": "document", "source": {"type": "text"}, "citations": {}})),
        ),
        (
            AnthropicMessages,
            message(
                json!({"type": "document", "source": {"type": "base64"}, "x": {"source": {"type": "text"}}}),
            ),
        ),
        (
            OpenaiResponses,
            json!({"model": "m", "max_output_tokens": 1, "input": [{"type": "reasoning", "id": "rs_1", "content": [], "encrypted_content": ""}]}),
        ),
        (
            OpenaiResponses,
            json!({"model": "m", "max_output_tokens": 1, "previous_response_id": "r"}),
        ),
        (
            OpenaiResponses,
            json!({"model": "m", "max_output_tokens": 1, "input": [{"id": "msg_1"}]}),
        ),
        (
            OpenaiResponses,
            json!({"model": "m", "max_output_tokens": 1, "input": [{"type": null, "id": "msg_1"}]}),
        ),
        (
            OpenaiChat,
            json!({"model": "m", "max_tokens": 1, "extra_body": {"google": {"cached_content": "c"}}}),
        ),
        (Gemini, json!({"continuationToken": "c", "generationConfig": {"maxOutputTokens": 1}})),
        (BedrockConverse, json!({"promptVariables": {}, "inferenceConfig": {"maxTokens": 1}})),
        (Gemini, json!({"cached_content": "c", "generationConfig": {"maxOutputTokens": 1}})),
    ] {
        assert!(worst(dialect, body.clone()) > window, "{body}");
    }
    let twice = r#"{"model": "m", "max_output_tokens": 1,
        "input": [{"type": "message", "type": null, "id": "msg_1"}]}"#;
    assert!(worst(OpenaiResponses, twice) > window);
    let items = json!([{"id": "a", "content": [{}]}, {"type": "function_call", "id": "b"},
        {"type": "reasoning", "id": "c", "encrypted_content": "gAAA"}]);
    assert!(
        worst(OpenaiResponses, json!({"model": "m", "max_output_tokens": 1, "input": items}))
            < window
    );
    let schema = json!({"schema": {"properties": {"document": {}, "file_id": {}}}});
    assert!(worst(OpenaiChat, json!({"model": "m", "max_tokens": 1, "format": schema})) < window);
    let own_tool = message(json!({"input": {"file_id": "f", "image_url": "https://a.test"}}));
    assert!(read(AnthropicMessages, "/", &own_tool).unwrap().provider_tools().is_empty());
    assert!(worst(AnthropicMessages, own_tool) < usd("0.001"));
}

#[test]
fn tools_that_reach_the_network_are_named() {
    let part = |part: Value| json!({"messages": [{"content": [part]}]});
    let (url, fetch) = ("https://a.test/x", json!({"type": "web_fetch_20260318"}));
    for (dialect, body, expected) in [
        (
            AnthropicMessages,
            json!({"tools": [{"name": "web_search"}, {"type": "bash_20250124"}]}),
            "",
        ),
        (AnthropicMessages, json!({"tools": [{"type": "web_fetch_20250910"}]}), "web_fetch"),
        (AnthropicMessages, json!({"tools": [{"type": "novel_20280101"}]}), "novel"),
        (AnthropicMessages, json!({"mcp_servers": [{"type": "url", "url": url}]}), "mcp"),
        (AnthropicMessages, part(json!({"source": {"type": "url", "url": url}})), "url_input"),
        (OpenaiChat, part(json!({"image_url": {"url": url}})), "url_input"),
        (OpenaiChat, part(json!({"image_url": {"url": "data:image/png;base64,AA"}})), ""),
        (AnthropicMessages, part(json!({"tool": {"definition": fetch}})), "web_fetch"),
        (AnthropicMessages, part(json!({"input": {"tool": {"definition": fetch}}})), ""),
        (OpenaiResponses, json!({"input": [{"tools": [{"type": "mcp"}]}]}), "mcp"),
        (OpenaiResponses, json!({"input": [{"content": [{"file_url": url}]}]}), "url_input"),
        (
            OpenaiResponses,
            json!({"prompt": {"variables": {"args": {"image_url": url}}}}),
            "url_input",
        ),
        (OpenaiChat, json!({"web_search_options": {}}), "web_search"),
        (OpenaiChat, json!({"model": "openai/gpt-5:online"}), "web_search"),
        (
            OpenaiResponses,
            json!({"tools": [{"type": "web_search_preview_2025_03_11"}]}),
            "web_search",
        ),
        (Gemini, json!({"tools": {"google_search": {}, "functionDeclarations": []}}), "web_search"),
        (Gemini, json!({"tools": [{"urlContext": {}}]}), "web_fetch"),
    ] {
        assert_eq!(
            read(dialect, "/", &body).unwrap().provider_tools().join(" "),
            expected,
            "{body}"
        );
    }
}

#[test]
fn the_worst_case_grows_with_tool_uses_and_other_models() {
    let with = |tool: Value| {
        worst(AnthropicMessages, json!({"model": "m", "max_tokens": 1, "tools": [tool]}))
    };
    let search = |uses: u64| with(json!({"type": "web_search_20250305", "max_uses": uses}));
    assert!(search(9) - search(1) > usd("0.08"));
    assert_eq!(search(u64::MAX), Usd::MAX);
    assert!(with(json!({"type": "advisor_20260301", "model": "m"})) > usd("5"));
    assert!(with(json!({"type": "advisor", "model": "m", "max_tokens": 1000})) < usd("0.5"));
    let advisor = |key: &str| with(json!({"type": "advisor", "model": "m", key: {"ttl": "1h"}}));
    assert!(advisor("caching") > advisor("unknown"));

    let routed = |uses: u64| {
        let plugins = json!([{"id": "web", "max_uses": uses}]);
        worst(OpenaiResponses, json!({"model": "m", "max_tool_calls": 1, "plugins": plugins}))
    };
    assert!(routed(9) - routed(1) > usd("0.08"));
    let mut limited = json!({"model": "m", "max_tool_calls": 1, "tools": [{"type": "web_search"}]});
    let once = worst(OpenaiResponses, limited.clone());
    limited["stop_server_tools_when"] = json!([]);
    assert!(worst(OpenaiResponses, limited) - once > usd("0.08"));
}

#[test]
fn what_cannot_be_priced_says_how_to_fix_it() {
    let unknown = |dialect, path, body: Value, provider| {
        let refusal = quote(&read(dialect, path, body).unwrap(), provider).unknown().cloned();
        refusal.map(|it| format!("{} {}", it.message, it.fix.unwrap())).unwrap_or_default()
    };
    assert!(unknown(OpenaiChat, "/", json!({"model": "new"}), "x").contains("[price.\"new\"]"));
    let fast = json!({"model": "claude-haiku-4-5", "speed": "fast"});
    assert!(unknown(AnthropicMessages, "/", fast, "anthropic").contains("claude-haiku-4-5@fast"));
    let priority = json!({"model": "gpt-4o", "service_tier": "priority"});
    assert_eq!(unknown(OpenaiChat, "/", priority, "openai"), "");
    let background = json!({"model": "m", "background": true});
    assert!(unknown(OpenaiResponses, "/", background, "openai").contains("background"));
    let agents = json!({"model": "m", "multi_agent": {"enabled": true}});
    assert!(unknown(OpenaiResponses, "/", agents, "openai").contains("agents"));
    let deferred = json!({"model": "m", "deferred_tools": {}});
    assert!(unknown(AnthropicMessages, "/", deferred, "openrouter").contains("search for tools"));
    let kept = json!({"model": "m", "prompt_cache_options": {"ttl": "12h"}});
    assert!(unknown(OpenaiChat, "/", kept, "openai").contains("cache"));
    let quick =
        json!({"serviceTier": {"type": "default"}, "performanceConfig": {"latency": "optimized"}});
    assert!(unknown(BedrockConverse, "/model/m/converse", quick, "aws").contains("m@optimized"));
    let both =
        json!({"serviceTier": {"type": "auto"}, "performanceConfig": {"latency": "optimized"}});
    assert!(unknown(BedrockConverse, "/model/m/converse", both, "aws").contains('+'));
    let fast = json!({"speed": "fast"});
    assert!(unknown(BedrockInvoke, "/model/m/invoke", fast, "aws").contains("m@fast"));
    let stored = json!({"model": "openai/gpt-5@preset/mine"});
    assert!(unknown(OpenaiChat, "/", stored, "openrouter").contains("preset"));
    let image = "/model/amazon.nova-canvas-v1:0/invoke";
    assert!(unknown(BedrockInvoke, image, json!({}), "aws").contains("nova-canvas"));
    assert!(unknown(OpenaiChat, "/", json!({"model": "nobodys"}), "groq").contains("nobodys"));
    assert_eq!(unknown(OpenaiChat, "/", json!({"model": "llama-9"}), "groq"), "");
    let filtered = "/v1beta/models/m:generateContent?%24fields=candidates";
    assert!(unknown(Gemini, filtered, json!({}), "google").contains("filtered"));
}

#[test]
fn no_spelling_tier_plugin_or_zero_lowers_the_worst_case() {
    let call =
        read(OpenaiChat, "/openai/%64eployments/dear/chat/completions", json!({"model": "m"}));
    assert_eq!(call.unwrap().model(), Some("dear"));
    for more in [json!({"service_tier": "priority"}), json!({"plugins": [{"id": "file-parser"}]})] {
        let mut body = more;
        body["model"] = "m".into();
        assert!(
            quote(&read(OpenaiChat, "/", &body).unwrap(), "openrouter").unknown().is_some(),
            "{body}"
        );
    }
    let call = read(AnthropicMessages, "/", json!({"model": "m", "max_tokens": 0})).unwrap();
    assert!(quote(&call, "anthropic").worst() < usd("0.01"));
    assert!(quote(&call, "openrouter").worst() > usd("0.5"));
}

#[test]
fn searches_and_fallbacks_are_paid_for() {
    let charged = |dialect, request: Value, response: Value| {
        let quote = quote(&read(dialect, "/", request).unwrap(), "openai");
        let is_complete = !response.is_null();
        let reading = reading(dialect, &[response.to_string().as_bytes()], is_complete);
        quote.charge(reading, lasting(0), Usd::MAX).unwrap().cost_usd
    };
    let searching = json!({"model": "m", "stream": true, "tools": [{"type": "web_search"}]});
    assert!(charged(OpenaiResponses, searching, Value::Null) > usd("0.1"));
    let response = |model, tokens| json!({"model": model, "usage": {"prompt_tokens": tokens, "completion_tokens": 0}});
    let plugin = json!({"model": "m", "plugins": [{"id": "web"}]});
    assert_eq!(charged(OpenaiChat, plugin, response("m", 10_000)), usd("0.02"));
    let fallback = json!({"model": "m", "models": ["gpt-4o"]});
    assert_eq!(charged(OpenaiChat, fallback, response("gpt-4o", 10_000)), usd("0.025"));
}

#[test]
fn a_rejected_limit_is_lowered_to_what_the_error_says_and_then_to_what_any_model_takes() {
    let next = |error: &str, max_output| {
        let mut quirks = Quirks { max_output, ..Quirks::default() };
        let sent = Additions { stream_options: false, limit: Some(max_output.unwrap_or(99_000)) };
        sent.learn_from(error.as_bytes(), &mut quirks).then(|| quirks.max_output.unwrap())
    };
    assert_eq!(next("max_tokens is too large: 99000. At most 16384", None), Some(16_384));
    assert_eq!(next("maxOutputTokens is from 1 (inclusive) to 8193 (exclusive)", None), Some(8192));
    assert_eq!(next("max_tokens and the prompt exceed 32768", Some(32_768)), Some(4096));
    assert_eq!(next("max_tokens is too large", Some(4096)), None);
    assert_eq!(next("the prompt has 20000 images", None), None);
}

#[test]
fn a_limit_that_compaction_ignores_does_not_lower_its_hold() {
    let call = read(OpenaiResponses, "/compact", json!({"model": "m", "max_output_tokens": 1}));
    assert!(quote(&call.unwrap(), "openai").minimum() > usd("0.32"));
}

#[test]
fn a_host_that_takes_no_limit_is_sent_none_and_held_for_an_ample_one() {
    for body in [json!({"model": "m"}), json!({"model": "m", "max_output_tokens": 16})] {
        let mut call = read(OpenaiResponses, "/responses", &body).unwrap();
        call.forbid_limit();
        let mut quote = quote(&call, "openai");
        let least = quote.minimum();
        assert!(least > usd("0.32") && quote.worst() > usd("0.5"));
        let sent = quote.fit(&call, least);
        assert_eq!((sent.body, sent.lowered_to), (body.to_string().into(), None));
    }
}
