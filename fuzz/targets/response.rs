//! The repair of an HTTP/1 response, under the real hyper. The first byte says how the rest is split.

#![no_main]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::TRANSFER_ENCODING;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use postern::framing::chunked::ChunkLines;
use postern::framing::head;
use postern::socket::{Io, Socket};
use postern::upstream::{Lenient, WireState};
use postern_fuzz::{Peer, block_on, chunks};

const MAX_HEADERS: usize = 100;

#[derive(Debug, PartialEq)]
struct Message {
    status: StatusCode,
    headers: HeaderMap,
    /// `None` if it fails.
    body: Option<Bytes>,
}

/// With the settings of `upstream/http1.rs`.
async fn fetch(io: impl Io) -> Option<Message> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.allow_spaces_after_header_name_in_responses(true);
    builder.allow_obsolete_multiline_headers_in_responses(true);
    builder.ignore_invalid_headers_in_responses(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(io)).await.unwrap();
    let read = async move {
        let response = sender.send_request(Request::new(Empty::<Bytes>::new())).await.ok()?;
        let (head, body) = response.into_parts();
        let body = body.collect().await.ok().map(|it| it.to_bytes());
        Some(Message { status: head.status, headers: head.headers, body })
    };
    tokio::join!(read, connection).0
}

/// Also says whether the connection is marked as not to be used again.
fn fetch_repaired(pieces: Vec<Bytes>) -> (Option<Message>, bool) {
    let state = Arc::<WireState>::default();
    state.has_new_request.store(true, Relaxed);
    let message = block_on(fetch(Lenient::new(Socket::new(Peer::server(pieces)), state.clone())));
    (message, state.was_repaired.load(Relaxed))
}

type Field = (String, Vec<u8>);

/// A head's transfer codings that change the body, and its other fields, by hyper's own parser.
fn fields(head: &[u8]) -> Option<(Vec<Vec<u8>>, Vec<Field>)> {
    let head = [b"HTTP/1.1 200 OK", &head[memchr::memchr(b'\n', head)?..]].concat();
    let mut room = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut room);
    let mut parser = httparse::ParserConfig::default();
    parser.allow_spaces_after_header_name_in_responses(true);
    parser.allow_obsolete_multiline_headers_in_responses(true);
    parser.ignore_invalid_headers_in_responses(true);
    let length = parser.parse_response(&mut response, &head).ok()?;
    assert_eq!(length, httparse::Status::Complete(head.len()), "a head ends where it is taken to");
    let (codings, others): (Vec<Field>, _) = (response.headers.iter())
        .map(|it| (it.name.to_ascii_lowercase(), it.value.to_vec()))
        .partition(|(name, _)| name == "transfer-encoding");
    let codings = codings.iter().flat_map(|(_, value)| value.split(|byte| *byte == b','));
    let words = codings.map(|it| it.split(u8::is_ascii_whitespace).flatten().copied());
    let mut codings = Vec::from_iter(words.map(|it| Vec::from_iter(it).to_ascii_lowercase()));
    codings.retain(|coding| !coding.is_empty() && coding != b"identity");
    codings.dedup();
    Some((codings, others))
}

fn check_head(sent: &[u8]) {
    let Some(repaired) = head::repair_response(sent) else { return };
    assert_eq!(head::length(&repaired), Some(repaired.len()));
    if let Some(before) = fields(sent) {
        assert_eq!(fields(&repaired), Some(before), "the framing and the fields are kept");
    }
}

/// The data of a chunked body, by a plain reading in which a line ends with LF or CRLF.
fn plain_reading(mut body: &[u8]) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    loop {
        let line = body.split_off(..memchr::memchr(b'\n', body)? + 1)?;
        let digits = line.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
        match usize::from_str_radix(str::from_utf8(&line[..digits]).ok()?, 16).ok()? {
            0 => return Some(data),
            size => data.extend(body.split_off(..size)?),
        }
        body = body.strip_prefix(b"\r").unwrap_or(body).strip_prefix(b"\n")?;
    }
}

fn check_chunks(seed: u8, body: &[u8]) {
    let repair = |pieces: Vec<Bytes>| {
        let mut lines = ChunkLines::default();
        Vec::from_iter(pieces.iter().flat_map(|it| lines.repair(it).unwrap_or(it.to_vec())))
    };
    let repaired = repair(vec![Bytes::copy_from_slice(body)]);
    assert_eq!(repaired, repair(chunks(seed, body)), "the cuts make no difference");
    assert_eq!(ChunkLines::default().repair(&repaired), None);
    assert_eq!(plain_reading(&repaired), plain_reading(body), "the data is kept");
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, sent @ ..] = data else { return };
    let length = head::length(sent).unwrap_or(0);
    check_head(&sent[..length]);
    check_chunks(*seed, &sent[length..]);

    let whole = vec![Bytes::copy_from_slice(sent)];
    let (repaired, is_marked) = fetch_repaired(whole.clone());
    assert_eq!(repaired, fetch_repaired(chunks(*seed, sent)).0, "the cuts make no difference");
    let direct = block_on(fetch(Peer::server(whole)));
    assert!(is_marked || repaired == direct, "a connection with a repair is not used again");
    if let Some(direct) = direct.filter(|it| it.body.is_some())
        && let [] | [b"chunked"] =
            Vec::from_iter(direct.headers.get_all(TRANSFER_ENCODING).iter().map(|it| it.as_bytes()))
                [..]
    {
        let repaired = repaired.expect("what is valid stays so");
        assert_eq!((repaired.status, repaired.body), (direct.status, direct.body));
    }
});
