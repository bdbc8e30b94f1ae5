//! A session's life: made, changed, expired, resumed, ended.

use std::collections::BTreeMap;

use super::error::StoreError;
use super::handle::Store;
use super::rows::{Stored, state_of};
use super::transaction::{RowKey, Transaction};
use super::{labels, thresholds};
use crate::domain::{
    Actor, Change, Sealed, Segment, SessionFilter, SessionId, SessionRecord, SessionSettings,
    SessionState, Subject, Time, Traffic,
};

/// Labels and networks are indexed, and PostgreSQL takes about 2,700 bytes in an index entry.
const MAX_NAME: usize = 256;
const MAX_LABEL_VALUE: usize = 1024;
/// The most sessions that one transaction ends or expires.
const SESSIONS_PER_BATCH: usize = 2_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Created {
    New(Stored),
    /// An expired id, with the new record and the old usage.
    Resumed(Stored),
    /// The call had been made before.
    Same(Stored),
}

impl Created {
    pub fn into_stored(self) -> Stored {
        let (Self::New(stored) | Self::Resumed(stored) | Self::Same(stored)) = self;
        stored
    }
}

/// What a watcher now reports of a sandbox whose session may be out of date.
#[derive(Clone)]
pub struct Withdrawal {
    pub new: SessionRecord,
    pub is_gone: bool,
}

impl Store {
    pub async fn create_session(
        &self,
        record: SessionRecord,
        actor: &Actor,
    ) -> Result<Created, StoreError> {
        self.create_session_as(record, actor, false).await
    }

    /// A caller that is confined to the record's pool neither resumes another pool's session nor
    /// learns its state.
    pub async fn create_session_as(
        &self,
        record: SessionRecord,
        actor: &Actor,
        is_confined: bool,
    ) -> Result<Created, StoreError> {
        check_lengths(&record)?;
        let actor = actor.clone();
        let mut keys = vec![RowKey::Session(record.id.clone()), RowKey::Retired(record.id.clone())];
        keys.extend(record.pool.clone().map(RowKey::Pool));
        keys.extend(record.sources.iter().map(|at| RowKey::Source(record.network.clone(), *at)));
        let start = move |transaction: &mut Transaction| {
            let id = &record.id;
            let is_foreign = transaction.retired.contains(id)
                || transaction.session(id).is_some_and(|old| old.record.pool != record.pool);
            if is_confined && is_foreign {
                return Err(StoreError::Conflict(format!("the id {id} is taken")));
            }
            create(transaction, &record, &actor)
        };
        self.queue.write(keys, start).await
    }

    /// `change` runs inside the transaction, and again if that has to be repeated.
    pub async fn update_session(
        &self,
        id: &SessionId,
        actor: &Actor,
        change: impl Fn(&mut SessionRecord) + Send + Sync + 'static,
    ) -> Result<Stored, StoreError> {
        let (id, actor) = (id.clone(), actor.clone());
        let keys = vec![RowKey::Session(id.clone())];
        self.queue.write(keys, move |transaction| update(transaction, &id, &actor, &change)).await
    }

    /// For a change that is no event, as it leaves an active session's meaning as it is.
    pub async fn rewrite_session(
        &self,
        id: SessionId,
        change: impl Fn(&mut SessionRecord) + Send + 'static,
    ) -> Result<(), StoreError> {
        let keys = vec![RowKey::Session(id.clone())];
        let rewrite = move |transaction: &mut Transaction| {
            let record = transaction.session(&id).map(|stored| stored.record.clone());
            if let Some(mut record) = record.filter(|it| it.state == SessionState::Active) {
                change(&mut record);
                transaction.put(record);
            }
            Ok(())
        };
        self.queue.write(keys, rewrite).await
    }

    pub async fn end_session(&self, id: &SessionId, actor: &Actor) -> Result<Stored, StoreError> {
        let (id, actor) = (id.clone(), actor.clone());
        let keys = vec![RowKey::Session(id.clone())];
        let end = move |transaction: &mut Transaction| {
            set_state(transaction, &id, SessionState::Ended, &actor);
            transaction.session(&id).cloned().ok_or(StoreError::NotFound)
        };
        self.queue.write(keys, end).await
    }

    /// Ends the active and expired sessions that match, and says how many there were.
    pub async fn end_sessions(
        &self,
        filter: SessionFilter,
        actor: &Actor,
    ) -> Result<u64, StoreError> {
        let (mut ended, mut after) = (0, None);
        loop {
            let ids = self.ids_not_ended(&filter, after, SESSIONS_PER_BATCH).await?;
            after = ids.last().cloned();
            if after.is_none() {
                return Ok(ended);
            }
            let (keys, actor) = (ids.iter().cloned().map(RowKey::Session).collect(), actor.clone());
            let end = move |transaction: &mut Transaction| {
                let end = |id: &&SessionId| set_state(transaction, id, SessionState::Ended, &actor);
                Ok(ids.iter().filter(end).count() as u64)
            };
            ended += self.queue.write(keys, end).await?;
        }
    }

