//! Puts a response together from the events of its stream.

use serde_json::Value;

use super::{PartKind, Parts, Speaker};

/// Where an event has more of a part.
const DELTAS: [(&str, PartKind); 9] = [
    ("/delta/thinking", PartKind::Thinking),
    ("/delta/reasoningContent/text", PartKind::Thinking),
    ("/choices/0/delta/reasoning_content", PartKind::Thinking),
    ("/choices/0/delta/reasoning", PartKind::Thinking),
    ("/delta/text", PartKind::Text),
    ("/delta/content", PartKind::Text),
    ("/choices/0/delta/content", PartKind::Text),
    ("/delta/partial_json", PartKind::ToolCall),
    ("/delta/toolUse/input", PartKind::ToolCall),
];

pub fn read(events: impl IntoIterator<Item = Value>, parts: &mut Parts) {
    // Responses repeats each item whole at its end, which then replaces what was put together.
    let mut finished = 0;
    for event in events {
        parts.read_error(&event);
        for (place, kind) in DELTAS {
            parts.append(kind, event.pointer(place));
        }
        for start in ["content_block", "start"] {
            parts.read(Speaker::Assistant, &event[start]);
        }
        let calls = event.pointer("/choices/0/delta/tool_calls").and_then(Value::as_array);
        for call in calls.into_iter().flatten().map(|call| &call["function"]) {
            match call["name"].as_str() {
                Some("") | None => parts.append(PartKind::ToolCall, call.get("arguments")),
                Some(_) => parts.tool_call(call),
            }
        }
        let pieces = event.pointer("/candidates/0/content/parts").and_then(Value::as_array);
        for piece in pieces.into_iter().flatten() {
            match piece.get("text") {
                None => parts.read(Speaker::Assistant, piece),
                text if piece["thought"] == true => parts.append(PartKind::Thinking, text),
                text => parts.append(PartKind::Text, text),
            }
        }
        match event["type"].as_str().and_then(|it| it.strip_prefix("response.")) {
            Some("output_item.added") => parts.read(Speaker::Assistant, &event["item"]),
            Some("output_item.done") => {
                parts.0.truncate(finished);
                parts.read(Speaker::Assistant, &event["item"]);
                finished = parts.0.len();
            }
            Some("output_text.delta") => parts.append(PartKind::Text, event.get("delta")),
            Some("reasoning_summary_text.delta") => {
                parts.append(PartKind::Thinking, event.get("delta"))
            }
            Some("function_call_arguments.delta" | "custom_tool_call_input.delta") => {
                parts.append(PartKind::ToolCall, event.get("delta"));
            }
            _ => {}
        }
    }
}

impl Parts {
    fn append(&mut self, kind: PartKind, text: Option<&Value>) {
        let Some(text) = text.and_then(Value::as_str).filter(|it| !it.is_empty()) else { return };
        match self.0.last_mut().filter(|last| last.kind == kind) {
            Some(last) => last.text.push_str(text),
            None => self.push(Speaker::Assistant, kind, None, text.into()),
        }
    }
}
