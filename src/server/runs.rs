//! The store that all of one user's runs share. No daemon serves it: each run opens it, and so does
//! each command that asks about them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::listeners::Listeners;
use super::{Node, state};
use crate::config::{Config, RunFlags};
use crate::credential::SealingKeys;
use crate::domain::{Actor, LoginName, Secret, Segment, SessionId};
use crate::policy::{Permissions, ServiceGlob, glob};
use crate::session::Sessions;
use crate::store::{Backend, Retention, Store, StoreError};
use crate::tls::create_private_dir;
use crate::vault::{Logins, Vault};

/// For reading what a command sent just before it ended, such as why it gave up a handshake.
const LAST_BYTES: Duration = Duration::from_millis(100);
const CHECK_RUNS_EVERY: Duration = Duration::from_secs(2);
/// A node that serves nothing but the admin API.
const ADMIN_ONLY: &str = r#"
    state_dir = "."
    workers = 1
    listen = { admin = "127.0.0.1:0", transparent = "off", dns = "off", proxy = "off", metrics = "off" }
    prices = { source = "off" }
    profile = { default = {} }
    # Each run has applied its own limits.
    captures = { retention = "36500d", max_size = "100000 GiB" }
"#;
/// The log that `postern tail` and the console read.
pub(super) const RECENT_LINES: &str = "recent.jsonl";
/// That log is kept to twice this.
const MAX_RECENT: u64 = 4 << 20;

#[derive(Clone)]
pub struct RunStore {
    folder: PathBuf,
}

/// A run is alive while it holds the lock on this file, even if it is suspended. The file lists
/// the operations that the run can be granted.
pub struct LiveRun {
    pub id: SessionId,
    path: PathBuf,
    lock: File,
}

/// The admin API of the runs, for as long as this lives.
pub struct RunsAdmin {
    pub address: SocketAddr,
    pub token: Secret,
    pub store: RunStore,
    node: Arc<Node>,
}

impl RunStore {
    pub fn in_state(state: &std::path::Path) -> Self {
        Self { folder: state.join("runs") }
    }

    pub fn exists(&self) -> bool {
        self.database().exists()
    }

    pub(super) fn database(&self) -> PathBuf {
        self.folder.join("postern.db")
    }

    pub fn recent_lines(&self) -> PathBuf {
        self.folder.join(RECENT_LINES)
    }

    /// Takes whole lines. The oldest are dropped: `--audit` keeps a log that misses none.
    pub fn append_recent(&self, lines: &[u8]) -> io::Result<()> {
        let path = self.recent_lines();
        if path.metadata().is_ok_and(|it| it.len() > MAX_RECENT) {
            fs::rename(&path, path.with_added_extension("1"))?;
        }
        File::options().append(true).create(true).open(path)?.write_all(lines)
    }

    pub fn register(&self) -> io::Result<LiveRun> {
        let (id, live) = (Segment::random("s-"), self.folder.join("live"));
        create_private_dir(&live)?;
        // It is locked before it has its name, or another run could take this one for dead.
        let lock = tempfile::NamedTempFile::new_in(&self.folder)?;
        lock.as_file().lock()?;
        let path = live.join(id.as_str());
        Ok(LiveRun { id, lock: lock.persist(&path)?, path })
    }

