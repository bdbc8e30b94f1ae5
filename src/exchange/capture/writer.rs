//! The queue of finished captures, and the task that stores them within the limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::mask::Masker;
use super::{Exchange, har};
use crate::domain::{Auth, CaptureSettings, SessionId, Time};
use crate::exchange::ProxyState;
use crate::store::{CaptureRow, CaptureStore, StoreError};
use crate::vault::Vault;

/// Once this many bytes wait, of one session or of all, further requests are only counted.
const MAX_QUEUED_OF_SESSION: usize = 16 << 20;
const MAX_QUEUED: usize = 64 << 20;
/// The same for one session's entries in a batch, as a small body can decode to a large one.
const MAX_DECODED_OF_SESSION: usize = 48 << 20;
/// How long a batch waits for the keys that it has to mask.
const KEYS_TIMEOUT: Duration = Duration::from_secs(2);
/// Lets one transaction take many captures.
const BATCH_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
/// Other nodes add to a session's size too, so it is read again after this long.
const SIZES_KEPT: Duration = Duration::from_secs(10);
/// How long a process that is ending, or a reader, waits for the queue to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Captures {
    pub store: CaptureStore,
    /// Processes with other configs use the store too, so each capture keeps its own retention.
    is_shared: bool,
    pending: Mutex<Pending>,
    has_pending: Notify,
    /// Held while a batch is written.
    written: Arc<tokio::sync::Mutex<Written>>,
}

#[derive(Default)]
struct Pending {
    sessions: HashMap<SessionId, SessionQueue>,
    size: usize,
}

#[derive(Default)]
struct SessionQueue {
    exchanges: Vec<Exchange>,
    size: usize,
    skipped: u64,
}

#[derive(Default)]
struct Written {
    /// What each session has in the store, and when that was read.
    sizes: HashMap<SessionId, (u64, Instant)>,
    bytes_since_sweep: u64,
    swept: Option<Instant>,
    /// It has swept since it first stored anything.
    has_limited: bool,
    is_failing: bool,
}

impl Captures {
    pub fn new(store: CaptureStore, is_shared: bool) -> Arc<Self> {
        let (pending, has_pending, written) = Default::default();
        Arc::new(Self { store, is_shared, pending, has_pending, written })
    }

    pub(super) fn queue(&self, exchange: Exchange) {
        let Pending { sessions, size } = &mut *self.pending.lock();
        let queue = sessions.entry(exchange.snapshot.record.id.clone()).or_default();
        if queue.size >= MAX_QUEUED_OF_SESSION || *size >= MAX_QUEUED {
            queue.skipped += 1;
        } else {
            let added = exchange.size();
            (queue.size, *size) = (queue.size + added, *size + added);
            queue.exchanges.push(exchange);
        }
        self.has_pending.notify_one();
    }

    /// Never returns.
    pub async fn keep_writing(proxy: &ProxyState) {
        loop {
            if !Self::write(proxy).await {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            let _ =
                tokio::time::timeout(SWEEP_INTERVAL, proxy.captures.has_pending.notified()).await;
            tokio::time::sleep(BATCH_DELAY).await;
        }
    }

    /// Waits, for a bounded time, until what this node has queued is stored.
    pub async fn flush(proxy: &ProxyState) {
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, Self::write(proxy)).await;
    }

    /// False if the store failed.
    async fn write(proxy: &ProxyState) -> bool {
        let (captures, vault) = (proxy.captures.clone(), proxy.vault.clone());
        let mut written = captures.written.clone().lock_owned().await;
        let (settings, telemetry) =
            (proxy.sessions.config().config.capture, proxy.telemetry.clone());
        let sessions = std::mem::take(&mut *captures.pending.lock()).sessions;
        read_keys(&sessions, &vault).await;
        let work = move || {
            let counts = Vec::from_iter(
                sessions
                    .iter()
                    .map(|(id, queue)| (id.clone(), queue.exchanges.len() as u64 + queue.skipped)),
            );
            let stored = written.store(&captures.store, sessions, &vault, &settings);
            match &stored {
                Ok((stored, skipped)) => telemetry.count_captures(*stored, *skipped),
                Err(_) => captures.count_as_skipped(counts),
            }
            let outcome = stored.and_then(|_| written.sweep_if_due(&captures, &settings));
            match (std::mem::replace(&mut written.is_failing, outcome.is_err()), &outcome) {
                (false, Err(error)) => tracing::warn!("cannot store captures: {error}"),
                (true, Ok(())) => tracing::info!("captures are being stored again"),
                _ => {}
            }
            outcome.is_ok()
        };
        tokio::task::spawn_blocking(work).await.unwrap_or(false)
    }

