//! Amazon Bedrock's Converse, and its Invoke, which carries each model's own format.

use std::sync::LazyLock;

use http::HeaderMap;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    CallSettings, Format, Request, USUAL_TOOL_USES, UsageReport, anthropic, count, name, openai,
    reported,
};
use crate::domain::Refusal;
use crate::meter::counts::{Counts, Item, Part};
use crate::meter::json::{self, Shape};
use crate::meter::traits::TRAITS;

const LIMIT: &str = "inferenceConfig.maxTokens";
const EXTRAS: &str = "additionalModelRequestFields";
const THINKING: &str = "additionalModelRequestFields.thinking.budget_tokens";
const CONVERSE_LIMITS: &[&str] = &[LIMIT, "additionalModelRequestFields.max_tokens"];
const SYSTEM_TOOLS: &str = "toolConfig.tools.systemTool.name";
const CONVERSE_REQUEST: &[&str] = &[
    THINKING,
    SYSTEM_TOOLS,
    "guardrailConfig",
    "promptVariables",
    "additionalModelRequestFields.anthropic_beta",
    "additionalModelRequestFields.mcp_servers",
    "additionalModelRequestFields.tools.type",
    "additionalModelRequestFields.tools.max_uses",
    "additionalModelRequestFields.tools.model",
];
/// Those of Claude and Mistral, OpenAI's models, Nova, Llama and Titan.
const INVOKE_LIMITS: &[&str] = &[
    "max_tokens",
    "max_completion_tokens",
    LIMIT,
    "inferenceConfig.max_new_tokens",
    "max_gen_len",
    "textGenerationConfig.maxTokenCount",
];
/// Both can raise the price, in a request and in its response.
const TIERS: [&str; 2] = ["performanceConfig.latency", "serviceTier.type"];
const TIER_HEADERS: [&str; 2] =
    ["x-amzn-bedrock-performanceconfig-latency", "x-amzn-bedrock-service-tier"];
const METRICS: &str = "amazon-bedrock-invocationMetrics";
/// Converse's names for the four counts, and those of Invoke's metrics and headers.
const NAMES: [[&str; 3]; 4] = [
    ["inputTokens", "inputTokenCount", "x-amzn-bedrock-input-token-count"],
    [
        "cacheReadInputTokens",
        "cacheReadInputTokenCount",
        "x-amzn-bedrock-cache-read-input-token-count",
    ],
    [
        "cacheWriteInputTokens",
        "cacheWriteInputTokenCount",
        "x-amzn-bedrock-cache-write-input-token-count",
    ],
    ["outputTokens", "outputTokenCount", "x-amzn-bedrock-output-token-count"],
];

pub static CONVERSE: Format = Format {
    request: LazyLock::new(|| Shape::new(&[CONVERSE_LIMITS, CONVERSE_REQUEST, &TIERS])),
    settings: converse_settings,
    response: LazyLock::new(|| Shape::new(&[&["usage.**"], &TIERS])),
    absorb: absorb_converse,
    parts: |report| vec![(None, counts(&report.usage))],
};

pub static INVOKE: Format = Format {
    request: LazyLock::new(|| {
        Shape::new(&[anthropic::REQUEST, INVOKE_LIMITS, &["n", SYSTEM_TOOLS]])
    }),
    settings: invoke_settings,
    response: LazyLock::new(|| {
        Shape::new(&[anthropic::RESPONSE, &["choices", "amazon-bedrock-invocationMetrics.**"]])
    }),
    absorb: absorb_invoke,
    parts: invoke_parts,
};

fn converse_settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let extras = &request.body[EXTRAS];
    let mut settings = CallSettings {
        limits: request.limits(CONVERSE_LIMITS)?,
        limit_path: Some(LIMIT),
        thinking: anthropic::thinking(request, THINKING)?,
        tier: tier([request.text(TIERS[0])?, request.text(TIERS[1])?]),
        stored_input: request.has("promptVariables"),
        long_context: json::texts(extras, "anthropic_beta").any(|it| it.contains("context-1m")),
        ..CallSettings::default()
    };
    if !settings.limits.is_empty() && settings.limits.iter().all(|(path, _)| *path != LIMIT) {
        settings.unmeterable = Some("an output limit that is not in `inferenceConfig`".into());
    }
    anthropic::tools(extras, &mut settings)?;
    Ok(on_bedrock(request, settings))
}

