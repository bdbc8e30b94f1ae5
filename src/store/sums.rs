//! Daily sums of the ledger, so that a report need not read every entry.
//!
//! They are made in the background, and no call waits for them. Any node may add the next entries.
//! A report reads those that are not summed yet from the ledger itself.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use tokio::time::{Instant, sleep};

use super::error::StoreError;
use super::handle::{Store, StoreReader};
use super::labels::{History, histories, tags_at};
use super::schema::Sequences;
use super::sql::{Database, Row, SqlValue, Statement, Step, only, values};
use crate::domain::SessionId;

pub const DAY_MILLIS: i64 = 86_400_000;
/// The names of the groupings that are not labels.
pub const TOTAL: &str = "total";
pub const SESSION: &str = "session";
pub const AMOUNTS: [&str; 7] =
    ["calls", "estimated", "input", "cache_read", "cache_write", "output", "cost"];

/// So many entries are summed at a time. Fewer are left to reports.
const BATCH: u64 = 10_000;
/// The rows that one transaction writes. Calls wait for the write lock meanwhile.
const ROWS_PER_WRITE: usize = 2_000;
/// Labels can be large, so only this many sessions' are held at a time.
const SESSIONS_AT_ONCE: usize = 500;
const CHECK_EVERY: Duration = Duration::from_secs(2);

struct Entry {
    seq: u64,
    time: i64,
    group: Group,
    amounts: Amounts,
}

/// All that a report can ask of an entry, but for its labels.
#[derive(PartialEq, Eq, Hash)]
struct Group {
    day: i64,
    session: SessionId,
    profile: String,
    pool: Option<String>,
    service: String,
    model: String,
}

/// The entries after `after` that have been read.
struct Unsummed {
    after: u64,
    newest: u64,
    entries: VecDeque<Entry>,
    histories: HashMap<SessionId, History>,
    /// How many of the first entries have their session in `histories`.
    labelled: usize,
}

/// The sums of the entries after `after`, up to `last`.
struct Batch {
    after: u64,
    last: u64,
    oldest: i64,
    /// By the columns of `ledger_sums` that are not amounts.
    rows: HashMap<Vec<SqlValue>, Amounts>,
}

#[derive(Default, Clone, Copy)]
struct Amounts([i64; AMOUNTS.len()]);

impl Store {
    /// Never returns. While it catches up, it leaves the store alone for half of the time.
    pub async fn keep_sums(&self) {
        loop {
            sleep(CHECK_EVERY).await;
            loop {
                let start = Instant::now();
                match self.sum_entries(BATCH).await {
                    Ok(true) => sleep(start.elapsed()).await,
                    Ok(false) => break,
                    Err(error) => break tracing::debug!("the ledger was not summed: {error}"),
                }
            }
        }
    }

    /// Sums up to `count` entries, if that many are waiting. False if they are not.
    pub(super) async fn sum_entries(&self, count: u64) -> Result<bool, StoreError> {
        let read = self.reports.read(move |database| Unsummed::read(database, count)).await?;
        let Some(mut unsummed) = read else { return Ok(false) };
        let writing = StoreReader { connection: Arc::clone(&self.writing), ..self.feed.clone() };
        loop {
            let next = move |it: &mut dyn Database| Ok((unsummed.next_batch(it)?, unsummed));
            let (batch, rest) = self.reports.read(next).await?;
            let write = |it: &mut dyn Database| batch.write(it).inspect_err(|_| it.abort());
            writing.read(write).await?;
            if rest.entries.is_empty() {
                return Ok(true);
            }
            unsummed = rest;
        }
    }
}

impl Unsummed {
    fn read(database: &mut dyn Database, count: u64) -> Result<Option<Self>> {
        let select = Statement::new("SELECT summed_seq, seq FROM postern", values![]);
        let mut marks = only(database.query(select)?)?;
        let (after, newest) = (marks.count()?, marks.count()?);
        if newest.saturating_sub(after) < count {
            return Ok(None);
        }
        let select = Statement::new(
            "SELECT seq, time, session, profile, pool, service, model,
                estimated, input, cache_read, cache_write, output, cost
            FROM ledger WHERE seq > $1 AND seq <= $2 ORDER BY seq LIMIT $3",
            values![after, newest, count],
        );
        let entries = database.run_one(Step::Seek, select)?.into_iter().map(read_entry);
        let entries = entries.collect::<Result<_>>()?;
        Ok(Some(Self { after, newest, entries, histories: HashMap::new(), labelled: 0 }))
    }

