//! The git repository that the project is in.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::View;
use super::known::search_path;
use crate::sandbox::confine::git_config::GitConfig;
use crate::sandbox::confine::{linked_folders, nofollow};

pub struct Repository {
    /// The top of the worktree.
    pub top: PathBuf,
    /// The worktree's own metadata, and the folder that holds the objects and refs.
    pub git_folder: PathBuf,
    pub common_folder: PathBuf,
}

impl Repository {
    /// A repository in the home folder, as of dotfiles, is no project's. The error is a `.git` file
    /// that is not followed.
    pub fn around(project: &Path, home: &Path) -> Result<Option<Self>, PathBuf> {
        let is_own = |it: std::fs::Metadata| it.uid() == nix::unistd::geteuid().as_raw();
        let mut folders =
            project.ancestors().take_while(|it| *it == project || !home.starts_with(it));
        let Some(top) = folders.find(|it| it.join(".git").symlink_metadata().is_ok()) else {
            return Ok(None);
        };
        let link = top.join(".git");
        if top != project && !link.symlink_metadata().is_ok_and(is_own) {
            return Ok(None);
        }
        if link.is_dir() && !link.is_symlink() {
            return Ok(Some(Self {
                top: top.into(),
                git_folder: link.clone(),
                common_folder: link,
            }));
        }
        let (git_folder, common_folder) = linked_folders(top).ok_or(link)?;
        Ok(Some(Self { top: top.into(), git_folder, common_folder }))
    }

    pub fn config(&self) -> GitConfig {
        let bytes = nofollow::read(&self.common_folder.join("config"));
        bytes.map(GitConfig::parse_lossy).unwrap_or_default()
    }
}

impl View {
    /// Whether git would commit the file: it is tracked, or not ignored.
    pub(super) fn git_sees(&self, path: &Path) -> bool {
        self.ask_git(&["check-ignore", "--quiet"], path) == Some(false)
    }

    pub(super) fn git_tracks(&self, path: &Path) -> bool {
        self.ask_git(&["--literal-pathspecs", "ls-files", "--error-unmatch"], path) == Some(true)
    }

    /// `None` outside a repository, or without git. Neither question runs a hook or a filter.
    fn ask_git(&self, arguments: &[&str], path: &Path) -> Option<bool> {
        let repository = self.repository.as_ref().filter(|it| path.starts_with(&it.top))?;
        let programs =
            search_path().into_iter().filter_map(|it| self.places.resolve(&it.join("git")).ok());
        let git =
            programs.map(|it| it.real).find(|it| it.is_file() && !self.places.is_suspect(it))?;
        let mut git = Command::new(git);
        git.args(["-c", "core.fsmonitor=false"]).args(arguments).arg("--").arg(path);
        git.current_dir(&repository.top)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        git.status().ok()?.code().filter(|code| *code < 2).map(|code| code == 0)
    }
}
