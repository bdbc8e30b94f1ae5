//! An HTTP/2 connection, which carries many requests of one session at once.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::Reason;
use h2::client::{Builder, SendRequest};
use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri, Version};
use http_body::Body;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::flow::DOWNLOAD_WINDOW;
use super::{BoxError, Flow, MAX_RESPONSE_HEAD, RequestBody, SendError, StreamReader, streams};
use crate::domain::Origin;
use crate::resources;
use crate::socket::{Coalescing, LINGER, Socket};

const MAX_STREAMS: usize = 128;
/// How much an upstream may send ahead of a slow reader, unless memory is short or it serves downloads.
const STREAM_WINDOW: u32 = 512 << 10;
/// Covers every stream's window, so that unread responses cannot stall the other streams.
const CONNECTION_WINDOW: u32 = MAX_STREAMS as u32 * DOWNLOAD_WINDOW;
/// h2's limit on the overhead of small DATA frames: more than one read can hold.
const FRAME_OVERHEAD: usize = 4 << 20;

#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Bytes>,
    pub(super) flow: Arc<Flow>,
    tls: bool,
    pub(super) address: Option<Arc<str>>,
    /// Dropped once neither the pool nor a request has the connection.
    _in_use: Arc<oneshot::Sender<()>>,
}

pub struct Http2Body {
    pub body: StreamReader,
    request_body: Option<AbortOnDropHandle<Result<(), BoxError>>>,
}

impl Connection {
    pub async fn new(
        socket: Socket,
        origin: &Origin,
        address: Option<Arc<str>>,
    ) -> Result<Self, h2::Error> {
        let (coalescing, flow) = (Coalescing::new(socket), Flow::to_server(STREAM_WINDOW));
        let (sender, mut connection) = Builder::new()
            .enable_push(false)
            .initial_window_size(flow.window())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(100)
            .max_header_list_size(MAX_RESPONSE_HEAD)
            .data_frame_budget(FRAME_OVERHEAD)
            .max_frame_size(64 << 10)
            .max_send_buffer_size(128 << 10)
            .handshake(flow.wrap(&coalescing))
            .await?;
        let (driven, (in_use, unused)) = (flow.clone(), oneshot::channel());
        // It ends once the last sender and the last stream are dropped.
        tokio::spawn(resources::scope(async move {
            let running = poll_fn(|cx| {
                driven.adjust_window(|window| connection.set_initial_window_size(window));
                connection.poll_unpin(cx)
            });
            // A server that does not read the GOAWAY would otherwise keep it open for ever.
            let abandoned = async {
                let _ = unused.await;
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                biased;
                () = driven.drive(coalescing, running) => {}
                () = abandoned => {}
            }
        }));
        Ok(Self { sender, flow, tls: origin.tls, address, _in_use: Arc::new(in_use) })
    }

    pub fn is_open(&mut self) -> bool {
        matches!(
            self.sender.poll_ready(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Ok(()))
        )
    }

    pub fn has_capacity(&self, streams: usize) -> bool {
        streams < MAX_STREAMS.min(self.sender.current_max_send_streams())
    }

    pub async fn send(
        mut self,
        request: Request<RequestBody>,
    ) -> Result<Response<Http2Body>, SendError> {
        let (mut head, body) = request.into_parts();
        let host = head.headers.remove(HOST).ok_or_else(|| SendError::lost("no host"))?;
        let mut uri = head.uri.into_parts();
        uri.scheme = Some(if self.tls { Scheme::HTTPS } else { Scheme::HTTP });
        uri.authority = Some(Authority::try_from(host.as_bytes()).map_err(SendError::lost)?);
        head.uri = Uri::from_parts(uri).map_err(SendError::lost)?;
        head.version = Version::HTTP_2;
        let empty = body.is_end_stream();
        if head.headers.remove(TRANSFER_ENCODING).is_some() && empty {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }

        let sent = self.sender.send_request(Request::from_parts(head, ()), empty);
        let (response, mut stream) = sent.map_err(|_| SendError::Declined)?;
        let request_body = match body {
            _ if empty => None,
            RequestBody::Whole(bytes) => {
                // If the stream has failed, awaiting the response reports the error.
                let _ = stream.send_data(bytes, true);
                None
            }
            body => {
                let flow = self.flow.clone();
                Some(AbortOnDropHandle::new(tokio::spawn(resources::scope(async move {
                    let sent = streams::send_body(body, &mut stream, &flow).await;
                    sent.inspect_err(|_| stream.send_reset(Reason::CANCEL))
                }))))
            }
        };
        let error = match response.await {
            Ok(response) => {
                let body = |body| Http2Body { body: self.flow.reader(body), request_body };
                return Ok(response.map(body));
            }
            Err(error) => error,
        };
        if error.is_remote() && error.reason() == Some(Reason::HTTP_1_1_REQUIRED) {
            return Err(SendError::NeedsHttp1);
        }
        // RFC 9113, section 8.7: the server has promised that it did nothing with these.
        let refused = error.reason() == Some(Reason::REFUSED_STREAM);
        if error.is_remote() && (error.is_go_away() || refused) {
            return Err(SendError::Declined);
        }
        Err(match request_body.and_then(FutureExt::now_or_never) {
            Some(Ok(Err(cause))) => SendError::Lost(cause),
            _ => SendError::lost(error),
        })
    }
}

impl Http2Body {
    /// Waits until the request body is sent or has failed.
    pub fn poll_request_sent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(request_body) = &mut self.request_body {
            ready!(Pin::new(request_body).poll(cx)).ok();
            self.request_body = None;
        }
        Poll::Ready(())
    }
}
