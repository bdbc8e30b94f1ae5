//! A request's body. It streams, but for the part that has to be read first.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Version};
use http_body::{Body, Frame};
use http_body_util::BodyExt;

use super::counter::ByteCounter;
use super::decode::Decoder;
use super::headers;
use crate::credential::sigv4::ChunkSigner;
use crate::domain::{Code, Refusal};
use crate::resources::{Allocation, Buffer, Fill, SMALL_BUFFER};
use crate::upstream::{Polled, RequestBody, compact, with_guard};

/// A body up to this size goes in one write with its head, and can be sent again.
const SMALL: u64 = SMALL_BUFFER as u64;
/// The same over HTTP/2, where a server that renews its connections declines some requests.
const SMALL_HTTP2: u64 = 64 << 10;
/// What a body that is still arriving is counted as: a chunk, and the buffer that it comes from.
const UPLOAD_MEMORY: usize = 2 * SMALL_BUFFER;
/// The longest silence inside a body that is being read.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct BufferedBody {
    rest: RequestBody,
    ended: bool,
    /// As sent.
    buffered: BytesMut,
    trailers: Option<HeaderMap>,
    decoded: Option<Box<(Decoder, Vec<u8>)>>,
    signer: Option<Box<(ChunkSigner, Allocation)>>,
    counter: Arc<ByteCounter>,
    /// Counts `rest`.
    _arriving: Allocation,
    /// Counts what has been read, unless that is small.
    buffer: Option<Box<Buffer>>,
    /// The same, from when the request is sent.
    sending: Option<Arc<Allocation>>,
}

