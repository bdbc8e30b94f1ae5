//! Follows the audit lines that a user's runs append to one file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub struct RecentLines {
    path: PathBuf,
    file: Option<File>,
    /// The start of a line that is still being written.
    pending: Vec<u8>,
}

impl RecentLines {
    pub fn open(path: PathBuf) -> Self {
        Self { file: File::open(path.with_added_extension("1")).ok(), path, pending: Vec::new() }
    }

    /// The whole lines that have come since the last call, also across a rotation of the file.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let inode = |file: &File| file.metadata().map(|it| it.ino()).ok();
        let newest = File::open(&self.path).ok();
        let newer = newest.filter(|it| inode(it) != self.file.as_ref().and_then(inode));
        for mut file in self.file.iter().chain(&newer) {
            file.read_to_end(&mut self.pending)?;
        }
        self.file = newer.or(self.file.take());
        let whole = memchr::memrchr(b'\n', &self.pending).map_or(0, |end| end + 1);
        Ok(self.pending.drain(..whole).collect())
    }
}
