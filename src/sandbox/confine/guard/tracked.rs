//! Keeps git from committing what the guard did to a tracked file.
//!
//! A file that is moved aside looks deleted, and a read-only one that a checkout could not write
//! looks changed back. With the skip-worktree bit, git takes the index's version for the file's.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::git::{GitLock, linked_folders};
use super::scan::is_in_git;
use super::{Guard, Notice, Stamp};
use crate::sandbox::confine::git_config::GitConfig;
use crate::sandbox::confine::git_index::{GitIndex, IndexedFile};
use crate::sandbox::confine::nofollow::{self, FolderEntry};

/// That of about two million files.
const MAX_INDEX: u64 = 256 << 20;
/// The most indexes that are held open from the start. The others are read at once.
const MAX_HELD: usize = 200;
/// After these, a scan and the last scan start on no further index.
const MAX_TIME: Duration = Duration::from_secs(1);
const MAX_TIME_AT_END: Duration = Duration::from_secs(10);

/// A worktree with protected paths, which are relative to its top.
#[derive(Default)]
pub struct TrackedPaths {
    git_folder: PathBuf,
    common_folder: PathBuf,
    read_only: Subtrees,
    moved: Subtrees,
    /// The index as of the start or the last reset, if it has yet to be read into `versions`. git
    /// never writes one in place, so this keeps its content.
    old_index: Option<File>,
    /// Of the read-only files in that index. `None` if it could not be read.
    versions: Option<HashMap<Vec<u8>, Vec<u8>>>,
    /// How much of HEAD's reflog has been read, and what that told of since the last update.
    reflog_read: u64,
    has_checked_out: bool,
    has_reset: bool,
    /// Of the index, when it last needed no change or could be given none.
    settled: Option<Stamp>,
}

impl Guard {
    pub(super) fn track_known(&mut self) {
        for path in Vec::from_iter(self.known.values().map(|it| it.path.clone())) {
            if let Some((worktree, name)) = self.worktree_of(&path) {
                worktree.read_only.insert(&name);
            }
        }
        for (number, worktree) in self.tracked.values_mut().enumerate() {
            worktree.settled = worktree.hold_index();
            if number >= MAX_HELD {
                worktree.read_old_index();
            }
        }
    }

    /// Call it before the path is moved aside.
    pub(super) fn track_moved(&mut self, path: &Path) {
        if let Some((worktree, name)) = self.worktree_of(path)
            && worktree.moved.insert(&name)
        {
            worktree.settled = None;
        }
    }

    fn worktree_of(&mut self, path: &Path) -> Option<(&mut TrackedPaths, Vec<u8>)> {
        let mut parents = path.ancestors().skip(1).filter(|_| !is_in_git(path));
        let top = parents.find(|it| self.tracked.contains_key(*it) || it.join(".git").exists())?;
        if !self.tracked.contains_key(top) {
            let (git_folder, common_folder) = self.folders_of(top)?;
            let reflog_read = git_folder.join("logs/HEAD").metadata().map_or(0, |it| it.len());
            let worktree =
                TrackedPaths { git_folder, common_folder, reflog_read, ..TrackedPaths::default() };
            self.tracked.insert(top.into(), worktree);
        }
        let name = path.strip_prefix(top).ok()?.as_os_str().as_bytes();
        Some((self.tracked.get_mut(top)?, name.into()))
    }

    /// The command must not steer a write into an index that is another worktree's, or read-only.
    fn folders_of(&self, top: &Path) -> Option<(PathBuf, PathBuf)> {
        let own = top.join(".git");
        let (git_folder, common_folder) = match own.is_dir() {
            true => (own.canonicalize().ok().filter(|it| *it == own)?, own),
            false => linked_folders(top)?,
        };
        let is_protected = git_folder.ancestors().any(|it| self.watches(it) && self.is_known(it));
        (self.is_in_roots(&git_folder) && !is_protected).then_some((git_folder, common_folder))
    }

