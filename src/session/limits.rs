//! Each session's rate limits.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Work that a sandbox can cause besides its requests.
#[derive(Clone, Copy)]
pub enum RateLimit {
    NewLeaf,
    Dns,
    /// A call of the sandbox's own API that reads the store.
    StoreRead,
    /// A request of Postern's own, to count the tokens of a prompt.
    TokenCount,
}

impl RateLimit {
    pub(super) const COUNT: usize = 4;

    fn quota(self) -> Quota {
        let (per_second, burst, max_wait) = match self {
            Self::NewLeaf => (100, 100, 5),
            Self::Dns => (500, 1000, 0),
            Self::StoreRead => (50, 50, 2),
            Self::TokenCount => (2, 20, 5),
        };
        Quota { per_second, burst, max_wait: Duration::from_secs(max_wait) }
    }
}

#[derive(Default)]
pub(super) struct RateLimiters([Rate; RateLimit::COUNT]);

impl RateLimiters {
    /// Waits until the rate allows one more. False at once if that would take too long.
    pub async fn throttle(&self, limit: RateLimit) -> bool {
        let Some(wait) = self.0[limit as usize].reserve(limit.quota(), Instant::now()) else {
            return false;
        };
        if !wait.is_zero() {
            Box::pin(tokio::time::sleep(wait)).await;
        }
        true
    }
}

#[derive(Clone, Copy)]
pub(super) struct Quota {
    pub per_second: u32,
    pub burst: u32,
    pub max_wait: Duration,
}

impl Quota {
    /// A second's worth may come at once, and none waits.
    pub fn each_second(count: u32) -> Self {
        Self { per_second: count, burst: count, max_wait: Duration::ZERO }
    }
}

/// The time up to which the rate is used up, in nanoseconds (the generic cell rate algorithm).
#[derive(Default)]
pub(super) struct Rate(AtomicU64);

impl Rate {
    /// Takes the next free slot, and says how long it is until then.
    pub fn reserve(&self, quota: Quota, now: Instant) -> Option<Duration> {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let now = now.saturating_duration_since(*EPOCH).as_nanos() as u64;
        let step = 1_000_000_000u64.checked_div(quota.per_second.into())?;
        let mut wait = Duration::ZERO;
        let next = |taken: u64| {
            let until = taken.max(now) + step;
            wait =
                Duration::from_nanos((until - now).saturating_sub(step * u64::from(quota.burst)));
            (wait <= quota.max_wait).then_some(until)
        };
        self.0.fetch_update(Relaxed, Relaxed, next).ok().map(|_| wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_the_rate_holds() {
        let (rate, quota) = (Rate::default(), Quota::each_second(10));
        let start = Instant::now() + Duration::from_secs(60);
        let passed = |at| (0..50).filter(|_| rate.reserve(quota, at).is_some()).count();
        assert_eq!(passed(start), 10);
        assert_eq!(passed(start + Duration::from_millis(300)), 3);
        assert_eq!(passed(start + Duration::from_secs(60)), 10);
    }

    #[test]
    fn callers_that_may_wait_are_spaced_out() {
        let quota = Quota { per_second: 10, burst: 1, max_wait: Duration::from_millis(200) };
        let (rate, now) = (Rate::default(), Instant::now() + Duration::from_secs(60));
        let waits = [(); 4].map(|()| rate.reserve(quota, now).map(|wait| wait.as_millis()));
        assert_eq!(waits, [Some(0), Some(100), Some(200), None]);
    }
}
