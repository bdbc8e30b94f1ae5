//! The first step of every request: it is counted against its session's limits.

use std::sync::Arc;

use http::HeaderMap;

use super::counter::ByteCounter;
use super::grants::GrantUses;
use super::record::RequestRecord;
use super::refusal::Refused;
use super::state::ProxyState;
use crate::domain::Refusal;
use crate::resources::{Fill, size_of_fields};
use crate::session::{Caller, SessionSnapshot, Stream};
use crate::telemetry::Interruption;

/// About 4 KiB of text, in thirty fields.
const SMALL_HEAD: usize = 12 << 10;

/// A request that is within its session's rate and has one of its streams. Nothing can be
/// forwarded with it: that takes the permit that `authorize` makes of it.
pub struct Admission {
    pub proxy: Arc<ProxyState>,
    pub record: Box<RequestRecord>,
    pub snapshot: Arc<SessionSnapshot>,
    pub counter: Arc<ByteCounter>,
    pub(super) stream: Arc<Stream>,
}

impl Admission {
    pub fn new(
        proxy: &Arc<ProxyState>,
        record: Box<RequestRecord>,
        caller: Result<Caller, Refusal>,
    ) -> impl Future<Output = Result<Self, Refused>> {
        Self::open(proxy, record, caller, true)
    }

    /// It also checks the node's lease, and waits until the audit log can take the record.
    /// Without `takes_stream`, the limit on streams does not apply.
    pub(super) async fn open(
        proxy: &Arc<ProxyState>,
        mut record: Box<RequestRecord>,
        caller: Result<Caller, Refusal>,
        takes_stream: bool,
    ) -> Result<Self, Refused> {
        let opened = caller.and_then(|caller| {
            let counter = ByteCounter::new(&caller.session);
            let (snapshot, stream) = caller.open(takes_stream)?;
            record.session = Some((snapshot.clone(), counter.clone()));
            let stream = stream?;
            proxy.sessions.check_lease(record.time)?;
            Ok((snapshot, counter, Arc::new(stream)))
        });
        let (snapshot, counter, stream) = match opened {
            Ok(opened) => opened,
            Err(refusal) => return Err(Refused { record, refusal }),
        };
        let mut admission = Self { proxy: proxy.clone(), record, snapshot, counter, stream };
        match proxy.telemetry.wait_for_capacity(Some(&admission.snapshot.account)).await {
            Ok(()) => Ok(admission),
            Err(refusal) => Err(admission.refuse(refusal)),
        }
    }

    /// Counts a head as memory, unless it is small.
    pub(super) fn count_head(
        &self,
        fields: &HeaderMap,
        target: usize,
        fill: Fill,
    ) -> Result<(), Refusal> {
        // The target is also copied for the record.
        let size = size_of_fields(fields) + 2 * target;
        if size <= SMALL_HEAD {
            return Ok(());
        }
        self.stream.reserve_memory(size, fill)
    }

    /// For a request that has waited, and is to be evaluated again.
    pub(super) fn move_to(&mut self, snapshot: Arc<SessionSnapshot>) {
        self.record.session = Some((snapshot.clone(), self.counter.clone()));
        self.snapshot = snapshot;
    }

    pub fn refuse(&mut self, refusal: Refusal) -> Refused {
        Refused { record: self.record.take(), refusal }
    }

    /// Why the request has ended, if it is dropped before it is finished.
    pub(super) fn interruption(&self) -> Interruption {
        if self.stream.was_aborted() { Interruption::Revoked } else { Interruption::Cancelled }
    }

    /// For a request that Postern makes on behalf of this one, or that travels inside it.
    pub(super) fn related(&self) -> (Box<RequestRecord>, Caller) {
        let RequestRecord { source, via, .. } = *self.record;
        let mut record = RequestRecord::new(&self.proxy.telemetry, source, via);
        record.uses = GrantUses::within(&self.record.grants);
        (record, self.stream.caller())
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if !self.record.is_finished() {
            self.record.finish(Some(self.interruption()));
        }
    }
}
