//! Rules, and the decision that they give for the facts of a request. Nothing here does I/O.
//!
//! Start at [`Permissions::evaluate`].

mod addresses;
mod advice;
mod askable;
mod call;
mod ceiling;
mod decide;
mod evaluation;
mod facts;
pub mod glob;
mod grant;
mod host;
mod index;
mod intent;
mod lists;
mod methods;
mod operation;
mod path;
mod permissions;
mod pointer;
mod postgres;
mod profile;
mod question;
mod remedy;
mod rule;
mod rule_set;
pub mod s3;
mod scope;
mod segment;
mod service;
mod variables;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use http::uri::PathAndQuery;

pub use addresses::DeniedAddresses;
pub use advice::{site_in_rule, suggest_rule};
pub use askable::Askable;
pub use ceiling::Ceiling;
pub use facts::{Action, Credential, Decision, Details, Facts, Inspection, Inspector, Verdict};
pub use glob::{Globs, ServiceGlob};
pub use grant::{GrantError, MAX_PERMISSION};
pub use host::{HostPattern, Ports, Site};
pub use index::HostSet;
pub use intent::Intent;
pub use lists::lists;
pub use methods::Methods;
pub use operation::{Cost, Endpoint, Moves, Operation};
pub use path::{PathPattern, plain_start};
pub use permissions::Permissions;
pub use pointer::JsonPointer;
pub use postgres::{PostgresFacts, PostgresRequest};
pub use profile::{Granted, Profile};
pub use question::{Content, MAX_BOUND_BODY, Question};
pub use remedy::{Remedy, fix_for_config};
pub use rule::{Effect, Rule, RuleSource};
pub use rule_set::RuleSet;
pub use scope::{
    BodyCheck, CredentialField, GitLimits, Push, RegistryLimits, Reply, Scope, in_protocol,
};
pub use segment::PathName;
pub use service::{Router, Service, ServiceKind};

use crate::domain::{Authority, Host, Invalid, PathPlace, SessionRecord, Time, Vars};
use index::HostMap;

/// Every service and profile, as one immutable snapshot.
#[derive(Debug, Default)]
pub struct Policy {
    services: Vec<Arc<Service>>,
    service_names: foldhash::HashMap<Arc<str>, usize>,
    /// The index of a service, and of the site in it.
    service_hosts: HostMap<Vec<(usize, usize)>>,
    /// The indices of the services that limit a session to key prefixes.
    with_prefixes: Vec<usize>,
    /// The indices of a service and of its operation, for each that has signed URLs.
    with_signed_urls: Vec<(usize, usize)>,
    /// The indices of the services on each PostgreSQL server.
    databases: BTreeMap<Authority, Vec<usize>>,
    has_body_checks: bool,
    has_path_places: bool,
    has_credential_fields: bool,
    profiles: BTreeMap<Arc<str>, Arc<Profile>>,
    sources: HostMap<Option<Arc<Profile>>>,
    /// Each `{name}` in the config's own paths, and the first entry that has it.
    wildcards: BTreeMap<String, Arc<RuleSource>>,
}

impl Policy {
    /// Each service's `index` is its place in `services`.
    pub fn new(services: Vec<Arc<Service>>, profiles: Vec<Arc<Profile>>) -> Self {
        let mut policy = Self::default();
        for service in &services {
            policy.service_names.insert(service.name.clone(), service.index);
            policy.has_body_checks |= service.body_check.is_some();
            policy.has_path_places |= service.path_places().next().is_some();
            policy.has_credential_fields |= service.has_credential_fields();
            policy.with_prefixes.extend(service.kind.prefixes().first().map(|_| service.index));
            for server in service.kind.postgres().iter().flat_map(|it| &it.servers) {
                policy.databases.entry(server.clone()).or_default().push(service.index);
            }
            for (place, operation) in service.operations.iter().enumerate() {
                if !operation.signed_urls.rules().is_empty() {
                    policy.with_signed_urls.push((service.index, place));
                }
            }
            for (place, site) in service.sites.iter().enumerate() {
                policy.service_hosts.entry(&site.host).push((service.index, place));
            }
        }
        for profile in profiles {
            for range in &profile.sources {
                *policy.sources.entry(&HostPattern::Range(*range)) = Some(profile.clone());
            }
            policy.profiles.insert(profile.name.clone(), profile);
        }
        Self { services, ..policy }
    }

