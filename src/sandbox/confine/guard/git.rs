//! The parts of a repository that make git run a program: its config, its hooks, and the files that
//! point at another repository's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::fcntl::OFlag;

use super::check::{MAX_DEPTH, Remedy, first_link, has_other_names, is_empty};
use super::git_keys::{has_url, is_harmless, is_merged, may_run_a_program};
use super::hooks::active_hooks;
use super::scan::{Depth, Scan, is_in_git};
use super::{EntryId, Guard, entry_id, real_parent};
use crate::sandbox::confine::covers::Cover;
use crate::sandbox::confine::git_config::{GitConfig, GitSetting};
use crate::sandbox::confine::nofollow::{self, FolderEntry, path_of};
use crate::sandbox::confine::redact::without_secrets;

pub const CONFIGS: [&str; 2] = ["config", "config.worktree"];

type ContentTest = fn(&[u8]) -> bool;

/// The files of an unfinished rebase or cherry-pick, each with whether `--continue` would run a
/// program because of it. git takes a merge strategy with a slash for a path.
const UNFINISHED: [(&str, ContentTest); 3] = [
    ("rebase-merge/git-rebase-todo", has_exec_line),
    ("rebase-merge/strategy", |text| text.contains(&b'/')),
    ("sequencer/opts", |text| text.contains(&b'/')),
];
/// git still reads remotes' URLs from these folders.
pub const OLD_REMOTES: [&str; 2] = ["branches", "remotes"];

/// A repository's config, of which the sandbox has a copy.
pub struct PrivateConfig {
    pub path: PathBuf,
    id: Option<EntryId>,
    real: GitConfig,
    pub copy: GitConfig,
}

/// The content of a file that names a repository's metadata, and where that leads.
#[derive(PartialEq)]
pub struct Pointer(Option<Vec<u8>>, Option<PathBuf>);

impl Pointer {
    fn at(path: &Path) -> Self {
        let target = pointed_at(path).unwrap_or_else(|| path.into());
        Self(nofollow::read(path).ok(), target.canonicalize().ok())
    }
}

/// The path in a `.git`, `commondir` or `gitdir` file.
pub fn pointed_at(file: &Path) -> Option<PathBuf> {
    let content = nofollow::read(file).ok()?;
    let mut text = content.strip_prefix(b"gitdir: ").unwrap_or(&content);
    while let [rest @ .., b'\n' | b'\r'] = text {
        text = rest;
    }
    Some(file.parent()?.join(OsStr::from_bytes(text)))
}

/// The metadata that a worktree's `.git` file names: its own, and what all worktrees share.
///
/// A sandbox can write a `.git` file, but not the metadata of a repository that it has never seen.
/// So that metadata must point back.
pub fn linked_folders(top: &Path) -> Option<(PathBuf, PathBuf)> {
    let (link, real) = (top.join(".git"), |path: PathBuf| path.canonicalize().ok());
    let git_folder = real(pointed_at(&link)?)?;
    let common_folder = match pointed_at(&git_folder.join("commondir")) {
        Some(common) => {
            let common = real(common)?;
            let is_registered = git_folder.parent() == Some(&common.join("worktrees"))
                && real(pointed_at(&git_folder.join("gitdir"))?)? == link;
            is_registered.then_some(common)?
        }
        None => {
            let config = GitConfig::parse_lossy(nofollow::read(&git_folder.join("config")).ok()?);
            let worktree = real(git_folder.join(config.get("core", "worktree")?.text()))?;
            (worktree == top).then(|| git_folder.clone())?
        }
    };
    let is_repository =
        ["HEAD", "objects", "refs"].iter().all(|it| common_folder.join(it).exists());
    is_repository.then_some((git_folder, common_folder))
}

