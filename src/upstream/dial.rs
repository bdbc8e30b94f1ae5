//! From a name to a verified connection: DNS, the address check, TCP and the TLS handshake.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, FusedFuture, FutureExt};
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use http::header::HOST;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Limited, StreamBody};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tracing::debug;

use super::failure::{describe, handshake_failure, no_response, unreachable};
use super::guard::{AddressClass, classify, wrapped};
use super::lenient::CloseDelimited;
use super::pool::Connection;
use super::resolve::{Addresses, Resolver};
use super::{CorporateProxy, RequestBody, SendError, UpstreamSettings, corporate, http1, http2};
use crate::credential::Scrubber;
use crate::domain::{
    Authority, Code, ConfiguredHosts, Host, Origin, Phase, Refusal, Secret, Timings,
};
use crate::policy::DeniedAddresses;
use crate::resources::{Allocation, Fill};
use crate::socket::{self, Socket, Tcp};
use crate::tls::{self, MAX_MISSING_ISSUERS, MissingIssuer, Verifier};

/// How long an attempt runs before the next address is tried in parallel (RFC 8305).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// The sandbox's request that a connection is for.
pub trait Requester: Sync {
    fn denied_addresses(&self) -> &DeniedAddresses;
    fn timings(&self) -> &Timings;
    /// Gets an intermediate certificate that a server left out, from the URL that the server named.
    fn download_issuer(&self, origin: Origin, url: Uri) -> BoxFuture<'_, Option<Bytes>>;
}

/// The `[upstream]` settings, with the resolver and the TLS configs that are built from them.
pub struct Dialer {
    /// Differs after each reload, so that pools can drop connections made under older settings.
    pub(super) generation: u64,
    pub(super) settings: UpstreamSettings,
    pub(super) resolver: Resolver,
    pub(super) login_scrubber: Option<Arc<Scrubber>>,
    proxy_login: Option<HeaderValue>,
    own_listeners: Vec<SocketAddr>,
    verifier: Arc<Verifier>,
    http1_only: Arc<ClientConfig>,
    either_version: Arc<ClientConfig>,
    pub(super) postgres: Arc<ClientConfig>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose<'a> {
    Requests(&'a DeniedAddresses),
    Tunnel(&'a DeniedAddresses),
    /// Postern's own call, to an address that the config chose.
    Internal,
}

impl<'a> Purpose<'a> {
    fn denied(self) -> &'a DeniedAddresses {
        match self {
            Self::Requests(denied) | Self::Tunnel(denied) => denied,
            Self::Internal => DeniedAddresses::NONE,
        }
    }
}

/// In the extensions of one of Postern's own requests, it tells whether the server may have seen it.
#[derive(Clone, Default)]
pub struct WasSent(Arc<AtomicBool>);

impl WasSent {
    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Dialer {
    pub fn new(
        settings: &UpstreamSettings,
        proxy_credentials: Option<&Secret>,
        own_listeners: Vec<SocketAddr>,
    ) -> anyhow::Result<Self> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        let verifier = Arc::new(Verifier::new(&settings.extra_roots)?.asking_for_issuers());
        let tls = tls::client_config_with(verifier.clone())?;
        let with_alpn = |protocols: &[&[u8]]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            Arc::new(tls)
        };
        let scrubber = |login| Arc::new(Scrubber::new(std::slice::from_ref(login)));
        Ok(Self {
            generation: GENERATIONS.fetch_add(1, Ordering::Relaxed),
            resolver: Resolver::new(&settings.resolvers)?,
            settings: settings.clone(),
            proxy_login: proxy_credentials.map(corporate::login).transpose()?,
            login_scrubber: proxy_credentials.map(scrubber),
            own_listeners,
            verifier,
            http1_only: with_alpn(&[b"http/1.1"]),
            either_version: with_alpn(&[b"h2", b"http/1.1"]),
            postgres: tls::postgres::client_config(tls),
        })
    }

