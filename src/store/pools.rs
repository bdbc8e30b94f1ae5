//! Budgets that several sessions share.

use super::error::StoreError;
use super::handle::Store;
use super::rows::{POOLS, PoolRow};
use super::sql::{SqlValue, Statement, values};
use super::thresholds;
use super::transaction::{RowKey, Transaction};
use crate::domain::{Actor, Change, Period, Pool, PoolSettings, Segment, Subject, Usd};

impl Store {
    /// Makes the pool, or changes it. What it has spent stays.
    pub async fn put_pool(
        &self,
        name: Segment,
        budget: Usd,
        period: Option<Period>,
        actor: &Actor,
    ) -> Result<Pool, StoreError> {
        let (keys, actor) = (vec![RowKey::Pool(name.clone())], actor.clone());
        let settings = PoolSettings { budget_usd: budget, period };
        self.queue
            .write(keys, move |transaction| Ok(put(transaction, &name, settings, &actor)))
            .await
    }

    /// Gives the pool as it was, or `None` if there is none. Its ledger entries and events stay.
    pub async fn delete_pool(
        &self,
        name: Segment,
        actor: &Actor,
    ) -> Result<Option<Pool>, StoreError> {
        let (keys, actor) = (vec![RowKey::Pool(name.clone())], actor.clone());
        self.queue.write(keys, move |transaction| delete(transaction, &name, &actor)).await
    }

    pub async fn pool(&self, name: &Segment) -> Result<Option<Pool>, StoreError> {
        Ok(self.select_pools("WHERE name = $1", values![name]).await?.pop())
    }

    pub async fn pools(&self) -> Result<Vec<Pool>, StoreError> {
        self.select_pools("ORDER BY name", values![]).await
    }

    async fn select_pools(
        &self,
        tail: &str,
        params: Vec<SqlValue>,
    ) -> Result<Vec<Pool>, StoreError> {
        let describe = |row| PoolRow::read(row).map(|(name, pool)| pool.describe(name));
        self.lookups.select(Statement::new(format!("{} {tail}", *POOLS), params), describe).await
    }
}

fn put(transaction: &mut Transaction, name: &Segment, new: PoolSettings, actor: &Actor) -> Pool {
    let old =
        transaction.pool(name).map(|it| PoolSettings { budget_usd: it.budget, period: it.period });
    let now = transaction.pool_time;
    let pool = transaction.pool_mut(name);
    (pool.budget, pool.period) = (new.budget_usd, new.period);
    if old.is_some_and(|old| new.budget_usd > old.budget_usd || new.period != old.period) {
        pool.thresholds = pool.thresholds.raised(pool.budget, pool.spend.within(pool.period, now));
    }
    let described = pool.describe(name.clone());
    let change = match old {
        None => Change::PoolCreated(new),
        Some(old) if old != new => Change::PoolChanged { old, new },
        Some(_) => return described,
    };
    transaction.emit(actor, Subject::pool(name), change);
    thresholds::check_pool(transaction, actor, name, None, false);
    described
}

/// An active session would be left with no cap. An expired one is resumed only into a pool that exists.
fn delete(
    transaction: &mut Transaction,
    name: &Segment,
    actor: &Actor,
) -> Result<Option<Pool>, StoreError> {
    let Some(pool) = transaction.pool(name).map(|it| it.describe(name.clone())) else {
        return Ok(None);
    };
    if transaction.has_active_session(name) {
        return Err(StoreError::Conflict(format!(
            "pool {name} has active sessions: end them with `postern session end --pool {name}`"
        )));
    }
    if pool.held > Usd::ZERO {
        return Err(StoreError::Conflict(format!(
            "calls in pool {name} have yet to be charged: try again when they have ended"
        )));
    }
    transaction.delete_pool(name);
    let change =
        Change::PoolDeleted { budget_usd: pool.budget, period: pool.period, spent_usd: pool.spent };
    transaction.emit(actor, Subject::pool(name), change);
    Ok(Some(pool))
}
