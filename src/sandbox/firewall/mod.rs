//! The nftables rules that leave a sandbox no way out but Postern, and the helper that keeps them.

mod bridge;
mod events;
mod guard;
pub mod helper;
mod limits;
mod links;
mod names;
mod nft;
mod ports;
mod remembered;
mod routed;
mod state;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use links::SandboxLinks;
pub use names::{Guest, Interface, InterfacePattern};
pub use nft::loaded;
pub use ports::Port;
pub use state::{DockerStatus, FirewallStatus};

use crate::domain::{Invalid, Listen};

/// Each pattern has a table in each of these.
const FAMILIES: [&str; 3] = ["inet", "bridge", "arp"];

/// The rules for the interfaces of one pattern.
#[derive(Clone, Serialize, Deserialize)]
pub struct Firewall {
    pub links: Links,
    pub listeners: SandboxListeners,
    /// The highest `max_connections` of any profile.
    pub max_connections: u32,
    /// Each replaces what was loaded for its port.
    pub guests: Vec<Guest>,
    /// Ports whose guests have gone.
    #[serde(skip)]
    pub forget: Vec<Interface>,
}

/// Where sandboxes are attached.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Links {
    pub interfaces: InterfacePattern,
    /// Bridges whose ports those interfaces are. They add to those already loaded.
    pub bridges: Vec<Interface>,
    /// Each link carries many sandboxes, which only their addresses tell apart.
    pub is_shared: bool,
    /// `interfaces` is one bridge, and all its ports are sandboxes', whatever their names.
    #[serde(default)]
    pub is_of_containers: bool,
}

/// The listeners that sandboxes may reach.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SandboxListeners {
    pub transparent: Option<SocketAddr>,
    pub dns: Option<SocketAddr>,
    pub proxy: Option<SocketAddr>,
}

impl Firewall {
    /// A script for `nft -f`, which loads it as one transaction.
    pub fn rules(&self) -> Result<String, Invalid> {
        let tables = [routed::rules(self)?, bridge::rules(self), limits::arp_table(&self.links)];
        Ok(tables.concat() + &events::signature(&self.links.interfaces, events::APPLIED))
    }

    /// Rules under which sandboxes reach nothing, not even Postern.
    pub fn closed(links: Links) -> Self {
        let (listeners, max_connections, guests, forget) = Default::default();
        Self { links, listeners, max_connections, guests, forget }
    }

    /// Takes over what loading these rules leaves of `older`, which has the same pattern.
    fn inherit(&mut self, older: Self) {
        let newer = std::mem::replace(&mut self.links.bridges, older.links.bridges);
        let added = newer.into_iter().filter(|bridge| !self.links.bridges.contains(bridge));
        self.links.bridges.extend(Vec::from_iter(added));
        let is_replaced = |port: &Interface| {
            self.forget.contains(port) || self.guests.iter().any(|guest| guest.port == *port)
        };
        let kept = older.guests.into_iter().filter(|guest| !is_replaced(&guest.port));
        self.guests.extend(Vec::from_iter(kept));
    }
}

impl Links {
    pub fn of_containers(bridge: &Interface) -> Self {
        let (interfaces, bridges) = (bridge.clone().into(), vec![bridge.clone()]);
        Self { interfaces, bridges, is_shared: false, is_of_containers: true }
    }

    /// What a rule of a bridge compares on the `iif` or `oif` side, and the value for these ports.
    fn port_key(&self, side: &str) -> (String, String) {
        match self.is_of_containers {
            true => (format!("{side}group"), ports::group(&self.interfaces).to_string()),
            false => (format!("{side}name"), format!("\"{}\"", self.interfaces)),
        }
    }

    /// Selects the frames that come from these ports, or go to them.
    fn ports(&self, side: &str) -> String {
        let (key, value) = self.port_key(side);
        format!("{key} {value}")
    }

    /// The rule that drops what comes through a containers' bridge from a port that is not known.
    fn drop_unknown_ports(&self) -> String {
        match self.is_of_containers {
            true => {
                format!("iifname \"{}\" meta mark & {:#x} == 0 drop", self.interfaces, ports::MARK)
            }
            false => String::new(),
        }
    }
}

impl SandboxListeners {
    pub fn of(listen: &Listen) -> Result<Self, Invalid> {
        let &Listen { transparent, dns, .. } = listen;
        let proxy = listen.proxy.filter(|at| !at.ip().is_loopback() && at.port() != 0);
        transparent.or(dns).or(proxy).map(|_| Self { transparent, dns, proxy }).ok_or_else(|| {
            Invalid::new("sandboxes could reach no listener: set `transparent` in [listen]")
        })
    }
}

/// A script that takes a pattern's rules away, whether or not they are loaded.
pub fn removal(interfaces: &InterfacePattern) -> String {
    let table = interfaces.table();
    let remove = |family| format!("add table {family} {table}\ndelete table {family} {table}\n");
    FAMILIES.map(remove).concat()
}
