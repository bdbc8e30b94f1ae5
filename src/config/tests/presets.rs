use super::*;
use crate::config::{keys, list_allowing, preset_names};
use crate::policy::Cost;

/// A profile that holds the preset by its bare name, and `allow = ["*"]`.
fn holding(preset: &str, keys: &str) -> Permissions {
    let text = format!(
        "[service.it]\npreset = '{preset}'\nsecret = 'env:A'\n{keys}\n[profile.p]\nallow = '*'\nservices = 'it'"
    );
    permissions(&config(&text), "p")
}

#[test]
fn every_request_of_every_preset_reaches_its_own_operation() {
    for name in preset_names().filter(|name| *name != "s3") {
        let service = Config::sample_of_preset(name).unwrap();
        let open = "region = 'region'\n".to_owned()
            + match name {
                "azure-openai" => "hosts = 'name.openai.azure.com'",
                "registry" => "hosts = 'registry.example'",
                "vertex" => "project = 'project'",
                _ => "",
            };
        let all = config(&format!(
            "[service.it]\npreset = '{name}'\nsecret = 'env:A'\n{open}\n[profile.p]\nservices = 'it.*'"
        ));
        for operation in &service.operations {
            let only = permissions(&all, "p").narrowed(&[format!("it.{}", operation.name)]);
            for endpoint in &operation.endpoints {
                let host = endpoint.site.as_ref().unwrap_or(&service.sites[0]).host.to_string();
                let host = host.replace('*', "api");
                let method = endpoint.methods.to_string().split(',').next().unwrap().to_owned();
                let path = endpoint
                    .path
                    .as_ref()
                    .unwrap()
                    .as_str()
                    .replace("/**", "/x")
                    .replace(['{', '}', '+'], "")
                    .replace('*', "x");
                let request = format!(
                    "{} https://{host}{path} +it",
                    if method.is_empty() { "POST" } else { &method }
                );
                let mut facts = facts(&request);
                let details = Details { mutations: Some(Vec::new()), ..Details::default() };
                facts.inspections = Inspector::ALL.map(|by| (by, details.clone())).into();
                assert_eq!(
                    word(&evaluate(&only, &facts)),
                    format!("swap it.{}", operation.name),
                    "{name}: {request}"
                );
            }
        }
    }
}

/// A new free operation that takes a body must be added here, by someone who knows that it is free.
#[test]
fn what_a_model_provider_charges_for_is_never_free() {
    let free = "countTokens uploadFile deleteFile cancelResponse deleteResponse conversations moderations storedChats skills organization files chooseModel readGitHub";
    for name in preset_names() {
        let service = Config::sample_of_preset(name).unwrap();
        for operation in service
            .operations
            .iter()
            .filter(|it| service.provider.is_some() && it.cost == Cost::Free)
        {
            let only_reads =
                operation.endpoints.iter().all(|endpoint| endpoint.methods.to_string() == "GET");
            assert!(
                only_reads || free.split(' ').any(|known| *known == *operation.name),
                "{name}.{}",
                operation.name
            );
        }
    }
}

#[test]
fn a_bare_name_leaves_out_the_account_and_other_sessions_data() {
    assert_decisions(
        &holding("anthropic", ""),
        "POST https://api.anthropic.com/v1/messages?beta=true +it => inspect
         POST https://api.anthropic.com/v1/messages/count_tokens +it => inspect
         POST https://api.anthropic.com/v1/messages/batches +it => not_allowed it.batches
         POST https://api.anthropic.com/v1/messages/batches => not_allowed it.batches
         GET https://api.anthropic.com/v1/files +it => not_allowed it.listFiles
         GET https://api.anthropic.com/v1/files/ +it => not_allowed it.listFiles
         POST https://api.anthropic.com/v1/organizations/api_keys/1 +it => not_allowed it.organization
         POST https://api.anthropic.com/v1/something_new +it => not_allowed",
    );
    assert_decisions(
        &holding("openai", ""),
        "GET https://api.openai.com/v1/chat/completions +it => not_allowed it.storedChats
         POST https://api.openai.com/v1/images/generations +it => swap it.images
         GET wss://api.openai.com/v1/realtime +it => not_allowed it.realtime
         DELETE https://api.openai.com/v1/models/ft:x +it => not_allowed",
    );
    assert_decisions(
        &holding("github", ""),
        "GET https://api.github.com/repos/a/b/pulls/1 +it => swap it.read
         GET https://api.github.com/repos/a/b/hooks +it => not_allowed it.readSettings
         DELETE https://api.github.com/repos/a/b +it => not_allowed
         POST https://api.github.com/gists +it => not_allowed
         PUT https://api.github.com/repos/a/b/pulls/1/merge +it => not_allowed it.mergePull",
    );
    assert_decisions(
        &holding("hubspot", ""),
        "POST https://api.hubapi.com/crm/v3/objects/tickets +it => swap it.createTicket
         DELETE https://api.hubapi.com/crm/v3/objects/contacts/7 +it => not_allowed it.deleteContact
         POST https://api.hubapi.com/crm/v3/objects/contacts/batch/archive +it => not_allowed it.deleteContact
         GET https://api.hubapi.com/crm/objects/2026-03/contacts/7 +it => swap it.getContact
         POST https://api.hubapi.com/crm/objects/2027-09/0-3/search +it => swap it.searchDeals
         DELETE https://api.hubapi.com/crm/objects/2026-03/0-3/7 +it => not_allowed it.deleteDeal
         POST https://api.hubapi.com/crm/objects/2026-03/contacts/gdpr-delete +it => not_allowed",
    );
}

