//! Ports between the sandbox's loopback and the host's.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::str::FromStr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::domain::Invalid;

/// For each listener. A connection takes two threads.
const MAX_CONNECTIONS: usize = 256;
const STACK: usize = 64 << 10;
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PublishedPort {
    pub host: u16,
    pub inside: u16,
}

impl FromStr for PublishedPort {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (host, inside) = text.split_once(':').unwrap_or((text, text));
        let [host, inside] =
            [host, inside].map(|it| it.trim().parse().ok().filter(|port| *port != 0));
        let port = host.zip(inside).map(|(host, inside)| Self { host, inside });
        port.ok_or_else(|| {
            Invalid::new("give a port such as 3000, or the host's first, as in 8080:3000")
        })
    }
}

/// Listens on both loopback addresses, as `localhost` may mean either.
pub fn listen(port: u16) -> io::Result<Vec<TcpListener>> {
    let [v4, v6] = LOOPBACKS.map(|address| TcpListener::bind((address, port)));
    match v6 {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
        // Any other error means that the host has no IPv6.
        v6 => Ok([v4?].into_iter().chain(v6).collect()),
    }
}

/// Relays the listener's connections to a port on this namespace's loopback, in either family.
pub fn forward(listener: TcpListener, port: u16) -> io::Result<()> {
    spawn(move || {
        let open = Arc::new(());
        loop {
            let Ok((client, _)) = listener.accept() else {
                thread::sleep(Duration::from_millis(50));
                continue;
            };
            if Arc::strong_count(&open) <= MAX_CONNECTIONS {
                let counted = open.clone();
                let _ = spawn(move || drop((relay(&client, port), counted)));
            }
        }
    })
}

/// The sandbox's rules send only IPv4 to the proxy, so `[::1]` is passed on to `127.0.0.1`.
pub fn forward_from_ipv6(port: u16) -> io::Result<()> {
    TcpListener::bind((Ipv6Addr::LOCALHOST, port))
        .map_or(Ok(()), |listener| forward(listener, port))
}

fn relay(client: &TcpStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect(&LOOPBACKS.map(|address| SocketAddr::new(address, port))[..])?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let copied = to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to));
        to.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both }).ok();
    };
    thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || pump(client, &server))?;
        pump(&server, client);
        Ok(())
    })
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK).spawn(work).map(drop)
}
