//! Keeping the tokens that are masked in a response's first bytes, so that placeholders can take their
//! place. Whatever is not kept stays masked.

use std::sync::Arc;

use zeroize::Zeroizing;

use crate::credential::IssuedValue;
use crate::domain::Secret;
use crate::policy::JsonPointer;

/// How far into a body tokens are kept.
pub const ISSUED_WITHIN: usize = 64 << 10;
/// The most tokens of one response, and their length in all.
pub const MAX_ISSUED: usize = 16;
pub const MAX_ISSUED_BYTES: usize = 32 << 10;
/// A shorter text is no token, and would be masked all over later responses.
const MIN_TOKEN: usize = 8;

#[derive(Clone)]
pub struct Capture {
    pointers: Arc<[JsonPointer]>,
    /// Where the current string starts in the body, and its text so far, from its opening quote.
    current: Option<(usize, Zeroizing<Vec<u8>>)>,
    pub values: Vec<IssuedValue>,
}

impl Capture {
    pub fn new(pointers: Arc<[JsonPointer]>) -> Self {
        Self { pointers, current: None, values: Vec::new() }
    }

    /// A string at `place` starts at this offset in the body.
    pub fn open(&mut self, place: &[u8], start: usize) {
        let is_wanted =
            self.values.len() < MAX_ISSUED && self.pointers.iter().any(|it| it.matches(place));
        self.current = is_wanted.then(|| (start, Zeroizing::new(vec![b'"'])));
    }

    pub fn extend(&mut self, text: &[u8], is_closed: bool) {
        self.current.take_if(|(start, kept)| *start + kept.len() + text.len() > ISSUED_WITHIN);
        self.current.iter_mut().for_each(|(_, kept)| kept.extend_from_slice(text));
        let Some((start, mut quoted)) = self.current.take_if(|_| is_closed) else { return };
        let place = start..start + quoted.len() - 1;
        quoted.push(b'"');
        let Ok(token) = serde_json::from_slice::<String>(&quoted).map(Secret::new) else { return };
        let text = token.expose();
        let before: usize = self.values.iter().map(|it| it.token.expose().len()).sum();
        if (MIN_TOKEN..=MAX_ISSUED_BYTES - before).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            self.values.push(IssuedValue { place, token });
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::credential::{ScrubStream, Scrubber};

    const KEY: &str = "ghp_Zq7wK2mVd9XbR4tLc8NfJ3hYp6GsA1uE";

    /// The tokens, and the body with `@` in their places.
    fn captured(text: &str, size: usize) -> (Vec<String>, String) {
        let mut scrub = ScrubStream::default();
        scrub.add(Arc::new(Scrubber::new(&[Secret::new(KEY)])));
        scrub.add_fields(["/**/token".parse().unwrap()].into());
        scrub.capture(["/token", "/all/*/token"].map(|it| it.parse().unwrap()).into());
        let chunks = text.as_bytes().chunks(size).map(Bytes::copy_from_slice);
        let mut passed: Vec<u8> = chunks.flat_map(|chunk| scrub.push(chunk, false)).collect();
        passed.extend(scrub.push(Bytes::new(), true));
        let values = scrub.take_captured();
        values.iter().for_each(|it| passed[it.place.clone()].fill(b'@'));
        let tokens = values.iter().map(|it| it.token.expose().to_owned());
        (tokens.collect(), String::from_utf8(passed).unwrap())
    }

    #[test]
    fn a_token_is_kept_at_every_cut_and_what_is_no_token_stays_masked() {
        for (text, token, expected) in [
            (r#"{"token":"ab\/cdefgh"}"#, "ab/cdefgh", r#"{"token":"@@@@@@@@@@"}"#),
            (r#"{"a":{"token":"abcdefgh"}}"#, "", r#"{"a":{"token":"********"}}"#),
            (r#"{"token":"short"}"#, "", r#"{"token":"*****"}"#),
            (r#"{"token":"abcd\r\nefgh"}"#, "", r#"{"token":"************"}"#),
            (r#"{"token":"abcdefgh\x"}"#, "", r#"{"token":"**********"}"#),
            (r#"{"token":"abcdefgh"#, "", r#"{"token":"********"#),
        ] {
            for size in 1..=text.len() {
                let (tokens, passed) = captured(text, size);
                assert_eq!((&*tokens.concat(), &*passed), (token, expected), "{size}");
            }
        }
    }

    #[test]
    fn a_token_that_is_the_services_own_secret_is_kept_whole() {
        for size in [1, 20, 100] {
            assert_eq!(captured(&format!(r#"{{"token":"{KEY}"}}"#), size).0, [KEY]);
        }
    }

    #[test]
    fn places_count_from_the_bodys_start_when_it_has_several_messages() {
        let mut scrub = ScrubStream::default();
        scrub.add_fields(["/token".parse().unwrap()].into());
        scrub.capture(["/token".parse().unwrap()].into());
        for _ in 0..2 {
            scrub.push(Bytes::from_static(br#"{"token":"abcdefgh"}"#), true);
        }
        let places = scrub.take_captured().into_iter().map(|it| it.place);
        assert_eq!(Vec::from_iter(places), [10..18, 30..38]);
    }

    #[test]
    fn what_is_kept_is_bounded() {
        let list = |count, length| {
            let items = vec![serde_json::json!({ "token": "x".repeat(length) }); count];
            captured(&serde_json::json!({ "all": items }).to_string(), 1000)
        };
        for (count, length, kept) in [(100, 8, MAX_ISSUED), (5, 10 << 10, 3), (1, 1 << 20, 0)] {
            let (tokens, passed) = list(count, length);
            assert_eq!((tokens.len(), passed.contains('x')), (kept, false));
        }
        let late = format!(r#"{}{{"token":"abcdefgh"}}"#, " ".repeat(ISSUED_WITHIN));
        assert!(captured(&late, usize::MAX).0.is_empty());
    }
}
