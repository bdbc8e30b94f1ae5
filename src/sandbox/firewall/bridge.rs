//! The `bridge` table: each port is tied to its guest, and kept apart from the others.

use std::net::IpAddr;

use anyhow::Context;
use nix::sys::socket::SockProtocol;

use super::{Firewall, Guest, Interface, guard, limits, ports};
use crate::sandbox::netlink::{attribute, message, nested, request, text};

/// From linux/if_link.h. It holds bits to set and a mask, of which the first stops the learning.
const IFLA_BR_MULTI_BOOLOPT: u16 = 46;

pub const PRIORITY: i32 = -310;

/// Loaded even where no bridge is named, so that a port that joins one later is blocked.
pub fn rules(firewall: &Firewall) -> String {
    let (table, links) = (firewall.links.interfaces.table(), &firewall.links);
    let seen = guard::clear_mark();
    let skip_others = |side| {
        let (key, value) = links.port_key(side);
        format!("{key} != {value} accept")
    };
    let known = match links.is_of_containers {
        true => format!("{seen} meta mark set meta mark | {:#x}", ports::MARK),
        false => seen.clone(),
    };
    let from_guest = [
        &skip_others("iif"),
        &known,
        // A guest's other addresses are listed, but it may choose its link-local ones.
        "ip6 saddr fe80::/10 jump from-ipv6",
        "ether type { arp, ip, ip6 } iifname vmap @guests",
        "drop",
    ];
    let apart = ["iif", "oif"].map(|side| format!("{} drop", links.ports(side)));
    // A bridge sends to every port what is for a MAC that it has forgotten.
    let to_guest = [
        &skip_others("oif"),
        &seen,
        "ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 accept",
        "oifname vmap @guests",
        "drop",
    ];
    let hooks: [(&str, &[&str]); 4] = [
        ("prerouting", &from_guest),
        // Frames for link-local groups skip prerouting.
        ("input", &from_guest),
        ("forward", &apart.each_ref().map(String::as_str)),
        ("output", &to_guest),
    ];
    let (mut script, mut chains) = (format!("add table bridge {table}\n"), String::new());
    for (hook, rules) in hooks {
        let kind = format!("type filter hook {hook} priority {PRIORITY}");
        script += &format!("add chain bridge {table} {hook} {{ {kind}; }}\n");
        script += &format!("flush chain bridge {table} {hook}\n");
        chains += &format!("\n    chain {hook} {{\n        {}\n    }}\n", rules.join("\n        "));
    }
    let guests = "    map guests {\n        type ifname : verdict\n    }\n";
    let addresses = limits::addresses(limits::IPV6);
    script +=
        &format!("add chain bridge {table} from-ipv6\nflush chain bridge {table} from-ipv6\n");
    script += &format!("table bridge {table} {{\n{guests}{addresses}{chains}}}\n");
    script += &guest_changes(firewall);
    for bridge in &firewall.links.bridges {
        script +=
            &format!("# Also needed: ip link set {bridge} type bridge no_linklocal_learn 1\n");
    }
    script
}

pub fn guest_changes(Firewall { links, guests, forget, .. }: &Firewall) -> String {
    let (table, mut script) = (links.interfaces.table(), String::new());
    let is_covered = |port: &Interface| links.is_of_containers || links.interfaces.matches(port);
    for port in forget.iter().filter(|port| is_covered(port)) {
        script += &empty_guest(&table, port);
        script += &format!("delete element bridge {table} guests {{ \"{port}\" }}\n");
        script += &format!("delete chain bridge {table} guest-{port}\n");
    }
    for guest in guests.iter().filter(|guest| is_covered(&guest.port)) {
        script += &empty_guest(&table, &guest.port);
        for rule in guest_rules(guest) {
            script += &format!("add rule bridge {table} guest-{} {rule}\n", guest.port);
        }
    }
    script
}

fn empty_guest(table: &str, port: &Interface) -> String {
    format!(
        "add chain bridge {table} guest-{port}
flush chain bridge {table} guest-{port}
add element bridge {table} guests {{ \"{port}\" : jump guest-{port} }}\n"
    )
}

/// Guests on a bridge share one subnet, so routes cannot tell their addresses apart.
fn guest_rules(Guest { port, mac, addresses }: &Guest) -> Vec<String> {
    // Discovery may have one option, whose raw field is the MAC that the host will send to.
    let discovery = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";
    let mut rules = vec![
        format!("oifname \"{port}\" ether daddr {mac} accept"),
        format!("ether saddr != {mac} drop"),
        format!("{discovery} ip6 length > 32 drop"),
        format!("{discovery} @th,208,48 != 0x{} drop", mac.replace(':', "")),
    ];
    for address in addresses {
        match address {
            IpAddr::V4(address) => rules.extend([
                format!("arp saddr ether {mac} arp saddr ip {address} accept"),
                format!("ip saddr {address} accept"),
            ]),
            IpAddr::V6(address) => {
                let sources = format!("ip6 saddr {{ {address}, fe80::/10 }}");
                // This raw field is the address that an advertisement claims.
                let claims_own = format!("@th,64,128 {:#x}", address.to_bits());
                rules.extend([
                    format!("ip6 saddr {address} meta l4proto {{ tcp, udp }} accept"),
                    format!("{sources} icmpv6 type nd-neighbor-advert {claims_own} accept"),
                    format!("{sources} icmpv6 type != nd-neighbor-advert accept"),
                ]);
            }
        }
    }
    rules
}

/// A bridge learns the source of an LLDP frame before any rule sees it, so a guest could claim its
/// neighbour's MAC. A bridge that does not exist yet is handled when its first guest is named.
pub fn stop_link_local_learning(bridge: &Interface) -> anyhow::Result<()> {
    let option = attribute(IFLA_BR_MULTI_BOOLOPT, [1_u32.to_ne_bytes(); 2].as_flattened());
    let kind = [text(libc::IFLA_INFO_KIND, "bridge"), nested(libc::IFLA_INFO_DATA, &[option])];
    let name = text(libc::IFLA_IFNAME, &bridge.to_string());
    let parts: [&[u8]; 3] = [&[0; 16], &name, &nested(libc::IFLA_LINKINFO, &kind)];
    let change = message(libc::RTM_NEWLINK, libc::NLM_F_ACK, &parts);
    match request(SockProtocol::NetlinkRoute, &[change]) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        other => {
            other.with_context(|| format!("cannot set no_linklocal_learn on the bridge {bridge}"))
        }
    }
}
