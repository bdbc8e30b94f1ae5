//! What the admin API does to sessions. Each call returns once it is durable and in force here.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::grants::{NewGrant, add_checked};
use super::secrets::{self, SecretChanges};
use super::snapshot::EffectiveLimits;
use super::{Session, SessionSnapshot, Sessions};
use crate::domain::{
    Actor, Auth, Invalid, Permission, Seed, Segment, SessionFilter, SessionId, SessionRecord,
    SessionState, Time, Usd, VarValue, Vars, sha256_hex,
};
use crate::policy::{Permissions, Policy};
use crate::store::{Created, StoreError, Stored};

const MAX_SOURCES: usize = 64;
/// Of `vars`, of `labels` and of `services`.
const MAX_ENTRIES: usize = 256;

#[derive(Debug, Clone, Default, serde::Serialize)]
pub struct NewSession {
    pub profile: String,
    pub id: Option<SessionId>,
    pub sources: Vec<IpAddr>,
    /// Without one, this node's.
    pub network: Option<String>,
    pub vars: Vars,
    pub labels: BTreeMap<String, String>,
    pub services: Option<Vec<String>>,
    /// Each becomes a grant.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub permissions: Vec<Permission>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub capture: bool,
    pub budget: Option<Usd>,
    pub pool: Option<Segment>,
    /// The caller may know of no session outside `pool`.
    #[serde(skip)]
    pub is_confined: bool,
    pub idle_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    #[serde(skip)]
    pub secrets: SecretChanges,
}

#[derive(Debug, Clone, Default)]
pub struct Update {
    pub profile: Option<String>,
    pub budget: Option<Usd>,
    pub capture: Option<bool>,
    pub secrets: SecretChanges,
}

impl Sessions {
    /// Also says whether this call started it, rather than repeating one that did.
    pub async fn create(
        &self,
        mut new: NewSession,
        actor: &Actor,
    ) -> Result<(Arc<SessionSnapshot>, bool), StoreError> {
        let is_confined = new.is_confined;
        let grants = new.permissions.iter().cloned().map(Into::into).collect();
        let secrets = std::mem::take(&mut new.secrets);
        secrets.check(&self.policy()).map_err(invalid)?;
        let mut record = new.into_record(&self.network);
        self.give_secrets(&mut record, &secrets);
        self.start(record, grants, actor, is_confined).await
    }

    pub(super) async fn start(
        &self,
        mut record: SessionRecord,
        grants: Vec<NewGrant>,
        actor: &Actor,
        is_confined: bool,
    ) -> Result<(Arc<SessionSnapshot>, bool), StoreError> {
        let policy = self.policy();
        check(&record, &policy).map_err(invalid)?;
        policy.check_vars(&record.vars).map_err(invalid)?;
        if let (Some(services), Some(profile)) = (&record.services, policy.profile(&record.profile))
        {
            policy.check_narrowing(profile, services).map_err(invalid)?;
        }
        add_checked(&mut record, &policy, actor, grants)?;
        let created = self.store.create_session_as(record, actor, is_confined).await?;
        let is_new = !matches!(created, Created::Same(_));
        Ok((self.in_force(created.into_stored()).await?, is_new))
    }

    /// Its usage is up to date with this node's traffic.
    pub async fn get(&self, id: &SessionId) -> Result<Stored, StoreError> {
        let mut sessions = Vec::from_iter(self.session(id.as_str()));
        sessions.extend(self.leaving.lock().iter().filter(|it| it.record().id == *id).cloned());
        self.report(&sessions, false).await;
        self.store.session(id).await?.ok_or(StoreError::NotFound)
    }

    /// The snapshot of an active session, which another node may have made a moment ago.
    pub async fn current(&self, id: &SessionId) -> Result<Arc<SessionSnapshot>, StoreError> {
        self.in_force(self.store.session(id).await?.ok_or(StoreError::NotFound)?).await
    }

    /// Like [`Self::get`], for a sandbox, which must not be able to cause writes.
    pub async fn peek(&self, session: &Session) -> Result<Stored, StoreError> {
        let stored = self.store.session(&session.record().id).await?;
        let mut stored = stored.ok_or(StoreError::NotFound)?;
        stored.usage.traffic += session.unreported(false);
        Ok(stored)
    }

    pub async fn update(
        &self,
        id: &SessionId,
        update: Update,
        actor: &Actor,
    ) -> Result<Arc<SessionSnapshot>, StoreError> {
        update.secrets.check(&self.policy()).map_err(invalid)?;
        let keys = self.sealing.clone();
        let change = move |record: &mut SessionRecord| {
            update.secrets.apply(record, &keys);
            if let Some(profile) = &update.profile {
                record.profile.clone_from(profile);
            }
            record.capture = update.capture.unwrap_or(record.capture);
            record.budget = update.budget.or(record.budget);
        };
        let old = self.store.session(id).await?.ok_or(StoreError::NotFound)?.record;
        let mut new = old.clone();
        change(&mut new);
        // An existing budget over the new profile's maximum is capped by it, not refused.
        new.budget = new.budget.filter(|_| new.budget != old.budget);
        check(&new, &self.policy()).map_err(invalid)?;
        self.in_force(self.store.update_session(id, actor, change).await?).await
    }

    /// The old token is honoured for `grace` more.
    pub async fn rotate(
        &self,
        id: &SessionId,
        grace: Duration,
        actor: &Actor,
    ) -> Result<Arc<SessionSnapshot>, StoreError> {
        let until = Time::now() + grace;
        let rotate = move |record: &mut SessionRecord| {
            record.token_generation += 1;
            record.old_token_until = Some(until);
        };
        self.in_force(self.store.update_session(id, actor, rotate).await?).await
    }

