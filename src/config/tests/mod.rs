//! Configs as people write them, and the decisions that they give.

mod advice;
mod agents;
mod base_url;
mod bodies;
mod clouds;
mod decisions;
mod diagnostics;
mod grants;
mod issuers;
mod kubernetes;
mod lists;
mod postgres;
mod presets;
mod properties;
mod readings;
mod registries;
mod scopes;

use std::path::Path;

use super::{Config, DescribedRequest};
use crate::policy::{
    Action, Decision, Details, Facts, Inspection, Inspector, Intent, Permissions, Verdict,
};

#[track_caller]
fn config(text: &str) -> Config {
    Config::from_toml(text, Path::new("postern.toml")).unwrap_or_else(|why| panic!("{why}"))
}

/// Of the session `s1`, whose `tenant` is `acme`.
fn permissions(config: &Config, profile: &str) -> Permissions {
    let vars = [("tenant".to_owned(), "acme".parse().unwrap())].into();
    let profile = config.policy.profile(profile).unwrap();
    Permissions::new(&config.policy, profile, &"s1".parse().unwrap(), &vars)
}

/// `METHOD URL`, then ` +SERVICE` for its placeholder or ` +foreign` for an outsider's key.
fn facts(request: &str) -> Facts {
    let (request, credential) = request.split_once(" +").unwrap_or((request, ""));
    let mut facts = request.parse::<DescribedRequest>().unwrap().facts;
    match credential {
        "" => {}
        "foreign" => facts.credential.foreign = true,
        service => facts.credential.placeholder = Some(service.into()),
    }
    facts
}

fn evaluate(permissions: &Permissions, facts: &Facts) -> Verdict {
    permissions.evaluate(&Intent::Request(facts.clone().into()), false)
}

/// Decides as the proxy does, reading the body if it is asked to.
fn decide_reading(
    permissions: &Permissions,
    request: &str,
    header: (&str, &str),
    body: &str,
) -> (Facts, Verdict) {
    let mut facts = facts(request);
    while let Verdict::Inspect(Inspection::Scope(scope)) = evaluate(permissions, &facts) {
        let head = http::Request::post(facts.target.clone()).header(header.0, header.1);
        let (head, ()) = head.body(()).unwrap().into_parts();
        match scope.read(&head, body.as_bytes(), true) {
            Ok(details) => facts.inspections.push((scope.inspector(), details.unwrap())),
            Err(refusal) => {
                let decision = Decision::plain(Action::Refuse(refusal));
                return (facts, Verdict::Decided(decision));
            }
        }
    }
    let verdict = evaluate(permissions, &facts);
    (facts, verdict)
}

/// The action or the refusal's code, then the operation if there is one.
fn word(verdict: &Verdict) -> String {
    let Verdict::Decided(Decision { action, operation, .. }) = verdict else {
        return "inspect".into();
    };
    let action = match action {
        Action::Refuse(refusal) => refusal.code.to_string(),
        other => format!("{other:?}").to_lowercase(),
    };
    let operation = operation
        .as_ref()
        .map(|(service, operation)| format!(" {}.{}", service.name, operation.name));
    action + &operation.unwrap_or_default()
}

/// Each line is `REQUEST => WORD`.
#[track_caller]
fn assert_decisions(permissions: &Permissions, table: &str) {
    for line in table.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (request, expected) = line.split_once(" => ").unwrap();
        assert_eq!(word(&evaluate(permissions, &facts(request))), expected, "{request}");
    }
}
