//! The one request path, top to bottom. Every listener ends up in [`handle`].

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, HOST};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use tracing::Instrument;

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::body::BufferedBody;
use super::capture::Capture;
use super::download::{self, Expectation};
use super::metering::{self, Meter, Resend};
use super::record::{RecordSubject, RequestRecord};
use super::refusal::{Declined, Refused};
use super::response::{self, Coding, DownstreamBody, EarlyResponse};
use super::state::ProxyState;
use super::{credentials, field, headers, issued, websocket};
use crate::credential::ScrubStream;
use crate::domain::{Origin, Refusal};
use crate::policy::{Facts, Intent};
use crate::resources::{Allocation, Fill};
use crate::session::Caller;
use crate::upstream::{self, RequestBody, SendOptions, UpstreamFailure, VersionPreference};

#[derive(Clone)]
pub struct Destination {
    pub origin: Origin,
    /// The `Host` to send.
    pub host: HeaderValue,
    /// At the gateway and `/api/proxy`: the service whose secret always goes in.
    pub service: Option<Arc<str>>,
}

/// A request that is ready to be sent, with its secret in place.
struct Prepared {
    request: Request<RequestBody>,
    facts: Arc<Facts>,
    options: SendOptions,
    scrub: ScrubStream,
    /// The response must be decoded, to be scrubbed or metered.
    decode: bool,
    /// Counts the request's body against the session's memory quota while it may be sent again.
    _buffer: Option<Arc<Allocation>>,
}

pub async fn handle(
    proxy: &Arc<ProxyState>,
    record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    to: Destination,
    head: Parts,
    body: RequestBody,
) -> Response<DownstreamBody> {
    let (permit, prepared, resend) = match prepare(proxy, record, caller, to, head, body).await {
        Ok(all) => all,
        Err(refused) => return captured(refused.record.capture.clone(), refused.respond(proxy)),
    };
    let capture = permit.admission.record.capture.clone();
    let response = match permit.meter.as_ref().is_some_and(|meter| meter.outlives_client) {
        false => forward(permit, prepared).await,
        true => {
            let stream_handle = permit.admission.stream.stream_handle();
            let forwarding = Box::pin(forward(permit, prepared));
            metering::detachable(proxy.clone(), stream_handle, forwarding).await
        }
    };
    let response = captured(capture, response);
    match resend {
        Some(resend) => resend.if_rejected(proxy, response).await,
        None => response,
    }
}

fn captured(
    capture: Option<Capture>,
    response: Response<DownstreamBody>,
) -> Response<DownstreamBody> {
    match capture {
        Some(capture) => capture.response(response),
        None => response,
    }
}

/// Refuses a request that has no destination. What is wrong with its session is said first.
pub async fn reject(
    proxy: &Arc<ProxyState>,
    record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    refusal: Refusal,
) -> Response<DownstreamBody> {
    let admitted = Admission::new(proxy, record, caller).await;
    admitted.map_or_else(|refused| refused, |mut it| it.refuse(refusal)).respond(proxy)
}

/// Admits, authorizes, and injects the secret. A model call that Postern adds to gets a `Resend`.
async fn prepare(
    proxy: &Arc<ProxyState>,
    mut record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    to: Destination,
    mut head: Parts,
    mut body: RequestBody,
) -> Result<(Permit, Prepared, Option<Box<Resend>>), Refused> {
    let mut facts = record.describe(proxy, &to.origin, &head);
    let mut admission = Admission::new(proxy, record, caller).await?;
    admission
        .count_head(&head.headers, facts.target.as_str().len(), Fill::All)
        .map_err(|it| admission.refuse(it))?;
    let found =
        headers::normalize_request(&mut head, to.host).map_err(|it| admission.refuse(it))?;
    if let Some(capture) = Capture::start(&admission, &facts, &head) {
        body = admission.record.capture.insert(capture).request(body);
    }
    let mut body = BufferedBody::new(body, &admission.counter);

    // Drops the record's `Arc`, so that `make_mut` does not clone the facts.
    admission.record.subject = RecordSubject::Unreadable;
    let named =
        to.service.as_ref().and_then(|name| admission.snapshot.permissions.policy.service(name));
    let (always_injects, known) = (named.is_some(), Arc::make_mut(&mut facts));
    known.credential = credentials::carried(&admission.snapshot, &to.origin, named, &head);
    admission.snapshot.permissions.policy.classify(known);
    (known.websocket, known.method_override) = (found.websocket, found.override_method);
    admission.record.subject = RecordSubject::Request(facts.clone());
    if admission.snapshot.permissions.policy.reads_credential_fields(&to.origin.host) {
        let named = to.service.as_deref();
        let read = Box::pin(field::read(&mut admission, &mut facts, named, &head, &mut body)).await;
        read.map_err(|it| admission.refuse(it))?;
    }

    let intent = Intent::Request(facts.clone());
    let mut permit = authorize(admission, intent, Payload::Body(&head, &mut body)).await?;

    let (mut resend, mut kept) = (None, 0);
    if let Some((sent, original)) = permit.meter.as_deref_mut().map(Meter::take_request) {
        resend = original.map(|original| {
            kept = original.body.len();
            let to = Destination { host: head.headers[HOST].clone(), ..to };
            Box::new(Resend::new(original, to, &permit.admission))
        });
        body.replace(&mut head, sent);
    }
    let injected = inject(&permit, always_injects, &mut head, &mut body).await;
    if injected.is_err() {
        permit.admission.return_uses().await;
    }
    let (scrub, decode) = injected.map_err(|refusal| {
        // Nothing has been sent, so dropping the meter releases its hold.
        permit.meter = None;
        permit.admission.refuse(refusal)
    })?;
    let (request, _buffer) = body.into_request(head, kept);
    let options = send_options(&request, &facts, found.needs_http2, &permit.admission);
    Ok((permit, Prepared { request, facts, options, scrub, decode, _buffer }, resend))
}

