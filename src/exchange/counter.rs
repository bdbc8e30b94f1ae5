//! The bytes that have passed, counted for the record and the session at once.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep};

use crate::domain::Traffic;
use crate::session::Session;
use crate::telemetry::Transferred;

pub struct ByteCounter {
    pub session: Arc<Session>,
    sent: AtomicU64,
    received: AtomicU64,
    last_sent: Mutex<Option<Instant>>,
}

impl ByteCounter {
    pub fn new(session: &Arc<Session>) -> Arc<Self> {
        let (sent, received, last_sent) = Default::default();
        Arc::new(Self { session: session.clone(), sent, received, last_sent })
    }

    pub fn sent(&self, bytes: usize) {
        self.sent.fetch_add(bytes as u64, Relaxed);
        *self.last_sent.lock() = Some(Instant::now());
        self.session.count(Traffic { bytes_sent: bytes as u64, ..Traffic::default() });
    }

    pub fn received(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
        self.session.count(Traffic { bytes_received: bytes as u64, ..Traffic::default() });
    }

    /// The bytes sent, and those received.
    pub fn so_far(&self) -> (u64, u64) {
        (self.sent.load(Relaxed), self.received.load(Relaxed))
    }

    /// A timeout that starts again whenever more of the request is sent.
    pub fn with_idle_timeout<F>(self: &Arc<Self>, span: Duration, work: F) -> IdleTimeout<F> {
        IdleTimeout { work, timer: sleep(span), span, counter: self.clone() }
    }
}

impl Transferred for ByteCounter {
    fn so_far(&self) -> (u64, u64) {
        Self::so_far(self)
    }
}

pin_project_lite::pin_project! {
    pub struct IdleTimeout<F> {
        #[pin]
        work: F,
        #[pin]
        timer: Sleep,
        span: Duration,
        counter: Arc<ByteCounter>,
    }
}

impl<F: Future> Future for IdleTimeout<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Poll::Ready(outcome) = this.work.poll(cx) {
            return Poll::Ready(Some(outcome));
        }
        loop {
            ready!(this.timer.as_mut().poll(cx));
            match this.counter.last_sent.lock().map(|last| last + *this.span) {
                Some(due) if due > this.timer.deadline() => this.timer.as_mut().reset(due),
                _ => return Poll::Ready(None),
            }
        }
    }
}
