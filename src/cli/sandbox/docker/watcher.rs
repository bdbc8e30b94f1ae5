//! Bringing sessions and the firewall's guests in step with the containers that exist.
//!
//! A port opens only after Postern has confirmed its address's session, so a container never gets
//! the session of one that had the address before.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use http::Method;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::admin::watchers::{RunningSandbox, WatchResult, WatchedSandboxes};
use crate::cli::operate::AdminClient;
use crate::config::Config;
use crate::domain::{
    BUDGET_LABEL, LabelSettings, POOL_LABEL, PROFILE_LABEL, Secret, Usd, UsdInput, excerpt,
    sha256_hex,
};
use crate::sandbox::docker::{Container, DaemonDns, DockerNetwork, DockerSettings, Engine, Listed};
use crate::sandbox::firewall::helper::change_guests;
use crate::sandbox::firewall::{DockerStatus, Guest};

const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// A container that is stopping loses its port before the engine says so.
const STOPPING: Duration = Duration::from_secs(2);

pub struct Watcher {
    config: Config,
    settings: DockerSettings,
    changed: Arc<Notify>,
    engine: Option<Engine>,
    admin: Option<AdminClient>,
    /// By id.
    containers: BTreeMap<String, Container>,
    /// The ids of those whose ports are open.
    open: BTreeSet<String>,
    /// Since when no port has been found for these.
    without_port: BTreeMap<String, Instant>,
    warnings: Vec<String>,
    is_settled: bool,
}

impl Watcher {
    pub fn new(config: Config, settings: DockerSettings, changed: Arc<Notify>) -> Self {
        let (engine, admin, containers, open, without_port, warnings, is_settled) =
            Default::default();
        Self {
            config,
            settings,
            changed,
            engine,
            admin,
            containers,
            open,
            without_port,
            warnings,
            is_settled,
        }
    }

    /// After an edit that leaves `[docker]` alone, no container needs to be examined again.
    pub fn continuing(self, old: Option<Self>) -> Self {
        match old.filter(|old| old.settings == self.settings) {
            Some(old) => Self { config: self.config, admin: None, ..old },
            None => self,
        }
    }

    /// The next update then expires every session.
    pub fn forget_networks(&mut self) {
        self.settings.networks.clear();
    }

    pub fn has_networks(&self) -> bool {
        !self.settings.networks.is_empty()
    }

    /// Also says whether nothing is left to try again. After a failure, what was open stays open.
    pub async fn update(&mut self) -> (DockerStatus, bool) {
        self.is_settled = true;
        let outcome = async {
            let engine = match self.engine.take().filter(Engine::is_connected) {
                Some(engine) => engine,
                None => Engine::connect(&self.settings.socket, self.changed.clone()).await?,
            };
            let outcome = self.follow(&engine).await;
            self.engine = Some(engine);
            outcome
        };
        let failure = outcome.await.err().map(|why| format!("new containers are cut off: {why:#}"));
        let is_settled = self.is_settled && failure.is_none();
        (DockerStatus { failure, warnings: std::mem::take(&mut self.warnings) }, is_settled)
    }

    async fn follow(&mut self, engine: &Engine) -> Result<()> {
        let (listed, unconfined) = tokio::join!(engine.containers(), self.make_networks(engine));
        let (listed, unconfined) = (listed?, unconfined?);
        let by_id = BTreeMap::from_iter(listed.iter().map(|it| (&it.id, it)));
        self.containers.retain(|id, it| by_id.get(id).is_some_and(|now| it.is_current(now)));
        self.without_port.retain(|id, _| by_id.get(id).is_some_and(|now| now.is_running()));
        self.open.retain(|id| self.containers.contains_key(id));

        let (mut report, mut allowed) = (WatchedSandboxes::default(), Vec::new());
        for listed in &listed {
            let admitted = self.admit(engine, listed, &unconfined).await;
            let admitted = admitted.map_err(|why| self.warn(listed, format!("{why:#}")));
            if admitted.is_ok() && self.containers.contains_key(&listed.id) {
                allowed.push(listed);
            }
            match admitted {
                Ok(Some(sandbox)) => report.running.push(sandbox),
                _ if listed.has_label(PROFILE_LABEL) => report.stopped.push(listed.session_id()?),
                _ => {}
            }
        }

        self.close_all_but(&allowed)?;
        let refused = self.report(&report).await?.refused;
        allowed.retain(|listed| {
            let why = listed.session_id().ok().and_then(|id| refused.get(id.as_str()));
            why.inspect(|why| self.warn(listed, format!("it is cut off: {why}"))).is_none()
        });
        self.open_only(&allowed)
    }

