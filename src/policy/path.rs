//! Paths, and patterns over them.
//!
//! Servers differ in how they read a path, and Postern passes it on unchanged. So a grant must
//! match every reading, a denial any, and a spelling with too many readings is refused.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::segment::{PathName, starred};
use super::{glob, variables};
use crate::domain::Invalid;

/// Stands for an encoded slash in a decoded path. Nothing else there is `%` and two hex digits.
const ENCODED_SLASH: &str = "%2f";

/// Stands for `%2A` in a pattern, which is a star that matches only itself.
const LITERAL_STAR: &str = "\u{ffff}";

/// A request's path, decoded, without a final slash. The root is empty.
#[derive(Debug, Clone)]
pub struct Path<'a> {
    /// An encoded slash is data.
    whole: Cow<'a, str>,
    /// An encoded slash is a separator. `None` if there is none.
    split: Option<String>,
}

/// What makes a path ambiguous.
pub type Ambiguity = &'static str;

impl<'a> Path<'a> {
    pub fn read(sent: &'a str) -> Result<Self, Ambiguity> {
        if !sent.starts_with('/') {
            return Err("no leading slash");
        }
        if sent.bytes().any(|b| b == b';' || b == b'#') {
            return Err("a `;` or `#`");
        }
        let whole = decode(sent.strip_suffix('/').unwrap_or(sent))?;
        let split = whole.contains(ENCODED_SLASH).then(|| whole.replace(ENCODED_SLASH, "/"));
        let path = Self { whole, split };
        if path.split().contains(|c: char| c == '\\' || c.is_control()) {
            return Err("a backslash or a control character");
        }
        if path.split().split('/').skip(1).any(|segment| core(segment).is_empty()) {
            return Err("an empty, `.` or `..` segment");
        }
        Ok(path)
    }

    pub fn whole(&self) -> &str {
        &self.whole
    }

    pub fn split(&self) -> &str {
        self.split.as_deref().unwrap_or(&self.whole)
    }

    /// The path as the most forgiving server reads it.
    pub fn folded(&self) -> Path<'_> {
        Path { whole: fold(&self.whole), split: self.split.as_deref().map(|s| fold(s).into()) }
    }

    fn with_literal_stars(&self) -> Path<'static> {
        let mark = |text: &str| text.replace('*', LITERAL_STAR);
        Path { whole: mark(&self.whole).into(), split: self.split.as_deref().map(mark) }
    }

    /// Its readings: one, or two if it has an encoded slash.
    pub fn readings(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.whole()).chain(self.split.as_deref())
    }
}

/// The first segments of a path, as far as they read the same everywhere and mean only themselves
/// in a rule. Empty for a path that no pattern would grant.
pub fn plain_start(sent: &str) -> &str {
    let is_plain = |segment: &&str| {
        !segment.is_empty()
            && !segment.starts_with(':')
            && segment.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.~@+=:".contains(&b))
    };
    let segments = sent.split('/').skip(1).take_while(is_plain);
    let end = segments.map(|segment| segment.len() + 1).sum();
    if Path::read(sent).is_ok() { &sent[..end] } else { "" }
}

fn decode(path: &str) -> Result<Cow<'_, str>, Ambiguity> {
    if !path.contains('%') {
        return Ok(path.into());
    }
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let segments = path.split('/').map(|segment| {
        if !segment.split('%').skip(1).all(is_escape) {
            return Err("a `%` that starts no escape");
        }
        let text =
            percent_decode_str(segment).decode_utf8().map_err(|_| "escapes that are not UTF-8")?;
        if text.split('%').skip(1).any(is_escape) {
            return Err("an escape inside an escape");
        }
        Ok(text.replace('/', ENCODED_SLASH))
    });
    Ok(segments.collect::<Result<Vec<_>, _>>()?.join("/").into())
}

/// A segment without what some servers drop: parameters, and final dots and spaces.
fn core(segment: &str) -> &str {
    let end = segment.bytes().position(|b| matches!(b, b';' | b'?' | b'#'));
    segment[..end.unwrap_or(segment.len())].trim_end_matches(['.', ' '])
}

