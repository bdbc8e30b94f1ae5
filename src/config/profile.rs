//! `[profile.NAME]`, laid over the profile that it extends.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::diagnostic::suggest;
use super::value::{Table, Value};
use super::{Agent, builtin, keys, lint, lint_ceilings};
use crate::domain::Invalid;
use crate::policy::{
    Ceiling, Effect, GitLimits, Globs, Granted, Policy, Profile, Rule, RuleSet, Service,
    ServiceGlob, lists,
};

const NO_VARIABLES: &str =
    "variables are not filled in here: write each name, `{a,b}` for either, or `*` for any text";

/// A set of rules, with the entry that each came from.
pub struct Rules<'a> {
    pub set: Arc<RuleSet>,
    pub entries: Vec<Value<'a>>,
}

/// What every profile is read against.
struct Context<'a> {
    /// Holds the services alone.
    policy: Policy,
    /// The names of all services, also of those that were left out for a mistake.
    declared: Vec<String>,
    ranges: HashMap<ipnet::IpNet, &'a str>,
}

/// Without any entry, there is a `default` that allows nothing.
pub fn read_all<'a>(
    entries: &[Value<'a>],
    deny: Option<Value<'a>>,
    services: &[Arc<Service>],
    declared: &[Value<'_>],
) -> Vec<Arc<Profile>> {
    let mut root = Profile::new("default");
    root.deny.extend(deny.map(|list| rules(list, Effect::Deny).set));
    if entries.is_empty() {
        return vec![Arc::new(root)];
    }
    let mut context = Context {
        policy: Policy::new(services.to_vec(), Vec::new()),
        declared: declared.iter().map(|entry| entry.key.to_ascii_lowercase()).collect(),
        ranges: HashMap::default(),
    };
    let tables: HashMap<&str, Table<'a>> =
        entries.iter().map(|entry| (entry.key, entry.table(keys::PROFILE))).collect();
    let mut profiles = HashMap::<&str, Arc<Profile>>::default();
    for entry in entries {
        // From this profile up to one that has been read, and then down again.
        let (mut chain, mut seen) = (Vec::new(), HashSet::default());
        let mut next = Some(entry.key);
        while let Some(name) = next.filter(|name| !profiles.contains_key(name)) {
            chain.push(name);
            seen.insert(name);
            next = tables[name].read("extends", |value| match value.text()? {
                parent if seen.contains(parent) => {
                    value.error(format!("`{name}` would extend itself"))
                }
                parent if tables.contains_key(parent) => Some(parent),
                parent => value.unknown("profile", parent, entries.iter().map(|entry| entry.key)),
            });
        }
        for name in chain.into_iter().rev() {
            let parent = next.replace(name).map_or(&root, |parent| &profiles[parent]);
            let profile = read(&tables[name], parent, &mut context);
            profiles.insert(name, profile);
        }
    }
    profiles.into_values().map(|profile| with_agents(profile, services)).collect()
}

/// Comes after inheritance, so that a profile's own `allow` does not replace its agents' rules.
fn with_agents(typed: Arc<Profile>, services: &[Arc<Service>]) -> Arc<Profile> {
    if typed.agents.is_empty() {
        return typed;
    }
    let mut profile = Profile::clone(&typed);
    let mut globs = typed.granted.globs.clone();
    for agent in Agent::of(&typed) {
        agent.allow_in(&mut profile);
        for (glob, source) in agent.grants(&typed, services) {
            if !globs.iter().any(|(_, other)| other.text == source.text) {
                globs.push((glob, source));
            }
        }
    }
    Arc::new(Profile { granted: Arc::new(Granted::new(globs, services)), ..profile })
}

fn read<'a>(table: &Table<'a>, parent: &Profile, context: &mut Context<'a>) -> Arc<Profile> {
    let name = table.at.key;
    let mut profile = Profile { name: name.into(), ..parent.clone() };
    profile.deny.extend(table.get("deny").map(|list| rules(list, Effect::Deny).set));
    if let Some(list) = table.get("allow") {
        let allow = rules(list, Effect::Allow);
        lint::grants(&allow, &profile.deny);
        profile.allow = allow.set;
    }
    if let Some(list) = table.get("tunnel") {
        let tunnel = rules(list, Effect::Tunnel);
        lint::grants(&tunnel, &profile.deny);
        lint::tunnels(&tunnel, &context.policy);
        profile.tunnel = tunnel.set;
    }
    if let Some(list) = table.get("services") {
        let globs = list.list(|value| {
            let glob = service_glob(value, context)?;
            lint::unusual_operations(value, &glob, context.policy.services());
            Some((glob, value.span().rule(value.text()?)))
        });
        profile.granted = Arc::new(Granted::new(globs, context.policy.services()));
    }
    if let Some(list) = table.get("agents") {
        profile.agents = list.list(|value| agent(value).map(|agent| agent.name));
    }
    let globs = |key: &str| table.get(key).map(names);
    profile.provider_tools = globs("provider_tools").unwrap_or(profile.provider_tools);
    profile.models = globs("models").or(profile.models);
    profile.mcp_tools = globs("mcp_tools").or(profile.mcp_tools);
    profile.git = table.get("git").map(|_| git(&table.table("git"))).or(profile.git);
    for key in ["grantable", "ask"].into_iter().filter(|key| table.get(key).is_some()) {
        let own = table.table(key);
        profile.grants_repos |= own.get("repos").is_some();
        let ceiling = Arc::new(read_ceiling(&own, &profile, context));
        *(if key == "ask" { &mut profile.ask } else { &mut profile.grantable }) = ceiling;
    }
    let ask_timeout = table.read("ask_timeout", |value| {
        let is_zero = value.is_off() || matches!(value.text_or_number()?, "0" | "0s");
        if is_zero { Some(Duration::ZERO) } else { value.duration() }
    });
    profile.ask_timeout = ask_timeout.or(profile.ask_timeout);
    let foreign = table.read("foreign_credentials", |value| value.choice(keys::ALLOW_OR_DENY));
    profile.allows_foreign = foreign.map(|it| it == "allow").or(profile.allows_foreign);
    profile.capture = table.read("capture", Value::flag).or(profile.capture);
    read_limits(table, &mut profile);
    profile.observe = table
        .read("mode", |value| value.choice(keys::MODES))
        .map_or(profile.observe, |mode| mode == "observe");
    profile.stated.mode |= table.get("mode").is_some();
    profile.stated.max_connections |= table.get("max_connections").is_some();
    profile.stated.max_memory |= table.get("max_memory").is_some();
    // Not inherited: an address can have only one profile.
    profile.sources = table.list("sources", |value| {
        let range = value.range()?;
        match context.ranges.insert(range, name) {
            Some(other) if other != name => {
                value.error(format!("{range} is also among the `sources` of `{other}`"))
            }
            _ => Some(range),
        }
    });
    let profile = Arc::new(profile);
    let whole = with_agents(profile.clone(), context.policy.services());
    lint::profile(table, &whole, &context.policy);
    lint_ceilings::profile(table, &whole, &context.policy);
    profile
}

