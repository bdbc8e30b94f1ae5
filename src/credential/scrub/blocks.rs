//! Dividing a secret into blocks, each of which is recognised on its own.
//!
//! A sandbox can have a host return any text, and see whether it is masked. So blocks never overlap,
//! and each is too random to guess: knowing one is no help with the next. What is public in a key,
//! such as `sk-ant-api03-`, counts for nothing, and so never causes a mask.

use std::ops::Range;

use memchr::memmem;

pub const MIN_BLOCK: usize = 12;
/// How much of a secret's start decides whether a tail is held back. A sandbox can find that much
/// by guessing, so it counts as public. As a rule it is: `sk-a`.
pub const STEM: usize = 4;
const BLOCK_BITS: u32 = 64;
/// Enough for a secret of 3 KB. It bounds the index.
const MAX_BLOCKS: usize = 256;
/// What every key of Google, OpenAI, Azure or Bedrock has.
const CONSTANTS: [&str; 5] = ["AIzaSy", "T3BlbkFJ", "JQQJ99", "XJ3w3AAA", "ABSKQmVkcm9ja0FQSUtleS"];
const MAX_ID: usize = 40;
/// A Stripe key starts with its account's id, as the publishable key does.
const STRIPE_ACCOUNT_END: usize = 25;
/// From the start of an AWS session token.
const SESSION_TOKENS: [&str; 2] = ["b3JpZ2lu", "ZXIvYXdz"];
/// It names the region and the account, as do the tokens in other people's presigned URLs.
const SESSION_TOKEN_HEADER: usize = 256;

/// Empty for a secret that is short or made of words, which is recognised only as a whole.
pub fn divide(secret: &[u8]) -> Vec<Range<usize>> {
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
    let is_session_token =
        SESSION_TOKENS.iter().any(|it| memmem::find(secret, it.as_bytes()).is_some());
    let public = if is_session_token { SESSION_TOKEN_HEADER } else { STEM };
    bits[..public.min(secret.len())].fill(0);
    identifiers(secret).for_each(|part| bits[part].fill(0));
    bits
}

/// The parts that name a key or an account, which a service's ordinary responses hold too.
fn identifiers(secret: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let parts = || secret.split(|byte| matches!(byte, b'.' | b':'));
    let (last, mut start) = (parts().next_back().map_or(0, <[u8]>::len), 0);
    let before_last = parts().filter_map(move |part| {
        let place = start..start + part.len();
        start = place.end + 1;
        // As in `ID.SECRET` and `USER:PASSWORD`, or the header and the claims of a JWT.
        let is_public = part.len() < last.min(MAX_ID) || memmem::find(part, b"eyJ").is_some();
        (is_public && place.end < secret.len()).then_some(place)
    });
    let is_stripe = matches!(secret.get(2..10), Some(b"_live_51" | b"_test_51"));
    before_last.chain(is_stripe.then(|| 0..secret.len().min(STRIPE_ACCOUNT_END)))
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
