//! How far an HTTP/1 connection has got, which hyper does not expose.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http_body::{Body, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep};

use crate::exchange::Upgrade;
use crate::scheduler;
use crate::socket::{BufferState, Socket};
use crate::upstream::{BoxError, CloseDelimited, Polled};

/// A client that stops sending this soon after its request is taken to wait for the response.
const HALF_CLOSE_WINDOW: Duration = Duration::from_millis(50);
/// It may have gone all the same, which only a write shows. So it is dropped after one to two of
/// these without one.
const HALF_CLOSE_TICK: Duration = Duration::from_secs(10);

/// Requests are numbered from one. Each of the first three fields is the last to reach that stage.
#[derive(Default)]
pub struct Progress {
    started: AtomicU64,
    uploaded: AtomicU64,
    responded: AtomicU64,
    /// Something has been written since this request started, or since the last tick.
    has_written: AtomicBool,
    /// The socket has had no event since [`Departure`] last read it. Its waker is this `Progress`.
    is_quiet: AtomicBool,
    task: AtomicWaker,
    pub buffers: BufferState,
    pub ending: Mutex<Option<Ending>>,
}

/// How a response ends its connection.
pub enum Ending {
    Upgrade(Upgrade),
    Close(CloseDelimited),
}

impl Progress {
    /// Gives the new request's number.
    pub fn start(&self, has_body: bool) -> u64 {
        let number = self.started.fetch_add(1, Relaxed) + 1;
        self.has_written.store(false, Relaxed);
        self.is_quiet.store(false, Relaxed);
        if !has_body {
            self.uploaded.store(number, Relaxed);
        }
        number
    }

    pub fn started(&self) -> u64 {
        self.started.load(Relaxed)
    }

    pub fn responded(&self) -> u64 {
        self.responded.load(Relaxed)
    }

    pub fn wrote(&self) {
        self.has_written.store(true, Relaxed);
    }

    pub fn is_uploading(&self) -> bool {
        self.uploaded.load(Relaxed) != self.started()
    }

    pub fn is_responding(&self) -> bool {
        self.responded() != self.started()
    }

    pub fn is_between_requests_after(&self, before: u64) -> bool {
        let started = self.started();
        started > before
            && self.responded() == started
            && !self.is_uploading()
            && !self.buffers.is_unflushed()
            && self.ending.lock().is_none()
    }
}

impl Wake for Progress {
    fn wake(self: Arc<Self>) {
        self.is_quiet.store(false, Relaxed);
        self.task.wake();
    }
}

/// Watches a client that has sent its whole request. TCP does not tell one that has left from one
/// that has only closed its sending side, as `nc -N` does at once.
#[derive(Default)]
pub struct Departure {
    uploaded_at: Option<Instant>,
    half_closed: Option<Pin<Box<Sleep>>>,
}

impl Departure {
    /// Ready once the client has left.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
        progress: &Arc<Progress>,
    ) -> Poll<()> {
        // While hyper reads a request or only has to flush, it notices a failure itself.
        if progress.is_uploading() || !progress.is_responding() {
            return Poll::Pending;
        }
        if self.half_closed.is_none() {
            let uploaded_at = *self.uploaded_at.get_or_insert_with(Instant::now);
            if ready!(poll_closed(cx, socket, progress)).is_err()
                || progress.has_written.load(Relaxed)
                || uploaded_at.elapsed() > HALF_CLOSE_WINDOW
            {
                return Poll::Ready(());
            }
            scheduler::note_client_may_have_left(cx);
        }
        let tick = self.half_closed.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_TICK)));
        loop {
            ready!(tick.as_mut().poll(cx));
            if !progress.has_written.swap(false, Relaxed) && !progress.buffers.is_unflushed() {
                return Poll::Ready(());
            }
            tick.as_mut().reset(Instant::now() + HALF_CLOSE_TICK);
        }
    }
}

/// A stream's task is woken for each event, and need not read the socket each time.
fn poll_closed(
    cx: &mut Context<'_>,
    socket: &mut Socket,
    progress: &Arc<Progress>,
) -> Poll<io::Result<()>> {
    if !progress.has_written.load(Relaxed) {
        return socket.poll_closed(cx);
    }
    if progress.is_quiet.swap(true, Relaxed) {
        return Poll::Pending;
    }
    progress.task.register(cx.waker());
    socket.poll_closed(&mut Context::from_waker(&progress.clone().into()))
}

/// A body that notes its end: for a request, being read to it; for a response, being dropped.
pub struct TrackedBody<B> {
    pub body: B,
    pub progress: Arc<Progress>,
    pub number: u64,
    pub is_response: bool,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for TrackedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame =
            ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose().map_err(Into::into)?;
        if !self.is_response
            && (frame.as_ref().is_none_or(|it| it.is_trailers()) || self.body.is_end_stream())
        {
            self.progress.uploaded.fetch_max(self.number, Relaxed);
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> Drop for TrackedBody<B> {
    fn drop(&mut self) {
        if self.is_response {
            self.progress.responded.store(self.number, Relaxed);
        }
    }
}