    #[must_use]
    pub fn with_wildcards(self, wildcards: BTreeMap<String, Arc<RuleSource>>) -> Self {
        Self { wildcards, ..self }
    }

    pub fn profile(&self, name: &str) -> Option<&Arc<Profile>> {
        self.profiles.get(name)
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.profiles.values()
    }

    /// The profile with the narrowest of the `sources` that hold this address.
    pub fn profile_for_source(&self, source: IpAddr) -> Option<&Arc<Profile>> {
        self.sources.at_address(source.to_canonical()).flatten().next()
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn service(&self, name: &str) -> Option<&Arc<Service>> {
        self.service_names.get(name).map(|&index| &self.services[index])
    }

    /// The services that have this host on any port, each once.
    pub fn services_at(&self, host: &Host) -> impl Iterator<Item = &Arc<Service>> {
        self.service_hosts.at(host).flatten().filter_map(move |&(index, place)| {
            let service = &self.services[index];
            let seen = service.sites[..place].iter().any(|site| site.host.matches(host));
            (!seen).then_some(service)
        })
    }

    /// A service and the index of its operation, for each that has signed URLs.
    fn with_signed_urls(&self) -> impl Iterator<Item = (&Arc<Service>, usize)> {
        self.with_signed_urls.iter().map(|&(service, index)| (&self.services[service], index))
    }

    /// Where the services at this host have their credentials in the path.
    pub fn path_places(&self, host: &Host) -> impl Iterator<Item = &PathPlace> {
        let services = self.has_path_places.then(|| self.services_at(host));
        services.into_iter().flatten().flat_map(|service| service.path_places())
    }

    /// Takes any credential out of the path, whoever's it is. No rule, refusal or record sees it.
    pub fn redact(&self, facts: &mut Facts) {
        for place in self.path_places(&facts.origin.host) {
            let Some(mut target) = place.redacted(facts.target.path()) else { continue };
            target.extend(facts.target.query().into_iter().flat_map(|query| ["?", query]));
            // Only its length can fail it, and `*` is refused as no path.
            facts.target = target.try_into().unwrap_or(PathAndQuery::from_static("*"));
        }
    }

    /// Whether a request to this host may have its credential in its body.
    pub fn reads_credential_fields(&self, host: &Host) -> bool {
        self.has_credential_fields && self.services_at(host).any(|it| it.has_credential_fields())
    }

    /// Records what routing needs from the query, which the audit log leaves out.
    pub fn classify(&self, facts: &mut Facts) {
        if self.with_prefixes.is_empty() {
            return;
        }
        facts.s3_operation = (self.services_at(&facts.origin.host))
            .filter(|service| service.serves(&facts.origin))
            .find_map(|service| s3::operation(service.kind.bucket()?, facts));
    }

    /// `None` if the session's profile is gone.
    pub fn permissions(
        self: &Arc<Self>,
        session: &SessionRecord,
        now: Time,
    ) -> Option<Permissions> {
        let profile = self.profile(&session.profile)?;
        let permissions = Permissions::new(self, profile, &session.id, &session.vars)
            .with_grants(&session.grants, now);
        Some(match &session.services {
            Some(globs) => permissions.narrowed(globs),
            None => permissions,
        })
    }

    /// Refuses a variable that a rule seems to use, but does not.
    pub fn check_vars(&self, vars: &Vars) -> Result<(), Invalid> {
        let Some((name, rule)) = vars.keys().find_map(|it| self.wildcards.get_key_value(it)) else {
            return Ok(());
        };
        Err(Invalid(format!(
            "`{{{name}}}` in {rule} matches any value, not the variable `{name}`: write `${{{name}}}` \
             there, or rename one of them"
        )))
    }

    /// Whether each of a session's `services` names something that its profile grants.
    pub fn check_narrowing(&self, profile: &Profile, services: &[String]) -> Result<(), Invalid> {
        for text in services {
            let glob: ServiceGlob = text.parse()?;
            let mut granted = profile.granted.operations(&self.services);
            if !granted.any(|(service, operation)| glob.matches(service, operation)) {
                return Err(Invalid(format!(
                    "{text:?} names no operation that the profile `{}` grants",
                    profile.name
                )));
            }
        }
        Ok(())
    }
}
