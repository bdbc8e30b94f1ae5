//! The thread that turns the changes of all callers into one transaction after another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::detector::FailureDetector;
use super::holds::{self, HoldReply};
use super::job::Job;
use super::queue::{Inbox, Intervals, Message, StoreStatus, Waiter};
use super::sql::{Database, SharedDatabase, Statement, Step, values};
use super::sweep::{Retention, Sweep};
use super::transaction::{StoredHold, TrafficRow, Transaction};
use crate::domain::{Segment, Time};

/// The most rows that the jobs of one transaction may name.
const KEYS_PER_BATCH: usize = 4_000;
/// How often waiting calls look for money that another node has freed.
const POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(200);
/// With fewer calls open, a hold would wait for others that cannot come.
const PACED_FROM: usize = 4;
/// With this many holds, a commit's cost is shared well enough.
const FULL_BATCH: usize = 12;
const PACE_STEP: Duration = Duration::from_millis(1);

pub struct StoreWriter {
    connection: SharedDatabase,
    inbox: Inbox,
    intervals: Intervals,
    /// Names this run of Postern.
    node: Segment,
    batches: u64,
    jobs: VecDeque<Box<dyn Job>>,
    waiters: Vec<Waiter>,
    /// The last batch had hold requests, so more are likely, and settlements wait to join them.
    is_lingering: bool,
    /// A batch that failed, perhaps only after it had committed.
    in_doubt: Option<Batch>,
    failing_since: Option<Instant>,
    detector: FailureDetector,
    sweep: Sweep,
    next_heartbeat: Instant,
    /// Until then, holds are gathered and not committed.
    next_holds: Instant,
}

struct Batch {
    number: u64,
    jobs: Vec<Box<dyn Job>>,
    traffic: Vec<TrafficRow>,
    waiters: Vec<Waiter>,
    /// By index in `waiters`, with those that still wait in their new order.
    verdicts: Vec<(usize, HoldReply)>,
}

impl StoreWriter {
    pub fn new(
        connection: SharedDatabase,
        inbox: Inbox,
        retention: Retention,
        intervals: Intervals,
    ) -> Self {
        let node = Segment::random("node-");
        Self {
            connection,
            inbox,
            intervals,
            detector: FailureDetector::new(node.clone()),
            sweep: Sweep::new(retention),
            node,
            batches: 0,
            jobs: VecDeque::new(),
            waiters: Vec::new(),
            is_lingering: false,
            in_doubt: None,
            failing_since: None,
            next_heartbeat: Instant::now() + intervals.heartbeat,
            next_holds: Instant::now(),
        }
    }

    /// Returns when every handle to the store is gone, and what was left is written or cannot be.
    pub fn run(mut self) {
        let connection = Arc::clone(&self.connection);
        connection.blocking_lock().mark_alive(self.node.as_str());
        loop {
            let open = self.gather();
            let mut database = connection.blocking_lock();
            match self.work(&mut **database) {
                Ok(()) => self.succeeded(),
                Err(error) => {
                    database.abort();
                    self.failed(&error);
                }
            }
            self.count_unfinished();
            if !open && (self.failing_since.is_some() || !self.has_backlog()) {
                return;
            }
        }
    }

    /// Waits for something to do. False once no more can come.
    fn gather(&mut self) -> bool {
        if !self.waiters.is_empty() {
            // Waiting hold requests need the money that deferred settlements free.
            self.jobs.extend(self.inbox.shared.take_deferred(false));
        }
        let until_heartbeat = self.next_heartbeat.saturating_duration_since(Instant::now());
        let mut wait = if self.failing_since.is_some() {
            std::thread::sleep(RETRY);
            Duration::ZERO
        } else if self.has_backlog() {
            Duration::ZERO
        } else if !self.waiters.is_empty() {
            until_heartbeat.min(POLL)
        } else if self.is_lingering {
            until_heartbeat.min(self.intervals.linger)
        } else {
            until_heartbeat
        };
        let older = self.jobs.len();
        let open = loop {
            match self.inbox.receiver.recv_timeout(std::mem::take(&mut wait)) {
                Ok(Message::Job(job)) => self.jobs.push_back(job),
                Ok(Message::HoldRequest(waiter)) => self.waiters.push(*waiter),
                Err(RecvTimeoutError::Timeout) if self.waits_for_more_holds() => {
                    // A sleep, so that those which arrive meanwhile need not each wake this thread.
                    std::thread::sleep(PACE_STEP);
                    continue;
                }
                Err(error) => break error == RecvTimeoutError::Timeout,
            }
            self.inbox.shared.unread.fetch_sub(1, Ordering::Relaxed);
        };
        self.waiters.retain(|waiter| !waiter.is_abandoned());
        self.is_lingering = !self.waiters.is_empty();
        if self.is_lingering {
            self.next_holds = Instant::now() + self.intervals.pace;
        }
        // Deferred jobs go first, because a flush among the newer jobs must cover them.
        let newer = self.jobs.split_off(older);
        self.jobs
            .extend(self.inbox.shared.take_deferred(self.is_lingering).into_iter().chain(newer));
        if self.failing_since.is_some() {
            self.jobs.retain(|job| !job.is_abandoned());
        }
        self.count_unfinished();
        open
    }

    /// A commit writes a dozen pages and syncs them, however few holds it has. So a busy node gives a
    /// call a few milliseconds more, of the seconds that it will take, to share one with others.
    fn waits_for_more_holds(&self) -> bool {
        (1..FULL_BATCH).contains(&self.waiters.len())
            && self.inbox.shared.open_holds.load(Ordering::Relaxed) >= PACED_FROM
            && Instant::now() < self.next_holds
    }

