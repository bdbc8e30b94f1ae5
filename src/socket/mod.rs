//! Byte streams: one type for TCP and for TLS over it, tuned to make few system calls.

/// The two methods of `AsyncWrite` that follow from `poll_write_vectored`. Given a field, it also
/// passes flushing and shutdown on to that.
macro_rules! delegate_to_vectored_write {
    ($inner:tt) => {
        delegate_to_vectored_write!();

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$inner).poll_flush(cx)
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$inner).poll_shutdown(cx)
        }
    };
    () => {
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(cx, &[IoSlice::new(buf)])
        }

        fn is_write_vectored(&self) -> bool {
            true
        }
    };
}

pub(crate) use delegate_to_vectored_write;

mod buffer_tracking;
mod channel;
mod coalescing;
mod owner;
mod tcp;
pub mod tls;

use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::task::coop;
use tokio::time::timeout;

use crate::resources::{self, Allocation, SMALL_BUFFER};
pub use buffer_tracking::{BufferState, BufferTracking, HTTP1_BUFFER};
pub use channel::Channel;
pub use coalescing::Coalescing;
pub use owner::listeners_on;
pub use tcp::{Tcp, tune};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// How long a request body is discarded after its response, and how long it may pause meanwhile.
pub const LINGER: Duration = Duration::from_secs(30);
pub const LINGER_SILENCE: Duration = Duration::from_secs(2);
const MAX_CHUNK: usize = 128 << 10;

