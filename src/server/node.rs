//! One running Postern, from its start to its last record.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::time::timeout;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::listeners::Listeners;
use super::runs::local_user;
use super::workers::Workers;
use super::{RunStore, control, limits, recovery, reload, state};
use crate::config::Config;
use crate::credential::{SealingKeys, TokenKey};
use crate::domain::Secret;
use crate::exchange::{Captures, ProxyState};
use crate::ingress::{self, ListenerState, Stop};
use crate::kubernetes;
use crate::pricing::{self, Pricing};
use crate::session::{
    ActiveConfig, Issuers, NewSession, PendingConnections, SessionSnapshot, Sessions,
};
use crate::store::{Backend, CaptureStore, Retention, Store};
use crate::telemetry::{AuditSink, Telemetry};
use crate::tls::{self, Ca};
use crate::upstream::{Dialer, Upstream};
use crate::vault::Vault;
use crate::webhook::Webhooks;

/// How long aborted requests have to write their records.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Node {
    pub(super) shared: Arc<ListenerState>,
    pub(super) addresses: BTreeMap<String, SocketAddr>,
    pub(super) proxy_tls: Arc<ArcSwapOption<ServerConfig>>,
    pub(super) admin_tls: Arc<ArcSwapOption<ServerConfig>>,
    /// Held for the length of a reload.
    pub(super) reloading: tokio::sync::Mutex<reload::Loaded>,
    /// Why the last reload failed, if it did.
    pub(super) reload_error: parking_lot::Mutex<Option<String>>,
    pub(super) webhooks: Webhooks,
    /// Triggered once another process serves the listeners.
    pub(super) replaced: Arc<Stop>,
    /// Triggered if that process dies.
    pub(super) successor_crashed: Stop,
    /// Connections to the admin and metrics listeners, and DNS over UDP. They go on through a drain,
    /// so only an upgrade waits for them.
    pub(super) undrained: TaskTracker,
    workers: Arc<Workers>,
    _upkeep: AbortOnDropHandle<()>,
}

/// A Postern inside another command. It serves one session, whichever others are in its store.
pub struct Embedded<'a> {
    pub runs: &'a RunStore,
    /// Redirected to, as the transparent listener is.
    pub tcp: TcpListener,
    pub dns_udp: UdpSocket,
    pub dns_tcp: TcpListener,
    pub audit: AuditSink,
    pub session: NewSession,
}

/// What is set up differently for an embedded Postern.
struct NodeOptions {
    is_embedded: bool,
    ca: Arc<Ca>,
    token_key: Secret,
    sealing: Arc<SealingKeys>,
    backend: Backend,
    audit: AuditSink,
    price_folder: Option<PathBuf>,
    workers: usize,
    /// The config's files, as of just after they were read.
    loaded: reload::Loaded,
}