impl BufferedBody {
    pub fn new(body: RequestBody, counter: &Arc<ByteCounter>) -> Self {
        let mut _arriving = Allocation::memory();
        _arriving.set(match &body {
            RequestBody::Whole(body) => body.len(),
            RequestBody::Stream(_) => UPLOAD_MEMORY,
        });
        Self {
            ended: body.is_end_stream(),
            rest: body,
            buffered: BytesMut::new(),
            trailers: None,
            decoded: None,
            signer: None,
            counter: counter.clone(),
            _arriving,
            buffer: None,
            sending: None,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.ended
    }

    pub fn is_empty(&self) -> bool {
        self.buffered.is_empty()
    }

    /// Has [`Self::text`] undo the body's `Content-Encoding`. Comes before any reading.
    pub fn decode_as(&mut self, headers: &HeaderMap) -> Result<(), Refusal> {
        // A second inspector continues from the first one's text.
        if self.decoded.is_some() {
            return Ok(());
        }
        let decoder = Decoder::for_body(headers).map_err(|_| {
            Refusal::bad_request("Postern has to read this body, and cannot decode it")
                .fix("send it plain, or as gzip, deflate or zstd")
        })?;
        self.decoded = decoder.map(|decoder| Box::new((decoder, Vec::new())));
        Ok(())
    }

    /// What has been read so far.
    pub fn text(&self) -> &[u8] {
        self.decoded.as_ref().map_or(&self.buffered, |decoded| &decoded.1)
    }

    /// Reads one more chunk, if there is one. The text may end up a little past `limit`.
    pub async fn read_more(&mut self, limit: usize) -> Result<(), Refusal> {
        if self.ended {
            return Ok(());
        }
        if self.buffered.len() > limit {
            return Err(too_large(limit));
        }
        let frame = tokio::time::timeout(READ_TIMEOUT, poll_fn(|cx| self.poll_rest(cx))).await;
        let broken = |_| Refusal::bad_request("the request's body broke off");
        let frame = frame.map_err(|_| Refusal::bad_request("the request's body stalled"))?;
        let chunk = match frame.transpose().map_err(broken)?.map(Frame::into_data) {
            Some(Ok(chunk)) => chunk,
            other => {
                self.trailers = other.and_then(|frame| frame.err()?.into_trailers().ok());
                Bytes::new()
            }
        };
        self.make_space(chunk.len(), 0).await?;
        self.buffered.extend_from_slice(&chunk);
        self.decode(chunk, limit).await?;
        if self.ended {
            self.stop_growing();
        }
        Ok(())
    }

    async fn decode(&mut self, chunk: Bytes, limit: usize) -> Result<(), Refusal> {
        let corrupt = |_| Refusal::bad_request("the body is not in the coding that it names");
        self.decoded.iter_mut().for_each(|decoded| decoded.0.feed(chunk.clone()));
        while let Some((decoder, _)) = self.decoded.as_deref_mut().filter(|it| it.1.len() <= limit)
        {
            let Some(chunk) = poll_fn(|cx| decoder.poll_chunk(cx)).await.map_err(corrupt)? else {
                return if self.ended { decoder.finish().map_err(corrupt) } else { Ok(()) };
            };
            self.make_space(0, chunk.len()).await?;
            self.decoded.iter_mut().for_each(|decoded| decoded.1.extend_from_slice(&chunk));
        }
        Ok(())
    }

    /// Waits until the session has memory for this much more, as sent and as decoded. A parser or
    /// an edit may copy the text.
    async fn make_space(&mut self, sent: usize, decoded: usize) -> Result<(), Refusal> {
        let sent = self.buffered.len() + sent;
        let (needed, copy) = match self.decoded.as_deref() {
            Some((decoder, text)) => {
                (sent + decoder.window + text.len() + decoded, text.len() + decoded)
            }
            None => (sent, sent),
        };
        if needed <= SMALL_BUFFER {
            return Ok(());
        }
        let new = || Box::new(Buffer::new(&self.counter.session.quota));
        self.buffer.get_or_insert_with(new).reserve(needed, copy).await
    }

    fn stop_growing(&mut self) {
        self.buffer.iter_mut().for_each(|buffer| buffer.stop_growing());
    }

    /// Reads to the end, and gives the text.
    pub async fn read_all(&mut self, limit: usize) -> Result<&[u8], Refusal> {
        let announced = usize::try_from(self.rest.size_hint().lower()).unwrap_or(usize::MAX);
        if announced > limit {
            return Err(too_large(limit));
        }
        self.make_space(announced, 0).await?;
        if self.decoded.is_none() && self.rest.size_hint().exact().is_some() {
            self.stop_growing();
        }
        self.buffered.reserve(announced);
        while !self.ended && self.text().len() <= limit {
            self.read_more(limit).await?;
        }
        Some(self.text()).filter(|text| text.len() <= limit).ok_or_else(|| too_large(limit))
    }

    /// Gives the body as it came, unless it is longer than `limit`. It can be sent either way, but
    /// no longer inspected.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<Option<&[u8]>, Refusal> {
        self.decoded = None;
        let fits = |body: &Self| {
            body.rest.size_hint().lower().saturating_add(body.buffered.len() as u64) <= limit as u64
        };
        while !self.ended && fits(self) {
            self.read_more(limit).await?;
        }
        self.stop_growing();
        Ok((self.ended && self.buffered.len() <= limit).then_some(&self.buffered))
    }

    /// Reads to the end, and gives the body as it will be sent.
    pub async fn whole(&mut self, limit: usize) -> Result<Bytes, Refusal> {
        self.decoded = None;
        self.read_all(limit).await?;
        Ok(self.freeze())
    }

    /// Reads to the end, and gives the text, which [`Self::replace`] must then be called with.
    pub async fn take_text(&mut self, limit: usize) -> Result<Bytes, Refusal> {
        self.read_all(limit).await?;
        let buffered = std::mem::take(&mut self.buffered);
        Ok(self.decoded.take().map_or_else(|| buffered.freeze(), |decoded| decoded.1.into()))
    }

    /// Reads the rest and keeps none of it, for a bounded time.
    pub async fn discard(&mut self) {
        self.stop_growing();
        let to_the_end = async {
            while !self.ended && poll_fn(|cx| self.poll_rest(cx)).await.is_some_and(|it| it.is_ok())
            {
            }
        };
        let _ = tokio::time::timeout(READ_TIMEOUT, to_the_end).await;
    }

    /// Sends this plain body in place of the one that came.
    pub fn replace(&mut self, head: &mut Parts, body: Bytes) {
        head.headers.remove(CONTENT_ENCODING);
        self.trailers = None;
        (self.rest, self.ended, self.buffered) = (RequestBody::Whole(body), true, BytesMut::new());
    }

