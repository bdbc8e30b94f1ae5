//! Looks for protected paths that have appeared, and moves them out of the project.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::scan::{Depth, Scan, is_in_git};
use super::{Guard, Notice};
use crate::sandbox::confine::nofollow::{self, FolderEntry, unused};

/// The deepest that a protected folder is compared with another.
pub(super) const MAX_DEPTH: u32 = 16;

/// After this, a path no longer waits for git to let go of its index.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub(super) enum Remedy {
    MoveAside,
    /// Replaces a git config with this text, which lacks these keys.
    Rewrite(String, Vec<String>),
}

impl Guard {
    /// One look while the command runs.
    pub fn check(&mut self) {
        self.restore_originals();
        let found = self.look(Depth::WithoutDependencies);
        let before = std::mem::take(&mut self.suspects);
        let now = Instant::now();
        let first_seen = |path: &Path| before.get(path).copied().unwrap_or(now);
        self.suspects = found.keys().map(|path| (path.clone(), first_seen(path))).collect();
        // git writes a new repository in several steps, so one sighting is too few.
        let due: Vec<_> = found.into_iter().filter(|it| before.contains_key(&it.0)).collect();
        due.iter().for_each(|(path, _)| self.track_moved(path));
        let unsettled = self.update_indexes(false);
        for (path, remedy) in due {
            let must_wait = !is_in_git(&path) && unsettled.iter().any(|top| path.starts_with(top));
            if !must_wait || first_seen(&path).elapsed() >= MAX_WAIT {
                self.suspects.remove(&path);
                self.apply(&path, &remedy);
            }
        }
    }

    /// Call it once every process of the sandbox has ended.
    pub fn finish(mut self) -> Vec<Notice> {
        self.restore_originals();
        // What is moved aside may be what another path relied on to be harmless.
        for _ in 0..MAX_DEPTH {
            let found = self.look(Depth::Everything);
            found.keys().for_each(|path| self.track_moved(path));
            let outcomes = found.iter().map(|(path, remedy)| self.apply(path, remedy));
            if outcomes.filter(|has_worked| *has_worked).count() == 0 {
                break;
            }
        }
        self.update_indexes(true);
        self.report_replaced();
        self.merge_configs();
        if let Some(marker) = self.marker {
            marker.remove();
        }
        self.notices.into_list()
    }

    fn look(&mut self, depth: Depth) -> BTreeMap<PathBuf, Remedy> {
        let scan = self.scanner.scan(depth);
        self.forget_removed(&scan);
        self.find(&scan, depth)
    }

    pub(super) fn find(&self, scan: &Scan, depth: Depth) -> BTreeMap<PathBuf, Remedy> {
        let listed = self.plan.protected.iter().map(|it| first_link(it).unwrap_or(it.clone()));
        let appeared: HashSet<PathBuf> = listed
            .chain(scan.protected.iter().cloned())
            .chain(self.changed_hook_files(scan))
            .chain(self.links_into_state(scan))
            .chain(self.new_metadata_links(scan))
            .collect();
        let is_new = |path: &PathBuf| {
            !self.is_known(path) && !is_empty(path, MAX_DEPTH) && !self.is_copy_of_known(path)
        };
        let mut found: BTreeMap<_, _> =
            appeared.into_iter().filter(is_new).map(|path| (path, Remedy::MoveAside)).collect();
        found.extend(self.find_in_repositories(scan, depth));
        found.retain(|path, _| self.watches(path));
        found
    }

    /// A new worktree or clone checks out the settings that the project already has.
    fn is_copy_of_known(&self, path: &Path) -> bool {
        self.known.values().map(|it| &it.path).any(|known| {
            let mut below = self.plan.roots.iter().filter_map(|it| known.strip_prefix(it).ok());
            below.any(|name| path.ends_with(name))
                && path != known
                && self.is_known(known)
                && is_part_of(path, known, MAX_DEPTH)
        })
    }

