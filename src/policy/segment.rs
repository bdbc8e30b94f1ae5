//! What can stand in one segment of a path pattern: stars, `{wildcards}` and `${variables}`.

use std::borrow::Cow;

/// A name in braces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathName<'a> {
    /// `{name}` or `{name+}`, which stands for anything.
    Wildcard(&'a str),
    /// `${name}`, which stands for the session's variable.
    Variable(&'a str),
}

impl<'a> PathName<'a> {
    pub fn all_in(text: &'a str) -> impl Iterator<Item = Self> {
        text.match_indices('{').filter_map(|(at, _)| {
            let (name, _) = text[at + 1..].split_once('}')?;
            Some(match text[..at].ends_with('$') {
                true => Self::Variable(name),
                false => Self::Wildcard(name.trim_end_matches('+')),
            })
        })
    }
}

/// The segment with a star for each name.
pub(super) fn starred(segment: &str) -> Result<Cow<'_, str>, &'static str> {
    if segment != "**" && segment.contains("**") {
        return Err("`**` must be a whole segment, as in /docs/**");
    }
    check_syntax(segment)?;
    if !segment.contains(['{', '}']) {
        return Ok(segment.into());
    }
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    if segment.strip_prefix('{').and_then(|rest| rest.strip_suffix("+}")).is_some_and(is_name) {
        return Ok("*/**".into());
    }
    let segment = segment.replace("${", "{");
    let braces: String = segment.matches(['{', '}']).collect();
    let parts: Vec<&str> = segment.split(['{', '}']).collect();
    let stars = parts.iter().step_by(2).copied().collect::<Vec<_>>().join("*");
    let named = parts.iter().skip(1).step_by(2).all(|name| is_name(name));
    if braces != "{}".repeat(braces.len() / 2) || !named || stars.contains("**") {
        return Err("braces go round one name, as in {id}, or {path+} for several segments");
    }
    Ok(stars.into())
}

/// The patterns of other tools would match only themselves, and so a denial would deny nothing.
fn check_syntax(segment: &str) -> Result<(), &'static str> {
    if segment.starts_with(':') || segment.contains('<') {
        return Err("write {name} for any one segment, or %3A and %3C for `:` and `<` themselves");
    }
    if segment.contains(['|', '[', '^']) || segment.ends_with('$') || segment == ".*" {
        return Err(
            "a rule is no regular expression: write one for each path, with `*` and `**`, \
             and percent-encode a character that stands for itself",
        );
    }
    Ok(())
}
