//! The proxy listener: CONNECT, SOCKS5, absolute URLs, and Postern's own paths.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, Response, Version};
use rustls::ServerConfig;
use tokio::time::timeout;

use super::http::Route;
use super::peer::{PROXY_LOGIN, Peer, token_in};
use super::protocol::READ_TIMEOUT;
use super::{api, connect, socks, target};
use crate::domain::{Authority, Origin, Refusal, Via};
use crate::exchange::{self, DownstreamBody, RecordSubject, Refused, RequestRecord};
use crate::framing;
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
        let is_absolute = head.version != Version::HTTP_2 && head.uri.scheme().is_some();
        let origin = is_absolute.then(|| Origin::of_url(&head.uri));
        let is_own = origin.as_ref().is_none_or(|origin| origin.as_ref().is_ok_and(target::is_own));
        if is_own && head.method != Method::CONNECT {
            return api::respond(&self.0, head, body).await;
        }
        let mut record = self.0.record(Via::Connect);
        record.is_proxy_request = true;
        let token = token_in(&head, [&*PROXY_LOGIN]);
        let Some(origin) = origin else {
            return Box::pin(self.connect(record, &head, token.as_deref())).await;
        };
        let caller = self.0.caller(&mut record, token.as_deref(), false).await;
        let written = head.uri.authority().map_or("", |authority| authority.as_str());
        // RFC 9112, section 3.2.2: the URL's host stands in for whatever `Host` says.
        let origin = origin.map_err(Refusal::from);
        let proxy = self.0.proxy();
        match origin.and_then(|origin| target::destination(origin, written.as_bytes())) {
            Ok(to) => Box::pin(exchange::handle(proxy, record, caller, to, head, body)).await,
            Err(refusal) => Box::pin(exchange::reject(proxy, record, caller, refusal)).await,
        }
    }
}

impl Proxy {
    async fn connect(
        &self,
        mut record: Box<RequestRecord>,
        head: &Parts,
        token: Option<&str>,
    ) -> Response<DownstreamBody> {
        let proxy = self.0.proxy();
        let refuse = |record, refusal| Refused { record, refusal }.respond(proxy);
        let target = head.uri.authority().filter(|_| head.version != Version::HTTP_2);
        let Some(target) = target else {
            return refuse(record, Refusal::bad_request("CONNECT takes HOST:PORT, over HTTP/1.1"));
        };
        let to: Authority = match target.as_str().parse() {
            Ok(to) => to,
            Err(why) => return refuse(record, Refusal::from(why)),
        };
        record.subject = RecordSubject::Tunnel(to.clone());
        let caller = match self.0.identify(token).await {
            Ok(caller) => caller,
            Err(refusal) => return refuse(record, refusal),
        };
        match connect::open(&self.0, record, caller, to).await {
            Ok(upgrade) => Response::new(DownstreamBody::Upgrade(upgrade)),
            Err(refused) => refused.respond(proxy),
        }
    }
}