/// What has arrived, or `None` at the end. No buffer is held while it waits.
pub async fn next_chunk(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Bytes>> {
    // Most reads find little or nothing, and leave their buffer to the next.
    thread_local!(static SPARE: Cell<BytesMut> = Cell::default());
    poll_fn(|cx| {
        let capacity = if resources::is_short() { SMALL_BUFFER } else { MAX_CHUNK };
        let spare = Some(SPARE.take()).filter(|spare| spare.capacity() == capacity);
        let mut buffer = spare.unwrap_or_else(|| BytesMut::with_capacity(capacity));
        let read = pin!(from.read_buf(&mut buffer)).poll(cx);
        if buffer.len() >= SMALL_BUFFER {
            return Poll::Ready(Ok(Some(buffer.freeze())));
        }
        let chunk = read.map_ok(|count| (count > 0).then(|| Bytes::copy_from_slice(&buffer)));
        buffer.clear();
        SPARE.set(buffer);
        chunk
    })
    .await
}

/// Writes and flushes what [`next_chunk`] gave, and counts it as memory while that takes.
pub async fn write_chunk(to: &mut (impl AsyncWrite + Unpin), chunk: &[u8]) -> io::Result<()> {
    let mut memory = Allocation::memory();
    memory.set(if chunk.len() > SMALL_BUFFER { MAX_CHUNK } else { 0 });
    to.write_all(chunk).await?;
    to.flush().await
}

pub fn poll_read_up_to(
    most: usize,
    from: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    if buf.remaining() <= most {
        return Pin::new(from).poll_read(cx, buf);
    }
    let mut part = ReadBuf::new(buf.initialize_unfilled_to(most));
    ready!(Pin::new(from).poll_read(cx, &mut part))?;
    let count = part.filled().len();
    buf.advance(count);
    Poll::Ready(Ok(()))
}

/// Consumes `units` of the 128 in tokio's cooperative budget. Pending if they have run out.
pub fn poll_coop_budget(cx: &mut Context<'_>, units: usize) -> Poll<()> {
    for _ in 0..units {
        ready!(coop::poll_proceed(cx)).made_progress();
    }
    Poll::Ready(())
}

/// A stream that can be peeked at.
pub struct Socket {
    io: Box<dyn Io>,
    peeked: Bytes,
    allows_missing_close_notify: bool,
}

impl Socket {
    pub fn new(io: impl Io) -> Self {
        Self { io: Box::new(io), peeked: Bytes::new(), allows_missing_close_notify: false }
    }

    /// Treats EOF without TLS's `close_notify` as clean. For protocols that mark their own end.
    #[must_use]
    pub fn allow_missing_close_notify(self) -> Self {
        Self { allows_missing_close_notify: true, ..self }
    }

    /// What the next reads will return first.
    pub fn peeked(&self) -> &[u8] {
        &self.peeked
    }

    pub fn skip(&mut self, count: usize) {
        self.peeked.advance(count);
        if self.peeked.is_empty() {
            self.peeked = Bytes::new();
        }
    }

    pub fn put_back(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.peeked = [bytes, &self.peeked].concat().into();
        }
    }

    /// Waits for more to peek at, holding no buffer meanwhile. The end of the stream is an error.
    pub async fn peek_more(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_peek_more(cx)).await
    }

    /// Takes one message. `parse` gives it with its length once it is whole, and bounds that length.
    pub async fn read_parsed<T, E>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<(T, usize)>, E>,
    ) -> io::Result<Result<T, E>> {
        loop {
            match parse(&self.peeked) {
                Ok(Some((message, length))) => {
                    self.skip(length);
                    return Ok(Ok(message));
                }
                Ok(None) => {}
                Err(invalid) => return Ok(Err(invalid)),
            }
            self.peek_more().await?;
        }
    }

    /// Waits until there is something to peek at.
    pub async fn peek_some(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_peek_some(cx)).await
    }

    pub fn poll_peek_some(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.peeked.is_empty() { self.poll_peek_more(cx) } else { Poll::Ready(Ok(())) }
    }

    /// Ready once the peer has stopped sending. It waits for ever behind bytes that are unread.
    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.peeked.is_empty() && ready!(self.poll_fill(cx))? == 0 {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// Advances `bytes` past what it has written.
    fn poll_write_all(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &mut impl Buf,
    ) -> Poll<io::Result<()>> {
        while bytes.has_remaining() {
            match ready!(Pin::new(&mut *self.io).poll_write(cx, bytes.chunk()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => bytes.advance(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Ends it cleanly.
    pub async fn close(mut self) {
        let _ = timeout(LINGER_SILENCE, self.shutdown()).await;
    }

    /// Closes while the peer may still be sending. Closing on unread data would reset the
    /// connection, and could destroy a response that is still in flight (RFC 9112, section 9.6).
    pub async fn linger(mut self) {
        let discard = async {
            let _ = self.shutdown().await;
            while let Ok(Ok(Some(_))) = timeout(LINGER_SILENCE, next_chunk(&mut self)).await {}
        };
        let _ = timeout(LINGER, discard).await;
    }

    fn poll_peek_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let count = ready!(self.poll_fill(cx))?;
        Poll::Ready(if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) })
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut buffer = ReadBuf::uninit(&mut buffer);
        ready!(self.poll_io(cx, &mut buffer))?;
        self.peeked = [&self.peeked, buffer.filled()].concat().into();
        Poll::Ready(Ok(buffer.filled().len()))
    }

    fn poll_io(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.io).poll_read(cx, buf)) {
            Err(end)
                if self.allows_missing_close_notify
                    && end.kind() == io::ErrorKind::UnexpectedEof =>
            {
                Ok(())
            }
            outcome => outcome,
        })
    }
}

/// Moves what fits from a buffer to its reader, and frees the buffer once it is empty.
pub fn copy_to(from: &mut (impl Buf + Default), to: &mut ReadBuf<'_>) {
    let count = from.remaining().min(to.remaining());
    to.put_slice(&from.chunk()[..count]);
    from.advance(count);
    if !from.has_remaining() {
        *from = Default::default();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.peeked.is_empty() {
            return self.poll_io(cx, buf);
        }
        copy_to(&mut self.peeked, buf);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    delegate_to_vectored_write!(io);

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.io).poll_write_vectored(cx, bufs)
    }
}