    /// Makes those that are missing, and gives the names of any that the rules do not apply to.
    async fn make_networks(&mut self, engine: &Engine) -> Result<Vec<String>> {
        let (existing, mut unconfined) = (engine.networks().await?, Vec::new());
        // Each time, so that it is noted before anyone edits the file.
        let dns = self.daemon_dns(engine);
        for network in &self.settings.networks {
            let (name, file) = (network.name.to_string(), self.settings.daemon_config.display());
            let named = Vec::from_iter(existing.iter().filter(|it| it.name == name));
            let problem = match named.first() {
                Some(_) if named.iter().all(|it| it.has_bridge_of_its_name()) => continue,
                Some(_) => {
                    unconfined.push(name.clone());
                    format!("is not confined, as its bridge is not called {name}: remove it")
                }
                None => match dns {
                    DaemonDns::Set => match engine.create_network(network).await {
                        Ok(()) => continue,
                        Err(why) => format!("cannot be made: {why:#}"),
                    },
                    DaemonDns::SetAfterStart => {
                        format!("is not made until Docker has been restarted with its new {file}")
                    }
                    DaemonDns::Unset => format!(
                        "is not made, as Docker would look up its containers' names past the \
                         firewall: set `dns` in {file}, and restart Docker"
                    ),
                },
            };
            self.warnings.push(format!("the network {name} {problem}"));
        }
        Ok(unconfined)
    }

    /// Podman has no resolver inside a container.
    fn daemon_dns(&self, engine: &Engine) -> DaemonDns {
        if engine.is_podman {
            DaemonDns::Set
        } else {
            DaemonDns::read(&self.settings.daemon_config)
        }
    }

    /// What to report of a container that should have a session. After an error it is cut off.
    async fn admit(
        &mut self,
        engine: &Engine,
        listed: &Listed,
        unconfined: &[String],
    ) -> Result<Option<RunningSandbox>> {
        let is_on = |it: &&DockerNetwork| listed.networks().any(|name| name == it.name.to_string());
        let network = self.settings.networks.iter().find(is_on).cloned();
        if !listed.is_running() {
            return Ok(None);
        }
        let Some(network) = network else {
            if listed.has_label(PROFILE_LABEL) && listed.networks().next().is_some() {
                bail!(
                    "it has {PROFILE_LABEL}, but is on no network of sandboxes, so is not confined"
                );
            }
            return Ok(None);
        };
        if unconfined.contains(&network.name.to_string()) {
            if listed.has_label(PROFILE_LABEL) {
                engine.kill(listed).await?;
                bail!("it was killed, as its network is not confined");
            }
            return Ok(None);
        }
        if !self.containers.contains_key(&listed.id) {
            let found = self.examine(engine, listed, &network).await;
            self.is_settled &= found.is_ok();
            self.containers.extend(found?.map(|it| (listed.id.clone(), it)));
        }
        let Some(container) = self.containers.get(&listed.id) else { return Ok(None) };
        if let Some(other) = listed.networks().find(|name| *name != network.name.to_string()) {
            bail!("it has no session, as it is also on the network {other}, which is a way out");
        }
        let Some(settings) = self.label_settings(container, &network).context("it is cut off")?
        else {
            if listed.has_label(PROFILE_LABEL) {
                self.warn(listed, format!("{PROFILE_LABEL} is ignored, as its image has the same"));
            }
            return Ok(None);
        };
        let labels = [("container", listed.name()), ("image", &container.image)];
        Ok(Some(RunningSandbox {
            id: listed.session_id()?,
            source: container.guest.addresses.clone(),
            profile: settings.profile,
            budget_usd: settings.budget.map(UsdInput),
            pool: settings.pool,
            labels: labels.map(|(key, value)| (key.into(), excerpt(value, 255))).into(),
        }))
    }

    async fn examine(
        &mut self,
        engine: &Engine,
        listed: &Listed,
        network: &DockerNetwork,
    ) -> Result<Option<Container>> {
        let details = engine.details(listed).await?;
        if details.shares_network() {
            return Ok(None);
        }
        if !details.has_own_dns() && self.daemon_dns(engine) != DaemonDns::Set {
            // No rule can stop those lookups.
            engine.kill(listed).await?;
            bail!(
                "it was killed, as Docker would look up its names past the firewall: run it with \
                 --dns, or set `dns` in {} and restart Docker",
                self.settings.daemon_config.display()
            );
        }
        let found = engine.container(listed, details, &network.name).await;
        if found.is_ok() {
            self.without_port.remove(&listed.id);
        } else if self.without_port.entry(listed.id.clone()).or_insert_with(Instant::now).elapsed()
            < STOPPING
        {
            self.is_settled = false;
            return Ok(None);
        }
        found.context("it is cut off").map(Some)
    }