    /// Gives the tops of the worktrees where a git that is running may not know of the bits yet.
    pub(super) fn update_indexes(&mut self, is_last: bool) -> Vec<PathBuf> {
        let mut unsettled = Vec::new();
        let deadline = Instant::now() + if is_last { MAX_TIME_AT_END } else { MAX_TIME };
        for (top, worktree) in &mut self.tracked {
            let mut skipped = Vec::new();
            let outcome = worktree.update(is_last, deadline, &mut skipped);
            let failure = outcome.as_ref().err().map(io::Error::kind);
            if !skipped.is_empty() || failure == Some(io::ErrorKind::WouldBlock) {
                unsettled.push(top.clone());
            }
            for path in skipped.iter().map(|it| top.join(it).display().to_string()) {
                self.notices.add(Notice::SkippedByGit { path });
            }
            let Err(error) = outcome else { continue };
            match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::NotFound => {}
                io::ErrorKind::TimedOut if !is_last => {}
                _ => self.notices.add_failure(
                    top,
                    format!("git may take protected files for deleted or changed, as {error}"),
                ),
            }
        }
        unsettled
    }
}

impl TrackedPaths {
    /// Puts in `skipped` the paths whose bit it has set, which it may do and still fail for others.
    fn update(
        &mut self,
        is_last: bool,
        deadline: Instant,
        skipped: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let path = self.git_folder.join("index");
        let has_reflog = self.read_reflog(deadline).is_ok();
        let may_be_stale = !self.read_only.0.is_empty() && (self.has_checked_out || !has_reflog);
        if may_be_stale || !self.moved.0.is_empty() {
            // A checkout writes the files first, so they may be missing from the index until it ends.
            if !is_last && GitLock::is_held(&path) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let stamp = Stamp::of(&path.symlink_metadata()?);
            if stamp.is_none() || stamp != self.settled {
                if Instant::now() > deadline {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                let obstacle = may_be_stale.then(|| self.obstacle(has_reflog)).flatten();
                let outcome = self.set_bits(is_last, may_be_stale, obstacle, skipped);
                if !outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock) {
                    self.settled = stamp;
                    self.forget_reflog();
                }
                return outcome;
            }
        }
        self.forget_reflog();
        Ok(())
    }

    fn set_bits(
        &self,
        is_last: bool,
        may_be_stale: bool,
        obstacle: Option<&str>,
        skipped: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let path = self.git_folder.join("index");
        let open = || nofollow::open_regular(&path, MAX_INDEX);
        let has_any = |index: &GitIndex<'_>| Ok(index.chosen().next().is_some());
        let is_stale = |file: &IndexedFile<'_>| may_be_stale && self.is_stale(file);
        let choose = |file: &IndexedFile<'_>| {
            self.moved.contains(file.path) || obstacle.is_none() && is_stale(file)
        };
        // A lock that is not needed could make the command's git fail.
        if with_index(&open()?, choose, has_any)? {
            // One that stays at the end was left by a git that was killed with the command.
            let _lock = match is_last {
                true => GitLock::take(&path, Duration::from_secs(1)).ok(),
                false => Some(GitLock::take(&path, Duration::ZERO)?),
            };
            let old = open()?;
            *skipped = with_index(&old, choose, |index| write_index(&path, index, &old))?;
        }
        match obstacle {
            Some(why) if with_index(&open()?, is_stale, has_any)? => Err(io::Error::other(why)),
            _ => Ok(()),
        }
    }

    /// Whether git has taken another version of a read-only file, and has not written it.
    fn is_stale(&self, file: &IndexedFile<'_>) -> bool {
        let old = || self.versions.as_ref()?.get(file.path);
        file.is_unseen
            && self.read_only.contains(file.path)
            && old() != Some(&file.version.concat())
    }

    /// Why no read-only file can be given the bit.
    fn obstacle(&mut self, has_reflog: bool) -> Option<&'static str> {
        self.read_old_index();
        let configs = [self.git_folder.join("config.worktree"), self.common_folder.join("config")];
        let is_sparse = configs.iter().find_map(|path| {
            let config = GitConfig::parse_lossy(nofollow::read(path).ok()?);
            Some(config.get("core", "sparsecheckout")?.is_true())
        });
        if is_sparse == Some(true) {
            // git would clear the bit of a file that is present.
            Some("it is a sparse checkout")
        } else if !has_reflog || self.has_reset {
            Some("a checkout could not be told from a reset")
        } else {
            self.versions.is_none().then_some("its earlier index could not be read")
        }
    }

    fn hold_index(&mut self) -> Option<Stamp> {
        let index = nofollow::open_regular(&self.git_folder.join("index"), MAX_INDEX);
        let is_absent = index.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
        (self.old_index, self.versions) = (index.ok(), is_absent.then(HashMap::new));
        Stamp::of(&self.old_index.as_ref()?.metadata().ok()?)
    }

    fn read_old_index(&mut self) {
        let Some(old) = self.old_index.take() else { return };
        let versions = |index: &GitIndex<'_>| {
            Ok(index.chosen().map(|it| (it.path.to_vec(), it.version.concat())).collect())
        };
        self.versions = with_index(&old, |it| self.read_only.contains(it.path), versions).ok();
    }

    /// `git reset` leaves the same entries as a checkout that failed for them, but then the files
    /// hold work that is to be committed again.
    fn read_reflog(&mut self, deadline: Instant) -> io::Result<()> {
        let mut reflog = nofollow::open_regular(&self.git_folder.join("logs/HEAD"), MAX_INDEX)?;
        let length = reflog.metadata()?.len();
        self.reflog_read = self.reflog_read.min(length);
        reflog.seek(SeekFrom::Start(self.reflog_read))?;
        let lines = BufReader::new(reflog.take(length - self.reflog_read)).split(b'\n');
        for line in lines.take_while(|_| Instant::now() <= deadline) {
            let line = line?;
            self.reflog_read += line.len() as u64 + 1;
            let mut commits = line.split(|byte| *byte == b' ');
            let has_moved = commits.next() != commits.next();
            let says = |what: &[u8]| has_moved && memchr::memmem::find(&line, what).is_some();
            self.has_reset |= says(b"\treset: ");
            if says(b"\tcheckout: ") {
                (self.has_checked_out, self.settled) = (true, None);
            }
        }
        Ok(())
    }

    /// A later checkout must not be blamed for what a reset has changed.
    fn forget_reflog(&mut self) {
        if self.has_reset && !self.read_only.0.is_empty() {
            self.hold_index();
        }
        (self.has_checked_out, self.has_reset) = (false, false);
    }
}

