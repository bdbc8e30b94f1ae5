//! One task for each credential in use fetches it, renews it and withdraws it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::source::{FetchedSecret, SecretSource, SecretSources};
use super::{Material, Unavailable};
use crate::credential::Scrubber;
use crate::domain::{Secret, Time, VaultSettings};

pub const FETCH_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a new session waits to hear whether a cached value has been rotated.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// A failing source is retried no more often than this, however many requests need the secret.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long a credential that no session holds is kept for the next.
const UNUSED_TTL: Duration = Duration::from_secs(600);
/// How many values of one credential, old and new, are scrubbed from responses.
const MAX_SCRUBBED_VALUES: usize = 8;

pub type EntryHandle = (Arc<CacheEntry>, TaskTrackerToken);

pub struct Cache {
    entries: Mutex<HashMap<SecretSource, Arc<CacheEntry>>>,
    runtime: Handle,
    refresh: Duration,
    outage_grace: Duration,
    failures: AtomicU64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Health {
    /// Credentials whose last fetch worked.
    pub fresh: usize,
    /// Those that serve from the cache while their source fails.
    pub stale: usize,
    pub unavailable: usize,
    /// Failed fetches since the start.
    pub failures: u64,
}

#[derive(Default)]
pub struct CacheEntry {
    current: ArcSwapOption<Current>,
    /// It outlasts a value that is withdrawn, which the service may still echo.
    pub scrubber: ArcSwapOption<Scrubber>,
    /// The values so far, the newest last.
    pub known: Mutex<Vec<Secret>>,
    /// When the last fetch that worked began, in milliseconds.
    read_at: AtomicI64,
    /// The latest time since which a request wants it read.
    wanted_since: AtomicI64,
    /// Whether the last fetch failed a moment ago. It is sent after every fetch.
    backing_off: watch::Sender<bool>,
    failing: AtomicBool,
    needs_login: AtomicBool,
    /// A session's id or `vars` chose the secret, so there may well be none.
    pub is_chosen: AtomicBool,
    /// It is such a secret, and there is none.
    is_missing: AtomicBool,
    wanted: Notify,
    /// Nothing is fetched until a request first needs the value.
    started: AtomicBool,
    /// Only one session uses it.
    pub is_private: bool,
    /// Ends the refresher of a private entry, which keeps the values that it has.
    pub stopped: CancellationToken,
    /// Counts the slots that refer to this entry.
    users: TaskTracker,
    /// When the latest of those slots was made.
    taken: Mutex<Option<Instant>>,
}

struct Current {
    material: Arc<Material>,
    /// By the wall clock, which runs on while a laptop sleeps.
    until: Option<SystemTime>,
}

impl Cache {
    pub fn new(settings: &VaultSettings) -> Arc<Self> {
        Arc::new(Self {
            entries: Mutex::default(),
            runtime: Handle::current(),
            refresh: settings.refresh,
            outage_grace: settings.outage_grace,
            failures: AtomicU64::new(0),
        })
    }

    /// The entry is kept fresh for as long as the token, or a clone of it, lives.
    pub fn entry(
        self: &Arc<Self>,
        source: SecretSource,
        sources: &Arc<SecretSources>,
    ) -> EntryHandle {
        let mut entries = self.entries.lock();
        let entry = entries.entry(source).or_insert_with_key(|source| {
            let entry = Arc::<CacheEntry>::default();
            self.runtime.spawn(self.refresher(source.clone(), sources, &entry).run());
            entry
        });
        *entry.taken.lock() = Some(Instant::now());
        (entry.clone(), entry.users.token())
    }

