//! Budgets that several sessions share.

use super::error::StoreError;
use super::handle::Store;
use super::rows::{POOLS, PoolRow};
use super::sql::{SqlValue, Statement, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{Period, Pool, Segment, Usd};

impl Store {
    /// Makes the pool, or changes it. What it has spent stays.
    pub async fn put_pool(
        &self,
        name: Segment,
        budget: Usd,
        period: Option<Period>,
    ) -> Result<Pool, StoreError> {
        let keys = vec![RowKey::Pool(name.clone())];
        let put = move |transaction: &mut Transaction| {
            let pool = transaction.pool_mut(&name);
            (pool.budget, pool.period) = (budget, period);
            Ok(pool.describe(name.clone()))
        };
        self.queue.write(keys, put).await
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