fn read_ceiling(table: &Table<'_>, profile: &Profile, context: &Context<'_>) -> Ceiling {
    let allow = table.get("allow").map(|list| rules(list, Effect::Allow));
    allow.iter().for_each(|allow| lint_ceilings::rules(allow, profile));
    let GitLimits { repos, push } = git(table);
    let of_ask = |key| (table.at.key == "ask").then(|| table.get(key)).flatten();
    Ceiling {
        allow: allow.map(|allow| allow.set).unwrap_or_default(),
        services: table.list("services", |value| service_glob(value, context)),
        repos: repos.unwrap_or_default(),
        push: push.unwrap_or_default(),
        mcp_tools: of_ask("mcp_tools").map(names).unwrap_or_default(),
        tunnel: of_ask("tunnel").map(|list| rules(list, Effect::Tunnel).set).unwrap_or_default(),
        budget: of_ask("budget").and_then(Value::flag) == Some(true),
        is_unlimited: false,
    }
}

fn read_limits(table: &Table<'_>, profile: &mut Profile) {
    let count = |key: &str| table.read(key, |value| value.count(1..=10_000_000));
    let time = |key: &str, inherited| match table.get(key) {
        Some(value) => Some(value).filter(|value| !value.is_off()).and_then(Value::duration),
        None => inherited,
    };
    profile.requests_per_second = count("requests_per_second").or(profile.requests_per_second);
    profile.max_connections = count("max_connections").unwrap_or(profile.max_connections);
    let memory = table.read("max_memory", |value| value.size(8));
    profile.max_memory = memory.unwrap_or(profile.max_memory);
    profile.idle_timeout = time("idle_timeout", profile.idle_timeout);
    profile.max_lifetime = time("max_lifetime", profile.max_lifetime);
    profile.max_budget = table.read("max_budget_usd", Value::dollars).or(profile.max_budget);
    let own = table.read("budget_usd", |value| match (value.dollars()?, profile.max_budget) {
        (budget, Some(most)) if budget > most => {
            value.error(format!("the budget is above `max_budget_usd`, which is {most}"))
        }
        (budget, _) => Some(budget),
    });
    // Under a maximum, no session goes without a budget.
    profile.budget = own.or(profile.budget).into_iter().chain(profile.max_budget).min();
}

