//! One webhook's loop: read the events after its cursor, send each, and move the cursor.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::Request;
use http::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use tokio::time::{Instant, sleep};

use super::lease::{Lease, LeaseLost};
use super::signature::{SigningKey, sign};
use crate::domain::{Time, Webhook, random_bytes};
use crate::store::{EventFilter, EventStart, LostCursor, StoredEvent, WebhookProgress};
use crate::upstream::Upstream;
use crate::vault::Vault;

const EVENTS_PER_READ: usize = 100;
/// The body of a response is not used.
const MAX_RESPONSE: usize = 1 << 20;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// Later events wait behind the one that failed, so a receiver that is back must be found soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

pub struct Sender {
    webhook: Webhook,
    vault: Arc<Vault>,
    upstream: Arc<Upstream>,
    key_refresh: Duration,
    /// With the time that they were read.
    keys: Option<(Vec<SigningKey>, Instant)>,
}

#[derive(Debug, thiserror::Error)]
#[error("the response has status {status}")]
struct Rejected {
    status: http::StatusCode,
    retry_after: Option<Duration>,
}

impl Sender {
    pub fn new(
        webhook: Webhook,
        vault: Arc<Vault>,
        upstream: Arc<Upstream>,
        key_refresh: Duration,
    ) -> Self {
        Self { webhook, vault, upstream, key_refresh, keys: None }
    }

    /// Never returns.
    pub async fn run(mut self, lease: Lease) {
        // A mistake shows at the start, and not only at the first event.
        if let Some(error) = self.keys().await.err() {
            tracing::error!("webhook {}: {error:#}", self.webhook.name);
        }
        loop {
            let progress = lease.acquire().await;
            tracing::debug!("webhook {}: delivering after {}", self.webhook.name, progress.cursor);
            tokio::select! {
                LeaseLost = lease.keep() => {}
                Err(LeaseLost) = self.follow(&lease, progress) => {}
            }
        }
    }

    async fn follow(
        &mut self,
        lease: &Lease,
        mut progress: WebhookProgress,
    ) -> Result<Infallible, LeaseLost> {
        let filter = EventFilter { types: self.webhook.types.clone(), ..EventFilter::default() };
        loop {
            let read = async {
                lease.store.wait_for_event(progress.cursor).await?;
                lease
                    .store
                    .events(EventStart::After(progress.cursor), filter.clone(), EVENTS_PER_READ)
                    .await
            };
            let mut pause = Duration::ZERO;
            match read.await {
                // The store logs an outage.
                Err(_) => pause = FIRST_PAUSE,
                Ok(Err(lost)) => self.skip(lost, &mut progress),
                Ok(Ok(page)) => {
                    // A page that fails is read again, so that retention also bounds the retries.
                    for event in &page.events {
                        pause = self.attempt(event, &mut progress).await;
                        if !pause.is_zero() {
                            break;
                        }
                        lease.save(progress).await?;
                    }
                    if pause.is_zero() {
                        (progress.cursor, progress.failures) = (page.next, 0);
                    }
                }
            }
            lease.save(progress).await?;
            sleep(pause).await;
        }
    }

    fn skip(&self, lost: LostCursor, progress: &mut WebhookProgress) {
        let cursor = match lost {
            LostCursor::Behind { deleted } => deleted,
            LostCursor::Ahead { last } => last,
        };
        let count = cursor.saturating_sub(progress.cursor);
        tracing::error!(
            "webhook {}: {count} events were deleted before their turn",
            self.webhook.name
        );
        (progress.cursor, progress.skipped) = (cursor, progress.skipped + count);
    }

    /// Gives how long to wait before the next attempt: zero if this one worked.
    async fn attempt(&mut self, event: &StoredEvent, progress: &mut WebhookProgress) -> Duration {
        let outcome = self.send(event).await;
        let name = &self.webhook.name;
        let Err(error) = outcome else {
            if progress.failures > 0 {
                tracing::info!("webhook {name} takes events again");
            }
            (progress.cursor, progress.failures) = (event.id, 0);
            return Duration::ZERO;
        };
        // The cause may be a key that has been replaced.
        self.keys = None;
        let asked =
            error.downcast_ref::<Rejected>().and_then(|it| it.retry_after).unwrap_or_default();
        let pause = backoff(progress.failures).max(asked.min(LONGEST_RETRY_AFTER));
        tracing::warn!(
            "webhook {name}: event {} is tried again in {pause:.0?}: {error:#}",
            event.id
        );
        // The events before this one are not for this webhook.
        (progress.cursor, progress.failures) = (event.id - 1, progress.failures + 1);
        pause
    }

    /// The upstream bounds the wait at 15 seconds, and follows no redirect.
    async fn send(&mut self, event: &StoredEvent) -> anyhow::Result<()> {
        // With the time, it is unique also after a restore, and among several Posterns.
        let (id, body) = (format!("evt_{}_{}", event.id, event.time.millis()), event.json.get());
        let keys = self.keys().await?;
        let timestamp = Time::now().millis() / 1000;
        let signature = sign(keys, &id, timestamp, body);
        let request = (Request::post(&self.webhook.url).header(CONTENT_TYPE, "application/json"))
            .header(USER_AGENT, concat!("postern/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signature)
            .body(Bytes::from(body.to_owned()))?;
        let response = self.upstream.fetch_up_to(MAX_RESPONSE, request).await?;
        let (status, wait) = (response.status(), response.headers().get(RETRY_AFTER));
        let retry_after =
            wait.and_then(|it| it.to_str().ok()?.parse().ok()).map(Duration::from_secs);
        anyhow::ensure!(status.is_success(), Rejected { status, retry_after });
        Ok(())
    }

    async fn keys(&mut self) -> anyhow::Result<&[SigningKey]> {
        if let Some(fresh) = self.keys.take().filter(|(_, read)| read.elapsed() < self.key_refresh)
        {
            return Ok(&self.keys.insert(fresh).0);
        }
        let mut keys = Vec::new();
        for reference in &self.webhook.secrets {
            let secret = self.vault.read(reference).await.context("cannot read its secret")?;
            keys.push(
                SigningKey::parse(&secret).with_context(|| format!("cannot use {reference}"))?,
            );
        }
        Ok(&self.keys.insert((keys, Instant::now())).0)
    }
}

/// Doubles with each failure. Up to a quarter is left out at random, to spread retries.
fn backoff(failures: u64) -> Duration {
    let full = (FIRST_PAUSE * (1 << failures.min(16))).min(LONGEST_PAUSE);
    full - full * random_bytes::<1>()[0].into() / 1024
}
