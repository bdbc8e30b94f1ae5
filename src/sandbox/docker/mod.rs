//! What Docker or Podman says of its networks and containers.

mod container;
mod engine;
mod network;
mod resolver;

use std::path::PathBuf;

use ipnet::IpNet;

pub use container::{Container, Listed};
pub use engine::Engine;
pub use resolver::DaemonDns;

use super::firewall::Interface;
use crate::domain::LabelRules;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DockerSettings {
    pub socket: PathBuf,
    /// Holds an orchestrator's token.
    pub token_file: PathBuf,
    pub daemon_config: PathBuf,
    pub networks: Vec<DockerNetwork>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DockerNetwork {
    /// Also that of its bridge, so that the rules can be loaded before Docker starts.
    pub name: Interface,
    /// Without one, Docker chooses.
    pub subnet: Option<IpNet>,
    pub rules: LabelRules,
}
