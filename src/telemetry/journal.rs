//! A file of the audit lines that a crash would otherwise lose. Each process has its own, which it
//! keeps locked, so one that can be locked was left by a process that has ended.
//!
//! An entry is a line: a letter, a request's id, and for an open request its audit line.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::domain::{RequestId, random_bytes};

const OPEN: u8 = b'O';
const MAY_BE_CHARGED: u8 = b'M';
const WRITTEN: u8 = b'W';
const ID_DIGITS: usize = 32;
/// The file is rewritten when it has grown by this, and doubled.
const COMPACT_AFTER: u64 = 1 << 20;
/// On a full disk, no more requests are added once this much waits.
const MAX_PENDING: usize = 64 << 20;

#[derive(Default)]
pub struct Journal {
    pending: Mutex<Vec<u8>>,
    file: OnceLock<Mutex<JournalFile>>,
}

struct JournalFile {
    path: PathBuf,
    /// `None` until it can be made.
    file: Option<File>,
    unwritten: Vec<u8>,
    length: u64,
    compact_at: u64,
    is_failing: bool,
}

/// The last entry of a request whose line was not written.
pub struct JournalEntry {
    pub id: RequestId,
    pub may_be_charged: bool,
    pub line: Vec<u8>,
}

/// The journals of processes that have ended. They stay locked until this is dropped.
#[derive(Default)]
pub struct Abandoned {
    pub entries: Vec<JournalEntry>,
    files: Vec<(PathBuf, File)>,
}

impl Journal {
    pub fn enable(&self, folder: &Path) {
        let path = folder.join(format!("{}.journal", hex::encode(random_bytes::<8>())));
        let (unwritten, length, is_failing) = Default::default();
        let file = JournalFile {
            path,
            file: None,
            unwritten,
            length,
            compact_at: COMPACT_AFTER,
            is_failing,
        };
        self.file.get_or_init(|| Mutex::new(file));
    }

    pub fn is_enabled(&self) -> bool {
        self.file.get().is_some()
    }

    /// `line` appends the audit line.
    pub fn add(&self, id: RequestId, may_be_charged: bool, line: impl FnOnce(&mut Vec<u8>)) {
        let pending = &mut *self.pending.lock();
        if pending.len() < MAX_PENDING {
            pending.push(if may_be_charged { MAY_BE_CHARGED } else { OPEN });
            pending.extend_from_slice(&id.digits());
            line(pending);
        }
    }

    pub fn mark_written(&self, ids: &[RequestId]) {
        let pending = &mut *self.pending.lock();
        for id in ids {
            pending.push(WRITTEN);
            pending.extend_from_slice(&id.digits());
            pending.push(b'\n');
        }
    }

    /// Hands the entries to the kernel, which keeps them if the process dies. What cannot be
    /// written is tried again by the next call.
    pub fn flush(&self) {
        let Some(mut file) = self.file.get().map(Mutex::lock) else { return };
        let outcome = file.append().and_then(|()| {
            file.unwritten = std::mem::take(&mut *self.pending.lock());
            file.append()
        });
        if let (Err(error), false) = (&outcome, file.is_failing) {
            tracing::warn!("a crash now would lose audit lines: {}: {error}", file.path.display());
        }
        file.is_failing = outcome.is_err();
    }

    pub fn compact_if_large(&self) {
        let Some(mut file) = self.file.get().map(Mutex::lock) else { return };
        if file.length >= file.compact_at && file.unwritten.is_empty() {
            // After a failure the old file is still whole.
            let _ = file.compact();
            file.compact_at = 2 * file.length + COMPACT_AFTER;
        }
    }
}

impl JournalFile {
    fn append(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let Some(file) = &mut self.file else {
                self.replace(&[])?;
                continue;
            };
            let written = file.write(&self.unwritten)?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            self.unwritten.drain(..written);
            self.length += written as u64;
        }
        Ok(())
    }

    fn compact(&mut self) -> io::Result<()> {
        let text = fs::read(&self.path)?;
        self.replace(&Vec::from_iter(open_entries(&text).into_values()).concat())
    }

    /// The file is locked before it has the name that others look for.
    fn replace(&mut self, text: &[u8]) -> io::Result<()> {
        let folder = self.path.parent().ok_or(ErrorKind::NotFound)?;
        crate::tls::create_private_dir(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        new.as_file().lock()?;
        new.write_all(text)?;
        (self.file, self.length) = (Some(new.persist(&self.path)?), text.len() as u64);
        Ok(())
    }
}