    pub(super) async fn open(
        &self,
        origin: &Origin,
        offer_http2: bool,
        purpose: Purpose<'_>,
        timings: &Timings,
        requester: Option<&dyn Requester>,
    ) -> Result<Connection, Refusal> {
        let to = origin.authority();
        // Few corporate proxies allow CONNECT to port 80, so they get plain HTTP in absolute form.
        let proxy = self.proxy_that_resolves(&to).filter(|_| !origin.tls && !offer_http2);
        let (socket, http2) = match proxy {
            Some(proxy) => (self.dial_proxy(proxy, purpose, timings).await?, false),
            None if origin.tls => {
                self.connect_tls(&to, offer_http2, purpose, timings, requester).await?
            }
            None => (self.connect(&to, purpose, timings).await?, offer_http2),
        };
        debug!(%origin, http2, "opened a new connection");
        let address = timings.measured().address;
        if http2 {
            let connection = http2::Connection::new(socket, origin, address).await;
            return connection.map(Connection::Http2).map_err(|why| no_response(origin, &why));
        }
        let login = self.proxy_login.clone();
        let proxy = proxy.map(|_| http1::ForwardProxy { origin: origin.clone(), login });
        let connection = http1::Connection::new(socket, origin.tls, proxy, address).await;
        Ok(Connection::Http1(Box::new(connection.map_err(|why| no_response(origin, &why))?)))
    }

    /// Says whether the server chose HTTP/2.
    async fn connect_tls(
        &self,
        to: &Authority,
        offer_http2: bool,
        purpose: Purpose<'_>,
        timings: &Timings,
        requester: Option<&dyn Requester>,
    ) -> Result<(Socket, bool), Refusal> {
        let name = server_name(to)?;
        let config = if offer_http2 { &self.either_version } else { &self.http1_only };
        let mut downloads = 0..MAX_MISSING_ISSUERS;
        loop {
            let socket = self.connect(to, purpose, timings).await?;
            let handshake = socket::tls::connect(socket, config.clone(), name.clone());
            let error = match timings.time(Phase::Tls, handshake).await {
                Ok(connected) => return Ok(connected),
                Err(error) => error,
            };
            let failure = handshake_failure(to, &error);
            let missing = downloads.next().and(MissingIssuer::url_in(&error)).zip(requester);
            let Some((url, requester)) = missing else { return Err(failure) };
            let Ok(uri) = Uri::try_from(url) else { return Err(failure) };
            let Ok(origin) = Origin::of_url(&uri) else { return Err(failure) };
            let fix = format!(
                "add \"GET {}\" to `allow` in the profile, so that Postern can download the missing \
                 intermediate certificate, or add that or its CA to `extra_roots` under [upstream]",
                origin.host_header()
            );
            let issuer =
                requester.download_issuer(origin, uri).await.ok_or_else(|| failure.fix(fix))?;
            self.verifier.add_issuer(url, &issuer);
        }
    }

