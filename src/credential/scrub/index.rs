//! Where any of many blocks might stand in a text, from one sample in every seven bytes.
//!
//! A sample is looked up by a keyed hash. So the time that a search takes tells a sandbox nothing
//! until it has guessed a whole sample, and then nothing about any other block.

use zeroize::Zeroizing;

use super::blocks::MIN_BLOCK;
use crate::domain::random_bytes;

const SAMPLE: usize = MIN_BLOCK / 2;
/// Wherever a block starts, one sample then lies inside its first [`MIN_BLOCK`] bytes.
const STRIDE: usize = MIN_BLOCK - SAMPLE + 1;
const SAMPLE_BITS: u64 = (1 << (8 * SAMPLE)) - 1;
/// The high bit of each byte of a sample.
const NOT_ASCII: u64 = 0x8080_8080_8080;
const LOWER_CASE: u64 = 0x2020_2020_2020;
/// So that about one innocent sample in this many gets past the filter.
const FILTER_BITS_PER_ENTRY: usize = 128;

pub struct Index {
    key: u64,
    /// A bit for the hash of each entry. Its length is a power of two.
    filter: Box<[u64]>,
    /// A sample's hash, the number of its block and its offset there. Sorted.
    entries: Zeroizing<Vec<(u32, u32, u8)>>,
}

impl Index {
    /// Blocks that are shorter than [`MIN_BLOCK`] are left out.
    pub fn new<'a>(blocks: impl Iterator<Item = &'a [u8]>) -> Self {
        let key = u64::from_le_bytes(random_bytes()) | 1;
        let mut entries = Zeroizing::new(Vec::new());
        for (block, number) in blocks.zip(0..).filter(|(block, _)| block.len() >= MIN_BLOCK) {
            let samples = block.windows(SAMPLE).take(STRIDE).zip(0..);
            entries.extend(samples.map(|(it, offset)| (hash(key, sample(it)), number, offset)));
        }
        entries.sort_unstable();
        let words = (entries.len() * FILTER_BITS_PER_ENTRY / 64).next_power_of_two();
        let mut filter = vec![0; words].into_boxed_slice();
        for (hash, ..) in entries.iter() {
            filter[(hash / 64) as usize & (words - 1)] |= 1 << (hash % 64);
        }
        Self { key, filter, entries }
    }

    /// Calls `visit` with the number and the start of each block that might be there, in any case.
    pub fn candidates(&self, text: &[u8], mut visit: impl FnMut(usize, usize)) {
        let mask = self.filter.len() - 1;
        let mut look_up = |sample: u64, at: usize| {
            let hash = hash(self.key, sample);
            if self.filter[(hash / 64) as usize & mask] >> (hash % 64) & 1 == 1 {
                self.visit_entries(hash, at, &mut visit);
            }
        };
        let mut at = 0;
        // Eight bytes are quicker to load than six.
        while let Some(word) = text[at..].first_chunk::<8>() {
            look_up(u64::from_le_bytes(*word) & SAMPLE_BITS, at);
            at += STRIDE;
        }
        if let Some(bytes) = text.get(at..at + SAMPLE) {
            look_up(sample(bytes), at);
        }
    }

    #[cold]
    fn visit_entries(&self, hash: u32, at: usize, visit: &mut dyn FnMut(usize, usize)) {
        let from = &self.entries[self.entries.partition_point(|entry| entry.0 < hash)..];
        for (_, number, offset) in from.iter().take_while(|entry| entry.0 == hash) {
            if let Some(start) = at.checked_sub(usize::from(*offset)) {
                visit(*number as usize, start);
            }
        }
    }
}

/// Calls `visit` with each run of ASCII that could hold a block, and its start. Nearly all of a
/// binary body is skipped.
pub fn ascii_runs(text: &[u8], mut visit: impl FnMut(&[u8], usize)) {
    let mut from = 0;
    while let Some(at) = ascii_sample(&text[from..]).map(|at| from + at) {
        let start = at - text[from..at].iter().rev().take_while(|byte| byte.is_ascii()).count();
        let end = at + ascii_length(&text[at..]);
        if end - start >= MIN_BLOCK {
            visit(&text[start..end], start);
        }
        from = end;
    }
}

fn ascii_sample(text: &[u8]) -> Option<usize> {
    const GROUP: usize = 4 * STRIDE;
    let is_ascii = |stride: &[u8]| sample(&stride[..SAMPLE]) & NOT_ASCII == 0;
    // Four to a turn of the loop, which the compiler unrolls.
    let (groups, rest) = text.as_chunks::<GROUP>();
    for (number, group) in groups.iter().enumerate() {
        if let Some(place) = group.chunks_exact(STRIDE).position(is_ascii) {
            return Some(number * GROUP + place * STRIDE);
        }
    }
    let place = rest.chunks(STRIDE).position(|it| it.len() >= SAMPLE && is_ascii(it))?;
    Some(groups.len() * GROUP + place * STRIDE)
}

fn ascii_length(text: &[u8]) -> usize {
    let whole = text.as_chunks::<64>().0.iter().take_while(|group| group.is_ascii()).count() * 64;
    whole + text[whole..].iter().take_while(|byte| byte.is_ascii()).count()
}

fn sample(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..SAMPLE].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

fn hash(key: u64, sample: u64) -> u32 {
    ((sample | LOWER_CASE).wrapping_mul(key) >> 32) as u32
}
