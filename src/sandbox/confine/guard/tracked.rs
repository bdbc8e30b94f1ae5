//! Keeps git from committing what the guard did to a tracked file.
//!
//! A file that is moved aside looks deleted, and a read-only one that a checkout could not write
//! looks changed back. With the skip-worktree bit, git takes the index's version for the file's.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::git::{GitLock, pointed_at};
use super::scan::is_in_git;
use super::{Guard, Notice, Stamp};
use crate::sandbox::confine::git_index::GitIndex;
use crate::sandbox::confine::nofollow::{self, FolderEntry};

/// That of about two million files.
const MAX_INDEX: u64 = 256 << 20;

/// A worktree with protected paths, which are relative to its top.
#[derive(Default)]
pub struct TrackedPaths {
    git_folder: PathBuf,
    read_only: HashSet<Vec<u8>>,
    moved: HashSet<Vec<u8>>,
    /// How much of HEAD's reflog has been read, and whether that told of a checkout.
    reflog_read: u64,
    has_checked_out: bool,
    /// Of the index, when it last needed no change.
    settled: Option<Stamp>,
}

impl Guard {
    pub(super) fn track_known(&mut self) {
        for path in Vec::from_iter(self.known.values().map(|it| it.path.clone())) {
            if let Some((worktree, name)) = self.worktree_of(&path) {
                worktree.read_only.insert(name);
            }
        }
    }

    /// Call it before the path is moved aside.
    pub(super) fn track_moved(&mut self, path: &Path) {
        if let Some((worktree, name)) = self.worktree_of(path)
            && worktree.moved.insert(name)
        {
            worktree.settled = None;
        }
    }

    fn worktree_of(&mut self, path: &Path) -> Option<(&mut TrackedPaths, Vec<u8>)> {
        let mut parents = path.ancestors().skip(1).filter(|_| !is_in_git(path));
        let top = parents.find(|it| self.tracked.contains_key(*it) || it.join(".git").exists())?;
        if !self.tracked.contains_key(top) {
            let link = top.join(".git");
            let git_folder = pointed_at(&link).unwrap_or(link).canonicalize().ok();
            let git_folder = git_folder.filter(|it| self.is_in_roots(it))?;
            let reflog_read = git_folder.join("logs/HEAD").metadata().map_or(0, |it| it.len());
            let worktree = TrackedPaths { git_folder, reflog_read, ..TrackedPaths::default() };
            self.tracked.insert(top.into(), worktree);
        }
        let name = path.strip_prefix(top).ok()?.as_os_str().as_bytes();
        Some((self.tracked.get_mut(top)?, name.into()))
    }

    /// Gives the tops of the worktrees where a git that is running may not know of the bits yet.
    pub(super) fn update_indexes(&mut self, is_last: bool) -> Vec<PathBuf> {
        let mut unsettled = Vec::new();
        for (top, worktree) in &mut self.tracked {
            match worktree.update(is_last) {
                Ok(skipped) if skipped.is_empty() => {}
                Ok(skipped) => {
                    unsettled.push(top.clone());
                    for path in skipped.iter().map(|it| top.join(it).display().to_string()) {
                        self.notices.add(Notice::SkippedByGit { path });
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    unsettled.push(top.clone());
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => self.notices.add_failure(
                    top,
                    format!("git may take protected files for deleted or changed, as {error}"),
                ),
            }
        }
        unsettled
    }
}

impl TrackedPaths {
    /// Gives the paths whose bit it has set.
    fn update(&mut self, is_last: bool) -> io::Result<Vec<PathBuf>> {
        self.read_reflog().ok();
        if self.moved.is_empty() && !self.has_checked_out {
            return Ok(Vec::new());
        }
        let path = self.git_folder.join("index");
        // A checkout writes the files first, so they may be missing from the index until it ends.
        if !is_last && GitLock::is_held(&path) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let stamp = Stamp::of(&path.symlink_metadata()?);
        let mut skipped = Vec::new();
        if stamp.is_none() || stamp != self.settled {
            // A lock that is not needed could make the command's git fail.
            if self.edit_index(&path, |index, _| Ok(index.chosen().next().is_some()))? {
                // One that stays at the end was left by a git that was killed with the command.
                let _lock = match is_last {
                    true => GitLock::take(&path, Duration::from_secs(1)).ok(),
                    false => Some(GitLock::take(&path, Duration::ZERO)?),
                };
                skipped = self.edit_index(&path, |index, old| write_index(&path, index, old))?;
            }
        }
        (self.settled, self.has_checked_out) = (stamp, false);
        Ok(skipped)
    }

    fn edit_index<T>(
        &self,
        path: &Path,
        edit: impl FnOnce(&GitIndex<'_>, &File) -> io::Result<T>,
    ) -> io::Result<T> {
        let (file, mut bytes) = (nofollow::open_regular(path, MAX_INDEX)?, Vec::new());
        (&file).take(MAX_INDEX).read_to_end(&mut bytes)?;
        let choose = |path: &[u8], is_unseen: bool| {
            is_below(path, &self.moved)
                || self.has_checked_out && is_unseen && is_below(path, &self.read_only)
        };
        match GitIndex::parse(&bytes, choose) {
            Some(index) if !index.is_split() => edit(&index, &file),
            _ => Err(io::Error::other("its index is split or damaged")),
        }
    }

    /// `git reset` leaves the same entries as a checkout that failed for them, but then the files
    /// hold work that is to be committed again.
    fn read_reflog(&mut self) -> io::Result<()> {
        let mut reflog = nofollow::open_regular(&self.git_folder.join("logs/HEAD"), MAX_INDEX)?;
        let length = reflog.metadata()?.len();
        let start = std::mem::replace(&mut self.reflog_read, length).min(length);
        reflog.seek(SeekFrom::Start(start))?;
        for line in BufReader::new(reflog.take(length - start)).split(b'\n') {
            let line = line?;
            let mut commits = line.split(|byte| *byte == b' ');
            if commits.next() != commits.next()
                && memchr::memmem::find(&line, b"\tcheckout: ").is_some()
            {
                (self.has_checked_out, self.settled) = (true, None);
            }
        }
        Ok(())
    }
}

fn is_below(path: &[u8], folders: &HashSet<Vec<u8>>) -> bool {
    let mut ends = memchr::memchr_iter(b'/', path).chain([path.len()]);
    ends.any(|end| folders.contains(&path[..end]))
}

fn write_index(path: &Path, index: &GitIndex<'_>, old: &File) -> io::Result<Vec<PathBuf>> {
    let (entry, old) = (FolderEntry::at(path)?, old.metadata()?);
    let mut new = tempfile::NamedTempFile::new_in(entry.path().with_file_name(""))?;
    new.write_all(&index.with_chosen_skipped())?;
    new.as_file().set_permissions(old.permissions())?;
    // git distrusts the entries that are as new as the index, and must go on doing so.
    new.as_file().set_modified(old.modified()?)?;
    new.persist(entry.path())?;
    Ok(index.chosen().map(|it| OsStr::from_bytes(it).into()).collect())
}