    /// An entry that only one session uses, and that is dropped with its last token. It also
    /// scrubs the values of the entry that it `replaces`.
    pub fn private_entry(
        self: &Arc<Self>,
        source: SecretSource,
        sources: &Arc<SecretSources>,
        replaces: Option<&CacheEntry>,
    ) -> EntryHandle {
        let entry = Arc::new(CacheEntry { is_private: true, ..CacheEntry::default() });
        if let Some(old) = replaces {
            entry.known.lock().clone_from(&old.known.lock());
            entry.scrubber.store(old.scrubber.load_full());
        }
        let (token, users) = (entry.users.token(), entry.users.clone());
        users.close();
        let refresher = self.refresher(source, sources, &entry);
        let own = entry.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = own.stopped.cancelled() => {}
                () = users.wait() => {}
                () = refresher.run() => {}
            }
            // No request is to wait for a fetch.
            own.backing_off.send_replace(true);
        });
        (entry, token)
    }

    fn refresher(
        self: &Arc<Self>,
        source: SecretSource,
        sources: &Arc<SecretSources>,
        entry: &Arc<CacheEntry>,
    ) -> Refresher {
        let (cache, sources, entry) = (Arc::downgrade(self), sources.clone(), entry.clone());
        Refresher { cache, sources, source, entry, last_error: None }
    }

    pub fn forget(&self, matches: impl Fn(&SecretSource) -> bool) {
        for (_, entry) in self.entries.lock().iter().filter(|(source, _)| matches(source)) {
            entry.current.store(None);
            entry.backing_off.send_replace(false);
        }
    }

    /// Has these fetched again now. Their values serve meanwhile.
    pub fn renew(&self, matches: impl Fn(&SecretSource) -> bool) {
        // Later than any fetch that has begun.
        let since = Time::now().millis() + 1;
        for (_, entry) in self.entries.lock().iter().filter(|(source, _)| matches(source)) {
            entry.wanted_since.fetch_max(since, Ordering::AcqRel);
            entry.wanted.notify_one();
        }
    }

    pub fn health(&self) -> Health {
        let failures = self.failures.load(Ordering::Relaxed);
        let mut health = Health { failures, ..Health::default() };
        for entry in self.entries.lock().values() {
            match (entry.current().is_some(), entry.failing.load(Ordering::Relaxed)) {
                (true, false) => health.fresh += 1,
                (true, true) => health.stale += 1,
                (false, true) => health.unavailable += 1,
                (false, false) => {}
            }
        }
        health
    }
}

impl CacheEntry {
    pub fn current(&self) -> Option<Arc<Material>> {
        let current = self.current.load();
        let current = current.as_ref()?;
        let is_good = current.until.is_none_or(|until| SystemTime::now() < until);
        is_good.then(|| current.material.clone())
    }

    pub fn needs_login(&self) -> bool {
        self.needs_login.load(Ordering::Relaxed)
    }

    pub fn is_missing(&self) -> bool {
        self.is_missing.load(Ordering::Relaxed)
    }

    pub fn was_read_since(&self, time: Time) -> bool {
        self.read_at.load(Ordering::Acquire) >= time.millis()
    }

    /// Waits for a fetch that began at `since` or later, unless one has only just failed. In an
    /// outage, the last value will do.
    pub async fn fetched(&self, since: Time) -> Option<Arc<Material>> {
        let mut backing_off = self.backing_off.subscribe();
        let has_value = self.current().is_some();
        let is_settled = self.was_read_since(since) || self.failing.load(Ordering::Relaxed);
        if !(*backing_off.borrow_and_update() || (has_value && is_settled)) {
            self.started.store(true, Ordering::Release);
            self.wanted_since.fetch_max(since.millis(), Ordering::AcqRel);
            self.wanted.notify_one();
            let fetch = async {
                while backing_off.changed().await.is_ok() {
                    let is_done = self.was_read_since(since) && self.current().is_some();
                    if *backing_off.borrow_and_update() || is_done {
                        break;
                    }
                }
            };
            let limit = if has_value { RECHECK_TIMEOUT } else { FETCH_TIMEOUT + MIN_BACKOFF };
            let _ = timeout(limit, fetch).await;
        }
        self.current()
    }
}

struct Refresher {
    cache: Weak<Cache>,
    sources: Arc<SecretSources>,
    source: SecretSource,
    entry: Arc<CacheEntry>,
    /// The last failure that was logged.
    last_error: Option<String>,
}

