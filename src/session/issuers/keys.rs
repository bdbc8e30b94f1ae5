//! One issuer's published keys. However many JWTs arrive, they are fetched at a bounded rate.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::credential::identity_token::PublicKey;

/// From the end of one fetch to the start of the next.
const MIN_INTERVAL: Duration = Duration::from_secs(10);
/// Older keys still serve while they are fetched again.
const REFRESH_AFTER: Duration = Duration::from_secs(600);
/// How long a key that the issuer has withdrawn can still serve.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// Requests that may wait for a fetch.
const MAX_WAITING: usize = 1024;

#[derive(Clone, Default)]
pub struct KeyCache(watch::Sender<State>);

#[derive(Default)]
struct State {
    keys: Vec<Arc<PublicKey>>,
    fetched: Option<Instant>,
    attempted: Option<Instant>,
    is_fetching: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum NoKey {
    /// The issuer does not list it.
    Unknown,
    Unavailable,
}

impl KeyCache {
    /// `fetch` is a task of its own on `runtime`, so that no client can cancel it by leaving.
    pub async fn find<F: Future<Output = Option<Vec<PublicKey>>> + Send + 'static>(
        &self,
        is_wanted: impl Fn(&PublicKey) -> bool,
        runtime: &Handle,
        fetch: impl FnOnce() -> F,
    ) -> Result<Arc<PublicKey>, NoKey> {
        let (known, is_fresh) = {
            let state = self.0.borrow();
            (state.find(&is_wanted), is_within(state.fetched, REFRESH_AFTER))
        };
        if (known.is_err() || !is_fresh) && self.0.send_if_modified(State::start_fetch) {
            let (state, fetching) = (self.0.clone(), fetch());
            runtime.spawn(async move {
                let keys = fetching.await;
                state.send_modify(|state| state.finish_fetch(keys));
            });
        }
        if known.is_ok() {
            return known;
        } else if self.0.receiver_count() >= MAX_WAITING {
            return Err(NoKey::Unavailable);
        }
        let mut changes = self.0.subscribe();
        let state = changes.wait_for(|state| !state.is_fetching).await;
        state.map_err(|_| NoKey::Unavailable)?.find(&is_wanted)
    }
}

impl State {
    fn find(&self, is_wanted: impl Fn(&PublicKey) -> bool) -> Result<Arc<PublicKey>, NoKey> {
        match self.keys.iter().find(|key| is_wanted(key)) {
            Some(key) if is_within(self.fetched, MAX_AGE) => Ok(key.clone()),
            None if self.fetched == self.attempted => Err(NoKey::Unknown),
            _ => Err(NoKey::Unavailable),
        }
    }

    fn start_fetch(&mut self) -> bool {
        let is_due = !self.is_fetching && !is_within(self.attempted, MIN_INTERVAL);
        self.is_fetching |= is_due;
        is_due
    }

    fn finish_fetch(&mut self, keys: Option<Vec<PublicKey>>) {
        (self.is_fetching, self.attempted) = (false, Some(Instant::now()));
        if let Some(keys) = keys {
            (self.keys, self.fetched) = (keys.into_iter().map(Arc::new).collect(), self.attempted);
        }
    }
}

fn is_within(time: Option<Instant>, span: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < span)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;
    use tokio::time::sleep;

    use super::*;

    const ONE_KEY: &str = r#"{"keys": [{"kty": "RSA", "n": "AQAB", "e": "AQAB"}]}"#;
    const NO_KEY: &str = r#"{"keys": []}"#;
    const DOWN: &str = "";
    const LATENCY: Duration = Duration::from_secs(1);

    #[derive(Default)]
    struct Fixture(KeyCache, Cell<usize>);

    impl Fixture {
        async fn find(&self, is_listed: bool, published: &'static str) -> Result<(), NoKey> {
            let fetch = || {
                self.1.set(self.1.get() + 1);
                sleep(LATENCY).map(move |()| PublicKey::all_in(published.as_bytes()).ok())
            };
            self.0.find(|_| is_listed, &Handle::current(), fetch).await.map(drop)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn unknown_keys_make_one_fetch_in_each_interval_and_none_can_cancel_it() {
        let issuer = Fixture::default();
        assert!(issuer.find(false, ONE_KEY).now_or_never().is_none());
        assert_eq!(issuer.find(true, ONE_KEY).await, Ok(()));
        for _ in 0..1000 {
            assert_eq!(issuer.find(false, ONE_KEY).await, Err(NoKey::Unknown));
            sleep(MIN_INTERVAL / 400).await;
        }
        assert_eq!(issuer.1.get(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn keys_outlast_a_short_outage_and_a_withdrawn_one_stops_serving() {
        let issuer = Fixture::default();
        assert_eq!(issuer.find(true, ONE_KEY).await, Ok(()));
        sleep(REFRESH_AFTER).await;
        assert_eq!(issuer.find(true, DOWN).now_or_never(), Some(Ok(())));
        sleep(MAX_AGE).await;
        assert_eq!(issuer.find(true, DOWN).await, Err(NoKey::Unavailable));
        assert_eq!(issuer.find(true, ONE_KEY).await, Err(NoKey::Unavailable));
        sleep(MIN_INTERVAL).await;
        assert_eq!(issuer.find(true, ONE_KEY).await, Ok(()));
        sleep(REFRESH_AFTER).await;
        assert_eq!(issuer.find(true, NO_KEY).await, Ok(()));
        sleep(2 * LATENCY).await;
        assert_eq!(issuer.find(true, NO_KEY).await, Err(NoKey::Unknown));
    }
}
