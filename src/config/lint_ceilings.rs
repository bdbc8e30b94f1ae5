//! A `grantable` or an `ask` that reads as one thing and does another.

use std::sync::Arc;

use super::lint::{self, operations_of};
use super::profile::Rules;
use super::value::{Table, Value};
use crate::policy::{
    Ceiling, GitLimits, Moves, Operation, Policy, Profile, Service, ServiceGlob, glob,
};

/// For the `allow` of a ceiling.
pub fn rules(rules: &Rules<'_>, profile: &Profile) {
    lint::grants(rules, &profile.deny);
    let all = rules.set.rules().iter().zip(&rules.entries);
    for (rule, entry) in all.filter(|(rule, _)| !rule.is_from_list()) {
        if let Some(wider) = profile.allow.covering(rule).next() {
            entry.warn(
                "every session has this already, with no grant or approval",
                format!(
                    "a ceiling does not narrow `allow`: all of it is allowed by {}",
                    wider.source
                ),
            );
        }
    }
}

pub fn profile(table: &Table<'_>, profile: &Profile, policy: &Policy) {
    for (key, ceiling) in [("grantable", &profile.grantable), ("ask", &profile.ask)] {
        let own = table.table(key);
        if let Some(list) = own.get("allow").filter(|_| profile.observe) {
            list.warn(
                format!("in `observe` mode, requests pass without `{key}`"),
                "set mode = \"enforce\"".to_owned(),
            );
        }
        git(&own, ceiling, profile);
        for entry in own.get("services").into_iter().flat_map(Value::items) {
            if let Some(glob) = entry.text().and_then(|text| text.parse().ok()) {
                service(entry, &glob, (key, ceiling), profile, policy);
            }
        }
    }
    if let Some(timeout) = table.get("ask_timeout")
        && profile.ask.is_empty()
        && !profile.ask.budget
    {
        timeout.warn(
            "without `ask`, nobody is asked, but under `postern run --ask`",
            "add ask = { allow = [\"*\"] }, or what else a person may approve".to_owned(),
        );
    }
}

fn git(table: &Table<'_>, ceiling: &Ceiling, profile: &Profile) {
    let limits = profile.git.clone().unwrap_or_default();
    let has_all = |own: &[String], most: &[String]| {
        let mut most = most.iter().filter(|it| !it.starts_with('!')).peekable();
        most.peek().is_some()
            && !own.iter().any(|it| it.starts_with('!'))
            && most.all(|it| glob::lists_each(own, it))
    };
    if let Some(list) = table.get("push")
        && limits.push.as_ref().is_none_or(|own| has_all(own, &ceiling.push))
    {
        list.warn(
            "every session may move these refs already, with no grant or approval",
            "name in `git.push` the refs that need neither, as in push = [\"agent/**\"]".to_owned(),
        );
    }
    if let Some(list) = table.get("repos")
        && limits.repos.as_ref().is_some_and(|own| has_all(own, &ceiling.repos))
    {
        list.warn(
            "every session has these repositories already, with no grant or approval",
            "a ceiling does not narrow `git.repos`: take them out of that".to_owned(),
        );
    }
}

fn service(
    entry: Value<'_>,
    glob: &ServiceGlob,
    (key, ceiling): (&str, &Ceiling),
    profile: &Profile,
    policy: &Policy,
) {
    type Named<'a> = (&'a Arc<Service>, &'a Arc<Operation>);
    let all = operations_of(glob, policy.services());
    let named = Vec::from_iter(all.filter(|(service, it)| glob.matches(service, it)));
    let limits_refs = profile.git.as_ref().is_some_and(GitLimits::limits_refs);
    let is_stopped = |(_, it): &&Named<'_>| limits_refs && it.moves == Some(Moves::AnyRef);
    let is_held = |(service, operation): &Named<'_>| {
        profile.granted.globs.iter().any(|(own, _)| own.matches(service, operation))
    };
    let is_spelled_out = |(_, operation): &Named<'_>| {
        ceiling.services.iter().any(|other| other.names_any_form(operation))
    };
    let mut stopped = named.iter().filter(is_stopped);
    match stopped.clone().next() {
        None if !named.is_empty() && named.iter().all(is_held) => entry.warn(
            "every session has this already, with no grant or approval",
            "a ceiling does not narrow `services`, and a bare name has only the everyday operations"
                .to_owned(),
        ),
        // A person can approve one such request, so `ask` does what it seems to.
        Some((service, it)) if key == "grantable" && !stopped.any(is_spelled_out) => entry.warn(
            format!(
                "under `git.push`, no grant lets {}.{} through, as it could move any ref",
                service.name, it.name
            ),
            "list such an operation here by its own name, if a grant of it is to pass `git.push`"
                .to_owned(),
        ),
        _ => {}
    }
}
