//! A session's grants. They are part of its record, so every node gets them from the feed.

use std::sync::Arc;

use super::error::StoreError;
use super::handle::Store;
use super::rows::{Stored, state_of};
use super::transaction::{RowKey, Transaction};
use crate::domain::{
    Actor, Change, Grant, GrantId, SessionId, SessionRecord, SessionState, Subject,
};

/// What came of taking one use from each of some grants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TakenUses {
    /// Those that had none to give. If there are any, nothing was taken.
    pub lacking: Vec<GrantId>,
    /// Of the session's record.
    pub version: u64,
}

impl Store {
    /// Also says whether this call added it, rather than repeating one that did.
    pub async fn add_grant(
        &self,
        session: &SessionId,
        grant: Grant,
        actor: &Actor,
    ) -> Result<(Stored, bool), StoreError> {
        let actor = actor.clone();
        self.change_grants(session, move |transaction, stored| {
            let mut grants = stored.record.grants.iter();
            match grants.find(|old| old.id == grant.id && !old.has_expired(transaction.now)) {
                None => {
                    Ok((transaction.add_grant(&stored.record.id, grant.clone(), &actor)?, true))
                }
                Some(old) if old.is_repeated_by(&grant) => Ok((stored, false)),
                Some(old) => Err(StoreError::Conflict(format!(
                    "the grant {} exists, and was made with other settings",
                    old.id
                ))),
            }
        })
        .await
    }

    /// Gives the grant as it was, if there was one.
    pub async fn revoke_grant(
        &self,
        actor: &Actor,
        session: &SessionId,
        id: &GrantId,
    ) -> Result<(Stored, Option<Arc<Grant>>), StoreError> {
        let (actor, id) = (actor.clone(), id.clone());
        self.change_grants(session, move |transaction, mut stored| {
            let grants = &mut stored.record.grants;
            let is_it = |it: &Arc<Grant>| it.id == id && !it.has_expired(transaction.now);
            let Some(grant) = grants.iter().position(is_it).map(|at| grants.remove(at)) else {
                return Ok((stored, None));
            };
            let change = Change::GrantRevoked((&*grant).into());
            transaction.emit(&actor, Subject::session(&stored.record), change);
            Ok((transaction.put(stored.record), Some(grant)))
        })
        .await
    }

    /// Takes a use of each, or of none.
    pub async fn take_uses(
        &self,
        session: &SessionId,
        ids: Vec<GrantId>,
    ) -> Result<TakenUses, StoreError> {
        self.change_grants(session, move |transaction, Stored { mut record, version, .. }| {
            let has_use = |id: &GrantId| {
                let grant = record.grants.iter().find(|it| it.id == *id);
                grant.is_some_and(|it| !it.is_used_up() && !it.has_expired(transaction.now))
            };
            let lacking = Vec::from_iter(ids.iter().filter(|id| !has_use(id)).cloned());
            if !lacking.is_empty() {
                return Ok(TakenUses { lacking, version });
            }
            each_of(&mut record, &ids).for_each(|grant| grant.used += 1);
            Ok(TakenUses { lacking, version: transaction.put(record).version })
        })
        .await
    }

    /// For a request that took them, and of which nothing was sent.
    pub async fn return_uses(
        &self,
        session: &SessionId,
        ids: Vec<GrantId>,
    ) -> Result<Stored, StoreError> {
        self.change_grants(session, move |transaction, Stored { mut record, .. }| {
            // An approval has been closed as used, so its grant stays so.
            let unbound = each_of(&mut record, &ids).filter(|it| it.digest.is_none());
            unbound.for_each(|it| it.used = it.used.saturating_sub(1));
            Ok(transaction.put(record))
        })
        .await
    }

    async fn change_grants<T: Send + 'static>(
        &self,
        session: &SessionId,
        change: impl Fn(&mut Transaction, Stored) -> Result<T, StoreError> + Send + Sync + 'static,
    ) -> Result<T, StoreError> {
        let id = session.clone();
        let job = move |transaction: &mut Transaction| {
            let stored = transaction.active_session(&id)?.clone();
            change(transaction, stored)
        };
        self.queue.write(vec![RowKey::Session(session.clone())], job).await
    }
}

impl Transaction {
    pub fn add_grant(
        &mut self,
        session: &SessionId,
        grant: Grant,
        actor: &Actor,
    ) -> Result<Stored, StoreError> {
        let mut record = self.active_session(session)?.record.clone();
        record.add_grant(grant, self.now).map_err(|why| StoreError::Conflict(why.0))?;
        self.emit_grants(&record, &record.grants[record.grants.len() - 1..], actor);
        Ok(self.put(record))
    }

    pub(super) fn emit_grants(
        &mut self,
        record: &SessionRecord,
        new: &[Arc<Grant>],
        actor: &Actor,
    ) {
        for grant in new {
            self.emit(actor, Subject::session(record), Change::GrantAdded((&**grant).into()));
        }
    }

    pub(super) fn active_session(&self, id: &SessionId) -> Result<&Stored, StoreError> {
        let stored = self.session(id).ok_or(StoreError::NotFound)?;
        match state_of(&stored.record, self.now) {
            SessionState::Active => Ok(stored),
            state => Err(StoreError::Conflict(format!("session {id} has {}", state.as_str()))),
        }
    }
}

fn each_of<'a>(
    record: &'a mut SessionRecord,
    ids: &[GrantId],
) -> impl Iterator<Item = &'a mut Grant> {
    record.grants.iter_mut().filter(|grant| ids.contains(&grant.id)).map(Arc::make_mut)
}