/// Gives the scrubber for the response, and whether the response has to be decoded.
async fn inject(
    permit: &Permit,
    always: bool,
    head: &mut Parts,
    body: &mut BufferedBody,
) -> Result<(ScrubStream, bool), Refusal> {
    let mut secrets = credentials::secrets(permit).await?;
    body.take_if_small(head.version).await?;
    let has_issued = permit.swaps_issued();
    if has_issued {
        Box::pin(issued::swap_back(permit, head, body, &mut secrets)).await?;
    }
    let decode = secrets.are_echoable || permit.meter.is_some();
    if decode || permit.reads_tools().is_some() {
        headers::limit_codings(&mut head.headers);
    }
    if secrets.scrub.has_fields() {
        headers::keep_fields_readable(&mut head.headers, permit.is_for_token_endpoint());
    }
    if let Some(swap) = &secrets.swap {
        credentials::attach(swap, always, has_issued, head, body).await?;
    }
    Ok((secrets.scrub, decode))
}

/// Sends the request. Its response is scrubbed, metered and recorded as it streams.
async fn forward(mut permit: Permit, prepared: Prepared) -> Response<DownstreamBody> {
    let Prepared { request, facts, options, mut scrub, decode, _buffer } = prepared;
    permit.begin();
    let is_always_json = permit.is_for_token_endpoint();
    // A meter and masked fields change the text, so it has to be decoded.
    let expectation = (decode && permit.meter.is_none() && !scrub.has_fields())
        .then(|| Expectation::of(&request));
    let (origin, Permit { admission, meter, .. }) = (&facts.origin, &mut permit);
    let (upstream, counter) = (&admission.proxy.upstream, &admission.counter);
    let timeout = upstream.response_timeout();
    let on_send = || meter.iter_mut().for_each(|meter| meter.sending());
    let outcome = {
        // Pinned first, so that wrapping it does not copy a large future.
        let mut sending = pin!(upstream.send(origin, &*admission, options, request, on_send));
        let traced = sending.as_mut().instrument(admission.record.span.clone());
        let outcome = counter.with_idle_timeout(timeout, traced).await;
        outcome.ok_or_else(|| {
            upstream::timed_out(&origin.authority(), timeout, &admission.record.timings)
        })
    };
    let mut response = match outcome {
        Ok(Ok(response)) => response,
        Ok(Err(UpstreamFailure { mut refusal, sent, is_declined })) => {
            if let Some(meter) = meter.as_mut().filter(|_| !sent) {
                meter.costs_nothing();
            }
            if !sent {
                admission.return_uses().await;
            }
            // The upstream chose some of these words.
            if let Some(masked) = scrub.masked(refusal.message.as_bytes()) {
                refusal.message = String::from_utf8_lossy(&masked).into();
            }
            let mut response = permit.refuse(refusal);
            if is_declined {
                response.extensions_mut().insert(Declined);
            }
            return response;
        }
        Err(timed_out) => return permit.refuse(timed_out),
    };
    admission.record.responded(response.status(), headers::request_id(response.headers(), &scrub));
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Box::pin(websocket::upgrade(permit, facts, response, scrub)).await;
    }
    if response.body().is_end_stream()
        && EarlyResponse::may_be(response.status(), response.headers())
    {
        let mut early = EarlyResponse::default();
        poll_fn(|cx| early.poll_uploaded(cx, response.body_mut(), counter)).await;
    }
    // Some token servers label their JSON as text.
    if let Some(label) = response.headers().get(CONTENT_TYPE).filter(|_| !is_always_json) {
        scrub.set_content_type(label.as_bytes());
    }
    let coding = match expectation {
        _ if !decode || response.body().is_end_stream() => Ok(Coding::Unread),
        Some(it) if it.is_download(&response) => {
            Box::pin(download::choose(&permit, it, options, &mut response, &scrub)).await
        }
        _ => Ok(Coding::Decode),
    };
    match coding {
        Ok(coding) if issued::applies(&permit, &response) => {
            Box::pin(issued::relay(permit, response, scrub, coding)).await
        }
        Ok(coding) => response::relay(permit, response, scrub, coding),
        Err(refusal) => permit.refuse(refusal),
    }
}

fn send_options(
    request: &Request<RequestBody>,
    facts: &Facts,
    needs_http2: bool,
    admission: &Admission,
) -> SendOptions {
    let preference = match request.version() {
        _ if needs_http2 => VersionPreference::Http2,
        // Nothing says whether a server in the clear has HTTP/2.
        _ if facts.websocket || !facts.origin.tls => VersionPreference::Http1Only,
        _ if upstream::authenticates_connection(request.headers()) => VersionPreference::Http1Only,
        http::Version::HTTP_2 => VersionPreference::Http2,
        // HTTP/2 may decline it, and neither Postern nor an HTTP/1 client could send it again.
        _ if matches!(request.body(), RequestBody::Stream(_)) => VersionPreference::Http1Only,
        _ => VersionPreference::Either,
    };
    let is_safe = facts.method.is_safe() && facts.method_override.iter().all(http::Method::is_safe);
    let (owner, client) = (admission.counter.session.number, admission.record.connection);
    SendOptions { owner, client, preference, is_safe }
}
