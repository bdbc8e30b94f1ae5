//! A WebSocket, once the upstream has agreed to it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http::header::{SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use hyper_util::rt::TokioIo;

use super::authorize::Permit;
use super::response::DownstreamBody;
use super::{headers, mcp, metering, tunnel};
use crate::credential::{ScrubFrames, ScrubStream};
use crate::domain::Dialect;
use crate::policy::Facts;
use crate::resources::{Fill, SMALL_BUFFER};
use crate::socket::Socket;
use crate::upstream::{ResponseBody, bypass_advice};

pub async fn upgrade(
    mut permit: Permit,
    facts: Arc<Facts>,
    mut response: Response<ResponseBody>,
    scrub: ScrubStream,
) -> Response<DownstreamBody> {
    // The upgrade is free. Its messages are the calls.
    let is_metered = permit.meter.take().is_some_and(|it| it.dialect == Dialect::OpenaiResponses);
    let under_tools = permit.reads_tools().cloned();
    let is_unread = scrub.is_idle() && !is_metered && under_tools.is_none();
    let is_plain = is_unread || !response.headers().contains_key(SEC_WEBSOCKET_EXTENSIONS);
    let is_as_asked = facts.websocket && headers::lists(response.headers(), &UPGRADE, "websocket");
    let upgraded = hyper::upgrade::on(&mut response).await;
    let (Ok(upstream), true) = (upgraded, is_as_asked && is_plain) else {
        let fix = bypass_advice(&facts.origin.authority());
        return permit.refuse(headers::unreadable("protocol or extension").fix(fix));
    };
    let (mut head, _) = response.into_parts();
    let normalized = headers::normalize_response(&mut head, &scrub);
    if let Err(refusal) = normalized.and(permit.admission.stream.reserve_descriptor()) {
        return permit.refuse(refusal);
    }
    headers::announce_websocket(&mut head.headers);
    let upstream = Socket::new(TokioIo::new(upstream)).allow_missing_close_notify();
    let mut frames = (!scrub.is_idle()).then(|| ScrubFrames::new(scrub));
    let mut memory = permit.admission.counter.session.quota.memory();
    let scrubbed = move |chunk: Bytes| {
        let Some(frames) = &mut frames else { return Ok(chunk) };
        let passed = frames.push(chunk)?;
        let held = frames.memory().saturating_sub(SMALL_BUFFER);
        memory.reserve(held, Fill::All).map(|()| passed).map_err(std::io::Error::other)
    };
    let relay = move |client| match under_tools {
        _ if is_metered => {
            metering::websocket::relay(permit, facts, client, upstream, scrubbed).boxed()
        }
        Some(facts) => mcp::relay(permit, facts, client, upstream, scrubbed).boxed(),
        None => tunnel::relay(permit, client, upstream, scrubbed).map(drop).boxed(),
    };
    Response::from_parts(head, DownstreamBody::Upgrade(Box::new(relay)))
}