    fn next_batch(&mut self, database: &mut dyn Database) -> Result<Batch> {
        if self.labelled == 0 {
            let mut sessions = BTreeSet::new();
            for entry in &self.entries {
                if sessions.len() == SESSIONS_AT_ONCE {
                    break;
                }
                sessions.insert(&entry.group.session);
                self.labelled += 1;
            }
            self.histories = histories(database, sessions)?;
        }
        let (after, last) = (self.after, self.newest);
        let mut batch = Batch { after, last, oldest: i64::MAX, rows: HashMap::new() };
        let mut left = self.entries.range(..self.labelled);
        batch.fill(&mut left, &self.histories);
        let taken = self.labelled - left.len();
        self.entries.drain(..taken);
        (self.labelled, self.after) = (self.labelled - taken, batch.last);
        Ok(batch)
    }
}

impl Batch {
    /// Takes as many entries as one transaction can write.
    fn fill<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a Entry>,
        histories: &HashMap<SessionId, History>,
    ) {
        let (mut groups, mut rows) = (HashMap::<_, Amounts>::new(), 0);
        for Entry { seq, time, group, amounts } in entries {
            let history = histories.get(&group.session);
            let tags = Vec::from_iter(history.into_iter().flat_map(|it| tags_at(it, *seq)));
            let most_new_rows = 2 + tags.len();
            let sum = groups.entry((group, tags)).or_insert_with(|| {
                rows += most_new_rows;
                Amounts::default()
            });
            sum.add(*amounts);
            (self.last, self.oldest) = (*seq, self.oldest.min(*time));
            if rows >= ROWS_PER_WRITE {
                break;
            }
        }
        for ((group, tags), amounts) in groups {
            let fixed = [(TOTAL, None), (SESSION, Some(group.session.as_str()))];
            let labels = tags.into_iter().map(|(name, value)| (name, Some(value)));
            for (name, value) in fixed.into_iter().chain(labels) {
                self.rows.entry(group.columns(name, value)).or_default().add(amounts);
            }
        }
    }

    /// Writes nothing if another node has summed these entries meanwhile.
    fn write(self, database: &mut dyn Database) -> Result<()> {
        let summed = Statement::new("SELECT summed_seq FROM postern", values![]);
        let mut found = database.run(Step::Begin, &[Sequences::select(), summed])?.into_iter();
        Sequences::read(found.next().unwrap_or_default())?;
        if only(found.next().unwrap_or_default())?.count()? != self.after {
            return database.run(Step::Commit, &[]).map(drop);
        }
        // An upstream's absurd count must not overflow a sum.
        let additions = AMOUNTS.map(|it| {
            let (old, max) = (format!("ledger_sums.{it}"), i64::MAX);
            format!("{it} = CASE WHEN {old} > {max} - excluded.{it} THEN {max} ELSE {old} + excluded.{it} END")
        });
        let upsert = format!(
            "INSERT INTO ledger_sums (name, day, digest, value, profile, pool, service, model, {})
            {{values}} ON CONFLICT (name, day, digest) DO UPDATE SET {}",
            AMOUNTS.join(", "),
            additions.join(", ")
        );
        let rows = self.rows.into_iter().map(|(mut columns, Amounts(amounts))| {
            columns.extend(amounts.map(SqlValue::from));
            columns
        });
        let advance = Statement::new(
            "UPDATE postern SET summed_seq = $1,
                summed_since = CASE WHEN summed_since < $2 THEN summed_since ELSE $2 END",
            values![self.last, self.oldest],
        );
        database.run(Step::Commit, &[Statement::each(upsert, rows), advance]).map(drop)
    }
}

fn read_entry(mut row: Row) -> Result<Entry> {
    let (seq, time) = (row.count()?, row.int()?);
    let group = Group {
        day: time / DAY_MILLIS * DAY_MILLIS,
        session: row.text()?,
        profile: row.text()?,
        pool: row.optional()?,
        service: row.text()?,
        model: row.text()?,
    };
    let mut amounts = Amounts([1; AMOUNTS.len()]);
    for amount in &mut amounts.0[1..] {
        *amount = row.int()?.max(0);
    }
    Ok(Entry { seq, time, group, amounts })
}

impl Group {
    fn columns(&self, name: &str, value: Option<&str>) -> Vec<SqlValue> {
        let Self { day, profile, pool, service, model, .. } = self;
        let texts = [value, Some(profile), pool.as_deref(), Some(service), Some(model)];
        let digest = digest(&SHA256, serde_json::json!(texts).to_string().as_bytes());
        let mut columns = values![name, *day, hex::encode(&digest.as_ref()[..16])];
        columns.extend(texts.map(SqlValue::from));
        columns
    }
}

impl Amounts {
    fn add(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum = sum.saturating_add(more));
    }
}
