//! The rules, with guests on one bridge.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::firewall::{POLICY, Witness, firewall, resolver_for, send};
use super::wire::{self, Wire};
use crate::support::*;

const PORTS: &str = "--interface tap* --apply";

pub struct Guest {
    pub namespace: Namespace,
    port: String,
    mac: String,
    pub addresses: [IpAddr; 2],
}

pub async fn two_guests(world: &World) -> [Guest; 2] {
    let bridge = "link add br0 up type bridge
        address add 10.201.0.1/24 dev br0
        address add fd00:201::1/64 dev br0";
    world.host.ip(bridge).await;
    [Guest::new(world, 2).await, Guest::new(world, 3).await]
}

impl Guest {
    async fn new(world: &World, number: u8) -> Self {
        let (port, mac) = (format!("tap{number}"), format!("02:00:00:00:00:0{number}"));
        let namespace = world.host.add(&port).await;
        let (v4, v6) = (format!("10.201.0.{number}"), format!("fd00:201::{number}"));
        let peer = format!("peer name eth0 index 2 address {mac} netns {port}");
        world
            .host
            .ip(&format!("link add {port} index 10{number} up master br0 type veth {peer}"))
            .await;
        let inside = format!(
            "link set eth0 up
             address add {v4}/24 dev eth0
             address add {v6}/64 dev eth0
             route add default via 10.201.0.1
             route add default via fd00:201::1"
        );
        namespace.ip(&inside).await;
        Self { namespace, port, mac, addresses: [v4, v6].map(|text| text.parse().unwrap()) }
    }

    pub async fn admit(&self, world: &World) {
        let Self { port, mac, addresses: [v4, v6], .. } = self;
        firewall(world, &format!("{PORTS} --bridge br0 --guest {port},{mac},{v4},{v6}")).await.ok();
    }

    pub async fn query(&self, source: IpAddr, text: &str) {
        send(&self.namespace, source, resolver_for(source), text).await;
    }

    /// For what is dropped, which gives no sign. Load can only make this pass too easily.
    pub async fn cannot_reach(&self, address: IpAddr) -> bool {
        let attempt = self.namespace.connect((address, 80));
        !matches!(tokio::time::timeout(Duration::from_millis(300), attempt).await, Ok(Ok(_)))
    }
}

/// Docker and Kubernetes turn this on, and it changes the path that bridged packets take.
fn with_and_without_bridge_netfilter(test: impl AsyncFn(&World)) {
    for value in ["0", "1"] {
        in_world(async |world| {
            if std::path::Path::new("/proc/sys/net/bridge").exists() {
                world.host.sysctl("bridge/bridge-nf-call-iptables", value);
                world.host.sysctl("bridge/bridge-nf-call-ip6tables", value);
            }
            test(world).await;
        });
    }
}

#[test]
fn each_guest_has_its_own_session() {
    with_and_without_bridge_netfilter(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let postern = world.postern(POLICY).await;
        for guest in two_guests(world).await {
            guest.admit(world).await;
            let settings = json!({ "profile": "default", "source": guest.addresses });
            let session = postern.session(settings).await;
            let over_ipv6 = format!("--resolve api.test:443:[{}]", origin.address6);
            for (source, flags) in guest.addresses.iter().zip(["-4", &over_ipv6]) {
                let mut curl = guest.namespace.command("curl");
                curl.args(["-fsS", "https://api.test/", "--cacert"]).arg(postern.ca_path());
                assert_eq!(curl.args(flags.split(' ')).ok().await, "ok");
                postern.audited(json!({ "session": session.id, "source": source })).await;
            }
        }
    });
}

#[test]
fn guests_cannot_reach_each_other() {
    with_and_without_bridge_netfilter(async |world| {
        let [guest, neighbour] = two_guests(world).await;
        let _server = neighbour.namespace.listen((Ipv6Addr::UNSPECIFIED, 80));
        for address in neighbour.addresses {
            soon("a connection", guest.namespace.connect((address, 80))).await.unwrap();
        }
        guest.admit(world).await;
        neighbour.admit(world).await;
        for address in neighbour.addresses {
            assert!(guest.cannot_reach(address).await);
        }
    });
}

