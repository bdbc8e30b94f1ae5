mod chunking;
mod prices;
mod prompts;
mod requests;
mod responses;
mod vertex;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};

use super::*;
use crate::domain::{Charge, Dialect, PriceOverride, PriceSettings, Refusal, Time, Usd};

fn usd(text: &str) -> Usd {
    text.parse().unwrap()
}

fn read(dialect: Dialect, path: &str, body: impl ToString) -> Result<ModelCall, Refusal> {
    let head = http::Request::post(path).body(()).unwrap().into_parts().0;
    ModelCall::read(dialect, &head, Bytes::from(body.to_string()))
}

/// The model `m` costs $1 a million tokens in, and $10 out.
fn quote(call: &ModelCall, provider: &str) -> Quote {
    let price = PriceOverride {
        input: usd("1"),
        output: usd("10"),
        cache_read: Some(usd("0.1")),
        cache_write: Some(usd("1.25")),
        max_output: Some(50_000),
        context_window: Some(100_000),
    };
    let overrides = BTreeMap::from([("m".to_owned(), price)]);
    let settings = PriceSettings { source: None, estimates_unknown: true, overrides };
    let prices = Arc::new(Prices::new(&settings, None));
    let time: Time = "2026-11-30T12:00:00Z".parse().unwrap();
    let (provider, quirks) = (Some(provider.into()), Quirks::default());
    Quote::new(
        Basis {
            prices,
            time,
            is_other_host: provider.as_deref() == Some("groq"),
            provider,
            is_capped: true,
            quirks,
        },
        call,
    )
}

fn lasting(seconds: u64) -> Timing {
    Timing { total: Duration::from_secs(seconds), streaming: Duration::ZERO }
}

fn reading(dialect: Dialect, chunks: &[&[u8]], is_complete: bool) -> ReportedUsage {
    let mut headers = HeaderMap::new();
    if chunks.concat().starts_with(&[0]) {
        headers.insert("content-type", "application/vnd.amazon.eventstream".parse().unwrap());
    }
    let mut reader = UsageReader::new(dialect, &headers);
    chunks.iter().for_each(|chunk| reader.push(chunk));
    reader.finish(is_complete)
}

fn events(events: &[Value]) -> String {
    events.iter().map(|event| format!("event: x\ndata: {event}\n\n")).collect()
}

fn frames(events: &[Value]) -> Vec<u8> {
    let frame = |event: &Value| {
        let payload = event.to_string().into_bytes();
        let lengths = [payload.len() as u32 + 19, 3, 0].map(u32::to_be_bytes).concat();
        [&lengths[..], b"hdr", &payload, &[0; 4]].concat()
    };
    events.iter().flat_map(frame).collect()
}

fn anthropic_stream(text: &str) -> String {
    let usage = json!({
        "input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 2000,
        "cache_creation_input_tokens": 300, "cache_creation": {"ephemeral_1h_input_tokens": 100},
    });
    let last = json!({"output_tokens": 50, "input_tokens": null});
    events(&[
        json!({"type": "message_start", "message": {"model": "claude-sonnet-4-5", "usage": usage}}),
        json!({"type": "content_block_delta", "delta": {"text": text}}),
        json!({"type": "message_delta", "usage": last}),
    ])
}

fn chat_stream(text: &str) -> String {
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 4});
    let chunk = json!({"choices": [{"delta": {"content": text}}], "usage": null});
    format!("data: {chunk}\n\ndata: {}\n\ndata: [DONE]\n\n", json!({"choices": [], "usage": usage}))
}