    pub async fn take_if_small(&mut self, version: Version) -> Result<(), Refusal> {
        let small = if version == Version::HTTP_2 { SMALL_HTTP2 } else { SMALL };
        self.decoded = None;
        if !self.ended
            && self.buffered.is_empty()
            && self.rest.size_hint().exact().is_some_and(|n| n <= small)
        {
            Box::pin(self.read_all(small as usize)).await?;
        }
        Ok(())
    }

    pub fn sign_with(&mut self, signer: Option<ChunkSigner>) {
        self.signer = signer.map(|signer| Box::new((signer, self.counter.session.quota.memory())));
    }

    /// Frames the body for the next hop. What has been read counts as memory until it has been
    /// written and the allocation is dropped. `kept` is the size of a copy that the caller keeps.
    pub fn into_request(
        mut self,
        mut head: Parts,
        kept: usize,
    ) -> (Request<RequestBody>, Option<Arc<Allocation>>) {
        let whole = if let RequestBody::Whole(body) = &self.rest { body.len() } else { 0 };
        let size = self.buffered.len() + whole + kept;
        self.sending = self.buffer.take().map(|buffer| Arc::new(buffer.finish(size)));
        let buffer = self.sending.clone();
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        let body = if self.ended && self.trailers.is_none() && self.signer.is_none() {
            let body = self.freeze();
            let expected = matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
            if has_length || expected || !body.is_empty() {
                head.headers.insert(CONTENT_LENGTH, body.len().into());
            }
            RequestBody::Whole(self.counted_until_written(body))
        } else {
            if !has_length {
                head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            RequestBody::Stream(self.boxed_unsync())
        };
        (Request::from_parts(head, body), buffer)
    }

    fn counted_until_written(&mut self, bytes: Bytes) -> Bytes {
        match self.sending.take() {
            Some(memory) => with_guard(bytes, memory),
            None => bytes,
        }
    }

    /// Moves a body that has been read to its end into `rest`, where it can be shared.
    fn freeze(&mut self) -> Bytes {
        match &self.rest {
            RequestBody::Whole(body) if self.buffered.is_empty() => body.clone(),
            _ => {
                let body = std::mem::take(&mut self.buffered).freeze();
                self.rest = RequestBody::Whole(body.clone());
                body
            }
        }
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Polled {
        let mut frame = ready!(Pin::new(&mut self.rest).poll_frame(cx)).transpose()?;
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            headers::normalize_request_trailers(trailers);
        }
        let data = frame.as_ref().and_then(Frame::data_ref);
        if !self.ended {
            self.counter.sent(data.map_or(0, Bytes::len));
        }
        self.ended = data.is_none() || self.rest.is_end_stream();
        if self.ended {
            self.rest = RequestBody::Whole(Bytes::new());
        }
        Poll::Ready(frame.map(Ok))
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = crate::upstream::BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame = if self.buffered.is_empty() {
            ready!(self.poll_rest(cx))
                .transpose()?
                .map(|frame| frame.map_data(compact))
                .or_else(|| self.trailers.take().map(Frame::trailers))
        } else {
            let start = std::mem::take(&mut self.buffered).freeze();
            Some(Frame::data(self.counted_until_written(start)))
        };
        let last = self.is_end_stream();
        Poll::Ready(match (frame.map(Frame::into_data), self.signer.as_deref_mut()) {
            (Some(Ok(data)), Some((signer, memory))) => {
                let held = (signer.held() + data.len()).saturating_sub(UPLOAD_MEMORY);
                memory.reserve(held.max(memory.amount()), Fill::All)?;
                Some(Ok(Frame::data(signer.push(&data, last)?)))
            }
            (frame, _) => frame.map(|frame| Ok(frame.map_or_else(|other| other, Frame::data))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.trailers.is_none() && self.rest.is_end_stream()
    }
}

pub fn too_large(limit: usize) -> Refusal {
    let message = format!("Postern has to read this body, and reads at most {} KiB", limit >> 10);
    Refusal::new(Code::TooLarge, message)
}
