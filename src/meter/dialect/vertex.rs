//! What Vertex AI adds to Gemini's and Anthropic's formats.

use serde_json::Value;

use super::{CallSettings, Output, Request};
use crate::domain::Refusal;
use crate::meter::json;

const TIER_HEADER: &str = "x-vertex-ai-llm-shared-request-type";
const ROUTING: &str = "generationConfig.routingConfig";
const ROUTED_MODEL: &str = "generationConfig.routingConfig.manualMode.modelName";
const MODEL_ARMOR: &str = "modelArmorConfig";
/// Each names a bucket, which may be an outsider's, for the model's output.
const BUCKETS: [&str; 2] =
    ["outputConfig.outputUriPrefix", "generationConfig.responseFormat.video.gcsUri"];
/// The name under which a profile allows those.
const BUCKET_OUTPUT: &str = "bucket_output";
pub const GEMINI_REQUEST: &[&str] = &[ROUTED_MODEL, MODEL_ARMOR, BUCKETS[0], BUCKETS[1]];

/// The location in the path, if the path is one of Vertex AI's.
fn location(request: &Request<'_>) -> Option<String> {
    request.segment_after("publishers").and(request.segment_after("locations"))
}

/// Tiers that differ are joined, as in `flex+priority`, so that none hides another.
fn add_tiers(request: &Request<'_>, settings: &mut CallSettings, counts: fn(&str) -> bool) {
    let values = request.head.headers.get_all(TIER_HEADER).iter();
    let asked = values.map(|it| format!("{:.32}", String::from_utf8_lossy(it.as_bytes())));
    let mut tiers = Vec::from_iter(settings.tier.take());
    tiers.extend(asked.map(|it| it.to_lowercase()).filter(|it| counts(it)));
    tiers.dedup();
    settings.tier = Some(tiers.join("+")).filter(|it| !it.is_empty());
}

pub fn gemini(request: &Request<'_>, settings: &mut CallSettings) -> Result<(), Refusal> {
    settings.location = location(request);
    add_tiers(request, settings, |tier| !tier.is_empty());
    if request.has(ROUTING) {
        // No list of models has "auto".
        let model = request.text(ROUTED_MODEL)?.unwrap_or("auto".into());
        settings.may_run(&Value::from(model), 1, Output::Shared)?;
        settings.unmeterable = Some("a call that is routed to another model".into());
    }
    if request.has(MODEL_ARMOR) {
        settings.unmeterable = Some("Model Armor".into());
    }
    if BUCKETS.iter().any(|path| json::each(request.body, path).iter().any(|it| !it.is_null())) {
        settings.reaches(BUCKET_OUTPUT, 0);
    }
    Ok(())
}

pub fn claude(request: &Request<'_>, settings: &mut CallSettings) -> Result<(), Refusal> {
    settings.location = location(request);
    if settings.location.is_none() {
        return Ok(());
    }
    if request.text("model")?.is_some_and(|model| Some(model) != settings.model) {
        return Err(Refusal::bad_request("the body names another `model` than the path does"));
    }
    // Claude's response does not say whether a cheaper tier served it.
    add_tiers(request, settings, |tier| !matches!(tier, "" | "flex"));
    let action = request.segment_after("models");
    settings.streams &= action.is_some_and(|it| it.ends_with(":streamRawPredict"));
    super::gemini::check_usage_shows(request, settings);
    Ok(())
}

/// The tier that served a call, from its response's `trafficType`.
pub fn served_tier(usage: &Value) -> Option<String> {
    let traffic = &usage["trafficType"];
    let tier = match (traffic.as_str(), traffic.as_u64()) {
        (Some("TRAFFIC_TYPE_UNSPECIFIED"), _) => return None,
        (Some("ON_DEMAND_PRIORITY"), _) => "priority",
        (Some("ON_DEMAND_FLEX"), _) => "flex",
        // On demand and provisioned, as numbers. Any other is charged as the tier that was asked for.
        (Some(_), _) | (_, Some(1 | 2)) => "standard",
        _ => return None,
    };
    Some(tier.to_owned())
}
