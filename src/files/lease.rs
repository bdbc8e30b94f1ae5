//! Asking the kernel whether a file is open for writing: it then refuses a read lease.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statfs::fstatfs;

/// From linux/fcntl.h.
const F_SETSIG: i32 = 10;
/// NFS, CIFS and SMB2, which refuse a lease whenever the server has not granted one.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// `None` if this process cannot take a lease on the file.
pub fn has_writer(path: &Path) -> Option<bool> {
    let file = File::open(path).ok()?;
    if NETWORK_FILE_SYSTEMS.contains(&(fstatfs(&file).ok()?.filesystem_type().0 as u32)) {
        return None;
    }
    #[expect(unsafe_code, reason = "no crate in use wraps these commands")]
    // SAFETY: the descriptor is open, and each of the commands takes an integer.
    let fcntl = |command, value: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // A writer that opens the file meanwhile would else raise SIGIO, which ends the process.
    Errno::result(fcntl(F_SETSIG, libc::SIGURG)).ok()?;
    match Errno::result(fcntl(libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(_) => {
            fcntl(libc::F_SETLEASE, libc::F_UNLCK);
            Some(false)
        }
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}
