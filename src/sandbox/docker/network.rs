//! Listing and making networks. Podman takes a bridge's name only through its own API.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{DockerNetwork, Engine};

const BRIDGE_NAME: &str = "com.docker.network.bridge.name";
const PODMAN: &str = "/v4.0.0/libpod";

#[derive(Deserialize)]
pub struct Network {
    #[serde(alias = "Name")]
    pub name: String,
    #[serde(alias = "Driver")]
    driver: String,
    #[serde(alias = "Options")]
    options: Option<BTreeMap<String, String>>,
    network_interface: Option<String>,
}

impl Network {
    /// Whether the rules that were loaded for its name apply to it.
    pub fn has_bridge_of_its_name(&self) -> bool {
        let option = self.options.as_ref().and_then(|options| options.get(BRIDGE_NAME));
        self.driver == "bridge" && self.network_interface.as_ref().or(option) == Some(&self.name)
    }
}

impl Engine {
    pub async fn networks(&self) -> Result<Vec<Network>> {
        match self.is_podman {
            true => self.get(&format!("{PODMAN}/networks/json")).await,
            false => self.get("/networks").await,
        }
    }

    pub async fn create_network(&self, network: &DockerNetwork) -> Result<()> {
        let (name, subnet) = (&network.name, network.subnet.iter().map(ToString::to_string));
        if self.is_podman {
            let body = json!({
                "name": name,
                "driver": "bridge",
                "network_interface": name,
                "dns_enabled": false,
                "subnets": Vec::from_iter(subnet.map(|it| json!({ "subnet": it }))),
            });
            return self.post(&format!("{PODMAN}/networks/create"), Some(body)).await;
        }
        let body = json!({
            "Name": name,
            "CheckDuplicate": true,
            "Driver": "bridge",
            "IPAM": {
                "Driver": "default",
                "Config": Vec::from_iter(subnet.map(|it| json!({ "Subnet": it }))),
            },
            "Options": {
                BRIDGE_NAME: name,
                "com.docker.network.bridge.enable_icc": "false",
                "com.docker.network.bridge.enable_ip_masquerade": "false",
            },
        });
        self.post("/networks/create", Some(body)).await
    }
}