impl Node {
    /// Does all that takes time. Nothing is served until [`Self::listen`].
    pub(super) async fn prepare(
        config: Config,
        listeners: &Listeners,
    ) -> anyhow::Result<Arc<Self>> {
        let (folder, fleet) = (&config.state_dir, &config.fleet);
        let loaded = reload::Loaded::now(&config.watched);
        state::prepare(folder)?;
        let addresses = listeners.addresses()?;
        let (upstream, vault) = upstream_and_vault(&config, &addresses).await?;
        let backend = match &fleet.store {
            None => Backend::Sqlite(folder.join("postern.db")),
            Some(url) => Backend::Postgres {
                url: vault.read(url).await.context("cannot read `store` under [fleet]")?,
                tls: Box::new(tls::client_config(&config.upstream.extra_roots)?),
            },
        };
        let options = NodeOptions {
            is_embedded: false,
            ca: Arc::new(reload::open_ca(&config, &vault).await?),
            token_key: state::key(&vault, fleet.token_key.as_ref(), &folder.join("token.key"))
                .await?,
            sealing: state::sealing_keys(&vault, fleet, folder).await?,
            backend,
            price_folder: Some(folder.clone()),
            loaded,
            audit: config.audit.clone().map_or(AuditSink::Stdout, AuditSink::File),
            workers: config
                .workers
                .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, Into::into)),
        };
        state::publish_ca(folder, &options.ca)?;
        let [proxy_tls, admin_tls] = reload::listener_tls(&config, &vault).await?;
        let node = Arc::new(Self::assemble(config, options, upstream, vault, addresses).await?);
        node.proxy_tls.store(proxy_tls);
        node.admin_tls.store(admin_tls);
        let active = node.proxy().sessions.config().clone();
        node.webhooks.configure(&active.config.webhooks).await;
        Ok(node)
    }

    /// With a `runs_token`, the admin API takes only that, and acts as the local user.
    pub(super) async fn listen(
        self: &Arc<Self>,
        mut listeners: Listeners,
        runs_token: Option<Secret>,
    ) -> anyhow::Result<()> {
        control::serve(self, &mut listeners, runs_token).await?;
        self.open(listeners)
    }

    /// The calling runtime must go on running until [`Self::stop`] returns.
    pub async fn embedded(
        config: Config,
        embedded: Embedded<'_>,
    ) -> anyhow::Result<(Self, Arc<SessionSnapshot>)> {
        let Embedded { runs, tcp, dns_udp, dns_tcp, audit, session } = embedded;
        let (upstream, vault) = upstream_and_vault(&config, &BTreeMap::new()).await?;
        let (ca, token_key) = (Arc::new(Ca::ephemeral()?), state::random_key());
        let options = NodeOptions {
            ca,
            token_key,
            sealing: runs.sealing_keys(&vault).await?,
            is_embedded: true,
            backend: Backend::Sqlite(runs.database()),
            audit,
            price_folder: pricing::user_folder(),
            workers: 1,
            loaded: reload::Loaded::now(&[]),
        };
        let node = Self::assemble(config, options, upstream, vault, BTreeMap::new()).await?;
        runs.end_abandoned(&node.proxy().sessions).await?;
        let (snapshot, _) = node.proxy().sessions.create(session, &local_user()).await?;
        node.proxy().sessions.serve_only(&snapshot.record.id);
        let tcp = BTreeMap::from([("transparent", tcp), ("dns", dns_tcp)]);
        node.open(Listeners { tcp, dns: Some(dns_udp), copies: Vec::new() })?;
        Ok((node, snapshot))
    }

    pub fn proxy(&self) -> &Arc<ProxyState> {
        &self.shared.proxy
    }

    /// Takes no more connections, and waits up to `grace` for the open ones to finish.
    pub async fn drain(&self, grace: Duration) {
        self.shared.stop.trigger();
        self.proxy().tasks.close();
        let _ = timeout(grace, self.proxy().tasks.wait()).await;
    }

    /// Aborts what is still open, and writes all usage and records.
    pub async fn stop(&self) {
        let proxy = self.proxy();
        proxy.sessions.abort_everything();
        self.shared.pending.abort_everything();
        self.drain(FLUSH_TIMEOUT).await;
        proxy.sessions.report_all().await;
        if let Ok(logins) = proxy.vault.logins() {
            logins.finish().await;
        }
        tokio::join!(
            proxy.store.flush(),
            proxy.telemetry.flush(),
            proxy.telemetry.stop_tracing(),
            proxy.vault.leases.stop(),
            Captures::flush(proxy),
            self.webhooks.stop()
        );
    }

    async fn assemble(
        config: Config,
        options: NodeOptions,
        upstream: Arc<Upstream>,
        vault: Arc<Vault>,
        addresses: BTreeMap<String, SocketAddr>,
    ) -> anyhow::Result<Self> {
        let NodeOptions {
            ca,
            token_key,
            sealing,
            backend,
            audit,
            price_folder,
            workers,
            loaded,
            is_embedded,
        } = options;
        let lease = matches!(backend, Backend::Postgres { .. }).then_some(config.fleet.lease);
        let telemetry =
            Telemetry::new(audit, config.session_metrics).context("cannot open the audit log")?;
        telemetry.start_tracing(upstream.clone());
        let captures = Captures::new(CaptureStore::beside(&backend)?, is_embedded);
        let retention =
            Retention { ledger: config.ledger_retention, events: config.event_retention };
        let store =
            Store::open(backend, if is_embedded { Retention::default() } else { retention })
                .await?;
        let webhooks =
            Webhooks::new(store.clone(), vault.clone(), upstream.clone(), config.vault.refresh);
        if !is_embedded {
            if store.has_had_sessions().await? {
                telemetry.note_earlier_lines();
            }
            recovery::recover(&config, &telemetry, &store).await?;
        }
        let (key, network) = (TokenKey::new(&token_key), config.fleet.network.clone());
        let pricing =
            Pricing::open(&config.prices, reload::needs_prices(&config), price_folder.as_deref());
        let refreshing = pricing.clone().keep_current(upstream.clone(), !is_embedded);
        let active = ActiveConfig { config, ca };
        vault.unlock(store.clone(), sealing.clone());
        let sessions =
            Sessions::open(store.clone(), telemetry.clone(), active, key, sealing, network, lease)
                .await?;
        let tasks = TaskTracker::new();
        let history = Default::default();
        let proxy = Arc::new(ProxyState {
            sessions,
            store,
            telemetry,
            vault,
            upstream,
            pricing,
            captures,
            history,
            tasks,
        });
        limits::set_memory(&proxy.sessions.config().config);
        let pending = PendingConnections::new(limits::set_descriptors(workers)?);
        let issuers = Issuers::new(proxy.upstream.clone());
        let shared = Arc::new(ListenerState {
            proxy: proxy.clone(),
            pending,
            issuers,
            stop: Stop::default(),
        });
        let listeners = shared.clone();
        Ok(Self {
            shared,
            addresses,
            proxy_tls: Arc::default(),
            admin_tls: Arc::default(),
            reloading: loaded.into(),
            reload_error: Default::default(),
            webhooks,
            replaced: Arc::default(),
            successor_crashed: Stop::default(),
            undrained: TaskTracker::new(),
            workers: Workers::start(workers)?,
            _upkeep: AbortOnDropHandle::new(tokio::spawn(async move {
                let pods = async {
                    if !is_embedded {
                        let is_draining = || listeners.stop.is_triggered();
                        kubernetes::watch(&proxy.sessions, &proxy.vault, &is_draining).await;
                    }
                };
                let sums = async {
                    if !is_embedded {
                        proxy.store.keep_sums().await;
                    }
                };
                tokio::join!(
                    proxy.sessions.upkeep(),
                    refreshing,
                    pods,
                    sums,
                    Captures::keep_writing(&proxy)
                );
            })),
        })
    }

    fn open(&self, Listeners { mut tcp, dns, .. }: Listeners) -> anyhow::Result<()> {
        let (shared, workers) = (&self.shared, &self.workers);
        if let Some(listener) = tcp.remove("transparent") {
            workers.accept(shared, listener, ingress::transparent)?;
        }
        if let Some(listener) = tcp.remove("dns") {
            workers.accept(shared, listener, ingress::dns::stream)?;
        }
        if let Some(listener) = tcp.remove("proxy") {
            let tls = self.proxy_tls.clone();
            let serve =
                move |shared, stream, from| ingress::proxy(shared, stream, from, tls.load_full());
            workers.accept(shared, listener, serve)?;
        }
        if let Some(socket) = dns {
            let serving = ingress::dns::datagrams(shared.clone(), socket, self.replaced.clone());
            workers.spawn(self.undrained.track_future(async {
                if let Err(error) = serving.await {
                    tracing::error!("cannot serve DNS: {error}");
                }
            }));
        }
        Ok(())
    }
}

/// The vault may be needed to log in to the corporate proxy, so the dialer is set twice.
pub async fn upstream_and_vault(
    config: &Config,
    own: &BTreeMap<String, SocketAddr>,
) -> anyhow::Result<(Arc<Upstream>, Arc<Vault>)> {
    let upstream =
        Upstream::new(Dialer::new(&config.upstream, None, own.values().copied().collect())?);
    let tls = tls::client_config(&config.upstream.extra_roots)?;
    let vault = Vault::new(config.vault.clone(), tls, upstream.clone());
    if config.upstream.proxy.as_ref().is_some_and(|proxy| proxy.credentials.is_some()) {
        upstream.reconfigure(reload::dialer(config, &vault, own).await?);
    }
    vault.prepare(&config.policy);
    Ok((upstream, vault))
}