fn invoke_settings(request: &Request<'_>) -> Result<CallSettings, Refusal> {
    let header = |name| Some(request.head.headers.get(name)?.to_str().ok()?.to_owned());
    let native = anthropic::settings(request)?;
    let settings = CallSettings {
        limits: request.limits(INVOKE_LIMITS)?,
        // Each model has its own name for it, and rejects the others.
        limit_path: None,
        more_choices: request.number("n")?.unwrap_or(1).saturating_sub(1),
        tier: tier(native.tier.clone().into_iter().map(Some).chain(TIER_HEADERS.map(header))),
        ..native
    };
    let mut settings = on_bedrock(request, settings);
    settings.has_no_output =
        settings.model.as_ref().is_some_and(|model| TRAITS.embeds.is_of(model));
    Ok(settings)
}

/// Unusual settings are joined, as in `priority+optimized`, so that none hides another.
fn tier(settings: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let is_usual = |setting: &String| matches!(setting.as_str(), "default" | "standard");
    let (mut usual, unusual): (Vec<_>, Vec<_>) = settings.into_iter().flatten().partition(is_usual);
    if unusual.is_empty() { usual.pop() } else { Some(unusual.join("+")) }
}

fn on_bedrock(request: &Request<'_>, mut settings: CallSettings) -> CallSettings {
    // An ARN has a slash in it, which may come unescaped.
    let id = request.head.uri.path().split_once("/model/").and_then(|it| it.1.rsplit_once('/'));
    settings.model = id.map(|(id, _)| percent_decode_str(id).decode_utf8_lossy().into_owned());
    settings.streams = request.head.uri.path().ends_with("-stream");
    settings.added_input += if request.has("toolConfig") { anthropic::TOOL_PROMPT } else { 0 };
    if request.has("guardrailConfig")
        || request.head.headers.contains_key("x-amzn-bedrock-guardrailidentifier")
    {
        settings.unmeterable = Some("a guardrail".into());
    }
    for tool in json::each(request.body, SYSTEM_TOOLS) {
        let tool = format!("{:.64}", tool.as_str().unwrap_or("systemTool"));
        settings.reaches(&tool, USUAL_TOOL_USES);
        settings.cannot_meter_tool(&tool);
    }
    settings
}

fn absorb_converse(report: &mut UsageReport, event: &Value) {
    let usage = &event["usage"];
    if ["inputTokens", "outputTokens"].iter().all(|name| reported(usage, name).is_some()) {
        report.update(usage);
        report.tier = tier(TIERS.map(|path| name(json::at(event, path)))).or(report.tier.take());
        report.is_final = true;
    }
}

fn absorb_invoke(report: &mut UsageReport, event: &Value) {
    anthropic::absorb(report, event);
    openai::absorb_chat(report, event);
    absorb_converse(report, event);
    if reported(&event[METRICS], "inputTokenCount").is_some() {
        report.update(&event[METRICS]);
        report.is_final = true;
    }
}

/// Invoke's headers, in the form of the metrics that end its streams.
pub fn usage_in_headers(headers: &HeaderMap) -> Option<Value> {
    let count = |name: &str| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
    count(NAMES[0][2])?;
    let counts = NAMES.map(|[_, metric, header]| (metric.to_owned(), json!(count(header))));
    Some(json!({ METRICS: Value::from_iter(counts) }))
}

fn counts(usage: &Value) -> Counts {
    let [input, read, write, output] =
        NAMES.map(|[converse, metric, _]| count(usage, converse).max(count(usage, metric)));
    let details = json::each(usage, "cacheDetails").into_iter();
    let long = details.filter(|it| it["ttl"] == "1h").map(|it| count(it, "inputTokens")).sum();
    Counts::of(input, read, write, output).split(Item::CacheWrite, Item::CacheWriteLong, long)
}

/// The model's own counts are the more detailed. Where Bedrock's output is larger, that counts.
fn invoke_parts(report: &UsageReport) -> Vec<Part> {
    let bedrock = counts(&report.usage);
    let is_filled = |parts: &Vec<Part>| parts.iter().any(|part| part.1.all_input() > 0);
    let native = [anthropic::parts(report), openai::chat_parts(report)].into_iter().find(is_filled);
    let Some(mut parts) = native else { return vec![(None, bedrock)] };
    let output: u64 = parts.iter().map(|part| part.1.tokens().output).sum();
    parts[0].1[Item::Output] += bedrock[Item::Output].saturating_sub(output);
    parts
}
