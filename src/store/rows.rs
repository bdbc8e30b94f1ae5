//! How sessions, pools, webhooks, ledger entries and events map to rows and back.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail};

use super::sql::{Row, SqlValue, Statement, values};
use crate::budget::{Balance, SharedBalance, Spend, Thresholds};
use crate::domain::{
    AdminToken, Charge, Event, LedgerEntry, Period, Pool, Segment, SessionRecord, SessionState,
    Time, Traffic, Usage, Usd,
};

pub const USAGE_COLUMNS: &str = "last_active, requests, refused, bytes_sent, bytes_received, \
    input, cache_read, cache_write, output, cost, held, thresholds, budget";
pub static SESSIONS: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT record, version, {USAGE_COLUMNS} FROM sessions JOIN usage ON usage.session = id"
    )
});

pub const SOURCE_TAG: &str = "source";
pub const LABEL_TAG: &str = "label:";

pub const LEDGER_COLUMNS: &str = "seq, time, request_id, session, profile, pool, service, operation, model, \
    input, cache_read, cache_write, output, cost, estimated, lines, response_id";

/// A session as the store has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub record: SessionRecord,
    pub usage: Usage,
    pub held: Usd,
    pub last_active: Time,
    pub thresholds: Thresholds,
    /// What `thresholds` refer to: its own budget or its profile's, as of its last model call.
    pub known_budget: Option<Usd>,
    /// Grows with each change to any session's record.
    pub version: u64,
}

/// A session past its deadline has expired, whether or not a node has said so yet.
pub fn state_of(record: &SessionRecord, now: Time) -> SessionState {
    match record.state {
        SessionState::Active if record.deadline.is_some_and(|end| end <= now) => {
            SessionState::Expired
        }
        state => state,
    }
}

pub fn label_tag(key: &str) -> String {
    format!("{LABEL_TAG}{key}")
}

/// Reads a row of `SESSIONS`.
pub fn read_session(mut row: Row) -> Result<Stored> {
    Ok(Stored {
        record: row.json()?,
        version: row.count()?,
        last_active: row.time()?,
        usage: Usage {
            traffic: Traffic {
                requests: row.count()?,
                refused: row.count()?,
                bytes_sent: row.count()?,
                bytes_received: row.count()?,
            },
            tokens: row.tokens()?,
            cost_usd: row.usd()?,
        },
        held: row.usd()?,
        thresholds: Thresholds(row.count()?.try_into()?),
        known_budget: Some(row.int()?).filter(|nanos| *nanos >= 0).map(Usd::from_nanos),
    })
}

pub fn record_row(Stored { record, version, .. }: &Stored, now: Time) -> Vec<SqlValue> {
    let (state, profile) = (record.state.as_str(), record.profile.as_str());
    values![&record.id, *version, now, state, profile, record.pool.as_ref(), SqlValue::json(record)]
}

pub fn usage_row(stored: &Stored) -> Vec<SqlValue> {
    let Usage { traffic, tokens, cost_usd } = stored.usage;
    values![
        &stored.record.id,
        stored.last_active,
        traffic.requests,
        traffic.refused,
        traffic.bytes_sent,
        traffic.bytes_received,
        tokens.input,
        tokens.cache_read,
        tokens.cache_write,
        tokens.output,
        cost_usd,
        stored.held,
        u64::from(stored.thresholds.0),
        stored.known_budget.map_or(-1, Usd::nanos),
    ]
}

pub fn tag_rows(Stored { record, .. }: &Stored) -> impl Iterator<Item = Vec<SqlValue>> {
    let labels = record.labels.iter().map(|(key, value)| (label_tag(key), value.clone()));
    let sources = BTreeSet::from_iter(&record.sources).into_iter();
    (labels.chain(sources.map(|at| (SOURCE_TAG.to_owned(), at.to_string()))))
        .map(|(name, value)| values![&record.id, name, value])
}

pub const POOL_COLUMNS: &str =
    "budget, period, spent_total, spent_month, spent_day, spent_as_of, held, thresholds";
/// The last column counts the pool's active sessions, up to two.
pub static POOLS: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT name, {POOL_COLUMNS},
            (SELECT COUNT(*) FROM
                (SELECT 1 FROM sessions WHERE pool = pools.name AND state = 'active' LIMIT 2) AS two)
        FROM pools"
    )
});

#[derive(Default)]
pub struct PoolRow {
    pub budget: Usd,
    pub period: Option<Period>,
    pub spend: Spend,
    pub held: Usd,
    pub thresholds: Thresholds,
    /// Up to two, as the transaction began.
    pub active_sessions: u64,
}

impl PoolRow {
    pub fn balance(&self, now: Time) -> SharedBalance {
        let spent = self.spend.within(self.period, now);
        let balance = Balance { budget: Some(self.budget), spent, held: self.held };
        SharedBalance { balance, shared: self.active_sessions > 1 }
    }

