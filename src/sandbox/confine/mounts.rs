//! The kernel's mount calls that take handles, so that no path is resolved twice.

#![allow(unsafe_code)]

use std::ffi::{CString, c_long};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use super::nofollow;

const UNPRIVILEGED: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
// From linux/mount.h.
const FSCONFIG_SET_FLAG: u32 = 0;
const FSCONFIG_SET_STRING: u32 = 1;
const FSCONFIG_CMD_CREATE: u32 = 6;
const FSMOUNT_CLOEXEC: u32 = 1;

/// A tree of mounts, at first attached nowhere.
pub struct MountTree(OwnedFd);

impl MountTree {
    /// A new file system. An option with an empty value is a flag.
    pub fn new(kind: &str, options: &[(&str, &str)]) -> io::Result<Self> {
        let kind = CString::new(kind)?;
        // SAFETY: the name outlives the call, which returns a new descriptor.
        let context =
            unsafe { owned(libc::syscall(libc::SYS_fsopen, kind.as_ptr(), libc::FSOPEN_CLOEXEC)) }?;
        let configure = |command: u32, key: &str, value: &str| {
            let texts = [CString::new(key)?, CString::new(value)?];
            let [key, value] = texts
                .each_ref()
                .map(|it| if it.is_empty() { std::ptr::null() } else { it.as_ptr() });
            // SAFETY: each pointer is null or to a text that outlives the call.
            checked(unsafe {
                libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), command, key, value, 0)
            })
        };
        for (key, value) in options {
            let command = if value.is_empty() { FSCONFIG_SET_FLAG } else { FSCONFIG_SET_STRING };
            configure(command, key, value)?;
        }
        configure(FSCONFIG_CMD_CREATE, "", "")?;
        let attributes = match kind.as_bytes() {
            b"devpts" => libc::MOUNT_ATTR_NOSUID,
            b"proc" => UNPRIVILEGED | libc::MOUNT_ATTR_NOEXEC,
            _ => UNPRIVILEGED,
        };
        let context = context.as_raw_fd();
        // SAFETY: the call takes only numbers, and returns a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_fsmount, context, FSMOUNT_CLOEXEC, attributes)) }
            .map(Self)
    }

    pub fn tmpfs(mode: &str) -> io::Result<Self> {
        Self::new("tmpfs", &[("mode", mode)])
    }

    /// A file, a symlink, or a folder with all that is mounted below it.
    pub fn copy_of(source: impl AsFd) -> io::Result<Self> {
        let flags = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE) as u32
            | libc::OPEN_TREE_CLONE
            | libc::OPEN_TREE_CLOEXEC;
        let source = source.as_fd().as_raw_fd();
        // SAFETY: the path is a constant, and the call returns a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_open_tree, source, c"".as_ptr(), flags)) }.map(Self)
    }

    pub fn copy_at(source: &Path) -> io::Result<Self> {
        Self::copy_of(nofollow::locate(source)?)
    }

    pub fn read_only(self) -> io::Result<Self> {
        self.set(libc::MOUNT_ATTR_RDONLY | UNPRIVILEGED, libc::AT_RECURSIVE).map(|()| self)
    }

    /// Leaves the mounts below it as they are.
    pub fn make_top_read_only(&self) -> io::Result<()> {
        self.set(libc::MOUNT_ATTR_RDONLY, 0)
    }

    /// Mounts it over whatever is at the path, even a symlink.
    pub fn attach(&self, target: &Path) -> io::Result<()> {
        let target = nofollow::locate(target)?;
        let (from, to, here) = (self.0.as_raw_fd(), target.as_raw_fd(), c"".as_ptr());
        let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
        // SAFETY: the paths are constants.
        checked(unsafe { libc::syscall(libc::SYS_move_mount, from, here, to, here, flags) })
    }

    fn set(&self, attr_set: u64, flags: i32) -> io::Result<()> {
        let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
        let (tree, flags, size) =
            (self.0.as_raw_fd(), flags | libc::AT_EMPTY_PATH, size_of_val(&change));
        // SAFETY: the path is a constant, and `change` outlives the call.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree,
                c"".as_ptr(),
                flags,
                &raw const change,
                size,
            )
        })
    }
}

impl AsFd for MountTree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails on a kernel that is too old for the calls above. `mount_setattr` is the newest.
pub fn check_kernel() -> anyhow::Result<()> {
    // SAFETY: with a size of zero, the call fails before it reads anything.
    let outcome = checked(unsafe { libc::syscall(libc::SYS_mount_setattr, -1, 0, 0, 0, 0) });
    anyhow::ensure!(
        outcome.is_err_and(|error| error.raw_os_error() != Some(libc::ENOSYS)),
        "the sandbox needs the system call mount_setattr, which came with Linux 5.12"
    );
    Ok(())
}

fn checked(returned: c_long) -> io::Result<()> {
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
///
/// `returned` is an error, or a descriptor that nothing else owns.
unsafe fn owned(returned: c_long) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(returned).map(|()| unsafe { OwnedFd::from_raw_fd(returned as i32) })
}
