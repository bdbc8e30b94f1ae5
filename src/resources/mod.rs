//! Memory and descriptors, counted against a session's quota and against the node's.
//!
//! Whatever holds either for a sandbox owns an [`Allocation`]. New work asks first, and waits or is
//! refused. What has arrived already is counted without asking, and from half of a quota on, its
//! connections read only as much as they can pass on.

mod buffer;
pub mod host;
mod node;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::domain::{Code, Refusal};
pub use buffer::Buffer;
pub use node::{NODE, NodeResources};

/// How much is read at a time, and the HTTP/2 stream window, while memory is short. A buffer of this
/// size is part of what each request and connection is counted as.
pub const SMALL_BUFFER: usize = 16 << 10;
/// The node counts memory in these steps, so that most changes touch nothing that workers share.
const NODE_STEP: usize = 64 << 10;

tokio::task_local!(static CURRENT: RefCell<Option<Arc<ResourceQuota>>>);

/// Gives a task a current quota, which starts as that of the calling task.
pub fn scope<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(RefCell::new(current()), work)
}

/// What the calling task's sockets and queues hold counts against `quota` from now on.
pub fn set_current(quota: &Arc<ResourceQuota>) {
    let _ = CURRENT.try_with(|current| {
        if current.borrow().as_ref().is_none_or(|current| !Arc::ptr_eq(current, quota)) {
            current.replace(Some(quota.clone()));
        }
    });
}

/// `None` outside the tasks that serve sandboxes.
pub fn current() -> Option<Arc<ResourceQuota>> {
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
}

/// Whether the calling task's quota [is short of memory](ResourceQuota::is_short).
pub fn is_short() -> bool {
    CURRENT.try_with(|it| it.borrow().as_ref().is_some_and(|it| it.is_short())).unwrap_or(false)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResourceKind {
    Memory,
    Descriptors,
}

impl ResourceKind {
    pub const ALL: [Self; 2] = [Self::Memory, Self::Descriptors];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Descriptors => "descriptors",
        }
    }

    fn on_node(self, amount: usize) -> usize {
        if self == Self::Memory { amount / NODE_STEP * NODE_STEP } else { amount }
    }
}

/// How much of a quota may be in use once a request for more has been granted.
#[derive(Clone, Copy)]
pub enum Fill {
    Quarter = 2,
    Half = 4,
    /// Leaves an eighth, without which the work that was let in could not finish.
    Most = 7,
    All = 8,
    /// For the response to a request that has been sent, and so may have had its effect or its cost.
    /// It can use a quarter more than new work can, and its refusal is not one to retry.
    Response = 10,
}

/// What one session holds, or all unauthenticated clients, or the idle upstream connections.
pub struct ResourceQuota {
    used: [AtomicUsize; 2],
    limits: [AtomicUsize; 2],
    /// Held by the one [`Buffer`] that may grow past half of the quota.
    growing: Arc<tokio::sync::Mutex<()>>,
    /// Held while work runs on another thread.
    blocking: Arc<tokio::sync::Mutex<()>>,
}

impl ResourceQuota {
    /// Until it is given limits, only the node's apply.
    pub fn new() -> Arc<Self> {
        let (used, growing, blocking) = Default::default();
        Arc::new(Self { used, limits: [usize::MAX; 2].map(AtomicUsize::new), growing, blocking })
    }

    pub fn set_limit(&self, kind: ResourceKind, limit: usize) {
        self.limits[kind as usize].store(limit, Relaxed);
    }

    pub fn used(&self, kind: ResourceKind) -> usize {
        self.used[kind as usize].load(Relaxed)
    }

    pub fn memory(self: &Arc<Self>) -> Allocation {
        Allocation { quota: Some(self.clone()), ..Allocation::memory() }
    }

    pub fn descriptors(self: &Arc<Self>) -> Allocation {
        Allocation { quota: Some(self.clone()), ..Allocation::descriptors() }
    }

    /// Whether more than half of the memory that it can have is in use.
    pub fn is_short(&self) -> bool {
        !self.has_space(ResourceKind::Memory, 0, Fill::Half)
    }

    /// Whether data that could not be declined has taken it past its limit.
    pub fn is_exceeded(&self) -> bool {
        !self.has_space(ResourceKind::Memory, 0, Fill::All)
    }

