//! From a name to a verified connection: DNS, the address check, TCP and the TLS handshake.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use http::HeaderValue;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tracing::debug;

use super::guard::{AddressClass, classify};
use super::pool::Connection;
use super::resolve::Resolver;
use super::{CorporateProxy, UpstreamSettings, corporate, http1, http2};
use crate::credential::Scrubber;
use crate::domain::{Authority, Code, Host, Origin, Refusal, Secret};
use crate::resources::{Allocation, Fill};
use crate::socket::{self, Socket, Tcp};

/// How long an attempt runs before the next address is tried in parallel (RFC 8305).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// The `[upstream]` settings, with the resolver and the TLS configs that are built from them.
pub struct Dialer {
    /// Differs after each reload, so that pools can drop connections made under older settings.
    pub(super) generation: u64,
    pub(super) settings: UpstreamSettings,
    pub(super) resolver: Resolver,
    pub(super) login_scrubber: Option<Arc<Scrubber>>,
    proxy_login: Option<HeaderValue>,
    own_listeners: Vec<SocketAddr>,
    http1_only: Arc<ClientConfig>,
    either_version: Arc<ClientConfig>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Requests,
    Tunnel,
    /// Postern's own call, to an address that the config chose.
    Internal,
}

impl Dialer {
    pub fn new(
        settings: &UpstreamSettings,
        proxy_credentials: Option<&Secret>,
        own_listeners: Vec<SocketAddr>,
    ) -> anyhow::Result<Self> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        let tls = crate::tls::client_config(&settings.extra_roots)?;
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
            http1_only: with_alpn(&[b"http/1.1"]),
            either_version: with_alpn(&[b"h2", b"http/1.1"]),
        })
    }

    pub(super) async fn open(
        &self,
        origin: &Origin,
        offer_http2: bool,
        purpose: Purpose,
    ) -> Result<Connection, Refusal> {
        let to = origin.authority();
        // Few corporate proxies allow CONNECT to port 80, so they get plain HTTP in absolute form.
        let proxy = self.proxy_that_resolves(&to).filter(|_| !origin.tls && !offer_http2);
        let (socket, http2) = match proxy {
            Some(proxy) => (self.dial_proxy(proxy, purpose).await?, false),
            None if origin.tls => {
                let name = match &origin.host {
                    Host::Ip(address) => ServerName::from(*address),
                    Host::Name(name) => ServerName::try_from(name.to_string())
                        .map_err(|_| unreachable(&to, "no certificate can hold that name"))?,
                };
                let config = if offer_http2 { &self.either_version } else { &self.http1_only };
                let socket = self.connect(&to, purpose).await?;
                let handshake = socket::tls::connect(socket, config.clone(), name);
                handshake.await.map_err(|error| handshake_failure(&to, &error))?
            }
            None => (self.connect(&to, purpose).await?, offer_http2),
        };
        debug!(%origin, http2, "opened a new connection");
        if http2 {
            let connection = http2::Connection::new(socket, origin).await;
            return connection.map(Connection::Http2).map_err(|why| unreachable(&to, why));
        }
        let login = self.proxy_login.clone();
        let proxy = proxy.map(|_| http1::ForwardProxy { origin: origin.clone(), login });
        let connection = http1::Connection::new(socket, proxy).await;
        Ok(Connection::Http1(Box::new(connection.map_err(|why| unreachable(&to, why))?)))
    }

    pub(super) async fn connect(
        &self,
        to: &Authority,
        purpose: Purpose,
    ) -> Result<Socket, Refusal> {
        let Some(proxy) = self.proxy_for(to) else {
            return connect_to_any(to, self.allowed_addresses(to, purpose).await?, purpose).await;
        };
        let targets = match self.proxy_that_resolves(to) {
            Some(_) => vec![to.to_string()],
            None => self
                .allowed_addresses(to, purpose)
                .await?
                .iter()
                .map(SocketAddr::to_string)
                .collect(),
        };
        let mut outcome = Err(unreachable(to, "the name has no address"));
        for target in targets {
            let socket = self.dial_proxy(proxy, purpose).await?;
            let tunnel = corporate::connect(socket, &target, self.proxy_login.as_ref()).await;
            outcome = tunnel.map_err(|why| unreachable(to, why));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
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
        purpose: Purpose,
    ) -> Result<Socket, Refusal> {
        let at = &proxy.address;
        debug!(proxy = %at, "dialling through the corporate proxy");
        let reached = async { connect_to_any(at, self.addresses(at).await?, purpose).await };
        reached.await.map_err(|failure| {
            tracing::warn!("the corporate proxy: {failure}");
            Refusal::new(Code::UpstreamUnreachable, "the corporate proxy cannot be reached")
        })
    }

    async fn allowed_addresses(
        &self,
        to: &Authority,
        purpose: Purpose,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let pinned = self.settings.connect_to.get(to);
        let private = purpose == Purpose::Internal
            || pinned.is_some()
            || self.settings.private_hosts.contains(&to.host);
        let limit = if private { AddressClass::Private } else { AddressClass::Public };
        let class_of = |address: &SocketAddr| {
            if self.is_own_listener(*address) {
                AddressClass::Never
            } else {
                classify(address.ip())
            }
        };
        let mut addresses = self.addresses(pinned.unwrap_or(to)).await?;
        let least_restricted = addresses.iter().map(class_of).min();
        addresses.retain(|address| class_of(address) <= limit);
        let refusal = |what| Refusal::new(Code::PrivateAddress, format!("{to} is at {what}"));
        match least_restricted {
            _ if !addresses.is_empty() => Ok(addresses),
            Some(AddressClass::Private) => Err(refusal("a private address")
                .fix(format!("add \"{}\" to `private_hosts` under [upstream]", to.host))),
            _ => Err(refusal("an address that is never dialled for a sandbox")),
        }
    }

    async fn addresses(&self, at: &Authority) -> Result<Vec<SocketAddr>, Refusal> {
        let addresses = match &at.host {
            Host::Ip(address) => vec![*address],
            Host::Name(name) => {
                self.resolver.addresses(name).await.map_err(|why| unreachable(at, why))?
            }
        };
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, at.port)).collect())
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

