//! Places in a JSON document.

use std::str::FromStr;

use super::glob;
use crate::domain::Invalid;

/// A JSON pointer (RFC 6901), in which `*` stands for any one key or index, and `**` for any number.
#[derive(Debug, Clone, PartialEq)]
pub struct JsonPointer {
    text: Box<str>,
    /// Where the text after the last wildcard starts.
    ending: usize,
}

impl JsonPointer {
    /// `place` is a pointer without wildcards.
    pub fn matches(&self, place: &[u8]) -> bool {
        place.ends_with(self.text[self.ending..].as_bytes())
            && glob::matches_parts(&self.text, &String::from_utf8_lossy(place), '/')
    }

    /// The keys that it spells out.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.text.split('/').filter(|name| !name.is_empty() && !name.contains('*'))
    }
}

impl FromStr for JsonPointer {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !text.starts_with('/') || text.split('/').skip(1).any(str::is_empty) {
            return Err(Invalid::new(
                "write a field as \"/token\" or \"/items/*/token\", or \"/**/token\" at any depth",
            ));
        }
        Ok(Self { text: text.into(), ending: text.rfind('*').map_or(0, |star| star + 1) })
    }
}
