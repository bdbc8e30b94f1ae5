//! Request targets with bytes that servers take and the `http` crate rejects, such as curl's
//! `?q=stars:>100`. They are percent-encoded before it parses them, as a browser would have done.

use bytes::Bytes;
use httlib_huffman::DecoderSpeed;

use super::http2::{FRAME_HEAD, HEADERS, PREFACE, SETTINGS, payload_length};

/// Escapes one target, which may come in parts.
#[derive(Default)]
pub struct TargetEscaper {
    is_in_query: bool,
}

impl TargetEscaper {
    /// `None` if nothing in this part needs it.
    pub fn escape(&mut self, part: &[u8]) -> Option<Vec<u8>> {
        let is_utf8 = str::from_utf8(part).is_ok();
        let mut escaped: Option<Vec<u8>> = None;
        for (at, &byte) in part.iter().enumerate() {
            self.is_in_query |= byte == b'?';
            let is_rejected = match byte {
                b'<' | b'>' => true,
                b'"' => self.is_in_query,
                b'`' => !self.is_in_query,
                0x80.. => !is_utf8,
                _ => false,
            };
            if is_rejected {
                let escaped = escaped.get_or_insert_with(|| part[..at].to_vec());
                escaped.extend(percent_encoding::percent_encode_byte(byte).as_bytes());
            } else if let Some(escaped) = &mut escaped {
                escaped.push(byte);
            }
        }
        escaped
    }
}

/// The HPACK table that an HTTP/2 server must announce to use [`PathEscaper`].
pub const HEADER_TABLE_SIZE: u32 = 16 << 10;

const MAX_FRAME: usize = 16 << 10;
const ACK: u8 = 0x01;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// Pseudo-headers come first, and a request has no more than this.
const PSEUDO_HEADERS: usize = 5;

/// Escapes each `:path` in what an HTTP/2 client sends. Anything malformed is left to h2.
pub struct PathEscaper {
    /// How many of the next bytes pass unread.
    skip: usize,
    /// The start of a frame that has to be read whole.
    partial: Vec<u8>,
    /// An escaped path in HPACK's table is longer than the client's copy, and would push out
    /// entries that the client still uses. So the server is told to keep a larger table.
    has_longer_entry: bool,
    has_larger_table: bool,
    /// The client has acknowledged [`HEADER_TABLE_SIZE`], so the server accepts that size.
    is_acknowledged: bool,
}

impl Default for PathEscaper {
    fn default() -> Self {
        Self {
            skip: PREFACE,
            partial: Vec::new(),
            has_longer_entry: false,
            has_larger_table: false,
            is_acknowledged: false,
        }
    }
}

impl PathEscaper {
    /// Gives what to pass on in place of `input`, or `None` if that is `input` itself.
    pub fn push(&mut self, input: &[u8]) -> Option<Bytes> {
        let mut joined = std::mem::take(&mut self.partial);
        let is_joined = !joined.is_empty();
        if is_joined {
            joined.extend_from_slice(input);
            if joined.len() < needed(&joined) {
                self.partial = joined;
                return Some(Bytes::new());
            }
        }
        let input = if is_joined { &joined } else { input };
        let (mut output, mut copied, mut at) = (Vec::new(), 0, 0);
        loop {
            let skipped = self.skip.min(input.len() - at);
            (at, self.skip) = (at + skipped, self.skip - skipped);
            let rest = &input[at..];
            let Some(frame) = rest.get(..needed(rest)) else { break };
            self.skip = FRAME_HEAD + payload_length(frame);
            self.is_acknowledged |= frame[3] == SETTINGS && frame[4] & ACK != 0;
            if frame.len() > FRAME_HEAD
                && let Some(rewritten) = self.rewrite(frame)
            {
                output.extend_from_slice(&input[copied..at]);
                output.extend(rewritten);
                copied = at + frame.len();
            }
        }
        self.partial = input[at..].to_vec();
        (is_joined || copied > 0 || at < input.len()).then(|| {
            output.extend_from_slice(&input[copied..at]);
            output.into()
        })
    }

