//! The providers' formats. Each is one [`Format`].

mod anthropic;
mod bedrock;
mod gemini;
mod openai;
mod request;
mod router;
mod settings;
mod vertex;

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::call::MAX_MODEL;
use super::counts::Part;
use super::json::{self, Shape};
use crate::domain::{Dialect, Refusal};
pub use bedrock::usage_in_headers;
pub use request::Request;
use request::wrong;
pub use router::billed;
pub use settings::{CallSettings, OtherModel, Output, Thinking};

/// For a tool that the provider runs, where the request sets no limit.
const USUAL_TOOL_USES: u64 = 10;
/// A larger count is a fault, and would overflow sums.
const MAX_COUNT: u64 = 1 << 32;
const MAX_USAGE_FIELDS: usize = 64;

pub struct Format {
    pub request: LazyLock<Shape>,
    pub settings: fn(&Request<'_>) -> Result<CallSettings, Refusal>,
    pub response: LazyLock<Shape>,
    /// Takes in a response, or one event of a stream. One without usage must change nothing.
    pub absorb: fn(&mut UsageReport, &Value),
    pub parts: fn(&UsageReport) -> Vec<Part>,
}

/// What a response has said so far.
#[derive(Default)]
pub struct UsageReport {
    /// The last value of each field.
    pub usage: Value,
    pub model: Option<String>,
    pub tier: Option<String>,
    pub web_searches: u64,
    pub file_searches: u64,
    /// Of a response that a later call can name.
    pub id: Option<String>,
    /// The counts will not grow.
    pub is_final: bool,
    /// They will not grow if the response ends here, as it should.
    pub may_be_final: bool,
    /// It runs on by itself, and can be fetched again.
    pub is_background: bool,
    /// The same, with no usage yet. Only a whole response says so: a stream's event may go unparsed.
    pub is_queued: bool,
    /// Of the last event that was parsed.
    pub event: EventHead,
}

#[derive(Default)]
pub struct EventHead {
    pub kind: Option<String>,
    /// Its `stream_id`.
    pub lane: Option<String>,
    pub response_id: Option<String>,
}

pub fn format(dialect: Dialect) -> &'static Format {
    match dialect {
        Dialect::AnthropicMessages => &anthropic::MESSAGES,
        Dialect::OpenaiChat => &openai::CHAT,
        Dialect::OpenaiResponses => &openai::RESPONSES,
        Dialect::OpenaiEmbeddings => &openai::EMBEDDINGS,
        Dialect::OpenaiSearch => &openai::SEARCH,
        Dialect::Gemini => &gemini::GENERATE,
        Dialect::BedrockConverse => &bedrock::CONVERSE,
        Dialect::BedrockInvoke => &bedrock::INVOKE,
    }
}

impl UsageReport {
    /// Streams repeat running totals, so a field is replaced and never added to.
    fn update(&mut self, usage: &Value) {
        if !self.usage.is_object() {
            self.usage = Value::Object(Map::new());
        }
        for (name, value) in usage.as_object().into_iter().flatten() {
            let has_space = self.usage.as_object().is_some_and(|it| it.len() < MAX_USAGE_FIELDS);
            if !value.is_null() && (has_space || self.usage.get(name).is_some()) {
                self.usage[name] = value.clone();
            }
        }
    }

    fn name(&mut self, model: &Value, tier: &Value) {
        self.model = name(model).or(self.model.take());
        self.tier = name(tier).or(self.tier.take());
    }
}

fn name(value: &Value) -> Option<String> {
    value.as_str().filter(|name| (1..=MAX_MODEL).contains(&name.len())).map(Into::into)
}

fn reported(usage: &Value, path: &str) -> Option<u64> {
    json::whole(json::at(usage, path)).filter(|count| *count <= MAX_COUNT)
}

fn count(usage: &Value, path: &str) -> u64 {
    reported(usage, path).unwrap_or(0)
}

/// A tool's type without its version: `web_search_20250305` is `web_search`.
fn tool_kind(tool: &Value, usual: &'static str) -> Result<String, Refusal> {
    let kind = match &tool["type"] {
        Value::Null => usual,
        kind => kind.as_str().ok_or_else(|| wrong("tools.type", "a short string"))?,
    };
    let kind = kind.trim_end_matches(|c: char| c.is_ascii_digit() || matches!(c, '_' | '-'));
    Ok(format!("{:.64}", kind.trim_end_matches("_preview")))
}
