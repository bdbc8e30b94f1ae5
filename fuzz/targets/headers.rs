//! The normalisation of a request's and a response's headers. The first byte picks the method and
//! the version, and each line of the rest is a header.

#![no_main]

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, Version};
use postern::exchange::{normalize_request, normalize_response};
use postern_fuzz::{SECRET, contains, post, scrub};

const NEVER_SENT: [&str; 8] = [
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "x-forwarded-host",
    "x-original-url",
    "x_rewrite_url",
];

fn parse(text: &[u8]) -> HeaderMap {
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
        Some((HeaderName::from_bytes(name).ok()?, value))
    };
    text.split(|byte| *byte == b'\n').filter_map(header).take(1000).collect()
}

fn assert_one_framing(before: &HeaderMap, after: &HeaderMap) {
    let lengths = Vec::from_iter(after.get_all(CONTENT_LENGTH));
    assert!(lengths.len() <= 1 && lengths.iter().all(|it| !it.as_bytes().contains(&b',')));
    assert!(lengths.is_empty() || !before.contains_key(TRANSFER_ENCODING));
    assert!(!after.contains_key(TRANSFER_ENCODING));
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, text @ ..] = data else { return };
    let (sent, host) = (parse(text), HeaderValue::from_static("a.test"));

    let mut request = post("/");
    request.method = if mode & 1 == 0 { Method::GET } else { Method::POST };
    request.version = if mode & 2 == 0 { Version::HTTP_11 } else { Version::HTTP_2 };
    request.headers = sent.clone();
    if let Ok(found) = normalize_request(&mut request, host.clone()) {
        let headers = request.headers.clone();
        assert_one_framing(&sent, &headers);
        assert_eq!(Vec::from_iter(headers.get_all(HOST)), [&host]);
        assert!(NEVER_SENT.iter().all(|name| !headers.contains_key(*name)));
        assert_eq!(headers.contains_key(UPGRADE), found.websocket);
        assert_eq!(headers.contains_key(CONNECTION), found.websocket);
        assert!(found.override_method.is_some() || !headers.contains_key("x-http-method-override"));
        assert!(normalize_request(&mut request, host).is_ok());
        assert_eq!(request.headers, headers, "what is sent on is normal already");
    }

    let (mut response, ()) = Response::new(()).into_parts();
    response.headers = sent.clone();
    if normalize_response(&mut response, &scrub()).is_ok() {
        assert_one_framing(&sent, &response.headers);
        assert!(response.headers.values().all(|value| !contains(value.as_bytes(), SECRET)));
        assert!(!response.headers.contains_key("x-postern-refusal"));
        let coding = |headers: &HeaderMap| headers.get_all("content-encoding").iter().count();
        assert_eq!(coding(&response.headers), coding(&sent), "no body passes the scrub unread");
    }
});
