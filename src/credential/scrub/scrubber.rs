//! Finding a secret, or a long part of one, in a text.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use memchr::{memchr3_iter, memmem};
use smallvec::SmallVec;
use zeroize::Zeroizing;

use super::blocks::{self, MIN_BLOCK, STEM};
use super::escapes::{self, LONGEST_SPELLING};
use super::index::{self, Index};
use crate::domain::Secret;

/// Shorter base64 would turn up in ordinary responses by chance.
const MIN_BASE64: usize = 8;
/// A line that ends in a shorter word is prose, not a part of wrapped base64.
const MIN_LINE: usize = 8;

/// Recognises a few secrets: as a rule, one service's key and the ones before it.
pub struct Scrubber {
    encodings: Vec<Encoding>,
    /// The number of an encoding, and a part of its text.
    blocks: Vec<(usize, Range<usize>)>,
    index: Index,
    /// The numbers of the blocks that are too short for the index.
    short: Vec<usize>,
    is_ascii: bool,
    /// No spelling of a secret on one line is longer.
    longest: usize,
    /// The bytes that keys and their escapes are made of, and any others that a secret has.
    alphabet: Box<[bool; 256]>,
    /// Those of them that begin no escape.
    unescaped: Box<[bool; 256]>,
    /// The bytes that a secret's spellings start with.
    starts: Box<[bool; 256]>,
}

/// A secret as it is, or in base64 at one alignment.
struct Encoding {
    text: Zeroizing<Vec<u8>>,
    is_base64: bool,
}

/// A word with its escapes undone.
type Word = SmallVec<[u8; 128]>;

/// An encoding, and its blocks.
type Divided = (Encoding, Vec<Range<usize>>);

impl Scrubber {
    pub fn new(secrets: &[Secret]) -> Self {
        let (mut encodings, mut blocks) = (Vec::<Encoding>::new(), Vec::new());
        for secret in secrets.iter().map(|secret| secret.expose().as_bytes()) {
            for (encoding, parts) in plain(secret).chain(in_base64(secret)) {
                let whole = 0..encoding.text.len();
                if !whole.is_empty() && encodings.iter().all(|it| it.text != encoding.text) {
                    let parts = if parts.is_empty() { vec![whole] } else { parts };
                    blocks.extend(parts.into_iter().map(|part| (encodings.len(), part)));
                    encodings.push(encoding);
                }
            }
        }
        let texts = || encodings.iter().map(|encoding| &encoding.text);
        let usual =
            (0..=u8::MAX).filter(|b| b.is_ascii_alphanumeric() || b"-_.~+/=%\\".contains(b));
        let alphabet = || usual.clone().chain(texts().flat_map(|text| text.iter().copied()));
        Self {
            index: Index::new(blocks.iter().map(|(of, part)| &encodings[*of].text[part.clone()])),
            short: (0..blocks.len()).filter(|it| blocks[*it].1.len() < MIN_BLOCK).collect(),
            is_ascii: texts().all(|text| text.is_ascii()),
            longest: LONGEST_SPELLING * texts().map(|text| text.len()).max().unwrap_or(0),
            alphabet: byte_set(alphabet()),
            unescaped: byte_set(alphabet().filter(|byte| !matches!(byte, b'%' | b'\\'))),
            starts: byte_set(texts().map(|text| text[0]).chain(*b"%\\")),
            encodings,
            blocks,
        }
    }

    /// Has it use only the search whose time tells nothing.
    pub fn stop_sampling(&self) {
        self.index.stop_sampling();
    }

    /// About how many bytes it takes.
    pub fn memory(&self) -> usize {
        let texts: usize = self.encodings.iter().map(|it| it.text.len()).sum();
        texts + size_of_val(&self.blocks[..]) + self.index.memory()
    }

    /// Adds what must be masked to `found`.
    pub(super) fn find(&self, text: &[u8], found: &mut Vec<Range<usize>>) {
        let mut search = |text: &[u8], start: usize| {
            if self.has_block(text) || self.has_escaped_block(text) {
                self.locate(text, |part| found.push(start + part.start..start + part.end));
            }
        };
        match self.is_ascii && self.short.is_empty() {
            true => index::ascii_runs(text, search),
            false => search(text, 0),
        }
    }

    /// `name` is in lower case, whatever case it travels in.
    pub(super) fn is_in_name(&self, name: &[u8]) -> bool {
        let mut is_found = false;
        self.blocks_in(name, <[u8]>::eq_ignore_ascii_case, |_, _| is_found = true);
        is_found
    }

