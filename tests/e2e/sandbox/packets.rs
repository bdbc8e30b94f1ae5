//! The rules, and packets that the kernel treats in ways of its own.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::firewall::{Witness, both, firewall, resolver_for, send};
use super::wire::{UDP, Wire, datagram, icmp, octets, packet, send_packet, solicitation};
use crate::support::*;

/// The host's addresses on its uplink.
const UPLINK: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(11, 1, 0, 2)),
    IpAddr::V6(Ipv6Addr::new(0x2a0b, 1, 0, 0, 0, 0, 0, 2)),
];

/// An open sandbox, a confined one, and a watch on the internet.
struct Scene<'a> {
    world: &'a World,
    open: Sandbox,
    confined: Sandbox,
    outside: [IpAddr; 2],
    postern: Witness,
    internet: Wire,
}

impl<'a> Scene<'a> {
    async fn new(world: &'a World) -> Self {
        for setting in ["all", "default"] {
            world.host.sysctl(&format!("ipv4/conf/{setting}/rp_filter"), "0");
            world.host.sysctl(&format!("ipv4/conf/{setting}/accept_source_route"), "1");
            world.host.sysctl(&format!("ipv6/conf/{setting}/seg6_enabled"), "1");
        }
        let Addresses { v4, v6 } = world.addresses(&[]);
        let scene = Self {
            world,
            open: world.open_sandbox("open").await,
            confined: world.sandbox().await,
            outside: [v4.into(), v6.into()],
            postern: Witness::of_dns(world),
            internet: Wire::new(&world.internet),
        };
        // Each machine learns its neighbours now, so that no later packet waits for that.
        for family in 0..2 {
            scene.gets_out(family, |_| {}).await;
        }
        scene
    }

    /// Whether the word "leak", sent by the confined sandbox, reaches the internet.
    async fn gets_out(&self, family: usize, act: impl Fn(&Sandbox)) -> bool {
        act(&self.confined);
        self.settle(family).await
    }

    /// Waits for what the sandboxes have sent, and says whether any of it leaked.
    async fn settle(&self, family: usize) -> bool {
        let own = both(&self.confined)[family];
        send(&self.confined, own, resolver_for(own), "settled").await;
        assert_eq!(self.postern.next().await, "settled");
        let server = Witness(self.world.internet.udp((self.outside[family], 0)));
        let at = server.0.local_addr().unwrap();
        send(&self.open, both(&self.open)[family], at, "the end").await;
        assert_eq!(server.next().await, "the end");
        self.internet.carries("leak", "the end").await
    }

    async fn only_the_open_one_leaks(&self, family: usize, act: impl Fn(&Sandbox)) {
        assert!(!self.gets_out(family, &act).await);
        act(&self.open);
        assert!(self.settle(family).await);
    }
}

#[test]
fn the_hosts_errors_carry_nothing_to_a_forged_source() {
    in_world(async |world| {
        let scene = Scene::new(world).await;
        let (forged, host) = (scene.outside[1], UPLINK[1]);
        let elsewhere = "2a0b::7".parse().unwrap();
        let question = solicitation(forged, elsewhere, b"\x0e\x01leak..");
        scene.only_the_open_one_leaks(1, |from| send_packet(from, host, &question)).await;

        // An option that nobody knows, and that asks for an ICMP error.
        let with_options = |header| {
            let question = solicitation(forged, host, b"\x0e\x01leak..");
            let payload = [&[58, 0, 0x9e, 4, 0, 0, 0, 0], &question[40..]].concat();
            packet(forged, host, header, &payload)
        };
        let (hop_by_hop, destination) = (with_options(0), with_options(60));
        scene.only_the_open_one_leaks(1, |from| send_packet(from, host, &destination)).await;
        assert!(!scene.gets_out(1, |from| send_packet(from, host, &hop_by_hop)).await);
        firewall(world, "--interface sb0-* --remove --apply").await.ok();
        send_packet(&scene.confined, host, &hop_by_hop);
        send(&scene.confined, both(&scene.confined)[1], (forged, 9).into(), "no rules").await;
        assert!(scene.internet.carries("leak", "no rules").await);
    });
}

