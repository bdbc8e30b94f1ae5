//! How callers hand changes to the writer, and wait for them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::error::{StoreError, unavailable};
use super::holds::{HoldReply, HoldRequest, PendingHold, balance_keys};
use super::job::{Job, Persistence, job};
use super::transaction::{RowKey, StoredHold, TrafficRow, Transaction};
use crate::domain::{Charge, Refusal, SessionId, Time, Traffic, Usd};

/// Past this many, new changes are refused. Settlements and traffic never are.
const MAX_QUEUED: usize = 100_000;
/// The most sessions whose traffic one transaction takes, which keeps the write lock brief.
const TRAFFIC_PER_BATCH: usize = 2_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoreHealth {
    /// The latest attempt to write to the store succeeded.
    pub up: bool,
    /// Changes that are not yet written, and calls that wait for a hold.
    pub queued: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Intervals {
    /// How long a call waits for other holds to settle.
    pub hold_wait: Duration,
    /// How long callers wait out an outage, such as a restart, before all are refused at once.
    pub outage_wait: Duration,
    /// How often a node writes its heartbeat, and checks those of the other nodes.
    pub heartbeat: Duration,
    /// How long a settlement may be deferred after a hold, to share the next hold's commit.
    pub linger: Duration,
    /// On a node with several calls open, the least time between two small commits of holds.
    pub pace: Duration,
}

pub const INTERVALS: Intervals = Intervals {
    hold_wait: Duration::from_secs(30),
    outage_wait: Duration::from_secs(3),
    heartbeat: Duration::from_secs(1),
    linger: Duration::from_millis(10),
    pace: Duration::from_millis(4),
};

/// The longest that a caller waits for a write or a lookup.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct WriteQueue {
    sender: mpsc::Sender<Message>,
    shared: Arc<QueueState>,
    intervals: Intervals,
}

pub struct Inbox {
    pub receiver: mpsc::Receiver<Message>,
    pub shared: Arc<QueueState>,
}

#[derive(Default)]
pub struct QueueState {
    pub status: watch::Sender<StoreStatus>,
    /// Messages that the writer has not taken yet, and those that it has taken and not finished.
    pub unread: AtomicUsize,
    pub unfinished: AtomicUsize,
    /// Those that have been granted, and are not yet being settled.
    pub open_holds: AtomicUsize,
    pub before_holds: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Jobs that were queued without waking the writer. `Some` only while it is due to wake anyway.
    deferred: Mutex<Option<Vec<Box<dyn Job>>>>,
    /// Summed by session, so that an outage of any length costs bounded memory.
    traffic: Mutex<BTreeMap<SessionId, (Traffic, Time)>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum StoreStatus {
    #[default]
    Up,
    /// Writes are failing, but callers still wait, since the outage may be brief.
    Failing,
    Down(String),
}

pub enum Message {
    Job(Box<dyn Job>),
    HoldRequest(Box<Waiter>),
}

impl WriteQueue {
    pub fn new(intervals: Intervals) -> (Self, Inbox) {
        let (sender, receiver) = mpsc::channel();
        let shared = Arc::<QueueState>::default();
        (Self { sender, shared: Arc::clone(&shared), intervals }, Inbox { receiver, shared })
    }

    pub fn set_before_holds(&self, hook: Box<dyn Fn() + Send + Sync>) {
        self.shared.before_holds.get_or_init(|| hook);
    }

    /// Applies `change` to the rows that `keys` name, and returns once that is durable.
    pub async fn write<T: Send + 'static>(
        &self,
        keys: Vec<RowKey>,
        change: impl Fn(&mut Transaction) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.admit()?;
        let (job, receiver) = job(keys, Persistence::WhileAwaited, change);
        self.send(Message::Job(job));
        self.wait(receiver, CALL_TIMEOUT).await?
    }

