//! One task for each credential in use fetches it, renews it and withdraws it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::source::{FetchedSecret, SecretSource, SecretSources};
use super::{Material, Unavailable};
use crate::credential::Scrubber;
use crate::domain::{Secret, VaultSettings};

const FETCH_TIMEOUT: Duration = Duration::from_secs(20);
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
    /// Whether the last fetch failed a moment ago. It is sent after every fetch.
    backing_off: watch::Sender<bool>,
    failing: AtomicBool,
    wanted: Notify,
    /// Nothing is fetched until a request first needs the value.
    started: AtomicBool,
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
            let refresher = Refresher {
                cache: Arc::downgrade(self),
                sources: sources.clone(),
                source: source.clone(),
                entry: entry.clone(),
                known: Vec::new(),
                last_error: None,
            };
            self.runtime.spawn(refresher.run());
            entry
        });
        *entry.taken.lock() = Some(Instant::now());
        (entry.clone(), entry.users.token())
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

    /// Waits for the next fetch, unless one has only just failed.
    pub async fn fetched(&self) -> Option<Arc<Material>> {
        let mut backing_off = self.backing_off.subscribe();
        if !*backing_off.borrow_and_update() && self.current().is_none() {
            self.started.store(true, Ordering::Release);
            self.wanted.notify_one();
            timeout(FETCH_TIMEOUT + MIN_BACKOFF, backing_off.changed()).await.ok()?.ok()?;
        }
        self.current()
    }
}

struct Refresher {
    cache: Weak<Cache>,
    sources: Arc<SecretSources>,
    source: SecretSource,
    entry: Arc<CacheEntry>,
    /// The values so far, the newest last.
    known: Vec<Secret>,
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
            let fetched = timeout(FETCH_TIMEOUT, self.sources.fetch(&self.source)).await;
            let late = || Unavailable::Outage("a secret's source did not respond in time".into());
            match fetched.unwrap_or_else(|_| Err(late())) {
                Ok(fetched) => {
                    (wait, retry) = (fetched.renew_in.unwrap_or(cache.refresh), MIN_BACKOFF);
                    self.publish(fetched);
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
            if self.entry.current().is_none() {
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
        let mut is_new = false;
        for secret in secrets {
            let before = self.known.len();
            self.known.retain(|known| !known.is(secret.expose().as_bytes()));
            is_new |= self.known.len() == before;
            self.known.push(secret);
        }
        self.known.drain(..self.known.len().saturating_sub(MAX_SCRUBBED_VALUES));
        let scrubber = self.entry.scrubber.load_full().filter(|_| !is_new);
        let scrubber = scrubber.unwrap_or_else(|| Arc::new(Scrubber::new(&self.known)));
        self.entry.scrubber.store(Some(scrubber.clone()));
        let material = Arc::new(Material { key, scrubber });
        self.entry.current.store(Some(Arc::new(Current { material, until: expires })));
        self.entry.failing.store(false, Ordering::Relaxed);
        if let Some(last_error) = self.last_error.take() {
            tracing::info!("a secret can be read again (it was: {last_error})");
        }
    }

    fn fail(&mut self, cache: &Cache, why: &Unavailable) {
        cache.failures.fetch_add(1, Ordering::Relaxed);
        self.entry.failing.store(true, Ordering::Relaxed);
        // In an outage, a token that has its own expiry is used until then.
        let kept = self.entry.current.load_full().and_then(|current| match why {
            Unavailable::Withheld(_) => None,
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
