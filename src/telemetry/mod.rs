//! Metrics, the audit log and traces. The first two are fed by one call, [`Telemetry::record`], so they agree.

mod backward;
mod counters;
mod encode;
mod exposition;
mod journal;
mod line;
mod logging;
mod metrics;
mod open;
mod queue;
mod record;
mod refused;
mod session;
mod sharded;
mod sink;
#[cfg(test)]
mod tests;
mod trace;
mod writer;

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::broadcast;

pub use backward::{AuditLog, LogPosition};
pub use exposition::{Exposition, label};
pub use journal::{Abandoned, JournalEntry};
pub use line::{Kind, Line};
pub use logging::init_logging;
pub use open::{OpenKey, OpenRequest, Transferred};
pub use record::{Interruption, Outcome, Record, Subject, UpstreamResponse};
pub use refused::{Reason, RefusedHost};
pub use session::SessionTelemetry;
pub use sink::AuditSink;
pub use trace::{TraceParent, Tracer};
pub use writer::RecentLines;

use crate::domain::{Charge, Code, Refusal, Segment, SessionRecord, Usage};
use crate::upstream::Upstream;
use metrics::Metrics;
use open::OpenRequests;
use queue::AuditQueue;
use refused::RefusedHosts;
use session::Accounts;
use writer::AuditWriter;

/// How long a request waits for the audit log before it is refused.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(2);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Telemetry {
    accounts: Accounts,
    /// Used for every record that has no session.
    unauthenticated: SessionTelemetry,
    metrics: Metrics,
    refused: RefusedHosts,
    queue: Arc<AuditQueue>,
    open: Arc<OpenRequests>,
    writer: AuditWriter,
    tracer: OnceLock<Tracer>,
}

impl Telemetry {
    pub fn new(sink: AuditSink, session_metrics: bool) -> io::Result<Arc<Self>> {
        let queue = Arc::new(AuditQueue::new());
        let open = Arc::<OpenRequests>::default();
        Ok(Arc::new(Self {
            accounts: Accounts::new(session_metrics),
            unauthenticated: SessionTelemetry::default(),
            metrics: Metrics::new().map_err(io::Error::other)?,
            refused: RefusedHosts::default(),
            writer: AuditWriter::start(sink, queue.clone(), open.clone())?,
            tracer: OnceLock::new(),
            queue,
            open,
        }))
    }

    /// If the `OTEL_*` variables ask for it. A mistake in them stops nothing else, as they are often
    /// set for a whole machine.
    pub fn start_tracing(&self, upstream: Arc<Upstream>) {
        match Tracer::from_env(upstream, self.metrics.trace_exports.clone()) {
            Ok(tracer) => drop(tracer.map(|tracer| self.tracer.set(tracer))),
            Err(error) => tracing::warn!("no traces are exported: {error:#}"),
        }
    }

    pub fn tracer(&self) -> Option<&Tracer> {
        self.tracer.get()
    }

    pub async fn stop_tracing(&self) {
        if let Some(tracer) = self.tracer() {
            tracer.stop().await;
        }
    }

    /// Call it again whenever the record changes. The session's series outlive the last `Arc` by
    /// some minutes.
    pub fn account(&self, session: &SessionRecord) -> Arc<SessionTelemetry> {
        Arc::new(self.accounts.open(session, Instant::now()))
    }

    /// For the token of a session that is over. Its client has the limits of one with no session.
    pub fn former_account(&self, session: &SessionRecord) -> Arc<SessionTelemetry> {
        Arc::new(self.unauthenticated.naming(session))
    }

    /// Awaited before each request, so that none is forwarded unless it can be audited.
    pub async fn wait_for_capacity(
        &self,
        account: Option<&SessionTelemetry>,
    ) -> Result<(), Refusal> {
        let quota = &account.unwrap_or(&self.unauthenticated).quota;
        let has_capacity = || self.queue.has_capacity(quota);
        // Boxed, so that the rare wait adds nothing to the size of every request's future.
        if has_capacity() || Box::pin(self.writer.wait_until(has_capacity, CAPACITY_TIMEOUT)).await
        {
            return Ok(());
        }
        let message = "Postern cannot write its audit log fast enough to record this request";
        Err(Refusal::new(Code::Overloaded, message)
            .fix("try again; if it lasts, the operator must check the audit log's disk or pipe"))
    }