    /// Expires each that is past its deadline, or that no node has seen active after the given time.
    pub async fn expire(&self, due: Vec<(SessionId, Time)>) -> Result<(), StoreError> {
        for due in due.chunks(SESSIONS_PER_BATCH).map(<[_]>::to_vec) {
            let keys = due.iter().map(|(id, _)| RowKey::Session(id.clone())).collect();
            let expire = move |transaction: &mut Transaction| {
                for (id, idle_since) in &due {
                    let is_due = |stored: &Stored| {
                        stored.last_active <= *idle_since
                            || state_of(&stored.record, transaction.now) == SessionState::Expired
                    };
                    if transaction.session(id).is_some_and(is_due) {
                        set_state(transaction, id, SessionState::Expired, &Actor::System);
                    }
                }
                Ok(())
            };
            self.queue.write(keys, expire).await?;
        }
        Ok(())
    }

    /// Ends the sessions of sandboxes that are gone, and expires those that differ from their new record.
    /// What another node has reported since stands.
    pub async fn withdraw(
        &self,
        changes: Vec<Withdrawal>,
        actor: &Actor,
    ) -> Result<(), StoreError> {
        for changes in changes.chunks(SESSIONS_PER_BATCH).map(<[_]>::to_vec) {
            let keys = changes.iter().map(|it| RowKey::Session(it.new.id.clone())).collect();
            let actor = actor.clone();
            let write = move |transaction: &mut Transaction| {
                changes.iter().for_each(|change| withdraw(transaction, change, &actor));
                Ok(())
            };
            self.queue.write(keys, write).await?;
        }
        Ok(())
    }

    /// Takes what each session has used since the last call, and when it was last active. An error
    /// means that it is not written yet: the store keeps it and goes on trying, so never send it again.
    pub async fn add_traffic(
        &self,
        batch: Vec<(SessionId, Traffic, Time)>,
    ) -> Result<(), StoreError> {
        self.queue.add_traffic(batch).await
    }
}

fn withdraw(
    transaction: &mut Transaction,
    Withdrawal { new, is_gone }: &Withdrawal,
    actor: &Actor,
) {
    let old = transaction.session(&new.id).map(|stored| stored.record.clone());
    let Some(old) = old.filter(|old| old.has_same_watcher(new) && !old.overrules(new)) else {
        return;
    };
    let number = |record: &SessionRecord| record.report_version.map(|it| it.number);
    // An older report may have missed the sandbox, and an end cannot be undone.
    if *is_gone && number(&old) <= number(new) {
        set_state(transaction, &new.id, SessionState::Ended, actor);
    } else if old.state == SessionState::Active && old.request_digest != new.request_digest {
        transaction.put(SessionRecord { report_version: new.report_version, ..old });
        set_state(transaction, &new.id, SessionState::Expired, &Actor::System);
    }
}

fn check_lengths(record: &SessionRecord) -> Result<(), StoreError> {
    let mut names = record.labels.keys().chain([&record.network]);
    if names.any(|name| name.len() > MAX_NAME || name.contains('\0')) {
        return Err(StoreError::Invalid(format!(
            "the name of a label or a network is at most {MAX_NAME} bytes, with no NUL"
        )));
    }
    if record.labels.values().any(|value| value.len() > MAX_LABEL_VALUE || value.contains('\0')) {
        return Err(StoreError::Invalid(format!(
            "a label's value is at most {MAX_LABEL_VALUE} bytes, with no NUL"
        )));
    }
    Ok(())
}