    /// The counts are stored once the store is back, so that an export says what it lacks.
    fn count_as_skipped(&self, counts: Vec<(SessionId, u64)>) {
        for (session, count) in counts {
            self.pending.lock().sessions.entry(session).or_default().skipped += count;
            self.has_pending.notify_one();
        }
    }
}

/// A prompt may quote a key that no request has needed yet. A token is not minted for this.
async fn read_keys(sessions: &HashMap<SessionId, SessionQueue>, vault: &Arc<Vault>) {
    let mut reads = Vec::new();
    for Exchange { snapshot, .. } in sessions.values().filter_map(|queue| queue.exchanges.last()) {
        for credential in snapshot.placeholders() {
            if matches!(credential.service.auth, Some(Auth::Key(_)))
                && snapshot.slot(vault, &credential).last_scrubber().is_none()
            {
                reads.push(async move { snapshot.slot(vault, &credential).get().await });
            }
        }
    }
    let _ = tokio::time::timeout(KEYS_TIMEOUT, join_all(reads)).await;
}

impl Written {
    /// Gives how many were stored, and how many skipped.
    fn store(
        &mut self,
        store: &CaptureStore,
        sessions: HashMap<SessionId, SessionQueue>,
        vault: &Arc<Vault>,
        settings: &CaptureSettings,
    ) -> Result<(u64, u64), StoreError> {
        self.sizes.retain(|_, (_, read)| read.elapsed() < SIZES_KEPT);
        let (mut rows, mut all_skipped) = (Vec::new(), BTreeMap::new());
        for (session, SessionQueue { exchanges, mut skipped, .. }) in sessions {
            let (mut size, read) = match self.sizes.get(&session) {
                Some(known) => *known,
                None => (store.totals(&session, settings.kept_since())?.0, Instant::now()),
            };
            let (mut masker, mut decoded): (Option<Masker>, _) = (None, 0);
            for exchange in exchanges {
                if size >= settings.max_session_size || decoded >= MAX_DECODED_OF_SESSION {
                    skipped += 1;
                    continue;
                }
                masker.take_if(|it| !it.is_for(&exchange.snapshot));
                let masker = masker.get_or_insert_with(|| Masker::new(&exchange.snapshot, vault));
                let (entry, work) = har::entry(&exchange, masker, settings.max_body);
                let Exchange { time, id, is_call, .. } = exchange;
                let row = CaptureRow::new(session.clone(), time, id, is_call, entry.as_bytes())?;
                (size, decoded) = (size + row.size(), decoded + work.max(entry.len()));
                rows.push(row);
            }
            all_skipped.extend((skipped > 0).then(|| (session.clone(), skipped)));
            self.sizes.insert(session, (size, read));
        }
        let counts = (rows.len() as u64, all_skipped.values().sum());
        if counts != (0, 0) {
            self.bytes_since_sweep += rows.iter().map(CaptureRow::size).sum::<u64>();
            store.add(rows, all_skipped, Time::now() + settings.retention)?;
        }
        Ok(counts)
    }

    fn sweep_if_due(
        &mut self,
        captures: &Captures,
        settings: &CaptureSettings,
    ) -> Result<(), StoreError> {
        let is_due = self.swept.is_none_or(|swept| swept.elapsed() >= SWEEP_INTERVAL);
        let step = if captures.is_shared && !self.has_limited { 0 } else { settings.max_size / 16 };
        if is_due || self.bytes_since_sweep > step {
            self.has_limited |= self.bytes_since_sweep > 0;
            (self.swept, self.bytes_since_sweep) = (Some(Instant::now()), 0);
            let (since, max_size) = match captures.is_shared {
                // A run that captures nothing must not delete what others have kept.
                true if !self.has_limited => (Time::default(), u64::MAX),
                true => (Time::default(), settings.max_size),
                false => (settings.kept_since(), settings.max_size),
            };
            captures.store.sweep(since, max_size)?;
        }
        Ok(())
    }
}
