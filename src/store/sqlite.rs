//! SQLite, for a single machine.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::fcntl::{FcntlArg, fcntl};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::sql::{Database, Row, RowsMarker, SqlParams, SqlValue, Statement, Step, fill};

/// How long to wait for another process that is writing to the same file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const CACHED_STATEMENTS: usize = 64;
const MAX_LOG_AT_START: u64 = 1 << 20;

/// The connection, and the lock file once a node is marked alive in it.
pub struct Sqlite(Connection, Option<File>);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite gives its journal the mode of the database.
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
        let writer = Self::reader(path)?;
        writer.0.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864",
        )?;
        Ok(writer)
    }

    /// Of a database that is open already. It reads nothing, not even the schema, until it is used.
    pub fn reader(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        Ok(Self::over(connection))
    }

    /// The first to open a database reads all of its log, so short-lived processes must keep that short.
    pub fn shorten_log(&self) {
        let log = self.0.path().and_then(|path| std::fs::metadata(format!("{path}-wal")).ok());
        if log.is_some_and(|it| it.len() > MAX_LOG_AT_START) {
            self.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").ok();
        }
    }

    #[cfg(test)]
    pub fn in_memory() -> Result<Self> {
        Ok(Self::over(Connection::open_in_memory()?))
    }

    fn over(connection: Connection) -> Self {
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        Self(connection, None)
    }

    fn execute(&self, statement: &Statement) -> Result<Vec<Row>> {
        let (sql, bindings) = match &statement.params {
            SqlParams::One(values) => {
                (statement.sql.replace('$', "?"), std::slice::from_ref(values))
            }
            SqlParams::Each(rows) => {
                let Some(first) = rows.first() else { return Ok(Vec::new()) };
                (fill(&statement.sql, |marker| one_row(marker, first.len()))?, &rows[..])
            }
        };
        let mut prepared = self.0.prepare_cached(&sql)?;
        let width = prepared.column_count();
        let mut found = Vec::new();
        for values in bindings {
            for (index, value) in (1_usize..).zip(values) {
                match value {
                    SqlValue::Int(number) => prepared.raw_bind_parameter(index, number)?,
                    SqlValue::Text(text) => prepared.raw_bind_parameter(index, text)?,
                }
            }
            let mut rows = prepared.raw_query();
            while let Some(row) = rows.next()? {
                let columns = (0..width).map(|index| read(row.get_ref(index)?));
                found.push(Row::new(columns.collect::<Result<_>>()?));
            }
        }
        Ok(found)
    }
}

impl Database for Sqlite {
    fn clock(&self) -> &'static str {
        "SELECT CAST(unixepoch('subsec') * 1000 AS INTEGER)"
    }

    fn run(&mut self, step: Step, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
        if step == Step::Begin {
            self.0.prepare_cached("BEGIN IMMEDIATE")?.raw_execute()?;
        }
        let rows = statements.iter().map(|each| self.execute(each)).collect::<Result<_>>()?;
        if step == Step::Commit {
            self.0.prepare_cached("COMMIT")?.raw_execute()?;
        }
        Ok(rows)
    }

    /// The kernel keeps a lock for as long as its process lives, also while that is suspended.
    fn mark_alive(&mut self, node: &str) {
        let path = self.0.path().map(|path| Path::new(path).with_added_extension("lock"));
        self.1 = path.and_then(|path| OpenOptions::new().write(true).open(path).ok());
        if let Some(Err(error)) =
            self.1.as_ref().map(|it| fcntl(it, FcntlArg::F_OFD_SETLK(&byte_of(node))))
        {
            tracing::warn!("if this process is suspended, others will take it for dead: {error}");
        }
    }

    fn is_alive(&self, node: &str) -> bool {
        let mut lock = byte_of(node);
        let is_asked =
            self.1.as_ref().is_some_and(|it| fcntl(it, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok());
        is_asked && i32::from(lock.l_type) != libc::F_UNLCK
    }

    fn abort(&mut self) {
        if !self.0.is_autocommit()
            && let Err(error) = self.0.execute_batch("ROLLBACK")
        {
            tracing::warn!("the store could not roll back: {error}");
        }
    }
}

/// A lock on the one byte of the lock file that stands for a node.
fn byte_of(node: &str) -> libc::flock {
    let hash =
        node.bytes().fold(0_i64, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: hash & (i64::MAX >> 1), l_len: 1, l_pid: 0 }
}

/// A statement is run once for each row. For `IN` or `INSERT … SELECT`, SQLite would set up a
/// temporary table or a journal each time.
fn one_row(marker: RowsMarker, width: usize) -> String {
    match marker {
        RowsMarker::Keys => "?".into(),
        RowsMarker::Values => format!("VALUES (?{})", ", ?".repeat(width - 1)),
        RowsMarker::Rows => {
            let columns: Vec<_> = (1..=width).map(|n| format!("? AS column{n}")).collect();
            format!("(SELECT {})", columns.join(", "))
        }
    }
}

fn read(value: ValueRef<'_>) -> Result<SqlValue> {
    Ok(match value {
        ValueRef::Null => SqlValue::Int(None),
        ValueRef::Integer(number) => SqlValue::Int(Some(number)),
        ValueRef::Text(text) => SqlValue::Text(Some(std::str::from_utf8(text)?.to_owned())),
        ValueRef::Real(_) | ValueRef::Blob(_) => bail!("a stored column has the wrong type"),
    })
}

/// A shared lock held by each process that has the database open, and dropped when it dies.
pub struct ProcessLock {
    file: File,
    /// No other process has the database open, and none can open it before `share`.
    pub alone: bool,
}

impl ProcessLock {
    pub fn acquire(database: &Path) -> Result<Self> {
        let path = database.with_added_extension("lock");
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let alone = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => file.lock_shared().map(|()| false)?,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        };
        Ok(Self { file, alone })
    }

    pub fn share(self) -> Result<File> {
        if self.alone {
            self.file.unlock()?;
            self.file.lock_shared()?;
        }
        Ok(self.file)
    }
}
