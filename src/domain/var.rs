//! A session's `vars`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Invalid, serde_as_text};

/// As long as an email address can be, which also fits in a file's name.
pub(super) const MAX_VAR: usize = 254;
const PUNCTUATION: &str = "-_.@+|:=~'";

pub type Vars = BTreeMap<String, VarValue>;

/// A tenant's name or a user's id. It has no separator of paths and no character of a pattern, so it
/// cannot lead into another tenant's data.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VarValue(Arc<str>);

impl VarValue {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VarValue {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > MAX_VAR {
            return Err(Invalid(format!("a variable is at most {MAX_VAR} characters long")));
        }
        if !text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            || !text.chars().all(|c| c.is_ascii_alphanumeric() || PUNCTUATION.contains(c))
        {
            return Err(Invalid(format!(
                "{text:?} must start with a letter, a digit or `_`, and hold only ASCII letters, \
                 digits and {PUNCTUATION}"
            )));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for VarValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(VarValue);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_ids_are_taken_and_paths_and_patterns_are_not() {
        for text in
            ["acme", "o'neil+ci@example.com", "auth0|5f7c", "eu-west-1:9b2e", "_V1St", "QQ=="]
        {
            assert!(text.parse::<VarValue>().is_ok(), "{text}");
        }
        for text in [
            "", "..", ".a", "-a", "a/b", "a\\b", "a*", "{a,b}", "${a}", "a%2f", "a b", "a\n",
            "a#b", "a?b", "é",
        ] {
            assert!(text.parse::<VarValue>().is_err(), "{text:?}");
        }
    }
}
