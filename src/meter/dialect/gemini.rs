//! Google's `generateContent` and its relatives.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{
    CallSettings, Format, Request, Thinking, USUAL_TOOL_USES, UsageReport, count, reported, vertex,
};
use crate::domain::Refusal;
use crate::meter::counts::{Counts, Item, Part};
use crate::meter::json::{self, Shape, fold};
use crate::meter::traits::TRAITS;

const LIMIT: &str = "generationConfig.maxOutputTokens";
const THINKING: &str = "generationConfig.thinkingConfig.thinkingBudget";
const CHOICES: &str = "generationConfig.candidateCount";
/// The highest of the models' minimum budgets.
const LEAST_THINKING: u64 = 512;
const REQUEST: &[&str] =
    &[LIMIT, THINKING, CHOICES, "cachedContent", "continuationToken", "serviceTier", "tools.*"];
const SEARCHES: &[&str] = &[
    "candidates.groundingMetadata.webSearchQueries",
    "candidates.groundingMetadata.imageSearchQueries",
];
const RESPONSE: &[&str] =
    &["modelVersion", "usageMetadata.**", "promptFeedback.blockReason", "candidates.finishReason"];
/// With `alt=json;enum-encoding=int`, a response has the number in place of the name.
const IMAGE: (&str, u64) = ("IMAGE", 2);
const AUDIO: (&str, u64) = ("AUDIO", 4);

pub static GENERATE: Format = Format {
    request: LazyLock::new(|| Shape::new(&[REQUEST, vertex::GEMINI_REQUEST]).or_snake_case()),
    settings,
    response: LazyLock::new(|| Shape::new(&[RESPONSE, SEARCHES])),
    absorb,
    parts,
};

fn settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let last = request.head.uri.path().trim_end_matches('/').rsplit('/').next().unwrap_or("");
    let last = percent_decode_str(last).decode_utf8_lossy();
    let (model, action) = last.rsplit_once(':').unwrap_or((&last, ""));
    // -1 leaves the budget to the model, and 0 turns thinking off.
    let budget = json::whole(json::at(request.body, THINKING)).filter(|budget| *budget > 0);
    let mut settings = CallSettings {
        model: Some(model.to_owned()),
        streams: action.starts_with("stream"),
        has_no_output: action.to_lowercase().contains("embed"),
        limits: request.limits(&[LIMIT])?,
        limit_path: Some(LIMIT),
        thinking: budget.map(|budget| Thinking { path: THINKING, budget, minimum: LEAST_THINKING }),
        more_choices: request.number(CHOICES)?.unwrap_or(1).saturating_sub(1),
        stored_input: request.has("cachedContent") || request.has("continuationToken"),
        tier: request.text("serviceTier")?.as_deref().and_then(tier),
        ..CallSettings::default()
    };
    let tools = json::each(request.body, "tools").into_iter().filter_map(Value::as_object);
    for (name, _) in tools.flatten().filter(|(_, settings)| !settings.is_null()) {
        match fold(name, &mut [0; _]) {
            b"functiondeclarations" | b"computeruse" => {}
            b"codeexecution" | b"filesearch" => settings.runs(USUAL_TOOL_USES),
            b"googlesearch" | b"googlesearchretrieval" => {
                settings.reaches(
                    "web_search",
                    if bills_each_query(model) { USUAL_TOOL_USES } else { 1 },
                );
            }
            b"urlcontext" => settings.reaches("web_fetch", USUAL_TOOL_USES),
            b"mcpservers" => settings.reaches("mcp", USUAL_TOOL_USES),
            _ => {
                let name = format!("{name:.64}");
                settings.reaches(&name, USUAL_TOOL_USES);
                settings.cannot_meter_tool(&name);
            }
        }
    }
    vertex::gemini(request, &mut settings)?;
    check_usage_shows(request, &mut settings);
    Ok(settings)
}

pub fn check_usage_shows(request: &Request<'_>, settings: &mut CallSettings) {
    if hides_usage(request) {
        settings.unmeterable = Some("a response that is filtered, or is not JSON".into());
    }
}

/// Any Google API can be told to leave fields out of its response, or to send it in another form.
fn hides_usage(request: &Request<'_>) -> bool {
    let mut query = form_urlencoded::parse(request.head.uri.query().unwrap_or("").as_bytes());
    request.head.headers.contains_key("x-goog-fieldmask")
        || query.any(|(name, value)| match name.trim_start_matches('$') {
            "key" | "access_token" | "prettyPrint" => false,
            "alt" => value != "sse" && !value.starts_with("json"),
            _ => true,
        })
}

fn tier(name: &str) -> Option<String> {
    let name = name.to_lowercase();
    let name = name.trim_start_matches("service_tier_");
    (name != "unspecified").then(|| name.to_owned())
}

fn bills_each_query(model: &str) -> bool {
    !TRAITS.one_search_fee.is_of(model)
}

fn absorb(report: &mut UsageReport, chunk: &Value) {
    let usage = &chunk["usageMetadata"];
    if reported(usage, "promptTokenCount").is_none_or(|count| count == 0) {
        return;
    }
    report.update(usage);
    report.name(&chunk["modelVersion"], &Value::Null);
    let named = report.usage["serviceTier"].as_str().and_then(tier);
    report.tier = vertex::served_tier(&report.usage).or(named);
    let queries = SEARCHES.iter().map(|path| json::each(chunk, path).len() as u64).sum::<u64>();
    let each = bills_each_query(report.model.as_deref().unwrap_or(""));
    report.web_searches = report.web_searches.max(if each { queries } else { queries.min(1) });
    report.may_be_final = true;
    report.is_final = ["promptFeedback.blockReason", "candidates.finishReason"]
        .iter()
        .any(|path| !json::each(chunk, path).is_empty());
}

fn parts(report: &UsageReport) -> Vec<Part> {
    let usage = &report.usage;
    let share = |details: &str, (name, number): (&str, u64)| {
        let entries = json::each(usage, details).into_iter();
        let own = entries.filter(|it| it["modality"] == name || it["modality"] == number);
        own.map(|it| count(it, "tokenCount")).sum()
    };
    let output = count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount");
    let cached_audio: u64 = share("cacheTokensDetails", AUDIO);
    let audio = u64::saturating_sub(share("promptTokensDetails", AUDIO), cached_audio);
    let mut counts = Counts::of(count(usage, "promptTokenCount"), 0, 0, output)
        .split(Item::Input, Item::CacheRead, count(usage, "cachedContentTokenCount"))
        .split(Item::CacheRead, Item::CacheReadAudio, cached_audio)
        .split(Item::Input, Item::InputAudio, audio)
        .split(Item::Output, Item::OutputAudio, share("candidatesTokensDetails", AUDIO))
        .split(Item::Output, Item::OutputImage, share("candidatesTokensDetails", IMAGE));
    counts[Item::Input] += count(usage, "toolUsePromptTokenCount");
    counts[Item::WebSearch] = report.web_searches;
    vec![(None, counts)]
}
