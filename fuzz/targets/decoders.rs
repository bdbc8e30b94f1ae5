//! The content codings. The first byte picks one, and the second says how the rest is split.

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

const MAX_CHUNK: usize = 32 << 10;
/// A bomb is not followed further.
const MAX_TEXT: usize = 1 << 20;

#[derive(Debug, PartialEq)]
enum Outcome {
    Text(Vec<u8>),
    Failed,
    TooLong,
}

fn decode(coding: &str, input: Vec<Bytes>) -> Outcome {
    let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().unwrap())]);
    let (mut decoder, mut text) = (Decoder::for_body(&headers).unwrap().unwrap(), Vec::new());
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
    let [coding, seed, input @ ..] = data else { return };
    let Some(coding) = ["gzip", "deflate", "br", "zstd"].get(usize::from(coding % 5)) else {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(input).unwrap();
        let mut encoded = gzip.finish().unwrap();
        assert_eq!(decode("gzip", chunks(*seed, &encoded)), Outcome::Text(input.to_vec()));
        encoded.pop();
        return assert_eq!(decode("gzip", vec![encoded.into()]), Outcome::Failed);
    };
    let whole = decode(coding, vec![Bytes::copy_from_slice(input)]);
    let split = decode(coding, chunks(*seed, input));
    if whole != Outcome::TooLong && split != Outcome::TooLong {
        assert!(whole == split, "the cuts make no difference");
    }
});
