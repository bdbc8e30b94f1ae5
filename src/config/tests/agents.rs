use super::*;
use crate::config::{Agent, preset_names};
use crate::policy::HostPattern;

const SERVICES: &str = "
    [service.anthropic]\npreset = 'anthropic'\nsecret = 'env:A'
    [service.openai]\npreset = 'openai'\nsecret = 'env:B'
    [service.spare]\npreset = 'anthropic'\nsecret = 'env:C'
";

fn with_profiles(text: &str) -> Config {
    config(&format!("{SERVICES}\n{text}"))
}

#[test]
fn an_agent_opens_only_downloads_from_fixed_paths_and_hides_no_refusal_of_its_models() {
    for agent in Agent::all() {
        let mut profile = crate::policy::Profile::new("p");
        agent.allow_in(&mut profile);
        for rule in profile.allow.rules() {
            let is_read = ["GET", "GET,HEAD"].contains(&&*rule.methods.to_string());
            let is_one_host = !rule.site.host.to_string().contains('*');
            assert!(is_read, "{}", rule.source);
            assert!(is_one_host && rule.path.is_some(), "{}", rule.source);
        }
        for name in agent.services.keys() {
            assert!(preset_names().any(|preset| preset == name), "{}: {name}", agent.name);
            let service = Config::sample_of_preset(name).unwrap();
            let is_its = |host: &HostPattern| service.sites.iter().any(|it| it.host.overlaps(host));
            for rule in agent.quiet_rules() {
                assert!(rule.path.is_some() || !is_its(&rule.site.host), "{}", rule.source);
            }
        }
    }
}

#[test]
fn a_profile_that_names_an_agent_gets_its_urls_and_its_service() {
    let config = with_profiles(
        "[profile.p]\nagents = 'claude'
         [profile.child]\nextends = 'p'\nallow = 'docs.test'\ndeny = 'downloads.claude.ai'
         [profile.without]\nextends = 'p'\nagents = []",
    );
    for profile in ["p", "child"] {
        assert_decisions(
            &permissions(&config, profile),
            "GET https://api.anthropic.com/api/web/domain_info?domain=docs.test => forward
             GET https://api.anthropic.com/api/claude_code/settings +anthropic => swap anthropic.getManagedSettings
             GET https://api.anthropic.com/v1/models +spare => not_allowed spare.listModels
             GET https://api.openai.com/v1/models +openai => not_allowed openai.listModels
             POST https://api.anthropic.com/api/event_logging/v2/batch => not_allowed",
        );
    }
    let catalog = "GET https://downloads.claude.ai/model-catalog/v1/catalog.json";
    for (profile, word) in [("p", "forward"), ("child", "denied"), ("without", "not_allowed")] {
        assert_decisions(&permissions(&config, profile), &format!("{catalog} => {word}"));
    }
    assert_eq!(permissions(&config, "without").services().count(), 0);
}

#[test]
fn an_agent_does_not_widen_the_services_that_a_profile_chose_for_it() {
    for (agents, services, expected) in [
        ("'claude'", "'anthropic.messages'", "anthropic.messages"),
        ("'claude'", "'spare'", "spare"),
        ("'claude'", "'anthropic.listFiles'", "anthropic.listFiles anthropic"),
        ("'aider'", "'openai'", "openai"),
        ("'aider'", "[]", "anthropic openai"),
        ("['claude', 'codex']", "[]", "anthropic openai"),
        ("['claude', 'aider']", "[]", "anthropic openai"),
        ("['aider', 'claude']", "[]", "anthropic openai"),
    ] {
        let config =
            with_profiles(&format!("[profile.p]\nagents = {agents}\nservices = {services}"));
        let granted = config.policy.profile("p").unwrap().granted.config_entries().join(" ");
        assert_eq!(granted, expected, "{agents} {services}");
    }
}

#[test]
fn an_unknown_agent_is_an_error_and_one_without_a_service_a_warning() {
    let text = "[profile.p]\nagents = 'cluade'";
    let error = Config::from_toml(text, Path::new("postern.toml")).unwrap_err().to_string();
    assert!(error.contains("there is no agent \"cluade\"") && error.contains("claude"), "{error}");
    let warnings = with_profiles("[profile.p]\nagents = 'gemini'").warnings.to_string();
    assert!(warnings.contains("[service.gemini]"), "{warnings}");
}

#[test]
fn copilots_token_opens_nothing_else_at_github() {
    let config = config(
        "[service.copilot]\npreset = 'copilot'\nsecret = 'env:A'\n[profile.p]\nagents = 'copilot'",
    );
    assert_decisions(
        &permissions(&config, "p"),
        "GET https://api.github.com/copilot_internal/user +copilot => swap copilot.getUser
         GET https://api.business.githubcopilot.com/models +copilot => swap copilot.listModels
         GET https://api.github.com/models +copilot => not_allowed
         GET https://api.github.com/user/repos +copilot => not_allowed
         POST https://api.githubcopilot.com/mcp/readonly +copilot => not_allowed copilot.readGitHub",
    );
}

#[test]
fn a_plan_opens_no_other_part_of_chatgpt_and_its_login_can_be_adjusted() {
    let config = config(
        "[service.chatgpt]\npreset = 'chatgpt'\noauth2.account = '{user}'
         [profile.p]\nservices = 'chatgpt'\nallow = '*'",
    );
    let (oauth, account) = config.policy.services()[0].auth.as_ref().unwrap().login().unwrap();
    assert_eq!((account.as_str(), oauth.client.token_url.is_some()), ("{user}", true));
    assert_decisions(
        &permissions(&config, "p"),
        "GET https://chatgpt.com/backend-api/codex/models +chatgpt => swap chatgpt.listModels
         GET https://chatgpt.com/backend-api/wham/usage +chatgpt => not_allowed chatgpt.getUsage
         GET https://chatgpt.com/backend-api/conversations +chatgpt => not_allowed
         POST https://auth.openai.com/oauth/revoke +chatgpt => not_allowed",
    );
}
