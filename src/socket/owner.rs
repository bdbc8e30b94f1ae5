//! Which user listens on a TCP address of this network namespace.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

const LISTENING: &str = "0A";

/// The owners of the sockets that could accept a connection to `at`.
pub fn listeners_on(at: SocketAddr) -> Vec<u32> {
    let tables = ["tcp", "tcp6"].into_iter();
    let tables = tables.filter_map(|name| File::open(format!("/proc/self/net/{name}")).ok());
    // The kernel lists them first, and a busy host has very many other sockets.
    let listeners = tables.flat_map(|table| {
        BufReader::new(table).lines().skip(1).map_while(|line| listener(&line.ok()?))
    });
    let (exact, others): (Vec<_>, Vec<_>) =
        listeners.filter(|it| it.0.port() == at.port()).partition(|it| it.0.ip() == at.ip());
    let wildcards = others.into_iter().filter(|it| exact.is_empty() && it.0.ip().is_unspecified());
    exact.iter().copied().chain(wildcards).map(|(_, owner)| owner).collect()
}

fn listener(line: &str) -> Option<(SocketAddr, u32)> {
    let [_, local, _, LISTENING, _, _, _, owner, ..] = Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let (address, port) = local.split_once(':')?;
    // Each four bytes are printed as a number of this machine.
    let words = hex::decode(address).ok()?;
    let words = words.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
    let bytes = Vec::from_iter(words.flat_map(u32::to_ne_bytes));
    let address = (<[u8; 4]>::try_from(&*bytes).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    let at = SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?);
    Some((at, owner.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_listener_is_found_only_at_its_own_address() {
        let listener = TcpListener::bind("127.0.0.7:0").unwrap();
        let at = listener.local_addr().unwrap();
        assert_eq!(listeners_on(at), [nix::unistd::geteuid().as_raw()]);
        assert!(listeners_on(([127, 0, 0, 8], at.port()).into()).is_empty());
    }
}
