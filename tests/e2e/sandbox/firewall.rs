//! The rules, with a tap or veth for each sandbox. Each refusal is first shown to work unconfined.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hickory_proto::rr::RecordType;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;

use crate::support::*;

pub const POLICY: &str = r#"
    [profile.default]
    allow = ["api.test", "api.test:8443"]
"#;

pub async fn firewall(world: &World, arguments: &str) -> Output {
    let words: Vec<&str> = ["firewall"].into_iter().chain(arguments.split(' ')).collect();
    world.cli(&words).await
}

/// A socket that tells what has arrived, by the order of packets rather than by waiting.
pub struct Witness(pub UdpSocket);

impl Witness {
    /// Where the rules send DNS, for tests that start no Postern.
    pub fn of_dns(world: &World) -> Self {
        Self(world.host.udp((Ipv6Addr::UNSPECIFIED, 15053)))
    }

    pub async fn next(&self) -> String {
        let mut packet = [0; 64];
        let length = soon("a packet", self.0.recv(&mut packet)).await.unwrap();
        String::from_utf8_lossy(&packet[..length]).into()
    }
}

pub async fn send(from: &Namespace, source: IpAddr, to: SocketAddr, text: &str) -> UdpSocket {
    let socket = from.udp((source, 0));
    socket.connect(to).await.unwrap();
    socket.send(text.as_bytes()).await.unwrap();
    socket
}

pub fn resolver_for(source: IpAddr) -> SocketAddr {
    if source.is_ipv4() { Resolver::ADDRESS } else { "[2a0b::53]:53".parse().unwrap() }
}

pub fn both(sandbox: &Sandbox) -> [IpAddr; 2] {
    [sandbox.address.into(), sandbox.address6.into()]
}

#[test]
fn tcp_and_dns_go_to_postern_on_any_port_and_both_families() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let postern = world.postern(POLICY).await;
        let sandbox = world.sandbox().await;
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;

        let client = sandbox.client(Way::Transparent);
        let targets: [IpAddr; 2] = [origin.address.into(), origin.address6.into()];
        for (source, target) in both(&sandbox).into_iter().zip(targets) {
            let client = client.clone().at(target);
            client.get("https://api.test/").await.expect(200);
            assert_ne!(origin.last().peer.ip(), source);
            postern
                .audited(json!({ "session": session.id, "source": source, "status": 200 }))
                .await;
            client.get("https://api.test:9999/").await.expect_refusal("not_allowed");
            let response = sandbox.ask(resolver_for(source), "other.test.", RecordType::A).await;
            assert_eq!(response.answers.len(), 1);
        }
        assert!(!world.dns.queries().contains(&"other.test".into()));
    });
}

#[test]
fn the_hosts_own_ports_and_other_sandboxes_are_out_of_reach() {
    in_world(async |world| {
        let postern = world.postern(POLICY).await;
        let (sandbox, neighbour) = (world.sandbox().await, world.sandbox().await);
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let on_host = world.host.listen((Ipv6Addr::UNSPECIFIED, 8080));
        let next_door = neighbour.listen((Ipv6Addr::UNSPECIFIED, 8080));

        let host = [World::HOST.into(), "fd00:200:1::1".parse().unwrap()];
        for address in host.into_iter().chain(both(&neighbour)) {
            let url = format!("http://{}/", SocketAddr::new(address, 8080));
            assert!(sandbox.client(Way::Transparent).get(&url).await.refusal().is_some());
        }
        for listener in [on_host, next_door] {
            assert_eq!(
                listener.into_std().unwrap().accept().unwrap_err().kind(),
                ErrorKind::WouldBlock
            );
        }
    });
}

