//! Memory for a body or a message that has to be held whole. It waits for space.
//!
//! Buffers that each hold a part and wait for the rest would wait for ever. So they grow freely only
//! while half of the quota is unused, and after that one at a time, in order, each to its end.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::{sleep, timeout};

use super::ResourceKind::Memory;
use super::{Allocation, Fill, NODE, ResourceQuota, SMALL_BUFFER};
use crate::domain::{Code, Refusal};

const MAX_WAIT: Duration = Duration::from_secs(30);
/// Waiters look again this often, which keeps freeing memory as cheap as a subtraction.
const FIRST_IN_LINE_INTERVAL: Duration = Duration::from_millis(5);
const OTHERS_INTERVAL: Duration = Duration::from_millis(250);

pub struct Buffer {
    quota: Arc<ResourceQuota>,
    memory: Allocation,
    growing: Option<OwnedMutexGuard<()>>,
}

impl Buffer {
    pub fn new(quota: &Arc<ResourceQuota>) -> Self {
        Self { quota: quota.clone(), memory: quota.memory(), growing: None }
    }

    /// Makes space for `needed` bytes, and for `copy` more that parsing or editing them may take.
    /// The copy is left out where it would take the buffer past half of the quota. Such a buffer
    /// is then the only one of its size.
    pub async fn reserve(&mut self, needed: usize, copy: usize) -> Result<(), Refusal> {
        if needed <= SMALL_BUFFER || needed + copy <= self.memory.amount() {
            return Ok(());
        }
        let limit = self.quota.limit(Memory).min(NODE.largest_share(Memory));
        // Any closer to the limit, it would wait for the memory of its own connection.
        if needed > limit / 4 * 3 {
            let message = format!(
                "Postern has to hold this whole, and has {} MiB for the session",
                limit >> 20
            );
            let fix = "send less, or raise `max_memory` in the profile or for the node";
            return Err(Refusal::new(Code::TooLarge, message).fix(fix));
        }
        let wanted = (needed + copy).min(limit / 2).max(needed).max(self.memory.amount());
        let fill = if self.growing.is_some() { Fill::Most } else { Fill::Half };
        if self.memory.try_set(wanted, fill) {
            return Ok(());
        }
        match Box::pin(timeout(MAX_WAIT, self.wait_for(wanted))).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.quota.refusal(Memory)),
        }
    }

    /// It will not grow again, so the next in line may.
    pub fn stop_growing(&mut self) {
        self.growing = None;
    }

    /// Counts what is held in the end, which can be more or less than was reserved.
    pub fn finish(mut self, bytes: usize) -> Allocation {
        self.memory.set(bytes);
        self.memory
    }

    async fn wait_for(&mut self, wanted: usize) {
        let Self { quota, memory, growing } = self;
        if growing.is_none() {
            *growing = quota.growing.clone().try_lock_owned().ok();
        }
        if growing.is_some() && memory.try_set(wanted, Fill::Most) {
            return;
        }
        NODE.count_wait(Memory);
        if growing.is_none() {
            tokio::select! {
                guard = quota.growing.clone().lock_owned() => *growing = Some(guard),
                () = retry(memory, wanted, Fill::Half, OTHERS_INTERVAL) => return,
            }
        }
        retry(memory, wanted, Fill::Most, FIRST_IN_LINE_INTERVAL).await;
    }
}

async fn retry(memory: &mut Allocation, wanted: usize, fill: Fill, interval: Duration) {
    while !memory.try_set(wanted, fill) {
        sleep(interval).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    fn quota_of(bytes: usize) -> Arc<ResourceQuota> {
        let quota = ResourceQuota::new();
        quota.set_limit(Memory, bytes);
        quota
    }

    #[tokio::test(start_paused = true)]
    async fn buffers_that_grow_side_by_side_all_finish_within_the_limit() {
        let quota = quota_of(64 << 20);
        let grow = async || {
            let mut buffer = Buffer::new(&quota);
            for mebibytes in 1..=10 {
                buffer.reserve(mebibytes << 20, mebibytes << 20).await.unwrap();
                assert!(!quota.is_exceeded());
                sleep(Duration::from_millis(1)).await;
            }
        };
        join_all((0..100).map(|_| grow())).await;
        assert_eq!(quota.used(Memory), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn what_can_never_fit_is_refused_at_once_and_a_wait_ends() {
        let quota = quota_of(8 << 20);
        let (mut first, mut second) = (Buffer::new(&quota), Buffer::new(&quota));
        assert_eq!(first.reserve(8 << 20, 0).await.unwrap_err().code, Code::TooLarge);
        first.reserve(6 << 20, 6 << 20).await.unwrap();
        first.stop_growing();
        assert_eq!(second.reserve(2 << 20, 0).await.unwrap_err().code, Code::RateLimited);
    }
}