    fn apply(&mut self, path: &Path, remedy: &Remedy) -> bool {
        let outcome = self.try_apply(path, remedy).or_else(|error| {
            if error.kind() != io::ErrorKind::PermissionDenied {
                return Err(error);
            }
            path.ancestors().take(2).for_each(|it| drop(nofollow::give_owner_access(it)));
            self.try_apply(path, remedy)
        });
        let has_worked = outcome.is_ok();
        match outcome {
            Ok(notice) => self.notices.add(notice),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.notices.add_failure(path, error),
        }
        has_worked
    }

    fn try_apply(&self, path: &Path, remedy: &Remedy) -> io::Result<Notice> {
        let shown = path.display().to_string();
        let Remedy::Rewrite(text, keys) = remedy else {
            let to = self.move_aside(path)?.display().to_string();
            return Ok(Notice::MovedAside { path: shown, to });
        };
        // The user may have set them. Without a copy, they must still go.
        let saved = self.copy_aside(path).ok().map(|it| it.display().to_string());
        super::git::overwrite(path, text)?;
        Ok(Notice::SettingsDropped { path: shown, keys: keys.clone(), saved })
    }

    fn copy_aside(&self, path: &Path) -> io::Result<PathBuf> {
        let folder = Path::new(&self.plan.aside);
        crate::tls::create_private_dir(folder)?;
        let to = unused(&folder.join(path.file_name().unwrap_or_default()));
        fs::write(&to, nofollow::read(path)?)?;
        Ok(to)
    }

    pub(super) fn move_aside(&self, path: &Path) -> io::Result<PathBuf> {
        let entry = FolderEntry::at(path)?;
        let (folder, name) = (Path::new(&self.plan.aside), path.file_name().unwrap_or_default());
        let to = unused(&folder.join(name));
        let moved = crate::tls::create_private_dir(folder).and_then(|()| {
            fs::rename(entry.path(), &to).or_else(|_| {
                copy_tree(path, &to, MAX_DEPTH)?;
                fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()))
            })
        });
        if moved.is_ok() {
            return Ok(to);
        }
        // Under another name it is harmless too. A hook is known by its whole name.
        let beside = unused(&entry.path().with_added_extension("postern-aside"));
        fs::rename(entry.path(), &beside)?;
        Ok(path.with_file_name(beside.file_name().unwrap_or_default()))
    }
}

/// The outermost symlink on the way to a path, which may be the path itself.
pub(super) fn first_link(path: &Path) -> Option<PathBuf> {
    path.ancestors().filter(|it| it.is_symlink()).last().map(Into::into)
}

/// What a file holds now says nothing, if a later run can write it through a hard link.
pub(super) fn has_other_names(file: &Path) -> bool {
    file.symlink_metadata().is_ok_and(|it| it.nlink() > 1)
}

/// Absent too. Agents' own sandboxes make empty files and folders to mount over.
pub(super) fn is_empty(path: &Path, depth: u32) -> bool {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() && depth > 0 => fs::read_dir(path)
            .is_ok_and(|entries| entries.flatten().all(|it| is_empty(&it.path(), depth - 1))),
        Ok(found) => found.is_file() && found.len() == 0 && !has_other_names(path),
        Err(error) => error.kind() != io::ErrorKind::InvalidFilename,
    }
}

/// Whether every file at or below `part` has an equal at the same place in `whole`.
fn is_part_of(part: &Path, whole: &Path, depth: u32) -> bool {
    if depth > 0 && part.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        let has_equal =
            |it: fs::DirEntry| is_part_of(&it.path(), &whole.join(it.file_name()), depth - 1);
        return fs::read_dir(part).is_ok_and(|entries| entries.flatten().all(has_equal));
    }
    !has_other_names(part)
        && matches!((nofollow::read(part), nofollow::read(whole)), (Ok(one), Ok(other)) if one == other)
}

/// For a project that is on another file system than Postern's state.
fn copy_tree(from: &Path, to: &Path, depth: u32) -> io::Result<()> {
    if let Ok(target) = from.read_link() {
        return std::os::unix::fs::symlink(target, to);
    }
    if depth == 0 || !from.is_dir() {
        return fs::write(to, nofollow::read(from)?);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name), depth - 1)
    })
}
