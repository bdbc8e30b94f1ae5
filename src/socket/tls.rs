//! TLS over a socket. Its buffers belong to the thread, so a connection at rest holds only its keys.

use std::any::Any;
use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncryptError, UnbufferedConnectionCommon, UnbufferedStatus, WriteTraffic,
};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Socket, copy_to, poll_coop_budget};
use crate::resources::{Allocation, SMALL_BUFFER};

/// The most that is read or written at a time, and so the longest handshake message.
const BUFFER_SIZE: usize = 128 << 10;
/// The most plaintext in one record.
const MAX_RECORD: usize = 16 << 10;
/// The most plaintext in one write. The rest of the buffer is for record headers and tags.
const MAX_WRITE: usize = BUFFER_SIZE - MAX_RECORD;
/// Moving this much costs one unit of tokio's coop budget, so a large body cannot hog the thread.
const BYTES_PER_COOP_UNIT: usize = 8 << 10;

thread_local!(static BUFFERS: RefCell<Vec<Box<[u8]>>> = RefCell::default());

/// As the server. The ClientHello may have been peeked at.
pub async fn accept(socket: Socket, config: Arc<ServerConfig>) -> io::Result<Socket> {
    let connection = UnbufferedServerConnection::new(config).map_err(invalid_data)?;
    Ok(Socket::new(Tls::handshake(socket, connection).await?))
}

/// As the client. Says whether the server chose HTTP/2.
pub async fn connect(
    socket: Socket,
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
) -> io::Result<(Socket, bool)> {
    let connection = UnbufferedClientConnection::new(config, name).map_err(invalid_data)?;
    let tls = Tls::handshake(socket, connection).await?;
    let http2 = tls.connection.alpn_protocol() == Some(b"h2");
    Ok((Socket::new(tls), http2))
}

/// The server's certificate, for a socket from [`connect`].
pub fn peer_certificate(socket: &Socket) -> Option<&CertificateDer<'static>> {
    let io: &dyn Any = &*socket.io;
    io.downcast_ref::<Tls<UnbufferedClientConnection>>()?.connection.peer_certificates()?.first()
}

/// Has a socket from [`accept`] close without a `close_notify`. Any other socket is left alone.
pub fn omit_close_notify(socket: &mut Socket) {
    let io: &mut dyn Any = &mut *socket.io;
    if let Some(tls) = io.downcast_mut::<Tls<UnbufferedServerConnection>>() {
        tls.has_closed = true;
    }
}

/// What rustls's client and server have in common.
trait Side: Deref<Target = UnbufferedConnectionCommon<Self::Data>> + Unpin {
    type Data;

    fn process<'c, 'i>(
        &'c mut self,
        ciphertext: &'i mut [u8],
    ) -> UnbufferedStatus<'c, 'i, Self::Data>;
}

impl Side for UnbufferedServerConnection {
    type Data = ServerConnectionData;

    fn process<'c, 'i>(
        &'c mut self,
        ciphertext: &'i mut [u8],
    ) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(ciphertext)
    }
}

impl Side for UnbufferedClientConnection {
    type Data = ClientConnectionData;

    fn process<'c, 'i>(
        &'c mut self,
        ciphertext: &'i mut [u8],
    ) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(ciphertext)
    }
}

struct Tls<S> {
    socket: Socket,
    connection: S,
    /// An incomplete record or handshake message, which rustls must be given again on every call.
    partial: Vec<u8>,
    /// Plaintext that did not fit in the reader's buffer.
    unread: BytesMut,
    /// Records that the socket has not taken yet.
    unsent: BytesMut,
    /// Counts those three.
    memory: Allocation,
    state: TlsState,
    has_closed: bool,
}

enum TlsState {
    Open,
    /// The peer has said that it will send no more. It may still read.
    PeerClosed,
    /// rustls is not called again. Plaintext from before the error can still be read.
    Failed(Box<rustls::Error>),
}

