//! OpenAI's Chat Completions, Responses and Embeddings, and the many hosts that copy them.

use std::sync::LazyLock;

use http::Method;
use serde_json::Value;

use super::{
    CallSettings, EventHead, Format, Request, USUAL_TOOL_USES, UsageReport, anthropic, count, name,
    reported, router, tool_kind,
};
use crate::domain::Refusal;
use crate::meter::counts::{Counts, Item, Part};
use crate::meter::json::{self, Shape};
use crate::meter::traits::TRAITS;

const CHAT_LIMITS: &[&str] = &["max_completion_tokens", "max_tokens"];
const COMMON: &[&str] =
    &["model", "stream", "service_tier", "tools.type", "prompt_cache_options.ttl"];
const CHAT_REQUEST: &[&str] = &[
    "n",
    "best_of",
    "stream_options.include_usage",
    "prediction",
    "web_search_options",
    "search_parameters",
    "data_sources",
    "extra_body.google.cached_content",
];
const RESPONSES_REQUEST: &[&str] = &[
    "type",
    "stream_id",
    "generate",
    "response_id",
    "mode",
    "max_output_tokens",
    "max_tool_calls",
    "background",
    "previous_response_id",
    "conversation",
    "prompt",
    "context_management",
    "tools.environment.type",
    "multi_agent.enabled",
    "stop_server_tools_when",
];
const CHAT_RESPONSE: &[&str] = &["model", "service_tier", "usage.**", "choices"];
const RESPONSE: &[&str] = &[
    "id",
    "model",
    "service_tier",
    "status",
    "background",
    "usage.**",
    "tool_usage.web_search.num_requests",
    "output.type",
];
const RESPONSE_EVENT: &[&str] = &[
    "type",
    "stream_id",
    "response.id",
    "response.model",
    "response.service_tier",
    "response.status",
    "response.background",
    "response.usage.**",
    "response.tool_usage.web_search.num_requests",
    "response.output.type",
];

pub static CHAT: Format = Format {
    request: LazyLock::new(|| Shape::new(&[COMMON, router::REQUEST, CHAT_LIMITS, CHAT_REQUEST])),
    settings: chat_settings,
    response: LazyLock::new(|| Shape::new(&[CHAT_RESPONSE])),
    absorb: absorb_chat,
    parts: chat_parts,
};

pub static RESPONSES: Format = Format {
    request: LazyLock::new(|| Shape::new(&[COMMON, router::REQUEST, RESPONSES_REQUEST])),
    settings: responses_settings,
    response: LazyLock::new(|| Shape::new(&[RESPONSE, RESPONSE_EVENT])),
    absorb: absorb_response,
    parts: |report| parts(report, "input_tokens", "output_tokens"),
};

pub static EMBEDDINGS: Format = Format {
    request: LazyLock::new(|| Shape::new(&[COMMON, router::REQUEST])),
    settings: |request| Ok(CallSettings { has_no_output: true, ..common_settings(request)? }),
    response: LazyLock::new(|| Shape::new(&[CHAT_RESPONSE])),
    absorb: |report, response| {
        let usage = &response["usage"];
        let input = reported(usage, "prompt_tokens").or(reported(usage, "total_tokens"));
        if let Some(input) = input.filter(|input| *input > 0) {
            report.update(&serde_json::json!({ "prompt_tokens": input }));
            report.name(&response["model"], &Value::Null);
            report.is_final = true;
        }
    },
    parts: chat_parts,
};

/// A web search on its own, which Codex makes for its model. Its response has no usage.
pub static SEARCH: Format = Format {
    request: LazyLock::new(|| Shape::new(&[&["model", "commands.*"]])),
    settings: |request| {
        let lists = request.body["commands"].as_object().into_iter().flat_map(|it| it.values());
        let commands = lists.filter_map(Value::as_array).map(|list| list.len() as u64).sum::<u64>();
        let mut settings =
            CallSettings { model: request.text("model")?, ..CallSettings::default() };
        settings.reaches("web_search", commands.max(1));
        Ok(settings)
    },
    response: LazyLock::new(Shape::default),
    absorb: |_, _| {},
    parts: |_| Vec::new(),
};

