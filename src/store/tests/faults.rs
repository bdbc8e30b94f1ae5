use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Result, ensure};

use super::*;
use crate::store::sql::{Database, Row, SharedDatabase, Statement, Step};
use crate::store::sqlite::Sqlite;

on_both!(
    a_commit_whose_response_is_lost_counts_once,
    a_settlement_shares_the_next_commit_and_keeps_nobody_waiting,
    an_outage_refuses_new_work_and_loses_no_usage,
    live_nodes_charge_the_holds_of_a_silent_node_and_no_others,
);

/// What goes wrong between a node's writer and its database.
#[derive(Default)]
pub struct Faults {
    disconnected: AtomicBool,
    lose_next_response: AtomicBool,
    commits: AtomicUsize,
}

struct Faulty(Box<dyn Database>, Arc<Faults>);

impl Faults {
    pub async fn inject(connection: &SharedDatabase) -> Arc<Self> {
        let (mut database, faults) = (connection.lock().await, Arc::<Self>::default());
        let real = std::mem::replace(&mut *database, Box::new(Sqlite::in_memory().unwrap()));
        *database = Box::new(Faulty(real, faults.clone()));
        faults
    }
}

impl Database for Faulty {
    fn clock(&self) -> &'static str {
        self.0.clock()
    }

    fn run(&mut self, step: Step, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
        ensure!(!self.1.disconnected.load(SeqCst), "disconnected");
        let rows = self.0.run(step, statements)?;
        let wrote = step == Step::Commit && statements.len() > 1;
        self.1.commits.fetch_add(usize::from(wrote), SeqCst);
        ensure!(!(wrote && self.1.lose_next_response.swap(false, SeqCst)), "the response was lost");
        Ok(rows)
    }

    fn abort(&mut self) {
        self.0.abort();
    }
}

async fn a_commit_whose_response_is_lost_counts_once(db: &TestDb) {
    let (store, faults) = db.node_with(TOLERANT).await;
    let lose = || faults.lose_next_response.store(true, SeqCst);
    lose();
    let Ok(Created::New(session)) = store.create_session(record("a"), ADMIN).await else {
        panic!()
    };
    lose();
    let hold = store.hold(request(&session.record, 50, 1)).await.unwrap();
    assert_eq!(stored(&store, "a").await.held, usd(50));
    lose();
    assert_eq!(hold.settle(Some(charge(7))).await, Some(charge(7)));

    let after = stored(&store, "a").await;
    assert_eq!((after.held, after.usage.cost_usd), (Usd::ZERO, usd(7)));
    assert_eq!(entries(&store).await.len(), 1);
    assert!(!faults.lose_next_response.load(SeqCst));
}

async fn a_settlement_shares_the_next_commit_and_keeps_nobody_waiting(db: &TestDb) {
    let never = Duration::from_secs(3600);
    let (store, faults) =
        db.node_with(Intervals { linger: never, heartbeat: never, ..TOLERANT }).await;
    let session = create(&store, SessionRecord { budget: Some(usd(100)), ..record("a") }).await;
    let before = faults.commits.load(SeqCst);
    for _ in 0..5 {
        drop(store.hold(request(&session, 90, 90)).await.unwrap().settle(Some(charge(1))));
        // A writer that was woken would commit in this time.
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(faults.commits.load(SeqCst) - before, 5);
    assert_eq!(entries(&store).await.len(), 5);

    let first = store.hold(request(&session, 90, 90)).await.unwrap();
    let (second, ()) = tokio::join!(biased; store.hold(request(&session, 90, 90)), async {
        store.flush().await;
        drop(first);
    });
    assert_eq!(second.unwrap().amount(), usd(90));
}

async fn an_outage_refuses_new_work_and_loses_no_usage(db: &TestDb) {
    let (store, faults) =
        db.node_with(Intervals { outage_wait: Duration::ZERO, ..INTERVALS }).await;
    let session = create(&store, record("a")).await;
    let hold = store.hold(request(&session, 50, 1)).await.unwrap();

    faults.disconnected.store(true, SeqCst);
    assert_eq!(hold.settle(Some(charge(7))).await, Some(charge(7)));
    assert!(!store.health().up);
    assert_eq!(store.hold(request(&session, 1, 1)).await.unwrap_err().code, Code::StoreUnavailable);
    assert!(store.create_session(record("b"), ADMIN).await.is_err());
    let used = Traffic { requests: 3, ..Traffic::default() };
    assert!(store.add_traffic(vec![(name("a"), used, Time::now())]).await.is_err());

    faults.disconnected.store(false, SeqCst);
    store.flush().await;
    let Stored { usage, held, .. } = stored(&store, "a").await;
    assert_eq!((usage.cost_usd, usage.traffic, held), (usd(7), used, Usd::ZERO));
    assert_eq!(store.session(&name("b")).await, Ok(None));
}

async fn live_nodes_charge_the_holds_of_a_silent_node_and_no_others(db: &TestDb) {
    let quick = Intervals { heartbeat: Duration::from_millis(30), ..TOLERANT };
    let (silent, faults) = db.node_with(TOLERANT).await;
    let session = create(&silent, record("a")).await;
    let lost = silent.hold(request(&session, 50, 1)).await.unwrap();
    faults.disconnected.store(true, SeqCst);
    let (living, _) = db.node_with(quick).await;
    let running = living.hold(request(&session, 9, 1)).await.unwrap();

    until(async || !entries(&living).await.is_empty()).await;
    assert_eq!(stored(&living, "a").await.held, running.amount());
    faults.disconnected.store(false, SeqCst);
    let estimate = Charge { estimated: true, ..charge(50) };
    assert_eq!(lost.settle(Some(charge(7))).await.as_ref(), Some(&estimate));
    assert_eq!(Vec::from_iter(entries(&living).await.into_iter().map(|it| it.charge)), [estimate]);
}

#[tokio::test]
async fn a_start_after_a_crash_charges_the_open_holds() {
    let (db, copy) = (TestDb::sqlite(), TestDb::sqlite());
    let store = db.node().await;
    let session = create(&store, record("a")).await;
    let _open = store.hold(request(&session, 50, 1)).await.unwrap();
    assert_eq!(entries(&db.node().await).await, [], "the first process still runs");

    let (Backend::Sqlite(from), Backend::Sqlite(to)) = (db.backend(), copy.backend()) else {
        panic!()
    };
    for extension in ["db", "db-wal"] {
        std::fs::copy(from.with_extension(extension), to.with_extension(extension)).unwrap();
    }
    let after = stored(&copy.node().await, "a").await;
    assert_eq!((after.usage.cost_usd, after.held), (usd(50), Usd::ZERO));
}
