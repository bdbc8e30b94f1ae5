//! File operations for places that a sandbox can write. None follows a symlink, in any component.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};

/// Larger files are not settings.
const MAX_FILE: u64 = 16 << 20;

/// A handle that names the file, or the symlink if the path ends in one.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    open(path, OFlag::O_PATH | OFlag::O_NOFOLLOW)
}

pub fn open(path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC);
    Ok(openat2(AT_FDCWD, path, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))?)
}

/// Reads a regular file. Opening a pipe does not wait for its writer.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_regular(open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?.into())
}

pub fn read_regular(file: File) -> io::Result<Vec<u8>> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE {
        return Err(io::Error::other("it is not a regular file of at most 16 MiB"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A path that leads to an open file for as long as the handle lives.
pub fn path_of(handle: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd()).into()
}

/// A name in an open folder. Whatever becomes of the folder's parents, its path leads to that folder.
pub struct FolderEntry {
    _folder: OwnedFd,
    path: PathBuf,
}

impl FolderEntry {
    pub fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
        let folder = open(parent, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
        Ok(Self { path: path_of(&folder).join(name), _folder: folder })
    }

    /// The same, after making the folders between `base` and the entry.
    pub fn with_parents(base: &Path, path: &Path) -> io::Result<Self> {
        if let Ok(entry) = Self::at(path) {
            return Ok(entry);
        }
        let parents: Vec<_> = path.ancestors().skip(1).take_while(|it| *it != base).collect();
        parents.into_iter().rev().try_for_each(|parent| Self::at(parent)?.make_folder())?;
        Self::at(path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn make_folder(&self) -> io::Result<()> {
        self.make(|found| found.is_dir(), || fs::create_dir(&self.path))
    }

    pub fn make_file(&self) -> io::Result<()> {
        self.make(|found| found.is_file(), || File::create_new(&self.path).map(drop))
    }

    pub fn make_link(&self, target: &Path) -> io::Result<()> {
        let is_same = |_: &fs::Metadata| self.path.read_link().is_ok_and(|old| old == target);
        self.make(is_same, || std::os::unix::fs::symlink(target, &self.path))
    }

    /// Replaces whatever is there with a new file.
    pub fn write(&self, content: &[u8]) -> io::Result<()> {
        if self.read().is_ok_and(|old| old == content) {
            return Ok(());
        }
        self.make_file()?;
        let mut beside = tempfile::NamedTempFile::new_in(self.path.with_file_name(""))?;
        beside.write_all(content)?;
        Ok(beside.persist(&self.path).map(drop)?)
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        read_regular(File::options().read(true).custom_flags(flags).open(&self.path)?)
    }

    /// Something of another kind that is in the way is renamed, so that nothing is lost.
    fn make(
        &self,
        fits: impl Fn(&fs::Metadata) -> bool,
        create: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        match self.path.symlink_metadata() {
            Ok(found) if fits(&found) => return Ok(()),
            Ok(found) if found.is_symlink() => fs::remove_file(&self.path)?,
            Ok(_) => fs::rename(&self.path, unused(&self.path.with_added_extension("replaced")))?,
            Err(_) => {}
        }
        // Another run of the same project may be making it too.
        create().or_else(|error| match self.path.symlink_metadata() {
            Ok(found) if fits(&found) => Ok(()),
            _ => Err(error),
        })
    }
}

/// The path itself if nothing is there, or else the path with a random ending.
pub fn unused(path: &Path) -> PathBuf {
    match path.symlink_metadata() {
        Ok(_) => path.with_added_extension(hex::encode(crate::domain::random_bytes::<4>())),
        Err(_) => path.into(),
    }
}
