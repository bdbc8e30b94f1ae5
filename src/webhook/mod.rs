//! Sends events to the `[[webhook]]`s of the config: in order, and at least once.
//!
//! Each webhook has a cursor into the store's events, so no request ever waits for a receiver.

mod deliver;
mod lease;
mod signature;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::domain::{Segment, Webhook};
use crate::store::Store;
use crate::upstream::Upstream;
use crate::vault::Vault;
use deliver::Sender;
use lease::Lease;

pub struct Webhooks {
    store: Store,
    vault: Arc<Vault>,
    upstream: Arc<Upstream>,
    /// How long a signing key is used before it is read again.
    key_refresh: Duration,
    /// Names this process in the leases.
    node: Segment,
    running: Mutex<Vec<(Webhook, AbortOnDropHandle<()>)>>,
}

impl Webhooks {
    pub fn new(
        store: Store,
        vault: Arc<Vault>,
        upstream: Arc<Upstream>,
        key_refresh: Duration,
    ) -> Self {
        let (node, running) = (Segment::random("node-"), Mutex::default());
        Self { store, vault, upstream, key_refresh, node, running }
    }

    /// Starts and stops deliveries to match. Once it returns, a new webhook misses no event.
    pub async fn configure(&self, webhooks: &[Webhook]) {
        let new = {
            let mut running = self.running.lock();
            running.retain(|(webhook, _)| webhooks.contains(webhook));
            Vec::from_iter(webhooks.iter().filter(|it| running.iter().all(|(old, _)| old != *it)))
        };
        join_all(new.iter().map(|webhook| self.store.add_webhook(&webhook.name))).await;
        let started = new.into_iter().map(|webhook| {
            let (vault, upstream) = (self.vault.clone(), self.upstream.clone());
            let sender = Sender::new(webhook.clone(), vault, upstream, self.key_refresh);
            (webhook.clone(), AbortOnDropHandle::new(tokio::spawn(sender.run(self.lease(webhook)))))
        });
        self.running.lock().extend(started);
    }

    /// Lets other nodes take over at once.
    pub async fn stop(&self) {
        let stopped = std::mem::take(&mut *self.running.lock());
        let leases = Vec::from_iter(stopped.into_iter().map(|(webhook, _)| self.lease(&webhook)));
        join_all(leases.iter().map(Lease::release)).await;
    }

    fn lease(&self, webhook: &Webhook) -> Lease {
        Lease { store: self.store.clone(), webhook: webhook.name.clone(), node: self.node.clone() }
    }
}
