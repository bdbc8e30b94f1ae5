//! The ports of a containers' bridge.
//!
//! Their names are like those of any other network's ports, and not every kernel lets a rule ask
//! for a port's bridge. So the rules know them by a device group, and mark what they let in. The
//! host drops whatever reaches it through the bridge with no mark.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use nix::net::if_::{if_indextoname, if_nametoindex};
use nix::sys::socket::SockProtocol::NetlinkRoute;

use super::{Guest, Interface, InterfacePattern};
use crate::sandbox::netlink::{attribute, dump, find_attribute, message, query, request};

pub(super) const MARK: u32 = 0x40;

/// The lengths of `struct ifinfomsg` and of `struct rtgenmsg`, which come before the attributes.
const LINK_HEADER: usize = 16;
const NAMESPACE_HEADER: usize = 4;
/// From linux/net_namespace.h and linux/neighbour.h.
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
const NTF_STICKY: u8 = 0x40;
const REPLACE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

/// Far above the groups that people number by hand.
pub(super) fn group(bridge: &InterfacePattern) -> u32 {
    let hash = digest(&SHA256, bridge.to_string().as_bytes());
    hash.as_ref().iter().take(4).fold(0, |all, byte| all << 8 | u32::from(*byte)) >> 2 | 1 << 30
}

pub struct Port {
    pub name: Interface,
    index: u32,
    bridge_index: u32,
    group: u32,
    /// Until it is, it is cut off whatever the rules say of a port with its name.
    pub is_in_group: bool,
}

impl Port {
    /// The port whose other end is in that network namespace. A container cannot forge this.
    pub fn find(bridge: &Interface, namespace: &Path) -> anyhow::Result<Self> {
        // While it is open, no other namespace can get its id.
        let file = File::open(namespace)
            .with_context(|| format!("cannot open its network namespace, {namespace:?}"))?;
        let bridge_index = if_nametoindex(bridge.to_string().as_str())
            .with_context(|| format!("there is no bridge {bridge}"))?;
        let of_bridge = attribute(libc::IFLA_MASTER, &bridge_index.to_ne_bytes());
        let list = message(libc::RTM_GETLINK, libc::NLM_F_DUMP, &[&[0; LINK_HEADER], &of_bridge]);
        let (links, group) = (dump(NetlinkRoute, &list)?, group(&bridge.clone().into()));
        let id = namespace_id(&file).context("its network namespace has no link to the host")?;
        let port = |link: &Vec<u8>| {
            let attributes = link.get(LINK_HEADER..)?;
            let name = find_attribute(attributes, libc::IFLA_IFNAME)?.strip_suffix(&[0])?;
            (number(attributes, libc::IFLA_LINK_NETNSID)? == id).then_some(Self {
                name: str::from_utf8(name).ok()?.parse().ok()?,
                index: u32::from_ne_bytes(link[4..8].try_into().ok()?),
                bridge_index,
                group,
                is_in_group: number(attributes, libc::IFLA_GROUP) == Some(group),
            })
        };
        links.iter().find_map(port).with_context(|| format!("it has no port on {bridge}"))
    }

    pub fn exists(&self) -> bool {
        if_indextoname(self.index).is_ok_and(|it| it.to_str() == Ok(&self.name.to_string()))
    }

    /// Puts it under the rules. The bridge is told its MAC for good, so that a port which is not
    /// under them yet can neither claim that MAC nor be sent a copy of what is for it.
    pub fn join_group(&mut self, guest: &Guest) -> io::Result<()> {
        let mac = hex::decode(guest.mac.replace(':', "")).map_err(io::Error::other)?;
        let flags = libc::NTF_MASTER | NTF_STICKY;
        let entry = neighbour(libc::AF_BRIDGE, self.index, libc::NUD_NOARP, flags);
        let pin =
            message(libc::RTM_NEWNEIGH, REPLACE, &[&entry, &attribute(libc::NDA_LLADDR, &mac)]);
        let link = [&[0; 4][..], &self.index.to_ne_bytes(), &[0; 8]].concat();
        let group = attribute(libc::IFLA_GROUP, &self.group.to_ne_bytes());
        request(NetlinkRoute, &[pin])?;
        request(NetlinkRoute, &[message(libc::RTM_NEWLINK, libc::NLM_F_ACK, &[&link, &group])])?;
        self.is_in_group = true;
        Ok(())
    }

    /// Makes the host ask for the guest's MAC. The guest's own ARP request may have been dropped,
    /// and its first packets would wait a second for the next. This tells it the host's MAC at once.
    pub fn announce_host(&self, guest: &Guest) -> io::Result<()> {
        for address in &guest.addresses {
            let (family, octets) = match address {
                IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
                IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
            };
            let change = |kind, flags, entry_flags| {
                let entry = neighbour(family, self.bridge_index, libc::NUD_NONE, entry_flags);
                let address = attribute(libc::NDA_DST, &octets);
                request(NetlinkRoute, &[message(kind, flags, &[&entry, &address])])
            };
            // There is an entry only if another container had this address.
            let _ = change(libc::RTM_DELNEIGH, libc::NLM_F_ACK, 0);
            change(libc::RTM_NEWNEIGH, REPLACE, libc::NTF_USE)?;
        }
        Ok(())
    }
}

/// A `struct ndmsg`.
fn neighbour(family: i32, link: u32, state: u16, flags: u8) -> Vec<u8> {
    [&[family as u8, 0, 0, 0][..], &link.to_ne_bytes(), &state.to_ne_bytes(), &[flags, 0]].concat()
}

fn namespace_id(namespace: &File) -> Option<u32> {
    let descriptor = attribute(NETNSA_FD, &namespace.as_raw_fd().to_ne_bytes());
    let ask = message(libc::RTM_GETNSID, 0, &[&[0; NAMESPACE_HEADER], &descriptor]);
    let response = query(NetlinkRoute, &ask, libc::RTM_NEWNSID)?;
    number(response.get(NAMESPACE_HEADER..)?, NETNSA_NSID).filter(|id| *id != u32::MAX)
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(find_attribute(attributes, kind)?.try_into().ok()?))
}