#[test]
fn a_guest_cannot_pose_as_its_neighbour() {
    with_and_without_bridge_netfilter(async |world| {
        let [guest, neighbour] = two_guests(world).await;
        guest.admit(world).await;
        neighbour.admit(world).await;
        let postern = Witness::of_dns(world);
        for (own, forged) in guest.addresses.into_iter().zip(neighbour.addresses) {
            guest.query(own, "first").await;
            assert_eq!(postern.next().await, "first");
            guest.namespace.ip(&format!("address add {forged} dev eth0")).await;
            guest.query(forged, "forged").await;
            guest.query(own, "honest").await;
            assert_eq!(postern.next().await, "honest");
        }

        // It now answers for the neighbour's addresses too, and the neighbour itself is silent.
        neighbour.namespace.ip("link set eth0 down").await;
        for address in neighbour.addresses.map(|address| address.to_string()) {
            world.command("ping").args(["-c1", "-W0.3", &address]).run().await;
            let known = world.command("ip").args(["neighbour", "show", &address]).ok().await;
            assert!(!known.is_empty() && !known.contains(&guest.mac), "{known}");
        }

        guest.namespace.ip(&format!("link set eth0 address {}", neighbour.mac)).await;
        guest.query(guest.addresses[0], "forged").await;
        let learnt = world.command("bridge").args(["fdb", "show", "dev", &guest.port]).ok().await;
        assert!(learnt.contains(&guest.mac) && !learnt.contains(&neighbour.mac), "{learnt}");
    });
}

#[test]
fn a_guest_cannot_teach_the_host_a_false_mac() {
    with_and_without_bridge_netfilter(async |world| {
        let [guest, neighbour] = two_guests(world).await;
        guest.admit(world).await;
        let postern = Witness::of_dns(world);
        let (wire, own) = (Wire::new(&guest.namespace), guest.addresses[1]);
        let [own_mac, forged_mac] = [2, 3].map(|number| [2, 0, 0, 0, 0, number]);
        guest.query(own, "first").await;
        assert_eq!(postern.next().await, "first");

        for group in [0x00, 0x03, 0x0e] {
            wire.send_frame([0x01, 0x80, 0xc2, 0, 0, group], forged_mac, 0x88cc, &[0; 46]);
        }
        let host = "fd00:201::1".parse().unwrap();
        let nonce = [14, 1, 2, 0, 0, 0, 0, 2];
        for before in [&[][..], &nonce] {
            let options = [before, &[1, 1], &forged_mac].concat();
            let packet = wire::solicitation(own, host, &options);
            wire.send_frame([0x33, 0x33, 0xff, 0, 0, 1], own_mac, 0x86dd, &packet);
        }
        guest.query(own, "last").await;
        assert_eq!(postern.next().await, "last");

        let learnt = world.command("bridge").args(["fdb", "show", "dev", &guest.port]).ok().await;
        let known = world.command("ip").args(["neighbour", "show", &own.to_string()]).ok().await;
        for table in [learnt, known] {
            assert!(table.contains(&guest.mac) && !table.contains(&neighbour.mac), "{table}");
        }
    });
}

#[test]
fn a_guest_sees_nothing_that_is_for_its_neighbour() {
    with_and_without_bridge_netfilter(async |world| {
        let [guest, neighbour] = two_guests(world).await;
        guest.admit(world).await;
        neighbour.admit(world).await;
        // As when the neighbour has been silent for five minutes.
        world.host.ip(&format!("link set {} type bridge_slave learning off", neighbour.port)).await;
        world.host.ip(&format!("link set {} type bridge_slave fdb_flush", neighbour.port)).await;
        let wire = Wire::new(&guest.namespace);
        let server = Witness(neighbour.namespace.udp((Ipv6Addr::UNSPECIFIED, 7000)));
        let any = IpAddr::from(Ipv6Addr::UNSPECIFIED);
        for (own, other) in guest.addresses.into_iter().zip(neighbour.addresses) {
            send(&world.host, any, (other, 7000).into(), "private").await;
            assert_eq!(server.next().await, "private");
            send(&world.host, any, (own, 7000).into(), "the end").await;
            assert!(!wire.carries("private", "the end").await);
        }
    });
}

#[test]
fn a_port_without_a_guest_is_blocked() {
    in_world(async |world| {
        let origin = world.origin(&[], ok).await;
        let [guest, _] = two_guests(world).await;
        soon("a connection", guest.namespace.connect((origin.address, 80))).await.unwrap();
        let _postern = world.host.listen((Ipv6Addr::UNSPECIFIED, 15001));

        firewall(world, PORTS).await.ok();
        assert!(guest.cannot_reach(origin.address.into()).await);
        guest.admit(world).await;
        firewall(world, PORTS).await.ok();
        soon("a connection", guest.namespace.connect((origin.address, 80))).await.unwrap();
        assert_eq!(origin.connections(), 1);
        firewall(world, &format!("{PORTS} --forget {}", guest.port)).await.ok();
        assert!(guest.cannot_reach(origin.address.into()).await);
    });
}

#[test]
fn a_bridge_is_not_taken_for_a_sandboxs_link() {
    in_world(async |world| {
        two_guests(world).await;
        world.command("mount").args(["-t", "sysfs", "sysfs", "/sys"]).ok().await;
        let wrong_bridge =
            format!("{PORTS} --bridge br1 --guest tap2,02:00:00:00:00:02,10.201.0.2");
        for arguments in ["--interface br0 --apply", &wrong_bridge] {
            let output = firewall(world, arguments).await;
            assert!(output.code == 2 && output.stderr.contains("--bridge br0"), "{output:?}");
        }
    });
}
