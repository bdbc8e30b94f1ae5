//! Finds the paths that a program on the host obeys merely because they are there.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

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
    ".mise.local.toml",
    ".mise.toml",
    ".nvim.lua",
    ".nvimrc",
    ".opencode",
    ".vscode",
    ".windsurf",
    ".zed",
    "mise.local.toml",
    "mise.toml",
    "opencode.json",
    "opencode.jsonc",
    "postern.toml",
];

/// Installed and built files. Packages ship editors' settings by accident and nobody works in these
/// folders, so only repositories count there.
const DEPENDENCIES: [&str; 3] = ["node_modules", "site-packages", "target"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    WithoutDependencies,
    Everything,
}

#[derive(Default)]
pub struct Scan {
    pub protected: Vec<PathBuf>,
    /// Each folder that git would take for a repository's metadata, whatever its name.
    pub git_folders: Vec<PathBuf>,
    /// Each `.git` that is a file or a symlink.
    pub git_links: Vec<PathBuf>,
}

impl Scan {
    pub fn of(roots: &[PathBuf], skipped: &[PathBuf], depth: Depth) -> Self {
        let mut scan = Self::default();
        // Each with whether the names in `PROTECTED` count there.
        let mut pending: Vec<_> = roots.iter().map(|it| (it.clone(), !is_in_git(it))).collect();
        while let Some((folder, has_settings)) = pending.pop() {
            let Ok(entries) = fs::read_dir(&folder) else { continue };
            let folder_name = folder.file_name().unwrap_or_default();
            let [mut head, mut objects, mut refs, mut common] = [false; 4];
            for entry in entries.flatten() {
                let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
                // Some file systems ignore case.
                let is = |wanted: &str| name.eq_ignore_ascii_case(wanted);
                head |= is("HEAD");
                objects |= is("objects");
                refs |= is("refs");
                common |= is("commondir");
                if has_settings && is_protected(folder_name, &name, kind.is_symlink()) {
                    scan.protected.push(entry.path());
                } else if !kind.is_dir() {
                    scan.git_links.extend(is(".git").then(|| entry.path()));
                } else {
                    let is_dependency = DEPENDENCIES.iter().any(|it| name == *it);
                    let is_bulk = is_dependency || folder_name == ".git" && is("objects");
                    if (depth == Depth::Everything || !is_bulk) && !skipped.contains(&entry.path())
                    {
                        pending.push((entry.path(), has_settings && !is_dependency && !is(".git")));
                    }
                }
            }
            if head && (common || objects && refs) || folder_name.eq_ignore_ascii_case(".git") {
                scan.git_folders.push(folder);
            }
        }
        scan
    }
}

fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

fn is_protected(folder: &OsStr, name: &OsStr, is_symlink: bool) -> bool {
    // Most names are passed over at their first byte.
    let could_be = name.as_encoded_bytes().first().is_some_and(|it| b".mMoOpP".contains(it));
    if !could_be && !folder.as_encoded_bytes().starts_with(b".") {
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
