//! Compressed downloads from a host with a secret. Decoding a `.tar.gz` would change its hash and
//! its offsets, so it passes as it is, each chunk once a decoded copy has shown no secret.
//! The chunks are scrubbed too, for what a decoder skips: names, comments and trailing bytes.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE,
    ETAG, IF_RANGE, LAST_MODIFIED, RANGE,
};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use tokio::time::timeout;

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::decode::Decoder;
use super::headers;
use super::record::RecordSubject;
use super::refusal::Refused;
use super::response::{Coding, count_decoding};
use crate::credential::ScrubStream;
use crate::domain::{Code, Refusal};
use crate::policy::Intent;
use crate::resources::Allocation;
use crate::telemetry::Interruption;
use crate::upstream::{BoxError, RequestBody, ResponseBody, SendOptions, duplicate};

/// How much of a body is checked before its head is sent, and for how long. A secret in that part
/// is masked in a decoded response. After it, the response can only be aborted.
const LOOKAHEAD: usize = 64 << 10;
const LOOKAHEAD_TIMEOUT: Duration = Duration::from_secs(1);
/// The most that waits for its text. A block of zstd has up to 128 KiB.
const MAX_UNCLEARED: usize = 1 << 20;

/// What a request says about the coding of its response.
pub struct Expectation {
    takes_gzip: bool,
    is_archive: bool,
    /// For a request for a range: the same request for the whole.
    whole: Option<Box<Request<RequestBody>>>,
}

impl Expectation {
    pub fn of(request: &Request<RequestBody>) -> Self {
        let is_range = request.method() == Method::GET && request.headers().contains_key(RANGE);
        let whole = is_range.then(|| duplicate(request)).flatten().map(|mut whole| {
            whole.headers_mut().remove(RANGE);
            whole.headers_mut().remove(IF_RANGE);
            Box::new(whole)
        });
        Self {
            takes_gzip: headers::lists(request.headers(), &ACCEPT_ENCODING, "gzip"),
            is_archive: [".gz", ".tgz"].iter().any(|it| request.uri().path().ends_with(it)),
            whole,
        }
    }

    /// Whether the coding is part of what is downloaded, and not one that the client will undo.
    pub fn is_download(&self, response: &Response<ResponseBody>) -> bool {
        let headers = response.headers();
        if !headers.contains_key(CONTENT_ENCODING) || !response.status().is_success() {
            return false;
        }
        let kind = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let is_file = headers.contains_key(CONTENT_LENGTH)
            && (headers::lists(headers, &ACCEPT_RANGES, "bytes")
                || ["gzip", "tar", "octet-stream"].iter().any(|it| kind.contains(it)));
        let is_negotiated = self.takes_gzip && headers::lists(headers, &CONTENT_ENCODING, "gzip");
        !kind.starts_with("text/event-stream") && (self.is_archive || is_file || !is_negotiated)
    }
}

/// Reads the start of a download, and says how it is to be relayed.
pub async fn choose(
    permit: &Permit,
    expectation: Expectation,
    options: SendOptions,
    response: &mut Response<ResponseBody>,
    scrub: &ScrubStream,
) -> Result<Coding, Refusal> {
    let Some(mut download) = Download::new(permit, response.headers(), scrub)? else {
        return Ok(Coding::Decode);
    };
    let is_range = response.status() == StatusCode::PARTIAL_CONTENT;
    if is_range {
        let (wanted, second) = restart(permit, expectation, options, response).await?;
        (download.wanted, download.skipping) = (wanted, Some(second));
    }
    let start = response.body_mut().peek(LOOKAHEAD, LOOKAHEAD_TIMEOUT).await;
    download.feed(start.clone())?;
    let check = async {
        poll_fn(|cx| download.poll_check(cx)).await?;
        // The end of a short body may be held back as the possible start of a secret.
        download.check_held()
    };
    if let Ok(Err(error)) = timeout(LOOKAHEAD_TIMEOUT, check).await {
        download.skipping.iter_mut().for_each(|second| second.finish(None));
        return match () {
            () if is_range => Err(unresumable(&error.to_string())),
            // Some servers label a file by its name, whatever is in it.
            () if download.decoded == 0 && is_text(&start) => Ok(Coding::Unread),
            () => Ok(Coding::Decode),
        };
    }
    response.body_mut().skip_peeked();
    // The length of a range is not that of its source, which is the whole.
    let length = headers::content_length(response.headers()).filter(|_| !is_range);
    let unread = length.map(|length| length.saturating_sub(start.len() as u64));
    Ok(Coding::Download(Box::new(download), unread))
}

