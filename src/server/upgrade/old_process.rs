//! Handing the listeners over, and finishing the streams that are open.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sd_notify::NotifyState;
use socket2::Socket;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Handover, Progress, START_TIMEOUT, SUCCESSOR_FLAG, Successor, address, store_of};
use crate::server::Node;
use crate::server::listeners::Binding;
use crate::server::workers::ACCEPT_BACKOFF;
use crate::socket::Channel;

const CHECK_RELOAD_EVERY: Duration = Duration::from_millis(250);
/// A new process that has failed takes no calls of the admin API after this long.
const LAST_CALLS: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it closes its copies of the listeners.
pub struct UpgradeListener {
    pub(super) socket: Option<UnixListener>,
    pub(super) listeners: Vec<(Binding, Socket)>,
}

/// A new process that cannot report to the old one stops.
struct CloseOnDrop(Option<Channel>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(Channel::close);
    }
}

impl UpgradeListener {
    pub fn bind(node: &Node, listeners: Vec<(Binding, Socket)>) -> Self {
        let socket =
            address(&node.proxy().sessions.config().config.state_dir).and_then(|address| {
                let socket = std::os::unix::net::UnixListener::bind_addr(&address)?;
                socket.set_nonblocking(true)?;
                UnixListener::from_std(socket)
            });
        let warn =
            |error: &_| tracing::warn!("`postern upgrade` cannot reach this process: {error}");
        Self { socket: socket.inspect_err(warn).ok(), listeners }
    }

    /// Returns once another process has taken over, and this one's streams have had their time.
    pub async fn serve_until_retired(self, node: &Arc<Node>) {
        let Some(socket) = &self.socket else { return std::future::pending().await };
        while !node.replaced.is_triggered() {
            let Ok((mut caller, _)) = socket.accept().await else {
                sleep(ACCEPT_BACKOFF).await;
                continue;
            };
            let user = nix::unistd::geteuid().as_raw();
            let outcome = match caller.peer_cred().is_ok_and(|it| [0, user].contains(&it.uid())) {
                true => self.replace(socket, node).await,
                false => Err("only root, or the user that it runs as, can upgrade it".into()),
            };
            let reply = serde_json::to_vec(&outcome).unwrap_or_default();
            let _ = timeout(REPLY_TIMEOUT, caller.write_all(&reply)).await;
        }
        drop(self);
        retire(node).await;
    }

    async fn replace(&self, socket: &UnixListener, node: &Arc<Node>) -> Result<Successor, String> {
        let proxy = node.proxy().clone();
        let peer = proxy.sessions.share_store().await.map_err(|error| error.to_string())?;
        let started = self.start_successor(socket, node).await;
        tokio::spawn(async move {
            sleep(LAST_CALLS).await;
            proxy.sessions.stop_sharing(peer).await;
        });
        let successor = started.map_err(|error| {
            tracing::error!("the upgrade failed, and this process goes on: {error:#}");
            format!("{error:#}")
        })?;
        node.proxy().sessions.start_lease();
        let _ = sd_notify::notify(&[NotifyState::MainPid(successor.pid)]);
        node.replaced.trigger();
        node.shared.stop.trigger();
        tracing::info!("process {} has taken over; this one finishes its streams", successor.pid);
        Ok(successor)
    }

    async fn start_successor(
        &self,
        socket: &UnixListener,
        node: &Arc<Node>,
    ) -> anyhow::Result<Successor> {
        ensure!(
            std::process::id() != 1,
            "it is its container's first process, whose end would stop the new one. Replace the container"
        );
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = Channel::new(ours);
        let (bindings, sockets): (_, Vec<_>) =
            self.listeners.iter().map(|(binding, it)| (binding.clone(), it.as_raw_fd())).unzip();
        let sessions = &node.proxy().sessions;
        channel.send(&Handover {
            listeners: bindings,
            store_format: crate::store::FORMAT,
            store: store_of(&sessions.config().config),
            secrets: sessions.secrets_in_use(),
        })?;
        channel.send_descriptors(&[&sockets[..], &[socket.as_raw_fd()]].concat())?;

        let (mut guard, node) = (CloseOnDrop(Some(channel.try_clone()?)), node.clone());
        let starting = spawn_blocking(move || {
            spawn(theirs.into())?;
            follow_start(channel, &node)
        });
        let started = timeout(START_TIMEOUT, starting).await;
        let successor = started.context("the new process took too long to start")???;
        guard.0 = None;
        Ok(successor)
    }
}

/// By the name that this process was started by, which may be a link that now points elsewhere.
fn spawn(channel: OwnedFd) -> anyhow::Result<()> {
    let (mut words, flag) = (std::env::args_os(), format!("--{SUCCESSOR_FLAG}"));
    let program = words.next().context("this process has no name")?;
    let mut command = Command::new(&program);
    command.args(words.filter(|word| *word != *flag)).arg(&flag).stdin(channel);
    // It detaches at once.
    let status = command.status().with_context(|| format!("cannot start {}", program.display()))?;
    ensure!(status.success(), "{} ended at once, with {status}", program.display());
    Ok(())
}

fn follow_start(mut channel: Channel, node: &Arc<Node>) -> anyhow::Result<Successor> {
    loop {
        match channel.receive()?.context("the new process ended; the log may say why")? {
            Progress::Prepared => {
                let (given, later) = node.proxy().sessions.follow_answers();
                let mut channel = channel.try_clone()?;
                std::thread::Builder::new().name("upgrade".into()).spawn(move || {
                    let mut lists = [given].into_iter().chain(later.into_iter().map(|it| vec![it]));
                    lists.try_for_each(|answers| channel.send(&answers))
                })?;
            }
            Progress::Serving(successor) => {
                let node = node.clone();
                let watch = move || watch_for_crash(channel, &node);
                std::thread::Builder::new().name("upgrade".into()).spawn(watch)?;
                return Ok(successor);
            }
            Progress::Stopped => bail!("the new process was stopped"),
            Progress::Failed(why) => bail!("the new process did not start:\n{why}"),
        }
    }
}

fn watch_for_crash(mut channel: Channel, node: &Node) {
    if matches!(channel.receive::<Progress>(), Ok(None)) {
        tracing::error!("the process that took over has died");
        node.successor_crashed.trigger();
    }
}

/// Waits for the open streams. If this version cannot load the config, the new one may be enforcing
/// a stricter policy, so the wait ends.
async fn retire(node: &Node) {
    let reloading = node.reloading.lock().await;
    node.webhooks.stop().await;
    drop(reloading);
    node.undrained.close();
    let grace = node.proxy().sessions.config().config.upgrade_timeout;
    let outdated = async {
        while node.proxy().telemetry.last_reload_ok() {
            sleep(CHECK_RELOAD_EVERY).await;
        }
    };
    tokio::select! {
        _ = async { tokio::join!(node.drain(grace), timeout(grace, node.undrained.wait())) } => {}
        () = outdated => tracing::warn!("the old process cannot load the config, so it stops early"),
    }
}
