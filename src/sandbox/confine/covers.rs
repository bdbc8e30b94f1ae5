//! Mounts over the host's own files, which hide them or make them read-only.
//!
//! When the host replaces such a file, the kernel drops the mount. So this watches for that, and
//! mounts it again.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::files::OWN_FOLDER;
use super::guard::Protections;
use super::mounts::MountTree;
use super::nofollow;

pub enum Cover {
    /// What the sandbox writes to a folder that is hidden so ends with it. A file is read-only.
    Empty,
    Text(String),
    ReadOnly,
    /// A folder that starts as a copy, in memory.
    Scratch,
    /// A symlink to a private copy of git's config. git writes its config by renaming a new file over
    /// the old, which a mount point forbids, but it first follows a symlink.
    GitConfig(String),
}

pub struct Covers {
    changes: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// For each covered path, the file that is mounted over it, if it needs one.
    covered: HashMap<PathBuf, (Cover, PathBuf)>,
}

impl Covers {
    /// `own` is the mount at [`OWN_FOLDER`], which this makes read-only.
    pub fn apply(
        hidden: Vec<(PathBuf, Cover)>,
        protections: Protections,
        own: &MountTree,
    ) -> anyhow::Result<Self> {
        let Protections { roots, covers, git_configs } = protections;
        let [sources, git, pins] =
            ["covers", "git", "pins"].map(|it| Path::new(OWN_FOLDER).join(it));
        [&sources, &git, &pins].into_iter().try_for_each(fs::create_dir)?;
        git_configs.attach(&git)?;
        pin_parents(&roots, covers.iter().map(|(path, _)| &**path), &pins)
            .context("cannot keep the parents of protected paths in place")?;

        let changes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot watch the protected files: raise fs.inotify.max_user_instances")?;
        let mut this = Self { changes, folders: HashMap::new(), covered: HashMap::new() };
        for (number, (path, cover)) in covers.into_iter().chain(hidden).enumerate() {
            let source = sources.join(number.to_string());
            write_source(&source, &path, &cover, &git)?;
            // The system's own files are not worth the time that a watch takes to close.
            if !path.starts_with("/etc") || matches!(cover, Cover::Empty) {
                this.watch(&path)?;
            }
            mount(&path, &cover, &source)
                .with_context(|| format!("cannot protect {}", path.display()))?;
            this.covered.insert(path, (cover, source));
        }
        own.make_top_read_only()?;
        Ok(this)
    }

    fn watch(&mut self, path: &Path) -> anyhow::Result<()> {
        let folder = path.parent().unwrap_or(path);
        match self.changes.add_watch(folder, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO)
        {
            Ok(watch) => drop(self.folders.insert(watch, folder.into())),
            Err(Errno::EACCES | Errno::ENOENT) => {}
            Err(error) => return Err(error).context("raise fs.inotify.max_user_watches"),
        }
        Ok(())
    }

    pub fn renew(&self) -> anyhow::Result<()> {
        while let Ok(events) = self.changes.read_events() {
            let mut replaced = Vec::new();
            for event in events {
                match self.folders.get(&event.wd).zip(event.name) {
                    Some((folder, name)) => {
                        replaced.extend(self.covered.get_key_value(&folder.join(name)));
                    }
                    None if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => {
                        replaced.extend(&self.covered);
                    }
                    None => {}
                }
            }
            for (path, (cover, source)) in replaced {
                mount(path, cover, source)
                    .with_context(|| format!("cannot protect {} again", path.display()))?;
            }
        }
        Ok(())
    }
}

impl AsFd for Covers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

fn write_source(source: &Path, path: &Path, cover: &Cover, git: &Path) -> io::Result<()> {
    let text = match cover {
        Cover::Empty if path.extension().is_some_and(|it| it == "json") => "{}\n",
        Cover::Empty => "",
        Cover::Text(text) => text,
        Cover::ReadOnly | Cover::Scratch => return Ok(()),
        Cover::GitConfig(name) => {
            // Relative, as bubblewrap resolves it from outside the root that it is making.
            let up: PathBuf = path.ancestors().skip(2).map(|_| "..").collect();
            return symlink(up.join(git.strip_prefix("/").unwrap_or(git)).join(name), source);
        }
    };
    fs::write(source, text)?;
    fs::set_permissions(source, Permissions::from_mode(0o644))
}

/// A path that has gone needs no cover.
fn mount(path: &Path, cover: &Cover, source: &Path) -> io::Result<()> {
    let tree = || match cover {
        Cover::Empty if path.symlink_metadata()?.is_dir() => MountTree::tmpfs("700"),
        Cover::ReadOnly => MountTree::copy_at(path)?.read_only(),
        Cover::Scratch => scratch_copy(path),
        _ => MountTree::copy_at(source)?.read_only(),
    };
    match tree().and_then(|tree| tree.attach(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn scratch_copy(folder: &Path) -> io::Result<MountTree> {
    let tree = MountTree::tmpfs("755")?;
    for entry in fs::read_dir(folder)?.flatten() {
        if let Ok(content) = nofollow::read(&entry.path()) {
            let copy = nofollow::path_of(&tree).join(entry.file_name());
            fs::write(&copy, content)?;
            fs::set_permissions(copy, entry.metadata()?.permissions())?;
        }
    }
    Ok(tree)
}

/// The kernel will not rename a folder that is a mount point anywhere in the namespace. Making it one
/// in a second, buried mount of the project leaves renames into and out of the folder working.
fn pin_parents<'a>(
    roots: &[PathBuf],
    paths: impl Iterator<Item = &'a Path>,
    pins: &Path,
) -> io::Result<()> {
    let parents: BTreeSet<&Path> = paths.flat_map(|path| path.ancestors().skip(1)).collect();
    let empty = pins.with_file_name("empty");
    fs::create_dir(&empty)?;
    let bury = |path: &Path| MountTree::copy_at(&empty)?.read_only()?.attach(path);
    for (number, root) in roots.iter().enumerate() {
        let below = parents.iter().rev().filter_map(|parent| parent.strip_prefix(root).ok());
        let below: Vec<_> = below.filter(|it| !it.as_os_str().is_empty()).collect();
        if below.is_empty() {
            continue;
        }
        let second = pins.join(number.to_string());
        fs::create_dir(&second)?;
        MountTree::copy_at(root)?.read_only()?.attach(&second)?;
        for parent in below.into_iter().map(|it| second.join(it)).filter(|it| it.is_dir()) {
            bury(&parent)?;
        }
        bury(&second)?;
    }
    Ok(())
}
