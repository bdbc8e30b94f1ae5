//! The requests that are open now. Those that last are copied to the journal, so that a crash
//! cannot lose their record. A short one costs a slot in its thread's table, and no I/O.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::encode::{self, Amounts, LineStart};
use super::journal::Journal;
use super::sharded::Sharded;
use super::{Interruption, Outcome, Record, SessionTelemetry, Subject};
use crate::domain::{ApprovalId, Grant, Measured, RequestId, Time, Via};
use crate::policy::{Intent, Operation, RuleSource, Service};

/// With [`SCAN_EVERY`], a request is in the journal before it is a second old.
const JOURNAL_AFTER: Duration = Duration::from_millis(500);
pub const SCAN_EVERY: Duration = Duration::from_millis(200);
/// A thread's table is locked for this many slots at a time.
const SCAN_CHUNK: usize = 128;

/// What the audit line of a request would say if the process died now.
pub struct OpenRequest {
    pub id: RequestId,
    pub time: Time,
    pub started: Instant,
    pub source: IpAddr,
    pub via: Via,
    pub intent: Intent,
    pub decision: Outcome,
    pub rule: Option<Arc<RuleSource>>,
    pub grants: Vec<Arc<Grant>>,
    pub operation: Option<(Arc<Service>, Arc<Operation>)>,
    pub approval: Option<ApprovalId>,
    pub session: Arc<SessionTelemetry>,
    pub bytes: Arc<dyn Transferred>,
    /// It is journalled before the store holds any money for it, however short it is.
    pub may_be_charged: bool,
}

pub trait Transferred: Send + Sync {
    /// The bytes sent, and those received.
    fn so_far(&self) -> (u64, u64);
}

/// A request's place among the open ones.
#[derive(Clone, Copy)]
pub struct OpenKey {
    shard: u32,
    slot: u32,
}

#[derive(Default)]
pub struct OpenRequests {
    shards: Sharded<Table>,
    pub journal: Journal,
}

#[derive(Default)]
struct Table {
    slots: Slab<Slot>,
    /// Journalled requests whose line has been queued.
    finished: Vec<RequestId>,
}

struct Slot {
    request: OpenRequest,
    /// When its entry in the journal is next written.
    due: Instant,
    is_journalled: bool,
}

impl OpenRequests {
    /// With a `key`, it replaces what was known of the same request.
    pub fn track(&self, key: Option<OpenKey>, request: OpenRequest) -> Option<OpenKey> {
        if !self.journal.is_enabled() {
            return None;
        }
        let mut slot = Slot { due: request.started + JOURNAL_AFTER, is_journalled: false, request };
        let shard = key.map_or_else(Sharded::<Table>::local_index, |key| key.shard as usize);
        let mut table = self.shards.at(shard);
        if let Some(old) = key.and_then(|key| table.slots.try_remove(key.slot as usize)) {
            slot.is_journalled = old.is_journalled;
        }
        if slot.request.may_be_charged {
            slot.write(&self.journal, Instant::now());
        }
        Some(OpenKey { shard: shard as u32, slot: table.slots.insert(slot) as u32 })
    }

    /// Call it once, after the request's line has been queued.
    pub fn finish(&self, key: OpenKey) {
        let mut table = self.shards.at(key.shard as usize);
        let slot = table.slots.try_remove(key.slot as usize);
        table.finished.extend(slot.filter(|it| it.is_journalled).map(|it| it.request.id));
    }

    /// For a request of an earlier process, whose line has been queued.
    pub fn finish_recovered(&self, id: RequestId) {
        self.shards.local().finished.push(id);
    }

    pub fn take_finished(&self) -> Vec<RequestId> {
        self.shards.each().flat_map(|mut table| std::mem::take(&mut table.finished)).collect()
    }

    pub fn journal_those_that_last(&self) {
        let now = Instant::now();
        let sizes = Vec::from_iter(self.shards.each().map(|mut table| {
            if table.slots.is_empty() && table.slots.capacity() > 8 * SCAN_CHUNK {
                table.slots = Slab::new();
            }
            if table.slots.is_empty() { 0 } else { table.slots.capacity() }
        }));
        for (shard, size) in sizes.into_iter().enumerate() {
            for start in (0..size).step_by(SCAN_CHUNK) {
                let mut table = self.shards.at(shard);
                for key in start..start + SCAN_CHUNK {
                    if let Some(slot) = table.slots.get_mut(key).filter(|slot| slot.due <= now) {
                        slot.write(&self.journal, now);
                    }
                }
            }
        }
    }
}

impl Slot {
    /// It is due again when its age has doubled, so that a long stream is written only a few times.
    fn write(&mut self, journal: &Journal, now: Instant) {
        let request = &self.request;
        let duration = now.saturating_duration_since(request.started);
        (self.due, self.is_journalled) = (now + duration.max(JOURNAL_AFTER), true);
        let (bytes_sent, bytes_received) = request.bytes.so_far();
        let record = Record {
            time: request.time,
            request_id: request.id,
            source: request.source,
            via: request.via,
            subject: match &request.intent {
                Intent::Request(facts) => Subject::Request(facts),
                Intent::Tunnel(to) => Subject::Tunnel(to),
                Intent::Postgres(facts) => Subject::Postgres(facts),
            },
            decision: request.decision,
            refusal: None,
            rule: request.rule.as_deref(),
            grants: &request.grants,
            service: request.operation.as_ref().map(|(service, _)| &*service.name),
            operation: request.operation.as_ref().map(|(_, operation)| &*operation.name),
            approval: request.approval.as_ref(),
            status: None,
            bytes_sent,
            bytes_received,
            duration,
            timings: Measured::NONE,
            response: None,
            error: Some(Interruption::Crashed),
            charge: None,
        };
        journal.add(request.id, request.may_be_charged, |line| {
            LineStart::default().write(line, &record);
            encode::decision(line, &request.session.fields, &record);
            Amounts::of(&record).close(line);
        });
    }
}
