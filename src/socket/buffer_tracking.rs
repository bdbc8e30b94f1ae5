//! A socket that tracks the state of hyper's buffers, which hyper does not expose.

use std::io::{self, IoSlice};
use std::ops::Deref;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::resources::SMALL_BUFFER;
use crate::scheduler::Deferral;

/// The most that hyper reads ahead on an HTTP/1 connection, or queues for a slow peer.
pub const HTTP1_BUFFER: usize = 256 << 10;

pub struct BufferTracking<S, F> {
    pub socket: S,
    pub state: F,
}

#[derive(Default)]
pub struct BufferState {
    unflushed: AtomicBool,
    /// Of the first write of each request or response.
    deferral: Deferral,
    largest_read: AtomicUsize,
    read_since_head_began: AtomicUsize,
}

impl BufferState {
    pub fn is_unflushed(&self) -> bool {
        self.unflushed.load(Relaxed)
    }

    /// For a new parser, which starts with a small buffer.
    pub fn reset(&self) {
        self.largest_read.store(0, Relaxed);
        self.begin_head();
    }

    pub fn begin_head(&self) {
        self.read_since_head_began.store(0, Relaxed);
        self.deferral.reset();
    }

    /// What the read buffer takes beyond what a request is counted as. hyper doubles it after each
    /// read that fills it, and a head piles up in it.
    pub fn excess(&self, is_in_head: bool) -> usize {
        if is_in_head {
            self.largest_read.fetch_max(self.read_since_head_began.load(Relaxed), Relaxed);
        }
        2 * self.largest_read.load(Relaxed).min(HTTP1_BUFFER).saturating_sub(SMALL_BUFFER)
    }
}

impl<S: AsyncRead + Unpin, F: Deref<Target = BufferState> + Unpin> AsyncRead
    for BufferTracking<S, F>
{
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        let count = buf.filled().len() - before;
        self.state.largest_read.fetch_max(count, Relaxed);
        self.state.read_since_head_began.fetch_add(count, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin, F: Deref<Target = BufferState> + Unpin> AsyncWrite
    for BufferTracking<S, F>
{
    delegate_to_vectored_write!();

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.state.unflushed.store(true, Relaxed);
        ready!(self.state.deferral.poll(cx));
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.state.is_unflushed() {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            self.state.unflushed.store(false, Relaxed);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
