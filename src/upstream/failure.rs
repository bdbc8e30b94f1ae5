//! Why an upstream gave no response, as a refusal that names the cause and a fix.

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use crate::domain::{Authority, Code, Origin, Phase, Refusal, Timings};
use crate::tls;

pub fn unreachable(to: &Authority, why: impl Display) -> Refusal {
    Refusal::new(Code::UpstreamUnreachable, format!("{to} cannot be reached: {why}"))
}

/// Names the phase that the request is in, so call it before the request is dropped.
pub fn timed_out(to: &Authority, limit: Duration, timings: &Timings) -> Refusal {
    let what = match timings.current_phase() {
        Some(Phase::Dns) => format!("the DNS lookup of {} did not finish", to.host),
        Some(Phase::Connect) => format!("{to} did not accept a connection"),
        Some(Phase::Tls) => format!("{to} did not finish the TLS handshake"),
        _ if timings.measured().address.is_some() => format!("{to} sent no response"),
        _ => format!("no connection to {to} became free"),
    };
    let limit = humantime::format_duration(limit);
    Refusal::new(Code::UpstreamTimeout, format!("{what} within {limit}"))
}

/// The fix for a server that a client may be able to talk to, though Postern cannot.
pub fn bypass_advice(to: &Authority) -> String {
    format!(
        "add \"{to}\" to `tunnel` in the profile. A service's host cannot be tunnelled: put a \
         reverse proxy in front of it, and name that in `connect_to` under [upstream]"
    )
}

pub fn handshake_failure(to: &Authority, error: &io::Error) -> Refusal {
    let Some(rustls::Error::InvalidCertificate(why)) = tls::cause(error) else {
        let why = format_args!("the TLS handshake failed: {}", describe(error));
        return unreachable(to, why).fix(bypass_advice(to));
    };
    let fix = match tls::is_untrusted(why) {
        true => "if the certificate is self-signed or from a private CA, add it or that CA to \
                 `extra_roots` under [upstream]"
            .into(),
        false => format!("have the server's certificate replaced, or {}", bypass_advice(to)),
    };
    let message = format!("{to} cannot be verified: {}", describe(error));
    Refusal::new(Code::UpstreamCertificate, message).fix(fix)
}

/// If the failure was Postern refusing the request body as it streamed, returns that refusal.
pub fn no_response(origin: &Origin, error: &(dyn Error + 'static)) -> Refusal {
    if let Some(refusal) = causes(error).find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return refusal.clone();
    }
    let is_incompatible = causes(error).any(|cause| {
        cause.is::<rustls::Error>()
            || cause.downcast_ref().is_some_and(hyper::Error::is_parse)
            || cause.downcast_ref().is_some_and(h2::Error::is_library)
    });
    let (code, why) = (Code::UpstreamUnreachable, describe(error));
    match is_incompatible {
        true => {
            Refusal::new(code, format!("{origin} sent no response that Postern can read: {why}"))
                .fix(bypass_advice(&origin.authority()))
        }
        false => Refusal::new(code, format!("{origin} sent no response: {why}")),
    }
}

/// The innermost cause, as a clause in which "it" is the peer.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let cause = causes(error).last().unwrap_or(error);
    if let Some(error) = cause.downcast_ref() {
        tls::explain(error)
    } else if let Some(error) = cause.downcast_ref::<io::Error>() {
        error.kind().to_string()
    } else if let Some(error) = cause.downcast_ref::<hyper::Error>() {
        describe_http1(error)
    } else if let Some(reason) = cause.downcast_ref().and_then(h2::Error::reason) {
        // The error itself would also show the peer's debug data, as a byte string.
        format!("HTTP/2 failed ({reason})")
    } else {
        cause.to_string()
    }
}

fn describe_http1(error: &hyper::Error) -> String {
    let text = error.to_string();
    let cause = match () {
        () if error.is_incomplete_message() => "it closed the connection",
        () if error.is_parse_too_large() => "its head is too long, or has too many headers",
        // hyper has no predicates for these.
        () if text.contains("content-length") => "its `Content-Length` is not one number",
        () if text.contains("transfer-encoding") => "its `Transfer-Encoding` is not valid here",
        () if text.contains("HTTP version") => "it is not HTTP/1.0 or HTTP/1.1",
        () => text.trim_end_matches(" parsed"),
    };
    cause.into()
}

/// `source` alone skips what these two kinds of error wrap.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| {
        if let Some(error) = error.downcast_ref::<io::Error>() {
            error.get_ref().map(|inner| inner as _)
        } else if let Some(error) = error.downcast_ref::<h2::Error>() {
            error.get_io().map(|inner| inner as _)
        } else {
            (*error).source()
        }
    })
}
