//! The PROXY protocol, taken from the listed load balancers and from nobody else.

use std::net::{IpAddr, SocketAddr};

use ppp::{HeaderResult, PartialResult, v1, v2};
use tokio::time::timeout;

use super::protocol::READ_TIMEOUT;
use super::state::ListenerState;
use crate::domain::client_of;
use crate::scheduler::{self, Owner};
use crate::socket::Socket;

const MAX_HEADER: usize = 4096;

type Ends = (SocketAddr, Option<SocketAddr>);

/// The client and, if a balancer says so, where it dialled. `None` if a balancer sends no header.
pub async fn ends(shared: &ListenerState, socket: &mut Socket, from: SocketAddr) -> Option<Ends> {
    let is_listed = {
        let balancers = &shared.proxy.sessions.config().config.listen.proxy_protocol_from;
        balancers.iter().any(|range| range.contains(&from.ip()))
    };
    if !is_listed {
        return Some((from, None));
    }
    let header = Box::pin(timeout(READ_TIMEOUT, read(socket))).await.ok()??;
    // A balancer's own health check names no client.
    let Some((client, dialled)) = header else { return Some((from, None)) };
    scheduler::set_owner(Owner::Unauthenticated(client_of(client.ip())));
    Some((client, Some(dialled)))
}

async fn read(socket: &mut Socket) -> Option<Option<(SocketAddr, SocketAddr)>> {
    while socket.peeked().len() < MAX_HEADER {
        socket.peek_more().await.ok()?;
        let (length, ends) = match HeaderResult::parse(socket.peeked()) {
            partial if partial.is_incomplete() => continue,
            HeaderResult::V1(Ok(header)) => (
                header.header.len(),
                match header.addresses {
                    v1::Addresses::Tcp4(ends) => Some(v4(ends)),
                    v1::Addresses::Tcp6(ends) => Some(v6(ends)),
                    v1::Addresses::Unknown => None,
                },
            ),
            HeaderResult::V2(Ok(header)) => (
                header.len(),
                match header.addresses {
                    _ if header.command == v2::Command::Local => None,
                    v2::Addresses::IPv4(ends) => Some(v4(ends)),
                    v2::Addresses::IPv6(ends) => Some(v6(ends)),
                    _ => None,
                },
            ),
            HeaderResult::V1(Err(_)) | HeaderResult::V2(Err(_)) => {
                tracing::warn!("a host in `proxy_protocol_from` sent no PROXY protocol header");
                return None;
            }
        };
        socket.skip(length);
        return Some(ends);
    }
    None
}

fn v4(it: v2::IPv4) -> (SocketAddr, SocketAddr) {
    (end(it.source_address, it.source_port), end(it.destination_address, it.destination_port))
}

fn v6(it: v2::IPv6) -> (SocketAddr, SocketAddr) {
    (end(it.source_address, it.source_port), end(it.destination_address, it.destination_port))
}

fn end(address: impl Into<IpAddr>, port: u16) -> SocketAddr {
    SocketAddr::new(address.into().to_canonical(), port)
}
