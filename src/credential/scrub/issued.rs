//! Masking the JSON fields in which a service hands out a new secret.

use std::sync::Arc;

use bytes::Bytes;

use super::MASK;
use super::capture::Capture;
use crate::policy::JsonPointer;

/// In a deeper document, every string is masked.
const MAX_DEPTH: usize = 512;
/// The rest of a longer key is ignored.
const MAX_KEY: usize = 128;

/// Follows a document as it streams, and holds nothing back. What is not JSON is passed over, so it
/// also reads JSONP, and one document after another.
#[derive(Clone)]
pub struct IssuedFields {
    pointers: Arc<[JsonPointer]>,
    /// The pointer to the current value.
    place: Vec<u8>,
    open: Vec<Container>,
    too_deep: usize,
    string: Option<StringKind>,
    is_escaped: bool,
    expects_key: bool,
    /// The length of the chunks before the current one.
    offset: usize,
    pub capture: Option<Capture>,
}

#[derive(Clone)]
struct Container {
    /// Where the key or the index of its current member starts in `place`.
    start: usize,
    /// `None` for an object.
    index: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum StringKind {
    Key,
    Secret,
    Other,
}

impl IssuedFields {
    pub fn new(pointers: Arc<[JsonPointer]>) -> Self {
        let (place, open, too_deep, string, is_escaped, expects_key) = Default::default();
        Self {
            pointers,
            place,
            open,
            too_deep,
            string,
            is_escaped,
            expects_key,
            offset: 0,
            capture: None,
        }
    }

    /// With `last`, the text ends here, and another may follow.
    pub fn push(&mut self, chunk: Bytes, last: bool) -> Bytes {
        let (mut masked, mut at) = (None, 0);
        while at < chunk.len() {
            let Some(kind) = self.string else {
                self.read_structure(chunk[at]);
                at += 1;
                if self.string == Some(StringKind::Secret) && self.too_deep == 0 {
                    self.capture.iter_mut().for_each(|it| it.open(&self.place, self.offset + at));
                }
                continue;
            };
            let (length, is_closed) = self.read_string(&chunk[at..]);
            match kind {
                StringKind::Key => self.extend_key(&chunk[at..at + length]),
                StringKind::Secret if length > 0 => {
                    masked.get_or_insert_with(|| chunk.to_vec())[at..at + length].fill(MASK);
                }
                _ => {}
            }
            self.capture.iter_mut().for_each(|it| it.extend(&chunk[at..at + length], is_closed));
            at += length + usize::from(is_closed);
            self.string = self.string.filter(|_| !is_closed);
        }
        self.offset = self.offset.saturating_add(chunk.len());
        if last {
            let (offset, capture) = (self.offset, self.capture.take());
            *self = Self { offset, capture, ..Self::new(self.pointers.clone()) };
        }
        masked.map_or(chunk, Bytes::from)
    }

    fn read_structure(&mut self, byte: u8) {
        match byte {
            b'"' if std::mem::take(&mut self.expects_key) => self.string = Some(StringKind::Key),
            b'"' if self.too_deep > 0 || self.pointers.iter().any(|it| it.matches(&self.place)) => {
                self.string = Some(StringKind::Secret);
            }
            b'"' => self.string = Some(StringKind::Other),
            b'{' | b'[' if self.open.len() == MAX_DEPTH => self.too_deep += 1,
            b'}' | b']' if self.too_deep > 0 => self.too_deep -= 1,
            b'{' | b'[' => {
                self.place.push(b'/');
                let index = (byte == b'[').then_some(0);
                self.open.push(Container { start: self.place.len(), index });
                self.start_member();
            }
            b'}' | b']' => {
                self.place.truncate(self.open.pop().map_or(0, |it| it.start - 1));
                self.expects_key = false;
            }
            b',' if self.too_deep == 0 => self.start_member(),
            _ => {}
        }
    }

    fn start_member(&mut self) {
        let Some(Container { start, index }) = self.open.last_mut() else { return };
        self.place.truncate(*start);
        self.expects_key = index.is_none();
        if let Some(index) = index {
            self.place.extend(index.to_string().bytes());
            *index += 1;
        }
    }

    /// How much of `text` is inside the current string, and whether its closing quote follows.
    fn read_string(&mut self, text: &[u8]) -> (usize, bool) {
        let mut at = usize::from(std::mem::take(&mut self.is_escaped));
        while let Some(found) = memchr::memchr2(b'"', b'\\', &text[at..]).map(|it| at + it) {
            if text[found] == b'"' {
                return (found, true);
            }
            self.is_escaped = found + 1 == text.len();
            at = text.len().min(found + 2);
        }
        (text.len(), false)
    }

    fn extend_key(&mut self, text: &[u8]) {
        let limit = self.open.last().map_or(0, |it| it.start + MAX_KEY);
        for byte in text {
            match byte {
                _ if self.place.len() >= limit => break,
                b'~' => self.place.extend(b"~0"),
                b'/' => self.place.extend(b"~1"),
                _ => self.place.push(*byte),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(pointer: &str, text: &str, size: usize) -> String {
        let mut fields = IssuedFields::new([pointer.parse().unwrap()].into());
        let chunks = text.as_bytes().chunks(size).map(Bytes::copy_from_slice);
        String::from_utf8(chunks.flat_map(|chunk| fields.push(chunk, false)).collect()).unwrap()
    }

    /// Each `#` is a character that must be masked.
    #[test]
    fn only_the_named_fields_are_masked_at_every_cut() {
        for (pointer, text) in [
            ("/token", r###"{"a":{"token":"x"},"b":["token",{}],"token" : "##","c":"token"}"###),
            ("/token", r##"{"a":"\"token\":\"x\\","token":"#","token":null,"d":[[],"x"]}"##),
            ("/token", "{\"token\":\"#\"}\n{\"token\":\"#\"}"),
            ("/*/key", r##"[{"key":"#"},{"key":""},{"a":{"key":"x"}},{"key":"#"}]"##),
            ("/keys/1", r##"{"keys":["x","#","x"]}"##),
            ("/a~1b", r##"{"a":{"b":"x"},"a/b":"#"}"##),
            ("/**/key", r##"/**/call({"key":"#","data":[{"repo":{"key":"#","my_key":"x"}}]})"##),
        ] {
            for size in 1..=text.len() {
                let sent = text.replace('#', r#"s\""#);
                assert_eq!(masked(pointer, &sent, size), text.replace('#', "***"), "{size}");
            }
        }
    }

    #[test]
    fn no_depth_hides_a_field() {
        let text = format!("{}{{\"key\":\"secret\"}}", "[".repeat(2 * MAX_DEPTH));
        assert!(!masked("/**/key", &text, 100).contains("secret"));
    }
}
