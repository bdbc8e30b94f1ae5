//! Names of sessions, pools and requests.

use std::borrow::Borrow;
use std::cell::Cell;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Invalid, serde_as_text};

pub(super) const MAX_SEGMENT: usize = 128;

/// Text that is safe as one segment of a file path, a URL or an object key.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Segment(Arc<str>);

pub type SessionId = Segment;

impl Segment {
    pub fn random(prefix: &str) -> Self {
        Self(format!("{prefix}{}", hex::encode(random_bytes::<10>())).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Segment {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let safe = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'.');
        if text.len() > MAX_SEGMENT {
            return Err(Invalid(format!("a name is at most {MAX_SEGMENT} characters long")));
        }
        if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) || !text.bytes().all(safe) {
            return Err(Invalid(format!(
                "{text:?} must start with a letter or digit and hold only letters, digits, `-`, `_` and `.`"
            )));
        }
        Ok(Self(text.into()))
    }
}

impl Borrow<str> for Segment {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Names one request in its refusal, its audit line and its ledger entry. Unique across a fleet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u128);

impl RequestId {
    /// Each thread counts up from a random start, which spares a draw for every request.
    pub fn fresh() -> Self {
        thread_local!(static NEXT: Cell<u128> = Cell::new(u128::from_be_bytes(random_bytes())));
        Self(NEXT.replace(NEXT.get().wrapping_add(1)))
    }

    pub fn digits(self) -> [u8; 32] {
        let mut digits = [0; 32];
        hex::encode_to_slice(self.0.to_be_bytes(), &mut digits).expect("two digits a byte");
        digits
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.digits()))
    }
}

impl FromStr for RequestId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        u128::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| Invalid(format!("{text:?} is not a request id")))
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system's random source works");
    bytes
}

serde_as_text!(Segment);
serde_as_text!(RequestId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_cannot_leave_its_folder() {
        assert!("run-7.a_b".parse::<Segment>().is_ok());
        for text in ["", ".", "..", "a/b", "a\\b", "a b", "a%2f", "-x", "a#b", "é"] {
            assert!(text.parse::<Segment>().is_err(), "{text:?}");
        }
    }
}
