//! Captured requests. They are large and can be lost, so they have a connection of their own, never
//! take the fleet's write lock, and in SQLite have a file of their own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use zstd::bulk::Compressor;

use super::error::StoreError;
use super::open::Backend;
use super::postgres::{Postgres, Server};
use super::sql::{Database, Statement, Step, only, values};
use super::sqlite::Sqlite;
use crate::domain::{RequestId, SessionId, Time};

const TIMEOUT: Duration = Duration::from_secs(60);
/// About what a row and its index entries take beyond its text.
const ROW_OVERHEAD: u64 = 256;
/// A page of rows is read whole, so it ends once it has this many bytes.
const PAGE_SIZE: u64 = 4 << 20;
const DELETED_AT_ONCE: u64 = 2_000;

thread_local! {
    /// Setting one up costs as much as compressing a small entry.
    static COMPRESSOR: RefCell<Compressor<'static>> =
        RefCell::new(Compressor::new(1).expect("the level is valid"));
}

/// An entry is compressed, and in base64. Its key is the request's time and id, so it sorts by time.
const SCHEMA: [&str; 5] = [
    "CREATE TABLE IF NOT EXISTS captures (key TEXT NOT NULL, session TEXT NOT NULL,
        expires BIGINT NOT NULL, size BIGINT NOT NULL, is_call BIGINT NOT NULL, entry TEXT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS captures_by_session ON captures (session, key, expires, size, is_call)",
    "CREATE INDEX IF NOT EXISTS captures_by_age ON captures (key, size)",
    "CREATE INDEX IF NOT EXISTS captures_by_expiry ON captures (expires)",
    "CREATE TABLE IF NOT EXISTS skipped_captures
        (session TEXT PRIMARY KEY, expires BIGINT NOT NULL, count BIGINT NOT NULL)",
];
/// The rows of session `$1` from the key `$2` on that have not expired at `$3`.
const READABLE: &str = "FROM captures WHERE session = $1 AND key >= $2 AND expires > $3";

/// Its methods block.
pub struct CaptureStore {
    location: Location,
    /// `None` until there is something to read or write.
    connection: Mutex<Option<Box<dyn Database>>>,
}

enum Location {
    File(PathBuf),
    Postgres(Arc<Server>),
}

pub struct CaptureRow {
    key: String,
    session: SessionId,
    is_call: bool,
    entry: String,
}

/// Which of a session's entries to read.
#[derive(Clone)]
pub struct CaptureQuery {
    pub session: SessionId,
    /// Older ones are past the retention that is now set, even if they were stored under a longer one.
    pub since: Time,
    pub only_calls: bool,
}

/// An entry's text, and the cursor that names it.
pub struct StoredCapture {
    pub key: String,
    pub entry: Vec<u8>,
}

impl CaptureRow {
    pub fn new(
        session: SessionId,
        time: Time,
        id: RequestId,
        is_call: bool,
        entry: &[u8],
    ) -> Result<Self, StoreError> {
        let entry = COMPRESSOR.with_borrow_mut(|it| it.compress(entry));
        let entry = entry.map_err(|it| StoreError::Unavailable(it.to_string()))?;
        let entry = STANDARD_NO_PAD.encode(entry);
        Ok(Self { key: format!("{}{id}", key_at(time)), session, is_call, entry })
    }

    pub fn size(&self) -> u64 {
        self.entry.len() as u64 + ROW_OVERHEAD
    }
}

fn key_at(time: Time) -> String {
    format!("{:015}", time.millis().max(0))
}

impl CaptureStore {
    /// It connects to nothing yet.
    pub fn beside(backend: &Backend) -> Result<Self> {
        let location = match backend {
            Backend::Sqlite(path) => Location::File(path.with_file_name("captures.db")),
            Backend::Postgres { url, tls } => {
                let server = Server::parse(url, (**tls).clone());
                Location::Postgres(Arc::new(server.context("cannot open the fleet's store")?))
            }
        };
        Ok(Self { location, connection: Mutex::default() })
    }

    /// `skipped` has the number of each session's requests that were left out.
    pub fn add(
        &self,
        rows: Vec<CaptureRow>,
        skipped: BTreeMap<SessionId, u64>,
        expires: Time,
    ) -> Result<(), StoreError> {
        let rows = rows.into_iter().map(|row| {
            values![
                row.key.as_str(),
                &row.session,
                expires,
                row.size(),
                u64::from(row.is_call),
                row.entry
            ]
        });
        let count = "INSERT INTO skipped_captures (session, expires, count) {values} ON CONFLICT (session)
            DO UPDATE SET expires = excluded.expires, count = skipped_captures.count + excluded.count";
        let writes = [
            Statement::insert("captures", "key, session, expires, size, is_call, entry", rows),
            Statement::each(count, skipped.iter().map(|(id, count)| values![id, expires, *count])),
        ];
        self.with(true, |database| self.write(database, &writes).map(drop))
    }

    /// The bytes that a session's captures take, and how many requests were left out of them.
    pub fn totals(&self, session: &SessionId, since: Time) -> Result<(u64, u64), StoreError> {
        let select = format!(
            "SELECT (SELECT CAST(SUM(size) AS BIGINT) {READABLE}),
                (SELECT count FROM skipped_captures WHERE session = $1)"
        );
        let select = Statement::new(select, values![session, key_at(since), Time::now()]);
        self.with(false, |database| {
            let mut row = only(database.run_one(Step::Seek, select)?)?;
            Ok((row.count()?, row.count()?))
        })
    }

