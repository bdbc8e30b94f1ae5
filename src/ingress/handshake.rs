//! Ending a sandbox's TLS, with a certificate for the host that it means.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::ClientHello;

use super::peer::Peer;
use super::protocol::Protocol;
use crate::domain::{Code, Host, Refusal};
use crate::session::{Caller, RateLimit};
use crate::socket::{self, Socket};
use crate::upstream::describe;

/// `adapt` is given the settings for HTTP.
pub async fn handshake(
    peer: &Peer,
    caller: Option<&Caller>,
    socket: Socket,
    protocol: Protocol,
    host: &Host,
    adapt: impl FnOnce(Arc<ServerConfig>, ClientHello<'_>) -> Result<Arc<ServerConfig>, rustls::Error>,
) -> Result<Socket, Refusal> {
    let failed = |why: &dyn std::fmt::Display| {
        Refusal::bad_request(format!("the TLS handshake failed: {why}"))
    };
    let fix = "have the client trust Postern's CA and use TLS 1.2 or later, or use a `tunnel` rule \
               if it pins certificates";
    let hello = match protocol {
        Protocol::Tls(hello) => hello,
        Protocol::BrokenTls(why) => return Err(failed(&why).fix(fix)),
        Protocol::Http | Protocol::Other => return Err(failed(&"this is not TLS")),
    };
    let ca = peer.proxy().sessions.config().ca.clone();
    if !ca.has_leaf(host) && !peer.shared.throttle(caller, RateLimit::NewLeaf).await {
        return Err(Refusal::new(Code::RateLimited, "too many new names at once"));
    }
    let config = ca.server_config(host, &hello.client_hello());
    let config =
        config.and_then(|it| adapt(it, hello.client_hello())).map_err(|why| failed(&why))?;
    drop(hello);
    socket::tls::accept(socket, config).await.map_err(|why| failed(&describe(&why)).fix(fix))
}
