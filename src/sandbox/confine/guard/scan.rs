//! Finds the paths that a program on the host obeys merely because they are there.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, FileType};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::statfs;

use super::{GuardPlan, Stamp};
use crate::sandbox::confine::nofollow::{self, give_owner_access, path_of};

/// At any depth. Editors, shells' hooks, agents and Postern run or grant what these say.
const PROTECTED: &[&str] = &[
    ".aider.conf.yml",
    ".claude/agents",
    ".claude/commands",
    ".claude/hooks",
    ".claude/plugins",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".claude/skills",
    ".codex",
    ".cursor",
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals-2.el",
    ".dir-locals.el",
    ".envrc",
    ".exrc",
    ".gemini",
    ".github/copilot",
    ".github/hooks",
    ".github/mcp.json",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".mcp.json",
    ".mise",
    ".mise.local.toml",
    ".mise.toml",
    ".nvim.lua",
    ".nvimrc",
    ".opencode",
    ".vimrc",
    ".vscode",
    ".windsurf",
    ".zed",
    "mise.local.toml",
    "mise.toml",
    "mise/conf.d",
    "mise/config.toml",
    "opencode.json",
    "opencode.jsonc",
    "postern.toml",
];

/// Installed and built files. Packages ship editors' settings by accident and nobody works in these
/// folders, so only repositories count there.
const DEPENDENCIES: [&str; 3] = ["node_modules", "site-packages", "target"];

/// The names by which a repository is known.
const OF_GIT: [&str; 5] = [".git", "HEAD", "commondir", "objects", "refs"];

/// In bytes. What is below a longer path might be past the kernel's limit, and so go unseen.
const MAX_PATH: usize = 3000;

/// On these, a folder's ctime changes with each entry. Shared and FUSE folders make no such promise.
const LOCAL_FILE_SYSTEMS: [statfs::FsType; 6] = [
    statfs::BTRFS_SUPER_MAGIC,
    statfs::EXT4_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    // XFS, for which nix has no name on musl.
    statfs::FsType(0x5846_5342),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    WithoutDependencies,
    Everything,
}

#[derive(Default)]
pub struct Scan {
    pub protected: Vec<PathBuf>,
    /// Each folder that git would take for a repository's metadata, whatever its name.
    pub git_folders: BTreeSet<PathBuf>,
    /// Each `.git` that is a file or a symlink.
    pub git_links: Vec<PathBuf>,
    pub symlinks: Vec<PathBuf>,
}

/// Lists a folder again only if it has changed.
pub struct Scanner {
    roots: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    listings: HashMap<OsString, Listing>,
    /// By device.
    is_local: HashMap<u64, bool>,
}

/// A folder's entries, less the plain files of no interest.
struct Listing {
    stamp: Option<Stamp>,
    entries: Vec<(OsString, FileType)>,
}

impl Scanner {
    pub fn new(plan: &GuardPlan) -> Self {
        let (roots, hidden) = (plan.roots.clone(), plan.hidden.clone());
        Self { roots, hidden, listings: HashMap::new(), is_local: HashMap::new() }
    }

    pub fn scan(&mut self, depth: Depth) -> Scan {
        let (mut scan, mut earlier) = (Scan::default(), std::mem::take(&mut self.listings));
        // Each with whether the names in `PROTECTED` count there.
        let mut pending: Vec<_> =
            self.roots.iter().map(|it| (it.clone(), !is_in_git(it))).collect();
        while let Some((folder, has_settings)) = pending.pop() {
            if folder.as_os_str().len() > MAX_PATH {
                scan.protected.push(folder);
                continue;
            }
            let Ok(listing) = self.list(&folder, earlier.remove(folder.as_os_str())) else {
                continue;
            };
            let folder_name = folder.file_name().unwrap_or_default();
            for (name, kind) in &listing.entries {
                // Some file systems ignore case.
                let (is, path) = (|wanted| name.eq_ignore_ascii_case(wanted), folder.join(name));
                if has_settings && is_protected(folder_name, name, kind.is_symlink()) {
                    scan.protected.push(path);
                } else if kind.is_dir() {
                    let is_dependency = DEPENDENCIES.iter().any(|it| name == *it);
                    let is_bulk = is_dependency || folder_name == ".git" && is("objects");
                    if (depth == Depth::Everything || !is_bulk) && !self.hidden.contains(&path) {
                        pending.push((path, has_settings && !is_dependency && !is(".git")));
                    }
                } else if is(".git") {
                    scan.git_links.push(path);
                } else if kind.is_symlink() {
                    scan.symlinks.push(path);
                }
            }
            let has = |wanted| listing.entries.iter().any(|it| it.0.eq_ignore_ascii_case(wanted));
            if has("HEAD") && (has("commondir") || has("objects") && has("refs"))
                || folder_name.eq_ignore_ascii_case(".git")
            {
                scan.git_folders.insert(folder.clone());
            }
            self.listings.insert(folder.into(), listing);
        }
        scan
    }

    fn list(&mut self, folder: &Path, earlier: Option<Listing>) -> io::Result<Listing> {
        let stamp_now = || Stamp::of(&folder.symlink_metadata().ok()?);
        if let Some(earlier) = earlier.filter(|it| it.stamp.is_some() && it.stamp == stamp_now()) {
            return Ok(earlier);
        }
        // The stamp and the entries must be of one folder, though the command may swap its parents.
        let handle = File::from(nofollow::open(folder, OFlag::O_PATH | OFlag::O_DIRECTORY)?);
        let found = handle.metadata()?;
        let is_local = self.is_local.entry(found.dev()).or_insert_with(|| {
            statfs::fstatfs(&handle)
                .is_ok_and(|it| LOCAL_FILE_SYSTEMS.contains(&it.filesystem_type()))
        });
        let stamp = Stamp::of(&found).filter(|_| *is_local);
        let read = || fs::read_dir(path_of(&handle));
        let entries = read().or_else(|_| give_owner_access(folder).and_then(|()| read()))?;
        let folder_name = folder.file_name().unwrap_or_default();
        let entries = entries.flatten().filter_map(|entry| {
            let (name, kind) = (entry.file_name(), entry.file_type().ok()?);
            let matters = kind.is_dir()
                || kind.is_symlink()
                || is_protected(folder_name, &name, false)
                || OF_GIT.iter().any(|it| name.eq_ignore_ascii_case(it));
            matters.then_some((name, kind))
        });
        Ok(Listing { stamp, entries: entries.collect() })
    }
}

pub fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

fn is_protected(folder: &OsStr, name: &OsStr, is_symlink: bool) -> bool {
    // Most names are passed over at their first byte.
    let could_be = name.as_encoded_bytes().first().is_some_and(|it| b".mMoOpP".contains(it));
    if !could_be
        && !folder.as_encoded_bytes().starts_with(b".")
        && !folder.eq_ignore_ascii_case("mise")
    {
        return false;
    }
    PROTECTED.iter().any(|pattern| match pattern.split_once('/') {
        None => name.eq_ignore_ascii_case(pattern),
        Some((parent, child)) => {
            folder.eq_ignore_ascii_case(parent) && name.eq_ignore_ascii_case(child)
                || is_symlink && name.eq_ignore_ascii_case(parent)
        }
    })
}