    /// One call to an absolute URL. It is not pooled: a sandbox must not reuse a connection that
    /// skipped its address check.
    pub(super) async fn fetch(
        &self,
        request: Request<Bytes>,
        limit: usize,
        timings: &Timings,
    ) -> Result<Response<Bytes>, Refusal> {
        let origin = Origin::of_url(request.uri())?;
        let to = origin.authority();
        let (mut head, body) = request.into_parts();
        let host = HeaderValue::try_from(origin.host_header());
        head.headers.insert(HOST, host.map_err(|why| unreachable(&to, why))?);
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        let purpose = match head.extensions.get() {
            Some(ConfiguredHosts(hosts))
                if !hosts.iter().any(|it| *it == to.host || self.is_private(it)) =>
            {
                Purpose::Requests(DeniedAddresses::NONE)
            }
            _ => Purpose::Internal,
        };
        let Connection::Http1(http1) = self.open(&origin, false, purpose, timings, None).await?
        else {
            return Err(unreachable(&to, "it chose HTTP/2, which was not offered"));
        };
        head.extensions.get().inspect(|sent: &&WasSent| sent.0.store(true, Ordering::Relaxed));
        let response = http1.send(Request::from_parts(head, RequestBody::Whole(body))).await;
        let response = response.map_err(|error| match error {
            SendError::Lost(why) => no_response(&origin, &*why),
            _ => unreachable(&to, "it closed the connection"),
        });
        let (head, mut body) = response?.into_parts();
        let frames =
            futures_util::stream::poll_fn(|cx| body.poll_frame(cx).map_err(io::Error::other));
        let body = Limited::new(StreamBody::new(frames), limit).collect().await;
        let body = body.map_err(|why| unreachable(&to, describe(&*why)))?;
        if head.extensions.get().is_some_and(CloseDelimited::lacked_close_notify) {
            return Err(unreachable(
                &to,
                "its response has no length, and may have been cut short",
            ));
        }
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    pub(super) async fn connect(
        &self,
        to: &Authority,
        purpose: Purpose<'_>,
        timings: &Timings,
    ) -> Result<Socket, Refusal> {
        let resolve = || timings.time(Phase::Dns, self.allowed_addresses(to, purpose));
        let Some(proxy) = self.proxy_for(to) else {
            return connect_to_any(to, resolve().await?, purpose, timings).await;
        };
        let Addresses { first, later } = match self.proxy_that_resolves(to) {
            Some(_) => Addresses::only(vec![to.to_string()]),
            None => resolve().await?.filter_map(|it| Some(it.to_string())),
        };
        let mut targets = stream::iter(first).chain(later.map(stream::iter).flatten_stream());
        let mut outcome = Err(unreachable(to, "the name has no address"));
        while let Some(target) = targets.next().await {
            let socket = self.dial_proxy(proxy, purpose, timings).await?;
            let tunnel = corporate::connect(socket, &target, self.proxy_login.as_ref());
            let tunnel = timings.time(Phase::Connect, tunnel).await;
            outcome = tunnel.map_err(|why| unreachable(to, describe(&*why)));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// By the config alone, as whoever owns a name chooses what it resolves to.
    fn is_private(&self, host: &Host) -> bool {
        self.settings.private_hosts.contains(host)
            || match host {
                Host::Ip(address) => classify(*address) == AddressClass::Private,
                Host::Name(name) => name.as_str() == "localhost",
            }
    }

    fn proxy_for(&self, to: &Authority) -> Option<&CorporateProxy> {
        let direct = |proxy: &CorporateProxy| {
            proxy.bypass.contains(&to.host) || self.settings.connect_to.contains_key(to)
        };
        self.settings.proxy.as_ref().filter(|proxy| !direct(proxy))
    }

    pub(super) fn proxy_that_resolves(&self, to: &Authority) -> Option<&CorporateProxy> {
        self.proxy_for(to).filter(|proxy| proxy.resolves && to.host.name().is_some())
    }

    async fn dial_proxy(
        &self,
        proxy: &CorporateProxy,
        purpose: Purpose<'_>,
        timings: &Timings,
    ) -> Result<Socket, Refusal> {
        let at = &proxy.address;
        debug!(proxy = %at, "dialling through the corporate proxy");
        let reached = async {
            let addresses = timings.time(Phase::Dns, self.addresses(at)).await?;
            connect_to_any(at, addresses, purpose, timings).await
        };
        reached.await.map_err(|failure| {
            tracing::warn!("the corporate proxy: {failure}");
            Refusal::new(Code::UpstreamUnreachable, "the corporate proxy cannot be reached")
        })
    }

    async fn allowed_addresses<'a>(
        &'a self,
        to: &'a Authority,
        purpose: Purpose<'a>,
    ) -> Result<Addresses<'a, SocketAddr>, Refusal> {
        let pinned = self.settings.connect_to.get(to);
        let private = purpose == Purpose::Internal
            || pinned.is_some()
            || self.settings.private_hosts.contains(&to.host);
        let limit = if private { AddressClass::Private } else { AddressClass::Public };
        // In `connect_to`, the operator chose the address.
        let denied = if pinned.is_some() { DeniedAddresses::NONE } else { purpose.denied() };
        let is_denied = move |address: &SocketAddr| {
            let inner = if let IpAddr::V6(outer) = address.ip() { wrapped(outer) } else { None };
            denied.contains(*address)
                || inner.is_some_and(|it| denied.contains((it, address.port()).into()))
        };
        let class_of = move |address: &SocketAddr| {
            if self.is_own_listener(*address) || is_denied(address) {
                AddressClass::Never
            } else {
                classify(address.ip())
            }
        };
        let mut addresses = self.addresses(pinned.unwrap_or(to)).await?;
        let mut least_restricted = addresses.first.iter().map(class_of).min();
        if least_restricted > Some(limit) {
            addresses.first.extend(addresses.later.await);
            addresses = Addresses::only(addresses.first);
            least_restricted = addresses.first.iter().map(class_of).min();
        }
        let is_denied = addresses.first.iter().any(is_denied);
        let addresses = addresses.filter_map(move |it| (class_of(&it) <= limit).then_some(it));
        let refusal = |what| Refusal::new(Code::PrivateAddress, format!("{to} is at {what}"));
        match least_restricted {
            _ if !addresses.first.is_empty() => Ok(addresses),
            Some(AddressClass::Private) => Err(refusal("a private address")
                .fix(format!("add \"{}\" to `private_hosts` under [upstream]", to.host))),
            _ if is_denied => Err(refusal("an address that the policy denies")),
            _ => Err(refusal("an address that is never dialled for a sandbox")),
        }
    }

    async fn addresses<'a>(
        &'a self,
        at: &'a Authority,
    ) -> Result<Addresses<'a, SocketAddr>, Refusal> {
        let addresses = match &at.host {
            Host::Ip(address) => Addresses::only(vec![*address]),
            Host::Name(name) => {
                self.resolver.addresses(name).await.map_err(|why| unreachable(at, why))?
            }
        };
        Ok(addresses.filter_map(|address| Some(SocketAddr::new(address, at.port))))
    }

    fn is_own_listener(&self, address: SocketAddr) -> bool {
        // Only an address of this host can be bound.
        let is_local = |address: IpAddr| {
            let bound = UdpSocket::bind((address, 0));
            !bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
        };
        self.own_listeners.iter().filter(|own| own.port() == address.port()).any(|own| {
            own.ip().to_canonical() == address.ip()
                || (own.ip().is_unspecified() && is_local(address.ip()))
        })
    }
}

