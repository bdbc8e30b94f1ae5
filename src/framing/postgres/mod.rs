//! The messages of PostgreSQL's protocol, as far as a login needs them.

mod startup;

use bytes::BufMut;

pub use startup::{CancelKey, MAX_OPENING, Opening, SSL_REQUEST, Setting, Startup, is_opening};

use crate::domain::Invalid;

/// The longest message of a login, from either side.
pub const MAX_MESSAGE: usize = 16 << 10;
/// A tag, and a length that counts itself.
pub const HEADER: usize = 5;

/// A value and the number of bytes that it took, or `None` until they have all arrived.
pub type Parsed<T> = Result<Option<(T, usize)>, Invalid>;

pub mod tag {
    pub const AUTHENTICATION: u8 = b'R';
    pub const BACKEND_KEY: u8 = b'K';
    pub const ERROR: u8 = b'E';
    pub const NEGOTIATE_VERSION: u8 = b'v';
    pub const NOTICE: u8 = b'N';
    pub const PASSWORD: u8 = b'p';
    pub const READY: u8 = b'Z';
}

/// The number that starts the body of an authentication message.
pub mod auth {
    pub const OK: u32 = 0;
    pub const CLEAR_TEXT: u32 = 3;
    pub const MD5: u32 = 5;
    pub const SASL: u32 = 10;
    pub const SASL_CONTINUE: u32 = 11;
    pub const SASL_FINAL: u32 = 12;
}

/// Any message but a client's first, which is an [`Opening`].
#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub tag: u8,
    pub body: Vec<u8>,
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let Some((&[tag, length @ ..], rest)) = bytes.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = (u32::from_be_bytes(length) as usize).checked_sub(4);
        let length = length.filter(|length| *length <= MAX_MESSAGE);
        let length = length.ok_or_else(|| Invalid::new("a message has an impossible length"))?;
        Ok(rest.get(..length).map(|body| (Self { tag, body: body.into() }, HEADER + length)))
    }

    pub fn bytes(&self) -> Vec<u8> {
        [&[self.tag][..], &with_length(&self.body)].concat()
    }

    pub fn authentication(kind: u32, data: &[u8]) -> Self {
        Self { tag: tag::AUTHENTICATION, body: [&kind.to_be_bytes(), data].concat() }
    }

    pub fn as_authentication(&self) -> Option<(u32, &[u8])> {
        split_number(&self.body).filter(|_| self.tag == tag::AUTHENTICATION)
    }

    /// The mechanism and the data of a SASLInitialResponse.
    pub fn as_sasl_start(&self) -> Option<(&[u8], &[u8])> {
        let (mechanism, rest) = split_text(&self.body)?;
        let (length, data) = split_number(rest)?;
        (length as usize == data.len()).then_some((mechanism, data))
    }

    pub fn fatal(sqlstate: &str, message: &str, detail: &str) -> Self {
        let mut body = Vec::new();
        let fields =
            [(b'S', "FATAL"), (b'V', "FATAL"), (b'C', sqlstate), (b'M', message), (b'D', detail)];
        for (field, text) in fields {
            body.put_u8(field);
            put_text(&mut body, text.replace('\0', " ").as_bytes());
        }
        body.put_u8(0);
        Self { tag: tag::ERROR, body }
    }

    /// A field of an ErrorResponse: `C` is its SQLSTATE, and `M` its message.
    pub fn field(&self, name: u8) -> Option<&[u8]> {
        texts(&self.body).find_map(|field| field.strip_prefix(&[name]))
    }
}

/// The strings of a list that an empty one ends.
pub fn texts(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| *byte == 0).take_while(|text| !text.is_empty())
}

/// Follows a stream of messages without keeping any.
#[derive(Default)]
pub struct Boundaries {
    header_read: usize,
    length: u32,
    body_left: usize,
}

impl Boundaries {
    /// Takes the next chunk, and says whether a message ends where it does.
    pub fn ends_message(&mut self, mut chunk: &[u8]) -> bool {
        loop {
            let skipped = self.body_left.min(chunk.len());
            self.body_left -= skipped;
            let Some((&byte, rest)) = chunk[skipped..].split_first() else {
                return self.body_left == 0 && self.header_read == 0;
            };
            // The tag is shifted out again by the four bytes after it.
            self.length = self.length << 8 | u32::from(byte);
            self.header_read = (self.header_read + 1) % HEADER;
            if self.header_read == 0 {
                self.body_left = (self.length as usize).saturating_sub(4);
            }
            chunk = rest;
        }
    }
}

fn split_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(number, rest)| (u32::from_be_bytes(*number), rest))
}

fn split_text(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(0, bytes).map(|end| (&bytes[..end], &bytes[end + 1..]))
}

fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.put_slice(text);
    out.put_u8(0);
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boundaries_are_found_wherever_a_stream_is_cut() {
        let messages = [(b'1', &b""[..]), (b'D', b"Z\0\0\0\x05I"), (b'Z', b"I")];
        let messages = messages.map(|(tag, body)| Message { tag, body: body.into() }.bytes());
        let stream = messages.concat();
        for cut in 0..=stream.len() {
            let mut boundaries = Boundaries::default();
            assert_eq!(boundaries.ends_message(&stream[..cut]), [0, 5, 16, 22].contains(&cut));
            assert!(boundaries.ends_message(&stream[cut..]), "{cut}");
        }
    }

    #[test]
    fn an_error_is_read_back_and_a_bad_length_is_refused() {
        let bytes = Message::fatal("28000", "no\0Cway", "detail").bytes();
        let (error, length) = Message::parse(&bytes).unwrap().unwrap();
        assert_eq!(length, bytes.len());
        assert_eq!(error.field(b'M').unwrap(), b"no Cway");
        assert_eq!(error.field(b'C').unwrap(), b"28000");
        assert!(Message::parse(&bytes[..length - 1]).unwrap().is_none());
        assert!(Message::parse(b"p\0\0\0\x03").is_err() && Message::parse(b"p\0\x01\0\0").is_err());
    }
}
