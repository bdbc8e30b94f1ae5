//! The chunks of a body that have been handed to a connection and not yet written.
//!
//! hyper and h2 bound each queue, but a session has thousands. So every chunk counts against its
//! quota, and while memory is short a body's next chunk is read only when the last has left.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http_body::{Body, Frame, SizeHint};

use super::body::{BoxError, Polled, with_guard};
use super::flow::Flow;
use crate::resources::{self, Allocation, SMALL_BUFFER};

/// h2 limits the bytes that it queues, but not the frames.
const MAX_CHUNKS: usize = 128;
/// A chunk is a slice of the buffer that it was read into, and keeps all of that alive. A shorter
/// one than this is copied.
const COPIED_BELOW: usize = 8 << 10;
/// hyper queues 16 chunks on HTTP/1. A request is counted as enough for that many of this size,
/// such as a model's events, or for one last chunk that was copied.
const TINY_CHUNK: usize = SMALL_BUFFER / 32;
/// What a chunk that is not copied is taken to keep alive, at least.
const READ_BUFFER: usize = 2 * SMALL_BUFFER;

/// For a chunk that may be queued.
pub fn compact(chunk: Bytes) -> Bytes {
    if chunk.len() < COPIED_BELOW { Bytes::copy_from_slice(&chunk) } else { chunk }
}

/// A body whose chunks are counted until they are written.
pub struct Backlogged<B> {
    body: B,
    backlog: Option<Arc<Backlog>>,
    /// The HTTP/2 connection that queues them.
    flow: Option<Arc<Flow>>,
}

/// Shared by a body and those of its chunks that are still queued.
#[derive(Default)]
struct Backlog {
    chunks: AtomicUsize,
    reader: AtomicWaker,
}

struct QueuedChunk {
    backlog: Option<Arc<Backlog>>,
    flow: Option<Arc<Flow>>,
    _memory: Allocation,
}

impl<B> Backlogged<B> {
    pub fn new(body: B) -> Self {
        Self { body, backlog: None, flow: None }
    }

    pub(super) fn on_stream(body: B, flow: &Arc<Flow>) -> Self {
        Self { body, backlog: None, flow: Some(flow.clone()) }
    }

    fn queued(&self) -> usize {
        self.backlog.as_ref().map_or(0, |backlog| backlog.chunks.load(Relaxed))
    }

    fn is_full(&self) -> bool {
        let queued = self.queued();
        queued >= MAX_CHUNKS || (queued > 0 && resources::is_short())
    }

    fn track(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        let is_copy = chunk.len() < COPIED_BELOW;
        let is_counted_already = (is_last && is_copy) || chunk.len() <= TINY_CHUNK;
        if chunk.is_empty() || (is_counted_already && self.flow.is_none()) {
            return chunk;
        }
        let size = if is_copy { chunk.len() } else { chunk.len().max(READ_BUFFER) };
        // An open request is counted as enough for one.
        let counted = if is_last || self.queued() > 0 { 0 } else { READ_BUFFER };
        let mut memory = Allocation::memory();
        memory.set(size.saturating_sub(counted));
        let backlog = (!is_last).then(|| self.backlog.get_or_insert_default().clone());
        backlog.iter().for_each(|backlog| _ = backlog.chunks.fetch_add(1, Relaxed));
        self.flow.iter().for_each(|flow| _ = flow.queued_chunks.fetch_add(1, Relaxed));
        with_guard(chunk, QueuedChunk { backlog, flow: self.flow.clone(), _memory: memory })
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for Backlogged<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if let Some(backlog) = self.backlog.as_ref().filter(|_| self.is_full()) {
            backlog.reader.register(cx.waker());
            if self.is_full() {
                return Poll::Pending;
            }
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        let is_last = self.body.is_end_stream();
        let track = |frame: Frame<Bytes>| Ok(frame.map_data(|chunk| self.track(chunk, is_last)));
        Poll::Ready(frame.map(track))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for QueuedChunk {
    fn drop(&mut self) {
        self.flow.iter().for_each(|flow| _ = flow.queued_chunks.fetch_sub(1, Relaxed));
        if let Some(backlog) = &self.backlog {
            backlog.chunks.fetch_sub(1, Relaxed);
            backlog.reader.wake();
        }
    }
}
