//! The parameters of a `WWW-Authenticate` header (RFC 9110, section 11.6.1).

/// The value of `name` in the first challenge of `scheme` that has one.
pub fn parameter(header: &str, scheme: &str, name: &str) -> Option<String> {
    let (mut rest, mut is_in_scheme) = (header, false);
    loop {
        let word;
        (word, rest) =
            split_at_any(rest.trim_start_matches([' ', '\t', ',']), &[' ', '\t', ',', '=']);
        let Some(after) = rest.trim_start().strip_prefix('=') else {
            if word.is_empty() {
                return None;
            }
            is_in_scheme = word.eq_ignore_ascii_case(scheme);
            continue;
        };
        let found;
        (found, rest) = value(after.trim_start())?;
        if is_in_scheme && word.eq_ignore_ascii_case(name) {
            return Some(found);
        }
    }
}

fn value(text: &str) -> Option<(String, &str)> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (token, rest) = split_at_any(text, &[' ', '\t', ',']);
        return Some((token.to_owned(), rest));
    };
    let (mut characters, mut value) = (quoted.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => value.push(characters.next()?),
            other => value.push(other),
        }
    }
}

fn split_at_any<'a>(text: &'a str, ends: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(ends).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_found_only_in_its_own_challenge() {
        for (header, expected) in [
            (r#"Bearer error="x", scope="a b""#, Some("a b")),
            (r#"Basic scope="no", Negotiate YQ==, bearer SCOPE = a"#, Some("a")),
            (r#"Bearer error="\", scope=\"no", scope="\\""#, Some("\\")),
            (r#"Bearer realm="a", Basic scope="no""#, None),
            (r#"Bearer scope="cut"#, None),
        ] {
            assert_eq!(parameter(header, "Bearer", "scope").as_deref(), expected, "{header}");
        }
    }
}
