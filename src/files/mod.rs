//! Telling a whole file from one that another process is still writing.
//!
//! Half a config can be valid and lack its last `deny`, so a pause in the writing shows nothing.
//! What counts is that the writer has closed the file.

mod lease;
pub mod nofollow;
mod stamps;
mod user;
mod watch;

use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

pub use stamps::Stamps;
pub use user::{Writable, WritableRecord, user_config_folder, user_folder};
pub use watch::read_events;

/// How long to wait before asking again. It is more than a tick of the clock that stamps files.
pub const RECHECK_AFTER: Duration = Duration::from_millis(15);
/// How long a reload, or the reading of a secret, waits for a writer.
pub const WRITER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("{} is still open for writing, so it may not be whole", .0.display())]
pub struct StillOpen(pub PathBuf);

/// Whether what was read of `path` since `started` is all that its writer had to write. It is true
/// of anything but a regular file. From now on, writers of the file or in the folder are followed.
pub fn is_whole(path: &Path, started: SystemTime) -> bool {
    let Ok(real) = path.canonicalize() else { return true };
    if real.is_dir() {
        watch::follow_folder(&real);
    }
    if !real.is_file() {
        return true;
    }
    // A lease is sure, but only the file's owner can take one.
    let was_seen_open = watch::has_writer(&real);
    !lease::has_writer(&real).unwrap_or(was_seen_open) && !has_changed(path, started)
}

/// For root, in a folder that a lesser user owns. The file may not be a symlink, a pipe or huge.
pub fn read_untrusted(path: &Path) -> io::Result<String> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = fs::File::options().read(true).custom_flags(flags).open(path)?;
    String::from_utf8(nofollow::read_regular(file)?).map_err(io::Error::other)
}

fn has_changed(path: &Path, since: SystemTime) -> bool {
    let Ok(file) = path.metadata() else { return true };
    let changed = UNIX_EPOCH + Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32);
    // A time in the future comes from another machine's clock.
    (since - RECHECK_AFTER..=SystemTime::now()).contains(&changed)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::*;

    #[test]
    fn a_lease_and_events_each_tell_when_the_writer_has_closed_the_file() {
        for has_writer in [|path: &Path| lease::has_writer(path).unwrap(), watch::has_writer] {
            let folder = tempfile::tempdir().unwrap();
            let [path, beside] = ["a.toml", "a.new"].map(|name| folder.path().join(name));
            // A process that another test forks has the descriptor until it starts its program.
            let becomes_whole = || {
                let is_whole = |_| (std::thread::sleep(RECHECK_AFTER), !has_writer(&path)).1;
                assert!((0..500).any(is_whole));
            };
            watch::follow_folder(folder.path());
            for is_new in [true, false] {
                let mut file = File::create(&path).unwrap();
                assert!(has_writer(&path), "{is_new}");
                file.write_all(b"half").unwrap();
                fs::read(&path).unwrap();
                assert!(has_writer(&path));
                drop(file);
                becomes_whole();
            }

            let mut renamed_early = File::create(&beside).unwrap();
            renamed_early.write_all(b"half").unwrap();
            assert!(!has_writer(&path));
            fs::rename(&beside, &path).unwrap();
            assert!(has_writer(&path));

            // A whole file replaces one whose writer goes on.
            fs::write(&beside, "whole").unwrap();
            fs::rename(&beside, &path).unwrap();
            renamed_early.write_all(b"more").unwrap();
            becomes_whole();

            fs::rename(&path, &beside).unwrap();
            fs::hard_link(&beside, &path).unwrap();
            becomes_whole();
        }
    }

    #[test]
    fn events_tell_a_touch_from_a_writer() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.toml");
        let mut from_before = File::create(&path).unwrap();
        from_before.write_all(b"half").unwrap();
        assert!(!watch::has_writer(&path));
        from_before.write_all(b" and more").unwrap();
        assert!(watch::has_writer(&path));
        drop(from_before);
        for _ in 0..2 {
            // A process that another test forks has the descriptor until it starts its program.
            let is_whole = |_| (std::thread::sleep(RECHECK_AFTER), !watch::has_writer(&path)).1;
            assert!((0..500).any(is_whole));
            fs::read(&path).unwrap();
            let mut touch = std::process::Command::new("touch");
            assert!(touch.args(["-c", "-m"]).arg(&path).status().unwrap().success());
            assert!(!watch::has_writer(&path));

            let mut writer = File::options().write(true).open(&path).unwrap();
            fs::read(&path).unwrap();
            writer.write_all(b"same").unwrap();
            assert!(watch::has_writer(&path));
        }
    }
}