    /// The first entries after a cursor: at most `limit`, and fewer if they are large.
    pub fn after(
        &self,
        query: &CaptureQuery,
        cursor: &str,
        limit: u64,
    ) -> Result<Vec<StoredCapture>, StoreError> {
        self.page(query, "key > $5 ORDER BY key", cursor, limit)
    }

    /// The same for the last entries up to a cursor and including it.
    pub fn up_to(
        &self,
        query: &CaptureQuery,
        cursor: &str,
        limit: u64,
    ) -> Result<Vec<StoredCapture>, StoreError> {
        self.page(query, "key <= $5 ORDER BY key DESC", cursor, limit)
    }

    fn page(
        &self,
        query: &CaptureQuery,
        range: &str,
        cursor: &str,
        limit: u64,
    ) -> Result<Vec<StoredCapture>, StoreError> {
        let select = |columns: &str, limit: u64| {
            let CaptureQuery { session, since, only_calls } = query;
            let (now, is_call) = (Time::now(), u64::from(*only_calls));
            Statement::new(
                format!("SELECT {columns} {READABLE} AND is_call >= $4 AND {range} LIMIT $6"),
                values![session, key_at(*since), now, is_call, cursor.to_owned(), limit],
            )
        };
        self.with(false, |database| {
            let (mut count, mut size) = (0, 0);
            for mut row in database.run_one(Step::Seek, select("size", limit))? {
                if size < PAGE_SIZE {
                    (count, size) = (count + 1, size + row.count()?);
                }
            }
            let (mut page, mut size) = (Vec::new(), 0);
            for mut row in database.run_one(Step::Seek, select("key, entry", count))? {
                if size < PAGE_SIZE {
                    let (key, entry) =
                        (row.text()?, STANDARD_NO_PAD.decode(row.text::<String>()?)?);
                    let entry = zstd::decode_all(&entry[..])?;
                    size += entry.len() as u64;
                    page.push(StoredCapture { key, entry });
                }
            }
            Ok(page)
        })
    }

    /// Deletes what has expired or is from before `since`, and then the oldest until the rest fits.
    pub fn sweep(&self, since: Time, max_size: u64) -> Result<(), StoreError> {
        let expired = [
            "DELETE FROM captures WHERE key IN
                (SELECT key FROM captures WHERE expires <= $1 LIMIT $2) RETURNING size",
            "DELETE FROM skipped_captures WHERE session IN
                (SELECT session FROM skipped_captures WHERE expires <= $1 LIMIT $2) RETURNING count",
        ];
        let expired = expired.map(|sql| Statement::new(sql, values![Time::now(), DELETED_AT_ONCE]));
        // The connection is free for others between two rounds.
        while self.with(false, |database| self.write(database, &expired))? > 0 {}

        let total = Statement::new("SELECT CAST(SUM(size) AS BIGINT) FROM captures", values![]);
        let mut size = self.with(false, |database| only(database.query(total)?)?.count())?;
        let mut delete_oldest = |database: &mut dyn Database| {
            let select = "SELECT key, size FROM captures ORDER BY key LIMIT $1";
            let mut last = None;
            for mut row in
                database.run_one(Step::Seek, Statement::new(select, values![DELETED_AT_ONCE]))?
            {
                let key: String = row.text()?;
                if key >= key_at(since) && size <= max_size {
                    break;
                }
                (last, size) = (Some(key), size.saturating_sub(row.count()?));
            }
            let Some(last) = last else { return Ok(false) };
            let delete = Statement::new("DELETE FROM captures WHERE key <= $1", values![last]);
            self.write(database, &[delete]).map(|_| true)
        };
        while self.with(false, &mut delete_oldest)? {}
        Ok(())
    }

    /// In one transaction. Gives the number of rows that the statements returned.
    fn write(&self, database: &mut dyn Database, statements: &[Statement]) -> Result<usize> {
        let takes_lock = !matches!(self.location, Location::Postgres(_));
        let rows = database.run(if takes_lock { Step::Begin } else { Step::Seek }, statements)?;
        if takes_lock {
            database.run(Step::Commit, &[])?;
        }
        Ok(rows.iter().map(Vec::len).sum())
    }

    /// Unless it `creates` the table, it gives the default where nothing has ever been captured.
    fn with<T: Default>(
        &self,
        creates: bool,
        work: impl FnOnce(&mut dyn Database) -> Result<T>,
    ) -> Result<T, StoreError> {
        let mut connection = self.connection.lock();
        let attempt = || {
            if connection.is_none() {
                *connection = self.connect(creates)?;
            }
            let Some(database) = connection.as_deref_mut() else { return Ok(T::default()) };
            work(database).inspect_err(|_| database.abort())
        };
        attempt().map_err(|error: anyhow::Error| StoreError::Unavailable(format!("{error:#}")))
    }

    fn connect(&self, creates: bool) -> Result<Option<Box<dyn Database>>> {
        let plain = |sql: &'static str| Statement::new(sql, values![]);
        let mut database: Box<dyn Database> = match &self.location {
            Location::File(path) if creates || path.exists() => {
                let mut database = Sqlite::open(path)?;
                // Or a deleted capture could still be read from the file.
                database.query(plain("PRAGMA secure_delete = ON"))?;
                Box::new(database)
            }
            Location::File(_) => return Ok(None),
            Location::Postgres(server) => {
                let mut database = Postgres::new(server.clone(), TIMEOUT);
                let found = plain("SELECT COUNT(to_regclass('captures'))");
                match only(database.query(found)?)?.count()? {
                    0 if creates => Box::new(database),
                    0 => return Ok(None),
                    _ => return Ok(Some(Box::new(database))),
                }
            }
        };
        database.run(Step::Begin, &SCHEMA.map(plain))?;
        database.run(Step::Commit, &[])?;
        Ok(Some(database))
    }
}
