//! Reading the ledger, which has one entry for each charged call: entry by entry, and as sums.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::handle::Store;
use super::labels::value_in_ledger;
use super::rows::{LEDGER_COLUMNS, label_tag, read_entry};
use super::sql::{Binder, Database, Row, SqlValue, Statement, only, values};
use super::sums::{AMOUNTS, DAY_MILLIS, SESSION, TOTAL};
use crate::domain::{Invalid, LedgerEntry, Segment, SessionId, Time, Tokens, Usd};

const MAX_GROUPS: usize = 8;
const MAX_ROWS: usize = 500_000;
/// Up to this many entries that are not summed yet are all read, whatever their times.
const SHORT_TAIL: u64 = 100_000;
/// Two more groupings of `select_top_sums`: its keys, and all calls that have the label.
const TOP: &str = "top";
const LABELLED: &str = "labelled";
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
    /// Only so many rows, the costliest first.
    pub top: Option<usize>,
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
    /// With a pool, only its entries are given.
    pub async fn ledger(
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

    /// Sorted by keys, unless the query has a `top`.
    pub async fn report(&self, query: ReportQuery) -> Result<Vec<ReportRow>, StoreError> {
        if query.by.len() > MAX_GROUPS {
            return Err(StoreError::Invalid(format!(
                "a report has at most {MAX_GROUPS} groupings"
            )));
        }
        let rows = self.reports.read(move |database| Ok(query.sort(query.run(database)?))).await?;
        rows.ok_or_else(|| {
            StoreError::Invalid(format!(
                "the report has more than {MAX_ROWS} rows: ask for a shorter time or fewer groupings"
            ))
        })
    }
}

/// How much of a period the daily sums cover.
struct SummedPart {
    days: Range<i64>,
    /// The last entry that is in the sums, and the last of all.
    summed: u64,
    newest: u64,
}

impl SummedPart {
    fn of(period: &Range<i64>, database: &mut dyn Database) -> Result<Self> {
        let select =
            "SELECT summed_seq, seq, summed_since, (SELECT MIN(time) FROM ledger) FROM postern";
        let mut marks = only(database.query(Statement::new(select, values![]))?)?;
        let (summed, newest) = (marks.count()?, marks.count()?);
        let (oldest_summed, oldest) = (marks.int()?, marks.int()?);
        // A day's sums still count the entries that retention has deleted from it.
        let first = match oldest {
            0 => i64::MAX,
            _ if oldest > oldest_summed => oldest,
            _ => 0,
        };
        let first = period.start.max(first).saturating_add(DAY_MILLIS - 1);
        let days = first / DAY_MILLIS * DAY_MILLIS..period.end / DAY_MILLIS * DAY_MILLIS;
        Ok(Self { days, summed, newest })
    }
}

impl ReportQuery {
    /// Whole days come from the daily sums, as far as those go, and the rest from the entries.
    fn run(&self, database: &mut dyn Database) -> Result<Vec<ReportRow>> {
        let (since, until) = (self.since.map(Time::millis), self.until.map(Time::millis));
        let period = since.unwrap_or(i64::MIN)..until.unwrap_or(i64::MAX);
        let SummedPart { days, mut summed, newest } = SummedPart::of(&period, database)?;
        let mut report = Report::default();
        let mut parts = vec![self.select_entries(period.clone(), "time", "")];
        if let Some(name) = self.grouping().filter(|_| summed > 0 && !days.is_empty()) {
            let is_short = newest.saturating_sub(summed) < SHORT_TAIL;
            let select = match self.top {
                Some(top) if self.by.len() == 1 && name != TOTAL && is_short && days == period => {
                    self.select_top_sums(&name, days.clone(), top, summed)
                }
                _ => self.select_sums(&name, days.clone()),
            };
            for mut row in database.query(select)? {
                summed = row.count()?;
                self.add_sums(row, &mut report)?;
            }
            // `+ 0` keeps the planner from using that column's index.
            let time = if is_short { "time + 0" } else { "time" };
            let tail = format!("AND seq > {summed} AND seq <= {newest}");
            parts = vec![self.select_entries(days.clone(), time, &tail)];
            let edges = [period.start..days.start, days.end..period.end];
            let edges = edges.into_iter().filter(|edge| !edge.is_empty());
            parts.extend(edges.map(|edge| self.select_entries(edge, "time", "")));
        }
        for part in parts {
            for row in database.query(part)? {
                let (keys, sums) = self.read(row)?;
                report.add(keys, sums);
            }
        }
        let rows = report.0.into_iter().filter(|(keys, sums)| keys.is_empty() || sums[0] > 0);
        Ok(rows.map(ReportRow::new).collect())
    }

