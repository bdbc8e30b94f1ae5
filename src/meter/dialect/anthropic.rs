//! Anthropic's Messages API.

use std::sync::LazyLock;

use serde_json::Value;

use super::{
    CallSettings, Format, Output, Request, Thinking, USUAL_TOOL_USES, UsageReport, count, name,
    reported, router, tool_kind, vertex,
};
use crate::domain::Refusal;
use crate::meter::counts::{Counts, Item, Part};
use crate::meter::json::{self, Shape};
use crate::meter::prices::US_ONLY;

const LEAST_THINKING: u64 = 1024;
/// The provider explains tool use to the model, and spells out each tool that it defines itself.
pub const TOOL_PROMPT: u64 = 1000;
const DEFINED_TOOL: u64 = 2000;

pub const REQUEST: &[&str] = &[
    "model",
    "stream",
    "max_tokens",
    "thinking.budget_tokens",
    "speed",
    "inference_geo",
    "anthropic_beta",
    "tools.type",
    "tools.max_uses",
    "tools.model",
    "mcp_servers",
    "tools.max_tokens",
    "fallbacks.model",
    "fallbacks.max_tokens",
    "fallbacks.speed",
    "thread.previous_message_id",
    "resumption.token",
    "context_management.edits.type",
];
pub const RESPONSE: &[&str] =
    &["id", "model", "usage.**", "message.id", "message.model", "message.usage.**"];

pub static MESSAGES: Format = Format {
    request: LazyLock::new(|| Shape::new(&[REQUEST, router::REQUEST])),
    settings,
    response: LazyLock::new(|| Shape::new(&[RESPONSE])),
    absorb,
    parts,
};

pub fn settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    // Vertex AI names the model in the path.
    let in_path = request.segment_after("models");
    let in_path = in_path.and_then(|segment| Some(segment.rsplit_once(':')?.0.to_owned()));
    let headers = request.head.headers.get_all("anthropic-beta").iter();
    let mut betas = (headers.filter_map(|value| value.to_str().ok()))
        .chain(json::texts(request.body, "anthropic_beta"));
    let mut settings = CallSettings {
        model: in_path.or(request.text("model")?),
        streams: request.flag("stream")?,
        limits: request.limits(&["max_tokens"])?,
        limit_path: Some("max_tokens"),
        has_no_output: request.number("max_tokens")? == Some(0),
        thinking: thinking(request, "thinking.budget_tokens")?,
        tier: tier(request.text("speed")?.as_deref(), request.text("inference_geo")?.as_deref()),
        continues: request.text("thread.previous_message_id")?,
        stored_input: request.has("resumption.token"),
        long_context: betas.any(|beta| beta.contains("context-1m")),
        ..CallSettings::default()
    };
    tools(request.body, &mut settings)?;
    router::settings(request, &mut settings)?;
    vertex::claude(request, &mut settings)?;
    for fallback in json::each(request.body, "fallbacks") {
        // The word "default" leaves the choice to the provider. No list of models has it.
        let model = if fallback.is_string() { fallback } else { &fallback["model"] };
        settings.may_run(model, 1, own_limit(fallback).unwrap_or(Output::Shared))?;
        if fallback.is_string() || fallback["speed"] == "fast" {
            settings.unmeterable = Some("a fallback that is fast, or names no model".into());
        }
    }
    if json::texts(request.body, "context_management.edits.type").any(|it| it.contains("compact")) {
        settings.runs(1);
    }
    Ok(settings)
}

fn own_limit(entry: &Value) -> Option<Output> {
    let limit = Some(&entry["max_tokens"]).filter(|limit| !limit.is_null())?;
    Some(json::whole(limit).map_or(Output::Unlimited, Output::Own))
}

pub fn thinking(request: &Request<'_>, path: &'static str) -> Result<Option<Thinking>, Refusal> {
    Ok(request.number(path)?.map(|budget| Thinking { path, budget, minimum: LEAST_THINKING }))
}

/// Its `service_tier` is a matter of contract, not of price.
fn tier(speed: Option<&str>, geo: Option<&str>) -> Option<String> {
    match (speed.filter(|speed| *speed != "standard"), geo == Some(US_ONLY)) {
        (Some(speed), true) => Some(format!("{speed}+{US_ONLY}")),
        (Some(speed), false) => Some(speed.to_owned()),
        (None, true) => Some(US_ONLY.to_owned()),
        (None, false) => None,
    }
}

pub fn tools(body: &Value, settings: &mut CallSettings) -> Result<(), Refusal> {
    let tools = json::each(body, "tools");
    settings.added_input += if tools.is_empty() { 0 } else { TOOL_PROMPT };
    for tool in tools {
        let kind = tool_kind(tool, "custom")?;
        let uses = json::whole(&tool["max_uses"]).filter(|it| *it > 0).unwrap_or(USUAL_TOOL_USES);
        settings.added_input +=
            if matches!(&*kind, "custom" | "function") { 0 } else { DEFINED_TOOL };
        match kind.as_str() {
            "custom" | "function" | "bash" | "text_editor" | "computer" | "memory" | "wait" => {}
            "computer_toolset" | "browser_toolset" => {}
            "mcp_toolset" => settings.reaches("mcp", 0),
            "web_search" | "web_fetch" => settings.reaches(&kind, uses),
            // Its container has no network, and is billed by the hour.
            "code_execution" => settings.cannot_meter_tool(&kind),
            "advisor" => {
                settings.may_run(
                    &tool["model"],
                    uses,
                    own_limit(tool).unwrap_or(Output::Unlimited),
                )?;
                settings.runs(uses);
            }
            _ if kind.starts_with("tool_search") => settings.runs(1),
            _ => {
                settings.reaches(&kind, uses);
                settings.cannot_meter_tool(&kind);
            }
        }
    }
    if !json::each(body, "mcp_servers").is_empty() {
        settings.reaches("mcp", USUAL_TOOL_USES);
    }
    Ok(())
}

pub fn absorb(report: &mut UsageReport, event: &Value) {
    let is_start = event["message"].is_object();
    let message = if is_start { &event["message"] } else { event };
    let usage = &message["usage"];
    if reported(usage, "output_tokens").or(reported(usage, "input_tokens")).is_none() {
        return;
    }
    report.update(usage);
    let usage = &report.usage;
    report.tier = tier(usage["speed"].as_str(), usage["inference_geo"].as_str())
        .or_else(|| usage["speed"].is_string().then(|| "standard".to_owned()));
    report.is_final = !is_start
        && ["input_tokens", "output_tokens"].iter().all(|path| reported(usage, path).is_some());
    report.id = name(&message["id"]).or(report.id.take());
    report.name(&message["model"], &Value::Null);
}

pub fn parts(report: &UsageReport) -> Vec<Part> {
    let part = |usage: &Value| {
        let [input, read, write, output, long] = [
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens",
            "cache_creation.ephemeral_1h_input_tokens",
        ]
        .map(|path| count(usage, path));
        let counts = Counts::of(input, read, write, output);
        (name(&usage["model"]), counts.split(Item::CacheWrite, Item::CacheWriteLong, long))
    };
    // The counts at the top leave out compaction and advisors.
    let mut parts: Vec<_> = json::each(&report.usage, "iterations").into_iter().map(part).collect();
    if parts.is_empty() {
        parts.push(part(&report.usage));
    }
    parts[0].1[Item::WebSearch] = count(&report.usage, "server_tool_use.web_search_requests");
    parts
}
