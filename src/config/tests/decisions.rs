use serde_json::json;

use super::*;
use crate::config::RunFlags;
use crate::policy::Intent;

const CRM: &str = r#"
deny = ["**.paste.test"]

[service.crm]
hosts = ["api.crm.test"]
secret = "env:CRM"
[service.crm.operations]
getContact = "GET /contacts/{id}"
getExport = { request = "GET /contacts/export", everyday = false }
createNote = "POST /contacts/{id}/notes"
deleteContact = "DELETE /contacts/{id}"
summarise = { request = "POST /chat", meter = "openai-chat" }

[profile.default]
allow = ["*.example.test", "GET docs.test", "GET,HEAD files.test:8443/pub/**", "192.0.2.0/24", "@pypi"]
deny = ["admin.example.test", "www.example.test/private/**"]
tunnel = ["db.test:5432", "admin.example.test:22"]
services = ["crm.getContact", "crm.create*"]

[profile.open]
extends = "default"
allow = ["*"]
deny = ["DELETE *"]

[profile.watch]
extends = "default"
mode = "observe"
"#;

#[test]
fn only_what_is_granted_goes_through() {
    assert_decisions(
        &permissions(&config(CRM), "default"),
        "GET https://a.b.example.test/ => forward
         GET http://A.EXAMPLE.test./ => forward
         GET https://example.test/ => not_allowed
         GET https://a.example.test:9999/ => not_allowed
         GET https://docs.test/a/../b => forward
         POST https://docs.test/ => not_allowed
         HEAD https://files.test:8443/pub/a/b => forward
         GET https://files.test/pub/a => not_allowed
         GET https://files.test:8443/pub/../secret => bad_request
         GET http://192.0.2.9/ => forward
         GET https://pypi.org/simple/six/ => forward
         POST https://pypi.org/legacy/ => not_allowed
         GET https://admin.example.test:8080/ => denied
         GET https://www.example.test/%50RIVATE/x => denied",
    );
}

#[test]
fn a_secret_goes_only_to_granted_operations_over_tls() {
    assert_decisions(
        &permissions(&config(CRM), "open"),
        "GET https://api.crm.test/contacts/7 +crm => swap crm.getContact
         GET https://api.crm.test/contacts/7 => forward crm.getContact
         GET http://api.crm.test/contacts/7 +crm => not_allowed crm.getContact
         GET https://api.crm.test/contacts/export +crm => not_allowed crm.getExport
         GET https://api.crm.test/contacts/EXPORT +crm => bad_request crm.getExport
         GET https://api.crm.test/other +crm => not_allowed
         GET https://api.crm.test/other => forward
         GET https://api.crm.test/contacts/7 +foreign => foreign_credential
         GET https://elsewhere.test/ +foreign => forward
         GET https://elsewhere.test/ +crm => not_allowed
         POST https://api.crm.test/chat => not_allowed crm.summarise",
    );
}

#[test]
fn denials_add_up_and_hold_in_observe_mode() {
    let config = config(CRM);
    let denied = "GET https://x.paste.test/ => denied\nGET https://admin.example.test/ => denied";
    assert_decisions(
        &permissions(&config, "open"),
        &format!("{denied}\ndelete https://any.test/ => denied"),
    );
    assert_decisions(
        &permissions(&config, "watch"),
        &format!(
            "{denied}
             GET https://new.test/ => observe
             DELETE https://api.crm.test/contacts/7 +crm => not_allowed crm.deleteContact
             POST https://api.crm.test/chat => not_allowed crm.summarise"
        ),
    );
}

#[test]
fn tunnels_and_lookups_follow_the_rules() {
    let permissions = permissions(&config(CRM), "default");
    let tunnel = |to: &str| {
        let to = to.parse().unwrap();
        permissions.tunnels_to(&to).then(|| word(&permissions.evaluate(&Intent::Tunnel(to), false)))
    };
    assert_eq!(tunnel("db.test:5432").unwrap(), "tunnel");
    assert_eq!(tunnel("admin.example.test:22").unwrap(), "denied");
    assert_eq!(tunnel("db.test:443"), None);
    for (name, expected) in [
        ("db.test", true),
        ("api.crm.test", true),
        ("data.denied.test", false),
        ("admin.example.test", false),
    ] {
        assert_eq!(permissions.may_resolve(&name.parse().unwrap()), expected, "{name}");
    }
}

#[test]
fn a_decision_names_its_line() {
    let Verdict::Decided(decision) =
        evaluate(&permissions(&config(CRM), "open"), &facts("https://paste.test"))
    else {
        panic!()
    };
    assert_eq!(decision.rule.unwrap().to_string(), "postern.toml:2 **.paste.test");
}

#[test]
fn no_config_and_an_empty_list_allow_nothing() {
    for text in ["", "[profile.default]\nallow = []"] {
        assert_decisions(
            &permissions(&config(text), "default"),
            "GET https://example.test/ => not_allowed",
        );
    }
}

