//! The metrics listener: `/metrics`, `/healthz` and `/readyz`. It takes no token.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::sync::Mutex;

use super::Control;
use super::process::Resources;
use crate::domain::{Pool, Time, Usd};
use crate::exchange::ProxyState;
use crate::resources::NODE;
use crate::resources::ResourceKind::{self, Descriptors, Memory};
use crate::sandbox::firewall::FirewallStatus;
use crate::store::{StoreError, WebhookStatus};
use crate::telemetry::{Exposition, label};

/// A scrape goes without the pools and the webhooks rather than wait longer for the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);

struct Scraped {
    proxy: Arc<ProxyState>,
    control: Arc<dyn Control>,
    started: Time,
    /// However many scrapers there are, they use one thread.
    scraping: Arc<Mutex<()>>,
}

pub fn metrics_router(proxy: Arc<ProxyState>, control: Arc<dyn Control>) -> Router {
    Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(Arc::new(Scraped {
            proxy,
            control,
            started: Time::now(),
            scraping: Arc::default(),
        }))
}

/// An outage of the store counts only once the lease is over, when every request is refused. Until
/// then, and without the vault, a node still serves some, and a whole fleet would be unready at once.
async fn ready(State(node): State<Arc<Scraped>>) -> (StatusCode, &'static str) {
    match node.control.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

async fn scrape(State(node): State<Arc<Scraped>>) -> Result<impl IntoResponse, StatusCode> {
    let stored = tokio::time::timeout(STORE_TIMEOUT, async {
        tokio::try_join!(node.proxy.store.pools(), node.webhooks())
    });
    let (pools, webhooks) = stored.await.ok().and_then(Result::ok).unwrap_or_default();
    let scraping = node.scraping.clone().lock_owned().await;
    let text = tokio::task::spawn_blocking(move || {
        let (mut out, _scraping) = (Exposition::default(), scraping);
        node.proxy.telemetry.expose(&mut out);
        expose_pools(&mut out, &pools);
        expose_webhooks(&mut out, &webhooks);
        node.expose_health(&mut out);
        node.expose_resources(&mut out);
        node.expose_process(&mut out);
        out.into_text()
    });
    let text = text.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn expose_pools(out: &mut Exposition, pools: &[Pool]) {
    let mut family = |name, help, amount: fn(&Pool) -> Usd| {
        out.family(name, "gauge", help);
        for pool in pools {
            out.sample(&label("pool", pool.name.as_str()), amount(pool));
        }
    };
    family("postern_pool_budget_usd", "A pool's budget.", |pool| pool.budget);
    family("postern_pool_remaining_usd", "That less its spend.", |pool| pool.budget - pool.spent);
    family("postern_pool_held_usd", "What running calls hold of a pool.", |pool| pool.held);
}

/// They come from the store, so every node shows the same, whichever one delivers.
fn expose_webhooks(out: &mut Exposition, webhooks: &[WebhookStatus]) {
    let mut family = |name, kind, help, value: fn(&WebhookStatus) -> u64| {
        out.family(name, kind, help);
        for webhook in webhooks {
            out.sample(&label("webhook", webhook.name.as_str()), value(webhook));
        }
    };
    family("postern_webhook_lag_seconds", "gauge", "The age of the next event to send.", |it| {
        it.waiting_since.map_or(0, |time| Time::now().since(time).as_secs())
    });
    let help = "Attempts that have failed since the last delivery.";
    family("postern_webhook_failures", "gauge", help, |it| it.row.progress.failures);
    let help = "Events that were deleted before their turn.";
    family("postern_webhook_skipped_total", "counter", help, |it| it.row.progress.skipped);
}

impl Scraped {
    async fn webhooks(&self) -> Result<Vec<WebhookStatus>, StoreError> {
        let active = self.proxy.sessions.config().clone();
        if active.config.webhooks.is_empty() {
            return Ok(Vec::new());
        }
        let mut all = self.proxy.store.webhooks().await?;
        all.retain(|status| active.config.webhooks.iter().any(|it| it.name == status.name));
        Ok(all)
    }

    fn expose_health(&self, out: &mut Exposition) {
        let ProxyState { sessions, store, vault, pricing, .. } = &*self.proxy;
        let ready = u8::from(self.control.is_ready());
        out.gauge("postern_ready", "Whether this node takes new connections.", ready);
        out.gauge("postern_sessions_active", "Active sessions, fleet-wide.", sessions.active());
        let open = sessions.open_connections();
        out.gauge("postern_connections_open", "Connections from sandboxes.", open);

        let pending = sessions.pending_approvals();
        out.gauge("postern_approvals_pending", "Approvals that wait, fleet-wide.", pending);

        if let Some(firewall) = FirewallStatus::read() {
            let up = u8::from(firewall.problem().is_none());
            out.gauge("postern_firewall_up", "Whether the rules are loaded and watched.", up);
            let help = "Times that the rules were put back after another program changed them.";
            out.counter("postern_firewall_restores_total", help, firewall.restores);
        }

        if let Some(kubernetes) = &sessions.config().config.kubernetes {
            out.family("postern_pod_watch_up", "gauge", "Whether a namespace's pods are watched.");
            for namespace in kubernetes.namespaces.keys() {
                let up = u8::from(sessions.is_watching(namespace));
                out.sample(&label("watched", namespace.name()), up);
            }
        }

        let store = store.health();
        out.gauge("postern_store_up", "Whether the store can be written.", u8::from(store.up));
        out.gauge("postern_store_queued", "Changes and holds that are queued.", store.queued);

        let vault = vault.health();
        out.family("postern_secrets", "gauge", "Secrets in use, by how their last fetch went.");
        for (state, count) in
            [("fresh", vault.fresh), ("stale", vault.stale), ("unavailable", vault.unavailable)]
        {
            out.sample(&label("state", state), count);
        }
        out.counter("postern_secret_failures_total", "Failed fetches of secrets.", vault.failures);

        let age = Time::now().since(pricing.table().updated_at).as_secs();
        out.gauge("postern_price_table_age_seconds", "The age of the price table in use.", age);
        let help = "Failed attempts to refresh the price table.";
        out.counter("postern_price_table_failures_total", help, pricing.failures());

        let expires = sessions.config().ca.expires().millis() / 1000;
        out.gauge("postern_ca_expiry_timestamp_seconds", "When the CA expires.", expires);
    }

    fn expose_resources(&self, out: &mut Exposition) {
        out.gauge("postern_memory_used_bytes", "Memory held for sandboxes.", NODE.used(Memory));
        out.gauge("postern_memory_limit_bytes", "The node's `max_memory`.", NODE.limit(Memory));
        let quotas = self.proxy.sessions.quotas();
        let largest = quotas.iter().map(|quota| quota.used(Memory)).max().unwrap_or(0);
        out.gauge(
            "postern_memory_largest_session_bytes",
            "The most that one session holds.",
            largest,
        );
        let short = quotas.iter().filter(|it| it.used(Memory) > 0 && it.is_short()).count();
        out.gauge("postern_sessions_short_of_memory", "Sessions past half of their memory.", short);
        let (used, limit) = (NODE.used(Descriptors), NODE.limit(Descriptors));
        out.gauge(
            "postern_descriptors_used",
            "Descriptors of sessions and idle connections.",
            used,
        );
        out.gauge("postern_descriptors_limit", "How many of those there may be.", limit);
        let mut family = |name, help, count: fn(ResourceKind) -> u64| {
            out.family(name, "counter", help);
            for kind in ResourceKind::ALL {
                out.sample(&label("resource", kind.as_str()), count(kind));
            }
        };
        family("postern_resource_waits_total", "Waits for a resource.", |kind| NODE.waits(kind));
        family("postern_resource_refusals_total", "Refusals for want of one.", |it| {
            NODE.refusals(it)
        });
    }

    fn expose_process(&self, out: &mut Exposition) {
        let (used, started) = (Resources::measure(), self.started.millis() / 1000);
        out.family("postern_build_info", "gauge", "Always 1.")
            .sample(&label("version", env!("CARGO_PKG_VERSION")), 1);
        out.counter("process_cpu_seconds_total", "User and system time.", used.cpu_seconds);
        out.gauge("process_resident_memory_bytes", "Resident memory.", used.resident_bytes);
        out.gauge("process_open_fds", "Open file descriptors.", used.open_descriptors);
        out.gauge("process_max_fds", "The limit on file descriptors.", used.max_descriptors);
        out.gauge("process_start_time_seconds", "When the process started.", started);
    }
}
