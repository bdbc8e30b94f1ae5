//! Holding the first connections of a sandbox that has started before its watcher has reported it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Sessions;

const HOLD: Duration = Duration::from_secs(2);
/// While a sandbox is known to be starting. A busy kubelet takes seconds to report an address.
const LONG_HOLD: Duration = Duration::from_secs(10);
/// An address that got no session in time is refused at once for this long.
const HOLD_AGAIN_AFTER: Duration = Duration::from_secs(5);
const MAX_HELD: usize = 4096;
const MAX_HELD_OF_ONE: usize = 64;

pub(super) struct Arrivals {
    by_address: Cache<IpAddr, Arc<Arrival>>,
    slots: Semaphore,
    starting: AtomicUsize,
}

/// Stands for a sandbox that will have a session, and whose address is not known yet.
pub struct StartingSandbox<'a>(&'a Arrivals);

impl Drop for StartingSandbox<'_> {
    fn drop(&mut self) {
        self.0.starting.fetch_sub(1, Relaxed);
    }
}

struct Arrival {
    until: Instant,
    slots: Semaphore,
    has_session: Notify,
}

impl Sessions {
    /// From now on, an address that has no session is given a moment to get one.
    pub fn expect_new_addresses(&self) {
        self.arrivals.get_or_init(Arrivals::new);
    }

    pub fn expect_sandbox(&self) -> StartingSandbox<'_> {
        let arrivals = self.arrivals.get_or_init(Arrivals::new);
        arrivals.starting.fetch_add(1, Relaxed);
        StartingSandbox(arrivals)
    }

    pub(super) async fn wait_for_session(&self, source: IpAddr) {
        if let Some(arrivals) = self.arrivals.get() {
            arrivals.hold(source, || self.at(source).is_some()).await;
        }
    }
}

impl Arrivals {
    fn new() -> Self {
        Self {
            by_address: Cache::new(MAX_HELD),
            slots: Semaphore::new(MAX_HELD),
            starting: AtomicUsize::new(0),
        }
    }

    async fn hold(&self, source: IpAddr, has_session: impl Fn() -> bool) {
        let now = Instant::now();
        self.by_address.remove_if(&source, |it| it.until + HOLD_AGAIN_AFTER <= now);
        let Ok(arrival) = self.by_address.get_or_insert_with(&source, || {
            let (slots, has_session) = (Semaphore::new(MAX_HELD_OF_ONE), Notify::new());
            Ok::<_, std::convert::Infallible>(Arc::new(Arrival {
                until: now + if self.starting.load(Relaxed) > 0 { LONG_HOLD } else { HOLD },
                slots,
                has_session,
            }))
        });
        let (Ok(_own), Ok(_shared)) = (arrival.slots.try_acquire(), self.slots.try_acquire())
        else {
            return;
        };
        let released = arrival.has_session.notified();
        if !has_session() {
            let _ = timeout_at(arrival.until, released).await;
        }
    }

    /// Called once the address has a session.
    pub(super) fn release(&self, source: IpAddr) {
        if let Some((_, arrival)) = self.by_address.remove(&source) {
            arrival.has_session.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    async fn time_held(arrivals: &Arrivals, host: u8) -> Duration {
        let began = Instant::now();
        arrivals.hold([10, 0, 0, host].into(), || false).await;
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_is_held_until_its_session_comes_and_not_again_if_none_does() {
        let (arrivals, soon) = (Arrivals::new(), Duration::from_millis(30));
        let release = async {
            sleep(soon).await;
            arrivals.release([10, 0, 0, 1].into());
        };
        let held = tokio::join!(time_held(&arrivals, 1), time_held(&arrivals, 2), release);
        assert_eq!(held, (soon, HOLD, ()));
        assert_eq!(time_held(&arrivals, 2).await, Duration::ZERO);
        sleep(HOLD_AGAIN_AFTER).await;
        let many = join_all((0..2 * MAX_HELD_OF_ONE).map(|_| time_held(&arrivals, 2))).await;
        assert_eq!(many.iter().filter(|it| **it == HOLD).count(), MAX_HELD_OF_ONE);
    }
}