    fn work(&mut self, database: &mut dyn Database) -> Result<()> {
        self.resolve_in_doubt(database)?;
        // Only a write shows that an outage is over: a full disk still serves reads.
        let mut must_write = self.failing_since.is_some();
        if Instant::now() >= self.next_heartbeat {
            let liveness = self.detector.check(database)?;
            self.sweep.round(database)?;
            self.next_heartbeat = Instant::now() + self.intervals.heartbeat;
            must_write |= liveness.holds_are_open;
            self.jobs.extend(liveness.orphans.into_iter().map(StoredHold::forfeit));
        }
        if !must_write && !self.has_backlog() && self.waiters.is_empty() {
            return Ok(());
        }
        let mut batch = self.next_batch();
        let outcome = self.transact(database, &mut batch, must_write);
        match outcome {
            Ok(()) => self.finish(batch),
            Err(_) => self.in_doubt = Some(batch),
        }
        outcome
    }

    fn next_batch(&mut self) -> Batch {
        self.batches += 1;
        let mut keys = 0;
        let fitting = self.jobs.iter().take_while(|job| {
            let fits = keys < KEYS_PER_BATCH;
            keys += job.keys().len();
            fits
        });
        let count = fitting.count();
        Batch {
            number: self.batches,
            jobs: self.jobs.drain(..count).collect(),
            traffic: self.inbox.shared.take_traffic(),
            waiters: std::mem::take(&mut self.waiters),
            verdicts: Vec::new(),
        }
    }

    /// Two round trips and one sync, however many changes there are.
    fn transact(
        &self,
        database: &mut dyn Database,
        batch: &mut Batch,
        must_write: bool,
    ) -> Result<()> {
        if let Some(hook) =
            self.inbox.shared.before_holds.get().filter(|_| !batch.waiters.is_empty())
        {
            hook();
        }
        let of_jobs = batch.jobs.iter().flat_map(|job| job.keys());
        let pending: Vec<_> = batch.waiters.iter().map(|waiter| &waiter.pending).collect();
        let keys = of_jobs.chain(pending.iter().flat_map(|hold| &hold.keys));
        let mut transaction = Transaction::open(database, keys, &batch.traffic)?;
        for job in &mut batch.jobs {
            job.apply(&mut transaction);
        }
        batch.verdicts = holds::serve(&pending, &mut transaction);

        let mut writes = transaction.changes(&self.node);
        if must_write || !writes.is_empty() || !batch.traffic.is_empty() {
            let mark = values![&self.node, batch.number, Time::now()];
            writes.push(Statement::upsert("nodes", "id", "batch, seen", [mark]));
        }
        database.run(Step::Commit, &writes).map(drop)
    }

    /// Finds out whether a failed batch committed, from the batch number in this node's row. Taking
    /// the write lock first ensures that its transaction has either committed or rolled back.
    fn resolve_in_doubt(&mut self, database: &mut dyn Database) -> Result<()> {
        let Some(batch) = &self.in_doubt else { return Ok(()) };
        let mark = Statement::new(
            "SELECT batch FROM nodes WHERE id = $1 AND batch = $2",
            values![&self.node, batch.number],
        );
        let committed = !database.run_one(Step::Begin, mark)?.is_empty();
        database.run(Step::Commit, &[])?;
        match self.in_doubt.take() {
            Some(batch) if committed => self.finish(batch),
            Some(batch) => self.put_back(batch),
            None => {}
        }
        Ok(())
    }

    fn finish(&mut self, batch: Batch) {
        // Callers may send more as soon as they have a result, and must not find the store down.
        self.succeeded();
        batch.jobs.into_iter().for_each(|job| job.finish());
        let mut waiters: Vec<_> = batch.waiters.into_iter().map(Some).collect();
        let waiting = (batch.verdicts.into_iter())
            .filter_map(|(index, verdict)| waiters[index].take()?.resolve(verdict));
        self.waiters.splice(..0, waiting);
    }

    fn put_back(&mut self, batch: Batch) {
        for job in batch.jobs.into_iter().rev().filter(|job| !job.is_abandoned()) {
            self.jobs.push_front(job);
        }
        self.inbox.shared.add_traffic(batch.traffic);
        self.waiters.splice(..0, batch.waiters.into_iter().filter(|waiter| !waiter.is_abandoned()));
    }

    fn has_backlog(&self) -> bool {
        !self.jobs.is_empty() || self.inbox.shared.traffic_batches() > 0
    }

    fn count_unfinished(&self) {
        let in_doubt =
            self.in_doubt.as_ref().map_or(0, |batch| batch.jobs.len() + batch.waiters.len());
        let count = self.jobs.len() + self.waiters.len() + in_doubt;
        self.inbox.shared.unfinished.store(count, Ordering::Relaxed);
    }

    fn succeeded(&mut self) {
        if let Some(since) = self.failing_since.take() {
            tracing::info!("the store works again, after {:.1?}", since.elapsed());
            self.inbox.shared.status.send_replace(StoreStatus::Up);
        }
    }

    fn failed(&mut self, error: &anyhow::Error) {
        self.detector.reset();
        let since = *self.failing_since.get_or_insert_with(|| {
            tracing::error!("the store cannot be written; trying again: {error:#}");
            Instant::now()
        });
        self.inbox.shared.status.send_replace(match since.elapsed() < self.intervals.outage_wait {
            true => StoreStatus::Failing,
            false => StoreStatus::Down(format!("{error:#}")),
        });
    }
}
