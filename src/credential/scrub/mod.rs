//! Masking secrets in responses: whole or in part, however they are encoded or split into chunks.

mod blocks;
mod capture;
mod escapes;
mod index;
mod issued;
mod scrubber;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

pub use capture::{ISSUED_WITHIN, MAX_ISSUED, MAX_ISSUED_BYTES};
pub use scrubber::Scrubber;

use super::IssuedValue;
use crate::policy::JsonPointer;
use capture::Capture;
use issued::IssuedFields;

const MASK: u8 = b'*';

/// Masks one response, chunk by chunk.
///
/// A whole secret is masked wherever the chunks end. Of a quote that lacks the secret's start, or is
/// broken into lines, the characters before its first block pass if a chunk ends among them.
#[derive(Clone, Default)]
pub struct ScrubStream {
    scrubbers: Vec<Arc<Scrubber>>,
    /// The end of what has been passed on, unmasked, if a secret could go on from there.
    context: Vec<u8>,
    /// A tail that could begin a secret, unmasked.
    held: Vec<u8>,
    issued: Option<Box<IssuedFields>>,
}

impl ScrubStream {
    pub fn add(&mut self, scrubber: Arc<Scrubber>) {
        if !self.scrubbers.iter().any(|known| Arc::ptr_eq(known, &scrubber)) {
            self.scrubbers.push(scrubber);
        }
    }

    /// Goes on with only this one.
    pub fn replace(&mut self, scrubber: Arc<Scrubber>) {
        self.scrubbers = vec![scrubber];
    }

    /// Masks these fields of the body too, unless [`Self::set_content_type`] says it is no JSON.
    pub fn add_fields(&mut self, pointers: Arc<[JsonPointer]>) {
        self.issued = Some(Box::new(IssuedFields::new(pointers)));
    }

    /// Keeps the tokens in those of the masked fields that these pointers name.
    pub fn capture(&mut self, pointers: Arc<[JsonPointer]>) {
        if let Some(fields) = &mut self.issued {
            fields.capture = Some(Capture::new(pointers));
        }
    }

    /// The tokens so far, in order. No more are kept.
    pub fn take_captured(&mut self) -> Vec<IssuedValue> {
        let capture = self.issued.as_mut().and_then(|fields| fields.capture.take());
        capture.map(|it| it.values).unwrap_or_default()
    }

    pub fn has_fields(&self) -> bool {
        self.issued.is_some()
    }

    /// GitHub sends a repository's own file as `application/vnd.github.raw+json`.
    pub fn set_content_type(&mut self, label: &[u8]) {
        self.issued.take_if(|_| {
            let label = String::from_utf8_lossy(label).to_ascii_lowercase();
            let media = label.split(';').next().unwrap_or_default();
            media.contains(".raw") || !(media.contains("json") || media.contains("javascript"))
        });
    }

    pub fn is_idle(&self) -> bool {
        self.scrubbers.is_empty() && self.issued.is_none()
    }

    /// Masks a text that stands alone, such as a header's value. `None` if it holds no secret.
    pub fn masked(&self, text: &[u8]) -> Option<Vec<u8>> {
        let found = self.find(text);
        (!found.is_empty()).then(|| mask(text, &found))
    }

    /// Whether a header's name holds a secret. It is in lower case, whatever case it travels in.
    pub fn is_in_name(&self, name: &str) -> bool {
        self.scrubbers.iter().any(|scrubber| scrubber.is_in_name(name.as_bytes()))
    }

    /// Returns what can be passed on. With `last`, the text ends here and nothing is held back.
    pub fn push(&mut self, chunk: Bytes, last: bool) -> Bytes {
        // The fields come first, as a token that is kept may hold a secret.
        let chunk = match &mut self.issued {
            Some(fields) => fields.push(chunk, last),
            None => chunk,
        };
        let mut text =
            if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut found = self.find(&text);
        found.extend(self.find_from_context(&text));
        let tails = self.scrubbers.iter().filter(|_| !last).map(|it| it.likely_tail(&text));
        let passed = tails.min().unwrap_or(text.len());
        self.held = text[passed..].to_vec();
        match last {
            true => self.context.clear(),
            false => self.keep_context(&text[..passed]),
        }
        if !found.is_empty() {
            text = mask(&text, &found).into();
        }
        text.truncate(passed);
        text
    }

    fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        self.scrubbers.iter().for_each(|scrubber| scrubber.find(text, &mut found));
        found
    }

    /// What must be masked at the start of `text`, for a secret that began in an earlier chunk.
    fn find_from_context(&self, text: &[u8]) -> Vec<Range<usize>> {
        let before = self.context.len();
        if before == 0 {
            return Vec::new();
        }
        let joined = [&self.context, &text[..text.len().min(self.longest())]].concat();
        let found = self.find(&joined).into_iter().filter(|part| part.end > before);
        found.map(|part| part.start.saturating_sub(before)..part.end - before).collect()
    }

    fn keep_context(&mut self, passed: &[u8]) {
        let length = |text: &[u8]| {
            self.scrubbers.iter().map(|it| it.context_length(text)).max().unwrap_or(0)
        };
        let own = length(passed);
        if own < passed.len() {
            self.context.clear();
        }
        self.context.extend_from_slice(&passed[passed.len() - own..]);
        self.context.drain(..self.context.len() - length(&self.context));
    }

    fn longest(&self) -> usize {
        self.scrubbers.iter().map(|scrubber| scrubber.longest()).max().unwrap_or(0)
    }
}

fn mask(text: &[u8], secrets: &[Range<usize>]) -> Vec<u8> {
    let mut masked = text.to_vec();
    for secret in secrets {
        masked[secret.clone()].fill(MASK);
    }
    masked
}
