//! Undoing a `Content-Encoding`, in chunks of a bounded size.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use compression_codecs::zstd::params::DParameter;
use compression_codecs::{BrotliDecoder, DecodeV2, GzipDecoder, ZlibDecoder, ZstdDecoder};
use compression_core::util::{PartialBuffer, WriteBuffer};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

use super::headers;
use crate::socket::poll_coop_budget;

const CHUNK: usize = 32 << 10;
/// The task yields after this many decoded bytes, as a small input can expand to a huge output.
const STEP: usize = 2 << 10;
/// 8 MiB, the most that RFC 9659 lets a sender use.
const ZSTD_WINDOW_LOG: u32 = 23;
const BROTLI_WINDOW: usize = 16 << 20;

pub struct Decoder {
    codec: Box<dyn DecodeV2 + Send>,
    /// The most that it remembers of the text, in bytes. Zero where that is little.
    pub window: usize,
    input: Bytes,
    state: DecoderState,
}

#[derive(PartialEq, Eq)]
enum DecoderState {
    Fresh,
    Inside,
    /// The last chunk filled its buffer, so the codec may have more without more input.
    OutputFull,
    /// Another member may follow.
    Between,
}

impl Decoder {
    /// `None` for a plain body. Several codings on top of each other are not read.
    pub fn for_body(headers: &HeaderMap) -> io::Result<Option<Self>> {
        let codings = headers::items(headers, &CONTENT_ENCODING);
        let mut codings = codings.filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
        let Some(coding) = codings.next() else { return Ok(None) };
        let (codec, window): (Box<dyn DecodeV2 + Send>, _) = match &coding.to_ascii_lowercase()[..]
        {
            _ if codings.next().is_some() => return Err(io::ErrorKind::Unsupported.into()),
            b"gzip" | b"x-gzip" => (Box::new(GzipDecoder::new()), 0),
            b"deflate" => (Box::new(ZlibDecoder::new()), 0),
            b"br" => (Box::new(BrotliDecoder::new()), BROTLI_WINDOW),
            b"zstd" => {
                let limit = [DParameter::window_log_max(ZSTD_WINDOW_LOG)];
                (Box::new(ZstdDecoder::new_with_params(&limit)), 1 << ZSTD_WINDOW_LOG)
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Some(Self { codec, window, input: Bytes::new(), state: DecoderState::Fresh }))
    }

    /// Only once [`Self::poll_chunk`] has given `None`.
    pub fn feed(&mut self, input: Bytes) {
        self.input = input;
    }

    /// It is pending only to yield to other tasks.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        ready!(poll_coop_budget(cx, 1));
        let chunk = self.next_chunk()?;
        let _ = poll_coop_budget(cx, chunk.as_ref().map_or(0, Bytes::len) / STEP);
        Poll::Ready(Ok(chunk))
    }

    fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        let mut space = [std::mem::MaybeUninit::uninit(); CHUNK];
        let mut output = WriteBuffer::new_uninitialized(&mut space);
        while !output.has_no_spare_space()
            && (!self.input.is_empty() || self.state == DecoderState::OutputFull)
        {
            if self.state == DecoderState::Between {
                self.codec.reinit()?;
            }
            let (mut input, before) = (PartialBuffer::new(&self.input[..]), output.written_len());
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
            self.state = match () {
                () if ended => DecoderState::Between,
                () if output.has_no_spare_space() => DecoderState::OutputFull,
                () => DecoderState::Inside,
            };
        }
        Ok((output.written_len() > 0).then(|| Bytes::copy_from_slice(output.written())))
    }

    /// Fails if the input stopped short.
    pub fn finish(&self) -> io::Result<()> {
        match self.state {
            DecoderState::Fresh | DecoderState::Between => Ok(()),
            DecoderState::Inside | DecoderState::OutputFull => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
        }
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
            while let Some(chunk) = decoder.next_chunk()? {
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
