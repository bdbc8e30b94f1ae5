//! HTTP/2. Each stream is a task, so that one can be aborted without the others.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::{Builder, SendResponse};
use h2::{Reason, SendStream};
use http::header::{CONTENT_LENGTH, EXPECT, WWW_AUTHENTICATE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::route::{DRAIN_TICK, IDLE_TICK, MAX_HEAD, Route, attribute, boxed};
use super::wire::Http2Wire;
use crate::exchange::{Declined, DownstreamBody, content_length, lists};
use crate::framing::target::HEADER_TABLE_SIZE;
use crate::ingress::protocol::READ_TIMEOUT;
use crate::resources::{self, Allocation, Fill};
use crate::scheduler::child;
use crate::socket::{Coalescing, LINGER, LINGER_SILENCE, Socket};
use crate::upstream::{
    BoxError, Flow, MAX_CLIENT_STREAMS, Polled, RequestBody, StreamReader, streams,
};

/// How far a client may upload ahead of the upstream, unless memory is short.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = MAX_CLIENT_STREAMS * STREAM_WINDOW;
/// What tiny frames may cost beyond their bytes: more than one read can hold.
const FRAME_OVERHEAD: usize = 2 << 20;
/// What is queued for a stream whose client reads slowly.
const SEND_BUFFER: usize = 128 << 10;
/// The memory of a stream that has been refused, and so is no longer counted as a request.
const DISCARDING_TASK: usize = 2 << 10;

pub async fn serve(route: Arc<impl Route>, socket: Socket) {
    // Even a refusal would take the connection's buffers and tables.
    if let Err(refusal) = Allocation::memory().reserve(1, Fill::All) {
        return attribute(&*route, refusal).await.record_only();
    }
    let socket = Socket::new(Http2Wire::new(socket));
    let (socket, flow) = (Coalescing::new(socket), Flow::to_client(STREAM_WINDOW));
    flow.drive(socket.clone(), accept(route, socket, &flow)).await;
}

async fn accept(route: Arc<impl Route>, socket: Coalescing, flow: &Arc<Flow>) -> Option<()> {
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_CLIENT_STREAMS)
        .max_header_list_size(MAX_HEAD as u32)
        .initial_window_size(flow.window())
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(FRAME_OVERHEAD)
        .max_send_buffer_size(SEND_BUFFER)
        .header_table_size(HEADER_TABLE_SIZE)
        .handshake(flow.wrap(&socket));
    let mut connection = Box::pin(timeout(READ_TIMEOUT, handshake)).await.ok()?.ok()?;
    let stop = &route.peer().shared.stop;
    let (mut stopped, mut timer) = (pin!(stop.triggered().fuse()), pin!(sleep(IDLE_TICK)));
    let tasks = TaskTracker::new();
    // Whether no stream was open at the last tick, and none has been since.
    let (mut was_idle, mut sent_goaway) = (false, false);
    let (mut has_quota, mut is_new) = (false, true);
    loop {
        let next = poll_fn(|cx| {
            // On the proxy listener, it is a stream that finds out whose the connection is.
            if !has_quota && let Some(quota) = route.peer().quota() {
                resources::set_current(&quota);
                flow.move_to(&quota, None);
                has_quota = true;
            }
            flow.adjust_window(|window| connection.set_initial_window_size(window));
            connection.poll_accept(cx)
        });
        tokio::select! {
            biased;
            next = next => {
                let (request, reply) = next?.ok()?;
                was_idle = false;
                if std::mem::take(&mut is_new) && stop.is_triggered() {
                    connection.graceful_shutdown();
                }
                let request = request.map(|body| (!body.is_end_stream()).then(|| flow.reader(body)));
                let stream = stream(route.clone(), flow.clone(), request, reply);
                tokio::spawn(child(tasks.track_future(stream)));
                flow.count_streams(tasks.len());
                continue;
            }
            () = &mut stopped => {
                // Some clients do not try again if a GOAWAY comes before their first request.
                if !is_new {
                    connection.graceful_shutdown();
                }
                timer.as_mut().reset(Instant::now() + DRAIN_TICK * if is_new { 2 } else { 1 });
                continue;
            }
            () = &mut timer => {}
        }
        if stop.is_triggered() {
            connection.graceful_shutdown();
        }
        // A client may take its time over the last of a response, while its session lasts.
        let has_unsent =
            (connection.has_streams() || socket.is_blocked()) && route.peer().has_session();
        if std::mem::replace(&mut was_idle, tasks.is_empty() && !has_unsent) {
            if sent_goaway {
                // The client has not acknowledged the GOAWAY, or does not read.
                return None;
            }
            connection.graceful_shutdown();
            sent_goaway = true;
        }
        let tick = IDLE_TICK / if sent_goaway || stop.is_triggered() { 24 } else { 1 };
        timer.as_mut().reset(Instant::now() + tick);
    }
}

