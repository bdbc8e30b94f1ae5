//! Reading text through its percent escapes, JSON escapes and line breaks.

use std::ops::Range;

/// How many times over an escape may itself be escaped.
const MAX_PERCENTS: usize = 2;
const MAX_BACKSLASHES: usize = 4;
const MAX_INDENT: usize = 32;
/// Of one byte.
pub const LONGEST_SPELLING: usize = MAX_BACKSLASHES + "u002f".len();

/// Each byte that `text` spells, and where. A line break with its indentation is `None`.
pub fn read(text: &[u8]) -> impl Iterator<Item = (Option<u8>, Range<usize>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        let (byte, length) = match *text.get(start)? {
            b'%' => percent(&text[start..]),
            b'\\' => backslash(&text[start..]),
            byte => (byte, 1),
        };
        end += length;
        if !matches!(byte, b'\r' | b'\n') {
            return Some((Some(byte), start..end));
        }
        end += count(&text[end..], MAX_INDENT, |byte| matches!(byte, b' ' | b'\t'));
        Some((None, start..end))
    })
}

pub fn decoded(text: &[u8]) -> impl Iterator<Item = u8> {
    read(text).filter_map(|(byte, _)| byte)
}

/// Where an escape starts that the next chunk could continue, or else the length of `text`.
pub fn unfinished(text: &[u8]) -> usize {
    let is_unfinished = |start: &usize| match &text[*start..] {
        [b'%', rest @ ..] => match rest.len().div_ceil(2) {
            pairs if pairs > MAX_PERCENTS + 1 => false,
            _ => rest.chunks(2).all(|it| it == b"25" || matches!(it, [b] if b.is_ascii_hexdigit())),
        },
        tail @ [b'\\', ..] => match &tail[count(tail, MAX_BACKSLASHES, |byte| byte == b'\\')..] {
            [b'u', b'0', b'0', digit] => digit.is_ascii_hexdigit(),
            rest => b"u00".starts_with(rest),
        },
        _ => false,
    };
    (text.len().saturating_sub(LONGEST_SPELLING)..text.len())
        .find(is_unfinished)
        .unwrap_or(text.len())
}

fn percent(text: &[u8]) -> (u8, usize) {
    let (mut byte, mut length) = (b'%', 1);
    while byte == b'%'
        && length <= 1 + 2 * MAX_PERCENTS
        && let Some(next) = hex_pair(&text[length..])
    {
        (byte, length) = (next, length + 2);
    }
    (byte, length)
}

fn backslash(text: &[u8]) -> (u8, usize) {
    let run = count(text, MAX_BACKSLASHES, |byte| byte == b'\\');
    match &text[run..] {
        [b'u', b'0', b'0', rest @ ..] => {
            hex_pair(rest).map_or((b'\\', run), |byte| (byte, run + 5))
        }
        [byte @ (b'/' | b'"'), ..] => (*byte, run + 1),
        [b'n' | b'r', ..] => (b'\n', run + 1),
        _ => (b'\\', run),
    }
}

fn hex_pair(text: &[u8]) -> Option<u8> {
    let digit = |at: usize| char::from(*text.get(at)?).to_digit(16);
    Some((digit(0)? << 4 | digit(1)?) as u8)
}

fn count(text: &[u8], most: usize, is_wanted: impl Fn(u8) -> bool) -> usize {
    text.iter().take(most).take_while(|byte| is_wanted(**byte)).count()
}
