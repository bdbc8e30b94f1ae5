//! Keeps a run from adopting what an earlier one planted, if that one's monitor was killed or the
//! machine stopped before the last scan.

use std::fs::{self, File};
use std::mem::{replace, take};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};

use super::scan::Depth;
use super::{Guard, GuardPlan, tree};

const MAX_LISTED: usize = 50;

/// A folder in Postern's state, locked for as long as its monitor lives. It holds a symlink to each
/// of the run's roots: unlike a file's content, those survive a power cut without a slow `fsync`.
pub struct UncheckedMarker {
    path: PathBuf,
    _lock: File,
}

impl UncheckedMarker {
    pub fn create(plan: &GuardPlan) -> anyhow::Result<Self> {
        let path = markers(plan).join(hex::encode(crate::domain::random_bytes::<8>()));
        let create = || {
            crate::tls::create_private_dir(&path)?;
            let lock = File::open(&path)?;
            lock.lock()?;
            for (number, root) in plan.roots.iter().enumerate() {
                std::os::unix::fs::symlink(root, path.join(number.to_string()))?;
            }
            std::io::Result::Ok(lock)
        };
        let lock = create().context("cannot write to Postern's state folder")?;
        Ok(Self { path, _lock: lock })
    }

    pub fn remove(self) {
        fs::remove_dir_all(&self.path).ok();
    }
}

fn markers(plan: &GuardPlan) -> PathBuf {
    Path::new(&plan.state).join("unchecked")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
}

impl Guard {
    /// Refuses rather than moves them, as the user may have made these paths in the meantime.
    pub(super) fn check_unchecked_runs(&mut self) -> anyhow::Result<()> {
        let is_below =
            |path: &PathBuf, roots: &[PathBuf]| roots.iter().any(|it| path.starts_with(it));
        for marker in entries(&markers(&self.plan)) {
            let roots: Vec<_> = entries(&marker).filter_map(|it| it.read_link().ok()).collect();
            let overlaps = roots.iter().any(|it| is_below(it, &self.plan.roots))
                || self.plan.roots.iter().any(|it| is_below(it, &roots));
            let file =
                File::open(&marker).ok().filter(|it| overlaps && it.try_lock_shared().is_ok());
            // A monitor that has just finished has removed its marker.
            let Some(Ok(started)) = file.map(|_| marker.metadata()?.modified()) else { continue };
            let mut paths = self.changed_since(started);
            paths.retain(|it| is_below(it, &roots));
            let listed: String =
                paths.iter().take(MAX_LISTED).map(|it| format!("  {it:?}\n")).collect();
            ensure!(
                paths.is_empty(),
                "an earlier run ended before its files were checked. The host would obey these, \
                 which have changed since it started ({} in all):\n{listed}\
                 Remove any that is not yours. To keep the rest, delete the folder {marker:?}",
                paths.len()
            );
            if roots.iter().all(|it| is_below(it, &self.plan.roots)) {
                fs::remove_dir_all(&marker).ok();
            }
        }
        Ok(())
    }

    /// What a scan finds if it trusts only what is older than `time`.
    fn changed_since(&mut self, time: SystemTime) -> Vec<PathBuf> {
        let started = replace(&mut self.started, time);
        let learned = (take(&mut self.known), take(&mut self.pointers), take(&mut self.configs));
        let scan = self.scanner.scan(Depth::Everything);
        let found = self.find(&scan, Depth::Everything).into_keys();
        let paths = found.filter(|path| tree(path).any(|(it, _)| self.has_changed(&it))).collect();
        self.started = started;
        (self.known, self.pointers, self.configs) = learned;
        paths
    }
}
