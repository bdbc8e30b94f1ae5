//! A session as one policy sees it. A change to either makes a new snapshot.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::credential::{IssuedKey, TokenKey, scram};
use crate::domain::{
    Authority, Code, Grant, Permission, Place, Refusal, Secret, SessionRecord, Time, Usd,
};
use crate::policy::{Intent, Permissions, Profile, Service, Verdict};
use crate::telemetry::SessionTelemetry;
use crate::vault::{CredentialHandle, Lease, OwnCredentials, OwnLeases, Vault};

pub struct SessionSnapshot {
    pub record: Arc<SessionRecord>,
    pub permissions: Permissions,
    pub account: Arc<SessionTelemetry>,
    key: Arc<TokenKey>,
    /// Passed on from each snapshot of a session to the next.
    pub(super) own: Arc<OwnCredentials>,
    pub(super) leases: Arc<OwnLeases>,
    // The rest is derived on first use, so that a reload costs little for each session.
    token: OnceLock<Secret>,
    credentials: Mutex<HashMap<usize, Arc<ServiceCredential>>>,
    granted: OnceLock<GrantedService>,
}

/// What a session has for one service.
pub struct ServiceCredential {
    pub service: Arc<Service>,
    pub placeholder: String,
    slot: OnceLock<CredentialHandle>,
    issued_key: OnceLock<IssuedKey>,
    scram: OnceLock<scram::Verifier>,
}

#[derive(Default)]
struct GrantedService {
    by_placeholder: HashMap<Vec<u8>, Arc<ServiceCredential>>,
    places: Vec<Place>,
}

impl SessionSnapshot {
    pub(crate) fn new(
        record: Arc<SessionRecord>,
        permissions: Permissions,
        account: Arc<SessionTelemetry>,
        key: Arc<TokenKey>,
    ) -> Self {
        let (own, leases, token, credentials, granted) = Default::default();
        Self { record, permissions, account, key, own, leases, token, credentials, granted }
    }

    pub fn token(&self) -> &Secret {
        self.token.get_or_init(|| self.key.token(&self.record, self.record.token_generation))
    }

    /// The secret parts of its token and of the one before. The rest is its id, which is public.
    pub fn token_proofs(&self) -> Vec<Secret> {
        let current = self.record.token_generation;
        let tokens =
            (current.saturating_sub(1)..=current).map(|it| self.key.token(&self.record, it));
        tokens.filter_map(|token| token.expose().split('_').nth(1).map(Secret::new)).collect()
    }

    pub fn is_captured(&self) -> bool {
        self.record.capture || self.permissions.profile.is_captured()
    }

    /// Which of the session's tokens this is, if it is one that is honoured.
    pub fn generation_of(&self, token: &[u8]) -> Option<u32> {
        let current = self.record.token_generation;
        if self.token().is(token) {
            return Some(current);
        }
        let old = current.checked_sub(1).filter(|old| self.honours(*old))?;
        self.key.token(&self.record, old).is(token).then_some(old)
    }

    pub(super) fn honours(&self, generation: u32) -> bool {
        let record = &self.record;
        let in_grace = || record.old_token_until.is_some_and(|until| Time::now() < until);
        generation == record.token_generation
            || (Some(generation) == record.token_generation.checked_sub(1) && in_grace())
    }

    /// `service` must be of this snapshot's policy. It need not be granted.
    pub fn credential(&self, service: &Arc<Service>) -> Arc<ServiceCredential> {
        let derive = || {
            let placeholder = self.key.placeholder(&self.record, &service.name, &service.shape);
            Arc::new(ServiceCredential {
                service: service.clone(),
                placeholder,
                slot: OnceLock::new(),
                issued_key: OnceLock::new(),
                scram: OnceLock::new(),
            })
        };
        self.credentials.lock().entry(service.index).or_insert_with(derive).clone()
    }

    /// Those of the services that it holds or may be granted, and that have a credential.
    pub fn placeholders(&self) -> Vec<Arc<ServiceCredential>> {
        let services = self
            .permissions
            .possible_services()
            .into_iter()
            .filter(|service| service.auth.is_some());
        services.map(|service| self.credential(service)).collect()
    }

    /// The granted service that a placeholder was derived for.
    pub fn holder_of(&self, placeholder: &[u8]) -> Option<&Arc<ServiceCredential>> {
        self.granted().by_placeholder.get(placeholder)
    }

    /// Each place where the credential of a granted service travels.
    pub fn places(&self) -> &[Place] {
        &self.granted().places
    }

    fn granted(&self) -> &GrantedService {
        self.granted.get_or_init(|| {
            let mut granted = GrantedService::default();
            for issued in self.placeholders() {
                for place in &issued.service.places {
                    if !granted.places.contains(place) {
                        granted.places.push(place.clone());
                    }
                }
                granted.by_placeholder.insert(issued.placeholder.clone().into(), issued);
            }
            granted
        })
    }

