//! What stays hidden inside the folders that are shown: Postern's own files, sockets, and `--hide`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::{View, is_stream};
use crate::cli::sandbox::run::environment::{Mask, masked};
use crate::cli::sandbox::run::secrets::Secrets;
use crate::cli::user_files::UserFiles;
use crate::config::RunFlags;
use crate::sandbox::confine::nofollow::{self, FolderEntry};
use crate::sandbox::confine::{Mount, MountSource, real_parent};

/// Where people write their keys down in a project.
const KEY_FILES: [&str; 4] = [".env", ".env.local", ".envrc", ".claude/settings.local.json"];

impl View {
    pub(super) fn choose_hidden(
        &mut self,
        flags: &RunFlags,
        secrets: &Secrets,
        user: &UserFiles,
    ) -> anyhow::Result<()> {
        let find = |path: &PathBuf| {
            fs::canonicalize(path).with_context(|| format!("cannot find {}", path.display()))
        };
        self.revealed = flags.reveal.iter().map(find).collect::<Result<_, _>>()?;
        self.hidden = flags.hide.iter().map(find).collect::<Result<_, _>>()?;
        self.must_hide = self.hidden.clone();
        for path in &secrets.in_use {
            self.must_hide.push(self.real_path(path)?);
        }
        let own = [&user.state, &user.config_folder].into_iter().chain(&secrets.paths);
        self.hidden.extend(own.filter_map(|path| find(path).ok()).filter(|it| !is_stream(it)));
        Ok(())
    }

    /// What is absent cannot be mounted over, and the sandbox must not be the one to make this.
    pub fn keep_config_folder(&mut self, user: &UserFiles) -> anyhow::Result<()> {
        let folder = real_parent(&user.config_folder);
        if self.is_writable(&folder) && !folder.exists() {
            fs::create_dir_all(&folder)?;
            self.hidden.push(folder);
        }
        Ok(())
    }

    /// Opens the audit log, and hides it. It is written through this handle, and never by its path.
    pub fn open_log(&mut self, path: &Path) -> anyhow::Result<File> {
        let real = self.real_path(path)?;
        let open = || {
            let mut options = File::options();
            // Read access lets a named pipe open before it has a reader.
            options.read(true).append(true).mode(0o600);
            if is_stream(&real) {
                return options.open(&real);
            }
            real.parent().map_or(Ok(()), crate::tls::create_private_dir)?;
            options.create(true).custom_flags(libc::O_NOFOLLOW).open(FolderEntry::at(&real)?.path())
        };
        let log =
            open().with_context(|| format!("cannot open the audit log {}", path.display()))?;
        self.hidden.extend((!is_stream(&real)).then_some(real));
        Ok(log)
    }

    /// Call it before the guard is planned, which must scan all that is shown.
    pub(super) fn show_tracked(&mut self) -> anyhow::Result<()> {
        let tracked = self.hidden.iter().filter(|it| self.is_visible(it) && self.git_tracks(it));
        for path in BTreeSet::from_iter(tracked.cloned()) {
            ensure!(
                !self.must_hide.contains(&path),
                "{} cannot be hidden, because git tracks it: the command could read it from the \
                 history, and would commit its removal. Take it out of git, or move it",
                path.display()
            );
            self.notes.push(format!("{path:?} was not hidden, because git tracks it."));
            self.hidden.retain(|it| *it != path);
        }
        Ok(())
    }

    /// Call it when all else is mounted.
    pub fn hide(&mut self) {
        let mut paths: BTreeSet<PathBuf> = self.hidden.iter().cloned().collect();
        paths.retain(|path| self.is_visible(path));
        let sockets = sockets().filter(|it| self.is_visible(it) && !self.is_revealed(it));
        let is_named = |socket: &PathBuf| self.mounts.iter().any(|it| it.path == *socket);
        paths.extend(sockets.filter(|it| !is_named(it)));
        self.mounts.extend(paths.into_iter().map(|path| Mount::new(path, MountSource::Hidden)));
    }

    /// A file that git would commit is left as it is, or the mask would be committed.
    pub fn mask_key_files(&mut self, masks: &[Mask]) {
        let top = self.repository.as_ref().map(|it| &it.top).filter(|top| **top != self.project);
        let folders = [&self.project].into_iter().chain(top);
        let paths: Vec<_> = folders.flat_map(|it| KEY_FILES.map(|name| it.join(name))).collect();
        for path in paths {
            let Ok(bytes) = nofollow::read(&path) else { continue };
            let Some(text) = masked(&String::from_utf8_lossy(&bytes), masks) else { continue };
            if self.is_revealed(&path) || self.is_hidden(&path) {
                continue;
            }
            match self.git_sees(&path) {
                false => self.mounts.push(Mount::new(path, MountSource::Text(text))),
                true => self.notes.push(format!(
                    "The command could read a key in {path:?}. Postern masks it only if git ignores the file."
                )),
            }
        }
    }
}

/// Every socket on which something on this host listens. A read-only mount does not stop a connection.
fn sockets() -> impl Iterator<Item = PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let named = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = memchr::memmem::find(line, b" /")? + 1;
        Some(PathBuf::from(OsStr::from_bytes(&line[start..])))
    });
    let real = named.collect::<BTreeSet<_>>().into_iter().filter_map(|it| it.canonicalize().ok());
    real.filter(|path| path.metadata().is_ok_and(|it| it.file_type().is_socket()))
}