fn fold(path: &str) -> Cow<'_, str> {
    let is_lower = path.bytes().all(|b| b.is_ascii() && !b.is_ascii_uppercase());
    if is_lower && path.split('/').all(|segment| core(segment) == segment) {
        return path.into();
    }
    // Through upper case, so that `ſ` and the Kelvin sign become `s` and `k`.
    path.split('/').map(core).collect::<Vec<_>>().join("/").to_uppercase().to_lowercase().into()
}

/// `*` and `{name}` stay inside a segment, `{name+}` is one or more, and `**` is any number.
///
/// `${name}` matches as `{name}` does, until [`Self::filled`] has put a session's value there.
#[derive(Debug, Clone)]
pub struct PathPattern {
    typed: Box<str>,
    /// With names turned into stars.
    exact: Path<'static>,
    folded: Path<'static>,
    has_literal_star: bool,
    has_variables: bool,
}

impl PathPattern {
    /// Whether every server would read the path as matching.
    pub(super) fn matches(&self, path: &Path<'_>) -> bool {
        let marked = self.has_literal_star.then(|| path.with_literal_stars());
        let path = marked.as_ref().unwrap_or(path);
        glob::matches_parts(self.exact.whole(), path.whole(), '/')
            && (path.split.as_ref())
                .is_none_or(|split| glob::matches_parts(self.exact.split(), split, '/'))
    }

    /// Whether some server might. `folded` comes from [`Path::folded`].
    pub(super) fn might_match(&self, folded: &Path<'_>) -> bool {
        let marked = self.has_literal_star.then(|| folded.with_literal_stars());
        let folded = marked.as_ref().unwrap_or(folded);
        let matches = |own| folded.readings().any(|path| glob::matches_parts(own, path, '/'));
        self.folded.readings().any(matches)
    }

    /// The whole segments before the first wildcard, folded. Every match starts with them.
    pub(super) fn stem(&self) -> &str {
        let pattern = self.folded.split();
        let star = pattern.find('*').into_iter().chain(pattern.find(LITERAL_STAR)).min();
        let wildcard = star.and_then(|star| pattern[..star].rfind('/'));
        &pattern[..wildcard.unwrap_or(pattern.len())]
    }

    /// How many of its characters are not wildcards.
    pub(super) fn literal_len(&self) -> usize {
        self.exact.whole().bytes().filter(|b| !matches!(b, b'*' | b'/')).count()
    }

    pub fn as_str(&self) -> &str {
        &self.typed
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = &str> {
        let names = PathName::all_in(if self.has_variables { &self.typed } else { "" });
        names.filter_map(|name| if let PathName::Variable(name) = name { Some(name) } else { None })
    }

    /// `None` if a variable has no value.
    pub(super) fn filled<'a>(&self, value: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        let literal =
            |name: &str| Some(utf8_percent_encode(value(name)?, NON_ALPHANUMERIC).to_string());
        variables::fill(&self.typed, literal)?.parse().ok()
    }

    /// Whether it matches every path that `other` does. False if unsure.
    pub(super) fn covers(&self, other: &Self) -> bool {
        if self.has_variables {
            let below = self.typed.strip_suffix("**");
            return self.typed == other.typed
                || below.is_some_and(|it| other.typed.starts_with(it));
        }
        glob::covers_path(self.exact.whole(), other.exact.whole())
            && glob::covers_path(self.exact.split(), other.exact.split())
    }

    /// Whether `{name}` or `{name+}` is a whole segment, at a fixed distance from the start.
    pub fn captures(&self, name: &str) -> bool {
        self.place_of(name).is_some()
    }

    /// What stands for a name in a path that matches.
    pub(super) fn capture<'p>(&self, name: &str, path: &'p Path<'_>) -> Option<&'p str> {
        let (place, is_rest) = self.place_of(name)?;
        let rest = path.split().splitn(place + 1, '/').nth(place)?;
        if is_rest { Some(rest) } else { rest.split('/').next() }
    }

