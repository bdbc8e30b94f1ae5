//! What a sandbox can ask of Postern itself, on the proxy listener or at `postern.internal`.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::peer::{PROXY_LOGIN, Peer, token_in};
use super::{gateway, metadata, target};
use crate::credential::google::METADATA_FLAVOR;
use crate::domain::{Code, Refusal, Time, Usd, Via};
use crate::exchange::presign::{PresignRequest, presign};
use crate::exchange::{
    self, Admission, BEARER, Destination, DownstreamBody, Refused, RequestRecord, no_service,
};
use crate::resources::{self, Allocation, Buffer, Fill, SMALL_BUFFER};
use crate::session::{Caller, RateLimit};
use crate::telemetry::Outcome;
use crate::upstream::RequestBody;
use crate::{scheduler, store};

/// Larger bodies can go through the gateway.
const MAX_BODY: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const JSON: &str = "application/json";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    token: Option<String>,
    service: String,
    method: String,
    args: Option<Map<String, Value>>,
}

pub async fn respond(peer: &Peer, head: Parts, body: RequestBody) -> Response<DownstreamBody> {
    if head.uri.path().starts_with(gateway::PREFIX) {
        return gateway::respond(peer, head, body).await;
    }
    Box::pin(route(peer, head, body)).await
}

async fn route(peer: &Peer, head: Parts, body: RequestBody) -> Response<DownstreamBody> {
    let mut record = peer.record(Via::Call);
    record.describe(peer.proxy(), &target::own_origin(), &head);
    let token = token_in(&head, [&*BEARER, &*PROXY_LOGIN]);
    if let Some(caller) = peer.proxy().sessions.at(peer.source).filter(|_| token.is_none()) {
        record.attribute_to(&caller.session);
    }
    let proxy = peer.proxy();
    let served = match (&head.method, head.uri.path()) {
        (&Method::POST, "/api/proxy") => match call(peer, &mut record, token, body).await {
            Ok((caller, to, request, _buffer)) => {
                let (head, body) = request.map(RequestBody::Whole).into_parts();
                return exchange::handle(proxy, record, Ok(caller), to, head, body).await;
            }
            Err(refusal) => Err(Refused { record, refusal }),
        },
        (&Method::POST, "/api/presign") => url(peer, record, token, body).await,
        (&Method::GET, "/api/session") => session(peer, record, token).await,
        (&Method::GET, "/api/ca") => {
            let pem = proxy.sessions.config().ca.pem().to_owned();
            Ok(ok(&mut record, "application/x-pem-file", pem))
        }
        _ if metadata::is_asked(&head) => for_google(peer, record, token, head.uri.path()).await,
        _ => {
            let refusal = Refusal::bad_request("Postern has nothing at this path, for this method").fix(
                "use /gateway/SERVICE/…, POST /api/proxy, POST /api/presign, GET /api/session or GET /api/ca",
            );
            Err(Refused { record, refusal })
        }
    };
    served.unwrap_or_else(|refused| refused.respond(proxy))
}

