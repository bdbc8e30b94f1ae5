//! The placeholder of a token that a service issues. It is the token itself, encrypted for one session
//! and one service, so every node can read it and nothing is stored.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::seal::Cipher;
use crate::domain::Secret;

const PREFIX: &str = "pti_";

/// A token in a response.
#[derive(Clone)]
pub struct IssuedValue {
    /// Where the body has it, between its quotes.
    pub place: Range<usize>,
    pub token: Secret,
}

/// The key of one session's placeholders for one service.
pub struct IssuedKey(Cipher);

impl IssuedKey {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(Cipher::new(key))
    }

    /// Whether a credential looks like such a placeholder. Nothing is verified.
    pub fn is_claimed(credential: &[u8]) -> bool {
        credential.starts_with(PREFIX.as_bytes())
    }

    /// It needs no escaping in JSON, a URL, a header or a shell.
    pub fn placeholder(&self, token: &Secret) -> String {
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(self.0.encrypt(token, PREFIX)))
    }

    /// `None` unless this key made the placeholder.
    pub fn token(&self, placeholder: &[u8]) -> Option<Secret> {
        let text = placeholder.strip_prefix(PREFIX.as_bytes())?;
        self.0.decrypt(URL_SAFE_NO_PAD.decode(text).ok()?, PREFIX)
    }

    /// The start of a body, with a placeholder in the place of each value that it holds whole.
    pub fn with_placeholders(&self, masked: &[u8], values: &[IssuedValue]) -> Vec<u8> {
        let (mut text, mut done) = (Vec::new(), 0);
        for IssuedValue { place, token } in values.iter().filter(|it| it.place.end <= masked.len())
        {
            text.extend_from_slice(&masked[done..place.start]);
            text.extend(self.placeholder(token).bytes());
            done = place.end;
        }
        text.extend_from_slice(&masked[done..]);
        text
    }
}

#[cfg(test)]
mod tests {
    use crate::credential::TokenKey;
    use crate::domain::{Secret, Seed, SessionRecord};

    #[test]
    fn a_placeholder_opens_only_whole_and_for_its_session_and_service() {
        let (fleet, session) = (TokenKey::new(&Secret::new("key")), SessionRecord::plain("a"));
        let placeholder = fleet.issued_key(&session, "hub").placeholder(&Secret::new("hunter22"));
        let open = |key: &TokenKey, session: &SessionRecord, service: &str, text: &str| {
            key.issued_key(session, service).token(text.as_bytes()).map(|it| it.expose().to_owned())
        };
        assert_eq!(open(&fleet, &session, "hub", &placeholder).unwrap(), "hunter22");

        let same_id = SessionRecord { seed: Seed(session.seed.0.map(|it| !it)), ..session.clone() };
        assert_eq!(open(&fleet, &same_id, "hub", &placeholder), None);
        assert_eq!(open(&fleet, &session, "ghcr", &placeholder), None);
        let other_fleet = TokenKey::new(&Secret::new("other"));
        assert_eq!(open(&other_fleet, &session, "hub", &placeholder), None);
        for at in 0..placeholder.len() {
            let (before, after) = (&placeholder[..at], &placeholder[at + 1..]);
            let other = if &placeholder[at..=at] == "A" { 'Q' } else { 'A' };
            for damaged in [before.to_owned(), format!("{before}{other}{after}")] {
                assert_eq!(open(&fleet, &session, "hub", &damaged), None);
            }
        }
    }
}
