//! Connections to upstreams: resolving, checking addresses, dialling and pooling.

mod backlog;
mod body;
mod corporate;
mod dial;
mod failure;
mod flow;
mod guard;
mod http1;
mod http2;
mod lenient;
mod pool;
pub mod postgres;
mod receive;
mod resolve;
mod settings;
pub mod streams;

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use hickory_proto::rr::{RData, RecordType};
use http::{Request, Response};
use tokio::time::timeout;
use tracing::debug;

use crate::credential::Scrubber;
use crate::domain::{Authority, Host, HostName, Origin, Refusal, Timings};
use crate::resources::{Allocation, Fill, NODE, ResourceKind};
use crate::socket::Socket;
pub use backlog::{Backlogged, compact};
use body::BodyKind;
pub use body::{BoxError, Polled, RequestBody, ResponseBody, with_guard};
use dial::Purpose;
pub use dial::{Dialer, Requester, WasSent};
pub use failure::{bypass_advice, describe, timed_out};
use failure::{no_response, unreachable};
pub use flow::{Flow, MAX_CLIENT_STREAMS};
pub use guard::{AddressClass, LOCAL_ANSWER, LOCAL_ANSWER_V6, classify};
pub use http1::authenticates_connection;
pub use lenient::{CloseDelimited, Lenient, WireState};
use pool::{Checkout, Connection};
pub use pool::{IDLE_CONNECTIONS, OwnerId, VersionPreference};
pub use receive::StreamReader;
pub use resolve::Unresolved;
use resolve::{Addresses, RESOLUTION_DELAY};
pub use settings::{CorporateProxy, UpstreamSettings};

const MAX_RESPONSE_HEAD: u32 = 128 << 10;
/// A request is retried only after a stale connection, or a server that is shutting down.
const MAX_ATTEMPTS: u8 = 4;
/// Resolving a name takes a socket for each family of address.
pub const DESCRIPTORS_TO_RESOLVE: usize = 2;
const INTERNAL_CALL_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_INTERNAL_RESPONSE: usize = 4 << 20;

pub struct Upstream {
    current: ArcSwap<Dialer>,
}

/// Which connections a request may use, and whether it may be retried.
#[derive(Clone, Copy)]
pub struct SendOptions {
    pub owner: OwnerId,
    /// Tells the client's connection from the owner's others.
    pub client: u64,
    pub preference: VersionPreference,
    /// Its method is safe (RFC 9110), so it may be retried even if the upstream may have seen it.
    pub is_safe: bool,
}

pub struct UpstreamFailure {
    pub refusal: Refusal,
    /// The upstream may have acted on the request.
    pub sent: bool,
    /// It has promised that it did not, and the client may send the request again.
    pub is_declined: bool,
}

/// Why a request got no response.
enum SendError {
    Unsent(Box<Request<RequestBody>>),
    /// The request was consumed, but the server guarantees that it did not process it.
    Declined,
    /// The same, because it serves this request only over HTTP/1.1.
    NeedsHttp1,
    Lost(BoxError),
}

impl SendError {
    fn lost(error: impl Into<BoxError>) -> Self {
        Self::Lost(error.into())
    }

    fn as_str(&self) -> &'static str {
        match self {
            Self::Unsent(_) => "unsent",
            Self::Declined => "declined",
            Self::NeedsHttp1 => "needs HTTP/1.1",
            Self::Lost(_) => "lost",
        }
    }
}

impl Upstream {
    pub fn new(dialer: Dialer) -> Arc<Self> {
        Arc::new(Self { current: ArcSwap::from_pointee(dialer) })
    }

    /// Requests in flight keep their connections. Later ones dial under the new settings.
    pub fn reconfigure(&self, dialer: Dialer) {
        self.current.store(Arc::new(dialer));
    }

    pub fn response_timeout(&self) -> Duration {
        self.current.load().settings.response_timeout
    }

    /// Scrubs the corporate proxy's login, if that proxy could echo it in a response for `origin`.
    pub fn login_scrubber(&self, origin: &Origin) -> Option<Arc<Scrubber>> {
        if origin.tls {
            return None;
        }
        let dialer = self.current.load();
        dialer.proxy_that_resolves(&origin.authority())?;
        dialer.login_scrubber.clone()
    }

