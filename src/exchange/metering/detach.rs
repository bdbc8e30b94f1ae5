//! Reading a response to its end, for its usage, after the client has left.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Response;

use crate::exchange::response::{DownstreamBody, Relay};
use crate::exchange::state::ProxyState;
use crate::scheduler;
use crate::session::StreamHandle;
use crate::upstream::Polled;

/// A response that goes on in a task of its own if it is dropped before its end.
pub struct Detachable {
    stage: Option<DetachStage>,
    stream_handle: StreamHandle,
    proxy: Arc<ProxyState>,
}

enum DetachStage {
    Head(BoxFuture<'static, Response<DownstreamBody>>),
    Body(Box<Relay>),
}

pub async fn detachable(
    proxy: Arc<ProxyState>,
    stream_handle: StreamHandle,
    forward: BoxFuture<'static, Response<DownstreamBody>>,
) -> Response<DownstreamBody> {
    let mut detachable =
        Box::new(Detachable { stage: Some(DetachStage::Head(forward)), stream_handle, proxy });
    let response = poll_fn(|cx| match &mut detachable.stage {
        Some(DetachStage::Head(forward)) => forward.as_mut().poll(cx),
        _ => Poll::Pending,
    });
    let response = response.await;
    detachable.stage = None;
    response.map(|body| match body {
        DownstreamBody::Relayed(relay) => {
            detachable.stage = Some(DetachStage::Body(relay));
            DownstreamBody::Detachable(detachable)
        }
        other => other,
    })
}

impl Detachable {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        match &mut self.stage {
            Some(DetachStage::Body(relay)) => relay.poll_frame(cx),
            _ => Poll::Ready(None),
        }
    }

    pub fn is_over(&self) -> bool {
        match &self.stage {
            Some(DetachStage::Head(_)) => false,
            Some(DetachStage::Body(relay)) => relay.is_over(),
            None => true,
        }
    }
}

impl Drop for Detachable {
    fn drop(&mut self) {
        // A session that has ended, or lost the permission, gets nothing more.
        if self.is_over() || self.stream_handle.was_aborted() {
            return;
        }
        let (stage, stream_handle) = (self.stage.take(), self.stream_handle.clone());
        let timeout = self.proxy.upstream.response_timeout();
        self.proxy.tasks.spawn(scheduler::child(async move {
            if stream_handle.take_over() {
                let _ = tokio::time::timeout(timeout, finish(stage)).await;
            }
        }));
    }
}

async fn finish(stage: Option<DetachStage>) -> Option<()> {
    let mut relay = match stage? {
        DetachStage::Body(relay) => relay,
        DetachStage::Head(forward) => match forward.await.into_body() {
            DownstreamBody::Relayed(relay) => relay,
            _ => return None,
        },
    };
    loop {
        poll_fn(|cx| relay.poll_frame(cx)).await?.ok()?;
    }
}
