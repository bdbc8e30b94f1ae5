//! The flag that would have let a request through.

use std::sync::{Arc, LazyLock};

use crate::config::{Config, RunFlags, list_allowing, preset_names};
use crate::domain::{Code, Host, Origin};
use crate::policy::{Cost, Facts, Methods, Service, fix_for_config, site_in_rule, suggest_rule};
use crate::telemetry::{Kind, Line, Outcome};

/// Flags are made only of a host that parses, an encoded path and the config's own names, so they
/// can be pasted.
pub fn advice(line: &Line) -> Option<String> {
    let host = line.host.as_ref().and_then(|host| host.parse::<Host>().ok());
    let origin = host.map(|host| Origin { host, port: line.port.unwrap_or(443), tls: true });
    let is_by_rules = |code| matches!(code, Code::NotAllowed | Code::ApprovalPending);
    let is_unlisted = line.code.is_none_or(is_by_rules) && line.rule.is_none();
    let tunnel = |origin: Origin| flag("tunnel", &origin.authority().to_string());
    match (line.kind, &line.service, &line.operation, origin) {
        _ if line.is_over_budget() => Some("a larger --budget".into()),
        _ if line.code == Some(Code::PoolExhausted) => {
            Some("a larger `postern pool set --budget`".into())
        }
        (Kind::Handshake, .., Some(origin)) if line.code == Some(Code::BadRequest) => {
            Some(format!("it may pin certificates: {}", tunnel(origin)))
        }
        (Kind::Tunnel, .., Some(origin)) if is_unlisted => Some(tunnel(origin)),
        (_, Some(service), Some(operation), _) if is_unlisted => {
            Some(match line.facts().filter(|facts| is_rule_enough(line, facts)) {
                Some(facts) => allow(&facts),
                None => flag("service", &format!("{service}.{operation}")),
            })
        }
        (Kind::Postgres, ..) => line.message.clone().or_else(|| line.error.clone()),
        (.., Some(origin)) if is_unlisted && line.placeholder.is_none() => {
            Some(match line.facts() {
                Some(facts) => for_request(&facts, line.decision),
                None => flag("allow", &format!("GET {}", site_in_rule(&origin))),
            })
        }
        // Only the refusal knows which operation runs a mutation, or which key sets a limit.
        _ if line.decision == Outcome::Deny && line.fix.is_some() => {
            let fix =
                fix_for_config(line.fix.as_ref()?).replace(" in [run] (the flag --service)", "");
            let fix = fix.replace("to `services`", "with --service");
            Some(format!("{}: {fix}", line.message.as_ref()?))
        }
        _ => line.message.clone().or_else(|| line.error.clone()),
    }
}

/// The refusal of an operation names a rule too, unless the request needs the service's secret.
fn is_rule_enough(line: &Line, facts: &Facts) -> bool {
    let rule = format!("\"{}\" to `allow`", suggest_rule(facts));
    line.fix.as_ref().is_some_and(|fix| fix.contains(&rule))
}

fn for_request(facts: &Facts, outcome: Outcome) -> String {
    if list_allowing(facts).is_some() {
        return allow(facts);
    }
    if let Some(service) = preset_for(facts) {
        return flag("service", &service);
    }
    if outcome == Outcome::Observe {
        // Nothing stopped the command, so it may have used any number of paths.
        let rule = format!("{} {}", Methods::like(&facts.method), site_in_rule(&facts.origin));
        return flag("allow", rule.trim_start());
    }
    allow(facts)
}

/// A list publishes nothing, and covers what the tool will ask for next.
fn allow(facts: &Facts) -> String {
    flag("allow", &list_allowing(facts).map_or_else(|| suggest_rule(facts), str::to_owned))
}

/// For a request that is of no use without a key: one to a model provider, or one that writes.
fn preset_for(facts: &Facts) -> Option<String> {
    static PRESETS: LazyLock<Vec<Arc<Service>>> =
        LazyLock::new(|| preset_names().filter_map(preset).collect());
    PRESETS.iter().find_map(|service| {
        let operation = service.operation_of(facts)?;
        let is_model = service.provider.is_some() || operation.cost != Cost::Free;
        // What a GraphQL request does is in its body, which was not read.
        if operation.everyday && (is_model || operation.mutations.is_some()) {
            return Some(service.name.to_string());
        }
        (is_model || service.requires_placeholder || !facts.method.is_safe())
            .then(|| format!("{}.{}", service.name, operation.name))
    })
}

/// `None` for a preset that needs settings of its own.
fn preset(name: &str) -> Option<Arc<Service>> {
    let flags = RunFlags { services: vec![name.into()], ..RunFlags::default() };
    Config::for_run(None, &flags).ok()?.policy.service(name).cloned()
}

/// No value holds a single quote.
fn flag(name: &str, value: &str) -> String {
    let is_bare = value.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:@".contains(&b));
    if is_bare { format!("--{name} {value}") } else { format!("--{name} '{value}'") }
}