fn common_settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let mut settings = CallSettings {
        // At Azure the deployment in the path decides, whatever the body says.
        model: request.segment_after("deployments").or(request.text("model")?),
        streams: request.flag("stream")?,
        tier: request.text("service_tier")?,
        caches_automatically: true,
        ..CallSettings::default()
    };
    router::settings(request, &mut settings)?;
    if request.text("prompt_cache_options.ttl")?.is_some_and(|ttl| ttl != "30m") {
        settings.unmeterable = Some("a cache that is kept for over 30 minutes".into());
    }
    Ok(settings)
}

fn chat_settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let mut settings = common_settings(request)?;
    settings.limits = request.limits(CHAT_LIMITS)?;
    let is_azure = request.segment_after("deployments").is_some();
    settings.limit_path = Some(CHAT_LIMITS[usize::from(!is_azure)]);
    let choices = request.number("n")?.max(request.number("best_of")?);
    settings.more_choices = choices.unwrap_or(1).saturating_sub(1);
    settings.must_ask_for_usage =
        settings.streams && !request.flag("stream_options.include_usage")?;
    settings.stored_input = request.has("extra_body.google.cached_content");
    if request.has("web_search_options") || request.has("search_parameters") {
        settings.reaches("web_search", 1);
    }
    if request.has("data_sources") {
        settings.reaches("data_sources", 1);
    }
    if request.has("prediction") {
        settings.unmeterable = Some("a predicted output".into());
    }
    tools(json::each(request.body, "tools"), USUAL_TOOL_USES, &mut settings)?;
    Ok(settings)
}

fn responses_settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let mut settings = common_settings(request)?;
    settings.limits = request.limits(&["max_output_tokens"])?;
    settings.limit_path = Some("max_output_tokens");
    if request.head.uri.path().trim_end_matches('/').ends_with("/compact") {
        settings.forbid_limit();
    }
    settings.stored_input = request.has("conversation") || request.has("prompt");
    settings.continues = request.text("previous_response_id")?;
    // On a WebSocket, this only warms the cache.
    settings.has_no_output =
        request.head.method == Method::GET && request.body["generate"] == false;
    let calls = request.number("max_tool_calls")?.filter(|calls| *calls > 0);
    // At OpenRouter, conditions replace the limit.
    let calls = calls.filter(|_| !request.has("stop_server_tools_when")).unwrap_or(USUAL_TOOL_USES);
    let by_router = settings.paid_searches;
    tools(json::each(request.body, "tools"), calls, &mut settings)?;
    // The limit is on all tools together.
    settings.tool_uses = settings.tool_uses.min(calls.saturating_add(by_router));
    settings.paid_searches = settings.paid_searches.min(calls.saturating_add(by_router));
    settings.runs(u64::from(request.has("context_management")));
    if request.flag("multi_agent.enabled")? {
        settings.unmeterable = Some("agents that the provider starts".into());
    }
    if request.flag("background")? {
        settings.unmeterable = Some("a background response".into());
    }
    Ok(settings)
}

fn tools(tools: Vec<&Value>, uses: u64, settings: &mut CallSettings) -> Result<(), Refusal> {
    settings.added_input += if tools.is_empty() { 0 } else { anthropic::TOOL_PROMPT };
    for tool in tools {
        let kind = tool_kind(tool, "function")?;
        let place = &tool["environment"]["type"];
        match kind.as_str() {
            "function" | "custom" | "namespace" | "local_shell" | "apply_patch" | "computer"
            | "computer_use" => {}
            "shell" if place.is_null() || place == "local" => {}
            "tool_search" | "clock" | "programmatic_tool_calling" => settings.runs(1),
            "web_search" | "mcp" => settings.reaches(&kind, uses),
            "file_search" => {
                settings.runs(uses);
                settings.paid_searches = settings.paid_searches.saturating_add(uses);
            }
            "image_generation" => settings.cannot_meter_tool(&kind),
            // Containers among them, which can be given a network and are billed by time.
            _ => {
                settings.reaches(&kind, uses);
                settings.cannot_meter_tool(&kind);
            }
        }
    }
    Ok(())
}

