//! A preset at another host, below a path.

use super::*;

fn at(preset: &str, url: &str, keys: &str) -> Permissions {
    let service = format!("preset = '{preset}'\nsecret = 'env:A'\nbase_url = '{url}'\n{keys}");
    permissions(&config(&format!("[service.it]\n{service}\n[profile.p]\nservices = 'it'")), "p")
}

#[test]
fn a_presets_operations_move_and_the_services_own_stay_as_written() {
    assert_decisions(
        &at("anthropic", "https://llm.test/anthropic/", "operations.ping = 'GET /ping'"),
        "POST https://llm.test/anthropic/v1/messages +it => inspect
         GET https://llm.test/anthropic/v1/models +it => swap it.listModels
         GET https://llm.test/anthropic/v1/files +it => not_allowed it.listFiles
         GET https://llm.test/v1/models +it => not_allowed
         GET https://llm.test/other/v1/models +it => not_allowed
         GET https://llm.test/ping +it => swap it.ping",
    );
}

#[test]
fn operations_that_name_their_host_by_a_pattern_move_too() {
    assert_decisions(
        &at("copilot", "https://llm.test/copilot", ""),
        "POST https://llm.test/copilot/chat/completions +it => inspect",
    );
}

#[test]
fn only_a_host_of_its_own_makes_a_presets_provider_doubtful() {
    let is_other = |preset, url, keys| at(preset, url, keys).policy.services()[0].is_other_host;
    assert!(is_other("openai", "https://llm.test/v1", ""));
    assert!(!is_other("openai", "https://llm.test/v1", "provider = 'groq'"));
    assert!(!is_other("openai", "https://api.openai.com/v1", ""));
    assert!(!is_other("azure-openai", "https://acme.openai.azure.com", ""));
}

#[test]
fn an_ending_that_the_preset_has_too_is_not_repeated() {
    for (url, path) in [("https://llm.test/v1", "/v1"), ("https://llm.test/a/v1", "/a/v1")] {
        let permissions = at("openai", url, "");
        assert_decisions(&permissions, &format!("GET {url}/models +it => swap it.listModels"));
        for sent in ["/models?a", "/v1/models?a"] {
            assert_eq!(
                permissions.policy.services()[0].under_base(sent),
                format!("{path}/models?a")
            );
        }
    }
}

#[test]
fn listed_hosts_are_still_served_at_their_root() {
    assert_decisions(
        &at("anthropic", "https://llm.test/a", "hosts = ['llm.test', 'api.anthropic.com']"),
        "GET https://llm.test/a/v1/models +it => swap it.listModels
         GET https://api.anthropic.com/v1/models +it => swap it.listModels",
    );
}

#[test]
fn only_the_api_of_a_forge_moves() {
    assert_decisions(
        &at("github", "https://forge.test/api/v3", ""),
        "POST https://forge.test/api/v3/repos/a/b/labels +it => swap it.createLabel
         GET https://forge.test/api/v3/repos/a/b/hooks +it => not_allowed it.readSettings
         POST https://forge.test/a/b.git/git-upload-pack +it => swap it.fetch",
    );
}
