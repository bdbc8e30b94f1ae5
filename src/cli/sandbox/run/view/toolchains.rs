//! The user's programs that are outside the system's folders: those on `PATH`, and those of known
//! version managers.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::View;
use super::known::{KNOWN, expand, search_path};
use crate::config::Agent;
use crate::sandbox::confine::{Mount, MountSource};

/// A folder that has one of these is an installation as a whole: conda's, a venv, a JDK or Go.
const MARKS_OF_A_PREFIX: [&str; 4] = ["conda-meta", "pyvenv.cfg", "lib/modules", "pkg/tool"];
/// What programs need from beside their `bin`. The rest may be anything, such as `~/.cargo`'s logins.
const BESIDE_BIN: [&str; 5] = ["include", "lib", "lib64", "libexec", "share"];

impl View {
    pub(super) fn add_toolchains(&mut self) {
        let of_agents = Agent::all().iter().flat_map(|agent| &agent.files.shown);
        let known =
            KNOWN.toolchains.iter().chain(of_agents).filter_map(|it| expand(it, &self.home));
        let mut wanted: BTreeSet<PathBuf> = known.filter(|it| it.exists()).collect();
        for folder in search_path().into_iter().filter(|it| it.is_dir()) {
            let Some(real) = self.link_to(&folder) else { continue };
            // /usr/local/bin often has links into a home folder, and /usr/bin is too large to read.
            if real.starts_with("/usr/local") || !self.is_visible(&real) && self.may_show(&real) {
                let entries = fs::read_dir(&real).into_iter().flatten().flatten();
                for link in entries.filter(|it| it.file_type().is_ok_and(|it| it.is_symlink())) {
                    wanted.extend(self.parts_of_program(&link.path()));
                }
            }
            wanted.extend(self.parts_around(&real));
            wanted.insert(real);
        }
        self.show(wanted);
    }

    /// The command itself, where it is given as a path.
    pub fn add_program(&mut self, program: &OsStr) {
        if program.as_encoded_bytes().contains(&b'/') {
            let parts = self.parts_of_program(program.as_ref());
            self.show(parts);
        }
    }

    pub(super) fn show(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let paths = paths.into_iter().filter(|it| it.exists());
        // In this order a folder comes before what is in it.
        let real: BTreeSet<_> = paths.filter_map(|path| self.link_to(&path)).collect();
        for real in real {
            if !self.is_visible(&real) && self.may_show(&real) {
                self.mounts.push(Mount::new(real, MountSource::Overlay));
            }
        }
    }

    /// A variable may name a folder that holds far more than a toolchain.
    fn may_show(&self, real: &Path) -> bool {
        let shared =
            [".cache", ".config", ".local/share", ".local/state"].map(|it| self.home.join(it));
        let shared = shared.map(|it| it.canonicalize().unwrap_or(it));
        let own = self.mounts.iter().filter(|it| {
            matches!(
                it.source,
                MountSource::Private(_) | MountSource::Memory | MountSource::Writable
            )
        });
        let system = ["/dev/shm", "/proc", "/run/user", "/tmp", "/var/tmp"].map(PathBuf::from);
        let mut wider = own.map(|it| &it.path).chain(&shared).chain(&system);
        !wider.any(|it| it.starts_with(real)) && !self.is_hidden(real) && !real.starts_with("/proc")
    }

    fn parts_of_program(&mut self, path: &Path) -> Vec<PathBuf> {
        let is_program = |it: fs::Metadata| it.is_file() && it.permissions().mode() & 0o111 != 0;
        let real = path.metadata().is_ok_and(is_program).then(|| self.link_to(path)).flatten();
        let Some(real) = real.filter(|it| !self.is_visible(it)) else { return Vec::new() };
        let mut parts = real.parent().map(|it| self.parts_around(it)).unwrap_or_default();
        parts.push(real);
        parts
    }

    /// What the programs in a folder need of the installation that they are part of.
    fn parts_around(&self, folder: &Path) -> Vec<PathBuf> {
        if let Some(modules) = folder.ancestors().filter(|it| it.ends_with("node_modules")).last() {
            return vec![modules.into()];
        }
        let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| folder.ends_with(name));
        let prefix = folder.parent().filter(|it| is_bin && !self.home.starts_with(it));
        let Some(prefix) = prefix else { return Vec::new() };
        if MARKS_OF_A_PREFIX.iter().any(|mark| prefix.join(mark).exists()) {
            return vec![prefix.into()];
        }
        BESIDE_BIN.iter().map(|name| prefix.join(name)).chain([folder.into()]).collect()
    }
}
