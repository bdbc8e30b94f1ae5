//! What two processes do about their sessions during an upgrade. Both follow the store, and the old
//! one tells the new one what the store does not have.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Sessions;
use crate::domain::{Code, Refusal, SessionId};
use crate::store::StoreError;
use crate::vault::Vault;

/// Services whose secret is cached, each with a session that uses it.
pub type SecretsInUse = BTreeMap<String, SessionId>;

impl Sessions {
    /// Another process uses the store for as long as the token lives.
    pub async fn share_store(&self) -> Result<TaskTrackerToken, StoreError> {
        let peer = self.peers.token();
        self.refresh().await?;
        self.recall_links().await?;
        Ok(peer)
    }

    /// Takes the other process's last changes first.
    pub async fn stop_sharing(&self, _peer: TaskTrackerToken) {
        // In an outage, upkeep reads them later.
        let _ = self.refresh().await;
    }

    /// From now on it is as a node of a fleet, which serves only while it can read the store.
    pub fn start_lease(&self) {
        self.lease.get_or_init(|| self.config().config.fleet.lease);
    }

    pub fn secrets_in_use(&self) -> SecretsInUse {
        let mut in_use = SecretsInUse::new();
        for snapshot in self.all().iter().filter_map(|session| session.snapshot()) {
            for service in snapshot.services_with_cached_secret() {
                in_use.insert(service.name.to_string(), snapshot.record.id.clone());
            }
        }
        in_use
    }

    /// So that no request waits for them, or fails where the old process would have served it.
    pub async fn fetch_secrets(
        &self,
        vault: &Arc<Vault>,
        in_use: SecretsInUse,
    ) -> Result<(), Refusal> {
        let fetch = async |(name, session): (String, SessionId)| {
            let Some(snapshot) = self.snapshot(session.as_str()) else { return Ok(()) };
            let service = snapshot.permissions.policy.service(&name);
            let Some(service) = service.filter(|it| it.auth.is_some()) else { return Ok(()) };
            match snapshot.slot(vault, &snapshot.credential(service)).get().await {
                Err(refusal) if refusal.code == Code::SecretUnavailable => Err(refusal),
                _ => Ok(()),
            }
        };
        try_join_all(in_use.into_iter().map(fetch)).await.map(drop)
    }
}
