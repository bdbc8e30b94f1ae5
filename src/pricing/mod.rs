//! Keeps the prices current: downloads the table, caches it on disk, and follows that file.

mod cache;
mod download;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use utoipa::ToSchema;

use crate::domain::{PriceSettings, PriceSource, Time};
pub use crate::files::user_folder;
use crate::meter::{Fetched, Prices, built_in_date};
use crate::upstream::Upstream;

const MAX_TABLE: usize = 16 << 20;
const REFRESH_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// After a failure, and between the downloads that unknown models cause.
const RETRY_AFTER: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Pricing {
    prices: ArcSwap<Prices>,
    state: Mutex<FeedState>,
    /// Where a downloaded table is cached. Without one, it lasts as long as the process.
    folder: Option<PathBuf>,
    has_seen_unknown: AtomicBool,
    wake: Notify,
    failures: AtomicU64,
}

struct FeedState {
    settings: PriceSettings,
    /// Some operation is metered. Otherwise nothing is downloaded.
    is_needed: bool,
    /// Of the file that was last read.
    modified: Option<SystemTime>,
    problem: Option<String>,
}

/// The price table that is in use.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct PriceTable {
    /// Where it is refreshed from. Null if that is turned off.
    #[schema(required)]
    pub source: Option<String>,
    /// False while only the built-in table is in use.
    pub fetched: bool,
    /// When it was fetched, or else the day on which the built-in table was made.
    pub updated_at: Time,
    pub models: usize,
    /// Why the last attempt to refresh it failed.
    #[schema(required)]
    pub problem: Option<String>,
    /// Models for which it has an implausible value, so that the built-in one is used.
    pub implausible: Vec<String>,
}

impl Pricing {
    /// Reads the table that is on disk, if there is one.
    pub fn open(settings: &PriceSettings, is_needed: bool, folder: Option<&Path>) -> Arc<Self> {
        let state =
            FeedState { settings: settings.clone(), is_needed, modified: None, problem: None };
        let pricing = Arc::new(Self {
            prices: ArcSwap::from_pointee(Prices::new(settings, None)),
            state: state.into(),
            folder: folder.map(Into::into),
            has_seen_unknown: false.into(),
            wake: Notify::new(),
            failures: 0.into(),
        });
        if is_needed {
            pricing.read_if_changed();
        }
        pricing
    }

    pub fn prices(&self) -> Arc<Prices> {
        self.prices.load_full()
    }

    /// A table from another source is dropped.
    pub fn configure(&self, settings: &PriceSettings, is_needed: bool) {
        let mut state = self.state.lock();
        let mut fetched = self.prices.load().fetched().cloned();
        if state.settings.source != settings.source {
            (fetched, state.modified, state.problem) = (None, None, None);
        }
        (state.settings, state.is_needed) = (settings.clone(), is_needed);
        self.prices.store(Arc::new(Prices::new(settings, fetched)));
        self.wake.notify_one();
    }

    /// A model was called that no table lists. A newer one may.
    pub fn saw_unknown_model(&self) {
        if !self.has_seen_unknown.swap(true, Relaxed) {
            self.wake.notify_one();
        }
    }

