//! The headers that belong to one hop, and the few that Postern has to change.

use http::header::{
    ACCEPT, ACCEPT_CHARSET, ACCEPT_ENCODING, ALT_SVC, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE,
    COOKIE, EXPECT, HOST, RANGE, SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version, request, response};
use hyper::ext::ReasonPhrase;

use super::{overrides, refusal};
use crate::credential::ScrubStream;
use crate::domain::{Code, Platform, Refusal};

const IDENTITY: HeaderValue = HeaderValue::from_static("identity");
const MAX_REQUEST_ID: usize = 128;

/// What a request's headers ask for, beyond the request itself.
#[derive(Default)]
pub struct HeaderFindings {
    pub websocket: bool,
    pub needs_http2: bool,
    /// Many frameworks would act on this method in place of the real one.
    pub override_method: Option<Method>,
}

/// Comes before the decision, so that what is evaluated is what is sent.
pub fn normalize_request(
    head: &mut request::Parts,
    host: HeaderValue,
) -> Result<HeaderFindings, Refusal> {
    let target = head.uri.path_and_query().cloned();
    let is_path = |target: &http::uri::PathAndQuery| {
        target.path().starts_with('/') || (head.method == Method::OPTIONS && target == "*")
    };
    match target.filter(is_path) {
        Some(target) if head.method != Method::CONNECT => head.uri = target.into(),
        _ => {
            return Err(Refusal::bad_request(
                "a request here needs a path, and cannot be a CONNECT",
            ));
        }
    }
    let mut found =
        HeaderFindings { override_method: overrides::method(head)?, ..Default::default() };
    let headers = &mut head.headers;
    let (mut has_hop_headers, mut has_overrides, mut lengths) = (false, false, 0);
    for (name, value) in headers.iter() {
        lengths += count_lengths(name, value);
        has_hop_headers |= is_for_one_hop(name) || name == EXPECT;
        has_overrides |= overrides::changes_target(name, value);
    }
    if has_overrides {
        remove_where(headers, |headers, name| {
            headers.get_all(name).iter().any(|value| overrides::changes_target(name, value))
        });
    }
    if lengths > 1 && !keep_one_length(headers) {
        return Err(Refusal::bad_request("the request gives lengths that differ"));
    }
    if has_hop_headers {
        if !is_plainly_framed(headers) {
            return Err(Refusal::bad_request(
                "`chunked` is the only transfer coding that is taken",
            ));
        }
        found.websocket = head.version == Version::HTTP_11
            && head.method == Method::GET
            && lists(headers, &CONNECTION, "upgrade")
            && lists(headers, &UPGRADE, "websocket");
        // A server would read it as frames, which Postern has not checked or metered.
        let has_body = headers.contains_key(TRANSFER_ENCODING) || content_length(headers) > Some(0);
        if found.websocket && has_body {
            return Err(Refusal::bad_request("a WebSocket's upgrade request cannot have a body"));
        }
        let takes_trailers = lists(headers, &TE, "trailers");
        remove_hop_headers(headers, |name| is_for_one_hop(name) || name == EXPECT);
        if takes_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
            found.needs_http2 = head.version == Version::HTTP_2 && is_grpc(headers);
        }
        if found.websocket {
            announce_websocket(headers);
        }
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    headers.try_insert(HOST, host).map_err(|_| Refusal::new(Code::TooLarge, "too many headers"))?;
    Ok(found)
}

/// For a response that will be decoded. Of the codings in use, gzip alone needs little memory.
pub fn limit_codings(headers: &mut HeaderMap) {
    if headers.contains_key(ACCEPT_ENCODING) {
        // A range of a compressed body cannot be decoded.
        let gzip = lists(headers, &ACCEPT_ENCODING, "gzip") && !headers.contains_key(RANGE);
        headers.insert(
            ACCEPT_ENCODING,
            if gzip { HeaderValue::from_static("gzip") } else { IDENTITY },
        );
    }
    if is_grpc(headers) {
        headers.insert("grpc-accept-encoding", IDENTITY);
    }
    if headers.contains_key(UPGRADE) {
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    }
}

/// For a response whose fields are masked. They are found only in whole JSON, in UTF-8.
pub fn keep_fields_readable(headers: &mut HeaderMap, is_always_json: bool) {
    let names_other_charset = |value: &HeaderValue| {
        let text = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
        text.split([',', ';']).any(|part| part.contains("charset") && !part.contains("utf-8"))
    };
    headers.remove(RANGE);
    headers.remove(ACCEPT_CHARSET);
    if is_always_json || headers.get_all(ACCEPT).iter().any(names_other_charset) {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
    }
}

pub fn normalize_response(head: &mut response::Parts, scrub: &ScrubStream) -> Result<(), Refusal> {
    let headers = &mut head.headers;
    let (mut has_hop_headers, mut lengths) = (false, 0);
    for (name, value) in headers.iter() {
        has_hop_headers |= is_not_relayed(name);
        lengths += count_lengths(name, value);
    }
    if lengths > 1 && !keep_one_length(headers) {
        return Err(unreadable("set of lengths"));
    }
    if has_hop_headers {
        if !is_plainly_framed(headers) {
            return Err(unreadable("transfer coding"));
        }
        remove_hop_headers(headers, is_not_relayed);
    }
    // HTTP/1 clients ignore it there, and HTTP/2 clients fail.
    if head.status == StatusCode::NO_CONTENT {
        headers.remove(CONTENT_LENGTH);
    }
    head.version = Version::HTTP_11;
    if !scrub.is_idle() {
        mask_response(head, scrub);
    }
    Ok(())
}

