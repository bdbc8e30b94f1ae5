//! The decision: a pure function of the policy, the session and the facts of a request.
//!
//! A permission whose limits are not met counts as none, and the search goes on. That is why taking
//! one away can never let a request through.

use std::sync::Arc;

use super::advice::{suggest_endpoint, suggest_rule};
use super::evaluation::Evaluation;
use super::path::{Ambiguity, Path};
use super::scope::{self, Unmet};
use super::service::Candidate;
use super::{
    Action, Cost, Decision, Effect, Facts, Permissions, Rule, RuleSource, Service, Verdict,
};
use crate::domain::{Authority, Code, Grant, Refusal};

/// How much of a path a refusal quotes.
const MAX_QUOTED: usize = 200;

/// Why the permissions tried so far did not allow the request. The refusal is built from this.
#[derive(Default)]
struct Misses<'a> {
    /// The operation that the request most likely is.
    operation: Option<Candidate<'a>>,
    costs_money: bool,
    /// The first limit that refused it, and the entry that it narrows.
    limit: Option<(Refusal, &'a Arc<RuleSource>)>,
}

impl Permissions {
    /// `None` unless a `tunnel` rule or a grant matches: the connection is then read, and each request
    /// evaluated.
    pub(super) fn decide_connection(
        &self,
        to: &Authority,
        is_usable: &dyn Fn(&Grant) -> bool,
    ) -> Option<Decision> {
        let held = Evaluation::new(self, is_usable);
        let rule = self.profile.tunnel.at(&to.host).find(|rule| rule.site.ports.contains(to.port));
        let source = rule.map(|rule| &rule.source).or_else(|| held.granted_tunnel(to))?;
        let decision = self.as_tunnel(to)?;
        let rule = decision.rule.or_else(|| Some(source.clone()));
        Some(Decision { rule, grants: held.matched.into_inner(), ..decision })
    }

    /// What would be decided if a `tunnel` rule matched.
    pub(super) fn as_tunnel(&self, to: &Authority) -> Option<Decision> {
        if self.policy.services_at(&to.host).next().is_some() {
            return None;
        }
        Some(self.deny_connection(to).unwrap_or(Decision::plain(Action::Tunnel)))
    }

    /// Nobody would see a path or a method, so a denial of any part denies the whole.
    pub(super) fn deny_connection(&self, to: &Authority) -> Option<Decision> {
        let on_port = |rule: &&Rule| rule.site.ports.contains(to.port);
        let denies = |rule: &&Rule| on_port(rule) && self.is_own_host(rule, &to.host, Effect::Deny);
        let denial = self.profile.deny.iter().find_map(|set| set.at(&to.host).find(denies))?;
        let action = Action::Refuse(denied(to, denial));
        Some(Decision { rule: Some(denial.source.clone()), ..Decision::plain(action) })
    }
}