    pub async fn keepalive(&self, id: &SessionId) -> Result<Stored, StoreError> {
        if self.session(id.as_str()).is_none() {
            self.refresh().await?;
        }
        self.report(self.session(id.as_str()).as_slice(), true).await;
        let stored = self.store.session(id).await?.ok_or(StoreError::NotFound)?;
        match stored.record.state {
            SessionState::Active => Ok(stored),
            state => Err(StoreError::Conflict(format!("session {id} has {}", state.as_str()))),
        }
    }

    pub async fn end(&self, id: &SessionId, actor: &Actor) -> Result<Stored, StoreError> {
        self.catch_up(self.store.end_session(id, actor).await?.version).await?;
        self.get(id).await
    }

    pub async fn end_matching(
        &self,
        filter: SessionFilter,
        actor: &Actor,
    ) -> Result<u64, StoreError> {
        let ended = self.store.end_sessions(filter, actor).await;
        self.refresh().await.and(ended)
    }

    pub fn budget(&self, record: &SessionRecord) -> Option<Usd> {
        self.terms(record).budget
    }

    pub fn is_captured(&self, record: &SessionRecord) -> bool {
        record.capture || self.policy().profile(&record.profile).is_some_and(|it| it.is_captured())
    }

    /// When it will expire if it stays idle from `last_active` on.
    pub fn expires_at(&self, record: &SessionRecord, last_active: Time) -> Option<Time> {
        self.terms(record).expiry(last_active)
    }

    fn terms(&self, record: &SessionRecord) -> EffectiveLimits {
        EffectiveLimits::of(
            record,
            self.policy().profile(&record.profile).map(|profile| &**profile),
        )
    }

    async fn in_force(&self, stored: Stored) -> Result<Arc<SessionSnapshot>, StoreError> {
        self.catch_up(stored.version).await?;
        let id = &stored.record.id;
        let over = || StoreError::Conflict(format!("session {id} is over, or its profile is gone"));
        self.snapshot(id.as_str()).ok_or_else(over)
    }
}

impl NewSession {
    pub(super) fn into_record(mut self, own_network: &str) -> SessionRecord {
        self.sources = self.sources.iter().map(IpAddr::to_canonical).collect();
        self.sources.sort_unstable();
        self.sources.dedup();
        let created_at = Time::now();
        SessionRecord {
            request_digest: sha256_hex(serde_json::to_vec(&self).unwrap_or_default()),
            id: self.id.unwrap_or_else(|| Segment::random("s-")),
            profile: self.profile,
            state: SessionState::Active,
            network: self.network.unwrap_or_else(|| own_network.to_owned()),
            sources: self.sources,
            implicit: false,
            watcher: None,
            report_version: None,
            vars: self.vars,
            labels: self.labels,
            services: self.services,
            grants: Vec::new(),
            approvals: Vec::new(),
            capture: self.capture,
            budget: self.budget,
            pool: self.pool,
            idle_timeout: self.idle_timeout,
            created_at,
            deadline: self.max_lifetime.map(|lifetime| created_at + lifetime),
            seed: Seed::random(),
            secrets: BTreeMap::new(),
            token_generation: 0,
            old_token_until: None,
        }
    }
}

fn check(record: &SessionRecord, policy: &Arc<Policy>) -> Result<(), Invalid> {
    let services = record.services.as_ref().map_or(0, Vec::len);
    secrets::check_size(record)?;
    if record.sources.len() > MAX_SOURCES {
        return Err(Invalid(format!("a session has at most {MAX_SOURCES} sources")));
    }
    if services.max(record.vars.len()).max(record.labels.len()) > MAX_ENTRIES {
        return Err(Invalid(format!(
            "`vars`, `labels` and `services` take {MAX_ENTRIES} entries each"
        )));
    }
    let Some(permissions) = policy.permissions(record, Time::now()) else {
        let known: Vec<&str> = policy.profiles().map(|profile| &*profile.name).take(20).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Invalid(format!(
            "there is no profile {:?}; the config has {known}",
            record.profile
        )));
    };
    if let (Some(budget), Some(most)) = (record.budget, permissions.profile.max_budget)
        && budget > most
    {
        return Err(Invalid(format!(
            "the budget is above the profile's `max_budget_usd` of {most}"
        )));
    }
    check_secrets(record, &permissions)
}

/// Whether the session has the `vars` that the secrets of its services need.
pub(super) fn check_secrets(
    record: &SessionRecord,
    permissions: &Permissions,
) -> Result<(), Invalid> {
    for service in permissions.services() {
        if let Some((_, account)) = service.auth.as_ref().and_then(Auth::login) {
            (account.fill(&record.id, &record.vars).and_then(|it| it.parse::<VarValue>()))
                .map_err(|why| Invalid(format!("the account of `{}`: {why}", service.name)))?;
        }
        if let Some(postgres) = service.kind.postgres() {
            (postgres.login(&record.id, &record.vars))
                .map_err(|why| Invalid(format!("the login of `{}`: {why}", service.name)))?;
        }
        for secret in service.auth.iter().flat_map(Auth::secrets) {
            (secret.fill(&record.id, &record.vars))
                .map_err(|why| Invalid(format!("the secret of `{}`: {why}", service.name)))?;
        }
    }
    Ok(())
}

fn invalid(why: Invalid) -> StoreError {
    StoreError::Invalid(why.0)
}
