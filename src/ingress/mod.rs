//! The listeners. Each works out the session, the destination and the request, and no more.

mod api;
mod balancer;
mod connect;
pub mod dns;
mod gateway;
mod handshake;
mod hosted;
mod http;
mod intercept;
mod intercepted;
mod metadata;
mod peer;
mod postgres;
mod protocol;
mod proxy;
mod socks;
mod state;
mod stop;
mod target;
mod udp;

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use socket2::SockRef;
use tokio::net::TcpStream;

use crate::domain::{Authority, Via};
use crate::socket::{Socket, Tcp};
use peer::Peer;
pub use state::ListenerState;
pub use stop::Stop;
pub use target::OWN_NAME;

/// Serves a connection that the firewall redirected.
pub fn transparent(
    shared: Arc<ListenerState>,
    stream: TcpStream,
    from: SocketAddr,
) -> impl Future<Output = ()> {
    // Boxed, so that an idle connection holds none of this, nor the arguments.
    let opening = Box::pin(async move {
        let redirected = original_destination(&stream, from);
        let mut socket = Socket::new(Tcp::new(stream));
        let (from, to) = balancer::ends(&shared, &mut socket, from).await?;
        let Some(to) = to.or(redirected) else {
            // A health check, or someone at the wrong port.
            socket.close().await;
            return None;
        };
        let dialled = Authority { host: to.ip().into(), port: to.port() };
        intercept::open(Peer::new(shared, from.ip()), socket, Via::Transparent, dialled).await
    });
    async {
        let Some((route, socket)) = opening.await else { return };
        http::serve(route, socket).await;
    }
}

/// Serves a connection to the proxy listener.
pub async fn proxy(
    shared: Arc<ListenerState>,
    stream: TcpStream,
    from: SocketAddr,
    tls: Option<Arc<ServerConfig>>,
) {
    let mut socket = Socket::new(Tcp::new(stream));
    let Some((from, _)) = balancer::ends(&shared, &mut socket, from).await else { return };
    proxy::serve(Peer::new(shared, from.ip()), socket, tls).await;
}

fn original_destination(stream: &TcpStream, from: SocketAddr) -> Option<SocketAddr> {
    let socket = SockRef::from(stream);
    let original = if from.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    original.ok()?.as_socket()
}

#[cfg(test)]
mod tests {
    /// A connection or a request holds its future for as long as it lasts, and each move copies it.
    /// Box a step that is large and rare, rather than raising a limit.
    #[test]
    fn the_hot_futures_stay_small() {
        fn size<Arguments, F: Future>(_: impl FnOnce(Arguments) -> F) -> usize {
            size_of::<F>()
        }
        for (name, size, limit) in [
            ("transparent", size(|(a, b, c)| super::transparent(a, b, c)), 700),
            ("proxy", size(|(a, b, c, d)| super::proxy(a, b, c, d)), 1024),
            ("request", size(|(a, b, c, d, e, f)| crate::exchange::handle(a, b, c, d, e, f)), 4096),
        ] {
            assert!(size <= limit, "the future of {name} takes {size} bytes");
        }
    }
}
