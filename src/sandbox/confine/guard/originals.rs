//! Puts back a protected or hidden path that was replaced or renamed.
//!
//! Only a command that has made a namespace of its own can do that (see `nesting.rs`). From then on,
//! its change cannot be told from the host's, so neither is let stand.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::check::MAX_DEPTH;
use super::{Guard, Notice, entry_id};
use crate::sandbox::confine::nofollow::{self, FolderEntry, path_of};

/// The most bytes that are kept of one protected path.
const MAX_CONTENT: usize = 32 << 20;

/// Open handles follow a file through a rename.
pub struct Original {
    path: PathBuf,
    file: File,
    folder: File,
    is_hidden: bool,
    /// Of a protected path that is not too large.
    content: Option<PathContent>,
}

#[derive(PartialEq)]
enum PathContent {
    File(Vec<u8>, Permissions),
    Link(PathBuf),
    Folder(BTreeMap<OsString, PathContent>),
}

impl PathContent {
    fn of(path: &Path) -> Option<Self> {
        Self::read(path, MAX_DEPTH, &mut { MAX_CONTENT })
    }

    fn read(path: &Path, depth: u32, room: &mut usize) -> Option<Self> {
        let found = path.symlink_metadata().ok()?;
        *room = room.checked_sub(usize::try_from(found.len()).ok()? + path.as_os_str().len())?;
        if found.is_symlink() {
            return path.read_link().ok().map(Self::Link);
        }
        if !found.is_dir() {
            return Some(Self::File(nofollow::read(path).ok()?, found.permissions()));
        }
        let (entries, depth) = (fs::read_dir(path).ok()?.flatten(), depth.checked_sub(1)?);
        let entries =
            entries.map(|it| Some((it.file_name(), Self::read(&it.path(), depth, room)?)));
        entries.collect::<Option<_>>().map(Self::Folder)
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        let entry = FolderEntry::at(path)?;
        match self {
            Self::File(bytes, permissions) => {
                let mut file = File::create_new(entry.path())?;
                file.write_all(bytes)?;
                file.set_permissions(permissions.clone())
            }
            Self::Link(target) => std::os::unix::fs::symlink(target, entry.path()),
            Self::Folder(entries) => {
                fs::create_dir(entry.path())?;
                entries.iter().try_for_each(|(name, content)| content.write(&path.join(name)))
            }
        }
    }
}

impl Guard {
    pub fn note_originals(&mut self) {
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        // The host's git replaces its config all the time. Each scan checks what those hold.
        let protected = self
            .known
            .values()
            .map(|it| &it.path)
            .filter(|path| self.configs.iter().all(|it| it.path != **path));
        let hidden = self.plan.hidden.iter().flat_map(|it| it.ancestors());
        let hidden = hidden.filter(|it| it.parent().is_some_and(|parent| self.is_in_roots(parent)));
        let open = |(path, is_hidden): (&Path, bool)| {
            let [file, folder] =
                [path, path.parent()?].map(|it| nofollow::locate(it).ok().map(File::from));
            let content = if is_hidden { None } else { PathContent::of(path) };
            Some(Original { path: path.into(), file: file?, folder: folder?, is_hidden, content })
        };
        let all = protected.map(|it| (&**it, false)).chain(hidden.map(|it| (it, true)));
        self.originals = all.filter_map(open).collect();
        // A folder is put back before what is in it.
        self.originals.sort_by(|one, other| one.path.cmp(&other.path));
    }

    pub(super) fn has_original(&self, path: &Path) -> bool {
        self.originals.binary_search_by(|it| it.path.as_path().cmp(path)).is_ok()
    }

    pub(super) fn restore_originals(&mut self) {
        let originals = std::mem::take(&mut self.originals);
        for original in &originals {
            if let Err(error) = self.restore(original) {
                self.notices.add_failure(&original.path, error);
            }
        }
        self.originals = originals;
    }

    fn restore(&mut self, original: &Original) -> io::Result<()> {
        let held = original.file.metadata()?;
        let is_at = |path: &Path| {
            path.symlink_metadata().is_ok_and(|it| (it.dev(), it.ino()) == (held.dev(), held.ino()))
        };
        // A protected path may move with its folder. The next run looks for a hidden one by its path.
        let place = match original.is_hidden {
            true => original.path.clone(),
            false => path_of(&original.folder)
                .read_link()?
                .join(original.path.file_name().unwrap_or_default()),
        };
        if is_at(&place) {
            return Ok(());
        }
        let moved_to = path_of(&original.file).read_link().ok().filter(|it| is_at(it));
        let is_taken = entry_id(&place).is_some();
        let is_intact =
            |path: &Path| original.content.is_some() && PathContent::of(path) == original.content;
        let is_harmless = match original.is_hidden {
            // The command cannot read it, so a new file there is no leak: the host may have made it.
            true => moved_to.is_none() && held.is_file(),
            false => !is_taken || is_intact(&place),
        };
        if is_harmless {
            return Ok(());
        }
        if is_taken {
            let to = self.move_aside(&place)?.display().to_string();
            self.notices.add(Notice::MovedAside { path: place.display().to_string(), to });
        }
        // Under another name, it had no cover.
        match (moved_to.filter(|it| original.content.is_none() || is_intact(it)), &original.content)
        {
            (Some(moved_to), _) => {
                fs::rename(FolderEntry::at(&moved_to)?.path(), FolderEntry::at(&place)?.path())
            }
            (None, Some(content)) => content.write(&place),
            (None, None) if original.is_hidden => Ok(()),
            (None, None) => Err(io::Error::other("no copy of the original could be kept")),
        }
    }
}
