//! Putting a changed config in force: all of it, or none.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustls::ServerConfig;
use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;

use super::{Node, state};
use crate::config::Config;
use crate::domain::{Actor, Listen, ListenerTls, ReloadTrigger};
use crate::files::{self, Stamps, StillOpen, WRITER_TIMEOUT};
use crate::policy::Cost;
use crate::session::ActiveConfig;
use crate::tls::{self, Ca};
use crate::upstream::Dialer;
use crate::vault::Vault;

/// Polling sees through symbolic links and mounted volumes, where change events are lost.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// Requests that began under the old policy have let go of it by then, as a rule.
const DROP_OLD_AFTER: Duration = Duration::from_secs(1);

/// The files that the last reload read, whether or not it worked.
pub struct Loaded {
    files: Vec<PathBuf>,
    stamps: Stamps,
}

impl Loaded {
    pub fn now(files: &[PathBuf]) -> Self {
        Self { files: files.into(), stamps: Stamps::of(files) }
    }
}

/// Never returns.
pub async fn watch(node: &Node, mut hangups: Signal) {
    let mut last_seen = None;
    loop {
        let trigger = if tokio::time::timeout(POLL_EVERY, hangups.recv()).await.is_ok() {
            node.proxy().telemetry.reopen();
            ReloadTrigger::Signal
        } else {
            files::read_events();
            let loaded = node.reloading.lock().await;
            let seen = Stamps::of(&loaded.files);
            // An editor may remove a file before it makes the new one.
            let is_settled = last_seen.replace(seen.clone()).as_ref() == Some(&seen);
            if !is_settled || seen == loaded.stamps {
                continue;
            }
            ReloadTrigger::File
        };
        // It logs its own failure.
        let _ = node.reload(Actor::System, trigger).await;
    }
}

impl Node {
    /// Returns once the new policy is in force.
    pub(super) async fn reload(&self, actor: Actor, trigger: ReloadTrigger) -> anyhow::Result<()> {
        let mut loaded = self.reloading.lock().await;
        let old = self.proxy().sessions.config().clone();
        loaded.stamps = Stamps::of(&loaded.files);
        let outcome = self.replace(&old).await;
        loaded.files.clone_from(&self.proxy().sessions.config().config.watched);
        match &outcome {
            // Closing a file does not change its stamp, and must still lead to a reload.
            Err(error) if error.is::<StillOpen>() => loaded.stamps = Stamps::of(&[]),
            // The mistake may be in a file that is newly included.
            Err(_) => loaded.files.extend(newly_named_files(&old).await),
            Ok(()) => {}
        }
        *self.reload_error.lock() = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.proxy().telemetry.reloaded(outcome.is_ok());
        match &outcome {
            Ok(()) => tracing::info!("the config is reloaded"),
            Err(error) => {
                tracing::error!("the config is not reloaded, and the old one stays:\n{error:#}")
            }
        }
        if outcome.is_ok() && !self.replaced.is_triggered() {
            self.record_config(actor, trigger, Some(old.config.digest.clone())).await;
        }
        // Freeing a large policy takes a while, so no worker should be the last to hold it.
        tokio::spawn(async {
            tokio::time::sleep(DROP_OLD_AFTER).await;
            spawn_blocking(|| drop(old));
        });
        outcome
    }

    /// The config may have changed while no node was running, or with a new release of the fleet.
    pub(super) async fn record_first_config(&self) {
        if let Ok(old) = self.proxy().store.last_policy().await {
            self.record_config(Actor::System, ReloadTrigger::Start, old).await;
        }
    }

    async fn record_config(&self, actor: Actor, trigger: ReloadTrigger, old: Option<String>) {
        let new = self.proxy().sessions.config().config.digest.clone();
        // A reload that was asked for is an act even with the same text: it reads the CA and keys again.
        let was_asked_for = matches!(trigger, ReloadTrigger::Api | ReloadTrigger::Signal);
        if was_asked_for || old.as_ref() != Some(&new) {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            self.proxy().store.record_policy(actor, trigger, host.trim().into(), old, new).await;
        }
    }

    async fn replace(&self, old: &ActiveConfig) -> anyhow::Result<()> {
        let (proxy, path) = (self.proxy(), old.config.path.clone());
        let known = old.config.watched.clone();
        let is_projects = old.config.is_projects;
        let load = move || match path {
            Some(path) => Config::load_whole_at(&path, is_projects, &known, WRITER_TIMEOUT),
            None => Config::load_whole(None, &known, WRITER_TIMEOUT),
        };
        let mut config = spawn_blocking(load).await??;
        keep_fixed_settings(&old.config, &mut config);
        let dialer = dialer(&config, &proxy.vault, &self.addresses).await?;
        let [proxy_tls, admin_tls] = listener_tls(&config, &proxy.vault).await?;
        let ca = match open_ca(&config, &proxy.vault).await? {
            // Its leaves and session tickets stay good.
            ca if ca.pem() == old.ca.pem()
                && ca.expires() == old.ca.expires()
                && config.ca == old.config.ca =>
            {
                old.ca.clone()
            }
            ca => Arc::new(ca),
        };
        state::publish_ca(&config.state_dir, &ca)?;

        proxy.vault.prepare(&config.policy);
        proxy.upstream.reconfigure(dialer);
        super::limits::set_memory(&config);
        self.proxy_tls.store(proxy_tls);
        self.admin_tls.store(admin_tls);
        proxy.pricing.configure(&config.prices, needs_prices(&config));
        let active = Arc::new(ActiveConfig { config, ca });
        proxy.sessions.activate(active.clone()).await;
        if !self.replaced.is_triggered() {
            self.webhooks.configure(&active.config.webhooks).await;
        }
        Ok(())
    }
}

