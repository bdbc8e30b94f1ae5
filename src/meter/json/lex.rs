//! Tokens from JSON that arrives in chunks. The grammar is strict; the insides of strings and
//! scalars are left to whoever wants them.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::SmallVec;

/// Of a longer token only the start is shown.
const MAX_TOKEN: usize = 1024;
const MAX_DEPTH: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Object,
    Array,
    End,
    Key,
    Text,
    Scalar,
}

pub struct Token<'a> {
    pub kind: TokenKind,
    /// As written, with any quotes.
    pub raw: &'a [u8],
    pub span: Range<usize>,
    /// How many containers are round it.
    pub depth: usize,
}

/// The offset at which the text stops being JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed(pub usize);

#[derive(Default)]
pub struct Lexer {
    offset: usize,
    expect: Expect,
    /// For each open container, whether it is an object.
    open: SmallVec<[bool; 16]>,
    /// A token that the last chunk ended in, and where it began.
    unfinished: Option<(TokenKind, usize)>,
    kept: Vec<u8>,
    /// The last chunk ended in a backslash that escapes the next byte.
    escaping: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Expect {
    #[default]
    Value,
    ValueOrEnd,
    Key,
    KeyOrEnd,
    Colon,
    CommaOrEnd,
}

impl Token<'_> {
    /// The content of a string, unless it is too long or badly escaped.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        let inside = self.raw.get(1..self.span.len().checked_sub(1)?)?;
        match inside.contains(&b'\\') {
            true => serde_json::from_slice(self.raw).ok().map(Cow::Owned),
            false => str::from_utf8(inside).ok().map(Cow::Borrowed),
        }
    }
}