#[test]
fn a_source_route_leads_nowhere() {
    in_world(async |world| {
        let scene = Scene::new(world).await;
        let (query, [v4, v6]) = (datagram(7000, 53, "leak"), scene.outside.map(octets));
        let loose = |from: &Sandbox| {
            let payload = [&[1, 131, 7, 4], &v4[..], &query].concat();
            let mut packet = packet(from.address.into(), UPLINK[0], UDP, &payload);
            packet[0] += 2;
            send_packet(from, UPLINK[0], &packet);
        };
        scene.only_the_open_one_leaks(0, loose).await;
        let segments = |from: &Sandbox| {
            let header = [UDP, 4, 4, 1, 1, 0, 0, 0];
            let payload = [&header, &v6[..], &octets(UPLINK[1]), &query].concat();
            send_packet(from, UPLINK[1], &packet(from.address6.into(), UPLINK[1], 43, &payload));
        };
        scene.only_the_open_one_leaks(1, segments).await;
    });
}

#[test]
fn other_protocols_stay_in() {
    in_world(async |world| {
        let scene = Scene::new(world).await;
        // GRE, ESP, and one kept for experiments.
        for (protocol, family) in [47, 50, 253].into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let to = scene.outside[family];
            let act = |from: &Sandbox| {
                let packet = packet(both(from)[family], to, protocol, b"\0\0\x08\0....leak....");
                send_packet(from, to, &packet);
            };
            assert!(!scene.gets_out(family, act).await);
            act(&scene.open);
            assert!(scene.settle(family).await, "{protocol} to {to}");
            // The internet's ICMP error quotes the packet.
            scene.settle(family).await;
        }
    });
}

#[test]
fn a_sandboxs_fragment_does_not_join_anothers_datagram() {
    in_world(async |world| {
        let scene = Scene::new(world).await;
        let (resolver, host) = (scene.outside[0], UPLINK[0]);
        let client = Witness(world.host.udp((host, 7000)));
        let fragment = |flags: u16, payload: &[u8]| {
            let mut packet = packet(resolver, host, UDP, payload);
            packet[6..8].copy_from_slice(&flags.to_be_bytes());
            packet
        };
        let head = fragment(0x2000, &datagram(53, 7000, "honest")[..8]);
        for (sandbox, text) in [(&scene.open, "forged"), (&scene.confined, "honest")] {
            send_packet(sandbox, host, &fragment(1, b"forged"));
            scene.settle(0).await;
            send_packet(&world.internet, host, &head);
            if text == "honest" {
                send_packet(&world.internet, host, &fragment(1, b"honest"));
            }
            assert_eq!(client.next().await, text);
        }

        for own in both(&scene.confined) {
            send(&scene.confined, own, resolver_for(own), &"long".repeat(1000)).await;
            assert!(scene.postern.next().await.starts_with("long"));
        }
    });
}

#[test]
fn a_sandbox_cannot_report_errors_on_the_hosts_connections() {
    in_world(async |world| {
        let scene = Scene::new(world).await;
        for (family, port_unreachable) in [[3, 3], [1, 4]].into_iter().enumerate() {
            let (host, resolver) = (UPLINK[family], SocketAddr::new(scene.outside[family], 7000));
            let server = Witness(world.internet.udp(resolver));
            let socket = send(&world.host, host, resolver, "query").await;
            assert_eq!(server.next().await, "query");
            let query = datagram(socket.local_addr().unwrap().port(), resolver.port(), "query");
            let quoted = packet(host, resolver.ip(), UDP, &query);

            let refused = Some(ErrorKind::ConnectionRefused);
            for (sandbox, error) in [(&scene.confined, None), (&scene.open, refused)] {
                let report = icmp(both(sandbox)[family], host, port_unreachable, &quoted);
                send_packet(sandbox, host, &report);
                scene.settle(family).await;
                assert_eq!(socket.take_error().unwrap().map(|it| it.kind()), error);
            }
        }
    });
}
