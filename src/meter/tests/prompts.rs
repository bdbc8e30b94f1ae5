use super::*;
use Dialect::*;

fn prompt(call: &ModelCall) -> Option<Prompt> {
    Prompt::read(call, b"scope")
}

/// The size that `next` is given, once `earlier` has been reported as 7 tokens.
fn size_after(earlier: &str, next: &str) -> Option<Size> {
    let history = PromptHistory::default();
    let [earlier, mut next] = [earlier, next].map(|it| read(AnthropicMessages, "/", it).unwrap());
    history.remember_prompt(prompt(&earlier)?.digest()?, 7);
    history.recall_prompt(&prompt(&next)?, &mut next);
    next.size
}

#[test]
fn only_what_is_new_is_bounded_by_its_bytes() {
    let earlier = r#"{"messages":[{"content":[{"type":"text","text":"a","cache_control":{}}]}],"max_tokens":9}"#;
    let next = r#"{ "messages": [{"content":"a"},{"content":"0123456789"}] }"#;
    assert_eq!(size_after(earlier, next), Some(Size { known: 7, bounded: 256 + 26 }));
}

#[test]
fn nothing_large_can_hide_behind_a_known_prefix() {
    let long = "x".repeat(5000);
    let call =
        |more: &str, items: &str| format!(r#"{{{more}"messages":[{{"content":"a"}}{items}]}}"#);
    let earlier = call("", "");
    for next in [
        call(r#""model":"other","#, ""),
        call(&format!(r#""tools":[{{"name":"{long}"}}],"#), ""),
        call(&format!(r#""messages":[{{"content":"{long}"}}],"#), ""),
        call(&format!(r#""system":[{{"text":"{long}"}}],"#), ""),
        call(&format!(r#""metadata":{{"a":["{long}"]}},"#), ""),
        call("", r#",{"content":[{"type":"document","source":{"type":"base64"}}]}"#),
        call("", r#",{"content":[{"source":{"type":"url"}}]}"#),
        call("", r#",{"content":[{"type":"image"}]}"#),
        format!(r#"{{"messages":[{{"content":"a","cache_control":"{long}"}}]}}"#),
    ] {
        assert!(size_after(&earlier, &next).is_none_or(|size| size.bounded > 5000), "{next:.80}");
    }
    // A later item, such as a compaction, may be why the earlier call was small.
    assert_eq!(size_after(&call("", r#",{"content":"b"}"#), &earlier), None);
    // A deferred tool is not counted until an item names it.
    let deferred =
        call(&format!(r#""tools":[{{"defer_loading":true,"description":"{long}"}}],"#), "");
    assert!(size_after(&deferred, &deferred).unwrap().bounded > 5000);
}

#[test]
fn each_counting_endpoint_gets_only_what_it_takes() {
    let (google, bedrock) = ("/v1beta/models/m:streamGenerateContent", "/model/m/converse-stream");
    for (dialect, path, body, expected) in [
        (
            AnthropicMessages,
            "/x/v1/messages",
            r#"{"model":"m","stream":true,"messages":[1]}"#,
            r#"/x/v1/messages/count_tokens {"model":"m","messages":[1]}"#,
        ),
        (
            OpenaiResponses,
            "/v1/responses/compact",
            r#"{"store":false,"input":"a"}"#,
            r#"/v1/responses/input_tokens {"input":"a"}"#,
        ),
        (
            Gemini,
            google,
            r#"{"contents":[]}"#,
            r#"/v1beta/models/m:countTokens {"generateContentRequest":{"model":"models/m","contents":[]}}"#,
        ),
        (
            BedrockConverse,
            bedrock,
            r#"{"messages":[],"inferenceConfig":{}}"#,
            r#"/model/m/count-tokens {"input":{"converse":{"messages":[]}}}"#,
        ),
        (
            BedrockInvoke,
            "/model/m/invoke",
            "{}",
            r#"/model/m/count-tokens {"input":{"invokeModel":{"body":"e30="}}}"#,
        ),
        (OpenaiResponses, "/v1/responses", r#"{"conversation":"c"}"#, ""),
        (AnthropicMessages, "/v1/messages", r#"{"thread":{"previous_message_id":"a"}}"#, ""),
        (Gemini, google, r#"{"contents":[{"parts":[{"fileData":{"fileUri":"files/a"}}]}]}"#, ""),
        (OpenaiChat, "/v1/chat/completions", "{}", ""),
    ] {
        let call = read(dialect, path, body).unwrap();
        let counting = Counting::of(&call, &prompt(&call).unwrap(), path);
        let shown = counting.map(|it| format!("{} {}", it.path, String::from_utf8_lossy(&it.body)));
        assert_eq!(shown.unwrap_or_default(), expected);
    }
}

#[test]
fn a_count_gets_a_margin_and_the_bytes_that_it_left_out() {
    let call =
        read(AnthropicMessages, "/", json!({"messages": [], "novel": "x".repeat(993)})).unwrap();
    let counting = Counting::of(&call, &prompt(&call).unwrap(), "/").unwrap();
    assert_eq!(counting.size(br#"{"input_tokens":5000}"#), Some(Size { known: 6100, bounded: 0 }));
    for wrong in ["{}", r#"{"input_tokens":0}"#, r#"{"input_tokens":-1}"#, "<html>"] {
        assert_eq!(counting.size(wrong.as_bytes()), None);
    }
}
