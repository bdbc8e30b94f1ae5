//! PostgreSQL, for a fleet.

mod url;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::sql::{Database, Row, RowsMarker, SqlParams, SqlValue, Statement, Step, fill};
use url::CONNECT_TIMEOUT;
pub use url::Server;

/// In a burst the tables outgrow their statistics, and the planner would then read a whole table, or
/// compile the query, for each batch.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off; SET LOCAL jit = off";

/// The lock gives PostgreSQL the one writer at a time that SQLite has, and with it commit order.
/// The server throws out a node that stalls while it has the lock. Nothing here outlives the
/// transaction, so a pooler may stand in between.
const LOCK: &str = "SET LOCAL idle_in_transaction_session_timeout = '3s';
    SET LOCAL lock_timeout = '5s';
    SELECT pg_advisory_xact_lock(31647739056321134)";

/// Connects when it is first used, and again after any failure.
pub struct Postgres {
    server: Arc<Server>,
    /// The longest that one round trip may take.
    timeout: Duration,
    connection: Option<Connection>,
}

/// Has its own runtime, so that a busy node is not slow to release the fleet's write lock.
struct Connection {
    client: Client,
    runtime: OwnRuntime,
}

struct OwnRuntime(Option<Runtime>);

impl Postgres {
    pub fn new(server: Arc<Server>, timeout: Duration) -> Self {
        Self { server, timeout, connection: None }
    }

    fn connect(&self) -> Result<Connection> {
        let runtime = OwnRuntime(Some(Builder::new_current_thread().enable_all().build()?));
        let Server { config, tls } = &*self.server;
        let hosts = u32::try_from(config.get_hosts().len().max(1))?;
        let client = runtime.block_on(CONNECT_TIMEOUT * hosts, async {
            let (client, driver) = config.connect(tls.clone()).await?;
            let encoding = driver.parameter("server_encoding").unwrap_or("UTF8");
            ensure!(
                matches!(encoding, "UTF8" | "SQL_ASCII"),
                "the database's encoding is {encoding}; create it with ENCODING 'UTF8'"
            );
            tokio::spawn(driver);
            Ok(client)
        });
        Ok(Connection { client: client.context("cannot connect to PostgreSQL")?, runtime })
    }
}

impl Database for Postgres {
    fn clock(&self) -> &'static str {
        "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)"
    }

    fn run(&mut self, step: Step, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
        let (connection, reused) = match self.connection.take() {
            Some(connection) => (connection, true),
            None if step == Step::Commit => return Err(anyhow!("the transaction was lost")),
            None => (self.connect()?, false),
        };
        match connection
            .runtime
            .block_on(self.timeout, pipeline(&connection.client, step, statements))
        {
            Ok(rows) => {
                self.connection = Some(connection);
                Ok(rows)
            }
            // A connection that lay idle may have been closed long ago.
            Err(error) if reused && step != Step::Commit && is_disconnect(&error) => {
                drop(connection);
                self.run(step, statements)
            }
            Err(error) => Err(error),
        }
    }

    fn abort(&mut self) {
        self.connection = None;
    }
}

pub fn is_lock_timeout(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<tokio_postgres::Error>().and_then(tokio_postgres::Error::code);
    code == Some(&tokio_postgres::error::SqlState::LOCK_NOT_AVAILABLE)
}

fn is_disconnect(error: &anyhow::Error) -> bool {
    error.downcast_ref::<tokio_postgres::Error>().is_some_and(|error| {
        error.as_db_error().is_none_or(|error| error.code().code().starts_with("57P"))
    })
}

/// Each request is sent when its future is first polled, so all go in order before any response.
async fn pipeline(client: &Client, step: Step, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
    let around = async |at: &[Step], sql| match at.contains(&step) {
        true => anyhow::Ok(client.batch_execute(sql).await?),
        false => Ok(()),
    };
    let ((), (), rows, ()) = tokio::try_join!(
        biased;
        around(&[Step::Seek, Step::Begin], BEGIN),
        around(&[Step::Begin], LOCK),
        in_order(client, statements),
        around(&[Step::Seek, Step::Commit], "COMMIT"),
    )?;
    Ok(rows)
}

/// Only a short list is sure to be polled whole and in order by `try_join_all`.
async fn in_order(client: &Client, statements: &[Statement]) -> Result<Vec<Vec<Row>>> {
    const POLLED_IN_ORDER: usize = 30;
    ensure!(statements.len() <= POLLED_IN_ORDER, "too many statements for one round trip");
    try_join_all(statements.iter().map(|statement| execute(client, statement))).await
}

type Param<'a> = (Box<dyn ToSql + Sync + 'a>, Type);

async fn execute(client: &Client, statement: &Statement) -> Result<Vec<Row>> {
    let (sql, params): (_, Vec<Param<'_>>) = match &statement.params {
        SqlParams::One(values) => (statement.sql.to_string(), values.iter().map(scalar).collect()),
        SqlParams::Each(rows) => {
            let Some(first) = rows.first() else { return Ok(Vec::new()) };
            let list = |prefix: &str| {
                (1..=first.len()).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>().join(", ")
            };
            let sql = fill(&statement.sql, |marker| match marker {
                RowsMarker::Keys => "ANY($1)".into(),
                RowsMarker::Values => format!("SELECT * FROM unnest({})", list("$")),
                RowsMarker::Rows => {
                    format!("(SELECT * FROM unnest({}) AS r({}))", list("$"), list("column"))
                }
            })?;
            let arrays = (0..first.len()).map(|column| array(rows, column));
            (sql, arrays.collect())
        }
    };
    let params: Vec<_> = params.iter().map(|(value, kind)| (&**value as _, kind.clone())).collect();
    client.query_typed(&sql, &params).await?.iter().map(read).collect()
}

fn scalar(value: &SqlValue) -> Param<'_> {
    match value {
        SqlValue::Int(number) => (Box::new(number), Type::INT8),
        SqlValue::Text(text) => (Box::new(text), Type::TEXT),
    }
}

fn array(rows: &[Vec<SqlValue>], column: usize) -> Param<'_> {
    let (mut numbers, mut texts) = (Vec::new(), Vec::new());
    for row in rows {
        match &row[column] {
            SqlValue::Int(number) => numbers.push(number),
            SqlValue::Text(text) => texts.push(text),
        }
    }
    match texts.is_empty() {
        true => (Box::new(numbers), Type::INT8_ARRAY),
        false => (Box::new(texts), Type::TEXT_ARRAY),
    }
}

fn read(row: &tokio_postgres::Row) -> Result<Row> {
    let columns = row.columns().iter().enumerate().map(|(index, column)| match *column.type_() {
        Type::INT8 => row.try_get(index).map(SqlValue::Int),
        _ => row.try_get(index).map(SqlValue::Text),
    });
    Ok(Row::new(columns.collect::<Result<_, _>>()?))
}

impl OwnRuntime {
    fn block_on<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let runtime = self.0.as_ref().context("the connection is closed")?;
        let outcome = runtime.block_on(async { timeout(limit, work).await });
        outcome.map_err(|_| anyhow!("PostgreSQL did not respond in {limit:?}"))?
    }
}

/// The last handle to a store may go in async code, where a runtime must not wait for its threads.
impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
