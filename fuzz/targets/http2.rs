//! The escaping of `:path`, and the counting of frames. The first byte says how the rest is split.
//! The rest is read twice: as frames, and as the choices of a client whose requests the real h2 gets.

#![no_main]

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use percent_encoding::percent_decode;
use postern::framing::http2::{FrameCounter, FrameCounts};
use postern::framing::target::{HEADER_TABLE_SIZE, PathEscaper};
use postern_fuzz::{Peer, chunks};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;
const DEFAULT_TABLE: usize = 4096;
/// The places of `:path` and `user-agent` in HPACK's static table, and the first place after it.
const PATH: usize = 4;
const USER_AGENT: usize = 58;
const DYNAMIC: usize = 62;
const MAX_REQUESTS: usize = 40;

fn escaped(pieces: Vec<Bytes>) -> Vec<u8> {
    let mut escaper = PathEscaper::default();
    Vec::from_iter(pieces.into_iter().map(|it| escaper.push(&it).unwrap_or(it))).concat()
}

/// The whole frames after the preface, each from its type on.
fn frames(bytes: &[u8]) -> Vec<&[u8]> {
    let mut rest = &bytes[PREFACE.len()..];
    Vec::from_iter(std::iter::from_fn(|| {
        let &[a, b, c] = rest.split_off(..3)? else { return None };
        rest.split_off(..6 + u32::from_be_bytes([0, a, b, c]) as usize)
    }))
}

fn check_frames(seed: u8, sent: &[u8]) -> Vec<u8> {
    let passed = escaped(vec![Bytes::copy_from_slice(sent)]);
    assert!(passed == escaped(chunks(seed, sent)), "the cuts make no difference");
    let (before, after) = (frames(sent), frames(&passed));
    assert_eq!(before.len(), after.len());
    for (old, new) in before.iter().zip(after) {
        assert!(*old == new || (old[0] == HEADERS && old[..6] == new[..6]), "only fields change");
    }
    let (mut counter, mut counts) = (FrameCounter::from_client(), FrameCounts::default());
    chunks(seed, sent).iter().for_each(|piece| counter.count(piece, &mut counts));
    // It also counts a last frame that is not whole.
    assert!(counts.bytes == sent.len() && counts.frames.wrapping_sub(before.len()) <= 1);
    passed
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn integer(pattern: u8, prefix: u32, value: usize) -> Vec<u8> {
    let full = (1 << prefix) - 1;
    let (mut bytes, mut rest) = (vec![pattern | value.min(full) as u8], value.checked_sub(full));
    while let Some(value) = rest {
        rest = Some(value >> 7).filter(|rest| *rest > 0);
        bytes.push(value as u8 & 0x7f | u8::from(rest.is_some()) << 7);
    }
    bytes
}

/// A client's HPACK encoder, which knows nothing of the escaping.
struct Encoder<'a> {
    choices: &'a [u8],
    /// Each name's place in the static table, and its value. The newest is first.
    table: VecDeque<(usize, Vec<u8>)>,
    capacity: usize,
}

impl Encoder<'_> {
    fn choice(&mut self) -> usize {
        self.choices.split_off_first().map_or(0, |byte| usize::from(*byte))
    }

    fn evict(&mut self) {
        let size = |(name, value): &(usize, Vec<u8>)| {
            32 + value.len() + if *name == PATH { ":path" } else { "user-agent" }.len()
        };
        while self.table.iter().map(size).sum::<usize>() > self.capacity {
            self.table.pop_back();
        }
    }

    /// Adds a field to `block`, and gives its value.
    fn field(&mut self, name: usize, block: &mut Vec<u8>) -> Vec<u8> {
        let (form, number) = (self.choice(), self.choice());
        let mut known = self.table.iter().enumerate().rev().filter(|(_, it)| it.0 == name);
        if let Some((index, (_, value))) = known.nth(number).filter(|_| form & 3 == 3) {
            block.extend(integer(0x80, 7, DYNAMIC + index));
            return value.clone();
        }
        let text = self.choices.split_off(..(number % 16).min(self.choices.len())).unwrap();
        let text = text.iter().filter(|it| **it > b' ' && !b"#\x7f".contains(it)).copied();
        let value = [b"/", &Vec::from_iter(text).repeat(1 + (form >> 3) * 8)[..]].concat();
        let (pattern, prefix) = [(0x00, 4), (0x10, 4), (0x40, 6), (0x40, 6)][form & 3];
        let mut coded = Vec::new();
        match form & 4 {
            0 => coded.extend(&value),
            _ => httlib_huffman::encode(&value, &mut coded).unwrap(),
        }
        block.extend(integer(pattern, prefix, name));
        block.extend([integer((form as u8 & 4) << 5, 7, coded.len()), coded].concat());
        if pattern == 0x40 {
            self.table.push_front((name, value.clone()));
            self.evict();
        }
        value
    }
}