#[test]
fn an_argument_stays_data() {
    let config = config(CRM);
    let call = |operation, args: serde_json::Value| {
        let called = config
            .policy
            .service("crm")
            .unwrap()
            .call(operation, args.as_object().unwrap().clone());
        called.map(|(origin, request)| format!("{origin}{} {:?}", request.uri(), request.body()))
    };
    let read = call("getContact", json!({ "id": "a b", "q": ["x&y=1", 2] }));
    assert_eq!(read.unwrap(), "https://api.crm.test/contacts/a%20b?q=x%26y%3D1&q=2 b\"\"");
    let write = call("createNote", json!({ "id": 7, "n": 1 }));
    assert_eq!(write.unwrap(), r#"https://api.crm.test/contacts/7/notes b"{\"n\":1}""#);
    for id in ["..", "export", "Export", "7/notes", "", "a\r\nb", "export?x"] {
        assert!(call("getContact", json!({ "id": id })).is_err(), "{id}");
    }
}

#[test]
fn a_maximum_budget_bounds_the_inherited_one() {
    let config = config(
        "[profile.a]\nbudget_usd = 9\n[profile.b]\nextends = 'a'\nmax_budget_usd = 2\n[profile.c]\nmax_budget_usd = 0.1",
    );
    let budget = |name| config.policy.profile(name).unwrap().budget.unwrap().to_string();
    assert_eq!([budget("a"), budget("b"), budget("c")], ["9.00", "2.00", "0.10"]);
}

#[test]
fn the_narrowest_range_picks_the_profile() {
    let config = config(
        "[profile.a]\nsources = '10.0.0.0/8'\n[profile.b]\nsources = '10.1.0.0/16'\n[profile.c]\nextends = 'b'",
    );
    let name = |address: &str| {
        config.policy.profile_for_source(address.parse().unwrap()).map(|it| &*it.name)
    };
    assert_eq!(
        [name("10.2.0.1"), name("::ffff:10.1.0.1"), name("11.0.0.1")],
        [Some("a"), Some("b"), None]
    );
}

#[test]
fn the_flags_of_run_add_to_a_profile() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, CRM).unwrap();
    let flags = RunFlags {
        allow: vec!["extra.test".into()],
        services: vec!["openai".into(), "crm.deleteContact".into()],
        secrets: vec![("crm".into(), "env:OTHER".into())],
        ..RunFlags::default()
    };
    let config = Config::for_run(Some(file.path()), &flags).unwrap();
    assert_decisions(
        &permissions(&config, "run"),
        "GET https://extra.test/ => forward
         GET https://docs.test/ => forward
         GET https://paste.test/ => denied
         GET https://api.openai.com/v1/models +openai => swap openai.listModels
         DELETE https://api.crm.test/contacts/7 +crm => swap crm.deleteContact",
    );
    let secret = |name| {
        config.policy.service(name).unwrap().auth.as_ref().unwrap().secret().unwrap().to_string()
    };
    assert_eq!([secret("crm"), secret("openai")], ["env:OTHER", "env:OPENAI_API_KEY"]);
    let typo = RunFlags { services: vec!["antropic".into()], ..RunFlags::default() };
    assert!(Config::for_run(None, &typo).unwrap_err().to_string().contains("`anthropic`"));
}

#[test]
fn a_socket_that_cannot_be_metered_is_explained_as_refused_under_a_budget() {
    let config = config(
        "service.a = { hosts = 'a.test', operations.live = { request = '/live', meter = 'gemini' } }
         profile.capped = { services = 'a', budget_usd = 1 }
         profile.free = { services = 'a' }",
    );
    for (profile, url, word) in [
        ("capped", "wss://a.test/live", "deny"),
        ("capped", "https://a.test/live", "allow"),
        ("free", "wss://a.test/live", "allow"),
    ] {
        let profile = config.policy.profile(profile).unwrap();
        assert_eq!(
            url.parse::<DescribedRequest>()
                .unwrap()
                .explain(&config, profile)
                .decision
                .action
                .as_str(),
            word,
            "{url}"
        );
    }
}

#[test]
fn a_mount_whose_source_cannot_be_read_is_explained_as_refused() {
    let config = config(
        "service.it = { preset = 'ghcr', secret = 'env:A', registry.repos = 'acme/*' }
         profile.p.services = ['it.push']",
    );
    for (from, word) in [("acme/base", "allow"), ("]cme/base", "deny"), ("acme/a;b", "deny")] {
        let request = format!("POST ghcr.io/v2/acme/app/blobs/uploads/?mount=a&from={from}");
        let request = request.parse::<DescribedRequest>().unwrap();
        let explained = request.explain(&config, config.policy.profile("p").unwrap());
        assert_eq!(explained.decision.action.as_str(), word, "{from}");
    }
}