impl Evaluation<'_> {
    pub(super) fn decide(&self, facts: &Facts) -> Verdict {
        self.decide_readable(facts).unwrap_or_else(|why| {
            let message = format!("servers differ on what this path means, as it has {why}");
            refuse(Refusal::bad_request(message).fix("send the path in its plain form"), None, None)
        })
    }

    fn decide_readable(&self, facts: &Facts) -> Result<Verdict, Ambiguity> {
        // Or `/a/../botTOKEN` would carry a credential that nobody had seen.
        if self.policy.path_places(&facts.origin.host).next().is_some() {
            Path::read(facts.target.path())?;
        }
        let is_own = |rule: &Rule| self.is_own(rule, facts, Effect::Deny);
        for set in &self.profile.deny {
            if let Some(rule) = set.denying(facts, is_own)? {
                return Ok(refuse(denied(&quoted(facts), rule), Some(&rule.source), None));
            }
        }
        if let Some(refusal) = self.foreign_credential(facts) {
            return Ok(refuse(refusal, None, None));
        }
        let mut misses = Misses::default();
        if let Some(verdict) = self.by_operation(facts, &mut misses)? {
            return Ok(verdict);
        }
        if facts.credential.placeholder.is_none() && !misses.costs_money {
            match self.by_rule(facts, &mut misses) {
                Ok(Some(verdict)) => return Ok(verdict),
                // When observing, it would pass without the rule that makes its path matter.
                Err(why) if !self.profile.observe => return Err(why),
                _ => {}
            }
            if self.profile.observe {
                let decision = Decision::plain(Action::Observe);
                // Inspected all the same, so that the record says what enforcing would evaluate.
                return Ok(match scope::check_request(self, facts, true) {
                    Err(Unmet::Unread(inspection)) => Verdict::Inspect(inspection),
                    _ => Verdict::Decided(decision),
                });
            }
        }
        let limited = misses.operation.filter(|_| misses.limit.is_some());
        if let Some(inspection) = scope::for_refusal(self, facts, limited) {
            return Ok(Verdict::Inspect(inspection));
        }
        Ok(match misses.limit {
            Some((refusal, rule)) => refuse(refusal, Some(rule), misses.operation),
            None => refuse(self.not_granted(facts, &misses), None, misses.operation),
        })
    }

    /// An outsider's key would let a sandbox upload to an allowed API, for the outsider to collect.
    fn foreign_credential(&self, facts: &Facts) -> Option<Refusal> {
        let (host, credential) = (&facts.origin.host, &facts.credential);
        let is_misplaced = |_: &Arc<str>| {
            !self.policy.services_at(host).any(|service| self.selects(facts, service))
        };
        if !credential.foreign && !credential.placeholder.as_ref().is_some_and(is_misplaced) {
            return None;
        }
        let service = self.policy.services_at(host).find(|it| !self.profile.takes_foreign(it))?;
        Some(scope::foreign_credential(&self.profile, service, facts))
    }

    /// Whether the request's placeholder stands for a service at its host.
    ///
    /// Services that sign share a placeholder, unless it is needed to choose between two on one host.
    fn selects(&self, facts: &Facts, service: &Service) -> bool {
        let Some(name) = &facts.credential.placeholder else { return false };
        let is_shared = |owner: &Arc<Service>| {
            owner.authenticator.signs() && (owner.kind.is_storage() || !owner.serves(&facts.origin))
        };
        *name == service.name
            || (service.authenticator.signs()
                && !facts.credential.presigned
                && self.policy.service(name).is_some_and(is_shared))
    }

    fn by_operation<'a>(
        &'a self,
        facts: &Facts,
        misses: &mut Misses<'a>,
    ) -> Result<Option<Verdict>, Ambiguity> {
        let chosen = facts.credential.placeholder.as_ref();
        let services = || {
            let at_host = self.policy.services_at(&facts.origin.host);
            at_host
                .filter(|s| s.serves(&facts.origin) && (chosen.is_none() || self.selects(facts, s)))
        };
        if chosen.is_none() {
            // What one service on a host charges for, another must not pass as free.
            for service in services() {
                let cost = service.route(facts, |candidate| Some(candidate.operation.cost))?;
                misses.costs_money |= cost.is_some_and(|cost| cost != Cost::Free);
            }
        }
        for service in services() {
            if let Some(verdict) =
                service.route(facts, |found| self.try_operation(facts, found, misses))?
            {
                return Ok(Some(verdict));
            }
        }
        Ok(None)
    }

    fn try_operation<'a>(
        &'a self,
        facts: &Facts,
        found: Candidate<'a>,
        misses: &mut Misses<'a>,
    ) -> Option<Verdict> {
        let Candidate { service, operation, .. } = found;
        if misses.costs_money && operation.cost == Cost::Free {
            return None;
        }
        misses.operation.get_or_insert(found);
        let credential = &facts.credential;
        let needs_grant = credential.placeholder.is_some() || misses.costs_money;
        let held = found.is_sure.then(|| self.operation(service, found.index, needs_grant))??;
        let rule = held.source;
        let has_secret = service.auth.is_some() || credential.issued;
        let swaps = credential.placeholder.is_some() && !credential.presigned && has_secret;
        let outcome = if swaps && !facts.origin.tls {
            let message = format!("the secret of `{}` never travels over plain HTTP", service.name);
            Err(Unmet::not_allowed(message, "use https://"))
        } else if service.requires_placeholder && credential.placeholder.is_none() {
            let message =
                format!("`{}` takes only requests that carry its placeholder", service.name);
            Err(Unmet::not_allowed(message, "send the placeholder in a header"))
        } else if !self.has_own_values(found.endpoint.path.as_ref(), facts, Effect::Allow) {
            let message = format!("{} is not among this session's own paths", quoted(facts));
            let fix = format!("give the session the `vars` that fit {}", found.endpoint);
            Err(Unmet::not_allowed(message, fix))
        } else {
            scope::check_operation(self, facts, found, held.by_name)
        };
        match outcome {
            Ok(()) => {
                let action = if swaps { Action::Swap } else { Action::Forward };
                Some(decided(action, Some(rule), Some(found)))
            }
            Err(Unmet::Unread(inspection)) => Some(Verdict::Inspect(inspection)),
            Err(Unmet::Limit(refusal)) => {
                if misses.limit.is_none() {
                    (misses.limit, misses.operation) = (Some((refusal, rule)), Some(found));
                }
                None
            }
        }
    }

    fn by_rule<'a>(
        &'a self,
        facts: &Facts,
        misses: &mut Misses<'a>,
    ) -> Result<Option<Verdict>, Ambiguity> {
        let mut try_rule = |source: &'a Arc<RuleSource>, under_git| {
            match scope::check_request(self, facts, under_git) {
                Ok(()) => return Some(decided(Action::Forward, Some(source), None)),
                Err(Unmet::Unread(inspection)) => return Some(Verdict::Inspect(inspection)),
                Err(Unmet::Limit(refusal)) => misses.limit.get_or_insert((refusal, source)),
            };
            None
        };
        let is_own = |rule: &Rule| self.is_own(rule, facts, Effect::Allow);
        // A built-in list allows only public downloads, so `git` does not narrow it.
        for under_git in [true, false] {
            let wanted = |rule: &Rule| (under_git || rule.is_from_list()) && is_own(rule);
            let Some(rule) = self.profile.allow.granting(facts, wanted)? else { break };
            if let Some(verdict) = try_rule(&rule.source, under_git) {
                return Ok(Some(verdict));
            }
        }
        if let Some(verdict) = self.signed_url(facts)?.and_then(|source| try_rule(source, true)) {
            return Ok(Some(verdict));
        }
        for under_git in [true, false] {
            let Some(source) = self.granted_rule(facts, !under_git) else { break };
            if let Some(verdict) = try_rule(source, under_git) {
                return Ok(Some(verdict));
            }
        }
        Ok(None)
    }

    fn not_granted(&self, facts: &Facts, misses: &Misses<'_>) -> Refusal {
        let (request, profile) = (quoted(facts), &self.profile);
        let refusal = |message: String| Refusal::new(Code::NotAllowed, message);
        let by_rule =
            || format!("add \"{}\" to {}", suggest_rule(facts), profile.place_of("allow"));
        match (misses.operation, &facts.credential.placeholder) {
            (Some(found), placeholder) => {
                let name = format!("{}.{}", found.service.name, found.operation.name);
                if !found.is_sure {
                    return Refusal::bad_request(format!(
                        "{request} is an unusual spelling of {name}"
                    ))
                    .fix(format!("send it as {}, with no encoded slash", found.endpoint));
                }
                let list = self.list_for(found.service, found.index);
                let needs_grant = placeholder.is_some()
                    || misses.costs_money
                    || found.service.requires_placeholder;
                let fix = match needs_grant {
                    true => format!("add \"{name}\" to {list}"),
                    false => {
                        format!("{}, or if it needs the secret, \"{name}\" to {list}", by_rule())
                    }
                };
                refusal(format!("{request} is {name}, which this session does not hold")).fix(fix)
            }
            (None, Some(service)) => {
                let is_its_host =
                    self.policy.service(service).is_some_and(|it| it.serves(&facts.origin));
                let otherwise = suggest_endpoint(facts).filter(|_| is_its_host).map(|endpoint| {
                    format!(", or grant \"{endpoint}\" as one of [service.{service}.operations]")
                });
                refusal(format!(
                    "{request} carries the placeholder of `{service}`, but is none of its operations"
                ))
                .fix(format!("send it without the placeholder{}", otherwise.unwrap_or_default()))
            }
            (None, None) => refusal(format!("no rule allows {request}")).fix(by_rule()),
        }
    }
}

fn denied(what: &dyn std::fmt::Display, rule: &Rule) -> Refusal {
    let fix = format!("take {:?} out of `deny`, which no `allow` rule overrides", rule.source.text);
    Refusal::new(Code::Denied, format!("{what} is denied by the policy")).fix(fix)
}

fn quoted(facts: &Facts) -> String {
    format!("{:.20} {}{:.MAX_QUOTED$}", facts.method.as_str(), facts.origin, facts.target.path())
}

fn refuse(
    refusal: Refusal,
    rule: Option<&Arc<RuleSource>>,
    found: Option<Candidate<'_>>,
) -> Verdict {
    decided(Action::Refuse(refusal), rule, found)
}

fn decided(
    action: Action,
    rule: Option<&Arc<RuleSource>>,
    found: Option<Candidate<'_>>,
) -> Verdict {
    let operation = found.map(|found| (found.service.clone(), found.operation.clone()));
    Verdict::Decided(Decision { action, rule: rule.cloned(), operation, grants: Vec::new() })
}