    pub fn describe(&self, name: Segment) -> Pool {
        let spent = self.spend.within(self.period, Time::now());
        // The thresholds are reset only when the row is next written.
        let is_same_period = spent == self.spend.within(self.period, self.spend.as_of);
        let is_exhausted = is_same_period && self.thresholds.is_exhausted();
        Pool {
            name,
            budget: self.budget,
            period: self.period,
            spent,
            held: self.held,
            is_exhausted,
        }
    }

    /// Reads a row of `POOLS`.
    pub fn read(mut row: Row) -> Result<(Segment, Self)> {
        let name = row.text()?;
        let pool = Self {
            budget: row.usd()?,
            period: match row.optional::<String>()?.as_deref() {
                None => None,
                Some("day") => Some(Period::Day),
                Some("month") => Some(Period::Month),
                Some(other) => bail!("pool {name} has the unknown period {other:?}"),
            },
            spend: Spend {
                total: row.usd()?,
                month: row.usd()?,
                day: row.usd()?,
                as_of: row.time()?,
            },
            held: row.usd()?,
            thresholds: Thresholds(row.count()?.try_into()?),
            active_sessions: row.count()?,
        };
        Ok((name, pool))
    }

    pub fn row(&self, name: &Segment) -> Vec<SqlValue> {
        let period = self.period.map(Period::as_str);
        let Spend { total, month, day, as_of } = self.spend;
        values![
            name,
            self.budget,
            period,
            total,
            month,
            day,
            as_of,
            self.held,
            u64::from(self.thresholds.0)
        ]
    }
}

pub const WEBHOOK_COLUMNS: &str = "node, renewals, delivered, failures, skipped";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WebhookRow {
    /// The node that has the lease.
    pub node: Option<Segment>,
    /// Grows for as long as that node lives.
    pub renewals: u64,
    pub progress: WebhookProgress,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WebhookProgress {
    /// The last event that was delivered, or that the webhook does not take.
    pub cursor: u64,
    /// Attempts that have failed since the last delivery.
    pub failures: u64,
    /// Events that were deleted before their turn.
    pub skipped: u64,
}

impl WebhookRow {
    pub fn read(mut row: Row) -> Result<(Segment, Self)> {
        let (name, node, renewals) = (row.text()?, row.optional()?, row.count()?);
        let progress =
            WebhookProgress { cursor: row.count()?, failures: row.count()?, skipped: row.count()? };
        Ok((name, Self { node, renewals, progress }))
    }

    pub fn row(&self, name: &Segment) -> Vec<SqlValue> {
        let WebhookProgress { cursor, failures, skipped } = self.progress;
        values![name, self.node.as_ref(), self.renewals, cursor, failures, skipped]
    }
}

pub const TOKENS: &str = "SELECT digest, record FROM tokens";

#[derive(Debug, Clone)]
pub struct StoredToken {
    /// The SHA-256 of the token, in hex.
    pub digest: String,
    pub token: AdminToken,
}

impl StoredToken {
    pub fn read(mut row: Row) -> Result<Self> {
        Ok(Self { digest: row.text()?, token: row.json()? })
    }

    pub fn row(&self) -> Vec<SqlValue> {
        let AdminToken { name, scope, expires_at, .. } = &self.token;
        let expires = expires_at.map_or(i64::MAX, |end| end.millis());
        values![name, scope.pool.as_ref(), expires, &*self.digest, SqlValue::json(&self.token)]
    }
}

pub fn insert_entries(entries: &[(u64, LedgerEntry)]) -> Statement {
    let rows = entries.iter().map(|(seq, entry)| {
        let Charge { model, tokens, cost_usd, estimated, lines, response_id } = &entry.charge;
        values![
            *seq,
            entry.time,
            entry.request_id.to_string(),
            &entry.session,
            entry.profile.as_str(),
            entry.pool.as_ref(),
            entry.service.as_str(),
            entry.operation.as_str(),
            model.as_str(),
            tokens.input,
            tokens.cache_read,
            tokens.cache_write,
            tokens.output,
            *cost_usd,
            i64::from(*estimated),
            SqlValue::json(lines),
            response_id.as_deref(),
        ]
    });
    Statement::insert("ledger", LEDGER_COLUMNS, rows)
}

pub fn insert_events(events: &[Event]) -> Statement {
    let rows = events.iter().map(|event| {
        let body = serde_json::json!(event);
        let (session, pool) = (event.subject.session.as_ref(), event.subject.pool.as_ref());
        values![event.id, event.time, body["type"].as_str(), session, pool, SqlValue::json(event)]
    });
    Statement::insert("events", "id, time, type, session, pool, body", rows)
}

pub fn read_entry(mut row: Row) -> Result<(u64, LedgerEntry)> {
    let seq = row.count()?;
    let entry = LedgerEntry {
        time: row.time()?,
        request_id: row.text()?,
        session: row.text()?,
        profile: row.text()?,
        pool: row.optional()?,
        service: row.text()?,
        operation: row.text()?,
        charge: Charge {
            model: row.text()?,
            tokens: row.tokens()?,
            cost_usd: row.usd()?,
            estimated: row.int()? != 0,
            lines: row.json()?,
            response_id: row.optional()?,
        },
    };
    Ok((seq, entry))
}