async fn newly_named_files(old: &Arc<ActiveConfig>) -> Vec<PathBuf> {
    let old = old.clone();
    let read = move || {
        let mut files = Config::despite_mistakes(old.config.path.as_deref()).ok()?.watched;
        let known: HashSet<_> = old.config.watched.iter().collect();
        files.retain(|file| !known.contains(file));
        Some(files)
    };
    spawn_blocking(read).await.ok().flatten().unwrap_or_default()
}

pub fn needs_prices(config: &Config) -> bool {
    let mut operations = config.policy.services().iter().flat_map(|service| &service.operations);
    operations.any(|operation| matches!(operation.cost, Cost::Metered(_)))
}

/// These are acted on once, at the start.
fn keep_fixed_settings(old: &Config, new: &mut Config) {
    fn keep<T: PartialEq + Clone>(name: &str, old: &T, new: &mut T) {
        if old != new {
            tracing::warn!("the change to {name} takes effect at the next start");
            new.clone_from(old);
        }
    }
    let Listen { transparent, dns, proxy, admin, metrics, admin_tls, .. } = &mut new.listen;
    keep("the transparent listener", &old.listen.transparent, transparent);
    keep("the DNS listener", &old.listen.dns, dns);
    keep("the proxy listener", &old.listen.proxy, proxy);
    keep("the metrics listener", &old.listen.metrics, metrics);
    if *admin != old.listen.admin {
        // The new address may be one that needs no TLS.
        keep("`admin_tls`", &old.listen.admin_tls, admin_tls);
    }
    keep("the admin listener", &old.listen.admin, admin);
    keep("`state_dir`", &old.state_dir, &mut new.state_dir);
    keep("`audit`", &old.audit, &mut new.audit);
    keep("`workers`", &old.workers, &mut new.workers);
    keep("`ledger_retention`", &old.ledger_retention, &mut new.ledger_retention);
    keep("`event_retention` or `max_events`", &old.event_retention, &mut new.event_retention);
    keep("`session_metrics`", &old.session_metrics, &mut new.session_metrics);
    keep("`admin_token`", &old.admin_token, &mut new.admin_token);
    keep("`admin_read_token`", &old.admin_read_token, &mut new.admin_read_token);
    keep("[fleet]", &old.fleet, &mut new.fleet);
    keep("[vault]", &old.vault, &mut new.vault);
}

pub async fn dialer(
    config: &Config,
    vault: &Vault,
    own: &BTreeMap<String, SocketAddr>,
) -> anyhow::Result<Dialer> {
    let login = match config.upstream.proxy.as_ref().and_then(|proxy| proxy.credentials.as_ref()) {
        Some(login) => Some(vault.read(login).await.context("cannot read `proxy_credentials`")?),
        None => None,
    };
    Dialer::new(&config.upstream, login.as_ref(), own.values().copied().collect())
}

pub async fn open_ca(config: &Config, vault: &Vault) -> anyhow::Result<Ca> {
    let Some(ca) = &config.ca else { return Ca::open(&config.state_dir) };
    let read = async |reference| vault.read(reference).await.context("cannot read the CA in [ca]");
    let previous = match &ca.previous {
        Some(previous) => Some((read(&previous.cert).await?, read(&previous.key).await?)),
        None => None,
    };
    let previous = previous.as_ref().map(|(cert, key)| (cert.expose(), key));
    Ca::import(read(&ca.cert).await?.expose(), &read(&ca.key).await?, previous)
}

/// For the proxy listener and the admin listener.
pub async fn listener_tls(
    config: &Config,
    vault: &Vault,
) -> anyhow::Result<[Option<Arc<ServerConfig>>; 2]> {
    let open = async |identity: &Option<ListenerTls>| {
        let Some(ListenerTls { cert, key }) = identity else { return anyhow::Ok(None) };
        let tls = tls::listener_config(vault.read(cert).await?.expose(), &vault.read(key).await?)?;
        let mut tls = Arc::unwrap_or_clone(tls);
        // CONNECT is served over HTTP/1 alone.
        tls.alpn_protocols.retain(|protocol| protocol != b"h2");
        Ok(Some(Arc::new(tls)))
    };
    Ok([
        open(&config.listen.proxy_tls).await.context("cannot use `proxy_tls`")?,
        open(&config.listen.admin_tls).await.context("cannot use `admin_tls`")?,
    ])
}
