//! Reading the audit log from its end.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::str::FromStr;

use super::RecentLines;
use crate::domain::{Invalid, serde_as_text};

/// What is read at a time. A longer line is read as several, none of which is JSON.
const BLOCK: u64 = 1 << 20;

/// The log as it was when it was opened, newest part first.
pub struct AuditLog(Vec<Part>);

struct Part {
    /// A file's inode, which it keeps when it is rotated.
    id: u64,
    start: u64,
    end: u64,
    content: Content,
}

enum Content {
    File(File),
    Memory(Vec<u8>),
}

/// The place between two lines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogPosition {
    part: u64,
    offset: u64,
}

/// Whole lines.
pub struct Block {
    pub start: LogPosition,
    pub bytes: Vec<u8>,
}

impl AuditLog {
    /// The file and `FILE.1`, which is where rotation moves it. `None` if neither is a regular file.
    pub fn of_file(path: &Path) -> io::Result<Option<Self>> {
        let mut parts = Vec::new();
        for path in [path.to_owned(), path.with_added_extension("1")] {
            // Reading a named pipe would take lines from its reader.
            if fs::metadata(&path).is_ok_and(|it| it.is_file()) {
                let file = File::open(path)?;
                let found = file.metadata()?;
                let content = Content::File(file);
                parts.push(Part { id: found.ino(), start: 0, end: found.len(), content });
            }
        }
        Ok((!parts.is_empty()).then_some(Self(parts)))
    }

    /// `process` tells these lines from those that another process held.
    pub fn of_memory(RecentLines { batches, start, .. }: RecentLines, process: u64) -> Self {
        let bytes = batches.concat();
        let end = start + bytes.len() as u64;
        Self(vec![Part { id: process, start, end, content: Content::Memory(bytes) }])
    }

    /// After the last line that is whole.
    pub fn end(&self) -> io::Result<LogPosition> {
        let part = &self.0[0];
        let from = part.end.saturating_sub(BLOCK / 16).max(part.start);
        let whole = memchr::memrchr(b'\n', &part.read(from, part.end)?).map_or(0, |end| end + 1);
        Ok(LogPosition { part: part.id, offset: from + whole as u64 })
    }

    pub fn has(&self, position: LogPosition) -> bool {
        self.0.iter().any(|it| it.id == position.part && position.offset <= it.end)
    }

    /// The lines just before `before`, but none before `after`. `None` if there are no more.
    pub fn block(
        &self,
        before: LogPosition,
        after: Option<LogPosition>,
    ) -> io::Result<Option<Block>> {
        for part in self.0.iter().skip_while(|part| part.id != before.part) {
            let end = if part.id == before.part { before.offset.min(part.end) } else { part.end };
            let limit = after.filter(|it| it.part == part.id).map(|it| it.offset);
            let first = limit.unwrap_or(0).max(part.start);
            if first < end {
                let from = end.saturating_sub(BLOCK).max(first);
                let mut bytes = part.read(from, end)?;
                let partial =
                    memchr::memchr(b'\n', &bytes[..bytes.len() - 1]).filter(|_| from > first);
                let skipped = partial.map_or(0, |end| end + 1);
                bytes.drain(..skipped);
                let start = LogPosition { part: part.id, offset: from + skipped as u64 };
                return Ok(Some(Block { start, bytes }));
            } else if limit.is_some() {
                break;
            }
        }
        Ok(None)
    }
}

impl Part {
    fn read(&self, from: u64, to: u64) -> io::Result<Vec<u8>> {
        match &self.content {
            Content::File(file) => {
                let mut bytes = vec![0; (to - from) as usize];
                file.read_exact_at(&mut bytes, from).map(|()| bytes)
            }
            Content::Memory(bytes) => {
                Ok(bytes[(from - self.start) as usize..(to - self.start) as usize].to_vec())
            }
        }
    }
}

impl Block {
    /// Newest first, each with where it starts.
    pub fn lines(&self) -> impl Iterator<Item = (LogPosition, &[u8])> {
        let mut end = self.bytes.len();
        std::iter::from_fn(move || {
            let start =
                memchr::memrchr(b'\n', &self.bytes[..end.checked_sub(1)?]).map_or(0, |it| it + 1);
            let line = &self.bytes[start..std::mem::replace(&mut end, start)];
            Some((LogPosition { offset: self.start.offset + start as u64, ..self.start }, line))
        })
    }
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.part, self.offset)
    }
}

impl FromStr for LogPosition {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = |digits: &str| {
            let is_plain = digits.len() <= 16
                && digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
            u64::from_str_radix(digits, 16).ok().filter(|_| is_plain)
        };
        let parsed = text.split_once('-').and_then(|(a, b)| Some((number(a)?, number(b)?)));
        let (part, offset) =
            parsed.ok_or_else(|| Invalid::new("expected a cursor that this call gave"))?;
        Ok(Self { part, offset })
    }
}

serde_as_text!(LogPosition);

crate::domain::schema::schemas! {
    LogPosition => { "type": "string", "pattern": "^[0-9a-f]{1,16}-[0-9a-f]{1,16}$" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(log: &AuditLog, after: Option<LogPosition>) -> Vec<String> {
        let (mut before, mut lines) = (log.end().unwrap(), Vec::new());
        while let Some(block) = log.block(before, after).unwrap() {
            lines
                .extend(block.lines().map(|(_, it)| String::from_utf8_lossy(it).trim().to_owned()));
            before = block.start;
        }
        lines
    }

    #[test]
    fn each_whole_line_is_read_once_across_blocks_and_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.jsonl");
        assert!(AuditLog::of_file(&path).unwrap().is_none());
        let lines = Vec::from_iter((0..5000).map(|n| format!("{n}{}", "x".repeat(n % 1500))));
        fs::write(&path, lines[..4000].join("\n") + "\n").unwrap();
        let seen = AuditLog::of_file(&path).unwrap().unwrap().end().unwrap();
        fs::rename(&path, path.with_added_extension("1")).unwrap();
        fs::write(&path, lines[4000..].join("\n") + "\nhalf a li").unwrap();

        let log = AuditLog::of_file(&path).unwrap().unwrap();
        assert!(read(&log, None).iter().eq(lines.iter().rev()));
        assert!(read(&log, Some(seen)).iter().eq(lines[4000..].iter().rev()));
        assert_eq!(read(&log, Some(log.end().unwrap())).len(), 0);
    }
}
