//! A profile, narrowed and filled in for one session.

use std::sync::Arc;

use super::host::Ports;
use super::path::Path;
use super::{
    DeniedAddresses, Effect, Facts, Operation, PathPattern, Policy, Profile, Rule, RuleSet,
    RuleSource, Service, ServiceGlob,
};
use crate::domain::{Host, HostName, SessionId, Vars};

#[derive(Debug, Clone)]
pub struct Permissions {
    pub policy: Arc<Policy>,
    pub profile: Arc<Profile>,
    pub denied_addresses: DeniedAddresses,
    /// An operation must match one of these as well.
    narrowing: Option<Vec<ServiceGlob>>,
    /// For each bucket's service, by its index.
    prefixes: Vec<(usize, Vec<String>)>,
    id: SessionId,
    vars: Vars,
}

impl Permissions {
    pub fn new(policy: &Arc<Policy>, profile: &Arc<Profile>, id: &SessionId, vars: &Vars) -> Self {
        let prefixes = policy.with_prefixes.iter().map(|&index| {
            let prefixes = policy.services[index].kind.prefixes().iter();
            (index, prefixes.filter_map(|prefix| prefix.fill(id, vars).ok()).collect())
        });
        Self {
            policy: policy.clone(),
            profile: profile.clone(),
            denied_addresses: DeniedAddresses::of(profile),
            narrowing: None,
            prefixes: prefixes.collect(),
            id: id.clone(),
            vars: vars.clone(),
        }
    }

    /// Text that is no glob matches nothing.
    #[must_use]
    pub fn narrowed(self, globs: &[String]) -> Self {
        Self {
            narrowing: Some(globs.iter().filter_map(|glob| glob.parse().ok()).collect()),
            ..self
        }
    }

    /// Whether anything could be allowed at this name. If not, it must not be looked up.
    pub fn may_resolve(&self, name: &HostName) -> bool {
        let (host, profile) = (Host::Name(name.clone()), &self.profile);
        let is_total = |rule: &Rule| {
            rule.site.ports == Ports::All && rule.methods.is_any() && rule.path.is_none()
        };
        if profile.deny.iter().any(|set| set.at(&host).any(is_total)) {
            return false;
        }
        let is_granted = |service: &Arc<Service>| {
            (0..service.operations.len()).any(|index| self.entry(service, index).is_some())
        };
        profile.observe
            || profile.allow.at(&host).next().is_some()
            || profile.tunnel.at(&host).next().is_some()
            || self.policy.services_at(&host).any(is_granted)
            || self.signed_urls().any(|(rules, _)| rules.at(&host).next().is_some())
    }

    /// Whether a `tunnel` rule has this name, on any port.
    pub fn may_tunnel_to(&self, name: &HostName) -> bool {
        self.profile.tunnel.at(&Host::Name(name.clone())).next().is_some() && self.may_resolve(name)
    }

    pub fn has_tunnels(&self) -> bool {
        !self.profile.tunnel.rules().is_empty()
    }

    /// Those with a granted operation.
    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        let mut last = None;
        let services = self.operations().map(|(service, _)| service);
        services.filter(move |service| last.replace(service.index) != Some(service.index))
    }

    pub fn operations(&self) -> impl Iterator<Item = (&Arc<Service>, &Arc<Operation>)> {
        let granted = self.profile.granted.operations(&self.policy.services);
        granted.filter(|(service, operation)| self.keeps(service, operation))
    }

    pub fn permits(&self, service: &Service, operation: &str) -> bool {
        let index = service.operations.iter().position(|other| &*other.name == operation);
        index.is_some_and(|index| self.entry(service, index).is_some())
    }

    /// The session's part of a service's bucket. A prefix that needs a var which it lacks is left out.
    pub fn prefixes(&self, service: &Service) -> &[String] {
        let own = self.prefixes.iter().find(|(index, _)| *index == service.index);
        own.map_or(&[], |(_, prefixes)| prefixes)
    }

    /// What `${name}` stands for.
    pub fn variable(&self, name: &str) -> Option<&str> {
        if name == "id" {
            Some(self.id.as_str())
        } else {
            self.vars.get(name).map(|it| it.as_str())
        }
    }

    /// Whether a request that matches `pattern` has the session's own values for its variables.
    /// Where the session has no value, a grant is void and a denial covers every value.
    pub(super) fn has_own_values(
        &self,
        pattern: Option<&PathPattern>,
        facts: &Facts,
        effect: Effect,
    ) -> bool {
        let Some(pattern) = pattern.filter(|it| it.variables().next().is_some()) else {
            return true;
        };
        match (pattern.filled(|name| self.variable(name)), Path::read(facts.target.path())) {
            (Some(own), Ok(path)) if effect == Effect::Deny => own.might_match(&path.folded()),
            (Some(own), Ok(path)) => own.matches(&path),
            _ => effect == Effect::Deny,
        }
    }

    /// The entry of the profile's `services` by which the session holds an operation.
    pub(super) fn entry(
        &self,
        service: &Service,
        operation: usize,
    ) -> Option<&(ServiceGlob, Arc<RuleSource>)> {
        let entry = self.profile.granted.entry(service, operation)?;
        self.keeps(service, &service.operations[operation]).then_some(entry)
    }

    /// Those of each operation that the session holds, with the entry that grants it.
    pub(super) fn signed_urls(&self) -> impl Iterator<Item = (&RuleSet, &Arc<RuleSource>)> {
        self.policy.with_signed_urls.iter().filter_map(|&(service, operation)| {
            let service = &self.policy.services[service];
            let (_, source) = self.entry(service, operation)?;
            Some((&service.operations[operation].signed_urls, source))
        })
    }

    fn keeps(&self, service: &Service, operation: &Operation) -> bool {
        (self.narrowing.as_ref())
            .is_none_or(|globs| globs.iter().any(|glob| glob.matches(service, operation)))
    }
}
