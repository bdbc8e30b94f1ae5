//! Putting a write off until the other ready tasks have run.
//!
//! A busy worker then parses a batch of requests, and sends them one after another. That is about a
//! fifth cheaper than going to and fro between its own code and the kernel's for each.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

/// A worker is busy after this many polls with no rest. Before that, nothing waits.
const BUSY_AFTER: u64 = 8;
const UNUSED: u64 = 0;
const OVER: u64 = u64::MAX;

thread_local!(static POLLS: Cell<u64> = const { Cell::new(0) });
thread_local!(static POLLS_WHEN_IDLE: Cell<u64> = const { Cell::new(0) });

pub(super) fn on_poll() {
    POLLS.set(POLLS.get() + 1);
}

pub(super) fn on_worker_idle() {
    POLLS_WHEN_IDLE.set(POLLS.get());
}

/// Waits once, if the worker is busy. While it waits, it holds the number of the poll that began that.
#[derive(Default)]
pub struct Deferral(AtomicU64);

impl Deferral {
    pub fn reset(&self) {
        self.0.store(UNUSED, Relaxed);
    }

    pub fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        let (state, poll) = (self.0.load(Relaxed), POLLS.get());
        // The polls of other tasks are not counted, so those would wait for ever.
        let waits = (state == UNUSED || state == poll)
            && poll - POLLS_WHEN_IDLE.get() > BUSY_AFTER
            && super::CURRENT.try_with(|_| ()).is_ok();
        self.0.store(if waits { poll } else { OVER }, Relaxed);
        if !waits {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::scheduler::abortable;

    /// How often the task is polled, if each poll asks twice.
    async fn polls() -> usize {
        let (deferral, mut polls) = (Deferral::default(), 0);
        poll_fn(|cx| {
            polls += 1;
            let first = deferral.poll(cx);
            assert_eq!(deferral.poll(cx), first);
            first
        })
        .await;
        polls
    }

    #[tokio::test]
    async fn it_waits_for_one_poll_and_only_in_a_counted_task_of_a_busy_worker() {
        abortable(async { assert_eq!(polls().await, 1) }).await;
        (0..BUSY_AFTER).for_each(|_| on_poll());
        abortable(async { assert_eq!(polls().await, 2) }).await;
        assert_eq!(polls().await, 1);
        on_worker_idle();
        abortable(async { assert_eq!(polls().await, 1) }).await;
    }
}
