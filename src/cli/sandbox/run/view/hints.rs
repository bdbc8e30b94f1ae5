//! Points the user at the flag for a path that the command missed, and says what became of its commits.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{UserSettings, View};
use crate::sandbox::confine::MountSource;

const MAX_PATHS: usize = 5;

/// Made before the run, and read after it.
pub struct FileHints {
    /// Paths in the command's words that the host has and the sandbox does not.
    absent: BTreeSet<PathBuf>,
    /// The sandbox's stand-ins for the home folder and the project's other parents, by real path.
    stand_ins: Vec<(PathBuf, PathBuf)>,
    /// What they held at the start, or is mounted in them.
    expected: BTreeSet<PathBuf>,
    /// Where signing is on: the log that grows with each commit, and when it last did.
    reflog: Option<(PathBuf, Option<SystemTime>)>,
}

impl View {
    pub fn hints(&self, command: &[OsString], settings: &UserSettings) -> FileHints {
        let text = Vec::from_iter(command.iter().map(|word| word.to_string_lossy())).join(" ");
        let words = text.split(|c: char| c.is_whitespace() || "\"'=;<>|&(),".contains(c));
        let paths = words.filter_map(|word| {
            match word.strip_prefix("~/").or(word.strip_prefix("$HOME/")) {
                Some(rest) => Some(self.home.join(rest)),
                None => (word.starts_with('/') || word.starts_with("../"))
                    .then(|| self.project.join(word)),
            }
        });
        let is_absent = |real: &PathBuf| {
            let is_own = ["/dev", "/proc"].iter().any(|it| real.starts_with(it))
                || real == Path::new("/var/tmp");
            let holds_a_mount = self.mounts.iter().any(|it| it.path.starts_with(real));
            !self.is_visible(real)
                && !self.is_hidden(real)
                && !is_own
                && !holds_a_mount
                && real.components().count() > 2
                && !settings.files.iter().any(|it| it.real == *real)
        };
        let absent = paths.filter_map(|it| it.canonicalize().ok()).filter(is_absent).collect();

        let parents: BTreeSet<_> = self.project.ancestors().skip(1).chain([&*self.home]).collect();
        let stand_in = |real: &Path| Some((real.to_owned(), self.private_path(real)?.1));
        let stand_ins: Vec<_> = parents.into_iter().filter_map(stand_in).collect();
        let mounted = self.mounts.iter().filter(|it| !matches!(it.source, MountSource::Hidden));
        let mounted = mounted.map(|it| &it.path).chain(settings.files.iter().map(|it| &it.real));
        let mut expected: BTreeSet<_> =
            mounted.flat_map(|it| it.ancestors()).map(Into::into).collect();
        expected.extend(entries(&stand_ins));

        let git_folder =
            self.repository.as_ref().map_or(self.project.join(".git"), |it| it.git_folder.clone());
        let reflog = settings
            .signs
            .then(|| git_folder.join("logs/HEAD"))
            .map(|it| (it.clone(), modified(&it)));
        FileHints { absent, stand_ins, expected, reflog }
    }
}

impl FileHints {
    pub fn notes(&self, has_failed: bool) -> Vec<String> {
        let listed = |paths: Vec<&PathBuf>| {
            Vec::from_iter(paths.iter().take(MAX_PATHS).map(|path| format!("{path:?}"))).join(", ")
        };
        let mut notes = Vec::new();
        if self.reflog.as_ref().is_some_and(|(path, before)| modified(path) != *before) {
            notes.push(
                "Commits made in this run are unsigned: the signing key stays outside.".into(),
            );
        }
        let written: Vec<_> =
            entries(&self.stand_ins).filter(|it| !self.expected.contains(it)).collect();
        if !written.is_empty() {
            notes.push(format!(
                "Written to the sandbox's own home, not to yours (--write PATH changes that): {}",
                listed(written.iter().collect())
            ));
        }
        if !self.absent.is_empty() {
            notes.push(format!(
                "Absent in the sandbox (add --read PATH or --write PATH): {}",
                listed(self.absent.iter().collect())
            ));
        } else if has_failed {
            notes
                .push("If a path was absent or read-only, add --read PATH or --write PATH.".into());
        }
        notes
    }
}

/// By real path. Tools keep their own state under names that start with a dot, and Go under `go`.
fn entries(stand_ins: &[(PathBuf, PathBuf)]) -> impl Iterator<Item = PathBuf> {
    stand_ins.iter().flat_map(|(real, private)| {
        let is_direct =
            crate::sandbox::confine::nofollow::locate(private).is_ok() && !private.is_symlink();
        let entries = is_direct.then(|| fs::read_dir(private).ok()).flatten().into_iter().flatten();
        let names = entries.flatten().map(|entry| entry.file_name());
        names
            .filter(|it| !it.as_encoded_bytes().starts_with(b".") && it != "go")
            .map(|it| real.join(it))
    })
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().ok()?.modified().ok()
}