    /// For a whole HEADERS frame. `None` leaves it as it is.
    fn rewrite(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        let is_set = |flag| usize::from(frame[4] & flag != 0);
        let start = FRAME_HEAD + is_set(PADDED) + 5 * is_set(PRIORITY);
        let end = frame.len().checked_sub(is_set(PADDED) * usize::from(frame[FRAME_HEAD]))?;
        let mut block = frame.get(start..end)?;
        while block.first()? & 0xe0 == 0x20 {
            read_integer(&mut block, 5)?;
            self.has_larger_table = false;
        }
        let fields = end - block.len();
        let path = find_path(block).and_then(|path| Some((path.escaped()?, path)));
        let has_longer_entry =
            self.has_longer_entry || path.as_ref().is_some_and(|(_, path)| path.is_indexed);
        let enlarges = has_longer_entry && self.is_acknowledged && !self.has_larger_table;
        if path.is_none() && !enlarges {
            return None;
        }
        // The client's own sizes are left out, as a smaller one would evict too much.
        let kept = if enlarges { start } else { fields };
        let (mut rewritten, mut rest) = (frame[..kept].to_vec(), fields);
        if enlarges {
            write_integer(&mut rewritten, 0x20, 5, HEADER_TABLE_SIZE as usize);
        }
        if let Some((escaped, path)) = path {
            rewritten.extend_from_slice(&block[..path.place.start]);
            write_integer(&mut rewritten, 0, 7, escaped.len());
            rewritten.extend(escaped);
            rest += path.place.end;
        }
        rewritten.extend_from_slice(&frame[rest..]);
        let length = Some(rewritten.len() - FRAME_HEAD).filter(|length| *length <= MAX_FRAME)?;
        rewritten[..3].copy_from_slice(&(length as u32).to_be_bytes()[1..]);
        self.has_longer_entry = has_longer_entry;
        self.has_larger_table |= enlarges;
        Some(rewritten)
    }
}

/// How much of the frame that starts here must be read: all of HEADERS, and the head of the others.
fn needed(frame: &[u8]) -> usize {
    let is_read = frame.len() >= FRAME_HEAD && frame[3] == HEADERS;
    FRAME_HEAD + is_read.then(|| payload_length(frame)).filter(|it| *it <= MAX_FRAME).unwrap_or(0)
}

/// A `:path` that is written out in a header block (RFC 7541, section 6.2).
struct PathField<'a> {
    /// That of the value, with its length.
    place: std::ops::Range<usize>,
    value: &'a [u8],
    is_huffman: bool,
    is_indexed: bool,
}

impl PathField<'_> {
    fn escaped(&self) -> Option<Vec<u8>> {
        if !self.is_huffman {
            return TargetEscaper::default().escape(self.value);
        }
        // The code of each rejected byte starts with seven ones, which few paths have.
        let has_seven_ones = |pair: &[u8]| {
            let bits = u16::from_be_bytes([pair[0], pair[1]]);
            (0..7).fold(bits, |run, shift| run & (bits << shift)) != 0
        };
        if !self.value.windows(2).any(has_seven_ones) {
            return None;
        }
        let mut path = Vec::with_capacity(2 * self.value.len());
        httlib_huffman::decode(self.value, &mut path, DecoderSpeed::FiveBits).ok()?;
        TargetEscaper::default().escape(&path)
    }
}

fn find_path(block: &[u8]) -> Option<PathField<'_>> {
    let mut rest = block;
    for _ in 0..PSEUDO_HEADERS {
        let kind = *rest.first()?;
        if kind & 0x80 != 0 {
            read_integer(&mut rest, 7)?;
            continue;
        }
        let is_indexed = kind & 0x40 != 0;
        let name = read_integer(&mut rest, if is_indexed { 6 } else { 4 })?;
        if name == 0 {
            read_string(&mut rest)?;
        }
        let start = block.len() - rest.len();
        let (value, is_huffman) = read_string(&mut rest)?;
        // The static table's two entries for `:path`.
        if matches!(name, 4 | 5) {
            let place = start..block.len() - rest.len();
            return Some(PathField { place, value, is_huffman, is_indexed });
        }
    }
    None
}