impl Refresher {
    async fn run(mut self) {
        let (mut wait, mut retry) = (UNUSED_TTL, MIN_BACKOFF);
        loop {
            let _ = timeout(wait, self.wanted()).await;
            let Some(cache) = self.cache.upgrade().filter(|cache| !self.evict_if_unused(cache))
            else {
                return;
            };
            if !self.entry.started.load(Ordering::Acquire) {
                continue;
            }
            // The wanted time counts too, in case the clock has been set back.
            let began = Time::now().millis().max(self.entry.wanted_since.load(Ordering::Acquire));
            let fetched = timeout(FETCH_TIMEOUT, self.sources.fetch(&self.source)).await;
            let late = || Unavailable::Outage("a secret's source did not respond in time".into());
            match fetched.unwrap_or_else(|_| Err(late())) {
                Ok(fetched) => {
                    (wait, retry) = (fetched.renew_in.unwrap_or(cache.refresh), MIN_BACKOFF);
                    self.publish(fetched);
                    self.entry.read_at.fetch_max(began, Ordering::AcqRel);
                    self.entry.backing_off.send_replace(false);
                }
                Err(why) => {
                    self.fail(&cache, &why);
                    self.entry.backing_off.send_replace(true);
                    sleep(MIN_BACKOFF).await;
                    self.entry.backing_off.send_replace(false);
                    wait = retry.min(cache.refresh).saturating_sub(MIN_BACKOFF);
                    retry = (retry * 2).min(MAX_BACKOFF);
                }
            }
        }
    }

    /// Waits until a request needs a value that the last fetch did not supply.
    async fn wanted(&self) {
        loop {
            self.entry.wanted.notified().await;
            let since = Time::from_millis(self.entry.wanted_since.load(Ordering::Acquire));
            if self.entry.current().is_none() || !self.entry.was_read_since(since) {
                return;
            }
        }
    }

    fn evict_if_unused(&self, cache: &Cache) -> bool {
        let mut entries = cache.entries.lock();
        self.entry.users.is_empty()
            && self.entry.taken.lock().is_some_and(|taken| taken.elapsed() >= UNUSED_TTL)
            && entries.remove(&self.source).is_some()
    }

    fn publish(&mut self, FetchedSecret { key, secrets, expires, .. }: FetchedSecret) {
        let (mut is_new, mut known) = (false, self.entry.known.lock());
        for secret in secrets {
            let before = known.len();
            known.retain(|known| !known.is(secret.expose().as_bytes()));
            is_new |= known.len() == before;
            known.push(secret);
        }
        let surplus = known.len().saturating_sub(MAX_SCRUBBED_VALUES);
        known.drain(..surplus);
        let scrubber = self.entry.scrubber.load_full().filter(|_| !is_new);
        let scrubber = scrubber.unwrap_or_else(|| Arc::new(Scrubber::new(&known)));
        self.entry.scrubber.store(Some(scrubber.clone()));
        let material = Arc::new(Material { key, scrubber });
        self.entry.current.store(Some(Arc::new(Current { material, until: expires })));
        self.entry.failing.store(false, Ordering::Relaxed);
        self.entry.needs_login.store(false, Ordering::Relaxed);
        self.entry.is_missing.store(false, Ordering::Relaxed);
        if let Some(last_error) = self.last_error.take() {
            tracing::info!("a secret can be read again (it was: {last_error})");
        }
    }

    fn fail(&mut self, cache: &Cache, why: &Unavailable) {
        let needs_login = matches!(why, Unavailable::NeedsLogin(_));
        let is_missing =
            matches!(why, Unavailable::Missing(_)) && self.entry.is_chosen.load(Ordering::Relaxed);
        // A user who has not logged in, or has no secret, is no fault of the node's.
        let is_fault = !needs_login && !is_missing;
        cache.failures.fetch_add(u64::from(is_fault), Ordering::Relaxed);
        self.entry.failing.store(is_fault, Ordering::Relaxed);
        self.entry.needs_login.store(needs_login, Ordering::Relaxed);
        self.entry.is_missing.store(is_missing, Ordering::Relaxed);
        // In an outage, a token that has its own expiry is used until then.
        let kept = self.entry.current.load_full().and_then(|current| match why {
            Unavailable::Withheld(_) | Unavailable::Missing(_) | Unavailable::NeedsLogin(_) => None,
            Unavailable::Outage(_) => Some(Arc::new(Current {
                material: current.material.clone(),
                until: current.until.or(SystemTime::now().checked_add(cache.outage_grace)),
            })),
        });
        self.entry.current.store(kept);
        let error = why.to_string();
        if self.last_error.as_ref() != Some(&error) {
            let serving = self.entry.current().is_some();
            tracing::warn!(serving_last_value = serving, "cannot read a secret: {error}");
        }
        self.last_error = Some(error);
    }
}
