//! Symlinks that would lead the host's git to a place that is not checked.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::Guard;
use super::scan::Scan;
use crate::sandbox::confine::nofollow::path_of;

/// The folders of a repository in which git opens files for writing, as it does at its top. A bare
/// repository may hold worktrees too.
const WRITTEN_BY_GIT: [&str; 11] = [
    "info",
    "lfs",
    "logs",
    "modules",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "reftable",
    "rr-cache",
    "sequencer",
    "worktrees",
];

impl Guard {
    /// The sandbox's home is in Postern's state, and a repository there can have any config.
    pub(super) fn links_into_state(&self, scan: &Scan) -> Vec<PathBuf> {
        let leads_there = |link: &&PathBuf| {
            let flags = libc::O_PATH | libc::O_DIRECTORY;
            let folder = File::options().read(true).custom_flags(flags).open(link);
            // Unlike `canonicalize`, this takes the same few calls however deep the link is.
            folder.is_ok_and(|folder| {
                path_of(&folder).read_link().map_or(true, |it| it.starts_with(&self.plan.state))
            })
        };
        scan.symlinks.iter().filter(leads_there).cloned().collect()
    }

    pub(super) fn learn_metadata_links(&mut self, scan: &Scan) {
        let held = |(link, _): (&PathBuf, _)| Some((link.clone(), link.read_link().ok()?));
        self.metadata_links = metadata_links(scan).filter_map(held).collect();
    }

    /// git writes through them. With `logs/HEAD`, a commit's subject would be added to `~/.bashrc`.
    pub(super) fn new_metadata_links(&self, scan: &Scan) -> Vec<PathBuf> {
        let is_new = |(link, git_folder): &(&PathBuf, &Path)| match self.metadata_links.get(*link) {
            Some(before) => link.read_link().is_ok_and(|now| now != *before),
            None => {
                let mut steps = link.ancestors().take_while(|it| it.starts_with(git_folder));
                steps.any(|it| self.has_changed(it))
            }
        };
        metadata_links(scan).filter(is_new).map(|(link, _)| link.clone()).collect()
    }
}

/// Each with the repository's metadata folder.
fn metadata_links(scan: &Scan) -> impl Iterator<Item = (&PathBuf, &Path)> {
    scan.symlinks.iter().filter_map(|link| {
        let is_written =
            |it: &&Path| it == link || WRITTEN_BY_GIT.iter().any(|name| it.ends_with(name));
        let mut parents = link.ancestors().filter(is_written).filter_map(Path::parent);
        Some((link, parents.find(|it| scan.git_folders.contains(*it))?))
    })
}
