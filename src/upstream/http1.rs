//! An HTTP/1.1 connection. It has no task of its own: the request that holds it drives it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Fuse, FusedFuture, FutureExt};
use futures_util::task::AtomicWaker;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::coop;

use super::body::{Polled, RequestBody};
use super::lenient::{CloseDelimited, Lenient, WireState};
use super::{Backlogged, MAX_RESPONSE_HEAD, SendError};
use crate::domain::Origin;
use crate::resources::{Allocation, Fill, ResourceQuota};
use crate::socket::{BufferState, BufferTracking, HTTP1_BUFFER, Socket};

/// hyper reserves room for this many, which stays untouched.
const MAX_HEADERS: usize = 2000;
static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

pub struct Connection {
    sender: SendRequest<RequestBody>,
    driver: Fuse<BoxFuture<'static, hyper::Result<()>>>,
    buffers: Arc<BufferState>,
    memory: Allocation,
    pub(super) descriptor: Allocation,
    driver_waker: Arc<DriverWaker>,
    /// Wakes `driver_waker`.
    waker: Waker,
    forward_proxy: Option<ForwardProxy>,
    wire: Arc<WireState>,
    is_tls: bool,
    pub(super) address: Option<Arc<str>>,
    /// A client has logged in on it, so it is that client's alone.
    pub is_authenticated: bool,
    /// How long it may rest, if the server has said when it will close it.
    idle_limit: Option<Duration>,
}

/// Forwards to the task that waits on the driver, if one does. hyper keeps the last waker that it
/// was given, and would otherwise wake an earlier request's task, or this one while it runs.
#[derive(Default)]
struct DriverWaker(AtomicWaker);

impl Wake for DriverWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake();
    }
}

/// Set where the peer is a corporate proxy that carries plain HTTP to `origin`.
pub struct ForwardProxy {
    pub origin: Origin,
    pub login: Option<HeaderValue>,
}

pub struct Http1Body {
    pub body: Incoming,
    pub connection: Option<Box<Connection>>,
}

impl Connection {
    pub async fn new(
        socket: Socket,
        is_tls: bool,
        forward_proxy: Option<ForwardProxy>,
        address: Option<Arc<str>>,
    ) -> hyper::Result<Self> {
        let buffers = Arc::<BufferState>::default();
        let wire = Arc::<WireState>::default();
        let socket = Lenient::new(socket, wire.clone());
        let (sender, connection) = Builder::new()
            .preserve_header_case(true)
            // For the names that came over HTTP/2. Some servers know only this spelling.
            .title_case_headers(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_RESPONSE_HEAD as usize)
            .max_buf_size(HTTP1_BUFFER)
            .handshake(TokioIo::new(BufferTracking { socket, state: buffers.clone() }))
            .await?;
        let driver = connection.with_upgrades().boxed().fuse();
        let driver_waker = Arc::<DriverWaker>::default();
        let waker = driver_waker.clone().into();
        Ok(Self {
            sender,
            driver,
            buffers,
            memory: Allocation::memory(),
            descriptor: Allocation::descriptors(),
            driver_waker,
            waker,
            forward_proxy,
            wire,
            is_tls,
            address,
            is_authenticated: false,
            idle_limit: None,
        })
    }

    /// Whether it is open and has no request, or part of one, left in it.
    pub fn is_idle(&self) -> bool {
        !self.driver.is_terminated() && !self.is_busy() && !self.wire.was_repaired.load(Relaxed)
    }

    /// Whether the server may close it before a request that is sent now arrives.
    pub fn is_expiring(&self, idle_since: Instant) -> bool {
        self.idle_limit.is_some_and(|limit| idle_since.elapsed() >= limit)
    }

    /// hyper is ready for the next request while the end of the last is still in its buffer.
    fn is_busy(&self) -> bool {
        !self.driver.is_terminated() && (!self.sender.is_ready() || self.buffers.is_unflushed())
    }

    /// Counts it against `quota`. False if that has no space for it.
    pub(super) fn try_move_to(&mut self, quota: &Arc<ResourceQuota>) -> bool {
        let fits = self.descriptor.fits_in(quota) && self.memory.fits_in(quota);
        if fits {
            self.descriptor.move_to(quota);
            self.memory.move_to(quota);
        }
        fits
    }

    /// Notices if the server has closed an idle connection.
    pub fn is_still_idle(&mut self) -> bool {
        self.drive(&mut noop_context());
        self.is_idle()
    }