    /// Counts one request, tunnel, failed handshake or refused name, and queues its line. Never blocks.
    pub fn record(&self, account: Option<&SessionTelemetry>, record: &Record<'_>) {
        let account = account.unwrap_or(&self.unauthenticated);
        self.metrics.count(account, record);
        self.refused.count(account, record);
        if self.queue.push(account, record) {
            self.writer.wake();
        }
    }

    /// Gives the function that writes the journal's entries out at once.
    pub fn start_journal(&self, folder: &Path) -> impl Fn() + Clone + Send + Sync + use<> {
        self.open.journal.enable(folder);
        let open = self.open.clone();
        move || open.journal.flush()
    }

    /// From here on, a crash does not lose the request's record. `key` is what an earlier call for
    /// the same request gave.
    pub fn track(&self, key: Option<OpenKey>, request: OpenRequest) -> Option<OpenKey> {
        self.open.track(key, request)
    }

    /// Call it after [`Self::record`].
    pub fn untrack(&self, key: OpenKey) {
        self.open.finish(key);
    }

    /// Queues the line of a request that an earlier process left open. `read` is that line, parsed.
    pub fn record_recovered(&self, entry: JournalEntry, read: &Line, charge: Option<&Charge>) {
        let JournalEntry { id, may_be_charged, mut line } = entry;
        self.open.journal.add(id, may_be_charged, |out| out.extend_from_slice(&line));
        if let Some(charge) = charge {
            line.truncate(line.len() - b"}\n".len());
            encode::cost(&mut line, read.details.model.as_deref(), charge);
            line.extend_from_slice(b"}\n");
        }
        self.queue.push_line(&line);
        self.open.finish_recovered(id);
    }

    /// Batches of whole lines, from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Bytes> {
        self.follow().1
    }

    /// The latest batches, and all that come after them.
    pub fn follow(&self) -> (RecentLines, broadcast::Receiver<Bytes>) {
        self.writer.follow()
    }

    /// Says that other processes may have written lines before now, which this one does not hold.
    pub fn note_earlier_lines(&self) {
        self.writer.note_earlier_lines();
    }

    pub fn reopen(&self) {
        self.writer.reopen();
    }

    /// Waits, for a bounded time, until all that was recorded has been written.
    pub async fn flush(&self) {
        if !self.writer.flush(FLUSH_TIMEOUT).await {
            tracing::error!("the last audit lines could not be written");
        }
    }

    pub fn count_held(&self) -> metrics::HeldRequest {
        self.metrics.count_held()
    }

    pub fn count_captures(&self, stored: u64, skipped: u64) {
        self.metrics.captures.with_label_values(&["stored"]).inc_by(stored);
        self.metrics.captures.with_label_values(&["skipped"]).inc_by(skipped);
    }

    pub fn reloaded(&self, ok: bool) {
        self.metrics.reloaded(ok);
    }

    pub fn last_reload_ok(&self) -> bool {
        self.metrics.last_reload_ok()
    }

    pub fn audit_up(&self) -> bool {
        !self.queue.is_stalled()
    }

    /// All that this process has recorded.
    pub fn totals(&self) -> Usage {
        self.metrics.totals()
    }

    /// The most refused first: to the sessions of one pool, or to all.
    pub fn refused_hosts(&self, pool: Option<&Segment>) -> Vec<RefusedHost> {
        self.refused.ranked(pool)
    }

    /// For sessions whose request would now pass.
    pub fn forget_refusal(&self, host: &RefusedHost, reason: &Reason, sessions: &[Segment]) {
        self.refused.forget(host, reason, sessions);
    }

    /// With thousands of sessions this takes milliseconds: call it off the runtimes.
    pub fn expose(&self, out: &mut Exposition) {
        self.metrics.expose(out);
        self.accounts.expose(out, Instant::now());
        let up = u8::from(self.audit_up());
        out.gauge("postern_audit_up", "Whether the audit log can be written.", up);
        let queued = self.queue.bytes();
        out.gauge("postern_audit_queued_bytes", "Audit lines that wait to be written.", queued);
    }
}
