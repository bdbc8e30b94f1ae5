//! Dividing a secret into blocks, each of which is recognised on its own.
//!
//! A sandbox can have a host return any text, and see whether it is masked. So blocks never overlap,
//! and each is too random to guess: knowing one is no help with the next. What is public in a key,
//! such as `sk-ant-api03-`, counts for nothing, and so never causes a mask.

use std::ops::Range;

use memchr::memmem;

pub const MIN_BLOCK: usize = 12;
const BLOCK_BITS: u32 = 64;
/// Enough for a secret of 3 KB. It bounds the index.
const MAX_BLOCKS: usize = 256;
/// What every key of Google, OpenAI, Azure or Bedrock has.
const CONSTANTS: [&str; 5] = ["AIzaSy", "T3BlbkFJ", "JQQJ99", "XJ3w3AAA", "ABSKQmVkcm9ja0FQSUtleS"];
/// From the start of an AWS session token. These have long parts in common, and stand in presigned
/// URLs.
const SESSION_TOKENS: [&str; 2] = ["b3JpZ2lu", "ZXIvYXdz"];

/// Empty for a secret that is short or made of words, which is recognised only as a whole.
pub fn divide(secret: &[u8]) -> Vec<Range<usize>> {
    if SESSION_TOKENS.iter().any(|mark| memmem::find(secret, mark.as_bytes()).is_some()) {
        return Vec::new();
    }
    let (mut blocks, mut start, mut sum) = (Vec::new(), 0, 0);
    for (at, bits) in randomness(secret).into_iter().enumerate() {
        if sum == 0 {
            start = at;
        }
        sum += u32::from(bits);
        if sum >= BLOCK_BITS && at + 1 - start >= MIN_BLOCK {
            blocks.push(start..at + 1);
            sum = 0;
        }
    }
    blocks.truncate(MAX_BLOCKS);
    blocks
}

/// An estimate of how many bits of each character an outsider would have to guess.
fn randomness(secret: &[u8]) -> Vec<u8> {
    let mut bits = Vec::with_capacity(secret.len());
    for word in secret.chunk_by(|a, b| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric()) {
        let each = bits_in_word(word);
        for run in word.chunk_by(|a, b| a.is_ascii_lowercase() && b.is_ascii_lowercase()) {
            let is_camel_case = each == 6 && run.len() >= 5;
            bits.extend(run.iter().map(|_| if is_camel_case { 2 } else { each }));
        }
    }
    for (at, three) in secret.windows(3).enumerate() {
        if three[0] == three[1] && three[1] == three[2] {
            bits[at + 2] = 0;
        }
    }
    for constant in CONSTANTS {
        for at in memmem::find_iter(secret, constant) {
            bits[at..at + constant.len()].fill(0);
        }
    }
    // The header and the claims of a JWT. Only its signature is secret.
    let mut start = 0;
    for part in secret.split_inclusive(|byte| *byte == b'.').filter(|it| it.ends_with(b".")) {
        if let Some(at) = memmem::find(part, b"eyJ") {
            bits[start + at..start + part.len()].fill(0);
        }
        start += part.len();
    }
    bits
}

/// `word` is a run of letters and digits, or one other character.
fn bits_in_word(word: &[u8]) -> u8 {
    let (letters, rest) =
        word.split_at(word.iter().take_while(|b| b.is_ascii_alphabetic()).count());
    let has_one_case = letters.iter().skip(1).all(u8::is_ascii_lowercase)
        || letters.iter().all(u8::is_ascii_uppercase);
    let is_name = has_one_case && letters.len() <= 12 && rest.len() <= 4;
    let has = |is_kind: fn(&u8) -> bool| word.iter().any(is_kind);
    match () {
        () if !has(u8::is_ascii_alphanumeric) => 0,
        // As `api03`, or the number of an account.
        () if is_name && rest.iter().all(u8::is_ascii_digit) => 0,
        () if !has(u8::is_ascii_alphabetic) => 3 * u8::from(word.len() > 15),
        () if word.iter().all(u8::is_ascii_hexdigit) => 4,
        () if has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase) => 6,
        () => 5,
    }
}
