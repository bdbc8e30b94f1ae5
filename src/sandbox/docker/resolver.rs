//! Whether Docker's built-in resolver would carry a container's lookups past the firewall.
//!
//! It asks the servers of the host's resolv.conf from the host's network namespace, where no rule can
//! tell whose lookup it is. Servers that it was given by `dns` it asks from the container's.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::sandbox::firewall::DockerStatus;

/// Written when the daemon starts.
const PID_FILE: &str = "/run/docker.pid";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DaemonDns {
    Set,
    /// The daemon reads `dns` only when it starts, and the file has changed since.
    SetAfterStart,
    Unset,
}

impl DaemonDns {
    /// The API does not show it.
    pub fn read(daemon_config: &Path) -> Self {
        let text = fs::read(daemon_config).unwrap_or_default();
        let config: Value = serde_json::from_slice(&text).unwrap_or_default();
        let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let started = modified(config["pidfile"].as_str().unwrap_or(PID_FILE).as_ref());
        // A later edit of the file changes nothing in a daemon that is running.
        if started.is_some() && started == DockerStatus::safe_daemon() {
            return Self::Set;
        }
        if config["dns"].as_array().is_none_or(Vec::is_empty) {
            return Self::Unset;
        }
        let Some(started) = started.filter(|it| modified(daemon_config) <= Some(*it)) else {
            return Self::SetAfterStart;
        };
        let _ = DockerStatus::set_safe_daemon(started);
        Self::Set
    }
}
