//! Names in a query or a form, as the most lenient servers read them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

/// All but RFC 3986's unreserved characters.
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Whether some server would take the field `name`, which is decoded already, for `wanted`.
///
/// PHP reads `api.key`, ` api key` and `api_key[x]` as `api_key`. Rack skips brackets at the start,
/// and ASP.NET ignores case.
pub fn may_be_read_as(name: &str, wanted: &str) -> bool {
    let folded = |byte: u8| if b". ".contains(&byte) { b'_' } else { byte.to_ascii_lowercase() };
    let is_wanted = |name: &str| name.bytes().map(folded).eq(wanted.bytes().map(folded));
    let name = name.trim_start_matches(|c: char| c.is_whitespace() || c == '[' || c == ']');
    let start = name.split(['[', ']', '\0']).next().unwrap_or_default();
    // An unclosed bracket becomes an underscore too.
    is_wanted(name) || is_wanted(start.trim_end()) || is_wanted(&name.replacen('[', "_", 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_that_a_server_takes_counts() {
        for name in [
            "api_key",
            "API_KEY",
            "api.key",
            " api key",
            "[api_key]",
            "api_key[]",
            "api_key\0x",
            "api[key",
        ] {
            assert!(may_be_read_as(name, "api_key"), "{name:?}");
        }
        for name in ["api_keys", "x[api_key]", "api-key", ""] {
            assert!(!may_be_read_as(name, "api_key"), "{name:?}");
        }
    }
}
