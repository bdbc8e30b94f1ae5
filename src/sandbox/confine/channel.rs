//! What passes between the proxy and its sandbox. A plan and signals go in, and reports come out.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use super::guard::Notice;

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The listeners' descriptors follow.
    Listening,
    Stopped,
    /// A status as `wait` gives it.
    Exited(i32),
    /// The monitor's last word, once the sandbox has gone.
    Checked(Vec<Notice>),
    Failed(String),
}

/// Waits until any of them can be read or the time is up, and says which can.
pub fn readable<const N: usize>(
    sources: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> nix::Result<[bool; N]> {
    let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
    // Rounded up, so that a caller with a deadline does not spin.
    let millis =
        |it: Duration| PollTimeout::try_from(it.as_millis() + 1).unwrap_or(PollTimeout::MAX);
    match poll(&mut sources, timeout.map_or(PollTimeout::NONE, millis)) {
        Ok(_) | Err(nix::errno::Errno::EINTR) => Ok(sources.map(|it| it.any() == Some(true))),
        Err(error) => Err(error),
    }
}

/// serde takes a path only if it is UTF-8.
pub mod any_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(Into::into)
    }
}

pub mod any_paths {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(paths: &[PathBuf], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<OsString>::deserialize(from)?.into_iter().map(Into::into).collect())
    }
}