    /// Sends a request whose URI is a path and whose `Host` is set. No redirect is followed.
    /// `on_send` is called just before each attempt.
    pub async fn send(
        &self,
        origin: &Origin,
        requester: &dyn Requester,
        SendOptions { owner, client, mut preference, is_safe }: SendOptions,
        mut request: Request<RequestBody>,
        mut on_send: impl FnMut(),
    ) -> Result<Response<ResponseBody>, UpstreamFailure> {
        let (denied, mut sent) = (requester.denied_addresses(), false);
        for attempt in 0..MAX_ATTEMPTS {
            let mut checkout =
                Checkout::new(self.current.load().generation, origin, denied, owner, client);
            let pooled = checkout.take(preference).ok();
            // A server may close a pooled connection just as we use it.
            let may_repeat = pooled.is_some() && is_safe;
            let connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.dial(origin, requester, preference, &mut checkout))
                    .await
                    .map_err(|refusal| UpstreamFailure { refusal, sent, is_declined: false })?,
            };
            requester.timings().set_address(connection.address());
            let may_retry = may_repeat || matches!(connection, Connection::Http2(_));
            let copy = if may_retry { duplicate(&request) } else { None };
            on_send();
            let response = match connection {
                Connection::Http1(it) => it.send(request).await.map(|r| r.map(BodyKind::Http1)),
                Connection::Http2(it) => it.send(request).await.map(|r| r.map(BodyKind::Http2)),
            };
            let error = match response {
                Ok(response) => {
                    return Ok(response.map(|kind| ResponseBody::new(kind, checkout)));
                }
                Err(error) => error,
            };
            debug!(%origin, attempt = attempt + 1, cause = error.as_str(), "no response");
            match (&error, &copy) {
                (SendError::NeedsHttp1, Some(_)) => preference = VersionPreference::Http1Only,
                (SendError::NeedsHttp1, None) => checkout.avoid_http2(),
                // The other idle connections are older than this one, so probably stale too.
                _ => checkout.close_idle(),
            }
            sent |= matches!(error, SendError::Lost(_));
            request = match (error, copy) {
                (SendError::Unsent(request), _) => *request,
                (SendError::Declined | SendError::NeedsHttp1, Some(copy)) => copy,
                (SendError::Lost(_), Some(copy)) if may_repeat => copy,
                (SendError::Declined | SendError::NeedsHttp1, None) => break,
                (SendError::Lost(why), _) => {
                    let refusal = no_response(origin, &*why);
                    return Err(UpstreamFailure { refusal, sent, is_declined: false });
                }
            };
            debug!(%origin, "the request is safe to retry");
        }
        Err(UpstreamFailure {
            refusal: unreachable(&origin.authority(), "it declined the request")
                .fix("send it again"),
            sent,
            is_declined: !sent,
        })
    }

    async fn dial(
        &self,
        origin: &Origin,
        requester: &dyn Requester,
        preference: VersionPreference,
        checkout: &mut Checkout,
    ) -> Result<Connection, Refusal> {
        let (dialer, timings) = (self.current.load_full(), requester.timings());
        let dialling = async {
            let mut dial_lock = None;
            let offer_http2 = loop {
                match checkout.take(preference) {
                    Ok(connection) => return Ok(connection),
                    Err(Some(lock)) if dial_lock.is_none() => {
                        dial_lock = Some(lock.lock_owned().await)
                    }
                    Err(lock) => break lock.is_some(),
                }
            };
            let _dial_lock = dial_lock.filter(|_| offer_http2);
            let mut descriptors = Allocation::descriptors();
            let limit = dialer.settings.connect_timeout / 2;
            if let Some(freed) = wait_to_dial(&mut descriptors, checkout, preference, limit).await?
            {
                return Ok(freed);
            }
            let purpose = Purpose::Requests(requester.denied_addresses());
            let mut connection =
                dialer.open(origin, offer_http2, purpose, timings, Some(requester)).await?;
            descriptors.set(1);
            connection.count_descriptor(descriptors);
            if offer_http2 {
                checkout.negotiated(&connection);
            }
            Ok(connection)
        };
        with_timeout(dialer.settings.connect_timeout, &origin.authority(), timings, dialling).await
    }

    pub async fn tunnel(
        &self,
        to: &Authority,
        requester: &dyn Requester,
    ) -> Result<Socket, Refusal> {
        let (dialer, timings) = (self.current.load_full(), requester.timings());
        let dialling = dialer.connect(to, Purpose::Tunnel(requester.denied_addresses()), timings);
        with_timeout(dialer.settings.connect_timeout, to, timings, dialling).await
    }

    /// The addresses of a name that a sandbox may be told. Empty if it must not learn any, or if
    /// they would not lead it back to Postern.
    pub async fn addresses(
        &self,
        name: &HostName,
        kind: RecordType,
    ) -> Result<Vec<IpAddr>, Unresolved> {
        let dialer = self.current.load_full();
        let (settings, host) = (&dialer.settings, Host::Name(name.clone()));
        if settings.connect_to.keys().any(|pinned| pinned.host == host)
            || settings.proxy.iter().any(|proxy| proxy.resolves && !proxy.bypass.contains(&host))
        {
            return Ok(Vec::new());
        }
        let mut addresses = if kind == RecordType::A {
            dialer.resolver.family(name, kind).await?
        } else {
            // Postern dials by name, so a sandbox loses nothing by not learning a late address.
            let Addresses { mut first, later } = dialer.resolver.addresses(name).await?;
            if first.iter().all(IpAddr::is_ipv4) {
                first = timeout(RESOLUTION_DELAY, later).await.unwrap_or_default();
            }
            first
        };
        addresses.retain(|address| match classify(*address) {
            AddressClass::Public => true,
            AddressClass::Private => {
                settings.private_hosts.contains(&host) && !address.is_loopback()
            }
            AddressClass::Never => false,
        });
        Ok(addresses)
    }

    /// Records other than addresses.
    pub async fn records(
        &self,
        name: &HostName,
        kind: RecordType,
    ) -> Result<Vec<RData>, Unresolved> {
        self.current.load_full().resolver.records(name, kind).await
    }

    /// Makes a call of Postern's own, such as a token exchange, to an absolute URL.
    pub async fn fetch(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Refusal> {
        self.fetch_up_to(MAX_INTERNAL_RESPONSE, request).await
    }

    /// The same, for a response of up to `limit` bytes.
    pub async fn fetch_up_to(
        &self,
        limit: usize,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, Refusal> {
        let (to, dialer) = (Origin::of_url(request.uri())?.authority(), self.current.load_full());
        let timings = Timings::default();
        let call = dialer.fetch(request, limit, &timings);
        with_timeout(INTERNAL_CALL_TIMEOUT, &to, &timings, call).await
    }
}

/// Waits for the descriptors that a dial takes. Gives a pooled connection if one is free first.
async fn wait_to_dial(
    descriptors: &mut Allocation,
    checkout: &mut Checkout,
    preference: VersionPreference,
    limit: Duration,
) -> Result<Option<Connection>, Refusal> {
    let (mut waited, longest_pause) = (Duration::ZERO, Duration::from_millis(200));
    while waited < limit && !descriptors.try_set(DESCRIPTORS_TO_RESOLVE, Fill::All) {
        if waited.is_zero() {
            NODE.count_wait(ResourceKind::Descriptors);
        }
        let pause = waited.clamp(Duration::from_millis(5), longest_pause);
        tokio::time::sleep(pause).await;
        waited += pause;
        if let Ok(connection) = checkout.take(preference) {
            return Ok(Some(connection));
        }
    }
    descriptors.reserve(DESCRIPTORS_TO_RESOLVE, Fill::All).map(|()| None)
}

/// `None` if its body streams.
pub fn duplicate(request: &Request<RequestBody>) -> Option<Request<RequestBody>> {
    let RequestBody::Whole(body) = request.body() else { return None };
    let mut copy = Request::new(RequestBody::Whole(body.clone()));
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
}

async fn with_timeout<T>(
    limit: Duration,
    to: &Authority,
    timings: &Timings,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    // It is kept until its phase has been read.
    let mut work = pin!(timeout(limit, work));
    let outcome = (&mut work).await.unwrap_or_else(|_| Err(timed_out(to, limit, timings)));
    outcome.inspect_err(|error| debug!(%to, code = %error.code, %error, "the upstream failed"))
}
