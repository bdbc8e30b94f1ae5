//! HTTP/1. Between requests the parser is dropped, so that an idle connection holds no buffers.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

use super::progress::{Departure, Ending, Progress, TrackedBody};
use super::route::{DRAIN_TICK, IDLE_TICK, MAX_HEAD, Route, attribute, boxed};
use super::wire::Http1Wire;
use crate::domain::{Code, Refusal};
use crate::exchange::DownstreamBody;
use crate::resources::{Allocation, Fill};
use crate::socket::{self, BufferTracking, HTTP1_BUFFER, LINGER_SILENCE, Socket};
use crate::upstream::{Backlogged, RequestBody, describe};

/// hyper parses up to this many headers without an allocation.
const FEW_HEADERS: usize = 100;
const MAX_HEADERS: usize = 2000;

enum Exit {
    BetweenRequests,
    Closed,
    /// With the status to give, unless hyper has responded.
    Unreadable(hyper::Error, Option<StatusCode>),
    Failed,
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

async fn finish(route: &impl Route, progress: &Progress, mut socket: Socket, outcome: Exit) {
    let ending = progress.ending.lock().take();
    if matches!(&ending, Some(Ending::Close(upstream)) if upstream.lacked_close_notify()) {
        socket::tls::omit_close_notify(&mut socket);
    }
    match (outcome, ending) {
        (Exit::Closed, Some(Ending::Upgrade(upgrade))) => upgrade(socket).await,
        (Exit::Unreadable(error, status), _) => {
            let response = refuse_unreadable(route, &error, status).await;
            let _ = timeout(LINGER_SILENCE, socket.write_all(&response)).await;
            socket.linger().await;
        }
        (Exit::NoMemory(refusal), _) => attribute(route, *refusal).await.record_only(),
        // Dropping the socket resets it, so that a broken response cannot pass for a whole one.
        (Exit::Failed, _) => {}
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
    let before = progress.started();
    let service = service_fn(|request: Request<Incoming>| {
        let number = progress.start(!request.body().is_end_stream());
        boxed(|| respond(route, progress, number, request)) as BoxFuture<'_, _>
    });
    let mut builder = Builder::new();
    if !has_few_headers(socket.peeked()) {
        builder.max_headers(MAX_HEADERS);
    }
    let socket = Mutex::new(socket);
    let wire = Http1Wire::new(&socket, progress);
    progress.buffers.reset();
    let io = TokioIo::new(BufferTracking { socket: wire, state: &progress.buffers });
    let mut connection = builder
        .preserve_header_case(true)
        .auto_date_header(false)
        // `Departure` watches the client in hyper's place.
        .half_close(true)
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD)
        .max_buf_size(HTTP1_BUFFER)
        .serve_connection(io, service);
    let (mut departure, mut memory) = (Departure::default(), Allocation::memory());
    // A head that has no end yet is not counted as a request, so only this can refuse it.
    let mut count_buffer = || {
        let is_in_head = progress.started() == before;
        let size = progress.buffers.excess(is_in_head);
        let reserved = if is_in_head { memory.reserve(size, Fill::All) } else { Ok(()) };
        reserved.map(|()| memory.set(size))
    };
    let exit = poll_fn(|cx| match connection.poll_without_shutdown(cx) {
        Poll::Ready(Ok(())) => Poll::Ready(Exit::Closed),
        Poll::Ready(Err(error)) if error.is_parse() => Poll::Ready(Exit::Unreadable(error, None)),
        Poll::Ready(Err(_)) => Poll::Ready(Exit::Failed),
        Poll::Pending if progress.is_between_requests_after(before) => {
            Poll::Ready(Exit::BetweenRequests)
        }
        Poll::Pending if departure.poll(cx, &mut socket.lock(), progress).is_ready() => {
            Poll::Ready(Exit::Failed)
        }
        Poll::Pending => match count_buffer() {
            Ok(()) if progress.is_responding() => Poll::Pending,
            Ok(()) => idle.as_mut().poll(cx).map(|()| Exit::IdleTimeout),
            Err(refusal) => Poll::Ready(Exit::NoMemory(Box::new(refusal))),
        },
    });
    let mut exit = exit.await;
    let parts = connection.into_parts();
    socket.lock().put_back(&parts.read_buf);
    if let Exit::Unreadable(_, status) = &mut exit {
        *status = parts.io.inner().socket.rejection;
    }
    exit
}

fn has_few_headers(start: &[u8]) -> bool {
    let mut lines = memchr::memchr_iter(b'\n', start).take(FEW_HEADERS);
    lines.any(|end| start[end + 1..].starts_with(b"\r\n"))
}

async fn respond(
    route: &impl Route,
    progress: &Arc<Progress>,
    number: u64,
    request: Request<Incoming>,
) -> Result<Response<TrackedBody<Backlogged<DownstreamBody>>>, Infallible> {
    let request = request.map(|body| {
        if body.is_end_stream() {
            return RequestBody::Whole(Bytes::new());
        }
        let body = TrackedBody { body, progress: progress.clone(), number, is_response: false };
        RequestBody::Stream(body.boxed_unsync())
    });
    let (mut head, mut body) = route.respond(request).await.into_parts();
    let is_local = matches!(body, DownstreamBody::Whole(_));
    if let DownstreamBody::Upgrade(upgrade) = body {
        *progress.ending.lock() = Some(Ending::Upgrade(upgrade));
        body = DownstreamBody::Whole(Bytes::new());
    } else if let Some(upstream) = head.extensions.remove() {
        // The client gets the same ending. In HTTP/1.1, hyper would chunk the body.
        *progress.ending.lock() = Some(Ending::Close(upstream));
        head.version = Version::HTTP_10;
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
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
                if progress.started() == responded && !has_unsent {
                    return;
                }
            }
        }
        responded = progress.responded();
        timer.as_mut().reset(Instant::now() + tick);
    }
}

/// Records the refusal. Gives the response to send, which is empty without a `status`.
async fn refuse_unreadable(
    route: &impl Route,
    error: &hyper::Error,
    status: Option<StatusCode>,
) -> Vec<u8> {
    let code = if error.is_parse_too_large() { Code::TooLarge } else { Code::BadRequest };
    let refusal = Refusal::new(code, format!("the request cannot be read: {}", describe(error)))
        .fix("send valid HTTP/1.1, or add the host to `tunnel` in the profile");
    let refused = attribute(route, refusal).await;
    let Some(status) = status else {
        refused.record_only();
        return Vec::new();
    };
    let (head, body) = refused.respond_with(route.peer().proxy(), status).into_parts();
    let length = body.len();
    let start = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n");
    let fields = head.headers.iter();
    let fields = fields
        .flat_map(|(name, value)| [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    [start.as_bytes()]
        .into_iter()
        .chain(fields)
        .chain([b"\r\n", &body[..]])
        .flatten()
        .copied()
        .collect()
}
