//! What makes some servers act on another method, path or host than a request's own.

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};

use crate::domain::Refusal;
use crate::domain::form::may_be_read_as;

const METHOD_HEADERS: [&str; 3] = ["http-method-override", "http-method", "method-override"];
/// A proxy in front of a server sets these, and so the server trusts them. Each follows `x-`.
const TARGET_HEADERS: [&str; 21] = [
    "envoy-original-path",
    "forwarded-host",
    "forwarded-method",
    "forwarded-path",
    "forwarded-prefix",
    "forwarded-server",
    "forwarded-uri",
    "forwarded-url",
    "host",
    "http-destinationurl",
    "http-host-override",
    "invoke-path",
    "matched-path",
    "original-host",
    "original-method",
    "original-path",
    "original-uri",
    "original-url",
    "override-url",
    "rewrite-uri",
    "rewrite-url",
];

/// The method that a request names in a header, or as `_method` in its query. It is evaluated too.
pub fn method(head: &Parts) -> Result<Option<Method>, Refusal> {
    let in_headers = head.headers.iter().filter(|(name, _)| is_among(name, &METHOD_HEADERS));
    // Frameworks read it only in a POST.
    let query = head.uri.query().filter(|_| head.method == Method::POST).unwrap_or_default();
    let pairs = query.split(';').flat_map(|part| form_urlencoded::parse(part.as_bytes()));
    let in_query = pairs.filter(|(name, _)| may_be_read_as(name, "_method"));
    let parse = |name: &[u8]| Method::from_bytes(&name.to_ascii_uppercase()).ok();
    let mut named = (in_headers.map(|(_, value)| parse(value.as_bytes())))
        .chain(in_query.map(|(_, value)| parse(value.as_bytes())));
    match (named.next(), named.next()) {
        (None, _) => Ok(None),
        (Some(Some(method)), None) => Ok(Some(method)),
        _ => Err(Refusal::bad_request("the request must override its method once, if at all")),
    }
}

/// Such a header is not sent on, so that the server acts on the request that was evaluated.
pub fn changes_target(name: &HeaderName, value: &HeaderValue) -> bool {
    let names_host = || value.as_bytes().windows(4).any(|it| it.eq_ignore_ascii_case(b"host"));
    is_among(name, &TARGET_HEADERS) || (name == http::header::FORWARDED && names_host())
}

/// Some servers read `x_host` as `x-host`.
fn is_among(name: &HeaderName, known: &[&str]) -> bool {
    let [b'x', b'-' | b'_', rest @ ..] = name.as_str().as_bytes() else { return false };
    let dashed = || rest.iter().map(|byte| if *byte == b'_' { b'-' } else { *byte });
    known.iter().any(|known| known.len() == rest.len() && dashed().eq(known.bytes()))
}