    fn place_of(&self, name: &str) -> Option<(usize, bool)> {
        let mut segments = self.typed.split('/').enumerate().peekable();
        while let Some((place, segment)) = segments.next() {
            let braced = segment.strip_prefix('$').unwrap_or(segment).strip_prefix('{');
            let inner = braced.and_then(|rest| rest.strip_prefix(name));
            match inner {
                Some("}") => return Some((place, false)),
                Some("+}") if segments.peek().is_none() => return Some((place, true)),
                _ if segment == "**" || segment.ends_with("+}") => break,
                _ => {}
            }
        }
        None
    }
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |why: &str| Invalid(format!("{text:?} is not a path pattern: {why}"));
        if text.contains('?') {
            return Err(invalid("it cannot hold a query"));
        }
        let segments = text.split('/').map(|segment| starred(segment).map_err(invalid));
        let stars = segments.collect::<Result<Vec<_>, _>>()?.join("/");
        let stars = stars.replace("%2a", LITERAL_STAR).replace("%2A", LITERAL_STAR);
        let path = Path::read(&stars).map_err(|why| invalid(&format!("it has {why}")))?;
        let owned = |path: &Path<'_>| Path {
            whole: path.whole().to_owned().into(),
            split: path.split.clone(),
        };
        let has_literal_star = path.whole().contains(LITERAL_STAR);
        Ok(Self {
            typed: text.into(),
            folded: owned(&path.folded()),
            exact: owned(&path),
            has_literal_star,
            has_variables: text.contains("${"),
        })
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.typed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn surely(pattern: &str, path: &str) -> bool {
        pattern.parse::<PathPattern>().unwrap().matches(&Path::read(path).unwrap())
    }

    fn maybe(pattern: &str, path: &str) -> bool {
        pattern.parse::<PathPattern>().unwrap().might_match(&Path::read(path).unwrap().folded())
    }

    #[test]
    fn ambiguous_spellings_are_not_read() {
        let spellings = "/ok/../no /ok/%2e%2E/no /ok/.%2e/no /ok/..%2fno /ok%2f..%2fno /ok/./x //no /ok//no \
            /ok// /ok/..;/no /ok/..%3b/no /ok;x /ok\\..\\no /ok/%5c /ok/%252e%252e/no /ok/%00 /ok/%0a \
            /ok/%c0%ae%c0%ae/no /ok/%u002e /ok/% /ok/..%20/no /ok/.../no /ok/.. * /ok#x";
        for path in spellings.split_whitespace() {
            assert!(Path::read(path).is_err(), "{path}");
        }
        for path in ["/", "/a/", "/.well-known/a..b", "/@scope%2fname", "/50%25", "/caf%C3%A9"] {
            assert!(Path::read(path).is_ok(), "{path}");
        }
    }

    #[test]
    fn a_grant_matches_every_reading() {
        assert!(surely("/a/{id}", "/%61/7/"));
        assert!(surely("/a/**", "/a") && surely("/**", "/") && surely("/", "/"));
        assert!(surely("/m/{model}:run", "/m/x%3Arun"));
        assert!(surely("/m/{arn+}/run", "/m/a%2Fb/run"));
        assert!(surely("/p/a%2Fb/**", "/p/a%2fb/c"));
        for path in ["/a", "/a/", "/a/7/8", "/a/7%2f8", "/A/7", "/a%2f7"] {
            assert!(!surely("/a/{id}", path), "{path}");
        }
    }

    #[test]
    fn a_denial_matches_any_reading() {
        for path in ["/ADMIN/x", "/admin%2Fx", "/%61dmin", "/admin./x", "/admin%20", "/admin%3Bv/x"]
        {
            assert!(maybe("/Admin/**", path), "{path}");
        }
        assert!(maybe("/a/*/x", "/a/b%2Fc/x"));
        assert!(!maybe("/admin/**", "/administrator"));
    }

    #[test]
    fn an_encoded_star_matches_only_a_star() {
        assert!(
            surely("/a/%2A/*", "/a/*/b") && surely("/%2a%2a", "/*%2A") && maybe("/A%2A", "/a*")
        );
        assert!(!surely("/a/%2A", "/a/b") && !surely("/%2a%2a", "/a/b") && !maybe("/a%2A", "/ab"));
    }

    #[test]
    fn names_capture_their_segments() {
        let pattern: PathPattern = "/repos/{owner}/refs/{ref+}".parse().unwrap();
        let path = Path::read("/repos/acme/refs/heads%2Fa/b").unwrap();
        assert_eq!(pattern.capture("owner", &path), Some("acme"));
        assert_eq!(pattern.capture("ref", &path), Some("heads/a/b"));
        assert_eq!(pattern.capture("own", &path), None);
    }
}
