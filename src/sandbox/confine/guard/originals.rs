//! Puts back a protected or hidden path that was replaced or renamed.
//!
//! Only a command that has made a namespace of its own can do that (see `nesting.rs`). From then on,
//! its change cannot be told from the host's, so neither is let stand.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::sweep::Notice;
use super::{Guard, entry_id};
use crate::sandbox::confine::nofollow::{self, FolderEntry, path_of};

/// Open handles follow a file through a rename, and keep its content after it is removed.
pub struct Original {
    path: PathBuf,
    file: File,
    folder: File,
    is_hidden: bool,
}

impl Guard {
    pub fn note_originals(&mut self) {
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        // The host's git replaces its config all the time. Each sweep checks what those hold.
        let protected =
            self.known.values().filter(|path| self.configs.iter().all(|it| it.path != **path));
        let hidden = self.plan.hidden.iter().flat_map(|it| it.ancestors());
        let hidden = hidden.filter(|it| it.parent().is_some_and(|parent| self.is_in_roots(parent)));
        let open = |(path, is_hidden): (&Path, bool)| {
            let [file, folder] =
                [path, path.parent()?].map(|it| nofollow::locate(it).ok().map(File::from));
            Some(Original { path: path.into(), file: file?, folder: folder?, is_hidden })
        };
        let all = protected.map(|it| (&**it, false)).chain(hidden.map(|it| (it, true)));
        self.originals = all.filter_map(open).collect();
        // A folder is put back before what is in it.
        self.originals.sort_by(|one, other| one.path.cmp(&other.path));
    }

    pub(super) fn restore_originals(&mut self) {
        let originals = std::mem::take(&mut self.originals);
        for original in &originals {
            if let Err(error) = self.restore(original) {
                let path = original.path.display().to_string();
                self.notify(Notice::Failed { path, error: error.to_string() });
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
        let content = held.is_file().then(|| fs::read(path_of(&original.file))).transpose()?;
        let is_taken = entry_id(&place).is_some();
        let is_harmless = match original.is_hidden {
            // The command cannot read it, so a new file there is no leak: the host may have made it.
            true => moved_to.is_none() && content.is_some(),
            false => !is_taken || content.is_some() && nofollow::read(&place).ok() == content,
        };
        if is_harmless {
            return Ok(());
        }
        if is_taken {
            let to = self.move_aside(&place)?.display().to_string();
            self.notify(Notice::MovedAside { path: place.display().to_string(), to });
        }
        let entry = FolderEntry::at(&place)?;
        match (moved_to, content) {
            (Some(moved_to), _) => fs::rename(FolderEntry::at(&moved_to)?.path(), entry.path())?,
            (None, Some(content)) => {
                let mut file = File::create_new(entry.path())?;
                file.write_all(&content)?;
                file.set_permissions(held.permissions())?;
            }
            (None, None) => {}
        }
        Ok(())
    }
}
