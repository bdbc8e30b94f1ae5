//! The files through which `postern firewall`, its helper and `postern serve` share what should be
//! loaded and what is. Like the rules, they belong to one network namespace and go with a reboot.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use nix::sys::socket::getsockopt;
use nix::{getsockopt_impl, sockopt_impl};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Firewall, Links};
use crate::domain::Time;

pub(super) const ROOT: &str = "/run/postern-firewall";
/// A status that is older than this was left by a helper that has died or hangs.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// Three times the longest pause between two looks at Docker.
const DOCKER_STALE_AFTER: Duration = Duration::from_secs(15);

sockopt_impl!(NetnsCookie, GetOnly, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, u64);

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    // A cookie is never used again. Before Linux 5.14 there is only the inode, which may be.
    let cookie = UnixDatagram::unbound().ok().and_then(|it| getsockopt(&it, NetnsCookie).ok());
    let inode = || fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    Path::new(ROOT).join(format!("net-{}", cookie.unwrap_or_else(inode)))
});

/// All that has been applied, and not removed.
#[derive(Default, Serialize, Deserialize)]
pub struct Applied {
    /// Counts the changes.
    pub revision: u64,
    pub firewalls: Vec<Firewall>,
}

/// What the helper reports, twice a second. Any user can read it.
#[derive(Default, Serialize, Deserialize)]
pub struct FirewallStatus {
    pub(super) revision: u64,
    pub(super) links: Vec<Links>,
    /// Why the rules could not be loaded.
    pub(super) failure: Option<String>,
    pub(super) written_at: Option<Time>,
    /// Why a flush would let packets out until the rules are back.
    pub unguarded: Option<String>,
    /// How often the rules have had to be put back.
    pub restores: u64,
}

impl FirewallStatus {
    /// `None` where no rules have been applied, as on a network that confines sandboxes itself.
    pub fn read() -> Option<Self> {
        read("status.json").unwrap_or_else(|error| {
            let failure = Some(format!("the status in {ROOT} cannot be read: {error}"));
            Some(Self { failure, ..Self::default() })
        })
    }

    /// The problem now, if rules have been applied and there is one.
    pub fn current_problem() -> Option<String> {
        Self::read()?.problem().map(Into::into)
    }

    /// Why the rules cannot be relied on.
    pub fn problem(&self) -> Option<&str> {
        let is_fresh = self.written_at.is_some_and(|at| {
            let now = Time::now();
            now.since(at).max(at.since(now)) < STALE_AFTER
        });
        let silent = (!is_fresh).then_some(
            "the helper that keeps the rules loaded is not running. A service manager ends the one \
             that `--apply` leaves: give `postern firewall --watch` a service of its own",
        );
        self.failure.as_deref().or(silent)
    }

    /// The tables that should be in the listing from [`super::loaded`], and are absent or empty.
    pub fn missing_from(&self, listing: &[String]) -> impl Iterator<Item = String> {
        let is_listed = |table: &str| {
            listing.iter().any(|it| it.starts_with(&format!("{table} ")) && it.contains(" reject"))
        };
        let tables = self.links.iter().map(|links| links.interfaces.table());
        tables.filter(move |table| !is_listed(table))
    }

    pub(super) fn publish(&mut self) -> io::Result<()> {
        self.written_at = Some(Time::now());
        write("status.json", self)
    }

    pub(super) fn withdraw() -> io::Result<()> {
        remove("status.json")
    }
}

/// What the helper has found wrong while following Docker.
#[derive(Default, Serialize, Deserialize)]
pub struct DockerStatus {
    /// Why it cannot follow at all.
    pub failure: Option<String>,
    /// Each is about one network or container.
    pub warnings: Vec<String>,
}

impl DockerStatus {
    /// `None` where no helper follows Docker.
    pub fn read() -> Option<Self> {
        // The helper that `--apply` leaves does not follow Docker, so its own status proves nothing.
        let written = fs::metadata(FOLDER.join("docker.json")).ok()?.modified().ok()?;
        let is_fresh = written.elapsed().unwrap_or_default() < DOCKER_STALE_AFTER;
        read("docker.json").ok()?.filter(|_| is_fresh)
    }

    /// Waits until no other process follows Docker. None will, while the file is open.
    pub fn take_turn() -> io::Result<File> {
        let file = lock_file("docker.lock")?;
        file.lock().map(|()| file)
    }

    /// When the daemon started that was last seen to have its own `dns`.
    pub fn safe_daemon() -> Option<SystemTime> {
        read("daemon.json").ok()?
    }

    pub fn set_safe_daemon(started: SystemTime) -> io::Result<()> {
        write("daemon.json", &started)
    }

    pub fn lines(&self) -> impl Iterator<Item = &String> {
        self.failure.iter().chain(&self.warnings)
    }

    pub fn publish(&self) -> io::Result<()> {
        write("docker.json", self)
    }

    pub fn withdraw() -> io::Result<()> {
        remove("docker.json")
    }
}

/// Whoever changes the rules holds this, so that they and the file change together.
pub struct ChangeLock(#[expect(dead_code, reason = "it is held, not read")] File);

impl ChangeLock {
    pub fn acquire() -> io::Result<Self> {
        let file = lock_file("change.lock")?;
        file.lock().map(|()| Self(file))
    }

    pub fn applied(&self) -> io::Result<Applied> {
        read("applied.json").map(Option::unwrap_or_default)
    }

    pub fn save(&self, applied: &Applied) -> io::Result<()> {
        write("applied.json", applied)
    }
}

/// The file that the running helper keeps locked.
pub fn helper_lock() -> io::Result<File> {
    lock_file("helper.lock")
}

/// No other user may open it, or they could hold the lock.
fn lock_file(name: &str) -> io::Result<File> {
    for folder in [Path::new(ROOT), &FOLDER] {
        match fs::create_dir(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => {
                made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))?
            }
        }
    }
    File::options().append(true).create(true).mode(0o600).open(FOLDER.join(name))
}

fn read<T: DeserializeOwned>(name: &str) -> io::Result<Option<T>> {
    match fs::read(FOLDER.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
    }
}

fn remove(name: &str) -> io::Result<()> {
    match fs::remove_file(FOLDER.join(name)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn write(name: &str, value: &impl Serialize) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(&*FOLDER)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.persist(FOLDER.join(name))?;
    Ok(())
}