pub(super) fn server_name(to: &Authority) -> Result<ServerName<'static>, Refusal> {
    match &to.host {
        Host::Ip(address) => Ok(ServerName::from(*address)),
        Host::Name(name) => ServerName::try_from(name.to_string())
            .map_err(|_| unreachable(to, "no certificate can hold that name")),
    }
}

async fn connect_to_any(
    to: &Authority,
    addresses: Addresses<'_, SocketAddr>,
    purpose: Purpose<'_>,
    timings: &Timings,
) -> Result<Socket, Refusal> {
    let _timer = timings.start(Phase::Connect);
    let note = |address: &SocketAddr| timings.set_address(Some(address.to_string().into()));
    let (mut untried, mut later) = (VecDeque::from(addresses.first), addresses.later.fuse());
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::ErrorKind::NotFound;
    let mut more_descriptors = Allocation::descriptors();
    let stream = loop {
        // The caller has counted two attempts.
        let may_try = more_descriptors.try_set(attempts.len().saturating_sub(1), Fill::All);
        let next = may_try.then(|| untried.pop_front()).flatten();
        let next = next.inspect(|address| debug!(%to, %address, "dialling")).inspect(note);
        attempts.extend(next.map(TcpStream::connect));
        match tokio::time::timeout(CONNECTION_ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(stream))) => break stream,
            Ok(Some(Err(error))) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Err(Refusal::new(Code::Overloaded, "Postern has run out of descriptors"));
            }
            Ok(Some(Err(error))) => {
                debug!(%to, %error, "a connection attempt failed");
                failure = error.kind();
            }
            Ok(None) if later.is_terminated() => return Err(unreachable(to, failure)),
            Ok(None) => untried.extend((&mut later).await),
            Err(_) => {}
        }
        // The two families take turns.
        for (turn, address) in (&mut later).now_or_never().into_iter().flatten().enumerate() {
            untried.insert((2 * turn).min(untried.len()), address);
        }
    };
    let peer = stream.peer_addr().ok().inspect(note);
    debug!(%to, ?peer, "connected");
    socket::tune((&stream).into()).map_err(|error| unreachable(to, error.kind()))?;
    Ok(Socket::new(match purpose {
        Purpose::Tunnel(_) => Tcp::new(stream),
        Purpose::Requests(_) | Purpose::Internal => Tcp::for_requests(stream),
    }))
}