impl<S: Side> Tls<S> {
    async fn handshake(socket: Socket, connection: S) -> io::Result<Self> {
        let (partial, unread, unsent) = Default::default();
        let (state, has_closed) = (TlsState::Open, false);
        let memory = Allocation::memory();
        let mut tls =
            Self { socket, connection, partial, unread, unsent, memory, state, has_closed };
        // A client speaks first.
        tls.decrypt(&mut [], &mut ReadBuf::new(&mut []));
        poll_fn(|cx| {
            loop {
                let sent = Pin::new(&mut tls).poll_flush(cx);
                tls.check()?;
                // It reads while a write waits, as both sides may be in the middle of a flight.
                if !tls.connection.is_handshaking() || matches!(sent, Poll::Ready(Err(_))) {
                    return sent;
                } else if let TlsState::PeerClosed = tls.state {
                    return Poll::Ready(Err(unexpected_eof()));
                }
                ready!(tls.poll_receive(cx, &mut ReadBuf::new(&mut [])))?;
            }
        })
        .await?;
        Ok(tls)
    }

    fn check(&self) -> io::Result<()> {
        let TlsState::Failed(error) = &self.state else { return Ok(()) };
        Err(invalid_data(rustls::Error::clone(error)))
    }

    /// Reads the socket once, and decrypts the records that are then complete.
    fn poll_receive(&mut self, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        with_buffer(|buffer| {
            let kept = self.partial.len();
            let mut fresh = ReadBuf::new(&mut buffer[kept..]);
            if fresh.remaining() == 0 {
                return Poll::Ready(Err(io::Error::other("a TLS message is too long")));
            }
            ready!(Pin::new(&mut self.socket).poll_read(cx, &mut fresh))?;
            let count = fresh.filled().len();
            if count == 0 {
                return Poll::Ready(Err(unexpected_eof()));
            }
            buffer[..kept].copy_from_slice(&self.partial);
            self.decrypt(&mut buffer[..kept + count], to);
            let _ = poll_coop_budget(cx, count / BYTES_PER_COOP_UNIT);
            Poll::Ready(Ok(()))
        })
    }

