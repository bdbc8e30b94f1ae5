//! Who is calling, and which sessions and pools they may see.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::input::path_names;
use super::{Admin, Problem};
use crate::domain::{Actor, Role, Segment, SessionId, SessionRecord, Time, TokenScope};
use crate::session::NewSession;
use crate::store::StoreError;

#[derive(Clone)]
pub struct Caller {
    pub actor: Actor,
    pub role: Role,
    pub scope: TokenScope,
    pub expires_at: Option<Time>,
}

/// The session that the path names. One of a pool that the caller cannot see does not exist.
pub struct VisibleSession(pub SessionId);

impl Caller {
    /// The pool that its token is held to.
    pub fn pool(&self) -> Option<&Segment> {
        self.scope.pool.as_ref()
    }

    /// Whether it may see what belongs to this pool, or to none.
    pub fn sees(&self, pool: Option<&Segment>) -> bool {
        self.pool().is_none() || self.pool() == pool
    }

    /// The pool that a call is about, given the one that it names.
    pub fn pool_filter(&self, named: Option<Segment>) -> Result<Option<Segment>, Problem> {
        match (self.pool(), named) {
            (None, named) => Ok(named),
            (Some(own), Some(named)) if *own != named => {
                Err(Problem::forbidden(format!("this token is held to the pool {own}")))
            }
            (Some(own), _) => Ok(Some(own.clone())),
        }
    }

    /// Gives a new session the token's pool and vars, and refuses what is outside its scope.
    pub fn limit(&self, new: &mut NewSession) -> Result<(), Problem> {
        new.pool = self.pool_filter(new.pool.take())?;
        new.is_confined = self.pool().is_some();
        if new.is_confined && !new.sources.is_empty() {
            // It would take the traffic of whatever sandbox has that address.
            return Err(Problem::forbidden("a token that is held to a pool cannot set `source`"));
        }
        if self.pool().is_some() && new.id.as_ref().is_some_and(|id| id.as_str().starts_with("ip-"))
        {
            // Once it was ended, the sandbox at that address could get no session.
            return Err(Problem::forbidden("ids that start with `ip-` are kept for addresses"));
        }
        self.scope.check_profile(&new.profile).map_err(Problem::forbidden)?;
        self.scope.check_vars(&new.vars).map_err(Problem::forbidden)?;
        new.vars.extend(self.scope.vars.clone());
        Ok(())
    }

    /// For a call that gives the use of a session, or adds to what it may do.
    pub fn check_use(&self, record: &SessionRecord) -> Result<(), Problem> {
        if !self.sees(record.pool.as_ref()) {
            return Err(StoreError::NotFound.into());
        }
        self.scope.check_session(record).map_err(Problem::forbidden)
    }
}

impl Admin {
    pub(super) async fn check_visible(
        &self,
        caller: &Caller,
        id: &SessionId,
    ) -> Result<(), Problem> {
        if caller.pool().is_some() {
            let stored = self.proxy.store.session(id).await?;
            stored.filter(|it| caller.sees(it.record.pool.as_ref())).ok_or(StoreError::NotFound)?;
        }
        Ok(())
    }

    /// Like [`Caller::check_use`], by the session's id.
    pub(super) async fn check_use(&self, caller: &Caller, id: &SessionId) -> Result<(), Problem> {
        if caller.scope == TokenScope::default() {
            return Ok(());
        }
        caller.check_use(&self.proxy.store.session(id).await?.ok_or(StoreError::NotFound)?.record)
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parts.extensions.get().cloned().ok_or_else(Problem::unauthorized)
    }
}

impl FromRequestParts<Arc<Admin>> for VisibleSession {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Admin>) -> Result<Self, Problem> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let id = path_names(parts).await?.into_iter().next().ok_or(StoreError::NotFound)?;
        api.check_visible(&caller, &id).await?;
        Ok(Self(id))
    }
}