/// Dropping `reply`, or the stream that it becomes, before the response's end resets the stream.
async fn stream(
    route: Arc<impl Route>,
    flow: Arc<Flow>,
    request: Request<Option<StreamReader>>,
    mut reply: SendResponse<Bytes>,
) {
    let is_head = request.method() == Method::HEAD;
    if request.body().is_some() && lists(request.headers(), &EXPECT, "100-continue") {
        let mut interim = Response::new(());
        *interim.status_mut() = StatusCode::CONTINUE;
        let _ = reply.send_informational(interim);
    }
    let (request, unread) = recoverable(request);
    // Boxed, so that a long response does not keep the memory that its request took.
    let mut responding = boxed(|| route.respond(request));
    let responded = poll_fn(move |cx| match responding.poll_unpin(cx) {
        Poll::Ready(response) => {
            let is_local = matches!(response.body(), DownstreamBody::Whole(_));
            let ends_upload = is_local || !response.status().is_success();
            Poll::Ready(send_head(&mut reply, response, is_head).zip(Some(ends_upload)))
        }
        Poll::Pending => reply.poll_reset(cx).map(|_| None),
    });
    let Some(((body, mut stream), ends_upload)) = responded.await else { return };
    if body.is_end_stream() {
        drop(body);
    } else if streams::send_body(body, &mut stream, &flow).await.is_err() {
        return stream.send_reset(Reason::INTERNAL_ERROR);
    }
    // Dropping the request's body would reset the stream, and curl then shows that, not the error.
    if let Some(unread) = unread.filter(|_| ends_upload) {
        Box::pin(timeout(LINGER, discard(unread))).await.ok();
    }
}

fn send_head(
    reply: &mut SendResponse<Bytes>,
    response: Response<DownstreamBody>,
    is_head: bool,
) -> Option<(DownstreamBody, SendStream<Bytes>)> {
    let (mut head, mut body) = response.into_parts();
    if head.extensions.get::<Declined>().is_some() {
        reply.send_reset(Reason::REFUSED_STREAM);
        return None;
    }
    if head.status == StatusCode::UNAUTHORIZED && asks_for_ntlm(&head.headers) {
        reply.send_reset(Reason::HTTP_1_1_REQUIRED);
        return None;
    }
    if let Some(length @ 1..) = body.size_hint().exact() {
        head.headers.insert(CONTENT_LENGTH, length.into());
        if is_head {
            body = DownstreamBody::Whole(Bytes::new());
        }
    }
    let stream = reply.send_response(Response::from_parts(head, ()), body.is_end_stream());
    Some((body, stream.ok()?))
}

/// Browsers cannot finish an NTLM login that starts on HTTP/2. Like IIS, Postern has them start
/// again on HTTP/1.1, unless the server also takes a login that is not tied to a connection.
fn asks_for_ntlm(headers: &HeaderMap) -> bool {
    let offers = headers.get_all(WWW_AUTHENTICATE);
    offers.iter().any(|offer| offer == "NTLM")
        && offers.iter().all(|offer| offer == "NTLM" || offer == "Negotiate")
}

async fn discard(unread: oneshot::Receiver<StreamReader>) {
    let mut memory = Allocation::memory();
    memory.set(DISCARDING_TASK);
    let Ok(Ok(mut body)) = timeout(LINGER_SILENCE, unread).await else { return };
    while let Ok(Some(Ok(_))) = timeout(LINGER_SILENCE, poll_fn(|cx| body.poll_frame(cx))).await {}
}

/// The body comes back if it is dropped before its end.
fn recoverable(
    request: Request<Option<StreamReader>>,
) -> (Request<RequestBody>, Option<oneshot::Receiver<StreamReader>>) {
    let (head, body) = request.into_parts();
    let Some(body) = body else {
        return (Request::from_parts(head, RequestBody::Whole(Bytes::new())), None);
    };
    let (remaining, (back, unread)) = (content_length(&head.headers), oneshot::channel());
    let body = RecoverableBody { stream: Some((body, back)), remaining }.boxed_unsync();
    (Request::from_parts(head, RequestBody::Stream(body)), Some(unread))
}

struct RecoverableBody {
    stream: Option<(StreamReader, oneshot::Sender<StreamReader>)>,
    /// Of an announced length, which h2 holds the client to.
    remaining: Option<u64>,
}

impl Body for RecoverableBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Some((body, _)) = &mut self.stream else { return Poll::Ready(None) };
        let frame = ready!(body.poll_frame(cx)).transpose()?;
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.remaining = self.remaining.map(|left| left.saturating_sub(length as u64));
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl Drop for RecoverableBody {
    fn drop(&mut self) {
        if let Some((body, back)) = self.stream.take().filter(|(body, _)| !body.is_end_stream()) {
            let _ = back.send(body);
        }
    }
}