    /// Decrypts records into `to` until it is full, and keeps the remaining plaintext in `unread`.
    fn decrypt(&mut self, mut ciphertext: &mut [u8], to: &mut ReadBuf<'_>) {
        loop {
            let length = ciphertext.len();
            let UnbufferedStatus { discard, state } = self.connection.process(ciphertext);
            let mut needs_more = false;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(Ok(record)) = traffic.next_record() {
                        let fits = record.payload.len().min(to.remaining());
                        to.put_slice(&record.payload[..fits]);
                        if fits < record.payload.len() {
                            if self.unread.is_empty() {
                                self.unread.reserve(length);
                            }
                            self.unread.extend_from_slice(&record.payload[fits..]);
                        }
                    }
                }
                Ok(ConnectionState::EncodeTlsData(mut record)) => with_buffer(|buffer| {
                    let length = record.encode(buffer).expect("the buffer holds any one record");
                    self.unsent.extend_from_slice(&buffer[..length]);
                }),
                Ok(ConnectionState::TransmitTlsData(transmit)) => transmit.done(),
                Ok(ConnectionState::PeerClosed) => self.state = TlsState::PeerClosed,
                Ok(_) => needs_more = true,
                Err(error) => self.state = TlsState::Failed(Box::new(error)),
            }
            ciphertext = &mut ciphertext[discard..];
            // After an error, the loop continues only to collect rustls's alert.
            let has_failed = matches!(self.state, TlsState::Failed(_));
            if needs_more || (has_failed && !self.connection.wants_write()) {
                break;
            }
        }
        self.partial = ciphertext.to_vec();
        self.count_memory();
    }

    /// A buffer is freed only once it is empty.
    fn count_memory(&mut self) {
        let held = self.partial.len() + self.unread.capacity() + self.unsent.capacity();
        let is_draining = !self.unread.is_empty() || !self.unsent.is_empty();
        let counted = if is_draining { self.memory.amount() + SMALL_BUFFER } else { 0 };
        self.memory.set_buffered(held.max(counted));
    }

    /// Sends the records that `encrypt` makes, and buffers whatever the socket does not take now.
    fn send(
        &mut self,
        cx: &mut Context<'_>,
        encrypt: impl FnOnce(WriteTraffic<'_, S::Data>, &mut [u8]) -> Result<usize, EncryptError>,
    ) -> io::Result<()> {
        self.check()?;
        with_buffer(|buffer| {
            let status = self.connection.process(&mut self.partial);
            let Ok(ConnectionState::WriteTraffic(traffic)) = status.state else {
                return Err(ErrorKind::BrokenPipe.into());
            };
            let length = encrypt(traffic, buffer).map_err(io::Error::other)?;
            let mut ciphertext = &buffer[..length];
            if self.socket.poll_write_all(cx, &mut ciphertext)?.is_pending() {
                self.unsent.extend_from_slice(ciphertext);
                self.count_memory();
            }
            Ok(())
        })
    }

    /// Sends all of `first`, and as much of `second` as fits in the same write.
    fn write(&mut self, cx: &mut Context<'_>, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let second = &second[..second.len().min(MAX_WRITE - first.len())];
        self.send(cx, |mut traffic, buffer| {
            let mut parts = [first, second].into_iter().filter(|part| !part.is_empty());
            parts.try_fold(0, |done, part| Ok(done + traffic.encrypt(part, &mut buffer[done..])?))
        })?;
        let length = first.len() + second.len();
        let _ = poll_coop_budget(cx, length / BYTES_PER_COOP_UNIT);
        Ok(length)
    }

    fn poll_send_unsent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.unsent.is_empty() {
            ready!(self.socket.poll_write_all(cx, &mut self.unsent))?;
            self.unsent = BytesMut::new();
            self.count_memory();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Side> AsyncRead for Tls<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            copy_to(&mut self.unread, buf);
            self.count_memory();
            return Poll::Ready(Ok(()));
        }
        let capacity = buf.remaining();
        while capacity > 0 && buf.remaining() == capacity {
            // Reading may have queued an alert. It is sent here, as no write may ever follow.
            let _ = self.poll_send_unsent(cx);
            match self.state {
                TlsState::Open => ready!(self.poll_receive(cx, buf))?,
                TlsState::PeerClosed => break,
                TlsState::Failed(_) => return Poll::Ready(self.check()),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Side> AsyncWrite for Tls<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        plaintext: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send_unsent(cx))?;
        Poll::Ready(self.write(cx, &[], plaintext))
    }

    /// Small chunks are put together, to make one record and one system call. A large one after
    /// them joins that call, and is not copied.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        chunks: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send_unsent(cx))?;
        let small = chunks.iter().take_while(|chunk| chunk.len() < 2 * MAX_RECORD).count();
        Poll::Ready(match chunks.split_at(small) {
            ([only], []) | ([], [only, ..]) => self.write(cx, &[], only),
            (small, large) => with_buffer(|buffer| {
                let length = (&mut buffer[..MAX_WRITE]).write_vectored(small)?;
                self.write(cx, &buffer[..length], large.first().map_or(&[], |it| &it[..]))
            }),
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_unsent(cx))?;
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_unsent(cx))?;
        if !std::mem::replace(&mut self.has_closed, true) {
            self.send(cx, |mut traffic, buffer| traffic.queue_close_notify(buffer))?;
            ready!(self.poll_send_unsent(cx))?;
        }
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Lends one of the thread's buffers. They hold what earlier borrowers left.
fn with_buffer<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut buffer =
        BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; BUFFER_SIZE].into());
    let outcome = work(&mut buffer);
    BUFFERS.with_borrow_mut(|buffers| buffers.push(buffer));
    outcome
}

fn invalid_data(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

fn unexpected_eof() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection without ending TLS")
}

#[cfg(test)]
mod tests;