fn create(
    transaction: &mut Transaction,
    record: &SessionRecord,
    actor: &Actor,
) -> Result<Created, StoreError> {
    let id = &record.id;
    let existing = transaction.session(id).map(|old| (state_of(&old.record, transaction.now), old));
    let past_labels = match existing {
        None if !transaction.retired.contains(id) => None,
        Some((SessionState::Expired, old)) if old.record.overrules(record) => {
            return Err(StoreError::Conflict(format!("a later report has expired session {id}")));
        }
        Some((SessionState::Expired, old)) => Some(old.record.labels.clone()),
        Some((SessionState::Active, old)) if old.record.request_digest == record.request_digest => {
            let same = old.clone();
            // The response gives the credentials again, except to a watcher.
            if record.watcher.is_none() {
                transaction.emit(actor, Subject::session(record), Change::CredentialsRead {});
            }
            return Ok(Created::Same(same));
        }
        Some((SessionState::Active, _)) => {
            return Err(StoreError::Conflict(format!(
                "session {id} is active, and was made with other settings"
            )));
        }
        None | Some((SessionState::Ended, _)) => {
            return Err(StoreError::Conflict(format!(
                "session {id} was ended, and its id cannot be used again"
            )));
        }
    };
    if let Some(pool) = record.pool.as_ref().filter(|pool| transaction.pool(pool).is_none()) {
        return Err(StoreError::Invalid(format!(
            "there is no pool {pool}: make it with PUT /v1/pools/{pool}"
        )));
    }
    for displaced in displaced_by(transaction, record)? {
        set_state(transaction, &displaced, SessionState::Expired, actor);
    }
    let Some(past_labels) = past_labels else {
        transaction.emit(actor, Subject::session(record), Change::SessionCreated(record.into()));
        transaction.emit_grants(record, &record.grants, actor);
        emit_secrets(transaction, actor, &BTreeMap::new(), record);
        return Ok(Created::New(transaction.start(record.clone())));
    };
    // It may be past its deadline with no node having said so.
    set_state(transaction, id, SessionState::Expired, &Actor::System);
    labels::keep_past(transaction, &past_labels, record);
    transaction.emit(actor, Subject::session(record), Change::SessionResumed(record.into()));
    transaction.emit_grants(record, &record.grants, actor);
    emit_secrets(transaction, actor, &BTreeMap::new(), record);
    Ok(Created::Resumed(transaction.start(record.clone())))
}

/// The sessions that give up their address to this one.
fn displaced_by(
    transaction: &Transaction,
    record: &SessionRecord,
) -> Result<Vec<SessionId>, StoreError> {
    let mut displaced = Vec::new();
    for address in &record.sources {
        let session_at = transaction.session_at(&record.network, *address);
        let Some(other) = session_at.filter(|other| other.id != record.id) else { continue };
        match state_of(other, transaction.now) {
            SessionState::Active if record.implicit || !other.implicit => {
                return Err(StoreError::Conflict(format!(
                    "the source {address} is in use by session {}",
                    other.id
                )));
            }
            SessionState::Ended if record.implicit => {
                return Err(StoreError::Conflict(format!(
                    "the session at {address} was ended, and only the API can give it another"
                )));
            }
            _ => displaced.push(other.id.clone()),
        }
    }
    Ok(displaced)
}

pub(super) fn update(
    transaction: &mut Transaction,
    id: &SessionId,
    actor: &Actor,
    change: impl Fn(&mut SessionRecord),
) -> Result<Stored, StoreError> {
    let old = &transaction.active_session(id)?.record;
    let mut new = old.clone();
    change(&mut new);
    if (&new.id, &new.network, &new.sources, &new.labels, &new.pool)
        != (&old.id, &old.network, &old.sources, &old.labels, &old.pool)
    {
        return Err(StoreError::Invalid(
            "a session's id, sources, labels and pool cannot be changed".into(),
        ));
    }
    let old_secrets = old.secrets.clone();
    let (before, after) = (SessionSettings::from(old), SessionSettings::from(&new));
    let new_budget = new.budget.filter(|_| new.budget != old.budget);
    if let Some(old_token_until) =
        new.old_token_until.filter(|_| new.token_generation != old.token_generation)
    {
        transaction.emit(actor, Subject::session(&new), Change::TokenRotated { old_token_until });
    }
    if before != after {
        let change = Change::SessionChanged { old: before.into(), new: after.into() };
        transaction.emit(actor, Subject::session(&new), change);
    }
    emit_secrets(transaction, actor, &old_secrets, &new);
    if new_budget.is_some() {
        thresholds::set_session_budget(transaction, id, new_budget);
        thresholds::check_session(transaction, actor, id, false);
    }
    Ok(transaction.put(new))
}

fn emit_secrets(
    transaction: &mut Transaction,
    actor: &Actor,
    old: &BTreeMap<Segment, Sealed>,
    record: &SessionRecord,
) {
    let new = &record.secrets;
    if old != new {
        let set = new.keys().filter(|name| old.get(*name) != new.get(*name)).cloned().collect();
        let removed = old.keys().filter(|name| !new.contains_key(*name)).cloned().collect();
        transaction.emit(actor, Subject::session(record), Change::SecretsChanged { set, removed });
    }
}

/// Erases its secrets, and says whether that changed anything. An ended session stays ended.
fn set_state(
    transaction: &mut Transaction,
    id: &SessionId,
    state: SessionState,
    actor: &Actor,
) -> bool {
    let record = transaction.session(id).map(|stored| &stored.record);
    let Some(record) = record.filter(|old| ![state, SessionState::Ended].contains(&old.state))
    else {
        return false;
    };
    let record = SessionRecord { state, secrets: BTreeMap::new(), ..record.clone() };
    let Stored { record, usage, .. } = transaction.put(record);
    let change = match state {
        SessionState::Ended => Change::SessionEnded { cost_usd: usage.cost_usd },
        _ => Change::SessionExpired { cost_usd: usage.cost_usd },
    };
    transaction.emit(actor, Subject::session(&record), change);
    true
}
