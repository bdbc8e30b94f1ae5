//! An HTTP client for each way in.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tungstenite::protocol::Role;

use super::certificates::connector;
use super::{Body, Namespace, Node, Reply, Session, request};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Requests always name the real URL; the client does what a real one would do on each way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Resolves the name and dials it. In a sandbox, the firewall does the rest.
    Transparent,
    /// CONNECT for `https` and for HTTP/2; absolute URLs for plain HTTP/1.1.
    Connect,
    /// SOCKS5, with the URL's host as the target, or the address of [`Client::at`].
    Socks,
    /// The path goes under `/gateway/SERVICE`, and the session's token stands for its placeholder.
    Gateway(&'static str),
}

/// Speaks HTTP/1.1 and trusts Postern's CA, unless told otherwise.
#[derive(Clone)]
pub struct Client {
    from: Namespace,
    node: Node,
    way: Way,
    session: Option<Session>,
    http2: bool,
    address: Option<IpAddr>,
    server_name: Option<String>,
    trusted: Option<String>,
    proxy_trusted: Option<String>,
}

impl Client {
    pub(super) fn new(from: &Namespace, node: &Node, way: Way) -> Self {
        Self {
            from: from.clone(),
            node: node.clone(),
            way,
            session: None,
            http2: false,
            address: None,
            server_name: None,
            trusted: None,
            proxy_trusted: None,
        }
    }

    /// Presents the session's token, on the ways that take one.
    pub fn session(self, session: &Session) -> Self {
        Self { session: Some(session.clone()), ..self }
    }

    pub fn http2(self, http2: bool) -> Self {
        Self { http2, ..self }
    }

