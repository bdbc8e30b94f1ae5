//! What was said in captured model calls, for people to read. The formats use much the same names,
//! so one reader serves all of them.

mod stream;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

/// An agent's main line of calls is interleaved with those of its helpers, and with side calls.
pub const TURNS_COMPARED: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, ToSchema)]
#[schema(as = MessagePart)]
pub struct Part {
    pub role: Speaker,
    pub kind: PartKind,
    /// Of a tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Speaker {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    /// Such as an image or an error. The text says which.
    Other,
}

/// Each call repeats the conversation so far. This remembers enough to leave that out.
#[derive(Default)]
pub struct Conversation {
    hasher: RandomState,
    /// The hashes of the messages in each of the latest prompts.
    prompts: VecDeque<Vec<u64>>,
    /// Those of system prompts and outputs, which are shown once wherever they stand.
    shown: HashSet<u64>,
}

impl Conversation {
    /// Gives what is new in the request, and the response.
    pub fn turn(&mut self, request: &str, response: &str) -> (Vec<Part>, Vec<Part>) {
        let request = serde_json::from_str(request).unwrap_or(Value::Null);
        let (input, output) = (prompt(&request), output(response));
        let hash = |part: &Part| self.hasher.hash_one(part);
        let is_message = |part: &Part| part.role != Speaker::System;
        let messages = Vec::from_iter(input.iter().filter(|it| is_message(it)).map(hash));
        let shared =
            |earlier: &Vec<u64>| earlier.iter().zip(&messages).take_while(|(a, b)| a == b).count();
        // Such a prompt has only what is new.
        let continues = request["previous_response_id"].is_string();
        let mut repeated =
            0..self.prompts.iter().filter(|_| !continues).map(shared).max().unwrap_or(0);
        let is_new = |part: &Part| match part.role {
            Speaker::System => self.shown.insert(hash(part)),
            _ if repeated.next().is_some() => false,
            role => role == Speaker::User || !self.shown.contains(&hash(part)),
        };
        let new = input.into_iter().filter(is_new).collect();
        self.shown.extend(output.iter().map(hash));
        self.prompts.truncate(TURNS_COMPARED - 1);
        self.prompts.push_front(messages);
        (new, output)
    }
}

fn prompt(request: &Value) -> Vec<Part> {
    let mut parts = Parts::default();
    for key in ["system", "instructions", "systemInstruction", "system_instruction"] {
        // Gemini's has the role `user`.
        parts.read(Speaker::System, request[key].get("parts").unwrap_or(&request[key]));
    }
    for key in ["messages", "input", "contents", "prompt", "inputText"] {
        parts.read(Speaker::User, &request[key]);
    }
    parts.finish()
}

fn output(response: &str) -> Vec<Part> {
    let mut parts = Parts::default();
    match serde_json::from_str(response) {
        Ok(Value::Array(events)) => stream::read(events, &mut parts),
        Ok(whole) => {
            let whole: Value = whole;
            let places = ["/content", "/choices/0/message", "/output", "/candidates/0/content"];
            let found = places.into_iter().filter_map(|place| whole.pointer(place));
            found.for_each(|said| parts.read(Speaker::Assistant, said));
            parts.read_error(&whole);
        }
        Err(_) => {
            let data = response.lines().filter_map(|line| line.strip_prefix("data:"));
            stream::read(data.filter_map(|it| serde_json::from_str(it).ok()), &mut parts);
        }
    }
    parts.finish()
}

#[derive(Default)]
struct Parts(Vec<Part>);

