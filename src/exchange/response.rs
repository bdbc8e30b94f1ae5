//! A response on its way back: decoded, scrubbed and metered chunk by chunk.

use std::future::{Pending, pending};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::CONTENT_RANGE;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use super::admission::Admission;
use super::authorize::Permit;
use super::capture::CapturedBody;
use super::counter::{ByteCounter, IdleTimeout};
use super::decode::Decoder;
use super::download::Download;
use super::headers;
use super::metering::{Detachable, Meter};
use crate::credential::ScrubStream;
use crate::domain::{Origin, Refusal};
use crate::framing::Framing;
use crate::resources::{Allocation, Fill};
use crate::socket::{LINGER_SILENCE, Socket};
use crate::telemetry::Interruption;
use crate::upstream::{BoxError, Polled, ResponseBody, bypass_advice, compact, with_guard};

const SMALL_RESPONSE: u64 = 4 << 10;
const SMALL_WINDOW: usize = 64 << 10;

pub enum DownstreamBody {
    Whole(Bytes),
    Relayed(Box<Relay>),
    Detachable(Box<Detachable>),
    Captured(Box<CapturedBody<DownstreamBody>>),
    /// What Postern has read of a body, and the rest.
    Resumed(Box<(Option<Result<Bytes, BoxError>>, DownstreamBody)>),
    /// The connection stops being HTTP once the head is out.
    Upgrade(Upgrade),
}

pub type Upgrade = Box<dyn FnOnce(Socket) -> BoxFuture<'static, ()> + Send>;

/// What becomes of a body's `Content-Encoding`.
pub enum Coding {
    Unread,
    Decode,
    /// Kept as it is. With what is still to be read of an announced length.
    Download(Box<Download>, Option<u64>),
}

pub struct Relay {
    source: ResponseBody,
    /// What is still to come of an announced length.
    remaining: Option<u64>,
    /// The source has no more data, though it may have trailers.
    drained: bool,
    trailers: Option<HeaderMap>,
    /// With its window's share of the memory quota.
    decoder: Option<Box<(Decoder, Allocation)>>,
    download: Option<Box<Download>>,
    may_be_early: bool,
    pub(super) scrub: ScrubStream,
    /// The scrub holds back a tail that could begin a secret. A text event ends in a line break,
    /// which cannot. A binary one can end in any byte, and its reader would wait for ever.
    framing: Option<Framing>,
    stage: Stage,
    permit: Permit,
}

enum Stage {
    Data,
    Last(Bytes, EarlyResponse),
    Trailers,
    /// Held for one poll, in which the server flushes what came before it.
    Failed(BoxError),
    Done,
}

/// A server may accept a request and go on reading it (RFC 9110, section 7.5). The end of its
/// response would abort the request body, so it waits while that body still makes progress.
#[derive(Default)]
pub struct EarlyResponse(Option<Pin<Box<IdleTimeout<Pending<()>>>>>);

impl EarlyResponse {
    /// In gRPC, the end of the response is the end of the call.
    pub fn may_be(status: StatusCode, headers: &HeaderMap) -> bool {
        status.is_success() && !headers::is_grpc(headers)
    }

    pub fn poll_uploaded(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut ResponseBody,
        counter: &Arc<ByteCounter>,
    ) -> Poll<()> {
        if source.poll_request_sent(cx).is_ready() {
            return Poll::Ready(());
        }
        let silence = || Box::pin(counter.with_idle_timeout(LINGER_SILENCE, pending()));
        self.0.get_or_insert_with(silence).as_mut().poll(cx).map(drop)
    }
}

pub fn relay(
    mut permit: Permit,
    response: Response<ResponseBody>,
    scrub: ScrubStream,
    coding: Coding,
) -> Response<DownstreamBody> {
    let (mut head, source) = response.into_parts();
    let remaining = headers::content_length(&head.headers);
    let (decode, download, remaining) = match coding {
        Coding::Unread => (false, None, remaining),
        Coding::Decode => (true, None, remaining),
        Coding::Download(download, unread) => (false, Some(download), unread),
    };
    let drained = source.is_end_stream() || (download.is_some() && remaining == Some(0));
    if let Some(meter) = permit.meter.as_mut() {
        meter.responded(&mut head);
    }
    let decoder = match prepare(&mut head, &scrub, decode, &permit.admission, permit.origin()) {
        Ok(decoder) => decoder,
        Err(refusal) => return permit.refuse(refusal),
    };
    pin_stream_to_head(&permit, &mut head.headers);
    if drained && download.is_none() {
        permit.finish(None);
        return Response::from_parts(head, DownstreamBody::Whole(Bytes::new()));
    }
    let content_type = head.headers.get(http::header::CONTENT_TYPE).filter(|_| !scrub.is_idle());
    let framing = content_type.and_then(|it| Framing::binary(it.as_bytes()));
    let relay = Relay {
        source,
        remaining,
        drained,
        trailers: None,
        decoder,
        download,
        may_be_early: EarlyResponse::may_be(head.status, &head.headers),
        scrub,
        framing,
        stage: Stage::Data,
        permit,
    };
    Response::from_parts(head, DownstreamBody::Relayed(Box::new(relay)))
}

