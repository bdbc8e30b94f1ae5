//! The proxy listener: CONNECT, SOCKS5, absolute URLs, forwarded requests and Postern's own paths.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, Response, Version};
use rustls::ServerConfig;
use tokio::time::timeout;

use super::http::Route;
use super::peer::{PROXY_LOGIN, Peer, token_in};
use super::protocol::READ_TIMEOUT;
use super::{api, connect, hosted, socks, target};
use crate::domain::{Authority, Invalid, Origin, Platform, Refusal, Via};
use crate::exchange::{self, DownstreamBody, RecordSubject, Refused, RequestRecord};
use crate::framing;
use crate::session::Caller;
use crate::socket::{self, Socket};
use crate::upstream::RequestBody;

struct Proxy(Arc<Peer>);

pub async fn serve(peer: Arc<Peer>, mut socket: Socket, tls: Option<Arc<ServerConfig>>) {
    if let Some(tls) = tls {
        let handshake = Box::pin(timeout(READ_TIMEOUT, socket::tls::accept(socket, tls)));
        let Ok(Ok(secured)) = handshake.await else { return };
        socket = secured;
    }
    if Box::pin(super::http::first_bytes(&peer.shared, &mut socket, 1)).await.is_none() {
        Box::pin(socket.close()).await;
    } else if socket.peeked().starts_with(&[framing::socks::VERSION]) {
        let Some((serve, socket)) = Box::pin(socks::accept(peer, socket)).await else { return };
        serve(socket).await;
    } else {
        super::http::serve(Arc::new(Proxy(peer)), socket).await;
    }
}

impl Route for Proxy {
    fn peer(&self) -> &Peer {
        &self.0
    }

    fn via(&self) -> Via {
        Via::Connect
    }

    async fn respond(&self, request: Request<RequestBody>) -> Response<DownstreamBody> {
        let (head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Box::pin(self.connect(head)).await;
        }
        let is_absolute = head.version != Version::HTTP_2 && head.uri.scheme().is_some();
        match is_absolute.then(|| Origin::of_url(&head.uri)) {
            None if hosted::has_jwt(&head, Platform::Vercel) => {
                Box::pin(hosted::forwarded(&self.0, head, body)).await
            }
            Some(origin) if !origin.as_ref().is_ok_and(target::is_own) => {
                Box::pin(self.absolute(origin, head, body)).await
            }
            _ => api::respond(&self.0, head, body).await,
        }
    }
}

/// Why a request has no session, and whether it showed a JWT.
enum Unidentified {
    Plain(Refusal),
    Jwt(Refusal),
}

impl Proxy {
    async fn absolute(
        &self,
        origin: Result<Origin, Invalid>,
        mut head: Parts,
        body: RequestBody,
    ) -> Response<DownstreamBody> {
        let (proxy, mut record) = (self.0.proxy(), self.record());
        let caller = match self.identify(&mut record, &mut head).await {
            Ok(caller) => self.0.count_request(&mut record, &caller, false).map(|()| caller),
            Err(Unidentified::Plain(refusal)) => Err(refusal),
            Err(Unidentified::Jwt(refusal)) => {
                if let Ok(origin) = &origin {
                    record.describe(proxy, origin, &head);
                }
                return hosted::refuse(&self.0, record, refusal);
            }
        };
        let written = head.uri.authority().map_or("", |authority| authority.as_str());
        // RFC 9112, section 3.2.2: the URL's host stands in for whatever `Host` says.
        let origin = origin.map_err(Refusal::from);
        match origin.and_then(|origin| target::destination(origin, written.as_bytes())) {
            Ok(to) => exchange::handle(proxy, record, caller, to, head, body).await,
            Err(refusal) => Box::pin(exchange::reject(proxy, record, caller, refusal)).await,
        }
    }

    async fn connect(&self, mut head: Parts) -> Response<DownstreamBody> {
        let (proxy, mut record) = (self.0.proxy(), self.record());
        let refuse = |record, refusal| Refused { record, refusal }.respond(proxy);
        let is_plain = head.version != Version::HTTP_2 && head.uri.scheme().is_none();
        let Some(target) = head.uri.authority().filter(|_| is_plain) else {
            return refuse(record, Refusal::bad_request("CONNECT takes HOST:PORT, over HTTP/1.1"));
        };
        let to: Authority = match target.as_str().parse() {
            Ok(to) => to,
            Err(why) => return refuse(record, Refusal::from(why)),
        };
        record.subject = RecordSubject::Tunnel(to.clone());
        let caller = match self.identify(&mut record, &mut head).await {
            Ok(caller) => caller,
            Err(Unidentified::Plain(refusal)) => return refuse(record, refusal),
            Err(Unidentified::Jwt(refusal)) => return hosted::refuse(&self.0, record, refusal),
        };
        match connect::open(&self.0, record, caller, to).await {
            Ok(upgrade) => Response::new(DownstreamBody::Upgrade(upgrade)),
            Err(refused) => refused.respond(proxy),
        }
    }

    /// The token decides; else Daytona's JWT; else the source.
    async fn identify(
        &self,
        record: &mut RequestRecord,
        head: &mut Parts,
    ) -> Result<Caller, Unidentified> {
        let token = token_in(head, [&*PROXY_LOGIN]);
        if token.is_none() && hosted::has_jwt(head, Platform::Daytona) {
            let identified = Box::pin(hosted::identify(&self.0, head, Platform::Daytona));
            return identified.await.map_err(Unidentified::Jwt);
        }
        self.0.identify_for(record, token.as_deref()).await.map_err(Unidentified::Plain)
    }

    fn record(&self) -> Box<RequestRecord> {
        let mut record = self.0.record(Via::Connect);
        record.is_proxy_request = true;
        record
    }
}
