//! `--port`, and tunnels to the host's loopback.

use std::net::{IpAddr, Ipv4Addr, TcpListener};

use anyhow::{Context, bail, ensure};

use crate::config::{Config, RunFlags};
use crate::domain::{Authority, Host};
use crate::policy::{Ports, Profile};
use crate::sandbox::confine::{PublishedPort, listen};

/// The sandbox has this port for its resolver.
const DNS: u16 = 53;

/// The ports of the host's loopback that the profile has tunnels to, each with the name that it uses.
pub fn host_ports(profile: &Profile) -> anyhow::Result<Vec<Authority>> {
    let names: [Host; 3] = ["localhost".parse()?, "127.0.0.1".parse()?, "::1".parse()?];
    let elsewhere: [Host; 2] = ["example.com".parse()?, "8.8.8.8".parse()?];
    let mut ports: Vec<Authority> = Vec::new();
    for rule in profile.tunnel.rules() {
        // A rule for any host means the internet, and never this machine.
        let is_wide = elsewhere.iter().any(|host| rule.site.host.matches(host));
        let Some(host) = names.iter().find(|it| rule.site.host.matches(it) && !is_wide) else {
            continue;
        };
        let Ports::One(port) = rule.site.ports else {
            bail!("a tunnel to the host's {host} needs one port, as in localhost:5432");
        };
        ensure!(port != DNS, "port {DNS} in the sandbox is its resolver, and cannot be tunnelled");
        let to = Authority { host: host.clone(), port };
        if ports.iter().all(|it| it.port != port) {
            ports.push(to);
        }
    }
    Ok(ports)
}

/// The proxy sees each such connection as one to 127.0.0.1, whichever spelling the command used.
pub fn add_rules(flags: &mut RunFlags, ports: &[Authority]) {
    flags.tunnel.extend(ports.iter().map(|to| format!("127.0.0.1:{}", to.port)));
}

/// Naming the port is the permission to dial it. No other private address becomes reachable.
pub fn allow_dialling(config: &mut Config, ports: &[Authority]) {
    for to in ports {
        let seen = Authority { host: Host::Ip(IpAddr::V4(Ipv4Addr::LOCALHOST)), port: to.port };
        for from in [seen, to.clone()] {
            config.upstream.connect_to.entry(from).or_insert_with(|| to.clone());
        }
    }
}

pub fn publish(
    ports: &[PublishedPort],
    tunnels: &[Authority],
) -> anyhow::Result<Vec<Vec<TcpListener>>> {
    let open = |&PublishedPort { host, inside }| {
        ensure!(
            tunnels.iter().all(|to| to.port != inside),
            "port {inside} in the sandbox cannot be both published and a tunnel to the host"
        );
        listen(host).with_context(|| {
            format!("cannot publish port {host}; --port OTHER:{inside} uses another on the host")
        })
    };
    ports.iter().map(open).collect()
}
