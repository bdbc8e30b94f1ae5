//! How much a model has written so far, estimated from the text in a response. It is what a call is
//! charged by if the usage never arrives. The formats use much the same names.

use std::ops::AddAssign;

use crate::meter::json::{Token, TokenKind};
use crate::meter::quote::BYTES_PER_TOKEN;

/// Encrypted reasoning is base64 of its text, after a header of about this length.
const ENCRYPTED_HEADER: u64 = 600;
const ENCRYPTED_BYTES_PER_TOKEN: u64 = 7;
/// The markup round a tool call, which is billed and not sent.
const TOOL_CALL_TOKENS: u64 = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Output {
    /// Tokens that were sent as they were written.
    pub text: u64,
    /// Tokens of reasoning that were sent, which may be only a summary.
    pub reasoning: u64,
    /// The same reasoning, estimated from the length of its encrypted copy.
    pub encrypted: u64,
    /// The model has started work that leaves no text at first: reasoning, or a provider's tool.
    pub has_begun: bool,
    /// The provider has reported an error in place of the rest.
    pub has_failed: bool,
}

impl AddAssign for Output {
    fn add_assign(&mut self, other: Self) {
        self.text += other.text;
        self.reasoning += other.reasoning;
        self.encrypted += other.encrypted;
        self.has_begun |= other.has_begun;
        self.has_failed |= other.has_failed;
    }
}

impl Output {
    pub fn failed_at_once(&self) -> bool {
        self.has_failed && !self.has_begun && self.text + self.reasoning == 0
    }
}

/// Reads one event, or one whole response.
#[derive(Default)]
pub struct OutputCounter {
    output: Output,
    name: ResponseField,
    /// While deeper than this, every string counts as the container's name says.
    inside: Option<(usize, ResponseField)>,
    is_reasoning: bool,
    /// It repeats text that earlier events have carried.
    is_repeat: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum ResponseField {
    #[default]
    Other,
    Text,
    Tool,
    Arguments,
    Reasoning,
    /// Its event's text is reasoning.
    ReasoningMark,
    Signature,
    Encrypted,
    /// It quotes the model's text, or other text.
    Quote,
    Type,
    Error,
    Response,
}

impl ResponseField {
    fn of(key: &[u8]) -> Self {
        match key.get(1..key.len() - 1).unwrap_or_default() {
            b"type" => Self::Type,
            b"text" | b"content" | b"delta" | b"partial_json" | b"arguments" | b"input"
            | b"refusal" | b"completion" | b"generation" | b"outputText" => Self::Text,
            b"name" => Self::Tool,
            b"args" | b"executableCode" => Self::Arguments,
            b"thinking" | b"reasoning" | b"reasoning_content" | b"reasoningContent" => {
                Self::Reasoning
            }
            b"summary_index" | b"thought" => Self::ReasoningMark,
            b"signature" | b"thoughtSignature" => Self::Signature,
            b"encrypted_content" => Self::Encrypted,
            b"reasoning_details" | b"groundingMetadata" | b"tools" | b"instructions" => Self::Quote,
            b"error" => Self::Error,
            b"response" => Self::Response,
            _ => Self::Other,
        }
    }
}

impl OutputCounter {
    pub fn take(&mut self, token: &Token<'_>) {
        self.inside.take_if(|(depth, _)| token.depth <= *depth);
        let name = self.inside.map_or(self.name, |(_, name)| name);
        let output = &mut self.output;
        match (token.kind, name) {
            (TokenKind::Key, ResponseField::Arguments) if self.inside.is_some() => {
                output.text += tokens(token)
            }
            (TokenKind::Key, _) => return self.name = ResponseField::of(token.raw),
            (TokenKind::Text, ResponseField::Text | ResponseField::Arguments) => {
                output.text += tokens(token)
            }
            (TokenKind::Text, ResponseField::Tool) => {
                output.text += tokens(token) + TOOL_CALL_TOKENS
            }
            (TokenKind::Text, ResponseField::Reasoning) => output.reasoning += tokens(token),
            // Deeper down, it is a search result.
            (TokenKind::Text, ResponseField::Encrypted) if token.depth > 2 => {}
            (TokenKind::Text, ResponseField::Encrypted | ResponseField::Signature) => {
                let length = (token.span.len() as u64).saturating_sub(ENCRYPTED_HEADER);
                output.encrypted += length / ENCRYPTED_BYTES_PER_TOKEN;
            }
            (TokenKind::Text, ResponseField::Type) => self.note_type(token),
            (TokenKind::Scalar, ResponseField::ReasoningMark) => {
                self.is_reasoning |= token.raw != b"false"
            }
            (TokenKind::Object | TokenKind::Text, ResponseField::Error) => {
                output.has_failed |= token.depth <= 2
            }
            (TokenKind::Object, ResponseField::Response) => self.is_repeat |= token.depth == 1,
            (
                TokenKind::Object | TokenKind::Array,
                ResponseField::Arguments | ResponseField::Reasoning | ResponseField::Quote,
            ) => {
                self.inside.get_or_insert((token.depth, name));
            }
            _ => {}
        }
        self.name = ResponseField::Other;
    }

