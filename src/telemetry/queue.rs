//! Audit lines on their way to the writer, and the limits on how many may wait.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::encode::{self, Amounts, LineStart};
use super::sharded::Sharded;
use super::{Outcome, Record, SessionTelemetry, Subject};
use crate::domain::Refusal;

/// A thread that has queued this much wakes the writer before its next interval.
const WAKE_AT: usize = 256 << 10;
/// What one session may have waiting before its requests are held back.
pub const SESSION_QUOTA: u64 = 1 << 20;
/// The same for one thread, whatever the sessions.
const THREAD_QUOTA: usize = 16 << 20;
/// A sink that takes nothing for this long holds back every request.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// This many of a session's refusals each second get a line each. Beyond it, alike ones are merged.
pub const REFUSALS_PER_SECOND: u64 = 100;
/// What all clients without a session can have written in a minute. Beyond it, they are only counted.
pub const UNAUTHENTICATED_QUOTA: u64 = 256 << 10;
/// Those counts are written in one of this many rounds.
const COUNTS_EVERY: u64 = 10;
const NOT_WRITING: i64 = -1;

pub struct AuditQueue {
    shards: Sharded<Pending>,
    /// Of clients without a session, past their quota.
    counts: Mutex<Pending>,
    /// Up to this round, each takes those counts.
    counts_until: AtomicU64,
    /// Counts the times that the writer has emptied the queue.
    round: AtomicU64,
    full: AtomicBool,
    started: Instant,
    /// When the writer last made progress, in milliseconds after `started`.
    writing_since: AtomicI64,
}

#[derive(Default)]
struct Pending {
    line_start: LineStart,
    lines: Vec<u8>,
    merged: Merged,
    bytes: usize,
}

/// Refusal lines that later refusals may be merged into, keyed by the fields that must match.
type Merged = HashMap<Vec<u8>, (Vec<u8>, Amounts)>;

/// How much of the queue one session has used.
#[derive(Default)]
pub struct AuditQuota {
    bytes_this_round: Windowed,
    refusals_this_second: Windowed,
    bytes_this_minute: Windowed,
}

impl AuditQueue {
    pub fn new() -> Self {
        Self {
            shards: Sharded::default(),
            counts: Mutex::default(),
            counts_until: AtomicU64::new(0),
            round: AtomicU64::new(0),
            full: AtomicBool::new(false),
            started: Instant::now(),
            writing_since: AtomicI64::new(NOT_WRITING),
        }
    }

    pub fn has_capacity(&self, quota: &AuditQuota) -> bool {
        quota.bytes_this_round.get(self.round()) < SESSION_QUOTA
            && !self.full.load(Relaxed)
            && !self.is_stalled()
    }

    /// Never drops a record, as its request has already happened. True if the writer should wake.
    pub fn push(&self, account: &SessionTelemetry, record: &Record<'_>) -> bool {
        let mut pending = self.shards.local();
        let added = if account.id.is_none() {
            self.add_unauthenticated(&mut pending, account, record)
        } else if self.is_flood(account, record) {
            pending.merge_line(account, record, !self.has_capacity(&account.quota))
        } else {
            pending.add_line(account, record)
        };
        let before = pending.bytes;
        pending.bytes += added;
        if pending.bytes >= THREAD_QUOTA {
            self.full.store(true, Relaxed);
        }
        account.quota.bytes_this_round.add(self.round(), added as u64);
        before < WAKE_AT && pending.bytes >= WAKE_AT
    }

    pub fn push_line(&self, line: &[u8]) {
        let mut pending = self.shards.local();
        pending.lines.extend_from_slice(line);
        pending.bytes += line.len();
    }

    /// Anyone who reaches a listener can cause these, so past their quota a line has none of their text.
    fn add_unauthenticated(
        &self,
        pending: &mut Pending,
        account: &SessionTelemetry,
        record: &Record<'_>,
    ) -> usize {
        let (start, minute) = (pending.lines.len(), second_of_end(record) / 60);
        let added = pending.add_line(account, record);
        if account.quota.bytes_this_minute.add(minute, added as u64) <= UNAUTHENTICATED_QUOTA {
            return added;
        }
        pending.lines.truncate(start);
        let message = "clients without a session have used their share of the audit log";
        let refusal = record.refusal.map(|refusal| Refusal::new(refusal.code, message));
        let bare = Record { subject: Subject::Unreadable, refusal: refusal.as_ref(), ..*record };
        self.counts.lock().merge_line(&SessionTelemetry::default(), &bare, true);
        0
    }

