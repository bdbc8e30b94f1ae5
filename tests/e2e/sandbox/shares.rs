//! What one sandbox can take of the kernel's tables, and how many sessions it can have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::bridge::two_guests;
use super::firewall::{Witness, both, firewall, resolver_for, send};
use super::wire::{self, Wire};
use crate::support::*;

/// Twice the default `max_connections`, and the spare ones.
const MOST_FLOWS: usize = 4096;
/// Few, since all network namespaces share the neighbour table.
const CLAIMED: u8 = 120;

fn tracked() -> usize {
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap();
    count.trim().parse().unwrap()
}

async fn neighbours(world: &World, link: &str) -> usize {
    world.command("ip").args(["neighbour", "show", "dev", link]).ok().await.lines().count()
}

/// Each packet is for another address, and so would be tracked by itself.
async fn floods_are_bounded(world: &World, from: &Namespace, other: (&Namespace, IpAddr)) {
    let (socket, before) = (from.udp((Ipv4Addr::UNSPECIFIED, 0)), tracked());
    let dns = world.host.udp((Ipv6Addr::UNSPECIFIED, 15053));
    socket.send_to(b"first", Resolver::ADDRESS).await.unwrap();
    soon("a query", dns.recv(&mut [0; 8])).await.unwrap();
    let target = |number: usize| Ipv4Addr::from_bits(0x0b00_1000 + number as u32);
    for number in 0..3 * MOST_FLOWS {
        socket.send_to(b"flood", (target(number), 53)).await.unwrap();
    }
    let taken = tracked() - before;
    assert!((MOST_FLOWS / 2..MOST_FLOWS + 200).contains(&taken), "{taken} for UDP");
    drop(dns);
    let postern = Witness::of_dns(world);
    send(other.0, other.1, resolver_for(other.1), "neighbour").await;
    assert_eq!(postern.next().await, "neighbour");

    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let listener = world.host.listen((Ipv6Addr::UNSPECIFIED, 15001));
    let mut open = Vec::new();
    for number in 0..MOST_FLOWS {
        let near = soon("a connection", from.connect((target(number), 443))).await.unwrap();
        open.push((near, listener.accept().await.unwrap()));
    }
    // With bridge netfilter on, no reset reaches a guest.
    let one_more = from.connect((target(MOST_FLOWS), 443));
    assert!(!matches!(tokio::time::timeout(Duration::from_millis(500), one_more).await, Ok(Ok(_))));
    soon("a connection", other.0.connect((target(0), 443))).await.unwrap();
    open.clear();
    eventually("a free slot", async || from.connect((target(0), 443)).await.is_ok()).await;

    // The count lags, and listing the table removes what has expired.
    let listing = || std::fs::read_to_string("/proc/thread-self/net/nf_conntrack");
    if let Err(error) = listing() {
        assert!(std::env::var_os("CI").is_none(), "this kernel has no nf_conntrack file: {error}");
        return eprintln!("SKIPPED: closed connections, as this kernel has no nf_conntrack file");
    }
    let are_forgotten = async || listing().unwrap().matches(" tcp ").count() < MOST_FLOWS * 3 / 4;
    eventually("closed connections to be forgotten", are_forgotten).await;
}

#[test]
fn a_link_has_its_share_of_tracked_connections() {
    in_world(async |world| {
        let (sandbox, other) = (world.sandbox().await, world.sandbox().await);
        floods_are_bounded(world, &sandbox, (&other, other.address.into())).await;
    });
}

#[test]
fn a_guest_has_its_share_of_tracked_connections() {
    in_world(async |world| {
        let [guest, other] = two_guests(world).await;
        guest.admit(world).await;
        other.admit(world).await;
        floods_are_bounded(world, &guest.namespace, (&other.namespace, other.addresses[0])).await;
    });
}