/// A range cannot be decoded without all that comes before it. So the response gets the body of
/// the whole, of which the part that this returns is to be relayed. That second request has a permit
/// and a record of its own.
async fn restart(
    permit: &Permit,
    expectation: Expectation,
    options: SendOptions,
    response: &mut Response<ResponseBody>,
) -> Result<(Range<u64>, Permit), Refusal> {
    let (Some(wanted), Some(request)) = (content_range(response.headers()), expectation.whole)
    else {
        return Err(unresumable("it is not one range of a GET"));
    };
    response.body_mut().stop();
    let mut second = authorize_again(&permit.admission).await.map_err(|refused| {
        let refusal = refused.refusal.clone();
        refused.record_only();
        refusal
    })?;
    second.begin();
    let (admission, upstream) = (&second.admission, &permit.admission.proxy.upstream);
    let sending = upstream.send(second.origin(), admission, options, *request, || ());
    let whole = timeout(upstream.response_timeout(), sending).await.ok().and_then(Result::ok);
    whole.iter().for_each(|whole| second.admission.record.responded(whole.status(), None));
    let is_same = |whole: &Response<ResponseBody>| {
        let agrees = |name| whole.headers().get_all(&name) == response.headers().get_all(&name);
        whole.status() == StatusCode::OK
            && [CONTENT_ENCODING, ETAG, LAST_MODIFIED].into_iter().all(agrees)
    };
    let Some(whole) = whole.filter(is_same) else {
        second.finish(Some(Interruption::UpstreamFailed));
        return Err(unresumable("the whole could not be had"));
    };
    *response.body_mut() = whole.into_body();
    response.headers_mut().insert(CONTENT_LENGTH, (wanted.end - wanted.start).into());
    Ok((wanted, second))
}

async fn authorize_again(first: &Admission) -> Result<Permit, Refused> {
    let (mut record, caller) = first.related();
    let RecordSubject::Request(facts) = &first.record.subject else {
        return Err(Refused { record, refusal: unresumable("it is not a request") });
    };
    record.subject = RecordSubject::Request(facts.clone());
    let admission = Admission::new(&first.proxy, record, Ok(caller)).await?;
    authorize(admission, Intent::Request(facts.clone()), Payload::None).await
}

