//! A TCP connection that is reset when it fails, so that the peer cannot take that for a clean end.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::resources::{self, SMALL_BUFFER};

const WRITE_ERROR_DELAY: Duration = Duration::from_secs(5);

/// Sets the options that every connection has. Accepted connections inherit their listener's.
pub fn tune(socket: SockRef<'_>) -> io::Result<()> {
    // Streams have no deadline, so this is what notices a peer that has vanished.
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(15))
        .with_retries(4);
    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_nodelay(true)
}

pub struct Tcp {
    stream: TcpStream,
    reset_on_drop: bool,
    delays_write_failure: bool,
    delay: Option<Pin<Box<Sleep>>>,
}

impl Tcp {
    /// Unless it is shut down first, dropping it resets the connection.
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, reset_on_drop: true, delays_write_failure: false, delay: None }
    }

    /// For an HTTP client. A server may respond and close in the middle of a request body, so a
    /// write error is delayed, which gives the reader time to receive that response.
    pub fn for_requests(stream: TcpStream) -> Self {
        let mut tcp = Self::new(stream);
        tcp.reset_on_drop = false;
        tcp.delays_write_failure = true;
        tcp
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Every buffer between here and the other peer grows with the size of a read.
        let most = if resources::is_short() { SMALL_BUFFER } else { usize::MAX };
        super::poll_read_up_to(most, &mut self.get_mut().stream, cx, buf)
    }
}

impl AsyncWrite for Tcp {
    delegate_to_vectored_write!();

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let written = match bufs {
            // `send` skips the file layer that `writev` goes through.
            [only] => stream.poll_write(cx, only),
            _ => stream.poll_write_vectored(cx, bufs),
        };
        match written {
            Poll::Ready(Err(failure)) if self.delays_write_failure => {
                let delay = self.delay.get_or_insert_with(|| Box::pin(sleep(WRITE_ERROR_DELAY)));
                delay.as_mut().poll(cx).map(|()| Err(failure))
            }
            written => written,
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.reset_on_drop = false;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if self.reset_on_drop {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}
