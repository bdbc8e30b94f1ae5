//! Capture: copies of a request and its response, as the sandbox saw them.
//!
//! The request is copied before its secret goes in, and the response after the scrub. The request
//! path only copies bytes. Decoding, masking and storing are left to [`Captures`], on another thread.

mod har;
mod mask;
mod writer;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;

use super::admission::Admission;
use super::approval::NeverAsk;
use super::response::DownstreamBody;
use crate::domain::{RequestId, Time};
use crate::framing::Framing;
use crate::policy::Facts;
use crate::resources::{Allocation, Fill, size_of_fields};
use crate::session::SessionSnapshot;
use crate::upstream::{BoxError, Polled, RequestBody};
pub use writer::Captures;

/// The record and both bodies each hold one. The copies are queued when the last is dropped.
#[derive(Clone)]
pub struct Capture(Arc<Mutex<Recording>>);

struct Recording {
    /// `None` once it has been queued.
    exchange: Option<Exchange>,
    max_body: usize,
    memory: Allocation,
    captures: Arc<Captures>,
}

struct Exchange {
    snapshot: Arc<SessionSnapshot>,
    id: RequestId,
    time: Time,
    facts: Facts,
    version: Version,
    request: Message,
    status: Option<StatusCode>,
    response: Message,
    is_call: bool,
    audit_line: Vec<u8>,
}

#[derive(Default)]
struct Message {
    headers: HeaderMap,
    /// The start of the body, as it was sent.
    kept: Vec<u8>,
    length: u64,
    has_ended: bool,
}

#[derive(Clone, Copy)]
enum Side {
    Request,
    Response,
}

/// A body that is copied as it passes.
pub struct CapturedBody<B> {
    body: B,
    capture: Capture,
    side: Side,
}

impl Capture {
    /// `None` unless the session is captured, and the request is the sandbox's own.
    pub(super) fn start(admission: &Admission, facts: &Facts, head: &Parts) -> Option<Self> {
        let Admission { proxy, record, snapshot, counter, .. } = admission;
        if !snapshot.is_captured() || head.extensions.get::<NeverAsk>().is_some() {
            return None;
        }
        let exchange = Exchange {
            snapshot: snapshot.clone(),
            id: record.id,
            time: record.time,
            facts: Facts::new(facts.origin.clone(), facts.method.clone(), facts.target.clone()),
            version: head.version,
            request: Message { headers: copied(&head.headers), ..Message::default() },
            status: None,
            response: Message::default(),
            is_call: false,
            audit_line: Vec::new(),
        };
        let mut memory = counter.session.quota.memory();
        memory.set(exchange.size());
        let max_body = proxy.sessions.config().config.capture.max_body;
        let captures = proxy.captures.clone();
        Some(Self(Arc::new(Mutex::new(Recording {
            exchange: Some(exchange),
            max_body,
            memory,
            captures,
        }))))
    }

    pub(super) fn request(&self, body: RequestBody) -> RequestBody {
        match body {
            RequestBody::Whole(bytes) => {
                self.add(Side::Request, &bytes, true);
                RequestBody::Whole(bytes)
            }
            body => RequestBody::Stream(self.wrap(Side::Request, body).boxed_unsync()),
        }
    }

    pub(super) fn response(&self, response: Response<DownstreamBody>) -> Response<DownstreamBody> {
        self.responded(response.status(), response.headers());
        response.map(|body| match body {
            DownstreamBody::Whole(bytes) => {
                self.add(Side::Response, &bytes, true);
                DownstreamBody::Whole(bytes)
            }
            upgrade @ DownstreamBody::Upgrade(_) => upgrade,
            body => DownstreamBody::Captured(Box::new(self.wrap(Side::Response, body))),
        })
    }

    /// For a call on a WebSocket, whose response is kept as a stream of events.
    pub(super) fn event(&self, message: &[u8]) {
        // A line break in JSON is only white space.
        let line = message.iter().map(|byte| if b"\r\n".contains(byte) { b' ' } else { *byte });
        self.add(
            Side::Response,
            &Vec::from_iter(b"data: ".iter().copied().chain(line).chain(*b"\n\n")),
            false,
        );
    }

    pub(super) fn finish(&self, audit_line: Vec<u8>, is_call: bool) {
        if let Some(exchange) = &mut self.0.lock().exchange {
            // The request that opens a WebSocket has no prompt.
            exchange.is_call = is_call && exchange.request.length > 0;
            exchange.audit_line = audit_line;
        }
    }

    fn responded(&self, status: StatusCode, headers: &HeaderMap) {
        let Recording { exchange: Some(exchange), memory, .. } = &mut *self.0.lock() else {
            return;
        };
        (exchange.status, exchange.response.headers) = (Some(status), copied(headers));
        memory.set(exchange.size());
    }

    fn wrap<B>(&self, side: Side, body: B) -> CapturedBody<B> {
        CapturedBody { body, capture: self.clone(), side }
    }

    /// A copy is cut short rather than take memory that the session's requests need.
    fn add(&self, side: Side, chunk: &[u8], is_last: bool) {
        let Recording { exchange: Some(exchange), max_body, memory, .. } = &mut *self.0.lock()
        else {
            return;
        };
        let message = match side {
            Side::Request => &mut exchange.request,
            Side::Response => &mut exchange.response,
        };
        let mut part = &chunk[..chunk.len().min(*max_body - message.kept.len())];
        // That much shows that it is not text, and the rest of a download need not be copied.
        if message.length == 0
            && message.is_plain()
            && let Some(at) = memchr::memchr(0, part)
        {
            part = &part[..=at];
        }
        // A `Vec` grows to as much as twice its length.
        if !message.is_cut() && memory.try_set(memory.amount() + 2 * part.len(), Fill::Quarter) {
            message.kept.extend_from_slice(part);
        }
        (message.length, message.has_ended) = (message.length + chunk.len() as u64, is_last);
    }
}

/// A clone would keep the whole buffer that the head was read into.
fn copied(headers: &HeaderMap) -> HeaderMap {
    let copy = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).ok();
    headers.iter().filter_map(|(name, value)| Some((name.clone(), copy(value)?))).collect()
}

impl Exchange {
    fn size(&self) -> usize {
        let size = |it: &Message| size_of_fields(&it.headers) + it.kept.capacity();
        let texts = self.facts.target.as_str().len() + self.audit_line.len();
        size_of::<Self>() + texts + size(&self.request) + size(&self.response)
    }
}

impl Message {
    fn is_plain(&self) -> bool {
        let kind = self.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        !self.headers.contains_key(CONTENT_ENCODING) && Framing::binary(kind).is_none()
    }

    fn is_cut(&self) -> bool {
        self.length > self.kept.len() as u64
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.exchange.take().into_iter().for_each(|exchange| self.captures.queue(exchange));
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for CapturedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        let chunk = frame.as_ref().and_then(Frame::data_ref);
        let is_last = chunk.is_none() || self.body.is_end_stream();
        self.capture.add(self.side, chunk.map_or(&[], |it| &it[..]), is_last);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
