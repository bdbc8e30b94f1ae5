//! A captured exchange as an entry of a HAR 1.2 file, decoded and masked.

use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, LOCATION};
use serde_json::{Value, json};

use super::mask::Masker;
use super::{Exchange, Message};
use crate::exchange::decode::Decoder;
use crate::meter::event_stream_as_text;

/// With the length that its bodies decoded to.
pub fn entry(exchange: &Exchange, masker: &Masker, max_body: usize) -> (String, usize) {
    let Exchange { time, facts, request, response, status, .. } = exchange;
    let line = masker.text(String::from_utf8_lossy(&exchange.audit_line).into());
    let line: Value = serde_json::from_str(&line).unwrap_or_default();
    let url = masker.url(format!("{}{}", facts.origin, facts.target));
    let query = form_urlencoded::parse(url.split_once('?').unwrap_or_default().1.as_bytes());
    let query = Vec::from_iter(query.map(|(name, value)| json!({ "name": name, "value": value })));
    let message = |message: &Message| {
        let headers = message.headers.iter().map(|(name, value)| {
            json!({ "name": masker.text(name.to_string()), "value": masker.header(name, value) })
        });
        json!({
            "httpVersion": format!("{:?}", exchange.version),
            "headers": Vec::from_iter(headers),
            "cookies": [],
            "headersSize": -1,
            "bodySize": message.length,
        })
    };

    let mut sent = message(request);
    (sent["method"], sent["url"]) =
        (masker.text(facts.method.to_string()).into(), url.as_str().into());
    sent["queryString"] = query.into();
    let mut work = 0;
    let mut content = |message: &Message, is_whole: bool| {
        let body = decoded(message, max_body);
        work += body.as_ref().map_or(0, |(bytes, _)| bytes.len());
        content(message, body.map(|(bytes, is_cut)| (bytes, is_cut || !is_whole)), masker)
    };
    if request.length > 0 || !request.has_ended {
        sent["postData"] = content(request, request.has_ended);
    }
    let mut received = message(response);
    let code = status.map(|it| it.as_u16().into()).or(line["status"].as_u64());
    let location = response.headers.get(LOCATION).map(|it| masker.header(&LOCATION, it));
    received["status"] = code.unwrap_or(0).into();
    received["statusText"] = status.and_then(|it| it.canonical_reason()).unwrap_or("").into();
    received["redirectURL"] = location.unwrap_or_default().into();
    received["content"] = content(response, line["error"].is_null());

    let mut entry = json!({
        "startedDateTime": time,
        "time": line["duration_ms"].as_f64().unwrap_or(0.0),
        "cache": {},
        "timings": timings(&line),
    });
    let address = line["upstream_addr"].as_str().and_then(|it| it.parse().ok());
    if let Some::<std::net::SocketAddr>(address) = address {
        entry["serverIPAddress"] = address.ip().to_string().into();
    }
    (entry["request"], entry["response"], entry["_postern"]) = (sent, received, line);
    (entry.to_string(), work)
}

/// A body that is not text could hide a credential from the masks, so only its size is kept.
fn content(message: &Message, body: Option<(Vec<u8>, bool)>, masker: &Masker) -> Value {
    let kind = message.headers.get(CONTENT_TYPE);
    let label = kind.map(|it| masker.header(&CONTENT_TYPE, it)).unwrap_or_default();
    let mut content = json!({ "mimeType": label, "size": message.length, "text": "" });
    let text = body.and_then(|(bytes, is_cut)| {
        let bytes = event_stream_as_text(label.as_bytes(), &bytes).unwrap_or(bytes);
        Some((as_text(bytes, is_cut)?, is_cut))
    });
    match text {
        Some((text, false)) => {
            (content["size"], content["text"]) = (text.len().into(), masker.body(text).into());
        }
        Some((text, true)) => {
            (content["_truncated"], content["text"]) = (true.into(), masker.body(text).into());
            content["comment"] =
                "This body is over the limit, broke off or was not read to its end.".into();
        }
        None => content["comment"] = "This body is not text, and was not kept.".into(),
    }
    content
}

/// With whether there was more.
fn decoded(message: &Message, limit: usize) -> Option<(Vec<u8>, bool)> {
    let Some(mut decoder) = Decoder::for_response(&message.headers).ok()? else {
        return Some((message.kept.clone(), message.is_cut()));
    };
    // The outer layer could expand without end, to bytes that the inner one skips.
    if decoder.is_stacked() {
        return None;
    }
    decoder.feed(Bytes::copy_from_slice(&message.kept));
    // Outside a task, the decoder is never pending.
    let (mut text, cx) = (Vec::new(), &mut Context::from_waker(Waker::noop()));
    while text.len() <= limit
        && let Poll::Ready(Ok(Some(chunk))) = decoder.poll_chunk(cx)
    {
        text.extend_from_slice(&chunk);
    }
    let is_cut = text.len() > limit || (message.length > 0 && decoder.finish().is_err());
    text.truncate(limit);
    Some((text, is_cut || message.is_cut()))
}

fn as_text(mut bytes: Vec<u8>, is_cut: bool) -> Option<String> {
    // The cut may have fallen inside a character.
    if is_cut
        && let Err(error) = str::from_utf8(&bytes)
        && error.error_len().is_none()
    {
        bytes.truncate(error.valid_up_to());
    }
    // UTF-16 is often valid UTF-8 too.
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// They add up to the request's duration. In HAR, `connect` includes `ssl`, and -1 means none.
fn timings(line: &Value) -> Value {
    let sum =
        |fields: &[&str]| fields.iter().filter_map(|it| line[it].as_f64()).reduce(|a, b| a + b);
    let blocked = sum(&["approval_wait_ms", "budget_wait_ms"]);
    let (dns, connect, ssl) = (sum(&["dns_ms"]), sum(&["connect_ms", "tls_ms"]), sum(&["tls_ms"]));
    let duration = sum(&["duration_ms"]).unwrap_or(0.0);
    let first_byte = sum(&["first_byte_ms"]).unwrap_or(duration);
    let before_sending: f64 = [blocked, dns, connect].into_iter().flatten().sum();
    let rounded = |time: f64| (time.max(0.0) * 1000.0).round() / 1000.0;
    let or_none = |time: Option<f64>| time.map_or(-1.0, rounded);
    json!({
        "blocked": or_none(blocked),
        "dns": or_none(dns),
        "connect": or_none(connect),
        "ssl": or_none(ssl),
        "send": 0,
        "wait": rounded(first_byte - before_sending),
        "receive": rounded(duration - first_byte),
    })
}