pub fn mask_response(head: &mut response::Parts, scrub: &ScrubStream) {
    mask(&mut head.headers, scrub);
    let reason = head.extensions.get::<ReasonPhrase>();
    if reason.is_some_and(|reason| scrub.masked(reason.as_bytes()).is_some()) {
        head.extensions.remove::<ReasonPhrase>();
    }
}

/// Trailers come after the decision, and a server may take them for headers. So only checksums go.
pub fn normalize_request_trailers(trailers: &mut HeaderMap) {
    let is_checksum =
        |name: &str| ["checksum", "digest", "hash", "md5"].iter().any(|kind| name.contains(kind));
    remove_where(trailers, |_, name| !is_checksum(name.as_str()));
}

pub fn normalize_response_trailers(trailers: &mut HeaderMap, scrub: &ScrubStream) {
    remove_where(trailers, |_, name| is_not_relayed(name));
    mask(trailers, scrub);
}

/// Removes what describes a body's bytes before it is decoded. An `ETag` stays, for `If-Match`.
pub fn remove_coding(headers: &mut HeaderMap) {
    remove_where(headers, |_, name| {
        matches!(
            name.as_str(),
            "content-encoding"
                | "content-length"
                | "content-md5"
                | "content-digest"
                | "repr-digest"
                | "digest"
        )
    });
}

fn mask(headers: &mut HeaderMap, scrub: &ScrubStream) {
    let mut with_secret = Vec::new();
    for (name, value) in headers.iter_mut() {
        if let Some(masked) = scrub.masked(value.as_bytes()) {
            *value = masked.try_into().unwrap_or(HeaderValue::from_static("*"));
        }
        if scrub.is_in_name(name.as_str()) {
            with_secret.push(name.clone());
        }
    }
    for name in with_secret {
        headers.remove(name);
    }
}

pub fn announce_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    str::from_utf8(items(headers, &CONTENT_LENGTH).next()?).ok()?.parse().ok()
}

/// The id that the upstream gave the request, which its support will ask for.
pub fn request_id(headers: &HeaderMap, scrub: &ScrubStream) -> Option<Box<str>> {
    // A provider's own header counts before those that a proxy in front of it may add.
    let rank = |name: &HeaderName| match name.as_str() {
        "request-id"
        | "x-amzn-requestid"
        | "x-amz-request-id"
        | "x-github-request-id"
        | "x-slack-req-id"
        | "apim-request-id"
        | "x-ms-request-id" => Some(0),
        "x-request-id" => Some(1),
        "cf-ray" => Some(2),
        _ => None,
    };
    let ranked = headers.iter().filter_map(|(name, value)| Some((rank(name)?, value)));
    let id = ranked.min_by_key(|(rank, _)| *rank)?.1.to_str().ok()?;
    (id.len() <= MAX_REQUEST_ID && scrub.masked(id.as_bytes()).is_none()).then(|| id.into())
}

pub fn unreadable(what: &str) -> Refusal {
    let message = format!(
        "the upstream responded with a {what} that Postern did not ask for and cannot read"
    );
    Refusal::new(Code::UpstreamUnreachable, message)
}

/// The items of a header that is a list, without their parameters.
pub fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let all =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|b| *b == b','));
    all.filter_map(|item| item.split(|b| *b == b';').next())
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

pub fn lists(headers: &HeaderMap, name: &HeaderName, wanted: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(wanted.as_bytes()))
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// RFC 9110, section 7.6.1.
fn is_for_one_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "http2-settings"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
            | Platform::DAYTONA_HEADER
            | Platform::VERCEL_HEADER
    )
}

/// Of a response's fields. `Alt-Svc` would send the client to QUIC, which the firewall rejects.
fn is_not_relayed(name: &HeaderName) -> bool {
    is_for_one_hop(name) || name == ALT_SVC || name == refusal::HEADER
}

fn count_lengths(name: &HeaderName, value: &HeaderValue) -> usize {
    if name == CONTENT_LENGTH { value.as_bytes().split(|b| *b == b',').count() } else { 0 }
}

/// RFC 9110, section 8.6: a length may be repeated, but not sent on that way. False if they differ.
fn keep_one_length(headers: &mut HeaderMap) -> bool {
    let first = items(headers, &CONTENT_LENGTH).next();
    let agree = items(headers, &CONTENT_LENGTH).all(|length| Some(length) == first);
    let length = content_length(headers).filter(|_| agree);
    length.map(|length| headers.insert(CONTENT_LENGTH, length.into())).is_some()
}

fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(TRANSFER_ENCODING).into_iter();
    codings.next().is_none_or(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        && codings.next().is_none()
}

/// Removes the headers that are `known` to be for this hop, and those that `Connection` names.
fn remove_hop_headers(headers: &mut HeaderMap, known: fn(&HeaderName) -> bool) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let names_others =
        items(headers, &CONNECTION).any(|it| !it.eq_ignore_ascii_case(b"keep-alive"));
    remove_where(headers, |headers, name| {
        // Without its coding, a body would pass the scrub unread.
        let can_be_named = || names_others && !name.as_str().starts_with("content-");
        known(name) || (can_be_named() && lists(headers, &CONNECTION, name.as_str()))
    });
}

fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderMap, &HeaderName) -> bool) {
    let unwanted = headers.keys().filter(|name| is_unwanted(headers, name));
    for name in unwanted.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// RFC 9113, section 8.2.3: an HTTP/1.1 server reads only one `Cookie`.
fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = crumbs.join(&b"; "[..]).try_into() {
            headers.insert(COOKIE, joined);
        }
    }
}