impl Guard {
    pub(super) fn learn_repositories(
        &mut self,
        scan: &Scan,
        covers: &mut BTreeMap<PathBuf, Cover>,
    ) -> anyhow::Result<()> {
        for link in &scan.git_links {
            self.pointers.insert(link.clone(), Pointer::at(link));
            if self.plan.roots.iter().any(|root| link.parent() == Some(root)) {
                covers.insert(link.clone(), Cover::ReadOnly);
            }
        }
        for folder in &scan.git_folders {
            let common = folder.join("commondir");
            if common.symlink_metadata().is_ok() {
                self.pointers.insert(common.clone(), Pointer::at(&common));
                // The sandbox cannot see that worktree, so `git worktree prune` would delete this.
                let worktree = pointed_at(&folder.join("gitdir"));
                if worktree.is_some_and(|it| it.exists() && !self.is_visible_worktree(&it)) {
                    covers.insert(folder.clone(), Cover::ReadOnly);
                }
            }
            for name in OLD_REMOTES.into_iter().chain(["hooks"]) {
                covers.insert(folder.join(name), Cover::ReadOnly);
            }
            self.learn_hooks(folder);
            for path in CONFIGS.map(|name| folder.join(name)) {
                let cover = self.copy_config(&path, covers.len())?;
                covers.insert(path, cover);
            }
        }
        self.protect_hooks(scan, covers);
        covers.retain(|path, _| path.symlink_metadata().is_ok());
        Ok(())
    }

    /// The sandbox gets a copy without secrets. If the real one cannot be edited, nothing is merged back.
    fn copy_config(&mut self, path: &Path, number: usize) -> anyhow::Result<Cover> {
        let Ok(bytes) = nofollow::read(path) else { return Ok(Cover::ReadOnly) };
        let copy = GitConfig::render(&without_secrets(&GitConfig::parse_lossy(bytes.clone())));
        let real = GitConfig::parse(bytes);
        let name = match real {
            Some(_) => self.configs.len().to_string(),
            None => format!("unmerged-{number}"),
        };
        fs::write(path_of(&self.git_configs).join(&name), &copy)?;
        if let Some(real) = real {
            let copy = GitConfig::parse(copy.into()).context("cannot copy git's config")?;
            self.configs.push(PrivateConfig { id: entry_id(path), path: path.into(), real, copy });
        }
        Ok(Cover::GitConfig(name))
    }

    /// `link` is a worktree's `.git`. The run's own worktree may be mounted only in part.
    fn is_visible_worktree(&self, link: &Path) -> bool {
        let link = real_parent(link);
        let top = link.parent().unwrap_or(&link);
        self.is_in_roots(&link) || self.plan.roots.first().is_some_and(|it| it.starts_with(top))
    }

    pub(super) fn find_in_repositories(&self, scan: &Scan, depth: Depth) -> Vec<(PathBuf, Remedy)> {
        let (mut aside, mut found) = (Vec::new(), Vec::new());
        let is_sound = |pointer: &Path| self.is_sound_pointer(pointer, scan, depth);
        aside.extend(scan.git_links.iter().filter(|it| !is_sound(it)).cloned());
        for folder in &scan.git_folders {
            let is_fresh = |path: &PathBuf| self.has_changed(folder) || self.has_changed(path);
            let common = folder.join("commondir");
            if common.symlink_metadata().is_ok() && !is_sound(&common) {
                aside.push(common);
            }
            let hooks = folder.join("hooks");
            if !self.is_known(&hooks) {
                let active =
                    if hooks.is_symlink() { vec![hooks.clone()] } else { active_hooks(&hooks) };
                aside.extend(active.into_iter().filter(|it| is_fresh(&hooks) || is_fresh(it)));
            }
            for path in CONFIGS.map(|name| folder.join(name)).into_iter().filter(is_fresh) {
                found.extend(self.check_config(&path, folder).map(|remedy| (path, remedy)));
            }
            let remotes = OLD_REMOTES.map(|name| folder.join(name)).into_iter();
            aside.extend(
                remotes.filter(|it| !self.is_known(it) && is_fresh(it) && !is_empty(it, MAX_DEPTH)),
            );
            for (name, runs_a_program) in UNFINISHED.iter().filter(|_| depth == Depth::Everything) {
                let file = folder.join(name);
                let is_fresh =
                    file.exists() && file.ancestors().take(2).any(|it| self.has_changed(it));
                if is_fresh && nofollow::read(&file).map_or(true, |it| runs_a_program(&it)) {
                    aside.push(first_link(&file).unwrap_or(file));
                }
            }
        }
        found.extend(aside.into_iter().map(|path| (path, Remedy::MoveAside)));
        found
    }

