//! Tells when the command makes a user namespace, as a nested sandbox does.
//!
//! The kernel refuses to remove or rename a mount point only in a namespace that has the mount. From
//! a namespace without it, through a folder that was opened before, a protected file can be replaced.
//! Nested sandboxes must work, so the call is held only until the guard has noted what is there.

#![allow(unsafe_code)]

use std::io;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data};

pub struct NestingWatch(OwnedFd);

impl NestingWatch {
    /// For this thread and its children. It fails where an outer sandbox has a listener already.
    pub fn start() -> io::Result<Self> {
        let op = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |offset: usize| op(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
        let mut filter = [
            load(offset_of!(seccomp_data, nr)),
            // A filter cannot read clone3's flags. C libraries fall back on clone.
            op(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
            op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
            op(BPF_JMP | BPF_JEQ, libc::SYS_unshare as u32, 1, 0),
            op(BPF_JMP | BPF_JEQ, libc::SYS_clone as u32, 0, 3),
            load(offset_of!(seccomp_data, args)),
            op(BPF_JMP | BPF_JSET, libc::CLONE_NEWUSER as u32, 0, 1),
            op(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
            op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        // SAFETY: the program outlives the call, which copies it.
        match unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the call has returned a new descriptor.
            listener => Ok(Self(unsafe { OwnedFd::from_raw_fd(listener as i32) })),
        }
    }

    /// Lets the call that is being held go on. If its caller has gone, there is nothing to do.
    pub fn release(&self) {
        // SAFETY: both are plain numbers, for which zero is valid.
        let (mut call, mut reply): (libc::seccomp_notif, libc::seccomp_notif_resp) =
            unsafe { (zeroed(), zeroed()) };
        // SAFETY: `call` has the type that this request writes, and outlives it.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) }
            == 0
        {
            (reply.id, reply.flags) = (call.id, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
            // SAFETY: the same, for `reply`.
            unsafe {
                libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply)
            };
        }
    }
}

impl AsFd for NestingWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