    /// Where the real credential comes from.
    pub fn slot<'a>(
        &self,
        vault: &Arc<Vault>,
        issued: &'a ServiceCredential,
    ) -> &'a CredentialHandle {
        issued.slot.get_or_init(|| self.new_slot(vault, &issued.service, &[]))
    }

    /// The session's own role, if the service takes its passwords from Vault's database engine.
    /// `latest` is the session's snapshot now, as a client can draw its login out over a reload.
    pub async fn lease(
        &self,
        vault: &Vault,
        service: &Service,
        latest: Option<&Self>,
    ) -> Result<Option<Arc<Lease>>, Refusal> {
        let Some(path) = self.lease_path(service) else { return Ok(None) };
        if latest.and_then(|it| it.lease_path_of(&service.name)).as_ref() != Some(&path) {
            let message = "the service's secret changed during this login: try again";
            return Err(Refusal::new(Code::SecretUnavailable, message));
        }
        vault.leases.get(&self.leases, &service.name, path).await.map(Some)
    }

    /// Takes over the leases of the snapshot before it, as far as they still apply.
    pub(super) fn inherit_leases(&mut self, before: &Self) {
        self.leases = before.leases.clone();
        self.leases.update(
            |name| self.lease_path_of(name),
            |name| self.permissions.services().any(|it| &*it.name == name),
        );
    }

    fn lease_path_of(&self, service: &str) -> Option<String> {
        self.lease_path(self.permissions.policy.service(service)?)
    }

    fn lease_path(&self, service: &Service) -> Option<String> {
        let path = service.auth.as_ref()?.secret()?.lease_path()?;
        path.fill(&self.record.id, &self.record.vars).ok()
    }

    pub fn cancel_mask(&self, server: &Authority, process: [u8; 4]) -> [u8; 32] {
        self.key.cancel_mask(&self.record, &[&process, server.to_string().as_bytes()].concat())
    }

    pub(super) fn services_with_cached_secret(&self) -> Vec<Arc<Service>> {
        let credentials = self.credentials.lock();
        let is_cached = |it: &&Arc<ServiceCredential>| {
            it.slot.get().is_some_and(CredentialHandle::is_shared_and_cached)
        };
        credentials.values().filter(is_cached).map(|it| it.service.clone()).collect()
    }

    /// The same as [`Self::slot`] for a request with these grants, where that is another credential.
    pub fn slot_using(
        &self,
        vault: &Arc<Vault>,
        service: &Service,
        grants: &[Arc<Grant>],
    ) -> Option<Box<CredentialHandle>> {
        let widens =
            |it: &Arc<Grant>| matches!(it.permission, Permission::Repo(_)) && !it.is_standing();
        grants.iter().any(widens).then(|| Box::new(self.new_slot(vault, service, grants)))
    }

    fn new_slot(
        &self,
        vault: &Arc<Vault>,
        service: &Service,
        using: &[Arc<Grant>],
    ) -> CredentialHandle {
        let repos = self.permissions.repo_lists(using);
        vault.slot(service, &self.record, &self.own, repos.as_deref())
    }

    /// Makes the placeholders of the tokens that a service issues to this session.
    pub fn issued_key<'a>(&self, of: &'a ServiceCredential) -> &'a IssuedKey {
        of.issued_key.get_or_init(|| self.key.issued_key(&self.record, &of.service.name))
    }

    /// The token that `credential` stands for, if it is such a placeholder.
    pub fn issued_token(&self, service: &Arc<Service>, credential: &[u8]) -> Option<Secret> {
        if !service.issues_tokens || !IssuedKey::is_claimed(credential) {
            return None;
        }
        self.issued_key(&self.credential(service)).token(credential)
    }

    /// Ties presigned URLs to this session.
    pub fn binding(&self, service: &Service) -> [u8; 32] {
        self.key.binding(&self.record, &service.name)
    }

    pub fn budget(&self) -> Option<Usd> {
        EffectiveLimits::of(&self.record, Some(&self.permissions.profile)).budget
    }

    pub fn evaluate(&self, intent: &Intent, is_usable: &dyn Fn(&Grant) -> bool) -> Verdict {
        self.permissions.evaluate_among(intent, self.is_capped(), is_usable)
    }

    pub fn is_capped(&self) -> bool {
        self.budget().is_some() || self.record.pool.is_some()
    }
}

impl ServiceCredential {
    /// Checks the placeholder where it is a database's password.
    pub fn scram(&self) -> &scram::Verifier {
        let accepted = self.service.fixed_placeholder.iter().chain([&self.placeholder]);
        self.scram.get_or_init(|| scram::Verifier::new(accepted))
    }

    pub fn is(&self, credential: &[u8]) -> bool {
        let fixed = self.service.fixed_placeholder.as_ref();
        credential == self.placeholder.as_bytes()
            || fixed.is_some_and(|fixed| credential == fixed.as_bytes())
    }
}

/// The tighter of what a session asked for and what its profile allows now.
pub(super) struct EffectiveLimits {
    pub budget: Option<Usd>,
    pub idle_timeout: Option<Duration>,
    pub deadline: Option<Time>,
}

impl EffectiveLimits {
    pub fn of(record: &SessionRecord, profile: Option<&Profile>) -> Self {
        let Some(profile) = profile else {
            let SessionRecord { budget, idle_timeout, deadline, .. } = *record;
            return Self { budget, idle_timeout, deadline };
        };
        Self {
            budget: lower(record.budget.or(profile.budget), profile.max_budget),
            idle_timeout: lower(record.idle_timeout, profile.idle_timeout)
                .filter(|_| record.watcher.is_none()),
            deadline: lower(record.deadline, profile.max_lifetime.map(|l| record.created_at + l)),
        }
    }

    pub fn expiry(&self, last_active: Time) -> Option<Time> {
        lower(self.deadline, self.idle_timeout.map(|idle| last_active + idle))
    }
}

fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}