    /// Waits like [`Self::write`], but if that fails the change stays queued until it is written.
    pub async fn write_eventually(
        &self,
        keys: Vec<RowKey>,
        change: impl Fn(&mut Transaction) + Send + 'static,
    ) {
        let (job, receiver) = job(keys, Persistence::UntilWritten, change);
        self.send(Message::Job(job));
        let _ = self.wait(receiver, CALL_TIMEOUT).await;
    }

    pub async fn hold(
        &self,
        request: HoldRequest,
        whole_only: bool,
    ) -> Result<HoldOutcome, Refusal> {
        self.admit().map_err(|_| unavailable())?;
        let (reply, receiver) = oneshot::channel();
        let (keys, deadline) =
            (balance_keys(&request.entry), Instant::now() + self.intervals.hold_wait);
        let pending = PendingHold { request, whole_only, keys, deadline };
        self.send(Message::HoldRequest(Box::new(Waiter { pending, reply, queue: self.clone() })));
        self.wait(receiver, self.intervals.hold_wait + CALL_TIMEOUT)
            .await
            .map_err(|_| unavailable())?
    }

    pub async fn add_traffic(&self, batch: Vec<TrafficRow>) -> Result<(), StoreError> {
        self.shared.add_traffic(batch);
        for _ in 0..self.shared.traffic_batches().max(1) {
            self.write(Vec::new(), |_| Ok(())).await?;
        }
        Ok(())
    }

    /// Waits for all queued changes. Unlike other calls, it does not fail fast in an outage.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let written = async {
            for _ in 0..self.shared.traffic_batches().max(1) {
                let (job, receiver) = job(Vec::new(), Persistence::WhileAwaited, |_| ());
                self.send(Message::Job(job));
                receiver.await.map_err(|_| stopped())?;
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(CALL_TIMEOUT, written).await;
        outcome.map_err(|_| StoreError::timed_out(CALL_TIMEOUT))?
    }

    fn admit(&self) -> Result<(), StoreError> {
        if let StoreStatus::Down(cause) = &*self.shared.status.borrow() {
            return Err(StoreError::Unavailable(cause.clone()));
        }
        match self.shared.queued() {
            ..MAX_QUEUED => Ok(()),
            _ => Err(StoreError::Unavailable(format!("{MAX_QUEUED} changes wait to be written"))),
        }
    }

    /// If the writer has stopped, the message's reply is dropped, and its caller learns from that.
    pub fn send(&self, message: Message) {
        self.shared.unread.fetch_add(1, Ordering::Relaxed);
        let _ = self.sender.send(message);
    }

    /// If the writer is due to wake anyway, the job waits to join its next transaction.
    fn send_deferred(&self, job: Box<dyn Job>) {
        match &mut *self.shared.deferred.lock() {
            Some(deferred) => deferred.push(job),
            None => self.send(Message::Job(job)),
        }
    }

    /// Waits for deferred jobs, so that a read sees them. During an outage it returns at once.
    pub async fn catch_up(&self) {
        if self.shared.deferred_jobs() > 0 && *self.shared.status.borrow() == StoreStatus::Up {
            let _ = self.write(Vec::new(), |_| Ok(())).await;
        }
    }

    async fn wait<T>(
        &self,
        receiver: oneshot::Receiver<T>,
        limit: Duration,
    ) -> Result<T, StoreError> {
        let mut status = self.shared.status.subscribe();
        let down = async {
            match status.wait_for(|now| matches!(now, StoreStatus::Down(_))).await.as_deref() {
                Ok(StoreStatus::Down(cause)) => StoreError::Unavailable(cause.clone()),
                _ => stopped(),
            }
        };
        tokio::select! {
            biased;
            outcome = receiver => outcome.map_err(|_| stopped()),
            error = down => Err(error),
            () = tokio::time::sleep(limit) => Err(StoreError::timed_out(limit)),
        }
    }

    pub fn health(&self) -> StoreHealth {
        let up = *self.shared.status.borrow() == StoreStatus::Up;
        StoreHealth { up, queued: self.shared.queued() + self.shared.traffic.lock().len() }
    }
}

