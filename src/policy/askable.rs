//! Whether a person may be asked about a refused request, and what each answer would grant.

use http::Method;

use super::{Action, Facts, Inspection, Intent, Permissions, Remedy, site_in_rule, suggest_rule};
use crate::domain::{Authority, Basis, Host, HostName, Permission, printable};

pub enum Askable {
    /// `once` is never empty. `for_session` is, if `ask` lets the request pass only by itself.
    Yes {
        once: Vec<Permission>,
        for_session: Vec<Permission>,
    },
    /// It depends on the body. Add the result to the facts, and ask again.
    Inspect(Inspection),
    No,
}

impl Permissions {
    pub fn askable(&self, intent: &Intent, is_capped: bool) -> Askable {
        let facts = match intent {
            Intent::Request(facts) => facts,
            Intent::Tunnel(to) if self.may_ask_for_tunnel(to) => {
                let once = vec![Permission::Tunnel(to.to_string())];
                return Askable::Yes { for_session: once.clone(), once };
            }
            Intent::Tunnel(_) => return Askable::No,
            Intent::Postgres(facts) => {
                let Some(grant) = self.grant_for_login(facts, Basis::Ask) else {
                    return Askable::No;
                };
                return Askable::Yes { once: vec![grant.clone()], for_session: vec![grant] };
            }
        };
        if matches!(self.profile.never_ask.granting(facts, |_| true), Ok(Some(_))) {
            return Askable::No;
        }
        // An approver must be able to read what they grant.
        let is_legible = |it: &Permission| printable(it.text()) == it.text();
        let remedy = |once| self.narrowest_grants(intent, is_capped, Basis::Ask, once);
        let once = match remedy(true) {
            Remedy::Grants(once) if once.iter().all(is_legible) => once,
            Remedy::Inspect(inspection) => return Askable::Inspect(inspection),
            _ => return Askable::No,
        };
        let for_session = match remedy(false) {
            Remedy::Grants(all) => {
                Option::from_iter(all.into_iter().map(|it| lasting(it, facts))).unwrap_or_default()
            }
            Remedy::Inspect(inspection) => return Askable::Inspect(inspection),
            Remedy::None => Vec::new(),
        };
        Askable::Yes { once, for_session }
    }

    pub fn may_ask_for_tunnel(&self, to: &Authority) -> bool {
        self.profile.ask.has_tunnel(to)
            && self.as_tunnel(to).is_some_and(|decision| decision.action == Action::Tunnel)
    }

    /// The same, on any port.
    pub fn may_ask_for_tunnel_at(&self, name: &HostName) -> bool {
        self.profile.ask.tunnel.at(&Host::Name(name.clone())).next().is_some()
    }
}

/// Whoever reads one URL of a host goes on to read others, and nobody would approve each. What
/// writes stays with its method and path, so it gets no lasting grant if no rule names just those.
fn lasting(permission: Permission, facts: &Facts) -> Option<Permission> {
    let reads = matches!(facts.method, Method::GET | Method::HEAD) && !facts.websocket;
    match permission {
        Permission::Allow(rule) if rule == suggest_rule(facts) && reads => {
            Some(Permission::Allow(format!("GET,HEAD {}", site_in_rule(&facts.origin))))
        }
        // In a suggested rule, these characters are only ever wildcards.
        Permission::Allow(rule) if rule.contains(['*', '{']) || !rule.contains('/') => None,
        other => Some(other),
    }
}
