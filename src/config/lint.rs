//! Entries that are valid, but that cannot match or that grant more than they seem to.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use super::Agent;
use super::diagnostic::suggest;
use super::profile::Rules;
use super::value::{Table, Value};
use crate::policy::{
    Cost, HostPattern, Operation, Policy, Ports, Profile, Rule, RuleSet, Service, ServiceGlob,
};

/// For `allow` and `tunnel`.
pub fn grants(rules: &Rules<'_>, deny: &[Arc<RuleSet>]) {
    for (rule, entry) in rules.set.rules().iter().zip(&rules.entries) {
        if rule.is_from_list() {
            continue;
        }
        // Of two rules that say the same, the later one is reported.
        let is_wider = |other: &&Rule| {
            !ptr::eq(*other, rule)
                && (ptr::from_ref(*other) < ptr::from_ref(rule) || !rule.covers(other))
        };
        if let Some(denial) = deny.iter().find_map(|set| set.covering(rule).next()) {
            entry.warn(
                "this rule can never match",
                format!("all of it is denied by {}", denial.source),
            );
        } else if let Some(wider) = rules.set.covering(rule).find(is_wider) {
            entry.warn(
                "this rule narrows nothing",
                format!("all of it, and perhaps more, is granted by {}", wider.source),
            );
        } else if rule.site.host != HostPattern::Any && rule.site.host.is_publicly_registrable() {
            let message = format!(
                "anybody can get a name that `{}` covers, and read what a sandbox sends there",
                rule.site.host
            );
            entry.warn(message, "name the hosts that are needed".to_owned());
        } else if rule.site.host == HostPattern::Any
            && (rule.path.is_some() || !rule.methods.is_any())
        {
            entry.warn(
                "this rule lets data out to any host, in the URL or the headers",
                "write \"*\" if that is meant".to_owned(),
            );
        } else if rule.source.text.contains(['?', '#']) {
            entry.warn(
                "this rule allows the path with any query",
                "take the query or the fragment off the URL".to_owned(),
            );
        } else if rule.path.as_ref().is_some_and(|path| path.as_str() == "/*") {
            entry.warn(
                "this rule allows only paths of one segment",
                "write the host alone for every path, or `/{name}` if one segment is meant"
                    .to_owned(),
            );
        } else if rule.site.ports == Ports::All && entry.key == "tunnel" {
            entry.warn(
                "this tunnel covers the web ports too, so no request to it is checked or logged",
                "name the port".to_owned(),
            );
        }
    }
}

/// A tunnel over a service's host would go round its operations and its meter.
pub fn tunnels(rules: &Rules<'_>, policy: &Policy) {
    let all = rules.set.rules();
    let from_rules = all
        .iter()
        .filter_map(|rule| Some((rule, policy.services_at(&rule.site.host.example()?).next()?)));
    let sites = policy
        .services()
        .iter()
        .flat_map(|service| service.sites.iter().map(move |site| (service, site)));
    let from_sites = sites
        .filter_map(|(service, site)| Some((rules.set.at(&site.host.example()?).next()?, service)));
    for (rule, service) in from_rules.chain(from_sites) {
        let Some(place) = all.element_offset(rule) else { continue };
        let message = format!("this tunnel covers a host of the service `{}`", service.name);
        rules.entries[place].error_with::<()>(
            message,
            "a tunnel is not read, so it would go round that service's limits".to_owned(),
        );
    }
}

/// All those of the services that a glob names.
pub fn operations_of<'a>(
    glob: &ServiceGlob,
    services: &'a [Arc<Service>],
) -> impl Iterator<Item = (&'a Arc<Service>, &'a Arc<Operation>)> {
    let named = services.iter().filter(|service| glob.matches_service(service));
    named.flat_map(|service| service.operations.iter().map(move |operation| (service, operation)))
}

pub fn service_glob(entry: Value<'_>, glob: &ServiceGlob, services: &[Arc<Service>]) {
    let operations = || operations_of(glob, services);
    if !operations().any(|(service, operation)| glob.matches(service, operation)) {
        let typed = glob.operation.as_deref().unwrap_or_default();
        entry.warn(
            "this names no operation",
            suggest(typed, operations().map(|(_, operation)| &*operation.name)),
        );
    }
}

pub fn unusual_operations(entry: Value<'_>, glob: &ServiceGlob, services: &[Arc<Service>]) {
    let unusual = operations_of(glob, services).filter(|(service, it)| {
        glob.matches(service, it) && !it.everyday && !glob.names_any_form(it)
    });
    let names: Vec<String> = unusual
        .map(|(service, operation)| format!("{}.{}", service.name, operation.name))
        .collect();
    if !names.is_empty() {
        let help =
            "the bare name of a service grants only its everyday operations; name each other one"
                .to_owned();
        entry.warn(format!("this also grants {}", names.join(", ")), help);
    }
}

pub fn profile(table: &Table<'_>, profile: &Profile, policy: &Policy) {
    let granted = || profile.granted.operations(policy.services());
    if let Some(mode) = table.get("mode").filter(|_| profile.observe) {
        mode.warn(
            "this profile lets through whatever no rule denies",
            "once `postern learn` has given its rules, set mode = \"enforce\"".to_owned(),
        );
    }
    if let Some(list) = table.get("agents") {
        for agent in Agent::of(profile).filter(|it| !it.is_served(profile, policy.services())) {
            let preset = agent.services.keys().next().map_or("NAME", String::as_str);
            list.warn(
                format!("this profile grants no service that {} uses", agent.title),
                format!("add [service.{preset}], with preset = \"{preset}\" and its `secret`"),
            );
        }
    }
    let has_models = granted().any(|(_, operation)| matches!(operation.cost, Cost::Metered(_)));
    for key in ["models", "provider_tools", "budget_usd"] {
        if let Some(limit) = table.get(key).filter(|_| !has_models && granted().next().is_some()) {
            limit.warn(
                format!("`{key}` does nothing here: no granted operation is metered"),
                "give the operation a `meter`, or use a preset".to_owned(),
            );
        }
    }
    if let Some(git) =
        table.get("git").filter(|_| profile.git.as_ref().is_some_and(|git| git.push.is_none()))
    {
        git.warn(
            "without `push`, any ref may be moved",
            "add push = [\"agent/**\"], or push = [] to allow only fetching".to_owned(),
        );
    }
    let Some(list) = table.get("services") else { return };
    let mut owners = BTreeMap::new();
    // Services that sign accept one another's placeholders.
    for (service, _) in
        granted().filter(|(service, _)| service.auth.is_some() && !service.authenticator.signs())
    {
        for variable in &service.env {
            if let Some(other) =
                owners.insert(variable, &service.name).filter(|other| **other != service.name)
            {
                list.warn(
                    format!(
                        "`{other}` and `{}` both put their placeholder in ${variable}",
                        service.name
                    ),
                    "give one of them another `env`".to_owned(),
                );
            }
        }
    }
}
