//! Telling that one of several files has changed.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// What tells one version of some files from the next. A package may replace a file with one that
/// has the same modification time.
#[derive(Clone, PartialEq, Eq)]
pub struct Stamps(Vec<Option<(u64, u64, i64, i64)>>);

impl Stamps {
    pub fn of(paths: &[PathBuf]) -> Self {
        let stamp =
            |file: std::fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        Self(paths.iter().map(|path| path.metadata().ok().map(stamp)).collect())
    }
}
