//! What SQLite and PostgreSQL must each provide for one set of SQL to run on both.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::domain::{Segment, Time, Tokens, Usd};

pub type SharedDatabase = Arc<tokio::sync::Mutex<Box<dyn Database>>>;

/// One connection. Its calls block.
pub trait Database: Send {
    /// Runs the statements in order, in one round trip, and gives the rows of each.
    fn run(&mut self, step: Step, statements: &[Statement]) -> Result<Vec<Vec<Row>>>;

    /// Gives up the transaction, if one is open.
    fn abort(&mut self);

    /// Selects the database's own time, in milliseconds. It is the same for every node.
    fn clock(&self) -> &'static str;

    /// Marks the node as alive until this connection closes, where the backend can.
    fn mark_alive(&mut self, _node: &str) {}

    /// True only if the node is known to be alive, however long it has been silent.
    fn is_alive(&self, _node: &str) -> bool {
        false
    }

    fn query(&mut self, statement: Statement) -> Result<Vec<Row>> {
        self.run_one(Step::Read, statement)
    }

    fn run_one(&mut self, step: Step, statement: Statement) -> Result<Vec<Row>> {
        Ok(self.run(step, &[statement])?.pop().unwrap_or_default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Outside any transaction.
    Read,
    /// Like `Read`, but the planner must use an index, even if the tables' statistics are stale.
    Seek,
    /// Opens a transaction first. One writer at a time is in one, across all nodes. Rows are
    /// found as for `Seek`.
    Begin,
    /// Commits afterwards, durably.
    Commit,
}

/// The marker in the SQL of `Statement::each` that stands for its rows. It has exactly one.
#[derive(Clone, Copy)]
pub enum RowsMarker {
    /// `{rows}`: a table of `column1`, `column2` and so on.
    Rows,
    /// `{values}`: what an `INSERT` inserts.
    Values,
    /// `{keys}`: what a column must equal, for rows of one value.
    Keys,
}

/// Replaces the marker with a backend's own SQL.
pub fn fill(sql: &str, text: impl FnOnce(RowsMarker) -> String) -> Result<String> {
    let marker =
        sql.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let (before, marker, after) = match marker {
        Some((before, ("rows", after))) => (before, RowsMarker::Rows, after),
        Some((before, ("values", after))) => (before, RowsMarker::Values, after),
        Some((before, ("keys", after))) => (before, RowsMarker::Keys, after),
        _ => bail!("a statement has no place for its rows"),
    };
    Ok([before, &text(marker), after].concat())
}

#[derive(Clone)]
pub struct Statement {
    pub sql: Cow<'static, str>,
    pub params: SqlParams,
}

#[derive(Clone)]
pub enum SqlParams {
    /// For `$1`, `$2` and so on.
    One(Vec<SqlValue>),
    Each(Vec<Vec<SqlValue>>),
}

impl Statement {
    pub fn new(sql: impl Into<Cow<'static, str>>, params: Vec<SqlValue>) -> Self {
        Self { sql: sql.into(), params: SqlParams::One(params) }
    }

    /// With no rows, it is not run at all.
    pub fn each(
        sql: impl Into<Cow<'static, str>>,
        rows: impl IntoIterator<Item = Vec<SqlValue>>,
    ) -> Self {
        Self { sql: sql.into(), params: SqlParams::Each(rows.into_iter().collect()) }
    }

    /// Like `each`, but builds the SQL only if there are rows. Most statements have none.
    pub fn lazy(
        sql: impl FnOnce() -> String,
        rows: impl IntoIterator<Item = Vec<SqlValue>>,
    ) -> Self {
        let statement = Self::each("", rows);
        if statement.is_empty() { statement } else { Self { sql: sql().into(), ..statement } }
    }

    pub fn insert(
        table: &str,
        columns: &str,
        rows: impl IntoIterator<Item = Vec<SqlValue>>,
    ) -> Self {
        Self::lazy(|| format!("INSERT INTO {table} ({columns}) {{values}}"), rows)
    }

    /// Inserts or replaces rows, which hold the columns of `key` and then those of `rest`.
    pub fn upsert(
        table: &str,
        key: &str,
        rest: &str,
        rows: impl IntoIterator<Item = Vec<SqlValue>>,
    ) -> Self {
        let sql = || {
            let sets: String =
                rest.split(", ").flat_map(|it| [", ", it, " = excluded.", it]).skip(1).collect();
            format!(
                "INSERT INTO {table} ({key}, {rest}) {{values}} ON CONFLICT ({key}) DO UPDATE SET {sets}"
            )
        };
        Self::lazy(sql, rows)
    }

    pub fn is_empty(&self) -> bool {
        matches!(&self.params, SqlParams::Each(rows) if rows.is_empty())
    }
}

/// Collects the parameters of a statement that is built clause by clause.
#[derive(Default)]
pub struct Binder(pub Vec<SqlValue>);

impl Binder {
    /// Returns the value's placeholder, such as `$3`.
    pub fn bind(&mut self, value: impl Into<SqlValue>) -> String {
        self.0.push(value.into());
        format!("${}", self.0.len())
    }

    /// The `AND` clauses for those conditions, such as `time <`, that have a value.
    pub fn and<const N: usize>(
        &mut self,
        tests: [(&str, Option<impl Into<SqlValue>>); N],
    ) -> String {
        let clause =
            |(test, value): (_, Option<_>)| Some(format!(" AND {test} {}", self.bind(value?)));
        tests.into_iter().filter_map(clause).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SqlValue {
    Int(Option<i64>),
    Text(Option<String>),
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::store::sql::SqlValue::from($value)),*] };
}
pub(super) use values;

impl SqlValue {
    pub fn json(value: &impl Serialize) -> Self {
        Self::Text(Some(serde_json::to_string(value).expect("stored types have text keys")))
    }
}

macro_rules! value_from {
    ($($name:ident: $type:ty => $value:expr;)*) => {$(
        impl From<$type> for SqlValue {
            fn from($name: $type) -> Self {
                $value
            }
        }
    )*};
}

value_from! {
    number: i64 => Self::Int(Some(number));
    count: u64 => i64::try_from(count).unwrap_or(i64::MAX).into();
    amount: Usd => amount.nanos().into();
    time: Time => time.millis().into();
    text: &str => text.to_owned().into();
    text: Option<&str> => text.map_or(Self::Text(None), Self::from);
    name: &Segment => name.as_str().into();
    name: Option<&Segment> => name.map(Segment::as_str).into();
}

/// PostgreSQL refuses NUL in text, and one such model name would fail a whole batch for good.
impl From<String> for SqlValue {
    fn from(text: String) -> Self {
        Self::Text(Some(if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }))
    }
}

