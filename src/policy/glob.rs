//! Wildcards. They are matched directly, so that 100,000 of them need no compiling.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::{Operation, Service};
use crate::domain::Invalid;

/// `*` stands for any run of characters.
pub fn matches(pattern: &str, text: &str) -> bool {
    wildcard(pattern.bytes(), text.bytes(), |byte| byte == b'*', |a, b| a == b)
}

/// Compares part by part: `*` stays inside one part, and `**` stands for any number of them.
pub fn matches_parts(pattern: &str, text: &str, separator: char) -> bool {
    if !pattern.as_bytes().contains(&b'*') {
        return pattern == text;
    }
    // For parts this short, a closure is quicker than the search that a `char` sets up.
    let is_separator = |c| c == separator;
    let (pattern, text) = (pattern.split(is_separator), text.split(is_separator));
    wildcard(pattern, text, |part| part == "**", |a, b| a == b || (!b.is_empty() && matches(a, b)))
}

/// For a repository or a ref.
pub fn matches_path(pattern: &str, text: &str) -> bool {
    matches_parts(pattern, text, '/')
}

/// Whether one of the patterns matches, and none of those that start with `!`.
///
/// Like a denial, an exclusion covers any spelling that a server might take for the name.
pub fn is_listed(patterns: &[String], name: &str, matches: impl Fn(&str, &str) -> bool) -> bool {
    let excludes = |pattern: &str| {
        let folded = percent_decode_str(name).decode_utf8_lossy().to_lowercase();
        matches(&pattern.to_lowercase(), &folded) || matches(pattern, name)
    };
    patterns.iter().any(|pattern| !pattern.starts_with('!') && matches(pattern, name))
        && !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(excludes)
}

/// Whether `everything` is among the patterns, and nothing is excluded.
pub fn lists_all(patterns: &[String], everything: &str) -> bool {
    patterns.iter().any(|it| it == everything) && !patterns.iter().any(|it| it.starts_with('!'))
}

/// Whether `outer` matches every path that the pattern `inner` does. False if unsure.
pub fn covers_path(outer: &str, inner: &str) -> bool {
    // A star in `inner` is taken for a character, which only a star matches.
    let agree = |a: &str, b: &str| a == b || (!b.is_empty() && b != "**" && matches(a, b));
    wildcard(outer.split('/'), inner.split('/'), |part| part == "**", agree)
}

/// Whether the patterns list what the pattern `inner` matches. An exclusion counts only if it takes
/// all of that, as it applies to each request anyway.
pub fn lists_each(patterns: &[String], inner: &str) -> bool {
    is_listed(patterns, inner, covers_path)
}

/// Only the last star is ever gone back to, so the cost is at most the product of the lengths.
fn wildcard<T: Copy, I: Iterator<Item = T> + Clone>(
    mut pattern: I,
    mut text: I,
    is_star: impl Fn(T) -> bool,
    agree: impl Fn(T, T) -> bool,
) -> bool {
    let mut after_star: Option<(I, I)> = None;
    loop {
        let wanted = pattern.next();
        if wanted.is_some_and(&is_star) {
            after_star = Some((pattern.clone(), text.clone()));
            continue;
        }
        match (wanted, text.next()) {
            (None, None) => return true,
            (Some(wanted), Some(found)) if agree(wanted, found) => {}
            _ => {
                let Some((rest, swallowed)) = &mut after_star else { return false };
                if swallowed.next().is_none() {
                    return false;
                }
                (pattern, text) = (rest.clone(), swallowed.clone());
            }
        }
    }
}

/// Names of models, tools or mutations, in which `*` stands for any run of characters.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
pub struct Globs(pub Vec<String>);

impl Globs {
    pub fn contains(&self, name: &str) -> bool {
        is_listed(&self.0, name, matches)
    }

    pub(super) fn first_missing<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        names.iter().find(|name| !self.contains(name))
    }
}

/// `service.operation`, or a bare `service` for its everyday operations.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceGlob {
    pub service: String,
    pub operation: Option<String>,
}

impl ServiceGlob {
    pub fn matches(&self, service: &Service, operation: &Operation) -> bool {
        self.matches_service(service)
            && match &self.operation {
                Some(pattern) => {
                    matches(pattern, &operation.name)
                        || operation.graphql_form_of().is_some_and(|name| matches(pattern, name))
                }
                None => operation.everyday,
            }
    }

    pub fn matches_service(&self, service: &Service) -> bool {
        matches(&self.service, &service.name)
    }

    /// Whether it spells the operation out, with no wildcard.
    pub fn names(&self, operation: &Operation) -> bool {
        self.operation.as_deref() == Some(&*operation.name)
    }

    /// Whether it spells out the operation, or the one that this is the GraphQL form of.
    pub fn names_any_form(&self, operation: &Operation) -> bool {
        self.names(operation)
            || operation.graphql_form_of().is_some_and(|it| self.operation.as_deref() == Some(it))
    }
}

impl FromStr for ServiceGlob {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (service, operation) = match text.split_once('.') {
            Some((service, operation)) => (service.trim(), Some(operation.trim())),
            None => (text.trim(), None),
        };
        let is_glob = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.*".contains(&b))
        };
        if !is_glob(service) || !operation.is_none_or(is_glob) {
            return Err(Invalid(format!(
                "{text:?} is not a service or its operations, such as \"crm\", \"crm.getContact\" or \"crm.get*\""
            )));
        }
        Ok(Self { service: service.to_ascii_lowercase(), operation: operation.map(str::to_owned) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_takes_any_run() {
        for (pattern, text) in [("*", ""), ("a*", "a"), ("a*c", "abcbc"), ("*b*", "a/b/c")] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("", "a"), ("a*c", "abcb"), ("a", "A"), ("a?", "ab")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn only_two_stars_cross_a_separator() {
        assert!(matches_parts("a/*/c", "a/b/c", '/'));
        assert!(!matches_parts("a/*", "a/b/c", '/'));
        assert!(!matches_parts("a/*", "a/", '/'));
        assert!(matches_parts("a/**", "a", '/'));
        assert!(matches_parts("**/x/**", "a/b/x/c", '/'));
        assert!(!matches_parts("**/x/**", "a/bx/c", '/'));
    }
}
