//! The socket as each HTTP parser sees it: with request targets that the parser accepts.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::progress::Progress;
use crate::framing::head;
use crate::framing::target::{PathEscaper, TargetEscaper};
use crate::socket::{Socket, copy_to, delegate_to_vectored_write};

/// For one HTTP/1 request. The next is left in the socket, so that it starts a new `Http1Wire`.
pub struct Http1Wire<'a, 's> {
    socket: &'a Mutex<&'s mut Socket>,
    progress: &'a Progress,
    /// How many requests came before this one.
    before: u64,
    /// Until the end of the request line.
    escaper: Option<TargetEscaper>,
    /// The request line has begun. Empty lines may come before it.
    has_text: bool,
    /// The status of hyper's response to a request that it cannot parse. That is not sent, as it
    /// gives no reason.
    pub rejection: Option<StatusCode>,
}

impl<'a, 's> Http1Wire<'a, 's> {
    pub fn new(socket: &'a Mutex<&'s mut Socket>, progress: &'a Progress) -> Self {
        let (before, escaper) = (progress.started(), Some(TargetEscaper::default()));
        Self { socket, progress, before, escaper, has_text: false, rejection: None }
    }

    fn has_started(&self) -> bool {
        self.progress.started() > self.before
    }
}

impl AsyncRead for Http1Wire<'_, '_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // No waker is needed: the parser is dropped once the response is out.
        if self.has_started() && !self.progress.is_uploading() {
            return Poll::Pending;
        }
        let socket = &mut **self.socket.lock();
        let Some(escaper) = &mut self.escaper else { return Pin::new(socket).poll_read(cx, buf) };
        ready!(socket.poll_peek_some(cx))?;
        let end = memchr::memchr(b'\n', socket.peeked());
        let line = &socket.peeked()[..end.unwrap_or(socket.peeked().len())];
        let has_text = line.iter().any(|byte| *byte != b'\r');
        if let Some(escaped) = escaper.escape(line) {
            socket.skip(line.len());
            socket.put_back(&escaped);
        }
        self.has_text |= has_text;
        if self.has_text && end.is_some() {
            self.escaper = None;
        }
        let peeked = socket.peeked();
        let limit = match end {
            Some(end) if !self.has_text => Some(end + 1),
            // What follows these is nearly always a pipelined request.
            _ if peeked.starts_with(b"GET ") || peeked.starts_with(b"HEAD ") => {
                head::length(peeked)
            }
            _ => None,
        };
        let count = limit.unwrap_or(peeked.len()).min(buf.remaining());
        buf.put_slice(&peeked[..count]);
        socket.skip(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http1Wire<'_, '_> {
    delegate_to_vectored_write!();

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.has_started() {
            let status =
                bufs.first().and_then(|head| StatusCode::from_bytes(head.get(9..12)?).ok());
            self.rejection = self.rejection.or(status);
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        self.progress.wrote();
        Pin::new(&mut **self.socket.lock()).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut **self.socket.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut **self.socket.lock()).poll_shutdown(cx)
    }
}

pub struct Http2Wire {
    socket: Socket,
    escaper: PathEscaper,
    escaped: Bytes,
}

impl Http2Wire {
    pub fn new(socket: Socket) -> Self {
        Self { socket, escaper: PathEscaper::default(), escaped: Bytes::new() }
    }
}

impl AsyncRead for Http2Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.escaped.is_empty() {
            let start = buf.filled().len();
            ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
            let fresh = Some(&buf.filled()[start..]).filter(|fresh| !fresh.is_empty());
            let Some(escaped) = fresh.and_then(|fresh| self.escaper.push(fresh)) else {
                return Poll::Ready(Ok(()));
            };
            self.escaped = escaped;
            buf.set_filled(start);
        }
        copy_to(&mut self.escaped, buf);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http2Wire {
    delegate_to_vectored_write!(socket);

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }
}