fn prepare(
    head: &mut Parts,
    scrub: &ScrubStream,
    decode: bool,
    admission: &Admission,
    origin: &Origin,
) -> Result<Option<Box<(Decoder, Allocation)>>, Refusal> {
    headers::normalize_response(head, scrub)
        .map_err(|it| it.fix(bypass_advice(&origin.authority())))?;
    admission.count_head(&head.headers, 0, Fill::Response)?;
    if !decode {
        return Ok(None);
    }
    if head.headers.get("grpc-encoding").is_some_and(|coding| coding != "identity") {
        return Err(
            headers::unreadable("gRPC compression").fix("turn compression off in the client")
        );
    }
    let unreadable =
        |what| headers::unreadable(what).fix("have the server send it plain, or as gzip");
    let decoder = Decoder::for_response(&head.headers).map_err(|_| unreadable("content coding"))?;
    let Some(decoder) = decoder else { return Ok(None) };
    if head.headers.contains_key(CONTENT_RANGE) {
        return Err(
            headers::unreadable("compressed range").fix("download it whole, without `Range`")
        );
    }
    let mut buffer = admission.counter.session.quota.memory();
    count_decoding(&mut buffer, decoder.window)?;
    headers::remove_coding(&mut head.headers);
    Ok(Some(Box::new((decoder, buffer))))
}

/// The upstream has acted on the request, so gzip's window is no reason to lose its response.
pub(super) fn count_decoding(memory: &mut Allocation, bytes: usize) -> Result<(), Refusal> {
    if bytes > SMALL_WINDOW {
        return memory.reserve(bytes, Fill::Response);
    }
    memory.set(bytes);
    Ok(())
}

/// Counts a chunk. Unless the response is small, the request keeps its stream until the chunk has
/// been written to the client. Otherwise a client that does not read could pile up any number.
fn pin_stream_to_chunk(permit: &Permit, chunk: Bytes) -> Bytes {
    let Admission { counter, stream, .. } = &permit.admission;
    counter.received(chunk.len());
    let chunk = compact(chunk);
    let is_small = counter.so_far().1 <= SMALL_RESPONSE || chunk.is_empty();
    if is_small { chunk } else { with_guard(chunk, stream.clone()) }
}

/// The same for the response's head.
fn pin_stream_to_head(permit: &Permit, headers: &mut HeaderMap) {
    let size: usize = headers.iter().map(|(name, it)| name.as_str().len() + it.len()).sum();
    let pinned = |value: &HeaderValue| with_guard(value.clone(), permit.admission.stream.clone());
    if size as u64 > SMALL_RESPONSE
        && let Some(value) = headers.values_mut().next()
        && let Ok(pinned) = HeaderValue::from_maybe_shared(pinned(value))
    {
        *value = pinned;
        // Or HPACK's table would keep it.
        value.set_sensitive(true);
    }
}

