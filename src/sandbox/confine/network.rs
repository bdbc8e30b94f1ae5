//! The sandbox's network: only loopback, where traffic for any other address is redirected to three
//! listeners. The namespace has no other interface, so confinement does not rest on the rules.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use anyhow::Context;
use nix::sys::socket::{Backlog, SockProtocol, listen};

use crate::sandbox::netlink::{CREATE, attribute, big_endian, message, nested, request, text};

/// Resolvers skip IPv4 on a host that has only 127.0.0.1. This is from the range kept for a host's
/// own use (RFC 7335), so it stands for nobody else.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();
const TABLE: &str = "postern";
const CHAIN: &str = "divert";

/// They stay in the sandbox's namespace, whoever holds them.
pub struct Listeners {
    pub tcp: TcpListener,
    pub dns_udp: UdpSocket,
    pub dns_tcp: TcpListener,
}

impl Listeners {
    pub(super) fn of(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let [tcp, dns_udp, dns_tcp] = descriptors.try_into().ok()?;
        Some(Self { tcp: tcp.into(), dns_udp: dns_udp.into(), dns_tcp: dns_tcp.into() })
    }
}

/// Connections to `host_ports` on loopback go to the proxy too.
pub fn set_up(host_ports: &[u16]) -> anyhow::Result<[OwnedFd; 3]> {
    request(SockProtocol::NetlinkRoute, &routes()).context("cannot set up the sandbox's routes")?;
    let any_port = (Ipv4Addr::LOCALHOST, 0);
    let (tcp, dns_tcp) = (TcpListener::bind(any_port)?, TcpListener::bind(any_port)?);
    let dns_udp = UdpSocket::bind(any_port)?;
    listen(&tcp, Backlog::MAXALLOWABLE)?;

    let to_port = |port: u16| {
        payload_is(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, libc::NFT_CMP_EQ, &port.to_be_bytes())
    };
    let not_to = |start| payload_is(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, libc::NFT_CMP_NEQ, start);
    let own_address = OWN_ADDRESS.octets();
    let elsewhere = [not_to(&[127]), not_to(&own_address)].concat();
    let mut rules = vec![
        redirect(libc::IPPROTO_UDP, to_port(53), dns_udp.local_addr()?.port()),
        redirect(libc::IPPROTO_TCP, to_port(53), dns_tcp.local_addr()?.port()),
        redirect(libc::IPPROTO_TCP, elsewhere, tcp.local_addr()?.port()),
    ];
    for port in host_ports {
        rules.push(redirect(libc::IPPROTO_TCP, to_port(*port), tcp.local_addr()?.port()));
    }
    request(SockProtocol::NetlinkNetFilter, &transaction(rules)).context(
        "the kernel cannot redirect the sandbox's traffic (try `sudo modprobe -a nft_chain_nat nft_redir`)",
    )?;
    Ok([tcp.into(), dns_udp.into(), dns_tcp.into()])
}

/// `ip link set lo up`, `ip address add OWN_ADDRESS dev lo` and `ip route add default dev lo`.
fn routes() -> [Vec<u8>; 3] {
    let (inet, up) = (libc::AF_INET as u8, (libc::IFF_UP as u32).to_ne_bytes());
    let own = attribute(libc::IFA_LOCAL, &OWN_ADDRESS.octets());
    let default = [
        [inet, 0, 0, 0],
        [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST],
        [0; 4],
    ];
    let through_loopback = attribute(libc::RTA_OIF, &LOOPBACK_INDEX);
    [
        message(libc::RTM_SETLINK, libc::NLM_F_ACK, &[&[0; 4], &LOOPBACK_INDEX, &up, &up]),
        message(libc::RTM_NEWADDR, CREATE, &[&[inet, 32, 0, 0], &LOOPBACK_INDEX, &own]),
        message(libc::RTM_NEWROUTE, CREATE, &[default.as_flattened(), &through_loopback]),
    ]
}

// From here on, the small numbers are attributes of linux/netfilter/nf_tables.h, which libc lacks.

/// A table with one chain, `type nat hook output`, that holds the rules.
fn transaction(rules: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let batch_marker = |kind: i32| {
        message(kind as u16, 0, &[&[0, 0], &(libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes()])
    };
    let hook = [big_endian(1, libc::NF_INET_LOCAL_OUT), big_endian(2, libc::NF_IP_PRI_NAT_DST)];
    let chain = [text(3, CHAIN), nested(4, &hook), text(7, "nat")];
    let mut messages = vec![
        batch_marker(libc::NFNL_MSG_BATCH_BEGIN),
        in_table(libc::NFT_MSG_NEWTABLE, &[]),
        in_table(libc::NFT_MSG_NEWCHAIN, &chain),
    ];
    messages.extend(rules);
    messages.push(batch_marker(libc::NFNL_MSG_BATCH_END));
    messages
}

fn in_table(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    let family = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
    message(kind, CREATE, &[&family, &text(1, TABLE), &attributes.concat()])
}

/// `meta l4proto PROTOCOL CONDITION redirect to :PORT`
fn redirect(protocol: i32, condition: Vec<u8>, port: u16) -> Vec<u8> {
    let steps = [
        expression("meta", &[register(1), big_endian(2, libc::NFT_META_L4PROTO)]),
        compare(libc::NFT_CMP_EQ, &[protocol as u8]),
        condition,
        expression("immediate", &[register(1), data(2, &port.to_be_bytes())]),
        expression("redir", &[register(1)]),
    ];
    in_table(libc::NFT_MSG_NEWRULE, &[text(2, CHAIN), nested(4, &steps)])
}

fn payload_is(header: i32, offset: i32, comparison: i32, value: &[u8]) -> Vec<u8> {
    let length = value.len() as i32;
    let load = [register(1), big_endian(2, header), big_endian(3, offset), big_endian(4, length)];
    [expression("payload", &load), compare(comparison, value)].concat()
}

fn compare(comparison: i32, value: &[u8]) -> Vec<u8> {
    expression("cmp", &[register(1), big_endian(2, comparison), data(3, value)])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn register(kind: u16) -> Vec<u8> {
    big_endian(kind, libc::NFT_REG_1)
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}
