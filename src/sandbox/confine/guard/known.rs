//! The protected paths that existed at the start, which are read-only and so need no scan.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::git::{CONFIGS, OLD_REMOTES};
use super::scan::Scan;
use super::{Guard, entry_id, tree};
use crate::sandbox::confine::covers::Cover;

pub struct KnownPath {
    pub path: PathBuf,
    /// An inode's number is used again at once, so its time of birth is kept too.
    inode: Option<(u64, Option<SystemTime>)>,
}

impl KnownPath {
    pub fn at(path: &Path) -> Self {
        let inode = path.symlink_metadata().ok().map(|it| (it.ino(), it.created().ok()));
        Self { path: path.into(), inode }
    }
}

impl Guard {
    /// A cover is on one name, and a file can be written through any of its names.
    pub(super) fn protect_hard_links(&mut self, covers: &mut BTreeMap<PathBuf, Cover>) {
        let files = self.known.values().flat_map(|it| tree(&it.path)).map(|(_, found)| found);
        let linked = files.filter(|it| it.is_file() && it.nlink() > 1);
        let linked: HashSet<_> = linked.map(|it| (it.dev(), it.ino())).collect();
        if linked.is_empty() {
            return;
        }
        for (path, found) in self.plan.roots.iter().flat_map(|root| tree(root)) {
            if linked.contains(&(found.dev(), found.ino()))
                && !path.ancestors().any(|it| covers.contains_key(it))
            {
                covers.insert(path, Cover::ReadOnly);
            }
        }
    }

    /// Once the host has removed a path, whatever takes its name is new.
    pub(super) fn forget_removed(&mut self, scan: &Scan) {
        let missing = self.known.iter().filter(|(id, known)| {
            entry_id(&known.path).as_ref() != Some(id) && !self.has_original(&known.path)
        });
        let mut missing: HashSet<_> = missing.map(|(id, _)| id.clone()).collect();
        if missing.is_empty() {
            return;
        }
        // It may have moved with its folder.
        let of_git = scan.git_folders.iter().flat_map(|folder| {
            CONFIGS.iter().chain(&OLD_REMOTES).chain(&["hooks"]).map(|name| folder.join(name))
        });
        for id in of_git.chain(scan.protected.iter().cloned()).filter_map(|it| entry_id(&it)) {
            missing.remove(&id);
        }
        self.known.retain(|id, _| !missing.contains(id));
    }

    /// Between two scans, a save by the host's editor looks the same as a removal by the host that
    /// the command was quick to follow with a file of its own.
    pub(super) fn report_replaced(&mut self) {
        let is_replaced = |known: &&KnownPath| {
            self.is_known(&known.path)
                && KnownPath::at(&known.path).inode != known.inode
                && !self.has_original(&known.path)
                && self.configs.iter().all(|it| it.path != known.path)
        };
        let replaced = self.known.values().filter(is_replaced).map(|it| it.path.clone());
        for path in Vec::from_iter(replaced) {
            let why = "it was replaced during the run, and the command could write it for a moment";
            self.notices.add_failure(&path, why);
        }
    }
}
