//! The content codings. The first byte picks one and how strictly it is read, and the second says how the rest is split.

#![no_main]

use std::io::Write;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use postern::exchange::Decoder;
use postern_fuzz::chunks;

const CODINGS: [&str; 5] = ["gzip", "deflate", "br", "zstd", "deflate, gzip"];
const MAX_CHUNK: usize = 32 << 10;
/// A bomb is not followed further.
const MAX_TEXT: usize = 256 << 10;

#[derive(Debug, PartialEq)]
enum Outcome {
    Text(Vec<u8>),
    Failed,
    TooLong,
}

fn decode(coding: &str, is_response: bool, input: Vec<Bytes>) -> Outcome {
    let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().unwrap())]);
    let new = if is_response { Decoder::for_response } else { Decoder::for_body };
    let (mut decoder, mut text) = (new(&headers).unwrap().unwrap(), Vec::new());
    for chunk in input {
        decoder.feed(chunk);
        loop {
            match decoder.poll_chunk(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(Some(chunk))) => {
                    assert!(chunk.len() <= MAX_CHUNK);
                    text.extend_from_slice(&chunk);
                }
                Poll::Ready(Ok(None)) => break,
                Poll::Ready(Err(_)) => return Outcome::Failed,
                Poll::Pending => panic!("outside a runtime, there is nothing to wait for"),
            }
            if text.len() > MAX_TEXT {
                return Outcome::TooLong;
            }
        }
    }
    decoder.finish().map_or(Outcome::Failed, |()| Outcome::Text(text))
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, seed, input @ ..] = data else { return };
    let is_response = mode & 0x80 != 0;
    let Some(coding) = CODINGS.get(usize::from(mode & 7)) else {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(input).unwrap();
        let mut encoded = gzip.finish().unwrap();
        assert_eq!(
            decode("gzip", is_response, chunks(*seed, &encoded)),
            Outcome::Text(input.to_vec())
        );
        encoded.pop();
        return assert_eq!(decode("gzip", is_response, vec![encoded.into()]), Outcome::Failed);
    };
    let is_stacked = coding.contains(',');
    let whole = decode(coding, is_response || is_stacked, vec![Bytes::copy_from_slice(input)]);
    let split = decode(coding, is_response || is_stacked, chunks(*seed, input));
    if whole != Outcome::TooLong && split != Outcome::TooLong {
        assert!(whole == split, "the cuts make no difference");
    }
    if !is_response && !is_stacked && matches!(whole, Outcome::Text(_)) {
        let forgiven = decode(coding, true, vec![Bytes::copy_from_slice(input)]);
        assert!(whole == forgiven, "what is valid reads the same in a response");
    }
});
