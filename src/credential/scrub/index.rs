//! Where any of many blocks might stand in a text, from one sample in every seven bytes.
//!
//! A sample that is a block's takes longer than one that is not, and samples overlap. So a sandbox that
//! timed a million echoes of each guess could extend one sample a character at a time. To stop that,
//! the index counts the samples that lead to no block. Once one has come [`MAX_PARTIAL_HITS`] times,
//! it gives up sampling for good, and looks up [`MIN_BLOCK`] bytes at every position instead.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use zeroize::Zeroizing;

use super::blocks::MIN_BLOCK;
use crate::domain::random_bytes;

const SAMPLE: usize = MIN_BLOCK / 2;
/// Wherever a block starts, one sample then lies inside its first [`MIN_BLOCK`] bytes.
const STRIDE: usize = MIN_BLOCK - SAMPLE + 1;
/// Such as a header's value or an event, which is nearly always ASCII throughout.
const SHORT_TEXT: usize = 2 << 10;
const SAMPLE_BITS: u64 = (1 << (8 * SAMPLE)) - 1;
/// The high bit of each byte of a sample.
const NOT_ASCII: u64 = 0x8080_8080_8080;
const LOWER_CASE: u64 = 0x2020_2020_2020;
/// So that about one innocent sample in this many gets past the filter.
const FILTER_BITS_PER_ENTRY: usize = 128;
/// Together they take a few microseconds. By chance, it takes tens of gigabytes of hex to reach it.
const MAX_PARTIAL_HITS: u32 = 256;

/// Is told the number of a block and where it might start, and gives whether it does.
type Check<'a> = dyn FnMut(usize, usize) -> bool + 'a;

pub struct Index {
    keys: [u64; 2],
    samples: HashedBlocks,
    /// For each entry of `samples`, how often it has led to no block.
    partial_hits: Box<[AtomicU32]>,
    is_sampling: AtomicBool,
    starts: HashedBlocks,
}

struct HashedBlocks {
    /// A bit for the hash of each entry. Its length is a power of two.
    filter: Box<[u64]>,
    /// The hash of a part of a block, the number of the block and the part's offset. Sorted.
    entries: Zeroizing<Vec<(u32, u32, u8)>>,
}

impl Index {
    /// Blocks that are shorter than [`MIN_BLOCK`] are left out.
    pub fn new<'a>(blocks: impl Iterator<Item = &'a [u8]>) -> Self {
        let keys = [(); 2].map(|()| u64::from_le_bytes(random_bytes()) | 1);
        let (mut samples, mut starts) = (Vec::new(), Vec::new());
        for (block, number) in blocks.zip(0..).filter(|(block, _)| block.len() >= MIN_BLOCK) {
            let parts = block.windows(SAMPLE).take(STRIDE).zip(0..);
            samples.extend(parts.map(|(it, offset)| (hash(keys[0], sample(it)), number, offset)));
            starts.push((hash_start(keys, block), number, 0));
        }
        Self {
            keys,
            partial_hits: samples.iter().map(|_| AtomicU32::new(0)).collect(),
            is_sampling: AtomicBool::new(true),
            samples: HashedBlocks::new(samples),
            starts: HashedBlocks::new(starts),
        }
    }

    pub fn stop_sampling(&self) {
        self.is_sampling.store(false, Relaxed);
    }

    pub fn memory(&self) -> usize {
        let size = |it: &HashedBlocks| size_of_val(&*it.filter) + size_of_val(&it.entries[..]);
        size(&self.samples) + size(&self.starts) + size_of_val(&*self.partial_hits)
    }

    /// Calls `check` for each block that might be there, in any case.
    pub fn candidates(&self, text: &[u8], check: &mut Check<'_>) {
        if !self.is_sampling.load(Relaxed) {
            return self.at_every_position(text, check);
        }
        let (key, filter) = (self.keys[0], &self.samples.filter[..]);
        let mut look_up = |sample: u64, at: usize| {
            let hash = hash(key, sample);
            if passes(filter, hash) {
                self.check_sample(hash, at, check);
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
    fn check_sample(&self, hash: u32, at: usize, check: &mut Check<'_>) {
        if let Some(entry) = self.samples.check_all(hash, at, check)
            && self.partial_hits[entry].fetch_add(1, Relaxed) >= MAX_PARTIAL_HITS
        {
            self.stop_sampling();
        }
    }

    #[cold]
    fn at_every_position(&self, text: &[u8], check: &mut Check<'_>) {
        for (at, window) in text.windows(MIN_BLOCK).enumerate() {
            let hash = hash_start(self.keys, window);
            if passes(&self.starts.filter, hash) {
                self.starts.check_all(hash, at, check);
            }
        }
    }
}

impl HashedBlocks {
    fn new(mut entries: Vec<(u32, u32, u8)>) -> Self {
        entries.sort_unstable();
        let words = (entries.len() * FILTER_BITS_PER_ENTRY / 64).next_power_of_two();
        let mut filter = vec![0; words].into_boxed_slice();
        for (hash, ..) in &entries {
            filter[(hash / 64) as usize & (words - 1)] |= 1 << (hash % 64);
        }
        Self { filter, entries: Zeroizing::new(entries) }
    }

    /// If entries have this hash and none of their blocks is there, it gives the first one's place.
    fn check_all(&self, hash: u32, at: usize, check: &mut Check<'_>) -> Option<usize> {
        let first = self.entries.partition_point(|entry| entry.0 < hash);
        let (mut is_entry, mut is_there) = (false, false);
        for (_, number, offset) in self.entries[first..].iter().take_while(|it| it.0 == hash) {
            let start = at.checked_sub(usize::from(*offset));
            is_entry = true;
            is_there |= start.is_some_and(|start| check(*number as usize, start));
        }
        (is_entry && !is_there).then_some(first)
    }
}

fn passes(filter: &[u64], hash: u32) -> bool {
    filter[(hash / 64) as usize & (filter.len() - 1)] >> (hash % 64) & 1 == 1
}

/// Calls `visit` with each run of ASCII that could hold a block, and its start. Nearly all of a
/// binary body is skipped.
pub fn ascii_runs(text: &[u8], mut visit: impl FnMut(&[u8], usize)) {
    if text.len() < MIN_BLOCK {
        return;
    } else if text.len() <= SHORT_TEXT && text.is_ascii() {
        return visit(text, 0);
    }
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

/// Of the first [`MIN_BLOCK`] bytes.
fn hash_start(keys: [u64; 2], bytes: &[u8]) -> u32 {
    let (first, second) = bytes[..MIN_BLOCK].split_at(SAMPLE);
    hash(keys[0], sample(first)).wrapping_add(hash(keys[1], sample(second)))
}