impl Lexer {
    /// Whether it stands between two documents.
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.unfinished.is_none()
    }

    pub fn push(&mut self, chunk: &[u8], mut sink: impl FnMut(Token<'_>)) -> Result<(), Malformed> {
        let mut at = match self.unfinished.take() {
            Some((kind, start)) => self.word(kind, start, chunk, 0, 0, &mut sink),
            None => 0,
        };
        while let Some(&byte) = chunk.get(at) {
            let start = self.offset + at;
            let kind = match (self.expect, byte) {
                (_, b' ' | b'\n' | b'\r' | b'\t') => None,
                (Expect::Colon, b':') => self.then(Expect::Value),
                (Expect::CommaOrEnd, b',') if self.in_object() => self.then(Expect::Key),
                (Expect::CommaOrEnd, b',') => self.then(Expect::Value),
                (Expect::Key | Expect::KeyOrEnd, b'"') => Some(TokenKind::Key),
                (Expect::KeyOrEnd | Expect::CommaOrEnd, b'}') if self.in_object() => {
                    Some(TokenKind::End)
                }
                (Expect::ValueOrEnd | Expect::CommaOrEnd, b']') if !self.in_object() => {
                    Some(TokenKind::End)
                }
                (Expect::Value | Expect::ValueOrEnd, _) => match byte {
                    b'"' => Some(TokenKind::Text),
                    b'{' if self.open.len() < MAX_DEPTH => Some(TokenKind::Object),
                    b'[' if self.open.len() < MAX_DEPTH => Some(TokenKind::Array),
                    _ if is_in_scalar(byte) => Some(TokenKind::Scalar),
                    _ => return Err(Malformed(start)),
                },
                _ => return Err(Malformed(start)),
            };
            at = match kind {
                None => at + 1,
                Some(kind @ (TokenKind::Key | TokenKind::Text | TokenKind::Scalar)) => {
                    self.word(kind, start, chunk, at, at + 1, &mut sink)
                }
                Some(kind) => {
                    let depth = self.bracket(kind);
                    sink(Token { kind, raw: &chunk[at..=at], span: start..start + 1, depth });
                    at + 1
                }
            };
        }
        self.offset += chunk.len();
        Ok(())
    }

    /// Reads on from `from` in a token whose part of `chunk` begins at `first`. Gives its end.
    fn word(
        &mut self,
        kind: TokenKind,
        start: usize,
        chunk: &[u8],
        first: usize,
        from: usize,
        sink: &mut impl FnMut(Token<'_>),
    ) -> usize {
        let length = match kind {
            TokenKind::Scalar => chunk[from..].iter().position(|byte| !is_in_scalar(*byte)),
            _ => self.rest_of_string(&chunk[from..]),
        };
        let end = length.map_or(chunk.len(), |length| from + length);
        let mut raw = &chunk[first..end.min(first + MAX_TOKEN - self.kept.len())];
        if length.is_none() || !self.kept.is_empty() {
            self.kept.extend_from_slice(raw);
            raw = &self.kept;
        }
        if length.is_none() {
            self.unfinished = Some((kind, start));
            return end;
        }
        sink(Token { kind, raw, span: start..self.offset + end, depth: self.open.len() });
        self.kept.clear();
        self.expect = if kind == TokenKind::Key { Expect::Colon } else { self.after_value() };
        end
    }

    /// Its length, with the closing quote.
    fn rest_of_string(&mut self, text: &[u8]) -> Option<usize> {
        let escaping = std::mem::take(&mut self.escaping);
        let is_escaped = |at: usize| {
            let slashes = text[..at].iter().rev().take_while(|byte| **byte == b'\\').count();
            (slashes % 2 == 1) != (escaping && slashes == at)
        };
        let mut quote = next_quote(text);
        while let Some(at) = quote.filter(|at| is_escaped(*at)) {
            let from = past_escaped_quotes(text, at + 1);
            quote = next_quote(&text[from..]).map(|at| from + at);
        }
        self.escaping = quote.is_none() && is_escaped(text.len());
        quote.map(|at| at + 1)
    }

    /// Gives the bracket's depth.
    fn bracket(&mut self, kind: TokenKind) -> usize {
        if kind == TokenKind::End {
            self.open.pop();
            self.expect = self.after_value();
            return self.open.len();
        }
        self.open.push(kind == TokenKind::Object);
        self.expect = if kind == TokenKind::Object { Expect::KeyOrEnd } else { Expect::ValueOrEnd };
        self.open.len() - 1
    }

    fn then(&mut self, expect: Expect) -> Option<TokenKind> {
        self.expect = expect;
        None
    }

    fn in_object(&self) -> bool {
        self.open.last() == Some(&true)
    }

    fn after_value(&self) -> Expect {
        if self.open.is_empty() { Expect::Value } else { Expect::CommaOrEnd }
    }
}

/// Names and most values end within a word, where the call of `memchr` costs more than its search.
#[inline]
fn next_quote(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    if let Some(word) = text.first_chunk() {
        let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(b'"'));
        // The lowest bit that is set here is in the first byte of `differences` that is zero.
        let zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
        if zeros != 0 {
            return Some(zeros.trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr(b'"', text)
}

/// Skips blocks in which every quote follows a single backslash. Code and JSON inside a prompt are
/// full of those, and stopping at each is slow. The loop has no branch, so it is vectorised.
fn past_escaped_quotes(text: &[u8], mut from: usize) -> usize {
    const BLOCK: usize = 64;
    let block_at = |from: usize| text[from.checked_sub(2)?..].first_chunk::<{ BLOCK + 2 }>();
    while let Some(block) = block_at(from) {
        let may_close =
            |at: usize| (block[at + 2] == b'"') & ((block[at + 1] != b'\\') | (block[at] == b'\\'));
        if (0..BLOCK).fold(false, |any, at| any | may_close(at)) {
            let marks: [u8; BLOCK] = std::array::from_fn(|at| if may_close(at) { b'"' } else { 0 });
            return from + memchr::memchr(b'"', &marks).unwrap_or(0);
        }
        from += BLOCK;
    }
    from
}

/// Wide enough for `NaN` and `-Infinity`, which some servers put among log probabilities.
fn is_in_scalar(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}