async fn connect_to_any(
    to: &Authority,
    addresses: Vec<SocketAddr>,
    purpose: Purpose,
) -> Result<Socket, Refusal> {
    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::ErrorKind::NotFound;
    let mut more_descriptors = Allocation::descriptors();
    let stream = loop {
        // The caller has counted two attempts.
        let may_try = more_descriptors.try_set(attempts.len().saturating_sub(1), Fill::All);
        let next = may_try.then(|| untried.next()).flatten();
        let next = next.inspect(|address| debug!(%to, %address, "dialling"));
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
            Ok(None) => return Err(unreachable(to, failure)),
            Err(_) => {}
        }
    };
    debug!(%to, peer = ?stream.peer_addr().ok(), "connected");
    socket::tune((&stream).into()).map_err(|error| unreachable(to, error.kind()))?;
    Ok(Socket::new(match purpose {
        Purpose::Tunnel => Tcp::new(stream),
        Purpose::Requests | Purpose::Internal => Tcp::for_requests(stream),
    }))
}

fn handshake_failure(to: &Authority, error: &io::Error) -> Refusal {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(why)) => {
            Refusal::new(Code::UpstreamCertificate, format!("{to} has a bad certificate: {why}"))
                .fix("if a private CA issued it, add that CA to `extra_roots` under [upstream]")
        }
        _ => unreachable(to, format_args!("the TLS handshake failed: {error}")),
    }
}

pub fn unreachable(to: &Authority, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::UpstreamUnreachable, format!("{to} cannot be reached: {why}"))
}
