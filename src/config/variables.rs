//! `{tenant}` in a path matches any tenant, and `${tenant}` only the session's own. A config that has
//! the first, where `tenant` is a variable, would let sessions into one another's data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::value::{Table, Value};
use crate::domain::{Auth, Template};
use crate::policy::{PathName, RuleSource, Service};

/// Reports each wildcard that has a variable's name. Gives the others, as a session may bring
/// variables that the config never mentions. The presets' wildcards and `{id}` are never mistaken.
pub fn check(files: &[&Table<'_>], services: &[Arc<Service>]) -> BTreeMap<String, Arc<RuleSource>> {
    let of_tests = files.iter().flat_map(|file| file.get("test")).flat_map(Value::items);
    let of_tests =
        of_tests.flat_map(|test| under(test, "vars")).flat_map(children).map(|it| it.key);
    let templates = services.iter().flat_map(|service| templates(service));
    let mut variables: BTreeSet<&str> =
        templates.flat_map(Template::names).chain(of_tests).collect();
    let mut uses = Vec::new();
    for entry in files.iter().flat_map(|file| entries_with_paths(file)) {
        let Some(text) = entry.text() else { continue };
        for name in PathName::all_in(text) {
            match name {
                PathName::Variable(name) => drop(variables.insert(name)),
                PathName::Wildcard("id") => {}
                PathName::Wildcard(name) => uses.push((name, entry, text)),
            }
        }
    }
    let mut wildcards = BTreeMap::new();
    for (name, entry, text) in uses {
        if variables.contains(name) {
            entry.error_with::<()>(
                format!("`{{{name}}}` here matches any value, not the session's variable `{name}`"),
                format!("write `${{{name}}}` for the session's own, or another name for any"),
            );
        }
        wildcards.entry(name.to_owned()).or_insert_with(|| entry.span().rule(text));
    }
    wildcards
}

fn templates(service: &Service) -> impl Iterator<Item = &Template> {
    let installation = match &service.auth {
        Some(Auth::GitHubApp { installation_id, .. }) => Some(installation_id),
        _ => None,
    };
    let secret = service.auth.iter().flat_map(Auth::secrets).flat_map(|it| it.templates());
    let account = service.auth.iter().filter_map(Auth::login).map(|(_, account)| account);
    secret.chain(account).chain(installation).chain(service.kind.prefixes())
}

/// The rules, repositories, refs and operations' requests in one file.
fn entries_with_paths<'a>(file: &Table<'a>) -> impl Iterator<Item = Value<'a>> {
    let tables = |kind: &str| file.get(kind).into_iter().flat_map(children);
    let with_ceilings = |it| [Some(it), under(it, "grantable"), under(it, "ask")];
    let holders = tables("profile").flat_map(with_ceilings).flatten();
    let holders = holders.flat_map(|it| [Some(it), under(it, "git")]).flatten();
    let rules = holders
        .flat_map(|it| ["allow", "deny", "repos", "push"].map(|key| under(it, key)))
        .flatten();
    let operations = tables("service").flat_map(|it| under(it, "operations")).flat_map(children);
    let requests =
        operations.flat_map(|it| if it.is_table() { under(it, "request") } else { Some(it) });
    rules.chain(requests).chain(under(file.at, "deny")).flat_map(Value::items)
}

/// Whatever has the wrong type has been reported already.
fn children(value: Value<'_>) -> Vec<Value<'_>> {
    if value.is_table() { value.entries() } else { Vec::new() }
}

fn under<'a>(table: Value<'a>, key: &str) -> Option<Value<'a>> {
    children(table).into_iter().find(|entry| entry.key == key)
}