    /// Where a tail starts that looks as if it could begin a secret.
    ///
    /// A sandbox can see how much was held back. If only true beginnings were, or the beginnings of
    /// blocks, it could have a host return its guesses, and learn the secret a byte at a time.
    pub(super) fn likely_tail(&self, text: &[u8]) -> usize {
        let end = escapes::unfinished(text);
        let has_stem = |at: &usize| {
            let tail = &text[*at..end];
            let is_escaped = matches!(tail[0], b'%' | b'\\');
            self.encodings.iter().filter(|it| is_escaped || it.text[0] == tail[0]).any(|it| {
                let stem = || it.text.iter().copied().take(STEM);
                stem().zip(tail).all(|(a, b)| a == *b)
                    || stem().zip(escapes::read(tail)).all(|(a, (b, _))| Some(a) == b)
            })
        };
        let run = self.count_last(&text[..end], |byte| self.is_in_keys(byte));
        (end - run..end)
            .filter(|at| self.starts[usize::from(text[*at])])
            .find(has_stem)
            .unwrap_or(end)
    }

    /// How many of the last bytes of `text` could be part of a secret that goes on after it.
    pub(super) fn context_length(&self, text: &[u8]) -> usize {
        match text.trim_ascii_end().last() {
            Some(last) if !self.is_in_keys(*last) => 0,
            _ => self.count_last(text, |byte| self.is_in_keys(byte) || byte.is_ascii_whitespace()),
        }
    }

    pub(super) fn longest(&self) -> usize {
        self.longest
    }

    fn has_block(&self, text: &[u8]) -> bool {
        let mut is_found = false;
        self.blocks_in(text, <[u8]>::eq, |_, _| is_found = true);
        is_found
    }

    /// Decodes only the words that have an escape or a line break in them.
    fn has_escaped_block(&self, text: &[u8]) -> bool {
        let (mut word, mut done) = (Word::new(), 0);
        for at in memchr3_iter(b'%', b'\\', b'\n', text) {
            let Some(before) = text.get(done..at) else { continue };
            done = at + 1;
            if text[at..].starts_with(b"\\\"") && !self.is_in_keys(b'"') {
                continue;
            }
            let before = before.strip_suffix(b"\r").unwrap_or(before);
            let run = self.count_last(before, |byte| self.is_in_keys(byte));
            if run < MIN_LINE && text[at] == b'\n' {
                continue;
            }
            word.clear();
            word.extend_from_slice(&before[before.len() - run..]);
            done = at + self.decode_word(&text[at..], &mut word);
            if self.has_block(&word) {
                return true;
            }
        }
        false
    }

    /// Adds what `text` spells to `word`, up to a byte that no key has. Gives how much it read.
    fn decode_word(&self, text: &[u8], word: &mut Word) -> usize {
        let mut at = 0;
        while let Some((byte, place)) = escapes::read(&text[at..]).next() {
            at += place.end;
            match byte {
                Some(byte) if self.is_in_keys(byte) => word.push(byte),
                None if !word.is_empty() => {}
                _ => break,
            }
            let plain = text[at..].iter().take_while(|byte| self.unescaped[usize::from(**byte)]);
            let plain = plain.count();
            word.extend_from_slice(&text[at..at + plain]);
            at += plain;
        }
        at
    }

    /// The slow search, for a text that is known to hold a block.
    fn locate(&self, text: &[u8], mut mask: impl FnMut(Range<usize>)) {
        // What precedes a secret can make its start look like the end of an escape.
        for whole in self.encodings.iter().map(|encoding| &encoding.text[..]) {
            let mut from = 0;
            while let Some(start) = memmem::find(&text[from..], whole).map(|at| from + at) {
                mask(start..start + whole.len());
                from = start + 1;
            }
        }
        let spelled = escapes::read(text).filter_map(|(byte, place)| Some((byte?, place)));
        let (decoded, places): (Vec<u8>, Vec<Range<usize>>) = spelled.unzip();
        let mut is_secret = vec![false; decoded.len()];
        self.blocks_in(&decoded, <[u8]>::eq, |number, start| {
            let (encoding, part) = &self.blocks[number];
            let is_after_break = |at: usize| places[at - 1].end != places[at].start;
            let quote = self.encodings[*encoding].quote(part, &decoded, start, is_after_break);
            is_secret[quote].fill(true);
        });
        places.into_iter().zip(is_secret).filter(|it| it.1).for_each(|(place, _)| mask(place));
    }

