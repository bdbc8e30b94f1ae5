//! The limits on a container registry's repositories. The input is the target of a POST, under `/v2/`.

#![no_main]

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use postern::config::{Config, DescribedRequest};

const CONFIG: &str = "
    service.it = { preset = 'ghcr', secret = 'env:A', registry.repos = 'acme/*' }
    profile.p.services = ['it.pull', 'it.push']";

static LIMITED: LazyLock<Config> =
    LazyLock::new(|| Config::from_toml(CONFIG, "postern.toml".as_ref()).unwrap());

libfuzzer_sys::fuzz_target!(|target: &str| {
    let url = format!("https://ghcr.io/v2/{target}");
    let Ok(request) = DescribedRequest::new("POST", &url) else { return };
    let decision = request.explain(&LIMITED, LIMITED.policy.profile("p").unwrap()).decision;
    if decision.action.refusal().is_some() {
        return;
    }
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
    let is_listed = |name: &str| {
        name.strip_prefix("acme/").is_some_and(|it| !it.contains('/') && !it.starts_with('.'))
    };
    let path = decoded(request.facts.target.path());
    let name = path["/v2/".len()..].trim_end_matches('/').strip_suffix("/blobs/uploads");
    assert!(name.is_some_and(is_listed), "{path}");
    let pairs = request.facts.target.query().unwrap_or_default().split(['&', ';']);
    for (key, value) in pairs.filter_map(|pair| pair.split_once('=')) {
        assert!(decoded(key) != "from" || is_listed(&decoded(value)), "{value}");
    }
});
