//! Adding, revoking and using a session's grants. Each call returns once it is durable and in force here.

use std::sync::Arc;
use std::time::Duration;

use super::Sessions;
use super::manage::check_secrets;
use crate::domain::{
    Actor, Grant, GrantId, MAX_GRANTS, Permission, SessionId, SessionRecord, Time,
};
use crate::policy::{GrantError, Policy};
use crate::store::StoreError;

#[derive(Debug, Clone)]
pub struct NewGrant {
    /// With one, the call is safe to repeat.
    pub id: Option<GrantId>,
    pub permission: Permission,
    pub expires_in: Option<Duration>,
    pub uses: Option<u32>,
}

impl Sessions {
    /// Also says whether this call added it, rather than repeating one that did.
    pub async fn grant(
        &self,
        actor: &Actor,
        session: &SessionId,
        new: NewGrant,
    ) -> Result<(Arc<Grant>, bool), StoreError> {
        let (snapshot, policy) = (self.current(session).await?, self.policy());
        let mut record = SessionRecord { grants: Vec::new(), ..(*snapshot.record).clone() };
        add_checked(&mut record, &policy, actor, vec![new])?;
        let grant = record.grants.remove(0);
        let (stored, is_new) = self.store.add_grant(session, Grant::clone(&grant), actor).await?;
        self.catch_up(stored.version).await?;
        let first = stored.record.grants.into_iter().find(|it| it.id == grant.id);
        Ok((first.unwrap_or(grant), is_new))
    }

    /// `None` if the session has no such grant.
    pub async fn revoke_grant(
        &self,
        actor: &Actor,
        session: &SessionId,
        id: &GrantId,
    ) -> Result<Option<Arc<Grant>>, StoreError> {
        let (stored, grant) = self.store.revoke_grant(actor, session, id).await?;
        self.catch_up(stored.version).await?;
        Ok(grant)
    }

    /// Takes a use of each. Otherwise it takes none, and gives those that had none left.
    pub async fn take_uses(
        &self,
        session: &SessionId,
        ids: Vec<GrantId>,
    ) -> Result<Vec<GrantId>, StoreError> {
        let taken = self.store.take_uses(session, ids).await?;
        // The store has decided. A snapshot that lags only sends the next request there too.
        let _ = self.catch_up(taken.version).await;
        Ok(taken.lacking)
    }

    /// If that fails, the uses are lost, which allows less and not more.
    pub async fn return_uses(&self, session: &SessionId, ids: Vec<GrantId>) {
        if let Ok(stored) = self.store.return_uses(session, ids).await {
            let _ = self.catch_up(stored.version).await;
        }
    }
}

impl From<Permission> for NewGrant {
    fn from(permission: Permission) -> Self {
        Self { id: None, permission, expires_in: None, uses: None }
    }
}

/// Adds them to a record that is not stored yet, if each lies under the ceiling.
pub(super) fn add_checked(
    record: &mut SessionRecord,
    policy: &Arc<Policy>,
    actor: &Actor,
    new: Vec<NewGrant>,
) -> Result<(), StoreError> {
    if new.is_empty() {
        return Ok(());
    }
    if new.len() > MAX_GRANTS {
        return Err(StoreError::Invalid(format!("a session has at most {MAX_GRANTS} grants")));
    }
    let now = Time::now();
    let gone = || StoreError::Conflict(format!("the profile {:?} is gone", record.profile));
    let permissions = policy.permissions(record, now).ok_or_else(gone)?;
    let under = permissions.profile.basis_of_api();
    for NewGrant { id, permission, expires_in, uses } in new {
        permissions.check_grant(&permission, under).map_err(|why| match why {
            GrantError::Malformed(why) => StoreError::Invalid(why),
            GrantError::AboveCeiling(why) => StoreError::Forbidden(why),
        })?;
        let plain = Grant::new(permission, under, actor);
        let expires_at = expires_in.map(|span| plain.created_at + span);
        let id = id.unwrap_or_else(|| plain.id.clone());
        record.grants.push(Arc::new(Grant { id, expires_at, uses, ..plain }));
    }
    let granted = permissions.with_grants(&record.grants, now);
    check_secrets(record, &granted).map_err(|why| StoreError::Invalid(why.0))
}
