//! HTTP/1. Between requests the parser is dropped, so that an idle connection holds no buffers.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response};
use http_body::{Body, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::route::{DRAIN_TICK, IDLE_TICK, MAX_HEAD, Route};
use crate::domain::{Code, Refusal};
use crate::exchange::{DownstreamBody, Upgrade};
use crate::resources::{Allocation, Fill};
use crate::socket::{BufferState, BufferTracking, HTTP1_BUFFER, Socket};
use crate::upstream::{Backlogged, BoxError, Polled, RequestBody};

/// Requests are numbered from one. Each field is the number of the last to reach that stage.
#[derive(Default)]
struct Progress {
    started: AtomicU64,
    uploaded: AtomicU64,
    responded: AtomicU64,
    buffers: BufferState,
    upgrade: Mutex<Option<Upgrade>>,
}

enum Exit {
    BetweenRequests,
    Closed(hyper::Result<()>),
    IdleTimeout,
    NoMemory(Box<Refusal>),
}

pub async fn serve(route: Arc<impl Route>, mut socket: Socket) {
    let progress = Arc::new(Progress::default());
    let outcome = {
        let mut idle = pin!(idle(&*route, &progress));
        loop {
            let has_bytes = poll_fn(|cx| match socket.poll_peek_some(cx) {
                Poll::Pending => idle.as_mut().poll(cx).map(|()| false),
                Poll::Ready(has_bytes) => Poll::Ready(has_bytes.is_ok()),
            });
            if !has_bytes.await {
                break Exit::IdleTimeout;
            }
            match Box::pin(serve_requests(&*route, &progress, &mut socket, idle.as_mut())).await {
                Exit::BetweenRequests => {}
                other => break other,
            }
        }
    };
    Box::pin(finish(&*route, &progress, socket, outcome)).await;
}

async fn finish(route: &impl Route, progress: &Progress, socket: Socket, outcome: Exit) {
    let upgrade = progress.upgrade.lock().take();
    match (outcome, upgrade) {
        (Exit::Closed(Ok(())), Some(upgrade)) => upgrade(socket).await,
        (Exit::Closed(Err(error)), _) if error.is_parse() => {
            // hyper has already responded to it.
            record_unread(route, unreadable(&error)).await;
            socket.linger().await;
        }
        (Exit::NoMemory(refusal), _) => record_unread(route, *refusal).await,
        // Dropping the socket resets it, so that a broken response cannot pass for a whole one.
        (Exit::Closed(Err(_)), _) => {}
        _ if progress.buffers.is_unflushed() => {}
        _ if progress.is_uploading() => socket.linger().await,
        _ => socket.close().await,
    }
}

/// Serves requests until none is under way.
async fn serve_requests(
    route: &impl Route,
    progress: &Arc<Progress>,
    socket: &mut Socket,
    mut idle: Pin<&mut impl Future<Output = ()>>,
) -> Exit {
    let before = progress.started.load(Relaxed);
    let service = service_fn(|request| respond(route, progress, request).boxed());
    progress.buffers.reset();
    let io = TokioIo::new(BufferTracking { socket, state: &progress.buffers });
    let mut connection = Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD)
        .max_buf_size(HTTP1_BUFFER)
        .serve_connection(io, service);
    let mut memory = Allocation::memory();
    // A head that has no end yet is not counted as a request, so only this can refuse it.
    let mut count_buffer = || {
        let is_in_head = progress.started.load(Relaxed) == before;
        let size = progress.buffers.excess(is_in_head);
        let reserved = if is_in_head { memory.reserve(size, Fill::All) } else { Ok(()) };
        reserved.map(|()| memory.set(size))
    };
    let exit = poll_fn(|cx| match connection.poll_without_shutdown(cx) {
        Poll::Ready(outcome) => Poll::Ready(Exit::Closed(outcome)),
        Poll::Pending if progress.is_between_requests_after(before) => {
            Poll::Ready(Exit::BetweenRequests)
        }
        Poll::Pending => match count_buffer() {
            Ok(()) => idle.as_mut().poll(cx).map(|()| Exit::IdleTimeout),
            Err(refusal) => Poll::Ready(Exit::NoMemory(Box::new(refusal))),
        },
    });
    let exit = exit.await;
    let parts = connection.into_parts();
    parts.io.into_inner().socket.put_back(&parts.read_buf);
    exit
}