#[test]
fn quic_and_ping_are_rejected_at_once() {
    in_world(async |world| {
        let (open, sandbox) = (world.open_sandbox("open").await, world.sandbox().await);
        let Addresses { v4, v6 } = world.addresses(&[]);
        for (family, target) in [IpAddr::from(v4), v6.into()].into_iter().enumerate() {
            let server = Witness(world.internet.udp((target, 443)));
            let socket = send(&sandbox, both(&sandbox)[family], (target, 443).into(), "in").await;
            let rejected = async || socket.take_error().unwrap();
            assert_eq!(
                eventually("a rejection", rejected).await.kind(),
                ErrorKind::ConnectionRefused
            );
            send(&open, both(&open)[family], (target, 443).into(), "open").await;
            assert_eq!(server.next().await, "open");

            let ping = ["-c1", "-W20", &target.to_string()];
            open.command("ping").args(ping).ok().await;
            assert!(sandbox.command("ping").args(ping).run().await.stdout.contains("nreachable"));
        }
        let ping_host = sandbox.command("ping").args(["-c1", "-W20", "10.200.0.1"]).run().await;
        assert!(ping_host.stdout.contains("nreachable"), "{ping_host:?}");
    });
}

#[test]
fn a_neighbours_address_is_dropped() {
    in_world(async |world| {
        for setting in ["all", "default"] {
            world.host.sysctl(&format!("ipv4/conf/{setting}/rp_filter"), "0");
        }
        let (sandbox, neighbour) = (world.sandbox().await, world.sandbox().await);
        let postern = Witness::of_dns(world);
        for (own, forged) in both(&sandbox).into_iter().zip(both(&neighbour)) {
            let resolver = resolver_for(own);
            send(&sandbox, own, resolver, "first").await;
            assert_eq!(postern.next().await, "first");
            sandbox.ip(&format!("address add {forged} dev eth0")).await;
            send(&sandbox, forged, resolver, "forged").await;
            send(&sandbox, own, resolver, "honest").await;
            assert_eq!(postern.next().await, "honest");
        }
    });
}

#[test]
fn with_postern_stopped_a_sandbox_reaches_nothing() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let mut postern = world.postern(POLICY).await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        postern.kill().await;

        for address in [IpAddr::from(origin.address), origin.address6.into()] {
            let error = soon("a refusal", sandbox.connect((address, 443))).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
        assert_ne!(sandbox.command("getent").args(["hosts", "api.test"]).run().await.code, 0);
        assert_eq!((origin.connections(), world.dns.queries().len()), (0, 0));
    });
}

#[test]
fn the_host_can_call_into_a_sandbox() {
    in_world(async |world| {
        let sandbox = world.sandbox().await;
        let _agent = sandbox.listen((Ipv6Addr::UNSPECIFIED, 49983));
        for address in both(&sandbox) {
            soon("a connection", world.host.connect((address, 49983))).await.unwrap();
        }
    });
}

#[test]
fn loading_twice_changes_nothing_and_other_rules_stay() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let others =
            "table ip others { chain out { type filter hook forward priority -500; accept; }; }";
        world.command("nft").arg(others).ok().await;
        // Without the elements that traffic adds, and the helper's guards.
        let ruleset = async || {
            let listing = world.command("nft").args(["--terse", "list", "ruleset"]).ok().await;
            String::from_iter(listing.split_inclusive("\n}\n").filter(|it| !it.contains("/guard")))
        };
        let before = ruleset().await;

        let postern = world.postern(POLICY).await;
        let sandbox = world.open_sandbox("tap").await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let printed = firewall(world, "--interface tap*").await.ok();
        assert_eq!(ruleset().await, before);
        world.command("nft").args(["-f", "-"]).run_with_input(printed.as_bytes()).await.ok();
        let once = ruleset().await;
        let mut open = sandbox.client(Way::Transparent).connect("https://api.test/").await.unwrap();

        firewall(world, "--interface tap* --apply").await.ok();
        assert_eq!(ruleset().await, once);
        firewall(world, "--interface veth* --apply").await.ok();
        assert!(ruleset().await.starts_with(&once));
        open.get("https://api.test/").await.expect(200);
        assert_ne!(origin.last().peer.ip(), sandbox.address);

        for _ in 0..2 {
            firewall(world, "--interface tap* --interface veth* --remove --apply").await.ok();
            assert_eq!(ruleset().await, before);
        }
    });
}