/// Read column by column, from the left.
pub struct Row(std::vec::IntoIter<SqlValue>);

impl Row {
    pub fn new(values: Vec<SqlValue>) -> Self {
        Self(values.into_iter())
    }

    /// NULL reads as zero.
    pub fn int(&mut self) -> Result<i64> {
        match self.0.next() {
            Some(SqlValue::Int(number)) => Ok(number.unwrap_or(0)),
            _ => bail!("a stored column is not a number"),
        }
    }

    pub fn count(&mut self) -> Result<u64> {
        self.int()?.try_into().context("a stored count is negative")
    }

    pub fn usd(&mut self) -> Result<Usd> {
        self.int().map(Usd::from_nanos)
    }

    pub fn time(&mut self) -> Result<Time> {
        self.int().map(Time::from_millis)
    }

    pub fn tokens(&mut self) -> Result<Tokens> {
        Ok(Tokens {
            input: self.count()?,
            cache_read: self.count()?,
            cache_write: self.count()?,
            output: self.count()?,
        })
    }

    pub fn optional<T: FromStr<Err: Into<anyhow::Error>>>(&mut self) -> Result<Option<T>> {
        match self.0.next() {
            Some(SqlValue::Text(Some(text))) => text.parse().map(Some).map_err(Into::into),
            Some(SqlValue::Text(None) | SqlValue::Int(None)) => Ok(None),
            _ => bail!("a stored column is not text"),
        }
    }

    pub fn text<T: FromStr<Err: Into<anyhow::Error>>>(&mut self) -> Result<T> {
        self.optional()?.context("a stored column is empty")
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_str(&self.text::<String>()?).context("a stored record cannot be read")
    }
}

/// The only row of a result.
pub fn only(rows: Vec<Row>) -> Result<Row> {
    rows.into_iter().next().context("a row that the store needs is missing")
}

/// The first column of each row.
pub fn texts<T: FromStr<Err: Into<anyhow::Error>>, C: FromIterator<T>>(
    rows: Vec<Row>,
) -> Result<C> {
    rows.into_iter().map(|mut row| row.text()).collect()
}