/// Turns a named operation into the request that a direct call would be.
async fn call(
    peer: &Peer,
    record: &mut RequestRecord,
    token: Option<String>,
    body: RequestBody,
) -> Result<(Caller, Destination, http::Request<Bytes>, Allocation), Refusal> {
    let (call, mut buffer): (Call, _) = read_json(peer, token.as_deref(), body).await?;
    let caller = peer.caller(record, call.token.or(token).as_deref(), false).await?;
    record.attribute_to(&caller.session);
    buffer.move_to(&caller.session.quota);
    let service = peer.proxy().sessions.config().config.policy.service(&call.service).cloned();
    let service = service.ok_or_else(|| no_service(&call.service))?;
    let mut args = call.args.unwrap_or_default();
    if let Some((snapshot, operation)) =
        caller.session.snapshot().zip(service.operation(&call.method))
    {
        snapshot.permissions.add_variables(operation, &mut args);
        if let Some(own) = snapshot.permissions.policy.service(&service.name) {
            service.add_placeholder(operation, &snapshot.credential(own).placeholder, &mut args);
        }
    }
    let (origin, mut request) = service.call(&call.method, args)?;
    if let length @ 1.. = request.body().len() {
        request.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    let to = target::destination(origin, b"")?;
    Ok((caller, Destination { service: Some(service.name.clone()), ..to }, request, buffer))
}

async fn url(
    peer: &Peer,
    mut record: Box<RequestRecord>,
    token: Option<String>,
    body: RequestBody,
) -> Result<Response<DownstreamBody>, Refused> {
    let (mut request, _buffer): (PresignRequest, _) =
        match read_json(peer, token.as_deref(), body).await {
            Ok(read) => read,
            Err(refusal) => return Err(Refused { record, refusal }),
        };
    let caller = peer.caller(&mut record, request.token.take().or(token).as_deref(), false).await;
    let admission = Admission::new(peer.proxy(), record, caller).await?;
    let (mut permit, body) = presign(admission, request).await?;
    Ok(ok(&mut permit.admission.record, JSON, format!("{body}\n")))
}

async fn session(
    peer: &Peer,
    mut record: Box<RequestRecord>,
    token: Option<String>,
) -> Result<Response<DownstreamBody>, Refused> {
    let caller = peer.caller(&mut record, token.as_deref(), false).await;
    let mut admission = Admission::new(peer.proxy(), record, caller).await?;
    let body = describe(&admission).await.map_err(|refusal| admission.refuse(refusal))?;
    Ok(ok(&mut admission.record, JSON, format!("{body}\n")))
}

async fn for_google(
    peer: &Peer,
    mut record: Box<RequestRecord>,
    token: Option<String>,
    path: &str,
) -> Result<Response<DownstreamBody>, Refused> {
    let caller = peer.caller(&mut record, token.as_deref(), false).await;
    let mut admission = Admission::new(peer.proxy(), record, caller).await?;
    let found = metadata::look_up(&admission.snapshot, path);
    let (status, content_type, body) = found.map_err(|refusal| admission.refuse(refusal))?;
    let mut response = reply(&mut admission.record, status, content_type, body);
    let (name, flavor) = METADATA_FLAVOR;
    response.headers_mut().insert(name, HeaderValue::from_static(flavor));
    Ok(response)
}

async fn describe(
    Admission { proxy, snapshot, counter, .. }: &Admission,
) -> Result<Value, Refusal> {
    if !counter.session.throttle(RateLimit::StoreRead).await {
        return Err(Refusal::new(Code::RateLimited, "this session asks about itself too often"));
    }
    let stored = proxy.sessions.peek(&counter.session).await.map_err(|_| store::unavailable())?;
    let pool = match &snapshot.record.pool {
        Some(name) => proxy.store.pool(name).await.map_err(|_| store::unavailable())?,
        None => None,
    };
    let left = |budget: Usd, spent: Usd| (budget - spent).max(Usd::ZERO);
    let own_left = snapshot.budget().map(|budget| left(budget, stored.usage.cost_usd));
    let pool_left = pool.map(|pool| left(pool.budget, pool.spent));
    let operations = snapshot
        .permissions
        .operations()
        .map(|(service, it)| format!("{}.{}", service.name, it.name));
    let grants = snapshot.permissions.grants().iter().filter(|it| !it.is_used_up());
    // Who made a grant is not for the sandbox to know.
    let grants = grants.map(|it| {
        json!({
            it.permission.key(): it.permission.text(),
            "uses_left": it.uses_left(),
            "expires_at": it.expires_at,
        })
    });
    let placeholders = snapshot
        .placeholders()
        .into_iter()
        .map(|it| (it.service.name.to_string(), it.placeholder.clone()));
    Ok(json!({
        "id": snapshot.record.id,
        "profile": snapshot.record.profile,
        "permissions": snapshot.permissions.profile.describe(),
        "operations": operations.collect::<Vec<_>>(),
        "grants": grants.collect::<Vec<_>>(),
        "placeholders": Value::from_iter(placeholders),
        "usage": stored.usage,
        "budget_usd": snapshot.budget(),
        "held_usd": stored.held,
        "remaining_usd": own_left.into_iter().chain(pool_left).min(),
        "expires_at": proxy.sessions.expires_at(&snapshot.record, Time::now()),
    }))
}

/// The token may be in the body, so until that is read the client may be unauthenticated.
async fn read_json<T: DeserializeOwned + Send + 'static>(
    peer: &Peer,
    token: Option<&str>,
    mut body: RequestBody,
) -> Result<(T, Allocation), Refusal> {
    let known = peer.identify(token).await;
    let is_known = known.is_ok();
    let quota =
        known.map_or_else(|_| peer.shared.pending.quota.clone(), |it| it.session.quota.clone());
    resources::set_current(&quota);
    // Or one HTTP/2 connection could fill the shared memory, and have too few to be aborted.
    let _slot = (!is_known).then(|| peer.shared.pending.enter(peer.source, scheduler::current()));
    let mut buffer = Buffer::new(&quota);
    let mut reserve = async |bytes: usize| {
        if !is_known && bytes > SMALL_BUFFER {
            peer.shared.pending.evict_for(peer.source, bytes.min(MAX_BODY), Fill::Half).await;
        }
        buffer.reserve(bytes, 0).await
    };
    let mut text = Vec::new();
    let reading = async {
        while text.len() as u64 + body.size_hint().lower() <= MAX_BODY as u64 {
            let Some(frame) = body.frame().await else { return Ok(()) };
            let frame = frame.map_err(|_| Refusal::bad_request("the request's body broke off"))?;
            let chunk = frame.into_data().unwrap_or_default();
            reserve(text.len() + chunk.len()).await?;
            text.extend_from_slice(&chunk);
        }
        Err(exchange::too_large(MAX_BODY))
    };
    let stalled = |_| Refusal::bad_request("the request's body stalled");
    tokio::time::timeout(BODY_TIMEOUT, reading).await.map_err(stalled)??;
    let size = text.len() + tree_size(&text);
    reserve(size).await?;
    let memory = buffer.finish(size);
    // Building a tree of values costs several times what a scan does.
    let parsed = exchange::parse(8 * text.len(), move || {
        let wrong = |why: String| format!("the body is not what this call takes: {why:.200}");
        serde_json::from_slice(&text).map_err(|why| Refusal::bad_request(wrong(why.to_string())))
    });
    Ok((parsed.await?, memory))
}

/// At most what the values of a JSON text take once parsed. Punctuation inside strings counts too.
fn tree_size(text: &[u8]) -> usize {
    const OBJECT: usize = 700;
    const VALUE: usize = 128;
    let objects = memchr::memchr_iter(b'{', text).count();
    text.len() + objects * OBJECT + memchr::memchr2_iter(b'[', b',', text).count() * VALUE
}

fn ok(
    record: &mut RequestRecord,
    content_type: &'static str,
    body: String,
) -> Response<DownstreamBody> {
    reply(record, StatusCode::OK, content_type, body)
}

/// Finishes the record too.
fn reply(
    record: &mut RequestRecord,
    status: StatusCode,
    content_type: &'static str,
    body: String,
) -> Response<DownstreamBody> {
    (record.outcome, record.status) = (Outcome::Allow, Some(status));
    record.finish(None);
    let mut response = Response::new(DownstreamBody::Whole(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
