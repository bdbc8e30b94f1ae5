//! Where git finds each worktree's hooks, and the included configs that can say so.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::git::{CONFIGS, pointed_at};
use super::scan::Scan;
use super::{Guard, file_id, real_parent, tree};
use crate::sandbox::confine::covers::Cover;
use crate::sandbox::confine::git_config::GitConfig;
use crate::sandbox::confine::nofollow::{self, ResolvedPath};

/// A hook that one of these tools has installed runs what its file says.
const HOOK_MANAGERS: [&str; 5] =
    [".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook-local.yml", "prek.toml"];

/// A repository's, as they were at the start.
#[derive(Default)]
pub struct HookSettings {
    /// Every `core.hooksPath`, as the condition of an include may come to hold.
    paths: Vec<PathBuf>,
    has_hooks: bool,
}

struct Worktree<'a> {
    top: &'a Path,
    /// Its own metadata, and last the repository's.
    git_folders: Vec<PathBuf>,
}

impl Guard {
    pub(super) fn learn_hooks(&mut self, git_folder: &Path) {
        let has_hooks = !active_hooks(&git_folder.join("hooks")).is_empty();
        let (mut paths, mut seen) = (Vec::new(), HashSet::new());
        let mut pending = CONFIGS.map(|name| git_folder.join(name)).to_vec();
        while let Some(file) = pending.pop() {
            let text = file.canonicalize().and_then(|it| nofollow::read(&it));
            let config = text.map(GitConfig::parse_lossy).unwrap_or_default();
            for setting in config.settings().filter(|it| !it.text().is_empty()) {
                let named = match setting.text().strip_prefix("~/") {
                    Some(rest) => Path::new(&self.plan.home).join(rest),
                    None => setting.text().into(),
                };
                if setting.is("core", "hookspath") {
                    paths.push(named);
                } else if setting.is("include", "path") || setting.is("includeif", "path") {
                    let included = file.with_file_name("").join(named);
                    self.plan.protected.extend(ways_to(&included));
                    let included = real_parent(&included);
                    pending.extend(seen.insert(included.clone()).then_some(included));
                }
            }
        }
        self.hooks.extend(file_id(git_folder).map(|id| (id, HookSettings { paths, has_hooks })));
    }

    pub(super) fn protect_hooks(&mut self, scan: &Scan, covers: &mut BTreeMap<PathBuf, Cover>) {
        for worktree in worktrees(scan) {
            for folder in self.hook_folders(&worktree).iter().map(|it| real_parent(it)) {
                let id = worktree.git_folders.last().and_then(|it| file_id(it));
                if let Some(settings) = id.and_then(|id| self.hooks.get_mut(&id)) {
                    settings.has_hooks |= !active_hooks(&folder).is_empty();
                }
                if is_of_husky(&folder) {
                    covers.insert(folder, Cover::Scratch);
                }
            }
        }
        let files: Vec<_> = worktrees(scan).flat_map(|it| self.hook_files(&it)).collect();
        self.plan.protected.extend(files);
    }

    /// Also of the worktrees and repositories that have appeared since the start.
    pub(super) fn changed_hook_files(&self, scan: &Scan) -> Vec<PathBuf> {
        let mut changed = Vec::new();
        for worktree in worktrees(scan) {
            let has_changed = |path: &PathBuf| {
                let mut parents = path.ancestors().take_while(|it| it.starts_with(worktree.top));
                self.has_changed(worktree.top)
                    || parents.any(|it| self.has_changed(it))
                    || tree(path).any(|(it, _)| self.has_changed(&it))
            };
            let files = self.hook_files(&worktree).into_iter();
            changed.extend(
                files.filter(|it| self.watches(it) && !self.is_known(it) && has_changed(it)),
            );
        }
        // husky's folder goes with the scripts around it.
        let is_inside = |path: &&PathBuf| changed.iter().any(|it| path.parent() == Some(it));
        changed.iter().filter(|it| !is_inside(it)).cloned().collect()
    }

    fn hook_settings(&self, worktree: &Worktree<'_>) -> Vec<&HookSettings> {
        worktree.git_folders.iter().filter_map(|it| self.hooks.get(&file_id(it)?)).collect()
    }

    fn hook_folders(&self, worktree: &Worktree<'_>) -> Vec<PathBuf> {
        let own = self.hook_settings(worktree).into_iter().flat_map(|it| &it.paths);
        let of_user = self.plan.hooks_path.iter().filter(|it| !it.is_empty()).map(Path::new);
        own.map(PathBuf::as_path).chain(of_user).map(|it| worktree.top.join(it)).collect()
    }

    fn hook_files(&self, worktree: &Worktree<'_>) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if self.hook_settings(worktree).iter().any(|it| it.has_hooks) {
            files.extend(HOOK_MANAGERS.map(|name| worktree.top.join(name)));
        }
        for folder in self.hook_folders(worktree) {
            let scripts = folder.parent().filter(|_| is_of_husky(&folder));
            files.extend(scripts.into_iter().chain([&*folder]).flat_map(ways_to));
        }
        files
    }
}

fn worktrees(scan: &Scan) -> impl Iterator<Item = Worktree<'_>> {
    let folders = scan.git_folders.iter().filter(|it| it.ends_with(".git"));
    scan.git_links.iter().chain(folders).filter_map(|link| {
        let own = pointed_at(link).unwrap_or_else(|| link.clone()).canonicalize().ok()?;
        let common = pointed_at(&own.join("commondir"));
        Some(Worktree {
            top: link.parent()?,
            git_folders: [own].into_iter().chain(common).collect(),
        })
    })
}

fn ways_to(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    ResolvedPath::of(path).into_steps()
}

/// husky writes this folder again at each `npm install`, and runs the scripts beside it.
fn is_of_husky(hooks: &Path) -> bool {
    hooks.ends_with("_")
}

pub fn active_hooks(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    // git runs no hook that has an extension, such as its own samples.
    entries.filter(|path| path.extension().is_none()).collect()
}
