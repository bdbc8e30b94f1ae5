//! Keeps what the command writes from running on the host.
//!
//! A protected path that exists at the start is read-only. One that is absent cannot be mounted
//! over without leaving a file in the project, so the monitor looks for new ones, during the run and
//! after its last process has ended. The monitor is outside the sandbox, and outlives a killed proxy.

mod check;
mod git;
mod git_keys;
mod hooks;
mod known;
mod links;
mod merge;
mod notice;
mod originals;
mod scan;
mod tracked;
mod unchecked;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::channel::any_paths;
use super::covers::Cover;
use super::mounts::MountTree;
use super::nofollow::ResolvedPath;
pub use git::linked_folders;
use git::{Pointer, PrivateConfig};
pub use notice::Notice;
use scan::{Depth, Scanner};

/// Files take their times from a clock that can be one tick behind.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Every path is absolute and free of symlinks.
#[derive(Default, Serialize, Deserialize)]
pub struct GuardPlan {
    /// The host's folders that the sandbox can write.
    #[serde(with = "any_paths")]
    pub roots: Vec<PathBuf>,
    /// Folders below them that the sandbox does not see.
    #[serde(with = "any_paths")]
    pub hidden: Vec<PathBuf>,
    /// Protected beside the well-known names, whether or not they exist.
    #[serde(with = "any_paths")]
    pub protected: Vec<PathBuf>,
    /// Not protected, because the user has asked to write them.
    #[serde(with = "any_paths")]
    pub exempt: Vec<PathBuf>,
    /// The user's own `core.hooksPath`, which may be relative to each repository.
    pub hooks_path: Option<String>,
    /// What `~` stands for in git's config.
    pub home: OsString,
    /// Postern's state, and the folder in it to which things are moved.
    pub state: OsString,
    pub aside: OsString,
}

/// What the sandbox's first process must mount.
pub struct Protections {
    pub roots: Vec<PathBuf>,
    /// Parents first.
    pub covers: Vec<(PathBuf, Cover)>,
    /// Holds the files that [`Cover::GitConfig`] names.
    pub git_configs: MountTree,
}

/// A folder's device and inode, and a name in it. Unlike a path, it cannot be taken over by renaming
/// the folder and making another.
type EntryId = (u64, u64, OsString);

/// A device and an inode.
type FileId = (u64, u64);

/// A file's identity and the time of its last change, which no program can set.
#[derive(Clone, Copy, PartialEq)]
struct Stamp(FileId, SystemTime);

impl Stamp {
    /// `None` if the change is so recent that another could be given the same time.
    fn of(found: &fs::Metadata) -> Option<Self> {
        let changed = changed_by(found);
        (changed + CLOCK_TICK < SystemTime::now())
            .then(|| Self((found.dev(), found.ino()), changed))
    }
}

pub struct Guard {
    plan: GuardPlan,
    scanner: Scanner,
    started: SystemTime,
    /// The protected paths that existed at the start.
    known: HashMap<EntryId, known::KnownPath>,
    /// Where each `.git` file and `commondir` led at the start.
    pointers: HashMap<PathBuf, Pointer>,
    /// What each symlink in a repository's metadata held at the start.
    metadata_links: HashMap<PathBuf, PathBuf>,
    /// By the worktree's top.
    tracked: HashMap<PathBuf, tracked::TrackedPaths>,
    configs: Vec<PrivateConfig>,
    /// By the repository's metadata folder.
    hooks: HashMap<FileId, hooks::HookSettings>,
    originals: Vec<originals::Original>,
    /// Stays readable after the sandbox has gone.
    git_configs: std::os::fd::OwnedFd,
    /// What the last scan found, each with the time since which every scan has found it.
    suspects: HashMap<PathBuf, Instant>,
    notices: notice::Notices,
    marker: Option<unchecked::UncheckedMarker>,
}

