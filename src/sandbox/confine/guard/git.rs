//! The parts of a repository that make git run a program: its config, its hooks, and the files that
//! point at another repository's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::fcntl::OFlag;

use super::check::{Remedy, has_other_names};
use super::git_keys::{has_url, is_harmless, is_merged, runs_a_program};
use super::hooks::active_hooks;
use super::scan::{Depth, Scan};
use super::{EntryId, Guard, entry_id, real_parent};
use crate::sandbox::confine::covers::Cover;
use crate::sandbox::confine::git_config::{GitConfig, GitSetting};
use crate::sandbox::confine::nofollow::{self, path_of};
use crate::sandbox::confine::redact::without_secrets;

pub const CONFIGS: [&str; 2] = ["config", "config.worktree"];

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
            covers.insert(folder.join("hooks"), Cover::ReadOnly);
            self.learn_hooks(folder);
            for path in CONFIGS.map(|name| folder.join(name)) {
                let Some(real) = nofollow::read(&path).ok().and_then(GitConfig::parse) else {
                    covers.insert(path, Cover::ReadOnly);
                    continue;
                };
                let name = self.configs.len().to_string();
                let copy = GitConfig::render(&without_secrets(&real));
                fs::write(path_of(&self.git_configs).join(&name), &copy)?;
                let copy = GitConfig::parse(copy.into()).context("cannot copy git's config")?;
                covers.insert(path.clone(), Cover::GitConfig(name));
                self.configs.push(PrivateConfig { id: entry_id(&path), path, real, copy });
            }
        }
        self.protect_hooks(scan, covers);
        covers.retain(|path, _| path.symlink_metadata().is_ok());
        Ok(())
    }

    /// `link` is a worktree's `.git`. The run's own worktree may be mounted only in part.
    fn is_visible_worktree(&self, link: &Path) -> bool {
        let link = real_parent(link);
        let top = link.parent().unwrap_or(&link);
        self.is_in_roots(&link) || self.plan.roots.first().is_some_and(|it| it.starts_with(top))
    }

    pub(super) fn find_in_repositories(&self, scan: &Scan, depth: Depth) -> Vec<(PathBuf, Remedy)> {
        let (mut aside, mut found) = (Vec::new(), Vec::new());
        aside.extend(scan.git_links.iter().filter(|it| !self.is_sound_pointer(it, scan)).cloned());
        for folder in &scan.git_folders {
            let is_fresh = |path: &PathBuf| self.has_changed(folder) || self.has_changed(path);
            let common = folder.join("commondir");
            if common.symlink_metadata().is_ok() && !self.is_sound_pointer(&common, scan) {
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
            // `git rebase --continue` would run its `exec` lines.
            let steps = folder.join("rebase-merge/git-rebase-todo");
            let is_fresh = steps.ancestors().take(2).any(|it| self.has_changed(it));
            if depth == Depth::Everything && is_fresh && steps.exists() && runs_commands(&steps) {
                aside.push(super::check::first_link(&steps).unwrap_or(steps));
            }
        }
        found.extend(aside.into_iter().map(|path| (path, Remedy::MoveAside)));
        found
    }

    /// It is as it was, or leads by no symlink to a repository that the same scan checks.
    fn is_sound_pointer(&self, path: &Path, scan: &Scan) -> bool {
        let now = Pointer::at(path);
        let is_untouched = || !path.ancestors().take(2).any(|it| self.has_changed(it));
        if self.pointers.get(path).map_or_else(is_untouched, |before| *before == now) {
            return true;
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
            Some(_) => runs_a_program(setting),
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
                true => is_direct && self.is_in_roots(&real),
                false => is_direct && !real.starts_with(&self.plan.state),
            })
        })
    }
}

fn runs_commands(steps: &Path) -> bool {
    let Ok(steps) = nofollow::read(steps) else { return true };
    let mut lines = steps.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
    lines.any(|line| line.starts_with(b"x") || line.starts_with(b"exec"))
}

/// In place, as a rename would take the cover off the file in another run's sandbox.
pub fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::from(nofollow::open(path, OFlag::O_WRONLY | OFlag::O_NONBLOCK)?);
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}
