//! Which sandbox's link an address is on. It needs no privilege.

use std::net::IpAddr;

use nix::net::if_::if_indextoname;
use nix::sys::socket::SockProtocol;

use super::{FirewallStatus, Interface, Links};
use crate::sandbox::netlink::{attribute, find_attribute, message, query};

/// The length of `struct rtmsg`, which comes before the attributes.
const ROUTE_HEADER: usize = 12;

pub struct SandboxLinks(Vec<Links>);

impl SandboxLinks {
    /// `None` where no rules have been applied.
    pub fn read() -> Option<Self> {
        FirewallStatus::read().map(|status| Self(status.links))
    }

    /// The index of the link that `address` is routed to, if that link is one sandbox's.
    pub fn index_of(&self, address: IpAddr) -> Option<u32> {
        let index = routed_to(address)?;
        let name: Interface = if_indextoname(index).ok()?.to_str().ok()?.parse().ok()?;
        let covers = |links: &Links| {
            links.interfaces.matches(&name) && !links.is_shared && !links.bridges.contains(&name)
        };
        self.0.iter().any(covers).then_some(index)
    }

    pub fn exists(index: u32) -> bool {
        if_indextoname(index).is_ok_and(|name| !name.is_empty())
    }
}

fn routed_to(address: IpAddr) -> Option<u32> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let mut header = [0; ROUTE_HEADER];
    (header[0], header[1]) = (family as u8, 8 * octets.len() as u8);
    let request = message(libc::RTM_GETROUTE, 0, &[&header, &attribute(libc::RTA_DST, &octets)]);
    let route = query(SockProtocol::NetlinkRoute, &request, libc::RTM_NEWROUTE)?;
    let index = find_attribute(route.get(ROUTE_HEADER..)?, libc::RTA_OIF)?;
    Some(u32::from_ne_bytes(index.try_into().ok()?))
}