impl Relay {
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        while let Stage::Data = self.stage {
            let Poll::Ready(next) = self.poll_decoded(cx) else {
                self.permit.meter.as_deref_mut().into_iter().for_each(Meter::waits_for_upstream);
                return Poll::Pending;
            };
            let (chunk, last) = match next {
                Ok(next) => next,
                Err(error) => {
                    self.permit.finish(Some(Interruption::UpstreamFailed));
                    // As text, or hyper would pass on a reset's code, and NO_ERROR looks clean.
                    self.stage = Stage::Failed(error.to_string().into());
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            };
            let at_boundary = self.framing.as_mut().is_some_and(|it| it.ends_with(&chunk));
            let mut chunk = match self.download {
                // It has scrubbed the whole, of which this may be a range.
                Some(_) => chunk,
                None => self.scrub.push(chunk, last || at_boundary),
            };
            if let Some(meter) = self.permit.meter.as_mut() {
                chunk = meter.push(chunk, last);
            }
            let chunk = pin_stream_to_chunk(&self.permit, chunk);
            if last {
                self.stage = Stage::Last(chunk, EarlyResponse::default());
            } else if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        if let Stage::Last(chunk, early) = &mut self.stage {
            if self.may_be_early {
                ready!(early.poll_uploaded(cx, &mut self.source, &self.permit.admission.counter));
            }
            let chunk = std::mem::take(chunk);
            self.permit.finish(None);
            self.stage = Stage::Trailers;
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        while matches!(self.stage, Stage::Trailers) && !self.source.is_end_stream() {
            let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?;
            self.trailers = frame.and_then(|frame| frame.into_trailers().ok());
        }
        if let Stage::Failed(error) = std::mem::replace(&mut self.stage, Stage::Done) {
            return Poll::Ready(Some(Err(error)));
        }
        Poll::Ready(self.trailers.take().map(|mut trailers| {
            headers::normalize_response_trailers(&mut trailers, &self.scrub);
            Ok(Frame::trailers(trailers))
        }))
    }

    /// The next chunk, and whether it is the last.
    fn poll_decoded(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Bytes, bool), BoxError>> {
        loop {
            if let Some(download) = &mut self.download {
                ready!(download.poll_check(cx))?;
                if self.drained {
                    return Poll::Ready(Ok((download.finish()?, true)));
                }
                match download.next_chunk()? {
                    Some(chunk) if download.is_done() => {
                        self.source.stop();
                        return Poll::Ready(Ok((chunk, true)));
                    }
                    Some(chunk) => return Poll::Ready(Ok((chunk, false))),
                    None => {}
                }
            } else if let Some((decoder, _)) = self.decoder.as_deref_mut() {
                match ready!(decoder.poll_chunk(cx))? {
                    Some(chunk) => return Poll::Ready(Ok((chunk, false))),
                    None if self.drained => {
                        return Poll::Ready(Ok((decoder.finish().map(|()| Bytes::new())?, true)));
                    }
                    None => {}
                }
            }
            let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?;
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => data,
                other => {
                    self.trailers = other.and_then(|frame| frame.err()?.into_trailers().ok());
                    Bytes::new()
                }
            };
            self.remaining = self.remaining.map(|left| left.saturating_sub(data.len() as u64));
            // A server that has written the announced length asks for no more.
            self.drained = self.source.is_end_stream() || self.remaining == Some(0);
            match (&mut self.download, self.decoder.as_deref_mut()) {
                (Some(download), _) => download.feed(data)?,
                (_, Some((decoder, _))) => decoder.feed(data),
                (None, None) => return Poll::Ready(Ok((data, self.drained))),
            }
        }
    }

    pub(super) fn is_over(&self) -> bool {
        match self.stage {
            Stage::Trailers => self.trailers.is_none() && self.source.is_end_stream(),
            Stage::Done => true,
            _ => false,
        }
    }
}

impl DownstreamBody {
    /// Reads until it has `length` bytes, the body ends or the time is up. Trailers are dropped.
    pub(super) async fn read_start(
        &mut self,
        length: usize,
        timeout: Duration,
    ) -> Result<Bytes, BoxError> {
        let mut start = Vec::new();
        let read = async {
            while start.len() < length
                && let Some(frame) = self.frame().await
            {
                start.extend_from_slice(&frame?.into_data().unwrap_or_default());
            }
            Ok(())
        };
        tokio::time::timeout(timeout, read).await.unwrap_or(Ok(())).map(|()| start.into())
    }
}

impl Body for DownstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Relayed(relay) => relay.poll_frame(cx),
            Self::Detachable(relay) => relay.poll_frame(cx),
            Self::Captured(body) => Pin::new(&mut **body).poll_frame(cx),
            Self::Resumed(body) => match body.0.take() {
                Some(start) => Poll::Ready(Some(start.map(Frame::data))),
                None => Pin::new(&mut body.1).poll_frame(cx),
            },
            Self::Whole(bytes) if !bytes.is_empty() => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes)))))
            }
            Self::Whole(_) | Self::Upgrade(_) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Relayed(relay) => relay.is_over(),
            Self::Detachable(relay) => relay.is_over(),
            Self::Captured(body) => body.is_end_stream(),
            Self::Resumed(body) => body.0.is_none() && body.1.is_end_stream(),
            Self::Upgrade(_) => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