    pub fn table(&self) -> PriceTable {
        let (prices, state) = (self.prices(), self.state.lock());
        let fetched = prices.fetched();
        PriceTable {
            source: state.settings.source.as_ref().map(ToString::to_string),
            fetched: fetched.is_some(),
            updated_at: fetched.map_or_else(built_in_date, |fetched| fetched.time),
            models: fetched.map_or_else(Prices::built_in_models, |fetched| fetched.models()),
            problem: state.problem.clone(),
            implausible: fetched.map(|fetched| fetched.implausible.clone()).unwrap_or_default(),
        }
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Never returns. No request waits for anything that it does. `follows_file` must be false
    /// where a sandbox runs as the user who owns the file.
    pub async fn keep_current(self: Arc<Self>, upstream: Arc<Upstream>, follows_file: bool) {
        // Until then, no download is made from that source.
        let mut pause: Option<(PriceSource, Instant)> = None;
        loop {
            if follows_file && self.state.lock().is_needed {
                let pricing = self.clone();
                let _ = spawn_blocking(move || pricing.read_if_changed()).await;
            }
            if let Some(source) = self.download_due()
                && pause
                    .as_ref()
                    .is_none_or(|(of, until)| *of != source || Instant::now() >= *until)
            {
                let is_for_model = self.has_seen_unknown.swap(false, Relaxed);
                let has_failed = self.download(&upstream).await.is_err();
                pause =
                    (has_failed || is_for_model).then(|| (source, Instant::now() + RETRY_AFTER));
            }
            let _ = timeout(POLL_INTERVAL, self.wake.notified()).await;
        }
    }

    fn download_due(&self) -> Option<PriceSource> {
        let state = self.state.lock();
        // A time in the future, from a clock that was wrong, would keep a table fresh for too long.
        let is_fresh =
            |it: &Arc<Fetched>| (it.time..it.time + REFRESH_INTERVAL).contains(&Time::now());
        let is_due = !self.prices.load().fetched().is_some_and(is_fresh)
            || self.has_seen_unknown.load(Relaxed);
        let source = state.settings.source.clone().filter(|_| state.is_needed && is_due);
        source.filter(|source| matches!(source, PriceSource::Url(_)))
    }

    /// Does nothing unless the source is a URL. After a failure, the table in use stays.
    pub async fn download(self: &Arc<Self>, upstream: &Upstream) -> anyhow::Result<()> {
        let Some(source) = self.state.lock().settings.source.clone() else { return Ok(()) };
        let PriceSource::Url(url) = &source else { return Ok(()) };
        let (json, pricing) = (download::get(upstream, url).await, self.clone());
        let install = move || {
            let time = Time::now();
            let table = json.and_then(|json| Ok((Fetched::parse(&json, time)?, json)));
            let (table, json) = table.inspect_err(|why| pricing.fail(&source, why))?;
            pricing.install(&source, table);
            let Some(path) = pricing.file(&source) else { return Ok(()) };
            let written = cache::write(&path, &source, time, &json)
                .with_context(|| format!("cannot write {}", path.display()));
            pricing.state.lock().modified = modified(&path);
            written.inspect_err(|why| tracing::warn!("the price table is not cached: {why:#}"))
        };
        spawn_blocking(install).await?
    }

    /// Follows a `file:` source, and a cache that `postern prices update` has written.
    fn read_if_changed(&self) {
        let Some(source) = self.state.lock().settings.source.clone() else { return };
        let Some(path) = self.file(&source) else { return };
        let is_cache = matches!(source, PriceSource::Url(_));
        // The epoch stands for a file that is missing, so that this is reported once.
        let modified = modified(&path).or((!is_cache).then_some(SystemTime::UNIX_EPOCH));
        if std::mem::replace(&mut self.state.lock().modified, modified) == modified {
            return;
        }
        match cache::read(&path, &source) {
            Ok(table) => self.install(&source, table),
            // The next download replaces it.
            Err(_) if is_cache => {}
            Err(why) => self.fail(&source, &why),
        }
    }

    fn file(&self, source: &PriceSource) -> Option<PathBuf> {
        match source {
            PriceSource::File(path) => Some(path.clone()),
            PriceSource::Url(_) => Some(self.folder.as_ref()?.join(cache::FILE_NAME)),
        }
    }

    fn install(&self, source: &PriceSource, table: Fetched) {
        let mut state = self.state.lock();
        if state.settings.source.as_ref() != Some(source) {
            return;
        }
        if let Some(first) = table.implausible.first() {
            let count = table.implausible.len();
            tracing::warn!(
                "{source} has implausible values for {count} models, such as {first:?}; the built-in ones are used"
            );
        }
        state.problem = None;
        self.prices.store(Arc::new(Prices::new(&state.settings, Some(Arc::new(table)))));
    }

    fn fail(&self, source: &PriceSource, why: &anyhow::Error) {
        tracing::warn!("the prices are not refreshed from {source}: {why:#}");
        self.failures.fetch_add(1, Relaxed);
        self.state.lock().problem = Some(format!("{why:#}"));
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