async fn respond(
    route: &impl Route,
    progress: &Arc<Progress>,
    request: Request<Incoming>,
) -> Result<Response<TrackedBody<Backlogged<DownstreamBody>>>, Infallible> {
    let number = progress.started.fetch_add(1, Relaxed) + 1;
    let request = request.map(|body| {
        if body.is_end_stream() {
            progress.uploaded.store(number, Relaxed);
            return RequestBody::Whole(Bytes::new());
        }
        let body = TrackedBody { body, progress: progress.clone(), number, is_response: false };
        RequestBody::Stream(body.boxed_unsync())
    });
    let (mut head, mut body) = route.respond(request).await.into_parts();
    let is_local = matches!(body, DownstreamBody::Whole(_));
    if let DownstreamBody::Upgrade(upgrade) = body {
        *progress.upgrade.lock() = Some(upgrade);
        body = DownstreamBody::Whole(Bytes::new());
    } else if route.peer().shared.stop.is_triggered() || (is_local && progress.is_uploading()) {
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let body = Backlogged::new(body);
    let body = TrackedBody { body, progress: progress.clone(), number, is_response: true };
    Ok(Response::from_parts(head, body))
}

/// Ends once a whole tick has passed with no request open.
async fn idle(route: &impl Route, progress: &Progress) {
    let mut stop = pin!(route.peer().shared.stop.triggered().fuse());
    let (mut tick, mut timer) = (IDLE_TICK, pin!(sleep(IDLE_TICK)));
    let mut responded = 0;
    loop {
        tokio::select! {
            biased;
            () = &mut stop => tick = DRAIN_TICK,
            () = &mut timer => {
                // A client may take its time over the last of a response, while its session lasts.
                let has_unsent = progress.buffers.is_unflushed() && route.peer().has_session();
                if progress.started.load(Relaxed) == responded && !has_unsent {
                    return;
                }
            }
        }
        responded = progress.responded.load(Relaxed);
        timer.as_mut().reset(Instant::now() + tick);
    }
}

async fn record_unread(route: &impl Route, refusal: Refusal) {
    let mut record = route.peer().record(route.via());
    if let Ok(caller) = route.peer().identify(None).await {
        record.attribute_to(&caller.session);
    }
    record.refused(refusal);
}

fn unreadable(error: &hyper::Error) -> Refusal {
    let code = if error.is_parse_too_large() { Code::TooLarge } else { Code::BadRequest };
    Refusal::new(code, format!("the request cannot be read: {error}"))
}

impl Progress {
    fn is_uploading(&self) -> bool {
        self.uploaded.load(Relaxed) != self.started.load(Relaxed)
    }

    fn is_between_requests_after(&self, before: u64) -> bool {
        let started = self.started.load(Relaxed);
        started > before
            && self.responded.load(Relaxed) == started
            && !self.is_uploading()
            && !self.buffers.is_unflushed()
            && self.upgrade.lock().is_none()
    }
}

/// A body that notes its end: for a request, being read to it; for a response, being dropped.
struct TrackedBody<B> {
    body: B,
    progress: Arc<Progress>,
    number: u64,
    is_response: bool,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for TrackedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame =
            ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose().map_err(Into::into)?;
        if !self.is_response
            && (frame.as_ref().is_none_or(|it| it.is_trailers()) || self.body.is_end_stream())
        {
            self.progress.uploaded.fetch_max(self.number, Relaxed);
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> Drop for TrackedBody<B> {
    fn drop(&mut self) {
        if self.is_response {
            self.progress.responded.store(self.number, Relaxed);
        }
    }
}