/// Also says whether it is in Huffman's code.
fn read_string<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], bool)> {
    let is_huffman = input.first()? & 0x80 != 0;
    let length = read_integer(input, 7)?;
    Some((input.split_off(..length)?, is_huffman))
}

/// RFC 7541, section 5.1.
fn read_integer(input: &mut &[u8], prefix: u32) -> Option<usize> {
    let full = (1 << prefix) - 1;
    let mut value = usize::from(*input.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *input.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

fn write_integer(output: &mut Vec<u8>, pattern: u8, prefix: u32, value: usize) {
    let full = (1 << prefix) - 1;
    output.push(pattern | value.min(full) as u8);
    let Some(mut rest) = value.checked_sub(full) else { return };
    while rest >= 0x80 {
        output.push(0x80 | rest as u8);
        rest >>= 7;
    }
    output.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 4, 0, 0, 0, 1], payload].concat()
    }

    fn request(path: &[u8], is_huffman: bool) -> Vec<u8> {
        let (mut block, mut value) = (vec![0x82, 0x87, 0x04], Vec::new());
        match is_huffman {
            true => httlib_huffman::encode(path, &mut value).unwrap(),
            false => value.extend(path),
        }
        write_integer(&mut block, u8::from(is_huffman) << 7, 7, value.len());
        // A DATA frame that holds the same bytes must stay as it is.
        let data = frame(0, &frame(HEADERS, b"\x04\x02/<"));
        [&[0; PREFACE][..], &frame(HEADERS, &[block, value, vec![0x90]].concat()), &data].concat()
    }

    fn pushed(input: &[u8], size: usize) -> Vec<u8> {
        let mut escaper = PathEscaper::default();
        let parts = input.chunks(size).map(|it| escaper.push(it).map_or(it.to_vec(), Vec::from));
        parts.flatten().collect()
    }

    #[test]
    fn a_clients_table_size_does_not_evict_a_longer_entry() {
        let mut acknowledged = frame(SETTINGS, &[]);
        acknowledged[4] = ACK;
        let start = [vec![0; PREFACE], acknowledged, frame(HEADERS, b"\x44\x02/<")].concat();
        // A table that just holds the client's copy of that entry, and then the entry.
        let sent = [start, frame(HEADERS, b"\x3f\x08\xbe")].concat();
        assert!(pushed(&sent, usize::MAX).ends_with(&frame(HEADERS, b"\x3f\xe1\x7f\xbe")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_escaped_target_parses_and_means_the_same(
            rest in prop::collection::vec(prop_oneof![b'&'..=b'~', Just(b'"'), 0x80..=0xffu8], 0..200),
            is_huffman: bool,
            size in 1usize..300,
        ) {
            let path = [b"/", &rest[..]].concat();
            let escaped = TargetEscaper::default().escape(&path);
            let parses = |path: &[u8]| http::uri::PathAndQuery::try_from(path).is_ok();
            prop_assert_eq!(escaped.is_none(), parses(&path));
            let sent = request(&path, is_huffman);
            let expected = escaped.as_ref().map_or(sent.clone(), |it| request(it, false));
            prop_assert_eq!(pushed(&sent, size), expected);
            if let Some(escaped) = escaped {
                prop_assert!(parses(&escaped));
                prop_assert_eq!(Vec::from_iter(percent_encoding::percent_decode(&escaped)), path);
            }
        }

        #[test]
        fn any_header_block_is_cut_the_same_way(
            block in prop::collection::vec(prop_oneof![any::<u8>(), 0..8u8, 0x84..0x88u8, Just(0xff)], 0..40),
            flags: u8,
            size in 1usize..20,
        ) {
            let mut sent = [vec![0; PREFACE], frame(HEADERS, &block)].concat();
            sent[PREFACE + 4] = flags;
            prop_assert_eq!(pushed(&sent, size), pushed(&sent, usize::MAX));
        }
    }
}
