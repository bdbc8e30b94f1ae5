//! A user's own folders, and the record of the places that their runs could write.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::nofollow::ResolvedPath;

/// The state folder of `postern run`.
pub fn user_folder() -> Option<PathBuf> {
    Some(base_folder("XDG_STATE_HOME", ".local/state")?.join("postern"))
}

/// The folder of a user's own config.
pub fn user_config_folder() -> Option<PathBuf> {
    Some(base_folder("XDG_CONFIG_HOME", ".config")?.join("postern"))
}

fn base_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

#[derive(Clone)]
pub struct WritableRecord(PathBuf);

impl WritableRecord {
    pub fn in_state(folder: &Path) -> Self {
        Self(folder.join("writable"))
    }

    /// Each real path, with the second from which a sandbox could write there.
    pub fn read(&self) -> Vec<(i64, PathBuf)> {
        let bytes = std::fs::read(&self.0).unwrap_or_default();
        let parse = |entry: &[u8]| {
            let (since, path) = entry.split_at(memchr::memchr(b'/', entry)?);
            let path = OsString::from_vec(path.into());
            Some((str::from_utf8(since).ok()?.parse().ok()?, path.into()))
        };
        bytes.split(|&byte| byte == 0).filter_map(parse).collect()
    }

    pub fn add(&self, since: i64, place: &Path) -> io::Result<()> {
        let entry = [since.to_string().as_bytes(), place.as_os_str().as_bytes(), &[0]].concat();
        let mut file = std::fs::File::options().append(true).create(true).open(&self.0)?;
        io::Write::write_all(&mut file, &entry)
    }
}

/// What any run of this user could write. Read it for each use, as another run may have begun.
pub struct Writable(pub Vec<PathBuf>);

impl Writable {
    pub fn read() -> Self {
        let Some(state) = user_folder().and_then(|it| it.canonicalize().ok()) else {
            return Self(Vec::new());
        };
        let recorded = WritableRecord::in_state(&state).read().into_iter().map(|(_, place)| place);
        // The sandboxes' home folders are there.
        Self(recorded.chain([state.join("projects")]).collect())
    }

    /// The place that holds the path, or a symlink on the way to it. A relative path starts at `/`.
    pub fn around(&self, path: &Path) -> Option<&Path> {
        let path = Path::new("/").join(path);
        let mut steps = ResolvedPath::of(&path).into_steps().chain([path]);
        steps.find_map(|step| self.0.iter().find(|place| step.starts_with(place))).map(|it| &**it)
    }
}
