//! The named tokens of the admin API.

use super::error::StoreError;
use super::handle::Store;
use super::rows::{StoredToken, TOKENS};
use super::sql::{Binder, Statement, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{Actor, AdminToken, Change, Segment, Subject};

impl Store {
    /// It may take the name of one that has expired.
    pub async fn create_token(&self, new: StoredToken) -> Result<(), StoreError> {
        let keys = vec![RowKey::Token(new.token.name.clone())];
        let create = move |transaction: &mut Transaction| {
            let token @ AdminToken { name, created_by, .. } = &new.token;
            if transaction.token(name).is_some_and(|old| !old.has_expired(transaction.now)) {
                return Err(StoreError::Conflict(format!("the name {name} is taken")));
            }
            transaction.set_token(name, Some(new.clone()));
            transaction.emit(created_by, subject(token), Change::TokenCreated(token.clone()));
            Ok(())
        };
        self.queue.write(keys, create).await
    }

    /// Deletes the token if there is one that `may_revoke` accepts.
    pub async fn revoke_token(
        &self,
        actor: Actor,
        name: Segment,
        may_revoke: impl Fn(&AdminToken) -> bool + Send + Sync + 'static,
    ) -> Result<Option<AdminToken>, StoreError> {
        let keys = vec![RowKey::Token(name.clone())];
        let revoke = move |transaction: &mut Transaction| {
            let token = transaction.token(&name).filter(|token| may_revoke(token)).cloned();
            if let Some(token) = &token {
                transaction.set_token(&name, None);
                transaction.emit(&actor, subject(token), Change::TokenRevoked(token.clone()));
            }
            Ok(token)
        };
        self.queue.write(keys, revoke).await
    }

    pub async fn token(&self, name: &Segment) -> Result<Option<StoredToken>, StoreError> {
        let select = Statement::new(format!("{TOKENS} WHERE name = $1"), values![name]);
        Ok(self.lookups.select(select, StoredToken::read).await?.pop())
    }

    /// Sorted by name.
    pub async fn tokens(
        &self,
        pool: Option<&Segment>,
        after: Option<&Segment>,
        limit: usize,
    ) -> Result<Vec<AdminToken>, StoreError> {
        let mut binder = Binder::default();
        let tests = binder.and([("pool =", pool), ("name >", after)]);
        let limit = binder.bind(limit as u64);
        let sql = format!("{TOKENS} WHERE true {tests} ORDER BY name LIMIT {limit}");
        let read = |row| StoredToken::read(row).map(|stored| stored.token);
        self.lists.select(Statement::new(sql, binder.0), read).await
    }
}

fn subject(token: &AdminToken) -> Subject {
    token.scope.pool.as_ref().map(Subject::pool).unwrap_or_default()
}
