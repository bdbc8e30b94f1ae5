//! The methods at the front of a rule.

use std::fmt;

use http::Method;

use crate::domain::Invalid;

const METHODS: &[&str] = &[
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
    "PURGE",
    "LIST",
];

/// A set of methods, as bits in the order of [`METHODS`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Methods(u32);

impl Methods {
    pub const ANY: Self = Self(u32::MAX);

    /// Takes the methods, if any, off the front of a rule.
    pub(super) fn split_off(text: &str) -> Result<(Self, &str), Invalid> {
        let text = text.trim();
        let Some((names, target)) = text.rsplit_once(char::is_whitespace) else {
            return Ok((Self::ANY, text));
        };
        let mut methods = Self(0);
        let names = names.split(|c: char| c == ',' || c == '|' || c.is_whitespace());
        for name in names.filter(|name| !name.is_empty()) {
            methods.0 |= match (name, METHODS.iter().position(|m| m.eq_ignore_ascii_case(name))) {
                ("*", _) => Self::ANY.0,
                (_, Some(bit)) => 1 << bit,
                _ if name.contains(['.', '/', '@']) => {
                    return Err(Invalid::new(
                        "each rule is a string of its own, as in [\"a.example\", \"GET b.example\"]",
                    ));
                }
                _ => {
                    return Err(Invalid(format!(
                        "{name:?} is not a method such as GET, POST or DELETE"
                    )));
                }
            };
        }
        Ok((if methods.0 == 0 { Self::ANY } else { methods }, target))
    }

    pub(super) fn is_name(text: &str) -> bool {
        text.split([',', '|']).all(|name| METHODS.contains(&name))
    }

    pub fn is_any(self) -> bool {
        self == Self::ANY
    }

    pub fn contains(self, method: &Method) -> bool {
        self.is_any() || self.names().any(|name| name == method.as_str())
    }

    /// Some servers take `delete` for `DELETE`.
    pub(super) fn might_contain(self, method: &Method) -> bool {
        self.is_any() || self.names().any(|name| name.eq_ignore_ascii_case(method.as_str()))
    }

    /// The least set that a rule for this method would have. GET and HEAD go together.
    pub fn like(method: &Method) -> Self {
        match METHODS.iter().position(|name| *name == method.as_str()) {
            Some(0 | 1) => Self(0b11),
            Some(bit) => Self(1 << bit),
            None => Self::ANY,
        }
    }

    #[must_use]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn names(self) -> impl Iterator<Item = &'static str> {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let name = METHODS.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(*name)
        })
    }
}

/// As in a rule: empty for any method.
impl fmt::Display for Methods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names().filter(|_| !self.is_any()).collect::<Vec<_>>().join(","))
    }
}
