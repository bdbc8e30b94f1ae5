//! The bodies that go to an upstream and come back from it.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;

use super::pool::Checkout;
use super::{http1, http2};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Wraps `bytes` so that `guard` is dropped only when the last reference to them is.
pub fn with_guard(bytes: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    struct Guarded<B, G>(B, G);

    impl<B: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<B, G> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_ref()
        }
    }

    Bytes::from_owner(Guarded(bytes, guard))
}

pub enum RequestBody {
    /// Buffered, so that the request can be retried.
    Whole(Bytes),
    Stream(UnsyncBoxBody<Bytes, BoxError>),
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(body) => body.size_hint(),
        }
    }
}

/// Dropping it returns the connection to the pool, or aborts the request if it is unfinished.
pub struct ResponseBody {
    kind: BodyKind,
    checkout: Checkout,
    /// Noted after each frame, as asking h2 takes two locks.
    ended: bool,
    /// What has been read ahead, last first.
    peeked: Vec<Result<Frame<Bytes>, BoxError>>,
}

pub(super) enum BodyKind {
    Http1(http1::Http1Body),
    Http2(http2::Http2Body),
}

impl BodyKind {
    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(response) => response.body.is_end_stream(),
            Self::Http2(response) => response.body.is_end_stream(),
        }
    }
}

impl ResponseBody {
    pub(super) fn new(kind: BodyKind, checkout: Checkout) -> Self {
        Self { ended: kind.is_end_stream(), kind, checkout, peeked: Vec::new() }
    }

    /// Gives what arrives within these limits, and leaves it to be read again. Call it only once.
    pub async fn peek(&mut self, length: usize, time: Duration) -> Bytes {
        let (mut start, mut last) = (Vec::new(), None);
        let reading = async {
            while start.len() < length && last.is_none() && !self.is_end_stream() {
                match poll_fn(|cx| Pin::new(&mut *self).poll_frame(cx)).await {
                    Some(Ok(frame)) if frame.is_data() => {
                        start.extend_from_slice(&frame.into_data().unwrap_or_default());
                    }
                    other => last = other,
                }
            }
        };
        let _ = tokio::time::timeout(time, reading).await;
        let start = Bytes::from(start);
        self.peeked.extend(last.into_iter().chain([Ok(Frame::data(start.clone()))]));
        start
    }

    /// Drops the data that [`Self::peek`] gave.
    pub fn skip_peeked(&mut self) {
        self.peeked.pop();
    }

    /// Gives up the rest.
    pub fn stop(&mut self) {
        if !self.is_end_stream()
            && let BodyKind::Http1(response) = &mut self.kind
        {
            response.connection = None;
        }
        (self.ended, self.peeked) = (true, Vec::new());
    }

    /// Waits until the request body is sent or has failed. Call it after reading the response.
    pub fn poll_request_sent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.kind {
            BodyKind::Http1(response) => response.poll_request_sent(cx),
            BodyKind::Http2(response) => response.poll_request_sent(cx),
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.ended || !self.peeked.is_empty() {
            return Poll::Ready(self.peeked.pop());
        }
        let frame = ready!(match &mut self.kind {
            BodyKind::Http1(response) => response.poll_frame(cx),
            BodyKind::Http2(response) => response.body.poll_frame(cx),
        });
        self.ended = match &frame {
            Some(Ok(frame)) => frame.is_trailers() || self.kind.is_end_stream(),
            Some(Err(_)) => false,
            None => true,
        };
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ended && self.peeked.is_empty()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if self.is_end_stream()
            && let BodyKind::Http1(response) = &mut self.kind
            && let Some(connection) = response.connection.take()
        {
            self.checkout.keep_http1(connection);
        } else if !self.is_end_stream() {
            tracing::debug!("closing the connection or stream of an unfinished response");
        }
    }
}
