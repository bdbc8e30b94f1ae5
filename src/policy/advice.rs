//! The narrowest rule that lets one request through.
//!
//! A sandbox chose the request, and somebody will paste the rule into a config or a shell. So all
//! that is special to TOML, a shell or a path pattern is percent-encoded.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::path::Path;
use super::{Facts, Methods, Ports};
use crate::domain::Origin;

/// A longer path is truncated after a whole segment, and ends in `/**`.
const MAX_PATH: usize = 300;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'@')
    .remove(b'+')
    .remove(b'=')
    .remove(b':');

/// An entry for `allow`. No rule names only the root, or a path that servers read differently, so
/// for those it has the method and the host alone.
pub fn suggest_rule(facts: &Facts) -> String {
    let path = pattern(facts).unwrap_or_default();
    format!("{} {}{path}", method(facts), site_in_rule(&facts.origin))
}

/// A `request` for an operation. `None` if no pattern matches its path.
pub(super) fn suggest_endpoint(facts: &Facts) -> Option<String> {
    let path = pattern(facts)?;
    let path = if path.is_empty() { "/" } else { &path };
    Some(format!("{} {}{path}", method(facts), site_in_rule(&facts.origin)))
}

/// `host[:port]`, as a rule has it.
pub fn site_in_rule(origin: &Origin) -> String {
    if Ports::Web.contains(origin.port) {
        origin.host.to_string()
    } else {
        origin.authority().to_string()
    }
}

/// Whether the name of a model, tool, repository or ref means only itself when it is pasted.
pub(super) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_./:@+=#".contains(c))
}

fn method(facts: &Facts) -> &str {
    if Methods::like(&facts.method).is_any() { "*" } else { facts.method.as_str() }
}

/// Empty for the root.
fn pattern(facts: &Facts) -> Option<String> {
    let sent = facts.target.path();
    Path::read(sent).ok()?;
    let (mut pattern, mut length) = (String::new(), 0);
    for segment in sent.split('/').filter(|segment| !segment.is_empty()) {
        length += segment.len() + 1;
        if length > MAX_PATH {
            pattern.push_str("/**");
            break;
        }
        let text = percent_decode_str(segment).decode_utf8_lossy();
        let is_after_address = pattern.is_empty() && facts.origin.host.name().is_none();
        pattern.push('/');
        if looks_like_key(&text) {
            pattern.push_str(if text.contains('/') { "{key+}" } else { "{key}" });
            continue;
        }
        // After an address, a number would be read as the length of a range.
        if is_after_address && text.starts_with(|c: char| c.is_ascii_digit()) {
            pattern.push_str("%3");
        }
        let rest = text.strip_prefix(':').inspect(|_| pattern.push_str("%3A"));
        pattern.extend(utf8_percent_encode(rest.unwrap_or(&text), ESCAPED));
    }
    Some(pattern)
}

/// Webhooks and bots have their key in the path, and it must not end up in a config.
fn looks_like_key(segment: &str) -> bool {
    let is_mixed = |run: &str| {
        let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
        run.len() >= 24 && kinds.iter().all(|is_kind| run.as_bytes().iter().any(is_kind))
    };
    let is_unbroken = |run: &str| {
        let has_capitals = run.bytes().filter(u8::is_ascii_uppercase).count() > run.len() / 4;
        run.len() >= 32 || (run.len() >= 20 && has_capitals)
    };
    let is_uuid = |run: &str| run.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let mut words = segment.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
    words.any(|word| is_mixed(word) || is_uuid(word) || word.split(['-', '_']).any(is_unbroken))
}
