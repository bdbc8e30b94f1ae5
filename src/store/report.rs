//! Reading the ledger, which has one entry for each charged call: entry by entry, and as sums.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::handle::Store;
use super::labels::value_in_ledger;
use super::rows::{LEDGER_COLUMNS, label_tag, read_entry};
use super::sql::{Binder, Row, SqlValue, Statement};
use crate::domain::{Invalid, LedgerEntry, Segment, SessionId, Time, Tokens, Usd};

const MAX_GROUPS: usize = 8;
const MAX_ROWS: usize = 500_000;
const DAY_MILLIS: i64 = 86_400_000;
/// Amounts are summed in two halves, so that no upstream's absurd count can overflow a report.
const HALF: u64 = 1 << 31;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GroupBy {
    Session,
    /// The value that the session had for this key when the call was charged.
    Label(String),
    Profile,
    Pool,
    Model,
    Service,
    /// The UTC day on which the call began.
    Day,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReportQuery {
    /// With none, the report is one row of totals.
    pub by: Vec<GroupBy>,
    pub since: Option<Time>,
    /// Not included.
    pub until: Option<Time>,
    pub session: Option<SessionId>,
    pub profile: Option<String>,
    pub pool: Option<Segment>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ReportRow {
    /// One for each of `by`. `None` for calls with no such label, or no pool.
    pub keys: Vec<Option<String>>,
    pub calls: u64,
    /// How many of the calls were estimated.
    pub estimated: u64,
    pub tokens: Tokens,
    pub cost_usd: Usd,
}

impl Store {
    /// The entries after a cursor, each with its own cursor. Zero is the start. Entries are numbered
    /// in commit order, so none ever appears before one that has been read.
    pub async fn ledger(
        &self,
        after: u64,
        limit: usize,
    ) -> Result<Vec<(u64, LedgerEntry)>, StoreError> {
        self.ledger_of(None, after, limit).await
    }

    /// Like [`Self::ledger`], and with a pool, only its entries.
    pub async fn ledger_of(
        &self,
        pool: Option<Segment>,
        after: u64,
        limit: usize,
    ) -> Result<Vec<(u64, LedgerEntry)>, StoreError> {
        let mut binder = Binder::default();
        let after = binder.bind(after);
        let (pool, limit) = (binder.and([("pool =", pool.as_ref())]), binder.bind(limit as u64));
        let sql = format!(
            "SELECT {LEDGER_COLUMNS} FROM ledger WHERE seq > {after} {pool} ORDER BY seq LIMIT {limit}"
        );
        self.lists.select(Statement::new(sql, binder.0), read_entry).await
    }

    /// Sorted by keys.
    pub async fn report(&self, query: ReportQuery) -> Result<Vec<ReportRow>, StoreError> {
        if query.by.len() > MAX_GROUPS {
            return Err(StoreError::Invalid(format!(
                "a report has at most {MAX_GROUPS} groupings"
            )));
        }
        let mut rows = self.reports.select(query.select(), move |row| query.read(row)).await?;
        if rows.len() > MAX_ROWS {
            return Err(StoreError::Invalid(format!(
                "the report has more than {MAX_ROWS} rows: ask for a shorter time or fewer groupings"
            )));
        }
        rows.sort_by(|a, b| a.keys.cmp(&b.keys));
        Ok(rows)
    }
}

impl ReportQuery {
    fn select(&self) -> Statement {
        let mut binder = Binder::default();
        let mut columns: Vec<_> = self.by.iter().map(|by| by.column(&mut binder)).collect();
        let sum = |of: &str| format!("CAST(SUM({of}) AS BIGINT)");
        columns.extend(["COUNT(*)".to_owned(), sum("estimated")]);
        for amount in ["input", "cache_read", "cache_write", "output", "cost"] {
            columns
                .extend([sum(&format!("{amount} / {HALF}")), sum(&format!("{amount} % {HALF}"))]);
        }

        let mut sql = format!("SELECT {} FROM ledger WHERE true", columns.join(", "));
        sql += &binder.and([
            ("time >=", self.since.map(SqlValue::from)),
            ("time <", self.until.map(SqlValue::from)),
            ("session =", self.session.as_ref().map(SqlValue::from)),
            ("profile =", self.profile.as_deref().map(SqlValue::from)),
            ("pool =", self.pool.as_ref().map(SqlValue::from)),
        ]);
        if !self.by.is_empty() {
            let places: Vec<_> = (1..=self.by.len()).map(|place| place.to_string()).collect();
            sql += &format!(" GROUP BY {} LIMIT {}", places.join(", "), MAX_ROWS + 1);
        }
        Statement::new(sql, binder.0)
    }

    fn read(&self, mut row: Row) -> Result<ReportRow> {
        let keys = self.by.iter().map(|by| match by {
            GroupBy::Day => Ok(Some(row.time()?.timestamp().strftime("%F").to_string())),
            _ => row.optional(),
        });
        let keys = keys.collect::<Result<_>>()?;
        let (calls, estimated) = (row.count()?, row.count()?);
        let mut sum = || anyhow::Ok(row.count()?.saturating_mul(HALF).saturating_add(row.count()?));
        let tokens =
            Tokens { input: sum()?, cache_read: sum()?, cache_write: sum()?, output: sum()? };
        let cost_usd = i64::try_from(sum()?).map_or(Usd::MAX, Usd::from_nanos);
        Ok(ReportRow { keys, calls, estimated, tokens, cost_usd })
    }
}

impl GroupBy {
    fn column(&self, binder: &mut Binder) -> String {
        match self {
            Self::Label(key) => value_in_ledger(&binder.bind(label_tag(key))),
            Self::Day => format!("time / {DAY_MILLIS} * {DAY_MILLIS}"),
            column => column.to_string(),
        }
    }
}

impl fmt::Display for GroupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Label(key) => return write!(f, "label:{key}"),
            Self::Session => "session",
            Self::Profile => "profile",
            Self::Pool => "pool",
            Self::Model => "model",
            Self::Service => "service",
            Self::Day => "day",
        })
    }
}

impl FromStr for GroupBy {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if let Some(key) = text.strip_prefix("label:").filter(|key| !key.is_empty()) {
            return Ok(Self::Label(key.to_owned()));
        }
        // The labels that `postern run` gives its sessions.
        if ["project", "command"].contains(&text) {
            return Ok(Self::Label(text.to_owned()));
        }
        let plain =
            [Self::Session, Self::Profile, Self::Pool, Self::Model, Self::Service, Self::Day];
        plain.into_iter().find(|by| by.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Invalid(format!(
                "cannot group by {text:?}: use session, label:KEY, profile, pool, model, service or day"
            ))
        })
    }
}

crate::domain::serde_as_text!(GroupBy);

crate::domain::schema::schemas! {
    GroupBy => {
        "type": "string",
        "pattern": r"^(session|profile|pool|model|service|day|project|command|label:[\s\S]+)$",
    }
}