impl Parts {
    fn read(&mut self, role: Speaker, value: &Value) {
        let role = match value["role"].as_str() {
            Some("system" | "developer") => Speaker::System,
            Some("user") => Speaker::User,
            Some("assistant" | "model") => Speaker::Assistant,
            Some("tool" | "function") => return self.tool_result(value),
            _ => role,
        };
        let field = |keys: &[&str]| keys.iter().find_map(|key| value.get(key));
        let kind = value["type"].as_str().unwrap_or_default();
        match value {
            Value::String(text) => self.push(role, PartKind::Text, None, text.clone()),
            Value::Array(items) => items.iter().for_each(|item| self.read(role, item)),
            _ if !value.is_object() => {}
            _ if kind.ends_with("tool_use") || kind.ends_with("_call") => self.tool_call(value),
            _ if kind.ends_with("tool_result") || kind.ends_with("_call_output") => {
                self.tool_result(value)
            }
            _ if let Some(call) = field(&["functionCall", "toolUse"]) => self.tool_call(call),
            _ if let Some(result) = field(&["functionResponse", "toolResult"]) => {
                self.tool_result(result)
            }
            _ if kind == "reasoning" => self.thinking(&value["summary"]),
            _ if value["thought"] == true => self.thinking(&value["text"]),
            _ if let Some(thought) = field(&["thinking", "reasoningContent"]) => {
                self.thinking(thought)
            }
            _ if let Some(said) = field(&["text", "content", "parts", "message", "tool_calls"]) => {
                field(&["reasoning_content", "reasoning"]).inspect(|it| self.thinking(it));
                if value.get("tool_calls") != Some(said) {
                    self.read(role, said);
                }
                let calls = value["tool_calls"].as_array().into_iter().flatten();
                calls.for_each(|call| self.tool_call(call.get("function").unwrap_or(call)));
            }
            _ if field(&["cachePoint", "role"]).is_some() => {}
            _ => {
                let first_key = || value.as_object()?.keys().next().map(String::as_str);
                let label = Some(kind).filter(|it| !it.is_empty()).or_else(first_key);
                self.push(role, PartKind::Other, None, label.unwrap_or_default().into());
            }
        }
    }

    fn read_error(&mut self, value: &Value) {
        let error = value.get("error").or(value.pointer("/response/error")).unwrap_or(&Value::Null);
        if let Some(message) = error.get("message").unwrap_or(error).as_str() {
            self.push(Speaker::Assistant, PartKind::Other, Some("error"), message.into());
        }
    }

    fn thinking(&mut self, value: &Value) {
        let text = text_of(value.get("reasoningText").unwrap_or(value));
        self.push(Speaker::Assistant, PartKind::Thinking, None, text);
    }

    fn tool_call(&mut self, call: &Value) {
        let text =
            match ["input", "arguments", "args", "action"].iter().find_map(|key| call.get(key)) {
                Some(Value::String(text)) => text.clone(),
                // A stream adds them later.
                Some(Value::Object(fields)) if fields.is_empty() => String::new(),
                other => other.map(Value::to_string).unwrap_or_default(),
            };
        let name = call["name"].as_str().or(call["type"].as_str());
        self.push(Speaker::Assistant, PartKind::ToolCall, name, text);
    }

    fn tool_result(&mut self, result: &Value) {
        let content = ["content", "output", "response"].iter().find_map(|key| result.get(key));
        let text = content.map(|it| match text_of(it) {
            text if text.is_empty() && !it.is_string() => it.to_string(),
            text => text,
        });
        self.push(
            Speaker::Tool,
            PartKind::ToolResult,
            result["name"].as_str(),
            text.unwrap_or_default(),
        );
    }

    fn push(&mut self, role: Speaker, kind: PartKind, name: Option<&str>, text: String) {
        self.0.push(Part { role, kind, name: name.map(Into::into), text });
    }

    /// A tool's arguments are put in one form, as the next prompt may spell them otherwise.
    fn finish(mut self) -> Vec<Part> {
        for part in self.0.iter_mut().filter(|it| it.kind == PartKind::ToolCall) {
            match serde_json::from_str::<Value>(&part.text) {
                Ok(arguments) => part.text = arguments.to_string(),
                Err(_) if part.text.is_empty() => part.text = "{}".into(),
                Err(_) => {}
            }
        }
        self.0.retain(|part| !part.text.is_empty() || part.kind == PartKind::ToolResult);
        self.0
    }
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            Vec::from_iter(items.iter().map(text_of).filter(|it| !it.is_empty())).join("\n")
        }
        other => other["text"].as_str().unwrap_or_default().into(),
    }
}