    /// Calls `visit` with the number and the start of each block in `text`.
    fn blocks_in(
        &self,
        text: &[u8],
        is_same: impl Fn(&[u8], &[u8]) -> bool,
        mut visit: impl FnMut(usize, usize),
    ) {
        let mut check = |number: usize, start: usize| {
            let (encoding, part) = &self.blocks[number];
            let block = &self.encodings[*encoding].text[part.clone()];
            let is_there =
                text.get(start..start + block.len()).is_some_and(|it| is_same(it, block));
            if is_there {
                visit(number, start);
            }
            is_there
        };
        if text.len() >= MIN_BLOCK {
            self.index.candidates(text, &mut check);
        }
        for &number in &self.short {
            let (encoding, part) = &self.blocks[number];
            let first = self.encodings[*encoding].text[part.start];
            for start in memchr::memchr2_iter(first, first.to_ascii_lowercase(), text) {
                check(number, start);
            }
        }
    }

    fn is_in_keys(&self, byte: u8) -> bool {
        self.alphabet[usize::from(byte)]
    }

    fn count_last(&self, text: &[u8], is_wanted: impl Fn(u8) -> bool) -> usize {
        text.iter().rev().take(self.longest).take_while(|byte| is_wanted(**byte)).count()
    }
}

impl Encoding {
    /// What to mask of `text`, in which the block `part` stands at `start`.
    ///
    /// That is all of the word round it, as far as the secret could reach, whether or not it goes on
    /// like the secret. A mask that stopped at the first wrong character would confirm guesses.
    fn quote(
        &self,
        part: &Range<usize>,
        text: &[u8],
        start: usize,
        is_after_break: impl Fn(usize) -> bool,
    ) -> Range<usize> {
        let end = start + part.len();
        let reach =
            start.saturating_sub(part.start)..text.len().min(end + self.text.len() - part.end);
        if text[reach.clone()] == self.text[..] {
            return reach;
        }
        let fits = |at: usize| match text[at] {
            byte if byte.is_ascii_alphanumeric() => true,
            byte if self.is_base64 => b"+/-_".contains(&byte),
            byte => self.text.contains(&byte),
        };
        let before =
            (reach.start..start).rev().take_while(|at| fits(*at) && !is_after_break(at + 1));
        let after =
            (end..reach.end).take_while(|at| fits(*at) && (self.is_base64 || !is_after_break(*at)));
        start - before.count()..end + after.count()
    }
}

fn byte_set(bytes: impl Iterator<Item = u8>) -> Box<[bool; 256]> {
    let mut set = Box::new([false; 256]);
    bytes.for_each(|byte| set[usize::from(byte)] = true);
    set
}

/// The secret itself, and what it is read as if it has spaces or what look like escapes.
fn plain(secret: &[u8]) -> impl Iterator<Item = Divided> {
    let as_form = |text: &[u8]| text.iter().map(|b| if *b == b' ' { b'+' } else { *b }).collect();
    let decoded: Vec<u8> = escapes::decoded(secret).collect();
    [secret.to_vec(), as_form(secret), as_form(&decoded), decoded].into_iter().map(|text| {
        let parts = blocks::divide(&text);
        (Encoding { text: Zeroizing::new(text), is_base64: false }, parts)
    })
}

/// The characters that a secret alone decides when it stands anywhere inside base64 text. The blocks
/// cover the same bytes as those of the plain secret, or one kind would lead to the other.
fn in_base64(secret: &[u8]) -> impl Iterator<Item = Divided> {
    let all = [STANDARD_NO_PAD, URL_SAFE_NO_PAD].into_iter().flat_map(move |alphabet| {
        (0..3).map(move |before: usize| {
            let padded = Zeroizing::new([&[0; 2][..before], secret].concat());
            let encoded = Zeroizing::new(alphabet.encode(&*padded));
            let decided = |bytes: Range<usize>| {
                ((before + bytes.start) * 4).div_ceil(3)..(before + bytes.end) * 4 / 3
            };
            let core = decided(0..secret.len());
            let parts = blocks::divide(secret).into_iter().map(decided);
            let parts = parts.map(|part| part.start - core.start..part.end - core.start).collect();
            let text = Zeroizing::new(encoded.as_bytes().get(core).unwrap_or_default().to_vec());
            (Encoding { text, is_base64: true }, parts)
        })
    });
    all.filter(|(encoding, _)| encoding.text.len() >= MIN_BASE64)
}