    /// Dials this address, whatever the URL's name resolves to.
    pub fn at(self, address: impl Into<IpAddr>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Sends this SNI, whatever the URL says.
    pub fn server_name(self, name: &str) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    pub fn trusting(self, pem: &str) -> Self {
        Self { trusted: Some(pem.into()), ..self }
    }

    /// Reaches the proxy listener over TLS, and trusts this CA there.
    pub fn proxy_tls(self, pem: &str) -> Self {
        Self { proxy_trusted: Some(pem.into()), ..self }
    }

    pub async fn get(&self, url: &str) -> Reply {
        self.send(request(&format!("GET {url}"), &[], "")).await
    }

    /// One request on a new connection. A refused CONNECT is given as the reply.
    pub async fn send(&self, request: Request<Body>) -> Reply {
        self.try_send(request).await.unwrap()
    }

    pub async fn try_send(&self, request: Request<Body>) -> Result<Reply> {
        match self.open(request).await {
            Ok(response) => Ok(Reply::read(response).await?),
            Err(error) => error.downcast::<Refused>().map(|refused| refused.0),
        }
    }

    /// The same, but the response's body is left to be read as it comes.
    pub async fn open(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.connect(&request.uri().to_string()).await?.open(request).await
    }

    /// Upgrades a GET of an `https` or `http` URL. The error is any answer but 101.
    pub async fn websocket(
        &self,
        url: &str,
        headers: &[(&str, &str)],
    ) -> Result<WebSocketStream<TokioIo<Upgraded>>, Reply> {
        let key = tungstenite::handshake::client::generate_key();
        let upgrade = [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-version", "13"),
            ("sec-websocket-key", &key),
        ];
        let upgrade = request(&format!("GET {url}"), &[headers, &upgrade].concat(), "");
        let response = self.clone().http2(false).open(upgrade).await;
        let response = response.map_err(|error| error.downcast::<Refused>().unwrap().0)?;
        if response.status() != 101 {
            return Err(Reply::read(response).await.unwrap());
        }
        let stream = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }

    /// A connection to the URL's origin, for several requests.
    pub async fn connect(&self, url: &str) -> Result<Connection> {
        let absolute = self.way == Way::Connect && !self.http2 && url.starts_with("http:");
        let stream = if absolute { self.proxy().await? } else { self.stream(url).await? };
        let sender = Sender::start(stream, self.http2).await?;
        Ok(Connection { client: self.clone(), sender, absolute })
    }

    /// Raw bytes to the URL's origin: inside TLS for `https`, bare for any other scheme.
    pub async fn stream(&self, url: &str) -> Result<Box<dyn Io>> {
        let url: Uri = url.parse()?;
        let tls = url.scheme_str() == Some("https");
        let host = url.host().context("the URL has no host")?;
        let port = url.port_u16().unwrap_or(if tls { 443 } else { 80 });
        let bare_host = host.trim_matches(['[', ']']);
        let stream = match self.way {
            Way::Transparent => {
                Box::new(self.from.connect(self.locate(bare_host, port).await?).await?)
            }
            Way::Connect => self.tunnel(&format!("{host}:{port}")).await?,
            Way::Socks => self.socks(bare_host, port).await?,
            Way::Gateway(_) => return self.proxy().await,
        };
        if !tls {
            return Ok(stream);
        }
        let trusted = self.trusted.clone().unwrap_or_else(|| self.node.ca_pem());
        let name = self.server_name.as_deref().unwrap_or(bare_host).to_owned().try_into()?;
        let connector = connector(&trusted, if self.http2 { "h2" } else { "http/1.1" });
        Ok(Box::new(connector.connect(name, stream).await?))
    }

    async fn locate(&self, host: &str, port: u16) -> Result<SocketAddr> {
        let address = match self.address.or(host.parse().ok()) {
            Some(address) => address,
            None => *self.from.resolve(host).await.first().context("the name has no address")?,
        };
        Ok((address, port).into())
    }

    async fn tunnel(&self, target: &str) -> Result<Box<dyn Io>> {
        let mut connect = request(&format!("CONNECT {target}"), &[("host", target)], "");
        self.authorize(&mut connect);
        let response = Sender::start(self.proxy().await?, false).await?.send(connect).await?;
        if response.status() != 200 {
            bail!(Refused(Reply::read(response).await?));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }

    async fn socks(&self, host: &str, port: u16) -> Result<Box<dyn Io>> {
        let counted = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let target = match self.address.or(host.parse().ok()) {
            Some(IpAddr::V4(address)) => [&[1], &address.octets()[..]].concat(),
            Some(IpAddr::V6(address)) => [&[4], &address.octets()[..]].concat(),
            None => [vec![3], counted(host)].concat(),
        };
        let mut steps = match &self.session {
            Some(session) => vec![
                (vec![5, 2, 0, 2], vec![5, 2]),
                ([vec![1], counted("postern"), counted(&session.token)].concat(), vec![1, 0]),
            ],
            None => vec![(vec![5, 1, 0], vec![5, 0])],
        };
        let request = [&[5, 1, 0], &target[..], &port.to_be_bytes()].concat();
        steps.push((request, vec![5, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
        let mut stream = self.proxy().await?;
        for (message, success) in steps {
            stream.write_all(&message).await.and(stream.flush().await)?;
            let mut reply = vec![0; success.len()];
            stream.read_exact(&mut reply).await?;
            anyhow::ensure!(reply == success, "SOCKS5 was refused: {:?}", &reply[..2]);
        }
        Ok(stream)
    }

    /// A connection to the proxy listener.
    pub async fn proxy(&self) -> Result<Box<dyn Io>> {
        let stream = self.from.connect(self.node.address("proxy")).await?;
        let Some(trusted) = &self.proxy_trusted else { return Ok(Box::new(stream)) };
        let name = self.node.address("proxy").ip().into();
        Ok(Box::new(connector(trusted, "http/1.1").connect(name, stream).await?))
    }

    fn authorize(&self, request: &mut Request<Body>) {
        if let Some(session) = &self.session {
            let basic = BASE64_STANDARD.encode(format!("postern:{}", session.token));
            let value = format!("Basic {basic}").parse().unwrap();
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, value);
        }
    }

    fn aim_at_gateway(&self, service: &str, request: &mut Request<Body>) {
        let keys = self.session.as_ref().and_then(|session| {
            Some((session.json["placeholders"][service].as_str()?, session.token.as_str()))
        });
        let swap = |text: &str| keys.map_or(text.into(), |(from, to)| text.replace(from, to));
        let target = swap(request.uri().path_and_query().unwrap().as_str());
        let url = format!("http://{}/gateway/{service}{target}", self.node.address("proxy"));
        *request.uri_mut() = url.parse().unwrap();
        for value in request.headers_mut().values_mut() {
            if let Ok(text) = value.to_str() {
                *value = swap(text).parse().unwrap();
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("CONNECT was refused: {0:?}")]
struct Refused(Reply);

pub struct Connection {
    client: Client,
    sender: Sender,
    /// Requests go to the proxy listener with their whole URL.
    absolute: bool,
}

impl Connection {
    /// For another request at the same time. Only HTTP/2 can have one.
    pub fn another(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self { client: self.client.clone(), sender: Sender::Http2(sender.clone()), ..*self })
    }

    pub async fn get(&mut self, url: &str) -> Reply {
        self.send(request(&format!("GET {url}"), &[], "")).await
    }

    pub async fn send(&mut self, request: Request<Body>) -> Reply {
        Reply::read(self.open(request).await.unwrap()).await.unwrap()
    }

    /// A `Host` header that the request already has is kept.
    pub async fn open(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        if let Way::Gateway(service) = self.client.way {
            self.client.aim_at_gateway(service, &mut request);
        }
        if !self.client.http2 {
            let host = HeaderValue::from_str(request.uri().authority().unwrap().as_str())?;
            request.headers_mut().entry(header::HOST).or_insert(host);
            if self.absolute {
                self.client.authorize(&mut request);
            } else {
                *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
            }
        }
        Ok(self.sender.send(request).await?)
    }
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Sender {
    async fn start(stream: Box<dyn Io>, http2: bool) -> hyper::Result<Self> {
        let stream = TokioIo::new(stream);
        if http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(connection);
            return Ok(Self::Http2(sender));
        }
        let (sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Self::Http1(sender))
    }

    async fn send(&mut self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2(sender) => sender.send_request(request).await,
        }
    }
}
