//! `[docker]`.

use ipnet::IpNet;

use super::keys;
use super::value::{Table, Value};
use super::watched::label_rules;
use crate::policy::Policy;
use crate::sandbox::docker::{DockerNetwork, DockerSettings};

/// The engines' own networks, and names that `--network` reads as something else.
const RESERVED: [&str; 8] =
    ["bridge", "default", "docker0", "host", "lo", "none", "podman", "podman0"];

pub fn read(top: &Table<'_>, policy: &Policy) -> Option<DockerSettings> {
    let table = top.get("docker")?.table(keys::DOCKER);
    let path = |key, default| table.read(key, Value::path).unwrap_or(top.at.folder().join(default));
    let networks = table.need("network").map(Value::entries).unwrap_or_default();
    Some(DockerSettings {
        socket: path("socket", "/run/docker.sock"),
        token_file: path("token_file", "docker.token"),
        daemon_config: path("daemon_config", "/etc/docker/daemon.json"),
        networks: networks.into_iter().filter_map(|value| network(value, policy)).collect(),
    })
}

fn network(value: Value<'_>, policy: &Policy) -> Option<DockerNetwork> {
    let table = value.table(keys::DOCKER_NETWORK);
    let rules = label_rules(&table, policy);
    let subnet = table.read("subnet", |value| match value.range()? {
        subnet @ IpNet::V4(_) => Some(subnet),
        IpNet::V6(_) => value.expected("a range of IPv4 addresses"),
    });
    if RESERVED.contains(&value.key) {
        let help = "give sandboxes a network of their own, such as `sandboxes`".to_owned();
        return value.error_with(format!("the name {:?} is taken", value.key), help);
    }
    let name = value.key.parse().map_err(|why| format!("this also names a bridge, and {why}"));
    Some(DockerNetwork { name: value.accept(name)?, subnet, rules })
}
