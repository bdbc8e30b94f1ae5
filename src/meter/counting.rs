//! The request that asks a provider, free of charge, how many tokens a prompt is.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde_json::Value;

use super::call::Size;
use super::{ModelCall, Prompt, json};
use crate::domain::Dialect;

/// Providers take no larger request.
const MAX_COUNTED: usize = 32 << 20;
/// A count is the provider's estimate, and may be a little below what it bills.
const MARGIN_PERCENT: u64 = 2;

/// The members that each endpoint takes. It rejects any other, such as `stream`.
const MESSAGES: &[&str] = &[
    "cache_control",
    "context_management",
    "messages",
    "model",
    "output_config",
    "system",
    "thinking",
    "tool_choice",
    "tools",
];
const RESPONSES: &[&str] = &[
    "input",
    "instructions",
    "model",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "truncation",
];
const GEMINI: &[&str] = &[
    "contents",
    "generationConfig",
    "generation_config",
    "systemInstruction",
    "system_instruction",
    "toolConfig",
    "tool_config",
    "tools",
];
/// Vertex AI's takes these and no `toolConfig`.
const GEMINI_ON_VERTEX: &[&str] = &[
    "contents",
    "generationConfig",
    "generation_config",
    "systemInstruction",
    "system_instruction",
    "tools",
];
const CONVERSE: &[&str] = &["additionalModelRequestFields", "messages", "system", "toolConfig"];

pub struct Counting {
    /// The path of the endpoint, with no query.
    pub path: String,
    pub body: Bytes,
    /// The member of the response that has the count.
    result: &'static str,
    /// A bound on the tokens that the count leaves out.
    uncounted: u64,
}

impl Counting {
    /// `None` if the API has no such endpoint, or if a count would not hold. `path` is the call's.
    pub fn of(call: &ModelCall, prompt: &Prompt, path: &str) -> Option<Self> {
        let (text, settings, path) = (call.json(), &call.settings, path.trim_end_matches('/'));
        if call.may_change() || text.len() > MAX_COUNTED {
            return None;
        }
        let mut uncounted = settings.earlier_input;
        let mut object = |names: &[&str], first: Option<String>| {
            let mut members = Vec::from_iter(first.map(String::into_bytes));
            for (name, span) in &prompt.members {
                // A response whose size is known here may not be stored at the provider.
                let is_known = name == "previous_response_id" && settings.continues.is_none();
                match names.contains(&name.as_str()) && !is_known {
                    true => {
                        members.push([b"\"", name.as_bytes(), b"\":", &text[span.clone()]].concat())
                    }
                    false => uncounted += (name.len() + span.len()) as u64,
                }
            }
            [b"{", &members.join(&b',')[..], b"}"].concat()
        };
        let wrapped = |start: &str, inside: &[u8], end: &str| {
            [start.as_bytes(), inside, end.as_bytes()].concat()
        };
        let bedrock = || Some(format!("{}/count-tokens", path.rsplit_once('/')?.0));
        let (path, body, result) = match call.dialect() {
            Dialect::OpenaiResponses => {
                let path = format!("{}/input_tokens", path.trim_end_matches("/compact"));
                (path, object(RESPONSES, None), "input_tokens")
            }
            _ if settings.continues.is_some() => return None,
            Dialect::AnthropicMessages if settings.location.is_some() => {
                let names = MESSAGES.iter().copied().filter(|name| *name != "model");
                let names = Vec::from_iter(names.chain(["anthropic_version"]));
                let body =
                    object(&names, Some(format!("\"model\":{}", Value::from(call.model()?))));
                let path = format!("{}/count-tokens:rawPredict", path.rsplit_once('/')?.0);
                (path, body, "input_tokens")
            }
            Dialect::AnthropicMessages => {
                (format!("{path}/count_tokens"), object(MESSAGES, None), "input_tokens")
            }
            Dialect::Gemini if !settings.has_no_output => {
                let body = if settings.location.is_some() {
                    object(GEMINI_ON_VERTEX, None)
                } else {
                    let model = Value::from(format!("models/{}", call.model()?));
                    let inside = object(GEMINI, Some(format!("\"model\":{model}")));
                    wrapped(r#"{"generateContentRequest":"#, &inside, "}")
                };
                (format!("{}:countTokens", path.rsplit_once(':')?.0), body, "totalTokens")
            }
            Dialect::BedrockConverse => {
                let body = wrapped(r#"{"input":{"converse":"#, &object(CONVERSE, None), "}}");
                (bedrock()?, body, "inputTokens")
            }
            Dialect::BedrockInvoke if !settings.has_no_output => {
                let start = r#"{"input":{"invokeModel":{"body":""#;
                let body = wrapped(start, STANDARD.encode(text).as_bytes(), r#""}}}"#);
                (bedrock()?, body, "inputTokens")
            }
            _ => return None,
        };
        Some(Self { path, body: body.into(), result, uncounted })
    }

    pub fn size(&self, response: &[u8]) -> Option<Size> {
        let response: Value = serde_json::from_slice(response).ok()?;
        let count = json::whole(&response[self.result]).filter(|it| (1..1 << 32).contains(it))?;
        let known = count + count * MARGIN_PERCENT / 100 + self.uncounted;
        Some(Size { known, bounded: 0 })
    }
}
