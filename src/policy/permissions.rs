//! A profile, narrowed and filled in for one session, with that session's grants.

use std::sync::Arc;

use super::grant::Grants;
use super::host::Ports;
use super::{
    DeniedAddresses, Effect, GitLimits, Operation, Policy, Profile, Rule, RuleSource, Service,
    ServiceGlob,
};
use crate::domain::{Grant, Host, HostName, Permission, SessionId, Vars};

#[derive(Debug, Clone)]
pub struct Permissions {
    pub policy: Arc<Policy>,
    pub profile: Arc<Profile>,
    pub denied_addresses: DeniedAddresses,
    /// An operation must match one of these as well.
    narrowing: Option<Vec<ServiceGlob>>,
    /// For each bucket's service, by its index.
    prefixes: Vec<(usize, Vec<String>)>,
    own_git: Option<Box<GitLimits>>,
    pub(super) grants: Option<Arc<Grants>>,
    id: SessionId,
    vars: Vars,
}

impl Permissions {
    pub fn new(policy: &Arc<Policy>, profile: &Arc<Profile>, id: &SessionId, vars: &Vars) -> Self {
        let prefixes = policy.with_prefixes.iter().map(|&index| {
            let prefixes = policy.services[index].kind.prefixes().iter();
            (index, prefixes.filter_map(|prefix| prefix.fill(id, vars).ok()).collect())
        });
        let permissions = Self {
            policy: policy.clone(),
            profile: profile.clone(),
            denied_addresses: DeniedAddresses::of(profile),
            narrowing: None,
            prefixes: prefixes.collect(),
            own_git: None,
            grants: None,
            id: id.clone(),
            vars: vars.clone(),
        };
        Self { own_git: permissions.own_git_limits().map(Box::new), ..permissions }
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
        let is_held = |service: &Arc<Service>| {
            (0..service.operations.len()).any(|index| self.holds(service, index))
        };
        let has_signed_url = |(service, index): (&Arc<Service>, usize)| {
            self.has_rule_at(&service.operations[index].signed_urls, &host)
                && self.holds(service, index)
        };
        !self.denies_all_at(&host)
            && (profile.observe
                || self.has_rule_at(&profile.allow, &host)
                || profile.tunnel.at(&host).next().is_some()
                || self.policy.services_at(&host).any(is_held)
                || self.policy.with_signed_urls().any(has_signed_url)
                || self.grants_host(&host))
    }

    fn denies_all_at(&self, host: &Host) -> bool {
        let is_total = |rule: &Rule| {
            rule.site.ports == Ports::All
                && rule.methods.is_any()
                && rule.path.is_none()
                && self.is_own_host(rule, host, Effect::Deny)
        };
        self.profile.deny.iter().any(|set| set.at(host).any(is_total))
    }

    /// Whether a `tunnel` rule has this name, on any port.
    pub fn may_tunnel_to(&self, name: &HostName) -> bool {
        self.profile.tunnel.at(&Host::Name(name.clone())).next().is_some() && self.may_resolve(name)
    }

    pub fn has_tunnels(&self) -> bool {
        !self.profile.tunnel.rules().is_empty() || !self.profile.ask.tunnel.rules().is_empty()
    }

    /// Those with a granted operation.
    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        let mut last = None;
        let services = self.operations().map(|(service, _)| service);
        services.filter(move |service| last.replace(service.index) != Some(service.index))
    }

    /// In the order of the services.
    pub fn operations(&self) -> impl Iterator<Item = (&Arc<Service>, &Arc<Operation>)> {
        let services = self.policy.services();
        let is_service = |grant: &Arc<Grant>| matches!(grant.permission, Permission::Service(_));
        // There may be thousands of services, so only a grant of one has them all gone through.
        let has_more = self.grants().iter().any(is_service);
        let of_profile = (!has_more).then(|| self.profile.granted.operations(services));
        let of_profile = of_profile.into_iter().flatten();
        let of_all = services.iter().take_while(move |_| has_more).flat_map(move |service| {
            let held = (0..service.operations.len()).filter(|index| self.holds(service, *index));
            held.map(move |index| (service, &service.operations[index]))
        });
        of_profile.filter(|(service, operation)| self.keeps(service, operation)).chain(of_all)
    }

    /// The profile's `git`, with the session's variables filled in.
    pub fn git(&self) -> Option<&GitLimits> {
        self.own_git.as_deref().or(self.profile.git.as_ref())
    }

    pub(super) fn id(&self) -> &SessionId {
        &self.id
    }

    pub(super) fn vars(&self) -> &Vars {
        &self.vars
    }

    /// The list that lacks an operation which the session does not hold, for a refusal's advice.
    pub(super) fn list_for(&self, service: &Service, operation: usize) -> String {
        match self.profile.granted.entry(service, operation) {
            Some(_) => "the session's `services`".to_owned(),
            None => self.profile.place_of("services"),
        }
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

    /// The entry of the profile's `services` by which the session holds an operation.
    pub(super) fn entry(
        &self,
        service: &Service,
        operation: usize,
    ) -> Option<&(ServiceGlob, Arc<RuleSource>)> {
        let entry = self.profile.granted.entry(service, operation)?;
        self.keeps(service, &service.operations[operation]).then_some(entry)
    }

    /// By its profile, or by a grant that has a use left.
    fn holds(&self, service: &Service, operation: usize) -> bool {
        self.entry(service, operation).is_some()
            || self.grants_operation(service, &service.operations[operation])
    }

    fn keeps(&self, service: &Service, operation: &Operation) -> bool {
        (self.narrowing.as_ref())
            .is_none_or(|globs| globs.iter().any(|glob| glob.matches(service, operation)))
    }
}
