//! The handle through which the rest of Postern reads and writes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::error::{StoreError, unavailable};
use super::holds::HoldRequest;
use super::queue::{Hold, HoldOutcome, StoreHealth, WriteQueue};
use super::sql::{Database, Row, SharedDatabase, Statement};
use crate::domain::Refusal;

/// Cheap to clone, and usable from any runtime.
#[derive(Clone)]
pub struct Store {
    pub(super) queue: WriteQueue,
    /// The writer holds this for the length of each transaction.
    pub(super) writing: SharedDatabase,
    /// Each kind of read has its own connection, so that a slow report delays no revocation or list.
    pub(super) feed: StoreReader,
    pub(super) lookups: StoreReader,
    /// Pages of sessions, of the ledger and of events.
    pub(super) lists: StoreReader,
    pub(super) reports: StoreReader,
    /// The id of the last event, and until when that is recent enough for those who follow them.
    pub(super) last_event: Arc<Mutex<Option<(u64, Instant)>>>,
}

impl Store {
    /// Returns once the hold is durable. If the future is dropped, so is any hold made for it.
    pub async fn hold(&self, request: HoldRequest) -> Result<Hold, Refusal> {
        match self.queue.hold(request, false).await? {
            HoldOutcome::Held(hold) => Ok(hold),
            HoldOutcome::Short { .. } => Err(unavailable()),
        }
    }

    /// Holds the whole worst case at once, or nothing.
    pub async fn hold_whole(&self, request: HoldRequest) -> Result<HoldOutcome, Refusal> {
        self.queue.hold(request, true).await
    }

    /// Blocks, and calls `work` while no transaction is open. A process that is suspended in the
    /// middle of one would keep every other from writing.
    pub fn between_writes<T>(&self, work: impl FnOnce() -> T) -> T {
        let _idle = self.writing.blocking_lock();
        work()
    }

    pub fn health(&self) -> StoreHealth {
        self.queue.health()
    }

    /// Waits, for a bounded time, until all that has been queued is written.
    pub async fn flush(&self) {
        if let Err(error) = self.queue.flush().await {
            tracing::error!("some usage is not written: {error}");
        }
    }
}

#[derive(Clone)]
pub struct StoreReader {
    pub connection: SharedDatabase,
    pub timeout: Duration,
    /// Set for reads that show spend, which first wait for this queue's deferred settlements.
    pub after: Option<WriteQueue>,
}

impl StoreReader {
    /// Runs one query, and converts each of its rows with `parse`.
    pub async fn select<T: Send + 'static>(
        &self,
        query: Statement,
        parse: impl Fn(Row) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<Vec<T>, StoreError> {
        self.read(|database| database.query(query)?.into_iter().map(parse).collect()).await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let reading = async {
            if let Some(queue) = &self.after {
                queue.catch_up().await;
            }
            let mut database = Arc::clone(&self.connection).lock_owned().await;
            tokio::task::spawn_blocking(move || query(&mut **database)).await?
        };
        match tokio::time::timeout(self.timeout, reading).await {
            Ok(outcome) => outcome.map_err(|error| StoreError::Unavailable(format!("{error:#}"))),
            Err(_) => Err(StoreError::timed_out(self.timeout)),
        }
    }
}