    /// Runs `work` off the worker. Each quota has one such job at a time, so that a session with
    /// many cannot keep another's waiting. `None` if the job panicked or Postern is stopping.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let running = self.blocking.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || (work(), running).0).await.ok()
    }

    fn limit(&self, kind: ResourceKind) -> usize {
        self.limits[kind as usize].load(Relaxed)
    }

    pub fn has_space(&self, kind: ResourceKind, more: usize, fill: Fill) -> bool {
        let used = self.used(kind);
        let most = self.limit(kind).min(NODE.share(kind, used));
        used.saturating_add(more) <= fill.of(most)
    }

    fn change(&self, kind: ResourceKind, from: usize, to: usize) {
        let change = to.wrapping_sub(from);
        let before = self.used[kind as usize].fetch_add(change, Relaxed);
        NODE.change(kind, kind.on_node(before), kind.on_node(before.wrapping_add(change)));
    }

    fn refusal(&self, kind: ResourceKind) -> Refusal {
        NODE.count_refusal(kind);
        let limit = self.limit(kind);
        if kind == ResourceKind::Memory && limit <= NODE.share(kind, self.used(kind)) {
            let message = format!("this session is at its limit of {} MiB of memory", limit >> 20);
            return Refusal::new(Code::RateLimited, message).fix(
                "try again when some requests have finished, or raise the profile's `max_memory`",
            );
        }
        let message = format!("this session has its share of Postern's {}", kind.as_str());
        Refusal::new(Code::Overloaded, message).fix("try again when some requests have finished")
    }
}

impl Fill {
    fn of(self, limit: usize) -> usize {
        (limit / 8).saturating_mul(self as usize).saturating_add(limit % 8)
    }
}

/// An amount that is counted against a quota until this is dropped.
pub struct Allocation {
    /// Without one, it takes the current quota of the task in which it first grows.
    quota: Option<Arc<ResourceQuota>>,
    kind: ResourceKind,
    amount: usize,
}

impl Allocation {
    pub fn memory() -> Self {
        Self { quota: None, kind: ResourceKind::Memory, amount: 0 }
    }

    pub fn descriptors() -> Self {
        Self { quota: None, kind: ResourceKind::Descriptors, amount: 0 }
    }

    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Counts what is held already, whatever the limit.
    pub fn set(&mut self, amount: usize) {
        if amount == self.amount {
            return;
        }
        self.bind();
        if let Some(quota) = &self.quota {
            quota.change(self.kind, self.amount, amount);
            self.amount = amount;
        }
    }

    /// The same for a socket's own buffers, whose next user may be another session. The first
    /// [`SMALL_BUFFER`] of them is counted with the request.
    pub fn set_buffered(&mut self, bytes: usize) {
        self.set(bytes.saturating_sub(SMALL_BUFFER));
        if self.amount == 0 {
            self.quota = None;
        }
    }

    /// False if the quota has no space for it.
    pub fn try_set(&mut self, amount: usize, fill: Fill) -> bool {
        self.bind();
        let fits = amount <= self.amount
            || self
                .quota
                .as_ref()
                .is_none_or(|it| it.has_space(self.kind, amount - self.amount, fill));
        if fits {
            self.set(amount);
        }
        fits
    }

    /// Like [`Self::try_set`], for a caller that gives up if there is no space.
    pub fn reserve(&mut self, amount: usize, fill: Fill) -> Result<(), Refusal> {
        match (self.try_set(amount, fill), &self.quota) {
            (false, Some(quota)) if matches!(fill, Fill::Response) => {
                let message = format!(
                    "the request was sent, but its response does not fit: {}",
                    quota.refusal(self.kind)
                );
                let fix = "keep fewer requests open, or raise `max_memory`";
                Err(Refusal::new(Code::TooLarge, message).fix(fix))
            }
            (false, Some(quota)) => Err(quota.refusal(self.kind)),
            _ => Ok(()),
        }
    }

    /// Counts it against `quota` instead, whatever the limit.
    pub fn move_to(&mut self, quota: &Arc<ResourceQuota>) {
        let amount = self.amount;
        self.set(0);
        self.quota = Some(quota.clone());
        self.set(amount);
    }

    pub fn fits_in(&self, quota: &ResourceQuota) -> bool {
        self.amount == 0 || quota.has_space(self.kind, self.amount, Fill::All)
    }

    fn bind(&mut self) {
        if self.quota.is_none() {
            self.quota = current();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// About what a parsed head takes: its text, and an entry for each field in each copy of the map.
pub fn size_of_fields(fields: &http::HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len() + 256).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allocation_counts_until_it_is_dropped_or_moved() {
        let (quota, other) = (ResourceQuota::new(), ResourceQuota::new());
        quota.set_limit(ResourceKind::Memory, 8 << 20);
        let (mut first, mut second) = (quota.memory(), quota.memory());
        assert!(first.try_set(4 << 20, Fill::Half) && !quota.is_short());
        assert!(!second.try_set(1, Fill::Half) && !second.try_set(4 << 20, Fill::Most));
        assert!(second.try_set(4 << 20, Fill::All) && quota.is_short() && !quota.is_exceeded());
        let refusal = second.reserve(5 << 20, Fill::All).unwrap_err();
        assert_eq!(refusal.message, "this session is at its limit of 8 MiB of memory");
        second.set(5 << 20);
        assert!(quota.is_exceeded());
        second.move_to(&other);
        drop(first);
        assert_eq!([quota, other].map(|it| it.used(ResourceKind::Memory)), [0, 5 << 20]);
    }
}
