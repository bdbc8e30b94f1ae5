//! The part of the firewall's helper that follows Docker or Podman.

pub mod flags;
mod watcher;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;

use super::firewall::firewall;
use crate::cli::block_on;
use crate::config::Config;
use crate::files::{Stamps, WRITER_TIMEOUT};
use crate::sandbox::firewall::helper::Change;
use crate::sandbox::firewall::{DockerStatus, Links};
use watcher::Watcher;

/// How often the config is looked at, and a failure is tried again.
const TICK: Duration = Duration::from_millis(250);
/// Events bring all that Docker changes. This finds what has changed in Postern.
const CHECK_EVERY: Duration = Duration::from_secs(5);

/// The links of the config's networks.
pub fn links(config: &Config) -> impl Iterator<Item = Links> {
    let networks = config.docker.iter().flat_map(|docker| &docker.networks);
    networks.map(|network| Links::of_containers(&network.name))
}

/// It also runs with no `[docker]`, which the config may gain.
pub fn watch_in_background(config: Option<PathBuf>) {
    std::thread::spawn(move || {
        let outcome = block_on(watch(config.as_deref()));
        outcome.inspect_err(|error| tracing::error!("containers are not watched: {error:#}"))
    });
}

async fn watch(path: Option<&Path>) -> anyhow::Result<()> {
    let _turn = DockerStatus::take_turn()?;
    let changed = Arc::new(Notify::new());
    let mut files = Vec::from_iter(Config::locate(path));
    let (mut read, mut watcher) = (None, None::<Watcher>);
    let (mut status, mut due) = (DockerStatus::default(), Instant::now());
    let mut failure: Option<(String, Instant)> = None;
    loop {
        let modified = Some(Stamps::of(&files));
        if modified != read || failure.as_ref().is_some_and(|it| it.1.elapsed() > CHECK_EVERY) {
            (read, due) = (modified, Instant::now());
            let earlier = failure.take().map(|it| it.0);
            match reload(path, &mut files, &changed) {
                Ok(Some(new)) => watcher = Some(new.continuing(watcher.take())),
                Ok(None) => watcher.iter_mut().for_each(Watcher::forget_networks),
                Err(error) => {
                    let why = format!("[docker] stays as it was: {error:#}");
                    if earlier.as_ref() != Some(&why) {
                        tracing::error!("{why}");
                    }
                    failure = Some((why, Instant::now()));
                }
            }
            if watcher.is_none() {
                let _ = DockerStatus::withdraw();
            }
        }
        if let Some(current) = watcher.as_mut().filter(|_| due <= Instant::now()) {
            let (new, is_settled) = current.update().await;
            for line in new.lines().filter(|line| !status.lines().any(|old| old == *line)) {
                tracing::warn!("{line}");
            }
            status = new;
            // Any user can read the status, and the cause may quote the config.
            let unread =
                "the config cannot be loaded, so [docker] stays as it was: see the helper's log";
            status.warnings.extend(failure.as_ref().map(|_| unread.into()));
            let _ = status.publish();
            due = Instant::now() + if is_settled { CHECK_EVERY } else { TICK };
            if is_settled && !current.has_networks() {
                watcher = None;
                let _ = DockerStatus::withdraw();
            }
        }
        if timeout(TICK, changed.notified()).await.is_ok() {
            due = Instant::now();
        }
    }
}

/// A network's rules are loaded before the network is made.
fn reload(
    path: Option<&Path>,
    files: &mut Vec<PathBuf>,
    changed: &Arc<Notify>,
) -> anyhow::Result<Option<Watcher>> {
    let config = Config::load_whole(path, files, WRITER_TIMEOUT).inspect_err(|_| {
        // The mistake may be in a file that is newly included.
        *files = Config::despite_mistakes(path).map_or_else(|_| files.clone(), |it| it.watched);
    })?;
    files.clone_from(&config.watched);
    let Some(settings) = config.docker.clone() else { return Ok(None) };
    let firewalls = links(&config).map(|links| firewall(&config, links));
    Change::Load(firewalls.collect::<anyhow::Result<_>>()?).apply_without_helper()?;
    Ok(Some(Watcher::new(config, settings, changed.clone())))
}
