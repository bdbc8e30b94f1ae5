//! The heads of HTTP/1 messages, and the faults in a response's that clients forgive.

/// The length of the head at the start of `bytes`, if it is all there. Lines may end in a bare LF.
pub fn length(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'\n', bytes).find_map(|at| match bytes[at + 1..] {
        [b'\n', ..] => Some(at + 2),
        [b'\r', b'\n', ..] => Some(at + 3),
        _ => None,
    })
}

/// Whether these bytes start as a response does, as far as they go.
pub fn is_response(bytes: &[u8]) -> bool {
    bytes.iter().zip(b"HTTP/").all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// Whether another head follows this one.
pub fn is_interim(head: &[u8]) -> bool {
    is_response(head) && head.get(9..12).is_some_and(|status| status[0] == b'1' && status != b"101")
}

/// Whether the body of a response with this head, if it has one, is chunked.
pub fn is_chunked(head: &[u8]) -> bool {
    let is_upgrade = head.get(9) == Some(&b'1');
    is_response(head) && !is_upgrade && lines(head).filter_map(transfer_coding).any(is_only_chunked)
}

/// Rewrites what hyper would reject, though it has only one meaning. `None` if there is nothing.
pub fn repair_response(head: &[u8]) -> Option<Vec<u8>> {
    let (status_line, fields) = head.split_at(memchr::memchr(b'\n', head)? + 1);
    let is_usual = |version: &[u8]| {
        status_line.starts_with(version) && status_line.get(9).is_some_and(u8::is_ascii_digit)
    };
    let mut codings = lines(fields).filter_map(transfer_coding);
    let is_sound = match (codings.next(), codings.next()) {
        (None, _) => is_usual(b"HTTP/1.1 ") || is_usual(b"HTTP/1.0 "),
        (Some(only), None) => is_usual(b"HTTP/1.1 ") && is_only_chunked(only),
        (Some(_), Some(_)) => false,
    };
    if is_sound || !is_response(head) {
        return None;
    }

    let mut words = status_line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let status = words.nth(1)?;
    let mut repaired = [b"HTTP/1.1 ", status, b" ", &Vec::from_iter(words).join(&b' ')].concat();
    repaired.extend(b"\r\n");
    // `identity` is no coding. A proxy that repeats `chunked` has still chunked the body once.
    let codings = lines(fields).filter_map(transfer_coding).flat_map(|it| it.split(|b| *b == b','));
    let mut codings: Vec<_> = codings.map(|it| it.trim_ascii().to_ascii_lowercase()).collect();
    codings.retain(|coding| !coding.is_empty() && coding != b"identity");
    codings.dedup();
    repaired.extend(lines(fields).filter(|line| transfer_coding(line).is_none()).flatten());
    // It goes last, or a first line that starts with a space would continue it.
    repaired.truncate(memchr::memrchr(b'\n', &repaired[..repaired.len() - 1])? + 1);
    if !codings.is_empty() {
        repaired.extend([&b"Transfer-Encoding: "[..], &codings.join(&b','), b"\r\n"].concat());
    }
    repaired.extend(b"\r\n");
    Some(repaired)
}

/// A folded line counts as one.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_folded = |end: usize| matches!(text.get(end + 1), Some(b' ' | b'\t'));
    let ends = memchr::memchr_iter(b'\n', text).filter(move |end| !is_folded(*end));
    ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end + 1)..=end]))
}

fn is_only_chunked(codings: &[u8]) -> bool {
    codings.eq_ignore_ascii_case(b"chunked")
}

/// As hyper does, it allows space before the colon, and ignores a line with a control character.
fn transfer_coding(line: &[u8]) -> Option<&[u8]> {
    const NAME: &[u8] = b"transfer-encoding";
    let (_, rest) =
        line.split_at_checked(NAME.len()).filter(|it| it.0.eq_ignore_ascii_case(NAME))?;
    let is_text = rest.iter().all(|byte| !byte.is_ascii_control() || b"\t\r\n".contains(byte));
    let colon = rest.iter().position(|byte| !b" \t".contains(byte))?;
    rest[colon..].strip_prefix(b":").filter(|_| is_text).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_taken_for_chunked_only_if_hyper_takes_it_so() {
        let chunked = |head: &str| is_chunked(format!("{head}\r\n\r\n").as_bytes());
        assert!(chunked("HTTP/1.1 200 OK\r\nTransfer-Encoding : chunked"));
        assert!(!chunked("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\x0c"));
        assert!(!chunked("\r\nHTTP/1.1 100 Continue\r\nTransfer-Encoding: chunked"));
    }

    #[test]
    fn only_a_head_with_one_meaning_is_repaired() {
        for (sent, repaired) in [
            ("HTTP/1.1 200 OK|Transfer-Encoding: Chunked", None),
            ("HTTP/1.0 200|Content-Length: 1", None),
            ("SSH-2.0-OpenSSH 9", None),
            ("http/1.1  404  Not Found|A: b", Some("404 Not Found|A: b")),
            ("HTTP/1.1 200|Transfer-Encoding:| chunked", None),
            (
                "HTTP/1.1 200|A: b| c|Transfer-Encoding: identity,|\tchunked",
                Some("200 |A: b| c|Transfer-Encoding: chunked"),
            ),
            ("\tHTTP/1.0 200|Transfer-Encoding: chunked", None),
            (
                "HTTP/1.0 200| a|Transfer-Encoding: chunked",
                Some("200 | a|Transfer-Encoding: chunked"),
            ),
            (
                "HTTP/1.0 200|Transfer-Encoding : gzip|Transfer-Encoding: chunked",
                Some("200 |Transfer-Encoding: gzip,chunked"),
            ),
            (
                "HTTP/1.0 200|Transfer-Encoding: \x01|Transfer-Encoding: chunked",
                Some("200 |Transfer-Encoding: \x01|Transfer-Encoding: chunked"),
            ),
            ("HTTP/2 100", Some("100 ")),
            ("HTTP/1.1 200|transfer-encoding: identity|A: b", Some("200 |A: b")),
            (
                "HTTP/1.0 200 OK|Transfer-Encoding: chunked|Transfer-Encoding: chunked",
                Some("200 OK|Transfer-Encoding: chunked"),
            ),
            (
                "HTTP/1.1 200 OK|Transfer-Encoding: chunked, gzip",
                Some("200 OK|Transfer-Encoding: chunked,gzip"),
            ),
        ] {
            let head = |text: &str| format!("{text}||").replace('|', "\r\n").into_bytes();
            assert_eq!(length(&[head(sent), head("body")].concat()), Some(head(sent).len()));
            let expected = repaired.map(|it| head(&format!("HTTP/1.1 {it}")));
            assert_eq!(repair_response(&head(sent)), expected, "{sent}");
        }
    }
}
