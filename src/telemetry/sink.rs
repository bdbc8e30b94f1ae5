//! Where audit lines end up.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};

#[derive(Debug, Clone)]
pub enum AuditSink {
    Stdout,
    File(PathBuf),
    /// Followers still get the lines.
    Discard,
}

pub enum Sink {
    Stdout(File),
    File(File, PathBuf),
    Discard,
}

impl Sink {
    pub fn open(sink: AuditSink) -> io::Result<Self> {
        Ok(match sink {
            // A separate descriptor bypasses the standard library's lock and line buffer.
            AuditSink::Stdout => Self::Stdout(io::stdout().as_fd().try_clone_to_owned()?.into()),
            AuditSink::File(path) => Self::File(open_log(&path)?, path),
            AuditSink::Discard => Self::Discard,
        })
    }

    /// Opens the path again if the file was moved or deleted, or if `force`. True if it did.
    pub fn follow_path(&mut self, force: bool) -> io::Result<bool> {
        let Self::File(file, path) = self else { return Ok(false) };
        let held = file.metadata()?;
        let in_place = fs::metadata(&*path)
            .is_ok_and(|now| (now.dev(), now.ino()) == (held.dev(), held.ino()));
        if in_place && !force {
            return Ok(false);
        }
        *file = open_log(path)?;
        Ok(true)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (Self::Stdout(file) | Self::File(file, _)) = self else { return Ok(bytes.len()) };
        // Two processes write during an upgrade, and only a file keeps a long write in one piece.
        let kind = file.metadata()?.file_type();
        let is_locked = (kind.is_fifo() || kind.is_socket()) && set_lock(file, libc::F_WRLCK);
        let written = file.write(bytes);
        if is_locked {
            set_lock(file, libc::F_UNLCK);
        }
        match written? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            written => Ok(written),
        }
    }
}

/// Unlike `flock`, this kind of lock also parts processes that inherited one descriptor.
fn set_lock(file: &File, kind: libc::c_int) -> bool {
    let whole = libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_SETLKW(&whole)).is_ok()
}

fn open_log(path: &Path) -> io::Result<File> {
    let open = || {
        if let Some(folder) = path.parent() {
            crate::tls::create_private_dir(folder)?;
        }
        // Read access lets a named pipe open before it has a reader, and survive losing one.
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        let found = file.metadata()?;
        if !found.is_file() {
            return Ok(file);
        }
        // Group access may be meant for a log shipper, so only other users lose theirs.
        if found.mode() & 0o007 != 0
            && let Err(error) = file.set_permissions(Permissions::from_mode(found.mode() & 0o770))
        {
            tracing::warn!("other users can open {}: {error}", path.display());
        }
        let mut last = [b'\n'];
        file.read_at(&mut last, found.len().saturating_sub(1))?;
        if last != [b'\n'] {
            file.write_all(b"\n")?;
        }
        Ok(file)
    };
    open().map_err(|error: io::Error| {
        let message = format!("cannot open the audit log {}: {error}", path.display());
        io::Error::new(error.kind(), message)
    })
}
