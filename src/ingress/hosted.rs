//! Requests for which a hosted platform vouches with a JWT, and those that Vercel forwards.

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Response};

use super::peer::Peer;
use super::{api, target};
use crate::domain::{Authority, Code, Origin, Platform, Refusal, Via};
use crate::exchange::{self, Destination, DownstreamBody, Refused, RequestRecord};
use crate::framing::target::TargetEscaper;
use crate::session::Caller;
use crate::upstream::RequestBody;

const FORWARDED: [&str; 4] = [
    "vercel-forwarded-scheme",
    "vercel-forwarded-host",
    "vercel-forwarded-port",
    "vercel-forwarded-path",
];

pub fn has_jwt(head: &Parts, platform: Platform) -> bool {
    head.headers.contains_key(platform.header())
}

/// Takes the JWT out of the request, and gives the session that it names.
pub async fn identify(
    peer: &Peer,
    head: &mut Parts,
    platform: Platform,
) -> Result<Caller, Refusal> {
    let jwt = take(&mut head.headers, platform.header())?;
    let jwt = jwt.as_ref().map(HeaderValue::as_bytes).unwrap_or_default();
    peer.shared.issuers.identify(&peer.proxy().sessions, peer.source, platform, jwt).await
}

/// The client is not told which check failed, so it learns of no session and no pinned claim.
pub fn refuse(
    peer: &Peer,
    record: Box<RequestRecord>,
    refusal: Refusal,
) -> Response<DownstreamBody> {
    let told = match refusal.code {
        Code::NoSession => {
            Refusal::new(Code::NoSession, "the JWT is not that of an active session")
                .fix("the operator finds the reason in the audit log")
        }
        _ => refusal.clone(),
    };
    Refused { record, refusal }.respond_as(peer.proxy(), told)
}

/// Vercel has ended the sandbox's TLS, and says in headers where the request was going.
pub async fn forwarded(
    peer: &Peer,
    mut head: Parts,
    body: RequestBody,
) -> Response<DownstreamBody> {
    let (proxy, mut record) = (peer.proxy(), peer.record(Via::Forwarded));
    record.describe(peer.proxy(), &target::own_origin(), &head);
    let caller = match identify(peer, &mut head, Platform::Vercel).await {
        Ok(caller) => peer.count_request(&mut record, &caller, false).map(|()| caller),
        Err(refusal) => return refuse(peer, record, refusal),
    };
    match restore(&mut head) {
        Ok(to) if target::is_own(&to.origin) => {
            record.discard();
            Box::pin(api::respond(peer, head, body)).await
        }
        Ok(to) => exchange::handle(proxy, record, caller, to, head, body).await,
        Err(refusal) => Box::pin(exchange::reject(proxy, record, caller, refusal)).await,
    }
}

/// Makes it the request that the sandbox sent.
fn restore(head: &mut Parts) -> Result<Destination, Refusal> {
    let [scheme, host, port, path] = FORWARDED.map(|name| {
        take(&mut head.headers, name)?
            .ok_or_else(|| Refusal::bad_request(format!("a forwarded request needs `{name}`")))
    });
    let tls = match scheme?.as_bytes() {
        b"https" => true,
        b"http" => false,
        _ => return Err(Refusal::bad_request("the forwarded scheme is neither https nor http")),
    };
    let authority = [host?.as_bytes(), b":", port?.as_bytes()].concat();
    let authority: Authority = String::from_utf8_lossy(&authority).parse()?;
    let path = path?;
    let escaped = TargetEscaper::default().escape(path.as_bytes());
    let path = escaped.as_deref().unwrap_or(path.as_bytes());
    let path = PathAndQuery::try_from(path).ok().filter(|_| path.starts_with(b"/"));
    head.uri = path.ok_or_else(|| Refusal::bad_request("the forwarded path is invalid"))?.into();
    target::destination(Origin::new(authority, tls), b"")
}

/// A second value could be the sandbox's own.
fn take(headers: &mut HeaderMap, name: &str) -> Result<Option<HeaderValue>, Refusal> {
    if headers.get_all(name).iter().nth(1).is_some() {
        return Err(Refusal::bad_request(format!("the request has more than one `{name}`")));
    }
    Ok(headers.remove(name))
}