fn content_range(headers: &HeaderMap) -> Option<Range<u64>> {
    let range = headers.get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?;
    let (first, last) = range.split('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?).filter(|it| !it.is_empty())
}

fn unresumable(why: &str) -> Refusal {
    let message = format!("a range of a compressed body must be checked for secrets, and {why}");
    Refusal::new(Code::UpstreamUnreachable, message).fix("download it whole, without `Range`")
}

fn is_text(start: &[u8]) -> bool {
    let is_utf8 = str::from_utf8(start).err().is_none_or(|cut| cut.error_len().is_none());
    is_utf8 && start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

/// Gives back the chunks that it was fed, once it has checked their text.
pub struct Download {
    decoder: Decoder,
    memory: Allocation,
    scrub: ScrubStream,
    /// For the chunks themselves.
    raw_scrub: ScrubStream,
    /// Text that the scrub holds back.
    held: BytesMut,
    /// How much text there has been, with `held`.
    decoded: u64,
    /// The chunk that is being decoded.
    current: Option<Bytes>,
    /// Each with the value of `decoded` after it.
    uncleared: VecDeque<(Bytes, u64)>,
    uncleared_bytes: usize,
    /// The offset of the first of them.
    offset: u64,
    wanted: Range<u64>,
    /// The request for the whole, until the wanted range begins. It counts the bytes before that.
    skipping: Option<Permit>,
}

impl Download {
    fn new(
        permit: &Permit,
        headers: &HeaderMap,
        scrub: &ScrubStream,
    ) -> Result<Option<Self>, Refusal> {
        // Of two codings, no scrub would see what the inner one skips.
        let decoder = Decoder::for_response(headers).ok().flatten().filter(|it| !it.is_stacked());
        let Some(decoder) = decoder else { return Ok(None) };
        let mut memory = permit.admission.counter.session.quota.memory();
        count_decoding(&mut memory, decoder.window)?;
        Ok(Some(Self {
            decoder,
            memory,
            raw_scrub: scrub.clone(),
            scrub: scrub.clone(),
            held: BytesMut::new(),
            decoded: 0,
            current: None,
            uncleared: VecDeque::new(),
            uncleared_bytes: 0,
            offset: 0,
            wanted: 0..u64::MAX,
            skipping: None,
        }))
    }

    /// Only once [`Self::poll_check`] is ready.
    pub fn feed(&mut self, input: Bytes) -> Result<(), Refusal> {
        count_decoding(&mut self.memory, self.decoder.window + self.uncleared_bytes + input.len())?;
        self.decoder.feed(input.clone());
        self.current = Some(input);
        Ok(())
    }

    /// Decodes what it was fed, and fails if that shows a secret.
    pub fn poll_check(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        while self.current.is_some() {
            if let Some(text) = ready!(self.decoder.poll_chunk(cx)).map_err(|_| "it is corrupt")? {
                self.decoded += text.len() as u64;
                self.held.extend_from_slice(&text);
                let passed = self.scrub.push(text, false);
                self.compare(&passed)?;
                self.held.advance(passed.len());
            } else if let Some(chunk) = self.current.take() {
                self.queue(chunk, false);
            }
        }
        Poll::Ready(Ok(()))
    }

    /// A chunk whose text has all been checked.
    pub fn next_chunk(&mut self) -> Result<Option<Bytes>, BoxError> {
        // Brotli and zstd take in bytes before they give their text, so later text must follow.
        let cleared = self.decoded - self.held.len() as u64;
        let is_cleared = |end| end < cleared || (end == cleared && !self.decoder.works_in_blocks());
        match self.uncleared.front() {
            Some((_, end)) if is_cleared(*end) => Ok(self.release()),
            _ if self.uncleared_bytes > MAX_UNCLEARED => Err("it does not decode to text".into()),
            _ => Ok(None),
        }
    }

    /// Whether all of the wanted range has been given.
    pub fn is_done(&self) -> bool {
        self.offset >= self.wanted.end
    }

    /// Gives the rest. A gzip body that stops short is the client's to judge.
    pub fn finish(&mut self) -> Result<Bytes, BoxError> {
        self.check_held()?;
        if self.decoder.works_in_blocks() {
            self.decoder.finish().map_err(|_| "it ends in a block that cannot be checked")?;
        }
        self.queue(Bytes::new(), true);
        let rest = Vec::from_iter(std::iter::from_fn(|| self.release())).concat();
        match self.is_done() || self.wanted.end == u64::MAX {
            true => Ok(rest.into()),
            false => Err("it ends before its range does".into()),
        }
    }

    /// Checks the text that is held back as if the body ended here.
    fn check_held(&self) -> Result<(), BoxError> {
        self.compare(&self.scrub.clone().push(Bytes::new(), true))
    }

    fn compare(&self, passed: &[u8]) -> Result<(), BoxError> {
        if self.held.starts_with(passed) { Ok(()) } else { Err("it holds one".into()) }
    }

    fn queue(&mut self, chunk: Bytes, last: bool) {
        let chunk = self.raw_scrub.push(chunk, last);
        self.uncleared_bytes += chunk.len() + size_of::<(Bytes, u64)>();
        // A copy, as a small chunk could keep a large buffer.
        self.uncleared.push_back((Bytes::copy_from_slice(&chunk), self.decoded));
    }

    /// Takes the first chunk, and gives its part of the wanted range.
    fn release(&mut self) -> Option<Bytes> {
        let (chunk, _) = self.uncleared.pop_front()?;
        let within = |at: u64| at.saturating_sub(self.offset).min(chunk.len() as u64) as usize;
        let skipped = within(self.wanted.start);
        let part = chunk.slice(skipped..within(self.wanted.end));
        self.skipping.iter().for_each(|second| second.admission.counter.received(skipped));
        if let Some(mut second) = self.skipping.take_if(|_| !part.is_empty()) {
            second.finish(None);
        }
        self.uncleared_bytes -= chunk.len() + size_of::<(Bytes, u64)>();
        self.memory.set(self.decoder.window + self.uncleared_bytes);
        self.offset += chunk.len() as u64;
        Some(part)
    }
}
