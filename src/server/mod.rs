//! The wiring: one thread and runtime a core for sandboxes, and one more for everything else.
//!
//! The store's callers, the vault, the admin API and reloads share that last runtime, so that none
//! of them can hold up a request.

mod control;
mod limits;
mod listeners;
mod node;
mod recovery;
mod reload;
mod runs;
mod state;
mod upgrade;
mod workers;

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::files::WRITER_TIMEOUT;
use listeners::Listeners;
pub use node::{Embedded, Node, upstream_and_vault};
pub use reload::needs_prices;
pub use runs::{RunStore, RunsAdmin, local_user};
use upgrade::UpgradeListener;
pub use upgrade::{Predecessor, SUCCESSOR_FLAG, request_upgrade};

/// Runs until SIGTERM, SIGINT or an upgrade, and then drains. A second signal cuts the drain short.
pub async fn serve(
    config: Option<&Path>,
    predecessor: Option<&mut Predecessor>,
) -> anyhow::Result<()> {
    let writer_timeout = if predecessor.is_some() { WRITER_TIMEOUT } else { Duration::MAX };
    let config = Config::load_whole(config, &[], writer_timeout)?;
    harden().context("cannot set the process's limits")?;
    crate::vault::stop_prompting();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    if !crate::tls::has_system_roots() && config.upstream.extra_roots.is_empty() {
        tracing::warn!(
            "no upstream can be verified: install ca-certificates, or set `extra_roots`"
        );
    }
    let (node, upgrades) = match predecessor {
        Some(predecessor) => predecessor.take_over(config).await?,
        None => start(config).await?,
    };
    // The policy is followed for as long as streams are open under it.
    let mut upkeep =
        pin!(async { tokio::join!(reload::watch(&node, hangups), workers::return_memory()) });
    tokio::select! {
        _ = &mut upkeep => {}
        () = upgrades.serve_until_retired(&node) => {}
        () = stop() => {}
    }

    if !node.replaced.is_triggered() {
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
    }
    let grace = node.proxy().sessions.config().config.drain_timeout;
    tracing::info!("draining, for at most {}", humantime::format_duration(grace));
    tokio::select! {
        _ = &mut upkeep => {}
        () = node.drain(grace) => {}
        // Nothing serves, and systemd starts no other process until this one has ended.
        () = node.successor_crashed.triggered() => {}
        () = stop() => {}
    }
    node.stop().await;
    Ok(())
}

async fn start(config: Config) -> anyhow::Result<(Arc<Node>, UpgradeListener)> {
    let mut listeners = Listeners::open(&config.listen)?;
    let node = Node::prepare(config, &listeners).await?;
    state::reseal(&node).await?;
    let upgrades = UpgradeListener::bind(&node, std::mem::take(&mut listeners.copies));
    node.listen(listeners, None).await?;
    node.record_first_config().await;
    state::announce(&node)?;
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    Ok((node, upgrades))
}

pub fn harden() -> nix::Result<()> {
    // Memory holds every key. This also keeps other processes of the same user out of it.
    nix::sys::prctl::set_dumpable(false)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}