pub fn absorb_chat(report: &mut UsageReport, chunk: &Value) {
    let usage = &chunk["usage"];
    if count(usage, "prompt_tokens") > 0 && reported(usage, "completion_tokens").is_some() {
        report.update(usage);
        report.name(&chunk["model"], &chunk["service_tier"]);
        // Some hosts put running totals in every chunk.
        report.is_final = json::each(chunk, "choices").is_empty();
        report.may_be_final = true;
    }
}

pub fn chat_parts(report: &UsageReport) -> Vec<Part> {
    parts(report, "prompt_tokens", "completion_tokens")
}

fn absorb_response(report: &mut UsageReport, event: &Value) {
    let [kind, lane, response_id] =
        ["type", "stream_id", "response.id"].map(|it| name(json::at(event, it)));
    report.event = EventHead { kind, lane, response_id };
    let is_event = event["response"].is_object();
    let response = if is_event { &event["response"] } else { event };
    let (usage, is_background) = (&response["usage"], response["background"] == true);
    if count(usage, "input_tokens") == 0 || reported(usage, "output_tokens").is_none() {
        report.is_queued |= !is_event && is_background;
        return;
    }
    report.update(usage);
    report.name(&response["model"], &response["service_tier"]);
    let calls = |kind| json::texts(response, "output.type").filter(|it| *it == kind).count() as u64;
    report.web_searches = reported(response, "tool_usage.web_search.num_requests")
        .unwrap_or_else(|| calls("web_search_call"));
    report.file_searches = calls("file_search_call");
    (report.id, report.is_background) = (name(&response["id"]), is_background);
    report.is_final = !matches!(response["status"].as_str(), Some("queued" | "in_progress"));
}

fn parts(report: &UsageReport, input: &str, output: &str) -> Vec<Part> {
    let usage = &report.usage;
    let (of_input, of_output) =
        (&usage[format!("{input}_details")], &usage[format!("{output}_details")]);
    let input = count(usage, input);
    // Gemini's copy of this API leaves thinking out of the output, but not out of the total.
    let output = count(usage, output).max(count(usage, "total_tokens").saturating_sub(input));
    // DeepSeek and Mistral have names of their own for it.
    let read = ["prompt_cache_hit_tokens", "num_cached_tokens"].map(|name| count(usage, name));
    let read = read.into_iter().fold(count(of_input, "cached_tokens"), u64::max);
    let long = count(of_input, "cache_write_tokens_details.ttl_12h_tokens");
    let mut counts = Counts::of(input, 0, 0, output)
        .split(Item::Input, Item::CacheRead, read)
        .split(Item::Input, Item::CacheWrite, count(of_input, "cache_write_tokens"))
        .split(Item::CacheWrite, Item::CacheWriteLong, long)
        .split(Item::Input, Item::InputAudio, count(of_input, "audio_tokens"))
        .split(Item::Output, Item::OutputAudio, count(of_output, "audio_tokens"))
        .split(Item::Output, Item::OutputImage, count(of_output, "image_tokens"));
    // A chat model that searches does so once a call, and does not report it.
    let searched = report.model.as_ref().is_some_and(|model| TRAITS.searches.is_of(model));
    counts[Item::WebSearch] = report.web_searches.max(u64::from(searched));
    counts[Item::FileSearch] = report.file_searches;
    vec![(None, counts)]
}
