//! Requests on an intercepted connection. Each must name the host that the connection was made to.

use std::sync::{Arc, OnceLock};

use http::header::HOST;
use http::request::Parts;
use http::{HeaderValue, Request, Response, Version};

use super::http::Route;
use super::peer::Peer;
use super::{api, target};
use crate::domain::{Authority, Code, Host, HostName, Origin, Refusal, Via};
use crate::exchange::{self, Destination, DownstreamBody};
use crate::upstream::RequestBody;

pub struct Intercepted {
    peer: Arc<Peer>,
    via: Via,
    dialled: Authority,
    server_name: Option<HostName>,
    tls: bool,
    /// What the first request named. Nearly all others spell it the same.
    first: OnceLock<Destination>,
}

impl Intercepted {
    pub fn new(
        peer: Arc<Peer>,
        via: Via,
        dialled: Authority,
        server_name: Option<HostName>,
        tls: bool,
    ) -> Self {
        Self { peer, via, dialled, server_name, tls, first: OnceLock::new() }
    }

    fn destination(&self, head: &Parts) -> Result<Destination, Refusal> {
        let mut hosts = head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
        let in_url = head.uri.authority().map(|authority| authority.as_str().as_bytes());
        let (named, also_named) = match (in_url, hosts.next(), hosts.next()) {
            (Some(named), also, None) => (named, also),
            (None, Some(named), None) => (named, None),
            (None, None, _) if head.version == Version::HTTP_10 => {
                return target::destination(self.default_origin(), b"");
            }
            _ => return Err(Refusal::bad_request("a request needs exactly one `Host`")),
        };
        let destination = match self.first.get() {
            Some(first) if first.host == named => first.clone(),
            _ => target::destination(self.check(named)?, named)?,
        };
        if let Some(also) = also_named.filter(|also| *also != named)
            && self.check(also)? != destination.origin
        {
            let message = "the request's URL and its `Host` differ";
            return Err(Refusal::new(Code::HostMismatch, message));
        }
        self.first.get_or_init(|| destination.clone());
        Ok(destination)
    }

    fn check(&self, named: &[u8]) -> Result<Origin, Refusal> {
        let named = Authority::parse(&String::from_utf8_lossy(named), Some(self.dialled.port))?;
        // For a name, the address that the sandbox dialled is never used, so it need not match.
        let ignores_address = self.via.hides_name(&self.dialled) && named.host.name().is_some();
        let other = match &self.server_name {
            Some(name) if named.host.name() != Some(name) => name.to_string(),
            _ if named.port != self.dialled.port
                || (!ignores_address && named.host != self.dialled.host) =>
            {
                self.dialled.to_string()
            }
            _ => return Ok(Origin::new(named, self.tls)),
        };
        let message = format!("a request for {named} came on a connection made to {other}");
        Err(Refusal::new(Code::HostMismatch, message).fix("open a connection for each host"))
    }

    fn default_origin(&self) -> Origin {
        let named = self.server_name.clone().filter(|_| self.via.hides_name(&self.dialled));
        let host = named.map_or_else(|| self.dialled.host.clone(), Host::Name);
        Origin { host, port: self.dialled.port, tls: self.tls }
    }
}

impl Route for Intercepted {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn via(&self) -> Via {
        self.via
    }

    async fn respond(&self, request: Request<RequestBody>) -> Response<DownstreamBody> {
        let (head, body) = request.into_parts();
        let destination = self.destination(&head);
        if destination.as_ref().is_ok_and(|to| target::is_own(&to.origin)) {
            return Box::pin(api::respond(&self.peer, head, body)).await;
        }
        let mut record = self.peer.record(self.via);
        let caller = self.peer.caller(&mut record, None, true).await;
        match destination {
            Ok(to) => exchange::handle(self.peer.proxy(), record, caller, to, head, body).await,
            Err(refusal) => {
                record.describe(self.peer.proxy(), &self.default_origin(), &head);
                Box::pin(exchange::reject(self.peer.proxy(), record, caller, refusal)).await
            }
        }
    }
}