fn rules(list: Value<'_>, effect: Effect) -> Rules<'_> {
    let (mut rules, mut entries) = (Vec::new(), Vec::new());
    for entry in list.items() {
        let Some(text) = entry.text() else { continue };
        let source = entry.span().rule(text);
        let parse = |text: &str| entry.accept(Rule::parse(text, effect, source.clone()));
        match text.strip_prefix('@') {
            Some(name) => rules
                .extend(built_in(entry, name).into_iter().flatten().map_while(|text| parse(text))),
            None => rules.extend(parse(text)),
        }
        entries.resize(rules.len(), entry);
    }
    Rules { set: Arc::new(RuleSet::new(rules)), entries }
}

/// A list of models, tools or mutations.
pub fn names(list: Value<'_>) -> Globs {
    Globs(name_patterns(list, |text| match text.contains("${") {
        true => Err(Invalid::new(NO_VARIABLES)),
        false => Ok(text.to_owned()),
    }))
}

/// Each pattern goes through `parse`. Exclusions keep their `!`, and come last.
pub fn name_patterns(list: Value<'_>, parse: fn(&str) -> Result<String, Invalid>) -> Vec<String> {
    let entries = list.list(|value| {
        let text = value.text()?;
        let (sign, text) = text.strip_prefix('!').map_or(("", text), |rest| ("!", rest.trim()));
        let signed = |name: &String| value.accept(parse(name)).map(|it| format!("{sign}{it}"));
        value.accept(alternatives(text))?.iter().map(signed).collect::<Option<Vec<_>>>()
    });
    let mut patterns = entries.concat();
    patterns.sort_by_key(|pattern| pattern.starts_with('!'));
    if patterns.first().is_some_and(|first| first.starts_with('!')) {
        list.error::<()>("`!` excludes from what the list allows, which is nothing: add \"*\"");
    }
    patterns
}

/// `a-{b,c}` is `a-b` and `a-c`. A `${variable}` stays as it is.
fn alternatives(mut text: &str) -> Result<Vec<String>, Invalid> {
    const MAX_NAMES: usize = 1000;
    let mut names = vec![String::new()];
    while let Some((at, _)) = text.match_indices('{').find(|(at, _)| !text[..*at].ends_with('$')) {
        let (start, rest) = (&text[..at], &text[at + 1..]);
        let choice = rest.split_once('}').filter(|(it, _)| it.contains(',') && !it.contains('{'));
        let Some((choices, rest)) = choice else {
            return Err(Invalid::new(
                "a name in braces is not filled in: write `{a,b}` for either, `*` for any text, or in repositories and refs `${name}` for a variable",
            ));
        };
        if names.len() * choices.split(',').count() > MAX_NAMES {
            return Err(Invalid(format!("the braces make more than {MAX_NAMES} names")));
        }
        let each = |name| choices.split(',').map(move |it| format!("{name}{start}{}", it.trim()));
        (names, text) = (names.iter().flat_map(each).collect(), rest);
    }
    Ok(names.into_iter().map(|name| name + text).collect())
}

fn built_in(entry: Value<'_>, name: &str) -> Option<&'static Vec<String>> {
    let lists = lists();
    let list = lists.get(&name.trim().to_ascii_lowercase());
    list.or_else(|| entry.unknown("built-in list", name, lists.keys().map(String::as_str)))
}

fn agent(value: Value<'_>) -> Option<&'static Agent> {
    let name = value.text()?;
    let names = Agent::all().iter().map(|agent| agent.name);
    Agent::named(&name.to_ascii_lowercase()).or_else(|| value.unknown("agent", name, names))
}

fn service_glob(value: Value<'_>, context: &Context<'_>) -> Option<ServiceGlob> {
    let glob: ServiceGlob = value.parsed()?;
    let name = &glob.service;
    if !name.contains('*') && !context.declared.contains(name) {
        let help = match builtin::preset_names().any(|preset| preset == name) {
            true => {
                Some(format!("add [service.{name}], with preset = \"{name}\" and its `secret`"))
            }
            false => suggest(name, context.declared.iter().map(String::as_str)),
        };
        return value.error_with(format!("there is no service `{name}`"), help);
    }
    lint::service_glob(value, &glob, context.policy.services());
    Some(glob)
}

fn git(table: &Table<'_>) -> GitLimits {
    let patterns = |key: &str, parse| table.get(key).map(|list| name_patterns(list, parse));
    GitLimits {
        repos: patterns("repos", GitLimits::repo_pattern),
        push: patterns("push", GitLimits::ref_pattern),
    }
}