    pub async fn send(
        mut self: Box<Self>,
        mut request: Request<RequestBody>,
    ) -> Result<Response<Http1Body>, SendError> {
        *request.version_mut() = Version::HTTP_11;
        if let Some(ForwardProxy { origin, login }) = &self.forward_proxy {
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            // RFC 9112, section 3.2.4.
            let target = if target == "*" { "" } else { target };
            *request.uri_mut() =
                Uri::try_from(format!("{origin}{target}")).map_err(SendError::lost)?;
            request.headers_mut().extend(login.clone().map(|login| (PROXY_AUTHORIZATION, login)));
        }
        self.is_authenticated |= authenticates_connection(request.headers());
        self.wire.has_new_request.store(true, Relaxed);
        let request = request.map(|body| match body {
            RequestBody::Stream(body) => RequestBody::Stream(Backlogged::new(body).boxed_unsync()),
            whole => whole,
        });
        self.buffers.begin_head();
        // Out of coop budget, the task would be deferred with the no-op waker and never woken.
        let mut response = pin!(coop::unconstrained(self.sender.try_send_request(request)));
        let response = poll_fn(|cx| {
            self.drive(cx);
            let polled = response.poll_unpin(&mut noop_context());
            if polled.is_pending() {
                self.memory
                    .reserve(self.buffers.excess(true), Fill::Response)
                    .map_err(SendError::lost)?;
            }
            polled.map(Ok)
        });
        let mut response = response.await?.map_err(|mut failure| match failure.take_message() {
            Some(request) => SendError::Unsent(Box::new(request)),
            None => SendError::lost(failure.into_error()),
        })?;
        self.stop_waiting();
        if response.status() == StatusCode::SWITCHING_PROTOCOLS && !self.driver.is_terminated() {
            // The driver must finish, because that is when hyper hands over the upgraded socket.
            (&mut self.driver).await.map_err(SendError::lost)?;
        }
        let headers = response.headers();
        self.idle_limit = idle_limit(headers);
        if self.is_tls
            && !response.body().is_end_stream()
            && !headers.contains_key(CONTENT_LENGTH)
            && !headers.contains_key(TRANSFER_ENCODING)
        {
            response.extensions_mut().insert(CloseDelimited(self.wire.clone()));
        }
        Ok(response.map(|body| Http1Body { body, connection: Some(self) }))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.driver_waker.0.register(cx.waker());
        // A failure reaches the caller through the response or its body.
        let _ = self.driver.poll_unpin(&mut Context::from_waker(&self.waker));
        self.memory.set(self.buffers.excess(false));
    }

    /// Unregisters the request's task, which now has what it waited for.
    fn stop_waiting(&self) {
        self.driver_waker.0.take();
    }
}

impl Http1Body {
    /// Waits until the request body is sent or has failed. Call it after reading the response.
    pub fn poll_request_sent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(connection) = self.connection.as_mut().filter(|connection| connection.is_busy())
        {
            connection.drive(cx);
            if connection.is_busy() {
                return Poll::Pending;
            }
            connection.stop_waiting();
        }
        Poll::Ready(())
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some(connection) = &mut self.connection else { return Poll::Ready(None) };
        connection.stop_waiting();
        let mut frame = Pin::new(&mut self.body).poll_frame(&mut noop_context());
        if frame.is_pending() {
            connection.drive(cx);
            frame = Pin::new(&mut self.body).poll_frame(&mut noop_context());
        }
        if frame.is_ready() {
            connection.stop_waiting();
        }
        frame.map_err(Into::into)
    }
}

/// For futures that only the driver can complete. It has just been polled, so they need no waker.
fn noop_context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// A second short of `Keep-Alive: timeout=5`, which Node and Apache send.
fn idle_limit(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = headers.get(&KEEP_ALIVE)?.to_str().ok()?.split(',');
    let seconds = parameters.find_map(|it| it.trim().strip_prefix("timeout="))?.parse().ok()?;
    let timeout = Duration::from_secs(seconds);
    Some(timeout.saturating_sub(Duration::from_secs(1)).max(timeout / 2))
}

/// These schemes log in the connection itself, in several requests that must all use it.
pub fn authenticates_connection(headers: &HeaderMap) -> bool {
    let authorization = headers.get(AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let scheme = authorization.split(|byte| *byte == b' ').next().unwrap_or_default();
    scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
}
