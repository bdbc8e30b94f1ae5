//! The body that arrives on an HTTP/2 stream, downstream or upstream.
//!
//! h2 keeps each unread frame as an entry of its own, and with it the whole buffer that the frame
//! was read into. So frames that the reader is not ready for are taken from h2, packed and counted.
//! The peer's window opens only when the reader has them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http::HeaderMap;
use http_body::Frame;
use parking_lot::Mutex;

use super::body::Polled;
use crate::resources::{Allocation, SMALL_BUFFER, size_of_fields};

pub struct StreamReader(Arc<Mutex<Received>>);

/// The connection's handle on a [`StreamReader`].
pub(super) struct ReaderHandle(Weak<Mutex<Received>>);

pub(super) struct Packed {
    /// Of all that is unread.
    pub size: usize,
    /// The bytes that the reader has had so far.
    pub taken: usize,
}

struct Received {
    stream: RecvStream,
    /// The reader's, while it waits.
    waker: Option<Waker>,
    blocks: VecDeque<BytesMut>,
    trailers: Option<Box<HeaderMap>>,
    /// Of the blocks and the trailers.
    size: usize,
    taken: usize,
    memory: Allocation,
}

impl StreamReader {
    pub(super) fn new(stream: RecvStream) -> (Self, ReaderHandle) {
        let (waker, blocks, trailers, size, taken) = Default::default();
        let memory = Allocation::memory();
        let shared =
            Arc::new(Mutex::new(Received { stream, waker, blocks, trailers, size, taken, memory }));
        let handle = ReaderHandle(Arc::downgrade(&shared));
        (Self(shared), handle)
    }

    /// Reads a frame, and releases its flow-control capacity to the peer at once.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let received = &mut *self.0.lock();
        let polled = match received.take_packed() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => poll_stream(&mut received.stream, cx),
        };
        received.waker = polled.is_pending().then(|| cx.waker().clone());
        if let Poll::Ready(Some(Ok(frame))) = &polled
            && let Some(data) = frame.data_ref()
        {
            received.taken = received.taken.saturating_add(data.len());
            received.stream.flow_control().release_capacity(data.len())?;
        }
        polled
    }

    pub fn is_end_stream(&self) -> bool {
        let received = self.0.lock();
        received.blocks.is_empty() && received.trailers.is_none() && received.stream.is_end_stream()
    }
}

impl ReaderHandle {
    /// Takes what h2 holds for the stream. `None` once the reader is gone.
    pub fn pack(&self) -> Option<Packed> {
        let received = self.0.upgrade()?;
        let received = &mut *received.lock();
        // h2 keeps the last waker that it was given, which has to remain the reader's.
        let waker = received.waker.clone();
        let cx = &mut Context::from_waker(waker.as_ref().unwrap_or(Waker::noop()));
        // h2 reports an error or the end again when the reader asks.
        while let Poll::Ready(Some(Ok(frame))) = poll_stream(&mut received.stream, cx) {
            match frame.into_data() {
                Ok(data) => received.append(&data),
                Err(frame) => {
                    received.trailers = frame.into_trailers().ok().map(Box::new);
                    received.size += received.trailers.as_deref().map_or(0, size_of_fields);
                }
            }
        }
        received.memory.set_buffered(received.size);
        Some(Packed { size: received.size, taken: received.taken })
    }
}

impl Received {
    fn append(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            match self.blocks.back_mut().filter(|block| block.len() < SMALL_BUFFER) {
                Some(block) => {
                    let (fitting, rest) = data.split_at(data.len().min(SMALL_BUFFER - block.len()));
                    block.extend_from_slice(fitting);
                    data = rest;
                }
                None => {
                    self.blocks.push_back(BytesMut::with_capacity(SMALL_BUFFER));
                    self.size += SMALL_BUFFER;
                }
            }
        }
    }

    fn take_packed(&mut self) -> Option<Frame<Bytes>> {
        let (frame, left) = match self.blocks.pop_front() {
            Some(block) => (Frame::data(block.freeze()), self.size - SMALL_BUFFER),
            None => (Frame::trailers(*self.trailers.take()?), 0),
        };
        self.size = left;
        self.memory.set_buffered(left);
        Some(frame)
    }
}

fn poll_stream(stream: &mut RecvStream, cx: &mut Context<'_>) -> Polled {
    if let Some(data) = std::task::ready!(stream.poll_data(cx)).transpose()? {
        return Poll::Ready(Some(Ok(Frame::data(data))));
    }
    let trailers = std::task::ready!(stream.poll_trailers(cx))?;
    Poll::Ready(trailers.map(Frame::trailers).map(Ok))
}
