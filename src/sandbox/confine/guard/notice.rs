//! What the user is told of the guard's work.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A command can cause any number of one kind, which must not crowd out the others.
const MAX_OF_A_KIND: usize = 200;

/// Something that was done to the host's files, which the user should know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Notice {
    MovedAside {
        path: String,
        to: String,
    },
    /// A tracked file that was given the skip-worktree bit.
    SkippedByGit {
        path: String,
    },
    /// Git's settings that did not reach the host, or were taken out again.
    SettingsDropped {
        path: String,
        keys: Vec<String>,
        /// A copy of the file as it was, if they were taken out of the host's.
        saved: Option<String>,
    },
    RemoteChanged {
        path: String,
        key: String,
        url: String,
    },
    RemoteRemoved {
        path: String,
        key: String,
        url: String,
    },
    Failed {
        path: String,
        error: String,
    },
    /// Stands for the notices of one kind beyond [`MAX_OF_A_KIND`].
    Omitted {
        of: String,
        count: u64,
    },
}

/// The command chose the names, so they are escaped.
impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MovedAside { path, to } => {
                write!(f, "Moved aside, as the host would obey it: {path:?}, now {to:?}")
            }
            Self::SkippedByGit { path } => write!(
                f,
                "git now skips {path:?}, so no commit deletes or reverts it. To take git's version: \
                 git update-index --no-skip-worktree PATH && git restore PATH"
            ),
            Self::SettingsDropped { path, keys, saved } => {
                write!(f, "Git settings that were not kept in {path:?}: {:?}", keys.join(" "))?;
                saved.iter().try_for_each(|it| write!(f, ". If they are yours, see {it:?}"))
            }
            Self::RemoteChanged { path, key, url } => {
                write!(f, "{key:?} is now {url:?} in {path:?}")
            }
            Self::RemoteRemoved { path, key, url } => {
                write!(f, "{key:?} is no longer {url:?} in {path:?}")
            }
            Self::Omitted { of, count } => write!(f, "And {count} more {of}"),
            Self::Failed { path, error } => write!(f, "Check {path:?} before you use it: {error}"),
        }
    }
}

/// By kind, each with the number that did not fit.
#[derive(Default)]
pub struct Notices(BTreeMap<&'static str, (Vec<Notice>, u64)>);

impl Notices {
    pub fn add(&mut self, notice: Notice) {
        let kind = match notice {
            Notice::MovedAside { .. } => "paths were moved aside",
            Notice::SkippedByGit { .. } => "paths are skipped by git: see `git ls-files -t`",
            Notice::SettingsDropped { .. } => "git configs lost settings",
            Notice::RemoteChanged { .. } => "URLs of remotes were set: see `git remote -v`",
            Notice::RemoteRemoved { .. } => "URLs of remotes were removed",
            Notice::Failed { .. } | Notice::Omitted { .. } => "paths could not be made safe",
        };
        let (kept, omitted) = self.0.entry(kind).or_default();
        // Each scan meets the same failure again.
        if !kept.contains(&notice) {
            match kept.len() < MAX_OF_A_KIND {
                true => kept.push(notice),
                false => *omitted += 1,
            }
        }
    }

    pub fn add_failure(&mut self, path: &Path, error: impl fmt::Display) {
        self.add(Notice::Failed { path: path.display().to_string(), error: error.to_string() });
    }

    pub fn into_list(self) -> Vec<Notice> {
        let of_kind = |(of, (kept, count)): (&str, (Vec<Notice>, u64))| {
            kept.into_iter().chain((count > 0).then(|| Notice::Omitted { of: of.into(), count }))
        };
        self.0.into_iter().flat_map(of_kind).collect()
    }
}
