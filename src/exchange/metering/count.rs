//! Asking the provider how large a prompt is. That is a request of the session's like any other: it
//! must be allowed, takes the one request path, and gets its own record.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, Limited};

use super::hold::Reservation;
use crate::exchange::approval::NeverAsk;
use crate::exchange::request::{Destination, handle};
use crate::meter::{Counting, Size};
use crate::policy::{Action, Cost, Details, Facts, Inspector, Intent, Verdict};
use crate::resources::Fill;
use crate::session::RateLimit;
use crate::upstream::RequestBody;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE: usize = 64 << 10;

/// `None` if there is no count to be had. The looser bound then stands.
pub fn count<'a>(request: &'a Reservation<'_>, counting: Counting) -> BoxFuture<'a, Option<Size>> {
    Box::pin(async move { tokio::time::timeout(TIMEOUT, send(request, counting)).await.ok()? })
}

async fn send(request: &Reservation<'_>, counting: Counting) -> Option<Size> {
    let Reservation { admission, service, head, facts, .. } = *request;
    // The rest of the query may hold the placeholder, or an API version.
    let query = head.uri.query().unwrap_or("").split('&').filter(|pair| !pair.starts_with("alt="));
    let target = format!("{}?{}", counting.path, Vec::from_iter(query).join("&"));
    let target = PathAndQuery::try_from(target.trim_end_matches('?')).ok()?;
    let facts = Facts {
        method: Method::POST,
        target: target.clone(),
        websocket: false,
        // The prompt is the call's own, which has passed.
        inspections: vec![(Inspector::Model, Details::default())],
        ..facts.clone()
    };
    let origin = facts.origin.clone();
    // Asked first, so that a session which may not count gets no refusal in its records.
    let verdict = admission.evaluate(&Intent::Request(facts.into()));
    let Verdict::Decided(counted) = verdict else { return None };
    // Postern does not spend the uses of a grant on a request of its own.
    let is_free = admission.record.uses.owed(&counted).next().is_none()
        && counted
            .operation
            .is_some_and(|(of, it)| of.index == service.index && it.cost == Cost::Free);
    let session = &admission.counter.session;
    if !is_free
        || matches!(counted.action, Action::Refuse(_))
        || !session.throttle(RateLimit::TokenCount).await
    {
        return None;
    }

    let mut head = head.clone();
    (head.method, head.uri) = (Method::POST, target.into());
    for name in [ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH] {
        head.headers.remove(name);
    }
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    head.headers.insert(CONTENT_LENGTH, counting.body.len().into());
    head.extensions.insert(NeverAsk);
    let host = head.headers.get(HOST).cloned().or_else(|| origin.host_header().try_into().ok());
    // At the gateway and on a WebSocket, the head has no placeholder to swap.
    let service = (counted.action == Action::Swap).then(|| service.name.clone());
    let to = Destination { origin, host: host?, service };
    let mut memory = session.quota.memory();
    memory.reserve(counting.body.len(), Fill::All).ok()?;
    let ((record, caller), body) = (admission.related(), RequestBody::Whole(counting.body.clone()));
    let (head, body) =
        handle(&admission.proxy, record, Ok(caller), to, head, body).await.into_parts();
    let body = Limited::new(body, MAX_RESPONSE).collect().await.ok()?.to_bytes();
    if matches!(
        head.status,
        StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED
    ) {
        admission.proxy.history.learn(request.quirks, |quirks| quirks.cannot_count = true);
    }
    counting.size(&body).filter(|_| head.status.is_success())
}
