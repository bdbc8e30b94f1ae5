//! The sandbox's files: an empty root, into which only what the plan lists is mounted.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::Context;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::pivot_root;
use serde::{Deserialize, Serialize};

use super::channel::any_path;
use super::covers::{Cover, Covers};
use super::guard::Protections;
use super::mounts::MountTree;
use super::nofollow::{self, FolderEntry, path_of};
use super::trust::{self, SystemRoots};
use super::{Plan, system};

/// The new root is assembled over this folder of the host's, after every source has been opened.
const STAGE: &str = "/dev";
const NEW_ROOT: &str = "/dev/root";
/// Read-only inside.
pub const OWN_FOLDER: &str = "/run/postern";

#[derive(Serialize, Deserialize)]
pub struct Mount {
    /// Absolute, with no symlink before its last component.
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub source: MountSource,
}

#[derive(Serialize, Deserialize)]
pub enum MountSource {
    /// The host's file or folder at the same path.
    Writable,
    ReadOnly,
    /// The same, but what is written to a folder goes to memory. A file is read-only.
    Overlay,
    /// A folder of the host's that belongs to the sandbox.
    Private(#[serde(with = "any_path")] PathBuf),
    /// An empty folder in memory.
    Memory,
    Link(#[serde(with = "any_path")] PathBuf),
    /// A file with this content. Over a file of the host's, it is read-only.
    Text(String),
    /// The host's file or folder looks empty.
    Hidden,
}

impl Mount {
    pub fn new(path: impl Into<PathBuf>, source: MountSource) -> Self {
        Self { path: path.into(), source }
    }
}

/// The root while it is assembled.
struct NewRoot<'a> {
    /// Parents first.
    mounted: Vec<&'a Mount>,
    covers: Vec<(PathBuf, Cover)>,
}

/// Moves this process into the sandbox's view of the files.
pub fn arrange(
    plan: &Plan,
    protections: Protections,
    roots: SystemRoots,
) -> anyhow::Result<Covers> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Or a disk that the host mounts later would appear, and be writable.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    let system = system::mounts();
    let mut mounts: Vec<&Mount> = system.iter().chain(&plan.mounts).collect();
    mounts.sort_by_key(|mount| mount.path.components().count());
    let sources: Vec<_> = mounts.iter().map(|mount| open_source(mount)).collect();

    MountTree::tmpfs("755")?.attach(STAGE.as_ref())?;
    fs::create_dir(NEW_ROOT)?;
    let top = MountTree::tmpfs("755")?;
    top.attach(NEW_ROOT.as_ref())?;
    let mut root = NewRoot { mounted: Vec::new(), covers: Vec::new() };
    for (mount, source) in mounts.into_iter().zip(sources) {
        let added = source.and_then(|source| root.add(mount, source));
        added.with_context(|| format!("cannot give the sandbox {}", mount.path.display()))?;
    }
    fs::create_dir(staged("/proc".as_ref()))?;
    MountTree::new("proc", &[]).and_then(|proc| proc.attach(&staged("/proc".as_ref()))).context(
        "cannot mount /proc for the sandbox (in Docker, add --security-opt systempaths=unconfined)",
    )?;
    env::set_current_dir(NEW_ROOT)?;
    pivot_root(".", ".").context("cannot give the sandbox a root of its own")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    top.make_top_read_only()?;

    system::finish()?;
    fs::create_dir_all(OWN_FOLDER)?;
    let own = MountTree::tmpfs("755")?;
    own.attach(OWN_FOLDER.as_ref())?;
    trust::install(&plan.trust, roots).context("cannot make the sandbox trust the CA")?;
    let covers = Covers::apply(root.covers, protections, &own)?;
    let shown = plan.folder.display();
    env::set_current_dir(&plan.folder).with_context(|| format!("cannot enter {shown}"))?;
    Ok(covers)
}

fn open_source(mount: &Mount) -> io::Result<Option<File>> {
    let source = match &mount.source {
        MountSource::Writable | MountSource::ReadOnly | MountSource::Overlay => &mount.path,
        MountSource::Private(source) => source,
        _ => return Ok(None),
    };
    nofollow::locate(source).map(|source: OwnedFd| Some(source.into()))
}

fn staged(path: &Path) -> PathBuf {
    Path::new(NEW_ROOT).join(path.strip_prefix("/").unwrap_or(path))
}

impl<'a> NewRoot<'a> {
    fn add(&mut self, mount: &'a Mount, source: Option<File>) -> io::Result<()> {
        let target = staged(&mount.path);
        let is_folder =
            source.as_ref().map_or(Ok(true), |it| it.metadata().map(|it| it.is_dir()))?;
        let around = self.mounted.iter().rfind(|other| mount.path.starts_with(&other.path));
        let base = staged(around.map_or(Path::new("/"), |around| &around.path));
        // Nothing is ever created in a folder of the host's.
        if around
            .is_none_or(|it| matches!(it.source, MountSource::Private(_) | MountSource::Memory))
        {
            let entry = || FolderEntry::with_parents(&base, &target);
            match &mount.source {
                MountSource::Hidden => return Ok(()),
                _ if base == target => {}
                MountSource::Link(to) => return entry()?.make_link(to),
                MountSource::Text(text) => return entry()?.write(text.as_bytes()),
                _ if is_folder => entry()?.make_folder()?,
                _ => entry()?.make_file()?,
            }
        } else if nofollow::locate(&target).is_err() {
            return Ok(());
        }
        if matches!(mount.source, MountSource::Hidden | MountSource::Private(_))
            && around.is_some_and(|it| matches!(it.source, MountSource::Writable))
        {
            pin_parents(&base, &target)?;
        }
        let tree = match (&mount.source, source) {
            (MountSource::Hidden, _) => {
                self.covers.push((mount.path.clone(), Cover::Empty));
                return Ok(());
            }
            (MountSource::Text(text), _) => {
                self.covers.push((mount.path.clone(), Cover::Text(text.clone())));
                return Ok(());
            }
            (MountSource::Memory, _) => {
                let is_shared =
                    ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|it| mount.path == Path::new(it));
                MountTree::tmpfs(if is_shared { "1777" } else { "700" })?
            }
            (MountSource::Overlay, Some(source)) if is_folder => {
                // The kernel refuses an overlay of a folder that has mounts below it.
                self.overlay(&source).or_else(|_| MountTree::copy_of(&source)?.read_only())?
            }
            (MountSource::Overlay | MountSource::ReadOnly, Some(source)) => {
                MountTree::copy_of(source)?.read_only()?
            }
            (_, Some(source)) => MountTree::copy_of(source)?,
            (_, None) => return Ok(()),
        };
        tree.attach(&target)?;
        self.mounted.push(mount);
        Ok(())
    }

    fn overlay(&self, lower: &File) -> io::Result<MountTree> {
        let [upper, work] =
            ["upper", "work"].map(|it| format!("{STAGE}/{it}{}", self.mounted.len()));
        fs::create_dir(&upper).and_then(|()| fs::create_dir(&work))?;
        let lower = path_of(lower).display().to_string();
        let options =
            [("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &work), ("userxattr", "")];
        MountTree::new("overlay", &options)
    }
}

/// A mount point cannot be renamed, so the sandbox cannot put a folder of its own in the place of one
/// that holds something hidden.
fn pin_parents(base: &Path, target: &Path) -> io::Result<()> {
    let mut parents =
        target.ancestors().skip(1).take_while(|it| it.starts_with(base) && *it != base);
    parents.try_for_each(|parent| MountTree::copy_at(parent)?.attach(parent))
}
