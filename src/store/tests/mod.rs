//! One suite, run on SQLite and on a real PostgreSQL.

mod events;
mod faults;
mod money;
mod server;
mod sessions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::{CALL_TIMEOUT, INTERVALS, Intervals};
use super::*;
use crate::domain::*;
use faults::Faults;

/// Makes two tests of each `async fn(&TestDb)`.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                super::$test(&super::TestDb::sqlite()).await;
            })*
        }
        mod postgres {
            $(#[tokio::test]
            async fn $test() {
                super::$test(&super::TestDb::Postgres(super::server::new_database())).await;
            })*
        }
    };
}
use on_both;

/// An empty database, which any number of nodes can open.
enum TestDb {
    Sqlite(tempfile::TempDir),
    Postgres(String),
}

/// Callers wait through any outage that a test causes, and are not refused.
const TOLERANT: Intervals = Intervals { outage_wait: CALL_TIMEOUT, ..INTERVALS };

const ADMIN: &Actor = &Actor::System;

impl TestDb {
    fn sqlite() -> Self {
        Self::Sqlite(tempfile::tempdir().unwrap())
    }

    fn backend(&self) -> Backend {
        match self {
            Self::Sqlite(folder) => Backend::Sqlite(folder.path().join("postern.db")),
            Self::Postgres(url) => Backend::Postgres {
                url: Secret::new(url),
                tls: crate::tls::client_config(&[]).unwrap().into(),
            },
        }
    }

    async fn node(&self) -> Store {
        self.node_with(TOLERANT).await.0
    }

    async fn node_with(&self, intervals: Intervals) -> (Store, Arc<Faults>) {
        let opened = open::connect(self.backend()).await.unwrap();
        let faults = Faults::inject(&opened.connections[0]).await;
        (open::start(opened, Retention::default(), intervals).await.unwrap(), faults)
    }
}

fn name(text: &str) -> Segment {
    text.parse().unwrap()
}

fn usd(nanos: i64) -> Usd {
    Usd::from_nanos(nanos)
}

fn record(id: &str) -> SessionRecord {
    SessionRecord::plain(id)
}

async fn create(store: &Store, record: SessionRecord) -> SessionRecord {
    store.create_session(record, ADMIN).await.unwrap().into_stored().record
}

async fn stored(store: &Store, id: &str) -> Stored {
    store.session(&name(id)).await.unwrap().unwrap()
}

fn request(session: &SessionRecord, worst: i64, minimum: i64) -> HoldRequest {
    let entry = LedgerEntry {
        time: Time::now(),
        request_id: RequestId::fresh(),
        session: session.id.clone(),
        profile: session.profile.clone(),
        pool: session.pool.clone(),
        service: "llm".into(),
        operation: "chat".into(),
        charge: charge(worst),
    };
    HoldRequest {
        entry,
        budget: session.budget,
        own_budget: session.budget,
        worst: usd(worst),
        reduced: usd(worst),
        minimum: usd(minimum),
    }
}

fn charge(cost: i64) -> Charge {
    let tokens = Tokens { input: 1, cache_read: 2, cache_write: 3, output: 4 };
    Charge { model: "m".into(), tokens, cost_usd: usd(cost), ..Charge::default() }
}

async fn spend(store: &Store, session: &SessionRecord, charge: Charge) -> Option<Charge> {
    store.hold(request(session, 1, 1)).await.unwrap().settle(Some(charge)).await
}

async fn entries(store: &Store) -> Vec<LedgerEntry> {
    store.ledger(None, 0, 10_000).await.unwrap().into_iter().map(|(_, entry)| entry).collect()
}

async fn until(check: impl AsyncFn() -> bool) {
    let start = Instant::now();
    while !check().await {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
