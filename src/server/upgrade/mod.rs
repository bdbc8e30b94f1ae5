//! Replacing the running process with the program that is now on disk, with no stall.
//!
//! `postern upgrade` asks the old process, which starts the new one and passes it the listening
//! sockets. Both accept from them for a moment. Then the old one only finishes its streams.
//! The two are different versions, so the messages here may only gain optional fields.

mod new_process;
mod old_process;

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::listeners::Binding;
use crate::config::Config;
use crate::session::SecretsInUse;
pub use new_process::Predecessor;
pub use old_process::UpgradeListener;

/// The flag of `postern serve` that says that standard input is a channel to the old process.
pub const SUCCESSOR_FLAG: &str = "successor";
/// The new process may have to migrate the store.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REPLY: u64 = 1 << 20;

/// The old process's first message. The listeners' descriptors follow, and last the one for upgrades.
/// After [`Progress::Prepared`] it sends lists of DNS answers.
#[derive(Serialize, Deserialize)]
struct Handover {
    listeners: Vec<Binding>,
    store_format: usize,
    store: Option<String>,
    secrets: SecretsInUse,
}

/// From the new process.
#[derive(Serialize, Deserialize)]
enum Progress {
    Prepared,
    Serving(Successor),
    Failed(String),
    /// If the channel closes with no such message, the process has crashed.
    Stopped,
}

#[derive(Serialize, Deserialize)]
pub struct Successor {
    pub pid: u32,
    pub version: String,
}

/// The reference to the database's URL, if the store is not in the state folder.
fn store_of(config: &Config) -> Option<String> {
    config.fleet.store.as_ref().map(ToString::to_string)
}

/// Where the Postern of a state folder takes requests to upgrade. An abstract name leaves no file behind.
fn address(state_dir: &Path) -> io::Result<SocketAddr> {
    let folder = state_dir.metadata()?;
    SocketAddr::from_abstract_name(format!("postern/upgrade/{}/{}", folder.dev(), folder.ino()))
}

/// `None` if no Postern that can be upgraded runs with this state folder.
pub async fn request_upgrade(state_dir: &Path) -> anyhow::Result<Option<Successor>> {
    let connected =
        address(state_dir).and_then(|at| std::os::unix::net::UnixStream::connect_addr(&at));
    let stream = match connected {
        Err(why)
            if matches!(why.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
        {
            return Ok(None);
        }
        connected => connected.with_context(|| format!("cannot read {}", state_dir.display()))?,
    };
    stream.set_nonblocking(true)?;
    let stream = UnixStream::from_std(stream)?;
    // Anyone can bind an abstract name.
    let user = stream.peer_cred()?.uid();
    ensure!(
        user == 0 || user == state_dir.metadata()?.uid(),
        "the socket for upgrades is held by user {user}, who does not own the state folder"
    );
    let (mut stream, mut reply) = (stream.take(MAX_REPLY), Vec::new());
    let read = tokio::time::timeout(2 * START_TIMEOUT, stream.read_to_end(&mut reply)).await;
    read.context("Postern did not respond")??;
    let reply: Result<Successor, String> =
        serde_json::from_slice(&reply).context("Postern stopped before the upgrade was done")?;
    reply.map(Some).map_err(|why| anyhow!("the running Postern stays: {why}"))
}
