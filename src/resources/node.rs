//! What all quotas together may hold, and each one's share of it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::ResourceKind;

/// Memory and descriptors belong to the process, so there is one.
pub static NODE: NodeResources = NodeResources([const { Totals::new() }; 2]);

/// A session can have this much for as long as the node has any.
const ASSURED_MEMORY: usize = 4 << 20;
const ASSURED_DESCRIPTORS: usize = 8;

pub struct NodeResources([Totals; 2]);

struct Totals {
    used: AtomicUsize,
    limit: AtomicUsize,
    waits: AtomicU64,
    refusals: AtomicU64,
}

impl Totals {
    const fn new() -> Self {
        let (used, limit) = (AtomicUsize::new(0), AtomicUsize::new(usize::MAX / 2));
        Self { used, limit, waits: AtomicU64::new(0), refusals: AtomicU64::new(0) }
    }
}

impl NodeResources {
    pub fn set_limit(&self, kind: ResourceKind, limit: usize) {
        self.0[kind as usize].limit.store(limit, Relaxed);
    }

    pub fn limit(&self, kind: ResourceKind) -> usize {
        self.0[kind as usize].limit.load(Relaxed)
    }

    pub fn used(&self, kind: ResourceKind) -> usize {
        // Workers add and subtract in any order, so for a moment it can be below zero.
        self.0[kind as usize].used.load(Relaxed).cast_signed().max(0).cast_unsigned()
    }

    /// How often work has had to wait for it.
    pub fn waits(&self, kind: ResourceKind) -> u64 {
        self.0[kind as usize].waits.load(Relaxed)
    }

    pub fn refusals(&self, kind: ResourceKind) -> u64 {
        self.0[kind as usize].refusals.load(Relaxed)
    }

    pub fn count_wait(&self, kind: ResourceKind) {
        self.0[kind as usize].waits.fetch_add(1, Relaxed);
    }

    pub(super) fn count_refusal(&self, kind: ResourceKind) {
        self.0[kind as usize].refusals.fetch_add(1, Relaxed);
    }

    pub(super) fn change(&self, kind: ResourceKind, from: usize, to: usize) {
        if from != to {
            self.0[kind as usize].used.fetch_add(to.wrapping_sub(from), Relaxed);
        }
    }

    /// The most that a quota which holds `own` can have now.
    pub(super) fn share(&self, kind: ResourceKind, own: usize) -> usize {
        let limit = self.limit(kind);
        let assured = match kind {
            ResourceKind::Memory => ASSURED_MEMORY.min(limit / 64),
            ResourceKind::Descriptors => ASSURED_DESCRIPTORS,
        };
        share(limit, self.used(kind).saturating_sub(own), assured)
    }

    /// The most that a quota could have if it were alone.
    pub(super) fn largest_share(&self, kind: ResourceKind) -> usize {
        share(self.limit(kind), 0, 0)
    }
}

/// Three quarters go to whoever asks first. Of the rest, each gets a sixteenth of what the others
/// have left, so it takes dozens of greedy sessions to leave a modest one short.
fn share(limit: usize, others: usize, assured: usize) -> usize {
    let left = limit.saturating_sub(others);
    left.saturating_sub(limit / 4).max(left / 16).max(assured.min(left))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_sessions_never_pass_the_limit_and_leave_some_for_the_next() {
        let (limit, mut used) = (2 << 30, 0);
        for session in 0..200 {
            let taken = share(limit, used, ASSURED_MEMORY).min(256 << 20);
            assert!(taken >= ASSURED_MEMORY || session > 50, "session {session} gets {taken}");
            used += taken;
        }
        assert_eq!(used, limit);
    }
}
