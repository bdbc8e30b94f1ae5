//! Deletes what is too old to keep, a little at each heartbeat.

use std::time::Duration;

use anyhow::Result;

use super::sql::{Database, Statement, Step, texts, values};
use crate::domain::{EventRetention, SessionId, Time};

/// The most that one round deletes.
const ENTRIES_PER_ROUND: u64 = 10_000;
const SESSIONS_PER_ROUND: usize = 1_000;
/// Rows are kept at least this long for a node that returns from an outage. It needs its own row,
/// which says whether its last batch committed, and those of sessions that ended meanwhile.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30 * 24 * 3600);
/// So that whoever is refused can find out why.
const EXPIRED_TOKENS_LISTED: Duration = Duration::from_secs(30 * 24 * 3600);
/// Since its last change. None stays open for nearly as long.
const APPROVALS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const APPROVALS_PER_SEARCH: u64 = 100_000;
/// How often old nodes and sessions are looked for, unless the last round left some behind.
const ROUNDS_BETWEEN_SEARCHES: u32 = 600;
/// The same for old events.
const ROUNDS_BETWEEN_TRIMS: u32 = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// Of ledger entries and ended sessions. Without one, they are all kept.
    pub ledger: Option<Duration>,
    pub events: EventRetention,
}

pub struct Sweep {
    retention: Retention,
    rounds_until_search: u32,
    rounds_until_trim: u32,
}

impl Sweep {
    pub fn new(retention: Retention) -> Self {
        Self { retention, rounds_until_search: 0, rounds_until_trim: 0 }
    }

    pub fn round(&mut self, database: &mut dyn Database) -> Result<()> {
        let mut deletions = Vec::from_iter(self.retention.ledger.map(|retention| {
            Statement::new(
                "DELETE FROM ledger WHERE seq IN
                    (SELECT seq FROM ledger WHERE time < $1 ORDER BY time LIMIT $2)",
                values![ago(retention), ENTRIES_PER_ROUND],
            )
        }));
        if self.rounds_until_search == 0 {
            self.rounds_until_search = ROUNDS_BETWEEN_SEARCHES;
            deletions.push(Statement::new(
                "DELETE FROM nodes WHERE seen < $1
                    AND NOT EXISTS (SELECT 1 FROM holds WHERE node = nodes.id)",
                values![ago(LONGEST_OUTAGE)],
            ));
            deletions.push(Statement::new(
                "DELETE FROM approvals WHERE id IN (SELECT id FROM approvals
                    WHERE changed < $1 ORDER BY changed LIMIT $2)",
                values![ago(APPROVALS_KEPT), APPROVALS_PER_SEARCH],
            ));
            deletions.push(Statement::new(
                "DELETE FROM tokens WHERE expires < $1",
                values![ago(EXPIRED_TOKENS_LISTED)],
            ));
            if let Some(retention) = self.retention.ledger {
                deletions.push(Statement::new(
                    "DELETE FROM ledger_sums WHERE day < $1
                        AND day = (SELECT MIN(day) FROM ledger_sums)
                        AND day + 86400000 <= COALESCE((SELECT MIN(time) FROM ledger), $1 + 86400000)",
                    values![ago(retention.saturating_add(Duration::from_secs(24 * 3600)))],
                ));
                let ended = ended_before(database, ago(retention.max(LONGEST_OUTAGE)))?;
                if ended.len() == SESSIONS_PER_ROUND {
                    self.rounds_until_search = 1;
                }
                deletions.extend(retire(&ended));
            }
        }
        self.rounds_until_search -= 1;
        if self.rounds_until_trim == 0 {
            let trim = trim_events(database, self.retention.events)?;
            self.rounds_until_trim = if trim.is_some() { 1 } else { ROUNDS_BETWEEN_TRIMS };
            deletions.extend(trim);
        }
        self.rounds_until_trim -= 1;
        if !deletions.is_empty() {
            database.run(Step::Begin, &deletions)?;
            database.run(Step::Commit, &[])?;
        }
        Ok(())
    }
}

fn ago(span: Duration) -> i64 {
    Time::now().millis().saturating_sub((Time::default() + span).millis())
}

/// Deletes only from the start, whatever the nodes' clocks said, so that the rest has no gap.
fn trim_events(database: &mut dyn Database, keep: EventRetention) -> Result<Option<Statement>> {
    let select = "SELECT id, time, (SELECT event FROM postern) FROM events ORDER BY id LIMIT 1";
    let Some(mut first) = database.query(Statement::new(select, values![]))?.pop() else {
        return Ok(None);
    };
    let (id, time, oldest_time) = (first.count()?, first.int()?, ago(keep.age));
    let surplus = first.count()?.saturating_sub(keep.count.into());
    Ok((id <= surplus || time < oldest_time).then(|| {
        Statement::new(
            "DELETE FROM events WHERE id < COALESCE(
                (SELECT id FROM events WHERE id > $1 AND id < $2 AND time >= $3 ORDER BY id LIMIT 1), $2)",
            values![surplus, id + ENTRIES_PER_ROUND, oldest_time],
        )
    }))
}

/// Skips sessions that still block a source address. An ending is final, so this needs no lock.
fn ended_before(database: &mut dyn Database, time: i64) -> Result<Vec<SessionId>> {
    let select = Statement::new(
        "SELECT id FROM sessions WHERE state = 'ended' AND changed < $1
            AND NOT EXISTS (SELECT 1 FROM sources WHERE session = id) ORDER BY changed LIMIT $2",
        values![time, SESSIONS_PER_ROUND as u64],
    );
    texts(database.run_one(Step::Seek, select)?)
}

/// Another node may be doing the same.
fn retire(ids: &[SessionId]) -> [Statement; 6] {
    [
        "INSERT INTO retired (id) {values} ON CONFLICT DO NOTHING",
        "DELETE FROM tags WHERE session = {keys}",
        "DELETE FROM past_labels WHERE session = {keys}",
        "DELETE FROM refused_hosts WHERE session = {keys}",
        "DELETE FROM usage WHERE session = {keys}",
        "DELETE FROM sessions WHERE id = {keys}",
    ]
    .map(|sql| Statement::each(sql, ids.iter().map(|id| values![id])))
}