#[test]
fn a_connection_from_before_the_rules_is_reset() {
    in_world(async |world| {
        let sandbox = world.open_sandbox("tap").await;
        let Addresses { v4, v6 } = world.addresses(&[]);
        // So that the kernel is tracking connections already, as it is beside Docker.
        firewall(world, "--interface veth* --apply").await.ok();
        let mut connections = Vec::new();
        for target in [IpAddr::from(v4), v6.into()] {
            let server = world.internet.listen((target, 443));
            let near = soon("a connection", sandbox.connect((target, 443))).await.unwrap();
            connections.push((near, server.accept().await.unwrap().0));
        }
        firewall(world, "--interface tap* --apply").await.ok();
        for (mut near, far) in connections {
            near.write_all(b"out").await.unwrap();
            let error = soon("a reset", near.read(&mut [0])).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            let arrived = far.into_std().unwrap().peek(&mut [0]);
            assert_eq!(arrived.unwrap_err().kind(), ErrorKind::WouldBlock);
        }
    });
}

#[test]
fn another_tables_nat_or_notrack_lets_nothing_out() {
    in_world(async |world| {
        let origin = world.origin(&[], ok).await;
        let (open, sandbox) = (world.open_sandbox("open").await, world.sandbox().await);
        let _postern = world.host.listen((Ipv6Addr::UNSPECIFIED, 15001));
        let others = format!(
            "table ip others {{
                chain untracked {{ type filter hook prerouting priority raw; tcp dport 80 notrack; }}
                chain published {{
                    type nat hook prerouting priority dstnat; tcp dport 8080 dnat to {0}:443; }}
                chain sooner {{
                    type nat hook prerouting priority -150; tcp dport 8081 dnat to {0}:443; }}
            }}",
            origin.address
        );
        world.command("nft").args(["-f", "-"]).run_with_input(others.as_bytes()).await.ok();
        for (port, is_diverted) in [(80, false), (8080, true), (8081, false)] {
            let target = (origin.address, port);
            assert_eq!(soon("a response", sandbox.connect(target)).await.is_ok(), is_diverted);
            soon("a connection", open.connect(target)).await.unwrap();
        }
        eventually("the open sandbox's connections", async || origin.connections() >= 3).await;
        assert_eq!(origin.connections(), 3);
    });
}

#[test]
fn the_proxys_port_is_open_in_its_own_family_alone() {
    in_world(async |world| {
        world.write("wide.toml", "[listen]\nproxy = '0.0.0.0:3128'");
        firewall(world, "--config wide.toml --interface tap* --apply").await.ok();
        let sandbox = world.open_sandbox("tap").await;
        let _servers = world.host.listen((Ipv6Addr::UNSPECIFIED, 3128));
        soon("a connection", sandbox.connect((World::HOST, 3128))).await.unwrap();
        let over_ipv6: SocketAddr = "[fd00:200:1::1]:3128".parse().unwrap();
        soon("a refusal", sandbox.connect(over_ipv6)).await.unwrap_err();
    });
}

#[test]
fn listeners_may_be_bound_to_one_address() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let listen = "[listen]\ntransparent = '10.200.0.1:7001'\ndns = '10.200.0.1:7053'";
        let postern = world.postern(&format!("{listen}\n{POLICY}")).await;
        postern.cli(&["firewall", "--interface", "tap*", "--apply"]).await.ok();
        let sandbox = world.open_sandbox("tap").await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        for way in [Way::Transparent, Way::Connect] {
            sandbox.client(way).get("https://api.test/").await.expect(200);
        }
        let over_ipv6 = sandbox.connect((world.addresses(&[]).v6, 443));
        assert_eq!(
            soon("a reset", over_ipv6).await.unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    });
}

#[test]
fn mistakes_are_named() {
    in_world(async |world| {
        let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, 15001));
        world.write("loopback.toml", format!("[listen]\ntransparent = '{loopback}'"));
        for (arguments, message) in [
            ("--interface * --apply", "'tap*'"),
            ("--interface lo --apply", "loopback"),
            ("--interface tap* --config loopback.toml", "0.0.0.0"),
            ("--interface tap* --bridge br0 --guest eth0,02:00:00:00:00:01,10.0.0.2", "eth0"),
        ] {
            let output = firewall(world, arguments).await;
            assert!(output.code == 2 && output.stderr.contains(message), "{output:?}");
        }
        let mut unprivileged = world.command_as_user(POSTERN);
        let output = unprivileged.args(["firewall", "--interface", "tap*", "--apply"]).run().await;
        assert!(output.code == 2 && output.stderr.contains("needs root"), "{output:?}");
    });
}
