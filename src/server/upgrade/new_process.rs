//! Taking the listeners over. Until it serves, a failure changes nothing for the old process.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Handover, Progress, START_TIMEOUT, Successor, UpgradeListener, address, store_of};
use crate::config::Config;
use crate::server::listeners::Listeners;
use crate::server::{Node, recovery, state};
use crate::socket::Channel;
use crate::store::OLDEST_WRITER;

const GONE: &str = "the old process has stopped waiting for this one";
/// A process that dies may close its channel before it lets go of its journal.
const EXIT_TIME: Duration = Duration::from_millis(250);

/// The process that started this one for an upgrade.
pub struct Predecessor(Channel);

impl Predecessor {
    /// Call it before any thread starts. It forks, since systemd notices the end of a process only
    /// if that has no other parent.
    pub fn attach() -> anyhow::Result<Self> {
        let channel = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?.into());
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        nix::unistd::daemon(true, true)?;
        Ok(Self(channel))
    }

    pub fn report_end(&mut self, error: Option<&anyhow::Error>) {
        let end = error.map_or(Progress::Stopped, |error| Progress::Failed(format!("{error:#}")));
        let _ = self.0.send(&end);
    }

    pub(in crate::server) async fn take_over(
        &mut self,
        config: Config,
    ) -> anyhow::Result<(Arc<Node>, UpgradeListener)> {
        let Handover { listeners, store_format, store, secrets } =
            self.0.receive()?.context(GONE)?;
        let mut sockets = self.0.receive_descriptors()?;
        let socket = UnixListener::from(sockets.pop().context(GONE)?);
        ensure!(
            store_format >= OLDEST_WRITER,
            "the two versions cannot share a store. Restart Postern instead"
        );
        // The old process would see no session end.
        ensure!(store == store_of(&config), "`store` has changed. Restart Postern instead");
        let (name, wanted) = (socket.local_addr()?, address(&config.state_dir));
        ensure!(
            wanted.is_ok_and(|wanted| wanted.as_abstract_name() == name.as_abstract_name()),
            "`state_dir` has changed. Restart Postern instead"
        );
        let inherited = listeners.into_iter().zip(sockets.into_iter().map(Into::into)).collect();
        let mut listeners = Listeners::take_over(&config.listen, inherited)?;
        let upgrades = UpgradeListener {
            socket: Some(tokio::net::UnixListener::from_std(socket)?),
            listeners: std::mem::take(&mut listeners.copies),
        };

        let prepare = async {
            let node = Node::prepare(config, &listeners).await?;
            let fetched = node.proxy().sessions.fetch_secrets(&node.proxy().vault, secrets).await;
            if let Err(refusal) = fetched {
                node.stop().await;
                return Err(anyhow!("{}; the log says why", refusal.message));
            }
            Ok(node)
        };
        // The old process cannot end this one, which holds its listeners open.
        let node = timeout(START_TIMEOUT, prepare).await.context("the start took too long")??;
        if let Err(error) = self.serve(&node, listeners).await {
            // It may have taken connections.
            node.replaced.trigger();
            self.report_end(Some(&error));
            drop(upgrades);
            node.drain(node.proxy().sessions.config().config.drain_timeout).await;
            node.stop().await;
            return Err(error);
        }
        // Only now, as the old process may not have the first key.
        if let Err(error) = state::reseal(&node).await {
            tracing::error!("{error:#}");
        }
        node.record_first_config().await;
        Ok((node, upgrades))
    }

    async fn serve(&mut self, node: &Arc<Node>, listeners: Listeners) -> anyhow::Result<()> {
        self.0.send(&Progress::Prepared).context(GONE)?;
        let answers = self.0.receive()?.context(GONE)?;
        let peer = node.proxy().sessions.share_store().await?;
        node.proxy().sessions.adopt_answers(answers);
        let (mut channel, proxy) = (self.0.try_clone()?, node.proxy().clone());
        let (is_running, ended) = oneshot::channel::<()>();
        std::thread::Builder::new().name("upgrade".into()).spawn(move || {
            while let Ok(Some(answers)) = channel.receive() {
                proxy.sessions.adopt_answers(answers);
            }
            drop(is_running);
        })?;
        let proxy = node.proxy().clone();
        tokio::spawn(async move {
            let _ = ended.await;
            proxy.sessions.stop_sharing(peer).await;
            sleep(EXIT_TIME).await;
            let active = proxy.sessions.config().clone();
            let recovered = recovery::recover(&active.config, &proxy.telemetry, &proxy.store).await;
            recovered.unwrap_or_else(|error| tracing::error!("{error:#}"));
        });

        node.listen(listeners, None).await?;
        state::announce(node)?;
        let (pid, version) = (std::process::id(), env!("CARGO_PKG_VERSION").into());
        self.0.send(&Progress::Serving(Successor { pid, version })).context(GONE)
    }
}
