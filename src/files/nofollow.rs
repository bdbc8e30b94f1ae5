//! File operations for places that a sandbox can write. None follows a symlink, in any component.

use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};

/// Larger files are not settings.
const MAX_FILE: u64 = 16 << 20;
/// As in the kernel.
const MAX_LINKS: usize = 40;

/// A handle that names the file, or the symlink if the path ends in one.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    open(path, OFlag::O_PATH | OFlag::O_NOFOLLOW)
}

pub fn open(path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC);
    Ok(openat2(AT_FDCWD, path, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))?)
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_regular(open_regular(path, MAX_FILE)?)
}

/// Opening a pipe does not wait for its writer.
pub fn open_regular(path: &Path, most_bytes: u64) -> io::Result<File> {
    let file = open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?.into();
    check_regular(&file, most_bytes).map(|()| file)
}

pub fn read_regular(file: File) -> io::Result<Vec<u8>> {
    check_regular(&file, MAX_FILE)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn check_regular(file: &File, most_bytes: u64) -> io::Result<()> {
    let (found, most) = (file.metadata()?, most_bytes >> 20);
    match found.is_file() && found.len() <= most_bytes {
        true => Ok(()),
        false => Err(io::Error::other(format!("it is not a regular file of at most {most} MiB"))),
    }
}

/// Gives the owner back its access. The monitor's capabilities do not cover a file of another group,
/// as those in a setgid folder are.
pub fn give_owner_access(path: &Path) -> io::Result<()> {
    let file = File::from(open(path, OFlag::O_PATH)?);
    let found = file.metadata()?;
    let mode = found.mode() | if found.is_dir() { 0o700 } else { 0o600 };
    fs::set_permissions(path_of(&file), fs::Permissions::from_mode(mode))
}

pub struct ResolvedPath {
    /// It need not exist.
    pub real: PathBuf,
    /// The symlinks on the way, and what each holds.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl ResolvedPath {
    /// Takes an absolute path.
    pub fn of(path: &Path) -> Self {
        // One call answers for most paths.
        let is_direct = !path.components().any(|it| it == Component::ParentDir)
            && open(path, OFlag::O_PATH).map_or_else(|it| it.kind() == NotFound, |_| true);
        if is_direct {
            return Self { real: path.components().collect(), links: Vec::new() };
        }
        let mut resolved = Self { real: "/".into(), links: Vec::new() };
        resolved.follow(path);
        resolved
    }

    fn follow(&mut self, path: &Path) {
        for component in path.components() {
            match component {
                Component::ParentDir => drop(self.real.pop()),
                Component::CurDir => {}
                _ => self.real.push(component),
            }
            if let Some(target) = self.real.read_link().ok().filter(|_| !self.is_loop()) {
                self.links.push((self.real.clone(), target.clone()));
                self.real.pop();
                self.follow(&target);
            }
        }
    }

    pub fn is_loop(&self) -> bool {
        self.links.len() > MAX_LINKS
    }

    /// All that decides what is found at the path: each symlink, and the end.
    pub fn into_steps(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().map(|(link, _)| link).chain([self.real])
    }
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
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(NotFound)?;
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