/// Asks for the host's addresses in the name of many senders.
fn claim_addresses(from: &Namespace, mac: [u8; 6], host: (Ipv4Addr, Ipv6Addr)) {
    let wire = Wire::new(from);
    for number in 0..CLAIMED {
        let request = [0, 1, 8, 0, 6, 4, 0, 1];
        let sender = [11, 0, 9, number];
        let arp = [&request[..], &mac, &sender, &[0; 6], &host.0.octets()].concat();
        wire.send_frame([0xff; 6], mac, 0x0806, &arp);
        let sender = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 9, number.into());
        let packet =
            wire::solicitation(sender.into(), host.1.into(), &[&[1, 1], &mac[..]].concat());
        wire.send_frame([0x33, 0x33, 0xff, 0, 0, 1], mac, 0x86dd, &packet);
    }
}

#[test]
fn a_sandbox_has_its_share_of_neighbour_entries() {
    in_world(async |world| {
        for setting in ["all", "default"] {
            world.host.sysctl(&format!("ipv4/conf/{setting}/rp_filter"), "0");
        }
        let mac = [2, 0, 0, 0, 0, 2];
        let host = |n: u8| ([10, 200, n, 1].into(), format!("fd00:200:{n}::1").parse().unwrap());
        let (open, sandbox) = (world.open_sandbox("open").await, world.sandbox().await);
        let [guest, _] = two_guests(world).await;
        guest.admit(world).await;
        let postern = Witness::of_dns(world);
        for source in both(&sandbox) {
            send(&sandbox, source, resolver_for(source), "before").await;
            assert_eq!(postern.next().await, "before");
        }

        claim_addresses(&sandbox, mac, host(2));
        claim_addresses(
            &guest.namespace,
            mac,
            ([10, 201, 0, 1].into(), "fd00:201::1".parse().unwrap()),
        );
        claim_addresses(&open, mac, host(1));
        let all = 2 * usize::from(CLAIMED);
        eventually("the entries", async || neighbours(world, &open.interface).await >= all).await;
        for (link, most) in [(&*sandbox.interface, 40), ("br0", 20)] {
            let taken = neighbours(world, link).await;
            assert!((8..=most).contains(&taken), "{taken} on {link}");
        }
        for source in both(&sandbox) {
            send(&sandbox, source, resolver_for(source), "after").await;
            assert_eq!(postern.next().await, "after");
        }
    });
}

#[test]
fn a_link_has_one_session_however_many_addresses_it_uses() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let config = "[profile.default]
            allow = ['api.test']
            sources = ['10.200.0.0/16', 'fd00:200::/32']";
        let mut postern = world.postern(config).await;
        let (sandbox, other) = (world.sandbox().await, world.sandbox().await);
        let status_from = async |sandbox: &Sandbox, source: &str| {
            sandbox.ip(&format!("address add {source} dev eth0")).await;
            let target = match source.contains(':') {
                true => format!("api.test:80:[{}]", origin.address6),
                false => format!("api.test:80:{}", origin.address),
            };
            let options = ["-so/dev/null", "-w%{http_code}", "--resolve", &target, "--interface"];
            sandbox.command("curl").args(options).args([source, "http://api.test/"]).ok().await
        };
        let sessions = async |postern: &Postern| {
            let listed = postern.admin("GET", "/v1/sessions", Value::Null).await.json();
            Vec::from_iter(listed["sessions"].as_array().unwrap().iter().map(|it| it["id"].clone()))
        };
        for source in ["10.200.1.10", "10.200.1.11", "fd00:200:1::12"] {
            assert_eq!(status_from(&sandbox, source).await, "200");
        }
        postern.restart().await;
        assert_eq!(status_from(&sandbox, "10.200.1.13").await, "200");
        assert_eq!(status_from(&other, "10.200.2.10").await, "200");
        assert_eq!(sessions(&postern).await, ["ip-10.200.1.10", "ip-10.200.2.10"]);

        postern.admin("DELETE", "/v1/sessions/ip-10.200.1.10", Value::Null).await.expect(200);
        assert_ne!(status_from(&sandbox, "10.200.1.14").await, "200");

        firewall(world, "--interface sb0-* --shared --apply").await.ok();
        for number in 20..60 {
            assert_eq!(status_from(&other, &format!("10.200.2.{number}")).await, "200");
        }
        assert_eq!(sessions(&postern).await.len(), 42);
    });
}
