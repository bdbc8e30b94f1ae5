//! Connects to a backend and starts the writer.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::Mutex;

use super::detector::holds_of;
use super::handle::{Store, StoreReader};
use super::postgres::{Postgres, Server, is_lock_timeout};
use super::queue::{CALL_TIMEOUT, INTERVALS, Intervals, Message, WriteQueue};
use super::schema::migrate;
use super::sql::{Database, SharedDatabase, Statement, values};
use super::sqlite::{ProcessLock, Sqlite};
use super::sweep::Retention;
use super::transaction::StoredHold;
use super::writer::StoreWriter;
use crate::domain::Secret;

/// Short enough that a node whose connection hangs is back before the others take it for dead.
const ROUND_TRIP_TIMEOUT: Duration = Duration::from_secs(6);
/// The longest that a caller waits for a listing or a report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(120);
/// A migration may index the whole ledger, and other nodes wait for it.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);

pub enum Backend {
    Sqlite(PathBuf),
    Postgres { url: Secret, tls: Box<rustls::ClientConfig> },
}

impl Store {
    /// Migrates the store and charges the holds that a crash left behind. What is past its
    /// retention is deleted from then on.
    pub async fn open(backend: Backend, retention: Retention) -> Result<Self> {
        start(connect(backend).await?, retention, INTERVALS).await
    }
}

pub struct Opened {
    /// For the writer, the feed, lookups, lists and reports, in that order.
    pub connections: [SharedDatabase; 5],
    /// Holds whose node is known to be dead.
    orphans: Vec<StoredHold>,
    process_lock: Option<File>,
}

pub async fn connect(backend: Backend) -> Result<Opened> {
    let opened = tokio::task::spawn_blocking(move || match backend {
        Backend::Sqlite(path) => {
            sqlite(&path).with_context(|| format!("cannot open the store {}", path.display()))
        }
        Backend::Postgres { url, tls } => {
            Server::parse(&url, *tls).and_then(postgres).context("cannot open the fleet's store")
        }
    });
    opened.await?
}

pub async fn start(opened: Opened, retention: Retention, intervals: Intervals) -> Result<Store> {
    let Opened { connections: [writer, feed, lookups, lists, reports], orphans, process_lock } =
        opened;
    let (queue, inbox) = WriteQueue::new(intervals);
    let writing = Arc::clone(&writer);
    let writer = StoreWriter::new(writer, inbox, retention, intervals);
    std::thread::Builder::new().name("store".into()).spawn(move || {
        writer.run();
        drop(process_lock);
    })?;
    if !orphans.is_empty() {
        tracing::warn!("charging {} calls that the last run left unsettled", orphans.len());
        orphans.into_iter().for_each(|hold| queue.send(Message::Job(hold.forfeit())));
        queue.flush().await?;
    }
    let reader =
        |connection, timeout| StoreReader { connection, timeout, after: Some(queue.clone()) };
    Ok(Store {
        feed: StoreReader { after: None, ..reader(feed, CALL_TIMEOUT) },
        lookups: reader(lookups, CALL_TIMEOUT),
        lists: reader(lists, REPORT_TIMEOUT),
        reports: reader(reports, REPORT_TIMEOUT),
        last_event: Arc::default(),
        queue,
        writing,
    })
}

fn sqlite(path: &Path) -> Result<Opened> {
    let process_lock = ProcessLock::acquire(path)?;
    let mut writer = Sqlite::open(path)?;
    if process_lock.alone {
        writer.shorten_log();
    }
    migrate(&mut writer)?;
    let orphans = if process_lock.alone { holds_of(&mut writer, None)? } else { Vec::new() };
    if process_lock.alone {
        // No lease need be waited out. On a full disk this fails, and they then run out by themselves.
        let release = "UPDATE webhooks SET node = NULL WHERE node IS NOT NULL";
        let _ = writer.query(Statement::new(release, values![]));
    }
    let reader = || Sqlite::reader(path);
    let connections = [writer, reader()?, reader()?, reader()?, reader()?].map(shared);
    Ok(Opened { connections, orphans, process_lock: Some(process_lock.share()?) })
}

fn postgres(server: Server) -> Result<Opened> {
    let server = Arc::new(server);
    let connection = |timeout| Postgres::new(Arc::clone(&server), timeout);
    let deadline = Instant::now() + MIGRATION_TIMEOUT;
    while let Err(error) = migrate(&mut connection(MIGRATION_TIMEOUT)) {
        if !is_lock_timeout(&error) || Instant::now() > deadline {
            return Err(error);
        }
        tracing::info!("waiting for the store, which another node may be migrating");
    }
    let (short, long) = (ROUND_TRIP_TIMEOUT, REPORT_TIMEOUT);
    let connections = [short, short, short, long, long].map(connection).map(shared);
    Ok(Opened { connections, orphans: Vec::new(), process_lock: None })
}

fn shared(database: impl Database + 'static) -> SharedDatabase {
    Arc::new(Mutex::new(Box::new(database)))
}
