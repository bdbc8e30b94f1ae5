//! The socket under an HTTP/1 client. It forgives what curl and browsers forgive, and hyper does not.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::MAX_RESPONSE_HEAD;
use crate::framing::chunked::ChunkLines;
use crate::framing::head;
use crate::resources::{Allocation, Fill};
use crate::socket::{Socket, copy_to, delegate_to_vectored_write};

/// After this many interim responses, the heads that follow are left as they are.
const MAX_HEADS: u8 = 16;

pub struct Lenient {
    socket: Socket,
    state: Arc<WireState>,
    /// How many more heads of this response may be read. Zero inside its body.
    heads: u8,
    partial: Vec<u8>,
    /// Counts `partial`, which hyper has not seen yet.
    memory: Option<Allocation>,
    chunks: Option<ChunkLines>,
    repaired: Bytes,
}

/// What the socket shares with the owner of the connection.
#[derive(Default)]
pub struct WireState {
    /// The next write starts a request.
    pub has_new_request: AtomicBool,
    /// The connection is not used again, so that a wrong guess cannot reach another request.
    pub was_repaired: AtomicBool,
    lacked_close_notify: AtomicBool,
}

/// The extension of a response that ends when its TLS connection does. Without a `close_notify`,
/// its body may have been cut short. Most clients accept that, and some do not.
#[derive(Clone)]
pub struct CloseDelimited(pub(super) Arc<WireState>);

impl CloseDelimited {
    pub fn lacked_close_notify(&self) -> bool {
        self.0.lacked_close_notify.load(Relaxed)
    }
}

impl Lenient {
    pub fn new(socket: Socket, state: Arc<WireState>) -> Self {
        Self {
            socket,
            state,
            heads: 0,
            partial: Vec::new(),
            memory: None,
            chunks: None,
            repaired: Bytes::new(),
        }
    }

    /// hyper still fails a body that stops short of its length or its last chunk.
    fn poll_socket(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.socket).poll_read(cx, buf)) {
            Err(end) if end.kind() == io::ErrorKind::UnexpectedEof => {
                self.state.lacked_close_notify.store(true, Relaxed);
                Poll::Ready(Ok(()))
            }
            outcome => Poll::Ready(outcome),
        }
    }

    /// `None` unless these bytes are inside the body, or start with a whole, final and sound head.
    fn start_of_body(&mut self, fresh: &[u8]) -> Option<usize> {
        if self.heads == 0 {
            return Some(0);
        }
        let head = &fresh[..head::length(fresh)?];
        if !self.partial.is_empty()
            || head::is_interim(head)
            || head::repair_response(head).is_some()
        {
            return None;
        }
        (self.heads, self.chunks) = (0, head::is_chunked(head).then(ChunkLines::default));
        Some(head.len())
    }

    /// Adds to a head, and makes it ready to be read once it is whole or cannot be one.
    fn gather(&mut self, fresh: &[u8]) {
        let searched = self.partial.len().saturating_sub(2);
        self.partial.extend_from_slice(fresh);
        let is_http = head::is_response(&self.partial);
        if let Some(length) = head::length(&self.partial[searched..]) {
            let bytes = std::mem::take(&mut self.partial);
            let (head, rest) = bytes.split_at(searched + length);
            self.socket.put_back(rest);
            let repaired = head::repair_response(head);
            self.state.was_repaired.fetch_or(repaired.is_some(), Relaxed);
            self.repaired = repaired.unwrap_or_else(|| head.to_vec()).into();
            self.heads = if head::is_interim(&self.repaired) { self.heads - 1 } else { 0 };
            self.chunks = head::is_chunked(&self.repaired).then(ChunkLines::default);
        } else if fresh.is_empty() || !is_http || self.partial.len() > MAX_RESPONSE_HEAD as usize {
            (self.repaired, self.heads) = (std::mem::take(&mut self.partial).into(), 0);
        }
    }
}

impl AsyncRead for Lenient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.repaired.is_empty() {
            let start = buf.filled().len();
            ready!(self.poll_socket(cx, buf))?;
            let fresh = &buf.filled()[start..];
            let body = self.start_of_body(fresh);
            if let Some((head, body)) = body.map(|start| fresh.split_at(start)) {
                let Some(body) = self.chunks.as_mut().and_then(|it| it.repair(body)) else {
                    return Poll::Ready(Ok(()));
                };
                self.state.was_repaired.store(true, Relaxed);
                self.repaired = [head, &body].concat().into();
            } else {
                self.gather(fresh);
            }
            buf.set_filled(start);
            let size = self.partial.capacity();
            let memory = self.memory.get_or_insert_with(Allocation::memory);
            memory.reserve(size, Fill::Response).map_err(io::Error::other)?;
        }
        self.memory = None;
        copy_to(&mut self.repaired, buf);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Lenient {
    delegate_to_vectored_write!(socket);

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.state.has_new_request.swap(false, Relaxed) {
            (self.heads, self.chunks) = (MAX_HEADS, None);
        }
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }
}