/// Paths with all that is below them. Each ends in a slash and none starts with another, so only the
/// nearest in order can hold a given path, however deep that is.
#[derive(Default)]
struct Subtrees(BTreeSet<Vec<u8>>);

impl Subtrees {
    fn contains(&self, path: &[u8]) -> bool {
        let path = [path, b"/"].concat();
        let mut before = self.0.range::<[u8], _>((Bound::Unbounded, Bound::Included(&*path)));
        before.next_back().is_some_and(|it| path.starts_with(it))
    }

    /// Whether it is new.
    fn insert(&mut self, path: &[u8]) -> bool {
        if self.contains(path) {
            return false;
        }
        let path = [path, b"/"].concat();
        let below = self.0.range(path.clone()..).take_while(|it| it.starts_with(&path));
        for it in Vec::from_iter(below.cloned()) {
            self.0.remove(&it);
        }
        self.0.insert(path)
    }
}

fn with_index<T>(
    file: &File,
    choose: impl Fn(&IndexedFile<'_>) -> bool,
    then: impl FnOnce(&GitIndex<'_>) -> io::Result<T>,
) -> io::Result<T> {
    let mut bytes = Vec::new();
    file.take(MAX_INDEX).read_to_end(&mut bytes)?;
    match GitIndex::parse(&bytes, choose) {
        Some(index) if !index.is_split() => then(&index),
        _ => Err(io::Error::other("its index is split, damaged or too large")),
    }
}

fn write_index(path: &Path, index: &GitIndex<'_>, old: &File) -> io::Result<Vec<PathBuf>> {
    let (entry, old) = (FolderEntry::at(path)?, old.metadata()?);
    let mut new = tempfile::NamedTempFile::new_in(entry.path().with_file_name(""))?;
    new.write_all(&index.with_chosen_skipped())?;
    new.as_file().set_permissions(old.permissions())?;
    // git distrusts the entries that are as new as the index, and must go on doing so.
    new.as_file().set_modified(old.modified()?)?;
    new.persist(entry.path())?;
    Ok(index.chosen().map(|it| OsStr::from_bytes(it.path).into()).collect())
}