    fn note_type(&mut self, token: &Token<'_>) {
        match (token.depth, token.raw) {
            (1, b"\"error\"" | b"\"response.failed\"") => self.output.has_failed = true,
            (1, kind) => self.is_repeat |= kind.ends_with(b".done\""),
            (2, b"\"reasoning\"" | b"\"thinking\"" | b"\"redacted_thinking\"") => {
                self.output.has_begun = true;
            }
            (2, kind) => self.output.has_begun |= kind.ends_with(b"_call\""),
            _ => {}
        }
    }

    pub fn finish(self) -> Output {
        let mut output = self.output;
        if self.is_reasoning {
            output.reasoning += std::mem::take(&mut output.text);
        }
        if self.is_repeat {
            (output.text, output.reasoning) = (0, 0);
        }
        output
    }
}

/// About how many tokens a string is. Prose has four or five bytes to a token. Digits, symbols, mixed
/// case and runs of consonants have far fewer, so a sandbox that asks for those is not charged too little.
fn tokens(string: &Token<'_>) -> u64 {
    const WORD: u64 = 7;
    const DIGITS: u64 = 3;
    const CLUSTER: u64 = 3;
    let shown = &string.raw[1..string.raw.len().min(string.span.len() - 1)];
    let (mut count, mut run, mut last) = (0, 0, b'\n');
    let mut consonants = 0;
    for &byte in shown {
        let is_consonant = byte.is_ascii_lowercase() && !b"aeiouy".contains(&byte);
        consonants = if is_consonant { consonants % CLUSTER + 1 } else { 0 };
        // A character of four bytes is rare, and is spelled out byte by byte.
        count += if byte >= 0xf0 { 2 } else { 0 };
        let goes_on = match byte {
            _ if consonants == CLUSTER => false,
            b'a'..=b'z' => (last.is_ascii_alphabetic() || last == b' ') && run < WORD,
            b'A'..=b'Z' => last == b' ' || (last.is_ascii_uppercase() && run < DIGITS),
            b'0'..=b'9' => last.is_ascii_digit() && run < DIGITS,
            b' ' => last == b' ' && run < WORD,
            // The rest of a character in UTF-8.
            0x80..=0xbf => true,
            _ => last.is_ascii_punctuation() && byte.is_ascii() && run < 2,
        };
        (count, run, last) = if goes_on { (count, run + 1, byte) } else { (count + 1, 1, byte) };
    }
    // Of a long string, the lexer shows only the start.
    let rest = (string.span.len() - 2).saturating_sub(shown.len());
    count + rest as u64 / BYTES_PER_TOKEN
}