    /// Ends the sessions of runs that were killed.
    pub(super) async fn end_abandoned(&self, sessions: &Sessions) -> Result<(), StoreError> {
        for entry in fs::read_dir(self.folder.join("live")).into_iter().flatten().flatten() {
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some(id) =
                id.filter(|_| File::open(entry.path()).is_ok_and(|it| it.try_lock().is_ok()))
            {
                match sessions.end(&id, &Actor::System).await {
                    Ok(_) | Err(StoreError::NotFound) => drop(fs::remove_file(entry.path())),
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// A run that is not alive passes, and the API then says what has become of it.
    pub fn check_has_operation(&self, id: &SessionId, text: &str) -> anyhow::Result<()> {
        let ServiceGlob { service, operation } = text.parse()?;
        let Ok(listed) = fs::read_to_string(self.folder.join("live").join(id.as_str())) else {
            return Ok(());
        };
        let names = listed.lines().filter_map(|line| line.split_once('.'));
        let mut names = names.filter(|(name, _)| glob::matches(&service, name)).peekable();
        anyhow::ensure!(
            names.peek().is_some(),
            "the run has no service `{service}`, and finds keys only as it starts: run it again with --service {text}"
        );
        anyhow::ensure!(
            names.any(|(_, name)| glob::matches(operation.as_deref().unwrap_or("*"), name)),
            "{text:?} names no operation"
        );
        Ok(())
    }

    /// The first start makes the keys, so two commands must not both be the first.
    fn lock(&self) -> io::Result<File> {
        create_private_dir(&self.folder)?;
        let starting = File::create(self.folder.join("admin.lock"))?;
        starting.lock().map(|()| starting)
    }

    pub(super) async fn sealing_keys(&self, vault: &Vault) -> anyhow::Result<Arc<SealingKeys>> {
        let file = self.folder.join("secret.key");
        let _starting = (!file.exists()).then(|| self.lock()).transpose()?;
        Ok(Arc::new(SealingKeys::new(&state::key(vault, None, &file).await?, &[])))
    }

    pub async fn logins(&self, vault: &Vault) -> anyhow::Result<Logins> {
        let keys = self.sealing_keys(vault).await?;
        let store = Store::open(Backend::Sqlite(self.database()), Retention::default()).await?;
        Ok(Logins::new(store, keys))
    }

    /// Also if it is lost.
    pub async fn has_login(&self, name: &LoginName) -> anyhow::Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        let store = Store::open(Backend::Sqlite(self.database()), Retention::default()).await?;
        Ok(store.login(name).await?.is_some())
    }

    pub async fn admin(&self) -> anyhow::Result<RunsAdmin> {
        let _starting = self.lock()?;
        let config = Config::from_toml(ADMIN_ONLY, &self.folder.join("postern.toml"))?;
        // It then has the profile that every run has.
        let config = config.with_flags(&RunFlags::default())?;
        let listeners = Listeners::open(&config.listen)?;
        let node = Node::prepare(config, &listeners).await?;
        super::state::reseal(&node).await?;
        // It dies with this process, as `postern console` shows it and a browser keeps it.
        let token = state::random_key();
        node.listen(listeners, Some(token.clone())).await?;
        self.end_abandoned(&node.proxy().sessions).await?;
        let address = *node.addresses.get("admin").context("the admin API did not start")?;
        Ok(RunsAdmin { address, token, store: self.clone(), node })
    }
}

impl RunsAdmin {
    /// Keeps up with the runs that start, end and are killed. It returns only with an error.
    pub async fn follow_runs(&self) -> Result<std::convert::Infallible, StoreError> {
        let sessions = &self.node.proxy().sessions;
        let _following = sessions.share_store().await?;
        loop {
            tokio::time::sleep(CHECK_RUNS_EVERY).await;
            // The store logs an outage, and the next round tries again.
            let _ = self.store.end_abandoned(sessions).await;
        }
    }
}

/// The runs' store is private, so whoever acts on it is the user who runs this process.
pub fn local_user() -> Actor {
    let id = nix::unistd::geteuid();
    let name = nix::unistd::User::from_uid(id).ok().flatten().map(|user| user.name);
    Actor::User { name: name.unwrap_or_else(|| id.to_string()) }
}

impl LiveRun {
    /// AWS's files are safe to read only before the command starts, so a service that would need them
    /// later is left out.
    pub fn list_operations(&self, permissions: &Permissions) -> io::Result<()> {
        let (mut lines, prepared) = (String::new(), permissions.possible_services());
        for service in permissions.policy.services() {
            if service.auth.as_ref().is_none_or(|auth| auth.secret().is_some())
                || prepared.iter().any(|it| it.index == service.index)
            {
                lines.extend(
                    service.operations.iter().map(|it| format!("{}.{}\n", service.name, it.name)),
                );
            }
        }
        (&self.lock).write_all(lines.as_bytes())
    }

    /// Stops the node, and ends the session. If that fails, the next to open the store ends it.
    pub async fn end(self, node: &Node) {
        let user = local_user();
        node.drain(LAST_BYTES).await;
        let (_, ended) = tokio::join!(node.stop(), node.proxy().store.end_session(&self.id, &user));
        if ended.is_ok() {
            fs::remove_file(&self.path).ok();
        }
    }
}
