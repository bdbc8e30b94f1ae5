//! A credential that travels in a request's path, as in Telegram's `/botTOKEN/getMe`.

use std::ops::Range;
use std::str::FromStr;

use super::Invalid;

/// What rules, refusals and records have in a credential's place.
const REDACTED: &str = "REDACTED";

/// The credential is the rest of the segment in which `prefix` ends.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PathPlace {
    prefix: String,
}

impl PathPlace {
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Where the credential is, under any spelling of the prefix that a server might accept.
    pub fn find(&self, path: &str) -> Option<Range<usize>> {
        let mut sent = decoded(path, 0).peekable();
        for wanted in self.prefix.bytes() {
            sent.next().filter(|(_, byte)| byte.eq_ignore_ascii_case(&wanted))?;
            while wanted == b'/' && sent.next_if(|(_, byte)| *byte == b'/').is_some() {}
        }
        let start = sent.peek()?.0;
        let end = sent.find(|(_, byte)| *byte == b'/').map_or(path.len(), |(at, _)| at);
        Some(start..end).filter(|span| !span.is_empty())
    }

    /// `None` if the path holds no credential. Whatever makes a path ambiguous, such as `..` or `;`,
    /// stays in it, so that it is still refused.
    pub fn redacted(&self, path: &str) -> Option<String> {
        let Range { start, end } = self.find(path)?;
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\\%;?#".contains(&byte);
        let odd = decoded(&path[..end], start).find(|(_, byte)| !is_plain(*byte));
        let end = odd.map_or(end, |(at, _)| at);
        let is_credential = decoded(&path[..end], start).any(|(_, byte)| byte != b'.');
        is_credential.then(|| format!("{}{REDACTED}{}", &path[..start], &path[end..]))
    }
}

/// Each byte of a path from `at` on, and where its spelling starts.
fn decoded(path: &str, mut at: usize) -> impl Iterator<Item = (usize, u8)> {
    std::iter::from_fn(move || {
        let (start, mut byte) = (at, [*path.as_bytes().get(at)?]);
        let digits = path.as_bytes().get(at + 1..at + 3).filter(|_| byte == *b"%");
        let mut escaped = [0];
        at += 1;
        if digits.is_some_and(|digits| hex::decode_to_slice(digits, &mut escaped).is_ok()) {
            (byte, at) = (escaped, at + 2);
        }
        Some((start, byte[0]))
    })
}

impl FromStr for PathPlace {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = |prefix: &&str| {
            prefix.starts_with('/')
                && !prefix.contains("//")
                && prefix.bytes().all(|b| b.is_ascii_alphanumeric() || b"/-_.~:@=".contains(&b))
        };
        let prefix = text.strip_suffix('/').unwrap_or(text).strip_suffix("{}").filter(is_plain);
        prefix.map(|prefix| Self { prefix: prefix.into() }).ok_or_else(|| {
            Invalid::new(
                "write the path from its start, with no wildcard, up to the credential that ends a segment, as in \"/bot{}/\" or \"/v2/{}\"",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_credential_is_redacted_in_any_spelling() {
        let place: PathPlace = "/file/bot{}/".parse().unwrap();
        for (path, expected) in [
            ("/file/bot1:a-B/x/bot2", Some("/file/botREDACTED/x/bot2")),
            ("/file/bot1%3Aa", Some("/file/botREDACTED")),
            ("//FILE%2f%62ot1%2Fx", Some("//FILE%2f%62otREDACTED%2Fx")),
            ("/file/bot1;a/x", Some("/file/botREDACTED;a/x")),
            ("/file/bot1%252e/é", Some("/file/botREDACTED%252e/é")),
            ("/file/bot.%2e/x", None),
            ("/file/bot/x", None),
            ("/a/file/bot1", None),
        ] {
            assert_eq!(place.redacted(path).as_deref(), expected, "{path}");
        }
        for text in ["/bot{}/getMe", "/*/{}", "/bot", "/{}{}", "/a//{}"] {
            assert!(text.parse::<PathPlace>().is_err(), "{text}");
        }
    }
}
