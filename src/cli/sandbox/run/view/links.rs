//! Resolves the host's paths without following a symlink that a sandbox could have made.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{bail, ensure};

use crate::domain::Time;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// The places that this run or an earlier one could write.
pub struct WritablePlaces {
    record: PathBuf,
    /// Each with the second from which that has been so.
    places: Vec<(i64, PathBuf)>,
}

pub struct ResolvedPath {
    /// It need not exist.
    pub real: PathBuf,
    /// The symlinks on the way, and what each holds.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl WritablePlaces {
    /// The project may have come with its symlinks, so none of them counts, however old.
    pub fn load(record: PathBuf, project: &Path) -> Self {
        let bytes = fs::read(&record).unwrap_or_default();
        let parse = |entry: &[u8]| {
            let (since, path) = entry.split_at(memchr::memchr(b'/', entry)?);
            let path = std::ffi::OsString::from_vec(path.into());
            Some((str::from_utf8(since).ok()?.parse().ok()?, path.into()))
        };
        let mut places: Vec<_> = bytes.split(|&byte| byte == 0).filter_map(parse).collect();
        places.push((i64::MIN, project.into()));
        Self { record, places }
    }

    pub fn remember(&mut self, place: &Path) -> io::Result<()> {
        if self.places.iter().any(|(since, known)| *since != i64::MIN && place.starts_with(known)) {
            return Ok(());
        }
        let now = Time::now().millis() / 1000 - 1;
        self.places.push((now, place.into()));
        let entry = [now.to_string().as_bytes(), place.as_os_str().as_bytes(), &[0]].concat();
        File::options().append(true).create(true).open(&self.record)?.write_all(&entry)
    }

    /// Whether a sandbox may have made or changed what is at this real path.
    pub fn is_suspect(&self, path: &Path) -> bool {
        let mut around = self.places.iter().filter(|(_, place)| path.starts_with(place));
        around.any(|(since, _)| path.symlink_metadata().is_ok_and(|it| it.ctime() >= *since))
    }

    pub fn resolve(&self, path: &Path) -> anyhow::Result<ResolvedPath> {
        let mut resolved = ResolvedPath { real: "/".into(), links: Vec::new() };
        self.follow(&std::path::absolute(path)?, &mut resolved)?;
        Ok(resolved)
    }

    fn follow(&self, path: &Path, so_far: &mut ResolvedPath) -> anyhow::Result<()> {
        for component in path.components() {
            match component {
                Component::ParentDir => drop(so_far.real.pop()),
                Component::CurDir => {}
                _ => so_far.real.push(component),
            }
            let Ok(target) = so_far.real.read_link() else { continue };
            let link = so_far.real.clone();
            if self.is_suspect(&link) {
                bail!(
                    "{link:?} is a symlink to {target:?}, in a place that a sandbox can write. \
                     If that is what you mean, name the target itself"
                );
            }
            ensure!(so_far.links.len() < MAX_LINKS, "the symlinks at {link:?} form a loop");
            so_far.links.push((link, target.clone()));
            so_far.real.pop();
            self.follow(&target, so_far)?;
        }
        Ok(())
    }
}
