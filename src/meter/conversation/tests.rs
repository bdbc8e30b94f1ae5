use serde_json::{Value, json};

use super::{Conversation, Part};

fn shown(parts: &[Part]) -> Vec<String> {
    let line = |Part { role, kind, name, text }: &Part| {
        format!("{role:?} {kind:?} {}{text}", name.as_deref().unwrap_or(""))
    };
    parts.iter().map(line).collect()
}

fn events(events: &Value) -> String {
    events.as_array().unwrap().iter().map(|it| format!("event: x\r\ndata: {it}\r\n\r\n")).collect()
}

/// For each format: the second request of one conversation, and the stream of the first response.
fn formats() -> [(Value, &'static str, Value); 5] {
    let (path, start, end) = (json!({ "path": "." }), "{\"path\": ", "\".\"}");
    [
        (
            json!({ "system": [{ "type": "text", "text": "Be brief." }], "messages": [
                { "role": "user", "content": "List files." },
                { "role": "assistant", "content": [
                    { "type": "thinking", "thinking": "Easy.", "signature": "x" },
                    { "type": "text", "text": "Sure." },
                    { "type": "tool_use", "id": "1", "name": "ls", "input": path },
                ] },
                { "role": "user", "content": [{ "type": "tool_result", "content": [{ "type": "text", "text": "a.rs" }] }] },
            ] }),
            "messages",
            json!([
                { "type": "content_block_start", "content_block": { "type": "thinking", "thinking": "" } },
                { "delta": { "thinking": "Easy." } },
                { "content_block": { "type": "text", "text": "" } },
                { "delta": { "text": "Su" } }, { "delta": { "text": "re." } },
                { "content_block": { "type": "tool_use", "name": "ls", "input": {} } },
                { "delta": { "partial_json": start } }, { "delta": { "partial_json": end } },
            ]),
        ),
        (
            json!({ "instructions": "Be brief.", "messages": [
                { "role": "user", "content": "List files." },
                { "role": "assistant", "content": "Sure.", "tool_calls": [
                    { "type": "function", "function": { "name": "ls", "arguments": path.to_string() } },
                ] },
                { "role": "tool", "content": "a.rs" },
            ] }),
            "messages",
            json!([
                { "choices": [{ "delta": { "reasoning_content": "Easy.", "content": null } }] },
                { "choices": [{ "delta": { "content": "Sure." } }] },
                { "choices": [{ "delta": { "tool_calls": [{ "function": { "name": "ls", "arguments": start } }] } }] },
                { "choices": [{ "delta": { "tool_calls": [{ "function": { "arguments": end } }] } }] },
            ]),
        ),
        (
            json!({ "instructions": "Be brief.", "input": [
                { "type": "message", "role": "user", "content": [{ "type": "input_text", "text": "List files." }] },
                { "type": "function_call", "name": "ls", "arguments": path.to_string() },
                { "type": "function_call_output", "output": "a.rs" },
            ] }),
            "input",
            json!([
                { "type": "response.reasoning_summary_text.delta", "delta": "Ea" },
                { "type": "response.output_item.done", "item": { "type": "reasoning", "summary": [{ "text": "Easy." }] } },
                { "type": "response.output_text.delta", "delta": "Sure." },
                { "type": "response.output_item.added", "item": { "type": "function_call", "name": "ls", "arguments": "" } },
                { "type": "response.function_call_arguments.delta", "delta": path.to_string() },
            ]),
        ),
        (
            json!({ "systemInstruction": { "role": "user", "parts": [{ "text": "Be brief." }] }, "contents": [
                { "role": "user", "parts": [{ "text": "List files." }] },
                { "role": "model", "parts": [{ "text": "Sure." }, { "functionCall": { "name": "ls", "args": path } }] },
                { "role": "user", "parts": [{ "functionResponse": { "response": "a.rs" } }] },
            ] }),
            "contents",
            json!([
                { "candidates": [{ "content": { "parts": [{ "text": "Easy.", "thought": true }, { "text": "Su" }] } }] },
                { "candidates": [{ "content": { "parts": [{ "text": "re." }, { "functionCall": { "name": "ls", "args": path } }] } }] },
            ]),
        ),
        (
            json!({ "system": [{ "text": "Be brief." }, { "cachePoint": {} }], "messages": [
                { "role": "user", "content": [{ "text": "List files." }] },
                { "role": "assistant", "content": [{ "text": "Sure." }, { "toolUse": { "name": "ls", "input": path } }] },
                { "role": "user", "content": [{ "toolResult": { "content": [{ "text": "a.rs" }] } }] },
            ] }),
            "messages",
            json!([
                { "delta": { "reasoningContent": { "text": "Easy." } } },
                { "delta": { "text": "Sure." } },
                { "start": { "toolUse": { "name": "ls" } } },
                { "delta": { "toolUse": { "input": path.to_string() } } },
            ]),
        ),
    ]
}

#[test]
fn every_format_reads_as_the_same_turns_with_nothing_repeated() {
    for (second, list, stream) in formats() {
        let (mut first, mut conversation) = (second.clone(), Conversation::default());
        first[list].as_array_mut().unwrap().truncate(1);
        let (input, output) = conversation.turn(&first.to_string(), &events(&stream));
        assert_eq!(shown(&input), ["System Text Be brief.", "User Text List files."], "{first}");
        let expected = [
            "Assistant Thinking Easy.",
            "Assistant Text Sure.",
            r#"Assistant ToolCall ls{"path":"."}"#,
        ];
        assert_eq!(shown(&output), expected, "{stream}");

        conversation.turn(r#"{"messages":"Give this chat a title."}"#, "{}");
        let (input, _) = conversation.turn(&second.to_string(), "");
        assert_eq!(shown(&input), ["Tool ToolResult a.rs"], "{second}");
    }
}

#[test]
fn a_whole_response_and_an_error_are_read() {
    let said = json!({ "role": "assistant", "content": [{ "text": "Hi." }] });
    let responses = [
        said.clone(),
        json!({ "choices": [{ "message": said }] }),
        json!({ "output": [said], "error": null }),
        json!({ "output": { "message": said } }),
        json!({ "candidates": [{ "content": { "parts": [{ "text": "Hi." }] } }] }),
    ];
    let read = |text: &str| shown(&Conversation::default().turn("{\"cut", text).1);
    for response in responses {
        assert_eq!(read(&response.to_string()), ["Assistant Text Hi."], "{response}");
    }
    assert_eq!(read(r#"{"error":{"message":" 529"}}"#), ["Assistant Other error 529"]);
}

#[test]
fn a_prompt_that_continues_a_stored_response_is_all_new() {
    let mut conversation = Conversation::default();
    for _ in 0..2 {
        let (input, _) = conversation.turn(r#"{"previous_response_id":"r","input":"Go on."}"#, "");
        assert_eq!(shown(&input), ["User Text Go on."]);
    }
}
