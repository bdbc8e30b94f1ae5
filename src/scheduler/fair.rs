//! Sharing a worker's time between sessions.
//!
//! The runtime polls tasks round-robin, so a session with thousands would get thousands of polls to
//! another's one. Here a session that has used a time slice waits until every other ready task has
//! run. That costs nothing on an idle worker.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

const SLICE_NANOS: u64 = 2_000_000;
/// How many of an owner's tasks are woken at once. Any that find the slice spent keep their place.
const WAKE_BATCH: usize = 256;

thread_local!(static SHARES: RefCell<HashMap<Owner, Weak<TimeShare>>> = RefCell::default());
thread_local!(static IDLE_EPOCH: Cell<u64> = const { Cell::new(0) });

/// Nobody is waiting, so all time spent is forgotten.
pub(super) fn on_worker_idle() {
    IDLE_EPOCH.set(IDLE_EPOCH.get() + 1);
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Owner {
    /// By its number.
    Session(u64),
    Unauthenticated(IpAddr),
}

/// One owner's use of one worker.
pub struct TimeShare {
    pub owner: Owner,
    spent_nanos: AtomicU64,
    /// The value of `IDLE_EPOCH` when `spent_nanos` was last added to.
    epoch: AtomicU64,
    queue: Mutex<WaitQueue>,
}

#[derive(Default)]
struct WaitQueue {
    tickets: u64,
    waiting: BTreeMap<u64, Waker>,
    has_refill_task: bool,
}

impl TimeShare {
    /// The owner's share of the calling thread.
    pub fn of(owner: Owner) -> Arc<Self> {
        SHARES.with_borrow_mut(|shares| {
            let known = shares.entry(owner).or_default();
            known.upgrade().unwrap_or_else(|| {
                let (spent_nanos, epoch, queue) = Default::default();
                let share = Arc::new(Self { owner, spent_nanos, epoch, queue });
                *known = Arc::downgrade(&share);
                share
            })
        })
    }

    /// `ticket` is the task's place in the queue, which it keeps until it has run.
    pub fn poll_slice(self: &Arc<Self>, ticket: &mut Option<u64>, cx: &Context<'_>) -> Poll<()> {
        if self.spent() < SLICE_NANOS {
            if let Some(ticket) = ticket.take() {
                self.queue.lock().waiting.remove(&ticket);
            }
            return Poll::Ready(());
        }
        let queue = &mut *self.queue.lock();
        queue.tickets += 1;
        queue.waiting.insert(*ticket.get_or_insert(queue.tickets), cx.waker().clone());
        if !std::mem::replace(&mut queue.has_refill_task, true) {
            tokio::spawn(self.clone().refill());
        }
        Poll::Pending
    }

    pub fn spend(&self, time: Duration) {
        // Only its own thread writes these.
        self.spent_nanos.store(self.spent() + time.as_nanos() as u64, Relaxed);
        self.epoch.store(IDLE_EPOCH.get(), Relaxed);
    }

    fn spent(&self) -> u64 {
        if self.epoch.load(Relaxed) == IDLE_EPOCH.get() {
            self.spent_nanos.load(Relaxed)
        } else {
            0
        }
    }

    /// Grants a slice for each round of the runtime, for as long as any task waits.
    async fn refill(self: Arc<Self>) {
        loop {
            tokio::task::yield_now().await;
            let overrun = self.spent().saturating_sub(SLICE_NANOS);
            self.spent_nanos.store(overrun, Relaxed);
            if overrun >= SLICE_NANOS {
                continue;
            }
            let queue = &mut *self.queue.lock();
            let batch = std::iter::from_fn(|| queue.waiting.pop_first()).take(WAKE_BATCH);
            batch.for_each(|(_, task)| task.wake());
            if queue.waiting.is_empty() {
                queue.has_refill_task = false;
                return;
            }
        }
    }
}

impl Drop for TimeShare {
    fn drop(&mut self) {
        let _ = SHARES.try_with(|shares| shares.borrow_mut().remove(&self.owner));
    }
}
