//! A container's labels, addresses and port.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Engine;
use crate::domain::{Invalid, SessionId};
use crate::sandbox::firewall::{Guest, Interface, Port};

type Labels = BTreeMap<String, String>;

/// What the list of all containers says of one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listed {
    pub id: String,
    names: Option<Vec<String>>,
    state: String,
    /// With those of its image.
    labels: Option<Labels>,
    network_settings: Option<NetworkSettings>,
}

/// A running container on a network of sandboxes.
pub struct Container {
    pub network: Interface,
    pub image: String,
    pub guest: Guest,
    pub port: Port,
    /// Those that its image does not have with the same value.
    pub own_labels: Labels,
    pub inherited_labels: Labels,
    /// As they were listed. A change makes all of this out of date.
    endpoints: BTreeMap<String, Endpoint>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct NetworkSettings {
    sandbox_key: PathBuf,
    networks: Option<BTreeMap<String, Endpoint>>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Endpoint {
    #[serde(rename = "MacAddress")]
    mac: String,
    #[serde(rename = "IPAddress")]
    ipv4: String,
    #[serde(rename = "GlobalIPv6Address")]
    ipv6: String,
}

/// A container's details, or an image's.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Details {
    image: String,
    config: Option<Config>,
    host_config: HostConfig,
    network_settings: NetworkSettings,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Config {
    image: String,
    labels: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct HostConfig {
    dns: Option<Vec<String>>,
    network_mode: String,
}

impl Listed {
    pub fn name(&self) -> &str {
        self.names.iter().flatten().next().map_or(&self.id, |name| name.trim_start_matches('/'))
    }

    /// With the id as `docker ps` shows it.
    pub fn session_id(&self) -> Result<SessionId, Invalid> {
        format!("docker-{:.12}", self.id).parse()
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state.as_str(), "running" | "paused" | "stopping")
    }

    pub fn has_label(&self, key: &str) -> bool {
        self.labels.as_ref().is_some_and(|labels| labels.contains_key(key))
    }

    pub fn networks(&self) -> impl Iterator<Item = &str> {
        self.endpoints().map(|(name, _)| name.as_str())
    }

    fn endpoints(&self) -> impl Iterator<Item = (&String, &Endpoint)> {
        self.network_settings.iter().flat_map(|settings| settings.networks.iter().flatten())
    }
}

impl Details {
    pub fn has_own_dns(&self) -> bool {
        self.host_config.dns.as_ref().is_some_and(|servers| !servers.is_empty())
    }

    /// Whether it is part of another container's sandbox, as a member of a pod is.
    pub fn shares_network(&self) -> bool {
        self.host_config.network_mode.starts_with("container:")
    }
}

impl Container {
    pub fn is_current(&self, listed: &Listed) -> bool {
        listed.is_running() && listed.endpoints().eq(&self.endpoints) && self.port.exists()
    }
}

impl Engine {
    pub async fn containers(&self) -> Result<Vec<Listed>> {
        self.get("/containers/json?all=1").await
    }

    pub async fn details(&self, listed: &Listed) -> Result<Details> {
        self.get(&format!("/containers/{}/json", listed.id)).await
    }

    pub async fn kill(&self, listed: &Listed) -> Result<()> {
        self.post(&format!("/containers/{}/kill", listed.id), None).await
    }

    pub async fn container(
        &self,
        listed: &Listed,
        details: Details,
        network: &Interface,
    ) -> Result<Container> {
        let NetworkSettings { sandbox_key, networks } = details.network_settings;
        let endpoint = networks.unwrap_or_default().remove(&network.to_string());
        let Endpoint { mac, ipv4, ipv6 } = endpoint.context("it has left the network")?;
        let port = Port::find(network, &sandbox_key)?;
        let parts = [port.name.to_string(), mac, ipv4, ipv6];
        let guest = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(",");
        let guest = guest.parse().ok().context("it has no MAC or no address")?;

        // Podman can run a folder, with no image.
        let image: Details = match details.image.trim_start_matches("sha256:") {
            "" => Details::default(),
            id => self.get(&format!("/images/{id}/json")).await?,
        };
        let of_image = image.config.and_then(|config| config.labels).unwrap_or_default();
        let Config { image, labels } = details.config.unwrap_or_default();
        let (inherited_labels, own_labels) = (labels.into_iter().flatten())
            .partition(|(key, value): &(String, String)| of_image.get(key) == Some(value));
        Ok(Container {
            network: network.clone(),
            image,
            guest,
            port,
            own_labels,
            inherited_labels,
            endpoints: listed.endpoints().map(|(name, it)| (name.clone(), it.clone())).collect(),
        })
    }
}