    /// It is as it was, or leads by no symlink to a repository that the same scan checks.
    fn is_sound_pointer(&self, path: &Path, scan: &Scan, depth: Depth) -> bool {
        let now = Pointer::at(path);
        let is_untouched = || !path.ancestors().take(2).any(|it| self.has_changed(it));
        if self.pointers.get(path).map_or_else(is_untouched, |before| *before == now) {
            // Without its HEAD, a folder is not checked, and still serves as a `commondir`.
            let is_unchecked = |target: &PathBuf| {
                self.is_in_roots(target)
                    && self.has_changed(target)
                    && !scan.git_folders.contains(target)
            };
            return depth != Depth::Everything || !now.1.as_ref().is_some_and(is_unchecked);
        }
        let is_direct =
            pointed_at(path).is_some_and(|it| nofollow::open(&it, OFlag::O_PATH).is_ok());
        now.0.is_some_and(|content| content.is_empty())
            || is_direct && now.1.is_some_and(|target| scan.git_folders.contains(&target))
    }

    fn check_config(&self, path: &Path, folder: &Path) -> Option<Remedy> {
        path.symlink_metadata().ok()?;
        let id = entry_id(path);
        let before = self.configs.iter().find(|it| it.id == id);
        if self.is_known(path) && before.is_none() {
            return None;
        }
        let before = before.filter(|_| self.is_known(path));
        let config = nofollow::read(path).ok().and_then(GitConfig::parse);
        let Some(config) = config.filter(|_| before.is_some() || !has_other_names(path)) else {
            return Some(Remedy::MoveAside);
        };
        let is_dropped = |setting: &&GitSetting| match before {
            // When the host replaces the file, the sandbox can write it until it is covered again.
            Some(before) if before.real.has(setting) || has_url(&before.real, setting) => false,
            Some(_) if is_merged(setting) => !self.is_harmless(setting, folder),
            Some(_) => may_run_a_program(setting) && !self.is_harmless(setting, folder),
            None => !self.is_harmless(setting, folder),
        };
        let dropped: Vec<_> = config.settings().filter(is_dropped).collect();
        let keys = dropped.iter().map(|it| it.key()).collect();
        (!dropped.is_empty()).then(|| Remedy::Rewrite(config.edited(&dropped, &[]), keys))
    }

    pub(super) fn is_harmless(&self, setting: &GitSetting, folder: &Path) -> bool {
        let is_worktree = setting.is("core", "worktree");
        let base = folder.parent().filter(|_| !is_worktree && folder.ends_with(".git"));
        is_harmless(setting, |path| {
            let path = base.unwrap_or(folder).join(path);
            let is_direct = nofollow::open(&path, OFlag::O_PATH).is_ok();
            // A push runs the hooks of a local remote, and the sandbox's home is in Postern's state.
            path.canonicalize().is_ok_and(|real| match is_worktree {
                true => is_direct && self.is_in_roots(&real) && !is_in_git(&real),
                false => is_direct && !real.starts_with(&self.plan.state),
            })
        })
    }
}

fn has_exec_line(steps: &[u8]) -> bool {
    let mut lines = steps.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
    lines.any(|line| line.starts_with(b"x") || line.starts_with(b"exec"))
}

/// The file that git itself holds while it changes a config or an index.
pub struct GitLock(FolderEntry);

impl GitLock {
    pub fn is_held(file: &Path) -> bool {
        file.with_added_extension("lock").symlink_metadata().is_ok()
    }

    pub fn take(file: &Path, wait: Duration) -> io::Result<Self> {
        let (lock, start) = (FolderEntry::at(&file.with_added_extension("lock"))?, Instant::now());
        loop {
            match File::create_new(lock.path()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                outcome => return outcome.map(|_| Self(lock)),
            }
            if start.elapsed() >= wait {
                return Err(io::Error::new(
                    io::ErrorKind::WouldBlock,
                    "its lock file is in the way",
                ));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for GitLock {
    fn drop(&mut self) {
        fs::remove_file(self.0.path()).ok();
    }
}

/// In place, as a rename would take the cover off the file in another run's sandbox.
pub fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::from(nofollow::open(path, OFlag::O_WRONLY | OFlag::O_NONBLOCK)?);
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}
