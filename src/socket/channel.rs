//! Messages and descriptors between two processes of Postern's own. Calls block.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most that Linux passes in one message.
const MAX_DESCRIPTORS: usize = 253;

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

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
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
