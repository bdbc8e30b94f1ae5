//! Connections that are relayed unread.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tracing::Instrument;

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::record::{RecordSubject, RequestRecord};
use super::refusal::Refused;
use super::state::ProxyState;
use crate::domain::{Authority, Refusal};
use crate::policy::Intent;
use crate::resources::SMALL_BUFFER;
use crate::scheduler;
use crate::session::Caller;
use crate::socket::{self, Socket};
use crate::telemetry::Interruption::{self, Cancelled, UpstreamFailed};
use crate::upstream::LOCAL_ANSWER;

/// Authorizes, and dials.
pub async fn open(
    proxy: &Arc<ProxyState>,
    mut record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    to: &Authority,
) -> Result<(Permit, Socket), Refused> {
    record.subject = RecordSubject::Tunnel(to.clone());
    let (span, admission) = (record.span.clone(), Admission::new(proxy, record, caller).await?);
    let authorized = authorize(admission, Intent::Tunnel(to.clone()), Payload::None).await;
    let mut permit = authorized.map_err(|mut refused| {
        // Every refused name resolves to this one address, so the name is not known here.
        let Refusal { message, fix, .. } = &mut refused.refusal;
        for text in fix.iter_mut().chain([message]) {
            *text = text.replace(&format!("{LOCAL_ANSWER}:"), "HOST:");
        }
        refused
    })?;
    permit.admission.stream.reserve_descriptor().map_err(|it| permit.admission.refuse(it))?;
    permit.begin();
    let to = permit.origin().authority();
    match proxy.upstream.tunnel(&to, &permit.admission).instrument(span).await {
        Ok(upstream) => Ok((permit, upstream)),
        Err(refusal) => Err(permit.admission.refuse(refusal)),
    }
}

/// Watches a client whose connection may be held for an approval. Its end comes after its bytes, so
/// those are read ahead.
pub async fn until_reset(socket: &mut Socket) {
    while socket.peeked().len() < SMALL_BUFFER {
        match socket.peek_more().await {
            Ok(()) => {}
            Err(end) if end.kind() == ErrorKind::UnexpectedEof => break,
            Err(_) => return,
        }
    }
    let unwatched = |cx: &mut Context<'_>| {
        scheduler::note_client_may_have_left(cx);
        Poll::Pending
    };
    poll_fn(unwatched).await
}

/// Each direction ends on its own. A failure of either resets both.
pub async fn relay(
    mut permit: Permit,
    client: Socket,
    upstream: Socket,
    mut inbound: impl FnMut(Bytes) -> io::Result<Bytes>,
) -> Option<Interruption> {
    let counter = permit.admission.counter.clone();
    let (from_client, to_client) = tokio::io::split(client);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let sent = |chunk: Bytes| {
        counter.sent(chunk.len());
        Ok(chunk)
    };
    let received = |chunk| inbound(chunk).inspect(|chunk| counter.received(chunk.len()));
    let outcome = tokio::try_join!(
        pump(from_client, to_upstream, sent, [Cancelled, UpstreamFailed]),
        pump(from_upstream, to_client, received, [UpstreamFailed, Cancelled]),
    );
    permit.finish(outcome.err());
    outcome.err()
}

/// The error is `causes[0]` if reading failed, and `causes[1]` if writing did.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut pass: impl FnMut(Bytes) -> io::Result<Bytes>,
    causes: [Interruption; 2],
) -> Result<(), Interruption> {
    while let Some(chunk) = socket::next_chunk(&mut from).await.map_err(|_| causes[0])? {
        let chunk = pass(chunk).map_err(|_| causes[0])?;
        socket::write_chunk(&mut to, &chunk).await.map_err(|_| causes[1])?;
    }
    // The other side may have closed already.
    let _ = to.shutdown().await;
    Ok(())
}