    fn add_sums(&self, mut row: Row, report: &mut Report) -> Result<()> {
        let (grouping, (keys, sums)) = (row.text::<String>()?, self.read(row)?);
        // Calls that lack a label have no sums of their own: they are the total less the others.
        if let Some(place) = self.label_place().filter(|_| ![TOTAL, TOP].contains(&&*grouping)) {
            let mut unlabelled = keys.clone();
            unlabelled[place] = None;
            report.add(unlabelled, sums.map(|sum| -sum));
        }
        if grouping != LABELLED {
            report.add(keys, sums);
        }
        Ok(())
    }

    /// `None` if there are too many, in which case some were not read.
    fn sort(&self, mut rows: Vec<ReportRow>) -> Option<Vec<ReportRow>> {
        if rows.len() > MAX_ROWS {
            return None;
        }
        let Some(top) = self.top else {
            rows.sort_unstable_by(|a, b| a.keys.cmp(&b.keys));
            return Some(rows);
        };
        let costliest = |a: &ReportRow, b: &ReportRow| {
            (b.cost_usd, b.calls, &a.keys).cmp(&(a.cost_usd, a.calls, &b.keys))
        };
        if rows.len() > top {
            rows.select_nth_unstable_by(top, costliest);
            rows.truncate(top);
        }
        rows.sort_unstable_by(costliest);
        Some(rows)
    }

    /// The name of the daily sums that have all that is asked for, if any have.
    fn grouping(&self) -> Option<String> {
        let mut names = self.by.iter().filter_map(|by| match by {
            GroupBy::Session => Some(SESSION.to_owned()),
            GroupBy::Label(key) => Some(label_tag(key)),
            _ => None,
        });
        let name = names.next().unwrap_or_else(|| TOTAL.to_owned());
        // One session's entries are few, and have an index.
        (names.next().is_none() && self.session.is_none()).then_some(name)
    }

    fn label_place(&self) -> Option<usize> {
        self.by.iter().position(|by| matches!(by, GroupBy::Label(_)))
    }

    /// Each row starts with the last entry that is summed, as of the same moment, and its grouping.
    fn select_sums(&self, name: &str, days: Range<i64>) -> Statement {
        let mut binder = Binder::default();
        let keys = self.by.iter().map(|by| match by {
            GroupBy::Session | GroupBy::Label(_) => "value".to_owned(),
            column => column.to_string(),
        });
        let keys = Vec::from_iter(["name".to_owned()].into_iter().chain(keys)).join(", ");
        let mut names = binder.bind(name);
        if self.label_place().is_some() {
            names += &format!(", '{TOTAL}'");
        }
        let tests = binder.and([("day >=", Some(days.start)), ("day <", Some(days.end))]);
        let sql = format!(
            "SELECT (SELECT summed_seq FROM postern), {keys}, {} FROM ledger_sums
            WHERE name IN ({names}) {tests} {} GROUP BY {keys} LIMIT {}",
            sum_columns("calls"),
            self.filters(&mut binder),
            2 * MAX_ROWS + 1
        );
        Statement::new(sql, binder.0)
    }

