//! Resolves the host's paths without following a symlink that a sandbox could have made.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};

use crate::domain::Time;
use crate::files::WritableRecord;
use crate::sandbox::confine::nofollow::ResolvedPath;

/// The places that this run or an earlier one could write.
pub struct WritablePlaces {
    record: WritableRecord,
    /// Each with the second from which that has been so.
    places: Vec<(i64, PathBuf)>,
}

impl WritablePlaces {
    /// The project may have come with its symlinks, so none of them counts, however old.
    pub fn load(record: WritableRecord, project: &Path) -> Self {
        let mut places = record.read();
        places.push((i64::MIN, project.into()));
        Self { record, places }
    }

    pub fn remember(&mut self, place: &Path) -> io::Result<()> {
        if self.places.iter().any(|(since, known)| *since != i64::MIN && place.starts_with(known)) {
            return Ok(());
        }
        let now = Time::now().millis() / 1000 - 1;
        self.places.push((now, place.into()));
        self.record.add(now, place)
    }

    /// Whether a sandbox may have made or changed what is at this real path.
    pub fn is_suspect(&self, path: &Path) -> bool {
        let mut around = self.places.iter().filter(|(_, place)| path.starts_with(place));
        around.any(|(since, _)| path.symlink_metadata().is_ok_and(|it| it.ctime() >= *since))
    }

    pub fn resolve(&self, path: &Path) -> anyhow::Result<ResolvedPath> {
        let resolved = ResolvedPath::of(&std::path::absolute(path)?);
        if let Some((link, target)) = resolved.links.iter().find(|(it, _)| self.is_suspect(it)) {
            bail!(
                "{link:?} is a symlink to {target:?}, in a place that a sandbox can write. \
                 If that is what you mean, name the target itself"
            );
        }
        ensure!(!resolved.is_loop(), "the symlinks on the way to {path:?} form a loop");
        Ok(resolved)
    }
}
