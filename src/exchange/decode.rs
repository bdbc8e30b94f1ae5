//! Undoing a `Content-Encoding`, in chunks of a bounded size.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use compression_codecs::zstd::params::DParameter;
use compression_codecs::{
    BrotliDecoder, DecodeV2, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};
use compression_core::util::{PartialBuffer, WriteBuffer};
use futures_util::future::{BoxFuture, FutureExt};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

use super::headers;
use crate::resources;
use crate::socket::poll_coop_budget;

const CHUNK: usize = 32 << 10;
/// The task yields after this many decoded bytes, as a small input can expand to a huge output.
const STEP: usize = 2 << 10;
/// A large input can also be slow and give nothing. This much is taken at a time.
const INPUT_STEP: usize = 16 << 10;
const DEFLATE_WINDOW: usize = 48 << 10;
/// 8 MiB, the most that RFC 9659 lets a sender use.
const ZSTD_WINDOW_LOG: u32 = 23;
const BROTLI_WINDOW: usize = 16 << 20;
/// What servers put in `Content-Encoding` by mistake. None changes the text, and clients ignore them.
const NOT_CODINGS: &str =
    "identity none binary 7bit 8bit chunked aws-chunked text plain utf-8 utf8 us-ascii iso-8859-1";

pub struct Decoder {
    /// The most that it remembers of the text, in bytes.
    pub window: usize,
    /// `None` while `job` has it.
    stream: Option<CodedStream>,
    job: Option<BoxFuture<'static, Option<(CodedStream, Step)>>>,
    /// That of a coding which was applied after this one.
    outer: Option<Box<Decoder>>,
}

type Step = io::Result<Option<Bytes>>;

struct CodedStream {
    codec: Box<dyn DecodeV2 + Send>,
    input: Bytes,
    state: DecoderState,
    quirk: Option<Quirk>,
}

/// A fault in a response that clients forgive.
#[derive(Clone, Copy)]
enum Quirk {
    /// `deflate` without zlib's header.
    RawDeflate,
    /// Padding or a line break after gzip's last member.
    TrailingBytes,
}

#[derive(PartialEq, Eq)]
enum DecoderState {
    Fresh,
    Inside,
    /// The last chunk filled its buffer, so the codec may have more without more input.
    OutputFull,
    /// Another member may follow.
    Between,
    /// The rest is ignored.
    Trailing,
}