#[test]
fn a_bedrock_model_may_be_an_arn() {
    let url = "https://bedrock-runtime.eu-west-1.amazonaws.com/model/arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Ainference-profile%2Fm";
    for preset in ["bedrock", "bedrock-api-key"] {
        let permissions = holding(preset, "region = 'eu-west-1'");
        assert_decisions(
            &permissions,
            &format!(
                "POST {url}/converse +it => inspect\nPOST {url}/count-tokens +it => swap it.countTokens"
            ),
        );
        assert_eq!(permissions.policy.services()[0].authenticator.signs(), preset == "bedrock");
    }
}

#[test]
fn aws_services_take_one_anothers_placeholder() {
    let config = config(
        "service.llm = { preset = 'bedrock', region = 'r' }
         service.a = { preset = 's3', region = 'r', bucket = 'aaa' }
         service.b = { preset = 's3', region = 'r', bucket = 'bbb' }
         service.key = { hosts = 'key.test', secret = 'env:A' }
         profile.p.services = ['llm', 'a', 'key']",
    );
    assert_decisions(
        &permissions(&config, "p"),
        "POST https://bedrock-runtime.r.amazonaws.com/model/m/count-tokens +a => swap llm.countTokens
         GET https://aaa.s3.r.amazonaws.com/sessions/s1/x +llm => inspect
         GET https://s3.r.amazonaws.com/bbb/sessions/s1/x +a => not_allowed b.getObject
         GET https://aaa.s3.r.amazonaws.com/sessions/s1/x +key => foreign_credential
         GET https://key.test/ +a => foreign_credential",
    );
}

#[test]
fn slack_takes_only_requests_with_its_placeholder() {
    let config = config(
        "service.slack = { preset = 'slack', secret = 'env:A' }\nprofile.p.services = 'slack'",
    );
    assert_decisions(
        &permissions(&config, "p"),
        "POST https://slack.com/api/chat.postMessage +slack => inspect
         POST https://slack.com/api/chat.postMessage => not_allowed slack.chat.postMessage
         POST https://files.slack.com/upload/v1/a => not_allowed slack.files.upload",
    );
}

#[test]
fn signed_urls_come_with_their_operation_and_get_no_secret() {
    let config = config(
        "service.gh = { preset = 'github', secret = 'env:A' }
         service.slack = { preset = 'slack', secret = 'env:A' }
         profile.p = { services = ['gh', 'slack', 'slack.files.upload'], deny = 'objects.githubusercontent.com' }",
    );
    let (held, assets) = (permissions(&config, "p"), "release-assets.githubusercontent.com");
    assert_decisions(
        &held,
        &format!(
            "GET {assets}/a => forward
             GET {assets}/a +gh => not_allowed
             PUT {assets}/a => not_allowed
             GET objects.githubusercontent.com/a => denied
             GET productionresultssa19.blob.core.windows.net/actions-results/a => forward
             GET productionresultssa99.blob.core.windows.net/actions-results/a => not_allowed
             POST files.slack.com/upload/v1/a => forward
             POST files.slack.com/upload/v1/a +slack => swap slack.files.upload
             POST files.slack.com/api/chat.postMessage => not_allowed slack.chat.postMessage"
        ),
    );
    let without = held.clone().narrowed(&["gh.fetch".into()]);
    assert_decisions(&without, &format!("GET {assets}/a => not_allowed"));
    let name = assets.parse().unwrap();
    assert!(held.may_resolve(&name) && !without.may_resolve(&name));
}

#[test]
fn a_service_can_replace_a_presets_hosts_and_operations() {
    let keys = "base_url = 'https://llm.test:8443'\noperations = { images = 'POST /draw', ping = 'GET /ping' }";
    assert_decisions(
        &holding("openai", keys),
        "POST https://llm.test:8443/v1/chat/completions +it => inspect
         POST https://llm.test:8443/v1/images/generations +it => not_allowed
         GET https://llm.test:8443/ping +it => swap it.ping
         GET https://api.openai.com/v1/models +it => not_allowed",
    );
}

#[test]
fn every_meter_but_one_names_a_dialect() {
    for meter in keys::METERS {
        let config = config(&format!(
            "service.a = {{ hosts = 'a.test', operations.x = {{ request = '/x', meter = '{meter}' }} }}"
        ));
        let cost = config.policy.services()[0].operations[0].cost;
        assert_eq!(matches!(cost, Cost::Metered(_)), *meter != "unmetered", "{meter}");
    }
}

#[test]
fn lists_download_and_do_not_publish() {
    let list = |request| list_allowing(&facts(request));
    assert_eq!(list("GET https://registry.npmjs.org/@scope%2fname"), Some("@npm"));
    assert_eq!(list("POST https://github.com/a/b.git/git-upload-pack"), Some("@github"));
    for request in [
        "PUT https://registry.npmjs.org/x",
        "PUT https://crates.io/api/v1/crates/new",
        "POST https://github.com/a/b.git/git-receive-pack",
    ] {
        assert_eq!(list(request), None, "{request}");
    }
}
