//! What is computed once for a session, so that each of its requests is cheap to record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::counters::{self, COUNTS, Counters};
use super::queue::AuditQuota;
use super::{Exposition, Record, encode, label};
use crate::domain::{Segment, SessionId, SessionRecord};

/// How long a session's series outlast it, so that their last values are scraped.
pub const LINGER: Duration = Duration::from_secs(300);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// Sessions beyond this many have no series of their own, and count only in the totals.
const MAX_LISTED: usize = 50_000;

#[derive(Default)]
pub struct SessionTelemetry {
    /// `None` for clients that have no active session.
    pub(super) id: Option<SessionId>,
    pub(super) profile: Arc<str>,
    pub(super) pool: Option<Segment>,
    /// The session's part of each audit line. Empty for clients that have no session.
    pub(super) fields: Vec<u8>,
    pub(super) quota: Arc<AuditQuota>,
    series: Option<Arc<Series>>,
    /// Keeps the session's entry from being swept.
    user: Option<TaskTrackerToken>,
}

struct Series {
    labels: String,
    counts: [AtomicU64; COUNTS],
}

impl SessionTelemetry {
    /// A copy of the audit line of one of the session's requests.
    pub fn line(&self, record: &Record<'_>) -> Vec<u8> {
        let mut line = Vec::new();
        encode::LineStart::default().write(&mut line, record);
        encode::after_start(&mut line, &self.fields, record);
        line
    }

    /// An account whose lines name the session, and count against this one's quota.
    pub(super) fn naming(&self, session: &SessionRecord) -> Self {
        Self { fields: encode::session(session), quota: self.quota.clone(), ..Self::default() }
    }

    pub(super) fn count(&self, counters: Counters) {
        let Some(series) = &self.series else { return };
        for (sum, amount) in series.counts.iter().zip(counters.0) {
            if amount != 0 {
                sum.fetch_add(amount, Relaxed);
            }
        }
    }
}

pub struct Accounts {
    session_metrics: bool,
    known: Mutex<Known>,
}

struct Known {
    sessions: HashMap<SessionId, SeriesEntry>,
    swept: Instant,
}

#[derive(Default)]
struct SeriesEntry {
    /// Counts the session's open accounts.
    users: TaskTracker,
    quota: Arc<AuditQuota>,
    /// One for each profile that it has had: together they add up to its usage.
    series: Vec<Arc<Series>>,
    unused_since: Option<Instant>,
}

impl Accounts {
    pub fn new(session_metrics: bool) -> Self {
        let known = Known { sessions: HashMap::default(), swept: Instant::now() };
        Self { session_metrics, known: Mutex::new(known) }
    }

    pub fn open(&self, session: &SessionRecord, now: Instant) -> SessionTelemetry {
        let mut account = SessionTelemetry {
            id: Some(session.id.clone()),
            profile: session.profile.as_str().into(),
            pool: session.pool.clone(),
            fields: encode::session(session),
            ..SessionTelemetry::default()
        };
        let labels =
            [label("session", session.id.as_str()), label("profile", &session.profile)].join(",");
        let mut known = self.known.lock();
        known.sweep(now);
        if known.sessions.len() >= MAX_LISTED && !known.sessions.contains_key(&session.id) {
            return account;
        }
        let entry = known.sessions.entry(session.id.clone()).or_default();
        entry.unused_since = None;
        account.user = Some(entry.users.token());
        account.quota = entry.quota.clone();
        account.series = self.session_metrics.then(|| entry.series(labels));
        account
    }

    pub fn expose(&self, out: &mut Exposition, now: Instant) {
        if !self.session_metrics {
            return;
        }
        let series: Vec<Arc<Series>> = {
            let mut known = self.known.lock();
            known.sweep(now);
            known.sessions.values().flat_map(|entry| &entry.series).cloned().collect()
        };
        let read =
            |series: &Series| Counters(series.counts.each_ref().map(|sum| sum.load(Relaxed)));
        let rows: Vec<_> = series.iter().map(|series| (&series.labels, read(series))).collect();
        counters::expose(out, "postern_session_", &rows);
    }
}

impl Known {
    fn sweep(&mut self, now: Instant) {
        if now.duration_since(self.swept) < SWEEP_INTERVAL {
            return;
        }
        self.swept = now;
        self.sessions.retain(|_, entry| {
            !entry.users.is_empty()
                || now.duration_since(*entry.unused_since.get_or_insert(now)) < LINGER
        });
    }
}

impl SeriesEntry {
    fn series(&mut self, labels: String) -> Arc<Series> {
        if let Some(series) = self.series.iter().find(|series| series.labels == labels) {
            return series.clone();
        }
        let series = Arc::new(Series { labels, counts: Default::default() });
        self.series.push(series.clone());
        series
    }
}