    /// Like `select_sums`, but only for the keys that can be among the `top`: those that lead in the
    /// sums, and those that have entries after `summed`.
    fn select_top_sums(&self, name: &str, days: Range<i64>, top: usize, summed: u64) -> Statement {
        let mut binder = Binder::default();
        let (name, key) = (binder.bind(name), self.by[0].column(&mut binder));
        let tests = binder.and([("day >=", Some(days.start)), ("day <", Some(days.end))])
            + &self.filters(&mut binder);
        let from = |name: &str| format!("FROM ledger_sums WHERE name = {name} {tests}");
        let select = |grouping: &str, key: &str, name: &str| {
            let (mark, sums) = ("(SELECT summed_seq FROM postern)", sum_columns("calls"));
            format!("SELECT {mark}, '{grouping}', {key}, {sums} {}", from(name))
        };
        let mut sql = format!(
            "{} AND (value IN (SELECT value {} GROUP BY value
                    ORDER BY SUM(CAST(cost AS DOUBLE PRECISION)) DESC, SUM(calls) DESC, value LIMIT {top})
                OR value IN (SELECT {key} FROM ledger WHERE seq > {summed})) GROUP BY value",
            select(TOP, "value", &name),
            from(&name)
        );
        if self.label_place().is_some() {
            sql += &format!(" UNION ALL {}", select(TOTAL, "NULL", &format!("'{TOTAL}'")));
            sql += &format!(" UNION ALL {}", select(LABELLED, "NULL", &name));
        }
        Statement::new(sql, binder.0)
    }

    fn select_entries(&self, period: Range<i64>, time: &str, also: &str) -> Statement {
        let mut binder = Binder::default();
        let mut columns: Vec<_> = self.by.iter().map(|by| by.column(&mut binder)).collect();
        columns.push(sum_columns("1"));
        let mut sql = format!("SELECT {} FROM ledger WHERE true {also}", columns.join(", "));
        sql += &binder.and([
            (&format!("{time} >="), Some(period.start).filter(|it| *it > i64::MIN)),
            (&format!("{time} <"), Some(period.end).filter(|it| *it < i64::MAX)),
        ]);
        sql += &self.filters(&mut binder);
        if !self.by.is_empty() {
            let places: Vec<_> = (1..=self.by.len()).map(|place| place.to_string()).collect();
            sql += &format!(" GROUP BY {} LIMIT {}", places.join(", "), MAX_ROWS + 1);
        }
        Statement::new(sql, binder.0)
    }

    fn filters(&self, binder: &mut Binder) -> String {
        binder.and([
            ("session =", self.session.as_ref().map(SqlValue::from)),
            ("profile =", self.profile.as_deref().map(SqlValue::from)),
            ("pool =", self.pool.as_ref().map(SqlValue::from)),
        ])
    }

    fn read(&self, mut row: Row) -> Result<(Keys, Sums)> {
        let keys = self.by.iter().map(|by| match by {
            GroupBy::Day => Ok(Some(row.time()?.timestamp().strftime("%F").to_string())),
            _ => row.optional(),
        });
        let keys = keys.collect::<Result<_>>()?;
        let mut sums: Sums = [row.int()?.into(), row.int()?.into(), 0, 0, 0, 0, 0];
        for sum in &mut sums[2..] {
            *sum = i128::from(row.int()?) * i128::from(HALF) + i128::from(row.int()?);
        }
        Ok((keys, sums))
    }
}

/// `calls` is what one row counts for.
fn sum_columns(calls: &str) -> String {
    let halves =
        AMOUNTS[2..].iter().flat_map(|it| ["/", "%"].map(|by| format!("{it} {by} {HALF}")));
    let columns = [calls.to_owned(), "estimated".to_owned()].into_iter().chain(halves);
    Vec::from_iter(columns.map(|of| format!("CAST(SUM({of}) AS BIGINT)"))).join(", ")
}

type Keys = Vec<Option<String>>;
/// In the order of `AMOUNTS`.
type Sums = [i128; AMOUNTS.len()];

#[derive(Default)]
struct Report(HashMap<Keys, Sums>);

impl Report {
    fn add(&mut self, keys: Keys, sums: Sums) {
        self.0.entry(keys).or_default().iter_mut().zip(sums).for_each(|(sum, more)| *sum += more);
    }
}

impl ReportRow {
    fn new((keys, sums): (Keys, Sums)) -> Self {
        let [calls, estimated, input, cache_read, cache_write, output, cost] =
            sums.map(|sum| u64::try_from(sum.max(0)).unwrap_or(u64::MAX));
        let tokens = Tokens { input, cache_read, cache_write, output };
        let cost_usd = i64::try_from(cost).map_or(Usd::MAX, Usd::from_nanos);
        Self { keys, calls, estimated, tokens, cost_usd }
    }
}

impl GroupBy {
    fn column(&self, binder: &mut Binder) -> String {
        match self {
            Self::Label(key) => value_in_ledger(&binder.bind(label_tag(key))),
            Self::Day => format!("time / {DAY_MILLIS} * {DAY_MILLIS}"),
            // For the plain column, SQLite would read the whole ledger in the order of its index.
            Self::Session => "session || ''".to_owned(),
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