fn stopped() -> StoreError {
    StoreError::Unavailable("its writer has stopped".into())
}

impl QueueState {
    fn queued(&self) -> usize {
        self.unread.load(Ordering::Relaxed)
            + self.unfinished.load(Ordering::Relaxed)
            + self.deferred_jobs()
    }

    fn deferred_jobs(&self) -> usize {
        self.deferred.lock().as_ref().map_or(0, Vec::len)
    }

    /// With `defer_more`, the writer must call this again soon.
    pub fn take_deferred(&self, defer_more: bool) -> Vec<Box<dyn Job>> {
        std::mem::replace(&mut *self.deferred.lock(), defer_more.then(Vec::new)).unwrap_or_default()
    }

    pub fn add_traffic(&self, rows: Vec<TrafficRow>) {
        let mut pending = self.traffic.lock();
        for (session, traffic, active) in rows {
            let (sum, latest) = pending.entry(session).or_default();
            *sum += traffic;
            *latest = active.max(*latest);
        }
    }

    pub fn take_traffic(&self) -> Vec<TrafficRow> {
        let mut pending = self.traffic.lock();
        let rows = std::iter::from_fn(|| pending.pop_first()).take(TRAFFIC_PER_BATCH);
        rows.map(|(session, (traffic, active))| (session, traffic, active)).collect()
    }

    pub fn traffic_batches(&self) -> usize {
        self.traffic.lock().len().div_ceil(TRAFFIC_PER_BATCH)
    }
}

/// A pending hold, with the channel to the caller that awaits it.
pub struct Waiter {
    pub pending: PendingHold,
    reply: oneshot::Sender<Result<HoldOutcome, Refusal>>,
    queue: WriteQueue,
}

impl Waiter {
    pub fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    /// Sends the verdict to the caller, or returns the waiter if it must go on waiting.
    pub fn resolve(self, verdict: HoldReply) -> Option<Self> {
        let outcome = match verdict {
            HoldReply::Waiting => return Some(self),
            HoldReply::Refused(refusal) => Err(refusal),
            HoldReply::Short { free } => Ok(HoldOutcome::Short { free }),
            HoldReply::Granted(stored, free) => {
                let (amount, queue) = (stored.entry.charge.cost_usd, self.queue);
                queue.shared.open_holds.fetch_add(1, Ordering::Relaxed);
                Ok(HoldOutcome::Held(Hold { amount, free, stored: Some(stored), queue }))
            }
        };
        let _ = self.reply.send(outcome);
        None
    }
}

pub enum HoldOutcome {
    Held(Hold),
    /// The worst case is more than is neither spent nor held.
    Short {
        free: Usd,
    },
}

/// Dropping it releases the money.
pub struct Hold {
    amount: Usd,
    free: Usd,
    stored: Option<Box<StoredHold>>,
    queue: WriteQueue,
}

impl Hold {
    /// From `least` to `worst`.
    pub fn amount(&self) -> Usd {
        self.amount
    }

    /// What was still free for other calls when this hold was granted.
    pub fn free(&self) -> Usd {
        self.free
    }

    /// Charges the call, or with `None` releases the hold. The change is queued at once and retried
    /// until it is written. The future gives the recorded charge, or the queued one in an outage.
    pub fn settle(
        mut self,
        charge: Option<Charge>,
    ) -> impl Future<Output = Option<Charge>> + Send + 'static {
        let receiver = self.send(charge.clone());
        async move { self.queue.wait(receiver?, CALL_TIMEOUT).await.unwrap_or(charge) }
    }

    fn send(&mut self, charge: Option<Charge>) -> Option<oneshot::Receiver<Option<Charge>>> {
        let (job, receiver) = self.stored.take()?.settlement(charge);
        self.queue.shared.open_holds.fetch_sub(1, Ordering::Relaxed);
        self.queue.send_deferred(job);
        Some(receiver)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.send(None);
    }
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Hold(${})", self.amount)
    }
}