/// The decoded path, and the `user-agent`.
type Request = (Vec<u8>, Vec<u8>);

/// What the client sends, its requests, and whether all must arrive. They need not if it starts
/// before it has acknowledged the server's settings.
fn play(choices: &[u8]) -> (Vec<u8>, Vec<Request>, bool) {
    let mut encoder = Encoder { choices, table: VecDeque::new(), capacity: DEFAULT_TABLE };
    let (mut sent, mut requests) = ([PREFACE, &frame(SETTINGS, 0, 0, &[])].concat(), Vec::new());
    let acknowledges_after = encoder.choice() % 4;
    let is_usual = acknowledges_after == 0;
    while !encoder.choices.is_empty() && requests.len() < MAX_REQUESTS {
        if requests.len() == acknowledges_after {
            sent.extend(frame(SETTINGS, 1, 0, &[]));
        }
        let (form, mut block) = (encoder.choice(), Vec::new());
        if form & 1 != 0 {
            encoder.capacity = DEFAULT_TABLE.saturating_sub(encoder.choice() * 17);
            block.extend(integer(0x20, 5, encoder.capacity));
            encoder.evict();
        }
        // GET, https and the authority.
        block.extend(b"\x82\x87\x01\x01a");
        let path = encoder.field(PATH, &mut block);
        let mut rest = Vec::new();
        let agent = encoder.field(USER_AGENT, &mut rest);
        let continues = form & 2 != 0;
        block.extend(rest.drain(..if continues { rest.len() / 2 } else { rest.len() }));
        let (is_padded, has_priority) = (form & 0x08 != 0, form & 0x20 != 0);
        let (length, padding) =
            if is_padded { (&[2][..], &[0; 2][..]) } else { (&[][..], &[][..]) };
        let priority = if has_priority { &[0; 5][..] } else { &[] };
        let flags = 1 | form as u8 & 0x28 | if continues { 0 } else { END_HEADERS };
        let stream = 1 + 2 * requests.len() as u32;
        let payload = [length, priority, &block, padding].concat();
        // A longer one may not fit in a frame once it is escaped.
        if payload.len() + 2 * path.len() > 16_000 || rest.len() > 16_000 {
            break;
        }
        sent.extend(frame(HEADERS, flags, stream, &payload));
        if continues {
            sent.extend(frame(CONTINUATION, END_HEADERS, stream, &rest));
        }
        requests.push((percent_decode(&path).collect(), agent));
    }
    (sent, requests, is_usual)
}

/// The requests that h2 finds, each with its place among the streams.
fn received(bytes: Vec<u8>) -> Vec<(usize, Request)> {
    let cx = &mut Context::from_waker(Waker::noop());
    let mut builder = h2::server::Builder::new();
    builder.header_table_size(HEADER_TABLE_SIZE);
    let handshake = std::pin::pin!(builder.handshake::<_, Bytes>(Peer::client(bytes.into())));
    let Poll::Ready(Ok(mut connection)) = handshake.poll(cx) else { panic!("no handshake") };
    let mut requests = Vec::new();
    while let Poll::Ready(Some(Ok((request, reply)))) = connection.poll_accept(cx) {
        let path = percent_decode(request.uri().path_and_query().unwrap().as_str().as_bytes());
        let agent = request.headers()["user-agent"].as_bytes().to_vec();
        requests.push((reply.stream_id().as_u32() as usize / 2, (path.collect(), agent)));
    }
    requests
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, input @ ..] = data else { return };
    check_frames(*seed, &[PREFACE, input].concat());

    let (sent, requests, is_usual) = play(input);
    let passed = check_frames(*seed, &sent);
    let is_plain =
        |(path, _): &Request| path.is_ascii() && !path.iter().any(|it| b"<>\"`".contains(it));
    assert!(passed == sent || !requests.iter().all(is_plain), "what is valid is unchanged");
    let received = received(passed);
    assert!(received.iter().all(|(place, it)| *it == requests[*place]), "no request is altered");
    assert!(received.len() == requests.len() || !is_usual, "no request is lost");
});
