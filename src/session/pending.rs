//! Connections that count against no session: not yet identified, or about to be refused. A body
//! that is being read for its token counts as one more.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::limits::{RateLimit, RateLimiters};
use crate::domain::client_of;
use crate::policy::Profile;
use crate::resources::{Fill, NODE, ResourceKind, ResourceQuota};
use crate::scheduler::AbortHandle;

/// An aborted connection gives its memory back once its worker has dropped it.
const EVICTION_PAUSE: Duration = Duration::from_millis(2);
const MAX_EVICTION_ROUNDS: usize = 100;
/// A source loses one in this many of its connections at a time, and none if it has fewer.
const EVICTION_DIVISOR: usize = 16;
/// On a small node fewer can fill the memory, so a source is sure of only one for each this much.
const MEMORY_FOR_EACH_KEPT: usize = 16 << 20;

/// When it is full the oldest is aborted, so that silent connections cannot keep others out. A
/// source that has a quarter of them loses its own oldest instead.
pub struct PendingConnections {
    capacity: usize,
    waiting: Mutex<Waiting>,
    limiters: RateLimiters,
    /// All unauthenticated clients together get one session's memory.
    pub quota: Arc<ResourceQuota>,
}

#[derive(Default)]
struct Waiting {
    last_number: u64,
    by_number: BTreeMap<u64, (IpAddr, AbortHandle)>,
    by_source: HashMap<IpAddr, BTreeSet<u64>>,
}

pub struct PendingSlot {
    pending: Arc<PendingConnections>,
    number: u64,
}

impl PendingConnections {
    pub fn new(capacity: usize) -> Arc<Self> {
        let ((waiting, limiters), quota) = (Default::default(), ResourceQuota::new());
        quota.set_limit(ResourceKind::Memory, Profile::DEFAULT_MEMORY);
        Arc::new(Self { capacity, waiting, limiters, quota })
    }

    pub fn enter(self: &Arc<Self>, source: IpAddr, abort_handle: AbortHandle) -> PendingSlot {
        let (source, waiting) = (client_of(source), &mut *self.waiting.lock());
        if waiting.by_number.len() >= self.capacity {
            let own = waiting.by_source.get(&source).filter(|own| own.len() > self.capacity / 4);
            let oldest = own.and_then(BTreeSet::first).or(waiting.by_number.keys().next()).copied();
            oldest.and_then(|number| waiting.remove(number)).inspect(AbortHandle::abort);
        }
        waiting.last_number += 1;
        let number = waiting.last_number;
        waiting.by_number.insert(number, (source, abort_handle));
        waiting.by_source.entry(source).or_default().insert(number);
        PendingSlot { pending: self.clone(), number }
    }

    /// Aborts the oldest connections of the source that has the most, until `bytes` more fit in the
    /// shared memory. Where that source is the one that asks, it has to be near the limit first,
    /// so that its own large bodies take turns.
    pub async fn evict_for(&self, source: IpAddr, bytes: usize, fill: Fill) {
        let source = client_of(source);
        let fits = |fill| self.quota.has_space(ResourceKind::Memory, bytes, fill);
        for _ in 0..MAX_EVICTION_ROUNDS {
            if fits(fill) || !self.waiting.lock().evict(fits(Fill::Most).then_some(source)) {
                return;
            }
            Box::pin(tokio::time::sleep(EVICTION_PAUSE)).await;
        }
    }

    pub fn abort_everything(&self) {
        self.waiting.lock().by_number.values().for_each(|(_, task)| task.abort());
    }

    /// All unauthenticated clients together get one session's rate.
    pub async fn throttle(&self, limit: RateLimit) -> bool {
        self.limiters.throttle(limit).await
    }
}

impl Waiting {
    /// False if it aborted nothing.
    fn evict(&mut self, spared: Option<IpAddr>) -> bool {
        let fewest = EVICTION_DIVISOR.min(NODE.limit(ResourceKind::Memory) / MEMORY_FOR_EACH_KEPT);
        let largest = self.by_source.iter().max_by_key(|(_, own)| own.len());
        let largest = largest.filter(|(_, own)| own.len() >= fewest);
        let Some((_, own)) = largest.filter(|(source, _)| Some(**source) != spared) else {
            return false;
        };
        let oldest = Vec::from_iter(own.iter().copied().take(own.len().div_ceil(EVICTION_DIVISOR)));
        oldest.iter().filter_map(|number| self.remove(*number)).for_each(|task| task.abort());
        true
    }

    fn remove(&mut self, number: u64) -> Option<AbortHandle> {
        let (source, abort_handle) = self.by_number.remove(&number)?;
        let own = self.by_source.get_mut(&source)?;
        if own.remove(&number) && own.is_empty() {
            self.by_source.remove(&source);
        }
        Some(abort_handle)
    }
}

impl Drop for PendingSlot {
    fn drop(&mut self) {
        self.pending.waiting.lock().remove(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_source_pushes_out_only_its_own_connections() {
        for (neighbour, flooder) in
            [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2"), ("2001:db8:1::1", "2001:db8:2::N")]
        {
            let pending = PendingConnections::new(8);
            let enter = |source: &str| {
                let task = AbortHandle::new_pair().0;
                (pending.enter(source.parse().unwrap(), task.clone()), task)
            };
            let (_slot, neighbour) = enter(neighbour);
            let flood = (0..100).map(|n| enter(&flooder.replace('N', &n.to_string())));
            let flood = Vec::from_iter(flood);
            assert_eq!(flood.iter().filter(|(_, task)| !task.is_aborted()).count(), 7);
            assert!(!neighbour.is_aborted(), "{flooder}");
        }
    }
}
