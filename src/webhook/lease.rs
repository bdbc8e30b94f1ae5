//! The right to deliver to one webhook, which one node of a fleet has at a time.
//!
//! The holder counts its renewals in the store, and the others time how long the count stands
//! still. No clocks are compared.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::domain::Segment;
use crate::store::{Store, WebhookProgress, WebhookRow};

const CHECK_EVERY: Duration = Duration::from_secs(1);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// Twice this and `RENEW_EVERY` are below `TAKE_OVER_AFTER`, so a holder that is cut off stops first.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);
const TAKE_OVER_AFTER: Duration = Duration::from_secs(10);

pub struct Lease {
    pub store: Store,
    pub webhook: Segment,
    pub node: Segment,
}

/// Another node may be delivering by now.
pub struct LeaseLost;

impl Lease {
    /// Waits until no living node has it. Gives where the last holder stopped.
    pub async fn acquire(&self) -> WebhookProgress {
        let mut seen = None;
        loop {
            if let Some(progress) = self.try_acquire(&mut seen).await {
                return progress;
            }
            sleep(CHECK_EVERY).await;
        }
    }

    /// `seen` is the count of renewals, and since when it has been that with the store up.
    async fn try_acquire(&self, seen: &mut Option<(u64, Instant)>) -> Option<WebhookProgress> {
        let before = seen.take();
        let all = self.store.webhooks().await.ok()?;
        let Some(status) = all.into_iter().find(|it| it.name == self.webhook) else {
            // The store was restored from before this webhook.
            self.store.add_webhook(&self.webhook).await;
            return None;
        };
        let WebhookRow { node: holder, renewals, .. } = status.row;
        let unchanged = before.filter(|(count, _)| *count == renewals);
        let (_, since) = *seen.insert(unchanged.unwrap_or((renewals, Instant::now())));
        if holder.is_some_and(|it| it != self.node) && since.elapsed() < TAKE_OVER_AFTER {
            return None;
        }
        let node = self.node.clone();
        let take = move |row: &mut WebhookRow| row.node = Some(node.clone());
        let taken =
            self.store.update_webhook(&self.webhook, move |row| row.renewals == renewals, take);
        Some(timeout(RENEWAL_TIMEOUT, taken).await.ok()?.ok()??.progress)
    }

    pub async fn keep(&self) -> LeaseLost {
        loop {
            sleep(RENEW_EVERY).await;
            if let Err(lost) = self.update(|_| {}).await {
                return lost;
            }
        }
    }

    pub async fn save(&self, progress: WebhookProgress) -> Result<(), LeaseLost> {
        self.update(move |row| row.progress = progress).await
    }

    pub async fn release(&self) {
        // If this fails, it runs out.
        let _ = self.update(|row| row.node = None).await;
    }

    async fn update(
        &self,
        change: impl Fn(&mut WebhookRow) + Send + 'static,
    ) -> Result<(), LeaseLost> {
        let node = Some(self.node.clone());
        let update = self.store.update_webhook(&self.webhook, move |row| row.node == node, change);
        match timeout(RENEWAL_TIMEOUT, update).await {
            Ok(Ok(Some(_))) => Ok(()),
            _ => Err(LeaseLost),
        }
    }
}