/// The last whole entry of each request that has no [`WRITTEN`] entry, by its id.
fn open_entries(text: &[u8]) -> BTreeMap<&[u8], &[u8]> {
    let (mut open, mut start) = (BTreeMap::new(), 0);
    for end in memchr::memchr_iter(b'\n', text) {
        let entry = &text[std::mem::replace(&mut start, end + 1)..=end];
        match (entry[0], entry.get(1..=ID_DIGITS)) {
            (OPEN | MAY_BE_CHARGED, Some(id)) => open.insert(id, entry),
            (WRITTEN, Some(id)) => open.remove(id),
            _ => None,
        };
    }
    open
}

impl Abandoned {
    pub fn find(folder: &Path) -> io::Result<Self> {
        let (mut found, mut text) = (Self::default(), Vec::new());
        let listing = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(found),
            listing => listing?,
        };
        for path in listing.flatten().map(|entry| entry.path()) {
            let Ok(mut file) = File::open(&path) else { continue };
            // With no link left, it has been compacted or recovered since it was opened.
            if path.extension().is_some_and(|it| it == "journal")
                && file.try_lock().is_ok()
                && file.metadata()?.nlink() > 0
            {
                file.read_to_end(&mut text)?;
                text.truncate(memchr::memrchr(b'\n', &text).map_or(0, |end| end + 1));
                found.files.push((path, file));
            }
        }
        let entries = open_entries(&text).into_iter().filter_map(|(id, entry)| {
            let id = str::from_utf8(id).ok()?.parse().ok()?;
            let line = entry[1 + ID_DIGITS..].to_vec();
            Some(JournalEntry { id, may_be_charged: entry[0] == MAY_BE_CHARGED, line })
        });
        found.entries = entries.collect();
        Ok(found)
    }

    /// The process may have died after it wrote a line, and before it noted that.
    pub fn skip_those_in(&mut self, audit_log: &Path) -> io::Result<()> {
        /// More than the last batch of lines.
        const TAIL: u64 = 64 << 20;
        const ID_FOLLOWS: &[u8] = br#""request_id":""#;
        if self.entries.is_empty() || !audit_log.is_file() {
            return Ok(());
        }
        let mut log = File::open(audit_log)?;
        log.seek(io::SeekFrom::Start(log.metadata()?.len().saturating_sub(TAIL)))?;
        let mut open = BTreeMap::from_iter(self.entries.drain(..).map(|it| (it.id.digits(), it)));
        for line in io::BufRead::split(io::BufReader::new(log), b'\n').map_while(Result::ok) {
            let start = memchr::memmem::find(&line, ID_FOLLOWS).map(|at| at + ID_FOLLOWS.len());
            if let Some(id) = start.and_then(|start| line[start..].first_chunk::<ID_DIGITS>())
                && open.contains_key(id)
                && serde_json::from_slice::<serde::de::IgnoredAny>(&line).is_ok()
            {
                open.remove(id);
            }
        }
        self.entries.extend(open.into_values());
        Ok(())
    }

    pub fn delete(self) -> io::Result<()> {
        self.files.iter().try_for_each(|(path, _)| fs::remove_file(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ended_process_leaves_entries_and_only_for_lines_that_were_not_written() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::default();
        journal.enable(folder.path());
        let line = |id: RequestId, size| format!("{{\"request_id\":\"{id}\",\"size\":{size}}}\n");
        let add = |id, size| journal.add(id, true, |out| out.extend(line(id, size).as_bytes()));
        let [open, logged, torn] = std::array::from_fn(|_| RequestId::fresh());
        [open, logged, torn].into_iter().for_each(|id| add(id, 1));
        add(open, 2);
        for _ in 0..30 {
            let short = Vec::from_iter((0..1000).map(|_| RequestId::fresh()));
            short.iter().for_each(|id| add(*id, 0));
            journal.mark_written(&short);
            journal.flush();
            journal.compact_if_large();
            assert!(journal.file.get().unwrap().lock().length < COMPACT_AFTER + 1000);
        }
        assert!(Abandoned::find(folder.path()).unwrap().files.is_empty());

        // Another test's child may share the lock for a moment, so it is not left to the close.
        journal.file.get().unwrap().lock().file.take().unwrap().unlock().unwrap();
        let mut left = Abandoned::find(folder.path()).unwrap();
        let log = folder.path().join("audit");
        fs::write(&log, line(logged, 1) + &line(torn, 1)[..50]).unwrap();
        left.skip_those_in(&log).unwrap();
        let mut lines = Vec::from_iter(left.entries.iter().map(|entry| entry.line.clone()));
        let mut expected = [line(open, 2), line(torn, 1)].map(String::into_bytes);
        lines.sort();
        expected.sort();
        assert_eq!(lines, expected);
    }
}
