//! The logins of services.

use super::error::StoreError;
use super::handle::Store;
use super::sql::{Row, Statement, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{Actor, Change, LoginName, LoginRecord, Subject};

impl Store {
    pub async fn login(&self, name: &LoginName) -> Result<Option<LoginRecord>, StoreError> {
        let select =
            Statement::new("SELECT record FROM logins WHERE name = $1", values![name.to_string()]);
        Ok(self.lookups.select(select, read).await?.pop())
    }

    /// Sorted by `SERVICE/ACCOUNT`, which `after` is too.
    pub async fn logins(&self, after: &str, limit: usize) -> Result<Vec<LoginRecord>, StoreError> {
        let select = "SELECT record FROM logins WHERE name > $1 ORDER BY name LIMIT $2";
        self.lists.select(Statement::new(select, values![after, limit as u64]), read).await
    }

    /// `change` runs inside the transaction, and may add or remove the login.
    pub async fn change_login<T: Send + 'static>(
        &self,
        name: &LoginName,
        actor: &Actor,
        change: impl Fn(&mut Option<LoginRecord>) -> T + Send + 'static,
    ) -> Result<T, StoreError> {
        let (name, actor) = (name.to_string(), actor.clone());
        let keys = vec![RowKey::Login(name.clone())];
        self.queue.write(keys, move |it| Ok(apply(it, &name, &actor, &change))).await
    }

    /// In an outage this returns, and the change is kept until it can be written.
    pub async fn change_login_eventually(
        &self,
        name: &LoginName,
        change: impl Fn(&mut Option<LoginRecord>) + Send + 'static,
    ) {
        let name = name.to_string();
        let keys = vec![RowKey::Login(name.clone())];
        self.queue
            .write_eventually(keys, move |it| apply(it, &name, &Actor::System, &change))
            .await;
    }
}

fn read(mut row: Row) -> anyhow::Result<LoginRecord> {
    row.json()
}

fn apply<T>(
    transaction: &mut Transaction,
    name: &str,
    actor: &Actor,
    change: impl Fn(&mut Option<LoginRecord>) -> T,
) -> T {
    let old = transaction.login(name).cloned();
    let mut new = old.clone();
    let outcome = change(&mut new);
    let event = match (&old, &new) {
        _ if old == new => return outcome,
        (Some(old), Some(new)) if old.first_token == new.first_token => {
            let LoginName { service, account } = new.name.clone();
            let loss = new.lost.filter(|_| old.lost != new.lost);
            loss.map(|reason| Change::LoginLost { service, account, reason })
        }
        (_, Some(new)) => Some(Change::LoginCreated(new.name.clone())),
        (old, None) => old.as_ref().map(|old| Change::LoginRemoved(old.name.clone())),
    };
    transaction.set_login(name, new);
    if let Some(event) = event {
        transaction.emit(actor, Subject::default(), event);
    }
    outcome
}
