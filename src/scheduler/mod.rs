//! The tasks that serve sandboxes. Each can be aborted from outside, which drops its sockets and so
//! resets them, and each is charged to its owner's share of the worker's time.

mod defer;
mod fair;

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::FutureExt;
pub use futures_util::future::AbortHandle;
use futures_util::future::Abortable;

use crate::resources;
pub use defer::Deferral;
pub use fair::Owner;
use fair::TimeShare;

tokio::task_local!(static CURRENT: Task);

struct Task {
    abort_handle: AbortHandle,
    share: RefCell<Option<Arc<TimeShare>>>,
    client_may_have_left: Cell<bool>,
}

/// Call it when the worker has no task ready.
pub fn on_worker_idle() {
    fair::on_worker_idle();
    defer::on_worker_idle();
}

/// Wraps the whole of a connection's task.
pub fn abortable(work: impl Future<Output = ()>) -> impl Future<Output = ()> {
    wrap(work, None)
}

/// Wraps a task for one stream of the calling task's connection. Its first poll never waits for a
/// time slice, or streams could pile up faster than they are refused.
pub fn child(work: impl Future<Output = ()>) -> impl Future<Output = ()> {
    wrap(work, CURRENT.try_with(|task| task.share.borrow().clone()).ok().flatten())
}

/// The handle that aborts the calling task. Outside these wrappers, it aborts nothing.
pub fn current() -> AbortHandle {
    CURRENT.try_with(|task| task.abort_handle.clone()).unwrap_or_else(|_| AbortHandle::new_pair().0)
}

/// For the code that watches the calling task's connection: its client has stopped sending, which
/// is all that one that has left does too.
pub fn note_client_may_have_left(cx: &Context<'_>) {
    if CURRENT.try_with(|task| !task.client_may_have_left.replace(true)) == Ok(true) {
        cx.waker().wake_by_ref();
    }
}

/// The task is polled again when this becomes true.
pub fn client_may_have_left() -> bool {
    CURRENT.try_with(|task| task.client_may_have_left.get()).unwrap_or(false)
}

/// Counts the calling task's time against `owner` from now on.
pub fn set_owner(owner: Owner) {
    let _ = CURRENT.try_with(|task| {
        if task.share.borrow().as_ref().is_none_or(|share| share.owner != owner) {
            task.share.replace(Some(TimeShare::of(owner)));
        }
    });
}

/// Sets the owner, and waits until that owner has time left in its slice.
pub async fn set_owner_and_wait(owner: Owner) {
    set_owner(owner);
    let mut ticket = None;
    std::future::poll_fn(|cx| poll_slice(&mut ticket, cx)).await;
}

/// For a task that works for one owner after another: waits until `owner` has time left.
pub fn poll_slice_of(owner: Owner, ticket: &mut Option<u64>, cx: &Context<'_>) -> Poll<()> {
    TimeShare::of(owner).poll_slice(ticket, cx)
}

fn poll_slice(ticket: &mut Option<u64>, cx: &Context<'_>) -> Poll<()> {
    let poll = |task: &Task| task.share.borrow().as_ref().map(|share| share.poll_slice(ticket, cx));
    CURRENT.try_with(poll).ok().flatten().unwrap_or(Poll::Ready(()))
}

fn wrap(work: impl Future<Output = ()>, share: Option<Arc<TimeShare>>) -> impl Future<Output = ()> {
    let (abort_handle, registration) = AbortHandle::new_pair();
    let work = Abortable::new(Timed { work, was_polled: false, ticket: None }, registration);
    let task = Task { abort_handle, share: share.into(), client_may_have_left: false.into() };
    CURRENT.scope(task, resources::scope(work.map(drop)))
}

pin_project_lite::pin_project! {
    struct Timed<F> {
        #[pin]
        work: F,
        was_polled: bool,
        ticket: Option<u64>,
    }
}

impl<F: Future> Future for Timed<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        if std::mem::replace(this.was_polled, true) {
            ready!(poll_slice(this.ticket, cx));
        }
        defer::on_poll();
        let start = Instant::now();
        let polled = this.work.poll(cx);
        CURRENT.with(|task| task.share.borrow().as_ref().map(|share| share.spend(start.elapsed())));
        polled
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_session_with_many_tasks_does_not_go_before_one_with_few() {
        let done = Arc::new(AtomicUsize::new(0));
        let spawn = |session, work: Duration| {
            let done = done.clone();
            let (seen, saw) = tokio::sync::oneshot::channel();
            tokio::spawn(abortable(async move {
                set_owner_and_wait(Owner::Session(session)).await;
                tokio::task::yield_now().await;
                std::thread::sleep(work);
                seen.send(done.fetch_add(1, Relaxed)).unwrap();
            }));
            saw
        };
        let many: Vec<_> = (0..25).map(|_| spawn(1, Duration::from_millis(1))).collect();
        // Deferred tasks may be woken in either order, so it is spawned between the others.
        let alone = spawn(2, Duration::ZERO);
        let more: Vec<_> = (0..25).map(|_| spawn(1, Duration::from_millis(1))).collect();
        assert!(alone.await.unwrap() <= 2);
        let many = many.into_iter().chain(more);
        assert_eq!(futures_util::future::try_join_all(many).await.unwrap().len(), 50);
    }
}