    fn label_settings(
        &self,
        container: &Container,
        network: &DockerNetwork,
    ) -> Result<Option<LabelSettings>> {
        let Some(mut settings) = network.rules.settings(&container.own_labels)? else {
            return Ok(None);
        };
        let pool = container.inherited_labels.get(POOL_LABEL);
        // Ignoring it would let an image leave its pool for the first, by guessing the label.
        if network.rules.pools.iter().skip(1).any(|it| pool.is_some_and(|name| name == it.as_str()))
        {
            bail!("{POOL_LABEL} may be its image's choice: take the label out of the image");
        }
        // Whoever ran it may have given the same budget. An image must not lift that by guessing it.
        let inherited = container.inherited_labels.get(BUDGET_LABEL);
        if let Some(budget) = inherited.and_then(|text| text.parse::<Usd>().ok()) {
            let profile = self.config.policy.profile(&settings.profile);
            let usual = profile.and_then(|profile| profile.budget.or(profile.max_budget));
            settings.budget = Some(budget).filter(|it| usual.is_none_or(|usual| *it < usual));
        }
        Ok(Some(settings))
    }

    /// Opens nothing. A port joins the group only once no rule is left of an earlier one of its name.
    fn close_all_but(&mut self, allowed: &[&Listed]) -> Result<()> {
        let allowed = allowed.iter().filter_map(|listed| self.containers.get(&listed.id));
        let kept = Vec::from_iter(allowed.filter(|it| it.port.is_in_group).map(|it| &it.guest));
        for network in &self.settings.networks {
            change_guests(&network.name, |guests| guests.retain(|it| kept.contains(&it)))?;
        }
        // One that fails has just stopped.
        self.containers.retain(|_, it| {
            let has_joined = it.port.is_in_group || it.port.join_group(&it.guest).is_ok();
            self.is_settled &= has_joined;
            has_joined
        });
        Ok(())
    }

    fn open_only(&mut self, allowed: &[&Listed]) -> Result<()> {
        let allowed = allowed.iter().filter_map(|it| self.containers.get_key_value(&it.id));
        let allowed = Vec::from_iter(allowed);
        for network in &self.settings.networks {
            let own = allowed.iter().filter(|(_, it)| it.network == network.name);
            let wanted: Vec<Guest> = own.map(|(_, it)| it.guest.clone()).collect();
            change_guests(&network.name, |guests| *guests = wanted)?;
        }
        for (_, it) in allowed.iter().filter(|(id, _)| !self.open.contains(*id)) {
            // Without it, the first packet only waits longer.
            let _ = it.port.announce_host(&it.guest);
        }
        self.open = allowed.into_iter().map(|(id, _)| id.clone()).collect();
        Ok(())
    }

    async fn report(&mut self, sandboxes: &WatchedSandboxes) -> Result<WatchResult> {
        let admin = match self.admin.take() {
            Some(admin) => admin,
            None => AdminClient::with_token(&self.config, self.token()?)?,
        };
        admin.check_listener(&self.config)?;
        let target = format!("watchers/{}", watcher_name());
        let call = timeout(REPORT_TIMEOUT, admin.call(Method::PUT, &target, sandboxes));
        let result = call.await.context("Postern gave no response")??;
        self.admin = Some(admin);
        Ok(result)
    }

    fn token(&self) -> Result<Secret> {
        let path = &self.settings.token_file;
        let token = fs::read_to_string(path).ok().filter(|text| !text.trim().is_empty());
        token.map(Secret::new).with_context(|| {
            let make = "postern token create docker --role orchestrator";
            format!("{} holds no token: put that of `{make}` there", path.display())
        })
    }

    fn warn(&mut self, listed: &Listed, why: String) {
        self.warnings.push(format!("the container {}: {why}", excerpt(listed.name(), 80)));
    }
}

/// The same after a restart, and different on each host of a fleet.
fn watcher_name() -> String {
    let machine = fs::read("/etc/machine-id").unwrap_or_default();
    format!("docker-{:.8}", sha256_hex(machine))
}