impl Guard {
    pub fn start(plan: GuardPlan) -> anyhow::Result<(Self, Protections)> {
        let git_configs = MountTree::tmpfs("700")?;
        let mut guard = Self {
            started: SystemTime::now() - CLOCK_TICK,
            known: HashMap::new(),
            pointers: HashMap::new(),
            configs: Vec::new(),
            originals: Vec::new(),
            git_configs: std::os::fd::AsFd::as_fd(&git_configs).try_clone_to_owned()?,
            suspects: HashMap::new(),
            scanner: Scanner::new(&plan),
            metadata_links: HashMap::new(),
            tracked: HashMap::new(),
            hooks: HashMap::new(),
            notices: notice::Notices::default(),
            marker: None,
            plan,
        };
        let scan = guard.scanner.scan(Depth::WithoutDependencies);
        let mut covers = BTreeMap::new();
        guard.learn_repositories(&scan, &mut covers)?;
        guard.learn_metadata_links(&scan);
        let mut pending = guard.links_into_state(&scan);
        pending.extend(scan.protected.iter().chain(&guard.plan.protected).cloned());
        pending.extend(covers.keys().cloned());
        let mut seen = HashSet::new();
        while let Some(path) = pending.pop() {
            if !guard.watches(&path) || !seen.insert(path.clone()) {
                continue;
            }
            // A hook is often a link to a script in the project.
            let links = tree(&path).filter(|(_, found)| found.is_symlink());
            let steps = links.flat_map(|(link, _)| ResolvedPath::of(&link).into_steps());
            for step in steps.filter(|it| !it.starts_with(&path)) {
                guard.plan.protected.push(step.clone());
                pending.push(step);
            }
            if let Some(id) = entry_id(&path) {
                guard.known.insert(id, known::KnownPath::at(&path));
                covers.entry(path).or_insert(Cover::ReadOnly);
            }
        }
        guard.track_known();
        guard.protect_hard_links(&mut covers);
        guard.check_unchecked_runs()?;
        guard.marker = Some(unchecked::UncheckedMarker::create(&guard.plan)?);
        let covers = covers.into_iter().filter(|(path, _)| guard.watches(path)).collect();
        let roots = guard.plan.roots.clone();
        Ok((guard, Protections { roots, covers, git_configs }))
    }

    /// Whether the sandbox could write there, and the user has not asked for that.
    fn watches(&self, path: &Path) -> bool {
        let is_below = |folders: &[PathBuf]| folders.iter().any(|it| path.starts_with(it));
        self.is_in_roots(path)
            && !is_below(&self.plan.exempt)
            && !self.plan.roots.iter().any(|it| it == path)
    }

    fn is_in_roots(&self, path: &Path) -> bool {
        let depth = |folders: &[PathBuf]| {
            folders.iter().filter(|it| path.starts_with(it)).map(|it| it.as_os_str().len()).max()
        };
        depth(&self.plan.roots) > depth(&self.plan.hidden)
    }

    fn is_known(&self, path: &Path) -> bool {
        entry_id(path).is_some_and(|id| self.known.contains_key(&id))
    }

    fn has_changed(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|it| changed_by(&it) >= self.started)
    }
}

fn changed_by(found: &fs::Metadata) -> SystemTime {
    let changed = Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
    // Some file systems keep only whole seconds, or every second one.
    UNIX_EPOCH + changed + Duration::from_secs(if found.ctime_nsec() == 0 { 2 } else { 0 })
}

fn file_id(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|it| (it.dev(), it.ino()))
}

/// The path and all that is below it, by no symlink.
fn tree(path: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    let mut pending = vec![path.to_owned()];
    std::iter::from_fn(move || {
        loop {
            let path = pending.pop()?;
            let Ok(found) = path.symlink_metadata() else { continue };
            if found.is_dir() {
                pending.extend(
                    fs::read_dir(&path).into_iter().flatten().flatten().map(|it| it.path()),
                );
            }
            return Some((path, found));
        }
    })
}

/// `None` if nothing is there.
fn entry_id(path: &Path) -> Option<EntryId> {
    path.symlink_metadata().ok()?;
    let folder = path.parent()?.metadata().ok()?;
    Some((folder.dev(), folder.ino(), path.file_name()?.into()))
}

/// The path with the symlinks in its existing parents resolved.
pub fn real_parent(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => {
            parent.canonicalize().unwrap_or_else(|_| real_parent(parent)).join(name)
        }
        _ => path.canonicalize().unwrap_or_else(|_| path.into()),
    }
}
