//! Binding the listeners, or taking them over from systemd or from the process that is being upgraded.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::FromRawFd;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::domain::Listen;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

#[derive(Default)]
pub struct Listeners {
    /// By their names in `[listen]`.
    pub tcp: BTreeMap<&'static str, TcpListener>,
    pub dns: Option<UdpSocket>,
    /// A copy of each, for the process that takes over.
    pub copies: Vec<(Binding, Socket)>,
}

/// Which listener a socket is, and why it has its address.
#[derive(Clone, Serialize, Deserialize)]
pub struct Binding {
    name: String,
    /// As `[listen]` gave it. `None` for a socket of systemd's, which counts in place of that.
    configured: Option<SocketAddr>,
}

impl Listeners {
    pub fn open(listen: &Listen) -> anyhow::Result<Self> {
        Self::take_over(listen, from_systemd()?)
    }

    /// Binds those that are not `inherited`, or whose address has changed.
    pub fn take_over(
        listen: &Listen,
        mut inherited: Vec<(Binding, Socket)>,
    ) -> anyhow::Result<Self> {
        let mut listeners = Self::default();
        let wanted = [
            ("transparent", listen.transparent),
            ("dns", listen.dns),
            ("proxy", listen.proxy),
            ("admin", listen.admin),
            ("metrics", listen.metrics),
        ];
        for (name, configured) in wanted {
            inherited.retain(|(it, _)| {
                it.name != name || it.configured.is_none() || it.configured == configured
            });
            let mut open = |kind: Type, address: Option<SocketAddr>| {
                let is_it = |(passed, socket): &(Binding, Socket)| {
                    passed.name == name && socket.r#type().ok() == Some(kind)
                };
                let (binding, socket) = match (inherited.iter().position(is_it), address) {
                    (Some(at), _) => inherited.remove(at),
                    (None, None) => return anyhow::Ok(None),
                    (None, Some(address)) => {
                        // Sandboxes are redirected in both families.
                        let both_families = matches!(name, "transparent" | "dns");
                        let socket = bind(address, kind, both_families).with_context(|| {
                            format!("cannot listen on {address}, which is `{name}` under [listen]")
                        })?;
                        (Binding { name: name.into(), configured }, socket)
                    }
                };
                listeners.copies.push((binding, socket.try_clone()?));
                Ok(Some(socket))
            };
            let Some(stream) = open(Type::STREAM, configured)? else { continue };
            if name == "dns" {
                listeners.dns =
                    open(Type::DGRAM, stream.local_addr()?.as_socket())?.map(Into::into);
            }
            listeners.tcp.insert(name, stream.into());
        }
        if let Some((Binding { name, .. }, _)) = inherited.first() {
            anyhow::bail!(
                "a socket named {name:?} was passed, which is no listener's or is one too many"
            );
        }
        Ok(listeners)
    }

    pub fn addresses(&self) -> io::Result<BTreeMap<String, SocketAddr>> {
        self.tcp
            .iter()
            .map(|(name, listener)| Ok(((*name).to_owned(), listener.local_addr()?)))
            .collect()
    }
}

fn bind(address: SocketAddr, kind: Type, both_families: bool) -> io::Result<Socket> {
    let any = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), address.port());
    let wide = (both_families && address.ip().is_unspecified())
        .then(|| Socket::new(Domain::IPV6, kind, None));
    let (socket, address) = match wide {
        Some(Ok(socket)) => (socket, any),
        // A kernel without IPv6 fails above.
        _ => (Socket::new(Domain::for_address(address), kind, None)?, address),
    };
    if address == any {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

#[expect(unsafe_code, reason = "an inherited descriptor is only a number")]
fn from_systemd() -> io::Result<Vec<(Binding, Socket)>> {
    let own = |(descriptor, name)| {
        // SAFETY: systemd opened these for this process, and they are taken over once, at the start.
        (Binding { name, configured: None }, unsafe { Socket::from_raw_fd(descriptor) })
    };
    Ok(sd_notify::listen_fds_with_names()?.map(own).collect())
}
