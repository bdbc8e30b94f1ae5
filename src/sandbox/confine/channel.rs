//! The socket between the proxy and its sandbox. A plan and signals go in, and reports come out.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::guard::Notice;

/// The most that Linux passes in one message.
const MAX_DESCRIPTORS: usize = 253;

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

pub struct Channel(UnixStream);

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self(stream)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        self.0.write_all(&[&json.len().to_ne_bytes()[..], &json].concat())
    }

    /// `None` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut length = [0; size_of::<usize>()];
        if self.0.read_exact(&mut length).is_err() {
            return Ok(None);
        }
        let mut json = vec![0; usize::from_ne_bytes(length)];
        self.0.read_exact(&mut json)?;
        Ok(Some(serde_json::from_slice(&json)?))
    }

    pub fn send_descriptors(&mut self, descriptors: &[impl AsRawFd]) -> io::Result<()> {
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&raw)]);
        sendmsg::<()>(self.0.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None)?;
        Ok(())
    }

    #[allow(unsafe_code)]
    pub fn receive_descriptors(&mut self) -> io::Result<Vec<OwnedFd>> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]));
        let (mut byte, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut byte, Some(&mut space), flags)?;
        let Some(ControlMessageOwned::ScmRights(raw)) = message.cmsgs()?.next() else {
            return Err(io::Error::other("no listeners were sent"));
        };
        // SAFETY: the kernel has just made these descriptors, and nothing else knows of them.
        Ok(raw.into_iter().map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }).collect())
    }

    pub fn close(&self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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
