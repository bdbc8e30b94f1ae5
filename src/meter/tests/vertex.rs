use super::*;

const TIER: &str = "x-vertex-ai-llm-shared-request-type";

fn path(location: &str, model: &str) -> String {
    let publisher = if model.contains("awPredict") { "anthropic" } else { "google" };
    format!("/v1/projects/p/locations/{location}/publishers/{publisher}/models/{model}")
}

fn call(location: &str, model: &str, tiers: &[&str], body: Value) -> Result<ModelCall, Refusal> {
    let is_claude = model.contains("awPredict");
    let dialect = if is_claude { Dialect::AnthropicMessages } else { Dialect::Gemini };
    let request = http::Request::post(path(location, model));
    let request = tiers.iter().fold(request, |request, tier| request.header(TIER, *tier));
    ModelCall::read(dialect, &request.body(()).unwrap().into_parts().0, body.to_string().into())
}

fn cost(call: &ModelCall, response: Value) -> Usd {
    let usage = reading(call.dialect(), &[response.to_string().as_bytes()], true);
    let charge = quote(call, "google").charge(usage, lasting(1), usd("100")).unwrap();
    assert!(!charge.estimated, "{charge:?}");
    charge.cost_usd
}

#[test]
fn a_region_costs_a_tenth_more_but_for_older_models() {
    for (model, reported, global, regional) in [
        ("claude-haiku-4-5@20251001", "claude-haiku-4-5-20251001", "0.0501", "0.05511"),
        ("claude-opus-5@default", "claude-opus-5", "0.2505", "0.27555"),
        ("claude-sonnet-4@20250514", "claude-sonnet-4-20250514", "0.1503", "0.1503"),
    ] {
        let at = |location| {
            let body = json!({ "max_tokens": 10_000 });
            let call = call(location, &format!("{model}:rawPredict"), &[], body).unwrap();
            let usage = json!({ "input_tokens": 100, "output_tokens": 10_000 });
            let cost = cost(&call, json!({ "model": reported, "usage": usage }));
            assert!(quote(&call, "google").worst() > cost, "{model} in {location}");
            cost
        };
        assert_eq!([at("global"), at("us-east5")], [global, regional].map(usd), "{model}");
    }
}

#[test]
fn a_tier_is_held_as_the_header_asks_and_charged_as_the_response_says() {
    let model = "gemini-4-hydrogen:generateContent";
    let [usual, priority] =
        [&[][..], &["Priority"]].map(|tiers| call("global", model, tiers, json!({})).unwrap());
    assert!(quote(&priority, "google").unknown().is_none());
    assert!(quote(&priority, "google").worst() > quote(&usual, "google").worst());
    let served = |traffic: &str| {
        let usage = json!({ "promptTokenCount": 1000, "trafficType": traffic });
        cost(&priority, json!({ "usageMetadata": usage }))
    };
    let plain = json!({ "usageMetadata": { "promptTokenCount": 1000 } });
    assert_eq!(served("ON_DEMAND"), cost(&usual, plain));
    assert!(served("ON_DEMAND_PRIORITY") > served("ON_DEMAND"));

    for (tiers, body) in
        [(&["flex", "priority"][..], json!({})), (&["priority"], json!({ "serviceTier": "flex" }))]
    {
        assert!(quote(&call("global", model, tiers, body).unwrap(), "google").unknown().is_some());
    }
}

#[test]
fn no_other_model_bucket_or_fee_hides_in_a_body() {
    let gemini = |body| call("global", "m:generateContent/", &[], body).unwrap();
    assert_eq!(gemini(json!({})).model(), Some("m"));
    for (routing, model) in [
        (json!({ "manual_mode": { "model_name": "x" } }), "x"),
        (json!({ "autoMode": {} }), "auto"),
    ] {
        let routed = gemini(json!({ "generation_config": { "routing_config": routing } }));
        assert_eq!(Vec::from_iter(routed.other_models()), [model]);
        assert!(quote(&routed, "google").unknown().is_some());
    }
    let armored = gemini(json!({ "modelArmorConfig": { "promptTemplateName": "t" } }));
    assert!(quote(&armored, "google").unknown().is_some());
    for body in [
        json!({ "output_config": { "output_uri_prefix": "gs://b/" } }),
        json!({ "generationConfig": { "responseFormat": [{ "video": { "gcsUri": "gs://b/" } }] } }),
    ] {
        assert_eq!(gemini(body).provider_tools(), ["bucket_output"]);
    }
    let linked = json!({ "contents": [{ "parts": [{ "fileData": { "fileUri": "gs://b/a" } }] }] });
    assert_eq!(gemini(linked).provider_tools(), ["url_input"]);
    assert!(call("global", "m:rawPredict", &[], json!({ "model": "x" })).is_err());
    assert!(
        call("global", "m:rawPredict?fields=content", &[], json!({}))
            .is_ok_and(|it| { quote(&it, "google").unknown().is_some() })
    );
}

#[test]
fn tokens_are_counted_in_vertexs_own_forms() {
    let counting = |model: &str, body| {
        let call = call("eu", model, &[], body).unwrap();
        let counting = Counting::of(&call, &Prompt::read(&call, b"").unwrap(), &path("eu", model));
        let Counting { path, body, .. } = counting.unwrap();
        (path, serde_json::from_slice::<Value>(&body).unwrap())
    };
    let body = json!({ "anthropic_version": "v", "max_tokens": 9, "messages": [], "stream": true });
    let counted = json!({ "anthropic_version": "v", "messages": [], "model": "m@1" });
    assert_eq!(
        counting("m@1:streamRawPredict", body),
        (path("eu", "count-tokens:rawPredict"), counted)
    );
    assert_eq!(
        counting("m:generateContent", json!({ "contents": [], "toolConfig": {} })),
        (path("eu", "m:countTokens"), json!({ "contents": [] }))
    );
}

#[test]
fn a_response_with_numbers_for_names_costs_the_same() {
    let path = "gemini-2.5-flash-image:generateContent?%24alt=json%3Benum-encoding%3Dint";
    let call = call("global", path, &["flex"], json!({})).unwrap();
    let charged = |modality: Value, traffic: Value| {
        let usage = json!({
            "promptTokenCount": 10, "candidatesTokenCount": 1290, "trafficType": traffic,
            "candidatesTokensDetails": [{ "modality": modality, "tokenCount": 1290 }],
        });
        cost(&call, json!({ "usageMetadata": usage }))
    };
    assert_eq!(charged(json!(2), json!(1)), charged(json!("IMAGE"), json!("ON_DEMAND")));
    assert!(charged(json!(2), json!(1)) > charged(json!(1), json!(1)));
}

#[test]
fn a_count_of_a_file_by_its_url_needs_the_tool() {
    let tools = |body: &str| crate::meter::tools_to_read(body.as_bytes()).ok();
    let linked =
        json!({ "contents": [{ "parts": [{ "file_data": { "file_uri": "gs://b/a" } }] }] });
    let wrapped = json!({ "generateContentRequest": linked }).to_string();
    for body in [linked.to_string(), wrapped.clone()] {
        assert_eq!(tools(&body).unwrap(), ["url_input"]);
    }
    assert_eq!(tools(r#"{"contents": [{"parts": [{"text": "gs://b/a"}]}]}"#), Some(Vec::new()));
    for body in ["", "{", "{}{}", "[]", &wrapped.replace('"', "'")] {
        assert_eq!(tools(body), None, "{body}");
    }
}