impl Decoder {
    /// `None` for a plain body. Several codings on top of each other are not read.
    pub fn for_body(headers: &HeaderMap) -> io::Result<Option<Self>> {
        let codings = headers::items(headers, &CONTENT_ENCODING);
        let mut codings = codings.filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
        let Some(coding) = codings.next() else { return Ok(None) };
        match codings.next() {
            None => Self::new(coding, None).map(Some),
            Some(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// The same, but as forgiving as clients are, and for up to two codings.
    pub fn for_response(headers: &HeaderMap) -> io::Result<Option<Self>> {
        let is_coding = |coding: &&[u8]| {
            !NOT_CODINGS.split(' ').any(|name| coding.eq_ignore_ascii_case(name.as_bytes()))
        };
        let forgiving = |coding: &[u8]| {
            let quirk = match &coding.to_ascii_lowercase()[..] {
                b"deflate" => Some(Quirk::RawDeflate),
                b"gzip" | b"x-gzip" => Some(Quirk::TrailingBytes),
                _ => None,
            };
            Self::new(coding, quirk)
        };
        let mut codings = headers::items(headers, &CONTENT_ENCODING).filter(is_coding);
        let Some(mut decoder) = codings.next().map(forgiving).transpose()? else { return Ok(None) };
        decoder.outer = codings.next().map(forgiving).transpose()?.map(Box::new);
        decoder.window += decoder.outer.as_ref().map_or(0, |outer| outer.window);
        codings.next().map_or(Ok(Some(decoder)), |_| Err(io::ErrorKind::Unsupported.into()))
    }

    fn new(coding: &[u8], quirk: Option<Quirk>) -> io::Result<Self> {
        let (codec, window): (Box<dyn DecodeV2 + Send>, _) = match &coding.to_ascii_lowercase()[..]
        {
            b"gzip" | b"x-gzip" => (Box::new(GzipDecoder::new()), DEFLATE_WINDOW),
            b"deflate" => (Box::new(ZlibDecoder::new()), DEFLATE_WINDOW),
            b"br" => (Box::new(BrotliDecoder::new()), BROTLI_WINDOW),
            b"zstd" => {
                let limit = [DParameter::window_log_max(ZSTD_WINDOW_LOG)];
                (Box::new(ZstdDecoder::new_with_params(&limit)), 1 << ZSTD_WINDOW_LOG)
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let stream = CodedStream { codec, input: Bytes::new(), state: DecoderState::Fresh, quirk };
        Ok(Self { window, stream: Some(stream), job: None, outer: None })
    }

    /// Whether it may take in bytes, and give their text only with that of later ones.
    pub fn works_in_blocks(&self) -> bool {
        self.window > 2 * DEFLATE_WINDOW
    }

    pub fn is_stacked(&self) -> bool {
        self.outer.is_some()
    }

    /// Only once [`Self::poll_chunk`] has given `None`.
    pub fn feed(&mut self, input: Bytes) {
        if let Some(outer) = &mut self.outer {
            outer.feed(input);
        } else if let Some(stream) = &mut self.stream {
            stream.input = input;
        }
    }

    /// It is pending only to let other tasks run.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Step> {
        loop {
            if let Some(job) = &mut self.job {
                let done = ready!(job.poll_unpin(cx));
                self.job = None;
                let (stream, step) = done.ok_or(io::ErrorKind::Interrupted)?;
                self.stream = Some(stream);
                if let Some(chunk) = step? {
                    return Poll::Ready(Ok(Some(chunk)));
                }
            }
            if !self.stream.as_ref().is_some_and(CodedStream::has_work) {
                let (Some(outer), Some(stream)) = (&mut self.outer, &mut self.stream) else {
                    return Poll::Ready(Ok(None));
                };
                let Some(input) = ready!(outer.poll_chunk(cx))? else {
                    return Poll::Ready(Ok(None));
                };
                stream.input = input;
            }
            // Brotli fills its whole window in one call, which can take tens of milliseconds.
            if self.window >= BROTLI_WINDOW
                && let Some(quota) = resources::current()
                && let Some(mut stream) = self.stream.take()
            {
                let step = move || {
                    let step = stream.next_chunk();
                    (stream, step)
                };
                self.job = Some(async move { quota.run_blocking(step).await }.boxed());
                continue;
            }
            ready!(poll_coop_budget(cx, 1));
            let Some(stream) = &mut self.stream else { continue };
            let before = stream.input.len();
            let chunk = stream.next_chunk()?;
            let work = chunk.as_ref().map_or(0, Bytes::len) + 4 * (before - stream.input.len());
            let _ = poll_coop_budget(cx, work / STEP);
            if chunk.is_some() {
                return Poll::Ready(Ok(chunk));
            }
        }
    }

    /// Fails if the input stopped short.
    pub fn finish(&self) -> io::Result<()> {
        self.outer.as_ref().map_or(Ok(()), |outer| outer.finish())?;
        match self.stream.as_ref().map(|stream| &stream.state) {
            Some(DecoderState::Fresh | DecoderState::Between | DecoderState::Trailing) => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl CodedStream {
    fn has_work(&self) -> bool {
        !self.input.is_empty() || self.state == DecoderState::OutputFull
    }

    fn next_chunk(&mut self) -> Step {
        let mut space = [std::mem::MaybeUninit::uninit(); CHUNK];
        let mut output = WriteBuffer::new_uninitialized(&mut space);
        let mut allowed = INPUT_STEP;
        while !output.has_no_spare_space() && self.has_work() && allowed > 0 {
            match (&self.state, self.quirk, self.input.first()) {
                (DecoderState::Fresh, Some(Quirk::RawDeflate), Some(first)) if first & 0xf != 8 => {
                    self.codec = Box::new(DeflateDecoder::new());
                }
                (DecoderState::Between, Some(Quirk::TrailingBytes), Some(..=0x1e | 0x20..))
                | (DecoderState::Trailing, ..) => {
                    (self.state, self.input) = (DecoderState::Trailing, Bytes::new());
                    break;
                }
                (DecoderState::Between, ..) => self.codec.reinit()?,
                _ => {}
            }
            let input = &self.input[..self.input.len().min(allowed)];
            let (mut input, before) = (PartialBuffer::new(input), output.written_len());
            let ended = match self.codec.decode(&mut input, &mut output) {
                // zlib counts a call that finds nothing to do as an error.
                Err(_) if self.input.is_empty() => false,
                outcome => outcome?,
            };
            let used = input.written_len();
            if used == 0 && output.written_len() == before && !self.input.is_empty() {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.input.advance(used);
            allowed -= used;
            self.state = match () {
                () if ended => DecoderState::Between,
                () if output.has_no_spare_space() => DecoderState::OutputFull,
                () => DecoderState::Inside,
            };
        }
        Ok((output.written_len() > 0).then(|| Bytes::copy_from_slice(output.written())))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::{GzEncoder, ZlibEncoder};

    use super::*;

    fn decoded(coding: &str, encoded: &[u8], size: usize) -> io::Result<Vec<u8>> {
        let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().unwrap())]);
        let (mut decoder, mut text) = (Decoder::for_body(&headers)?.unwrap(), Vec::new());
        for chunk in encoded.chunks(size) {
            decoder.feed(Bytes::copy_from_slice(chunk));
            let cx = &mut Context::from_waker(std::task::Waker::noop());
            while let Poll::Ready(Some(chunk)) = decoder.poll_chunk(cx)? {
                assert!(chunk.len() <= CHUNK);
                text.extend(chunk);
            }
        }
        decoder.finish().map(|()| text)
    }

    #[test]
    fn any_chunk_size_gives_the_same_text_and_a_short_input_fails() {
        for length in [0, 5, CHUNK, CHUNK + 1, 5 * CHUNK] {
            let text: Vec<u8> = (0..length).map(|at| (at * at % 7) as u8).collect();
            let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
            let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
            gzip.write_all(&text).and(zlib.write_all(&text)).unwrap();
            let zstd = zstd::encode_all(&text[..], 3).unwrap();
            let all = [
                ("gzip", gzip.finish().unwrap()),
                ("Deflate", zlib.finish().unwrap()),
                ("zstd", zstd),
            ];
            for (coding, encoded) in all {
                for size in [1, 7, usize::MAX] {
                    assert_eq!(decoded(coding, &encoded, size).unwrap(), text, "{coding} {size}");
                    assert_eq!(decoded(coding, &encoded.repeat(2), size).unwrap(), text.repeat(2));
                    assert!(decoded(coding, &encoded[..encoded.len() - 1], size).is_err());
                }
            }
        }
    }

    #[test]
    fn unknown_and_stacked_codings_are_errors() {
        for coding in ["compress", "gzip, gzip"] {
            assert!(decoded(coding, b"", 1).is_err());
        }
    }
}