    /// Gives the number of a round that will take all that is queued now.
    pub fn flush(&self) -> u64 {
        // The next round may begin before this is stored.
        let round = self.round() + 2;
        self.counts_until.fetch_max(round, SeqCst);
        round
    }

    fn is_flood(&self, account: &SessionTelemetry, record: &Record<'_>) -> bool {
        let (quota, second) = (&account.quota, second_of_end(record));
        record.decision == Outcome::Deny
            && record.charge.is_none()
            && (quota.refusals_this_second.add(second, 1) > REFUSALS_PER_SECOND
                || !self.has_capacity(quota))
    }

    /// Empties the queue and starts the next round, whose number it gives.
    pub fn drain(&self) -> (u64, Vec<u8>) {
        let round = self.round.fetch_add(1, SeqCst) + 1;
        let mut batch = Vec::with_capacity(self.bytes());
        for mut pending in self.shards.each() {
            batch.append(&mut pending.lines);
            pending.lines.shrink_to(2 * WAKE_AT);
            pending.bytes = 0;
            if pending.merged.is_empty() {
                continue;
            }
            let merged = std::mem::take(&mut pending.merged);
            drop(pending);
            write_merged(merged, &mut batch);
        }
        if round.is_multiple_of(COUNTS_EVERY) || round <= self.counts_until.load(SeqCst) {
            write_merged(std::mem::take(&mut self.counts.lock().merged), &mut batch);
        }
        self.full.store(false, Relaxed);
        (round, batch)
    }

    pub fn round(&self) -> u64 {
        self.round.load(SeqCst)
    }

    pub fn bytes(&self) -> usize {
        self.shards.each().map(|pending| pending.bytes).sum()
    }

    /// The writer calls this before each chunk that it writes, and after the last.
    pub fn set_writing(&self, writing: bool) {
        self.writing_since.store(if writing { self.age() } else { NOT_WRITING }, Relaxed);
    }

    pub fn is_stalled(&self) -> bool {
        let since = self.writing_since.load(Relaxed);
        since != NOT_WRITING && self.age() - since >= STALL_TIMEOUT.as_millis() as i64
    }

    fn age(&self) -> i64 {
        self.started.elapsed().as_millis() as i64
    }
}

/// A slow request began in an earlier window, and by its start would open that window again.
fn second_of_end(record: &Record<'_>) -> u64 {
    (record.time + record.duration).millis().unsigned_abs() / 1000
}

fn write_merged(merged: Merged, batch: &mut Vec<u8>) {
    for (line, amounts) in merged.into_values() {
        batch.extend_from_slice(&line);
        amounts.close(batch);
    }
}

impl Pending {
    fn add_line(&mut self, account: &SessionTelemetry, record: &Record<'_>) -> usize {
        let start = self.lines.len();
        self.line_start.write(&mut self.lines, record);
        encode::after_start(&mut self.lines, &account.fields, record);
        self.lines.len() - start
    }

    /// Over quota, refusals are merged by session and code alone, which bounds a flood's memory.
    fn merge_line(
        &mut self,
        account: &SessionTelemetry,
        record: &Record<'_>,
        over_quota: bool,
    ) -> usize {
        let mut line = Vec::with_capacity(512);
        self.line_start.write(&mut line, record);
        let line_start = line.len();
        encode::decision(&mut line, &account.fields, record);
        let key = if over_quota {
            let code = record.refusal.map_or("", |refusal| refusal.code.as_str());
            [code.as_bytes(), &account.fields].concat()
        } else {
            line[line_start..].to_vec()
        };
        if let Some((first, amounts)) = self.merged.get_mut(&key) {
            amounts.count += 1;
            amounts.mixed |= !first.ends_with(&line[line_start..]);
            amounts.bytes_sent += record.bytes_sent;
            amounts.bytes_received += record.bytes_received;
            return 0;
        }
        let added = key.len() + line.len();
        self.merged.insert(key, (line, Amounts::of(record)));
        added
    }
}

/// A count that starts again in each window. Threads that meet at a window's edge may lose an
/// addition, which a limit can bear.
#[derive(Default)]
struct Windowed {
    window: AtomicU64,
    count: AtomicU64,
}

impl Windowed {
    fn add(&self, window: u64, amount: u64) -> u64 {
        if self.window.load(Relaxed) != window {
            self.count.store(0, Relaxed);
            self.window.store(window, Relaxed);
        }
        self.count.fetch_add(amount, Relaxed) + amount
    }

    fn get(&self, window: u64) -> u64 {
        if self.window.load(Relaxed) == window { self.count.load(Relaxed) } else { 0 }
    }
}
