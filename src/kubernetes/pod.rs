//! What Postern reads of a pod.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::domain::{
    BUDGET_LABEL, Invalid, LabelRules, Namespace, POOL_LABEL, PROFILE_LABEL, SessionId,
};
use crate::session::WatchedSandbox;

/// Set by agent-sandbox when a claim takes the pod.
const CLAIM_LABEL: &str = "agents.x-k8s.io/claim-uid";

/// A `resourceVersion`. Those of all pods are in one order.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Version(pub u64);

impl TryFrom<String> for Version {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

#[derive(Deserialize)]
pub struct Pod {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: SessionId,
    resource_version: Version,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    host_network: bool,
    node_name: String,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
    container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
struct Address {
    ip: IpAddr,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    terminated: Option<Exit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exit {
    exit_code: i64,
}

impl Pod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn version(&self) -> Version {
        self.metadata.resource_version
    }

    pub fn session_id(&self) -> Result<SessionId, Invalid> {
        format!("pod-{}", self.metadata.uid).parse()
    }

    /// From the start of its deletion, as its address is free as soon as its containers have stopped.
    pub fn is_over(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_starting(&self) -> bool {
        self.status.phase == "Pending"
            && !self.spec.node_name.is_empty()
            && self.status.addresses.is_empty()
    }

    /// Those that it still has. Its status goes on listing them after it has given them up.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let Status { conditions, container_statuses: containers, addresses, .. } = &self.status;
        let has_lost_network =
            |it: &Condition| (&*it.r#type, &*it.status) == ("PodReadyToStartContainers", "False");
        // The kubelet reports this before it frees the address, and the phase only afterwards.
        let has_finished = |it: &Container| match (&it.state.terminated, &*self.spec.restart_policy)
        {
            (Some(_), "Never") => true,
            (Some(exit), "OnFailure") => exit.exit_code == 0,
            _ => false,
        };
        if self.spec.host_network
            || conditions.iter().any(has_lost_network)
            || !containers.is_empty() && containers.iter().all(has_finished)
        {
            return Vec::new();
        }
        addresses.iter().map(|it| it.ip.to_canonical()).collect()
    }

    /// `None` for a pod that names no profile.
    pub fn sandbox(
        &self,
        namespace: &Namespace,
        rules: &LabelRules,
        label_prefix: &str,
    ) -> Result<Option<WatchedSandbox>, Invalid> {
        let label = |name: &str| self.metadata.labels.get(name).cloned();
        let own = |name: &str| Some((name.to_owned(), label(&format!("{label_prefix}{name}"))?));
        // The session has them too, so that a change of one is a change of the session.
        let mut labels =
            [PROFILE_LABEL, BUDGET_LABEL, POOL_LABEL].into_iter().filter_map(own).collect();
        let Some(settings) = rules.settings(&labels)? else { return Ok(None) };
        if self.spec.host_network {
            return Err(Invalid::new("with `hostNetwork`, it has no address of its own"));
        }
        labels.insert("namespace".into(), namespace.name().into());
        labels.insert("pod".into(), self.name().into());
        labels.extend(label(CLAIM_LABEL).map(|claim| ("claim".into(), claim)));
        let (id, addresses) = (self.session_id()?, self.addresses());
        Ok(Some(WatchedSandbox { id, addresses, settings, labels }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn has_address(spec: Value, mut status: Value) -> bool {
        status["podIPs"] = json!([{ "ip": "10.0.0.7" }]);
        let pod = json!({ "metadata": { "name": "a", "uid": "1", "resourceVersion": "1" }, "spec": spec, "status": status });
        !serde_json::from_value::<Pod>(pod).unwrap().addresses().is_empty()
    }

    #[test]
    fn an_address_counts_only_while_the_pod_can_still_have_it() {
        for (policy, exits, expected) in [
            ("Never", &[][..], true),
            ("Never", &[Some(0), None], true),
            ("Never", &[Some(0), Some(1)], false),
            ("OnFailure", &[Some(1)], true),
            ("OnFailure", &[Some(0)], false),
            ("Always", &[Some(0)], true),
        ] {
            let state = |exit: &Option<i32>| json!({ "state": { "terminated": exit.map(|code| json!({ "exitCode": code })) } });
            let status = json!({ "containerStatuses": Vec::from_iter(exits.iter().map(state)) });
            assert_eq!(has_address(json!({ "restartPolicy": policy }), status), expected);
        }
        assert!(!has_address(json!({ "hostNetwork": true }), json!({})));
        let lost = json!([{ "type": "PodReadyToStartContainers", "status": "False" }]);
        assert!(!has_address(json!({}), json!({ "conditions": lost })));
    }
}
