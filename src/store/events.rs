//! The log of events: reading it by a cursor, and the events that go with no other change.

use std::time::Duration;

use anyhow::Result;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep_until};

use super::error::StoreError;
use super::handle::Store;
use super::schema::Sequences;
use super::sql::{Binder, Database, Row, Statement, only, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{Actor, Change, HostRefusal, ReloadTrigger, Segment, SessionId, Subject, Time};

/// However many follow the events, a node asks the store for new ones no more often than this.
const POLL_EVERY: Duration = Duration::from_millis(200);
/// A sandbox chooses the hosts, and must not be able to fill the log.
pub const MAX_REFUSED_HOSTS: usize = 20;
const SESSIONS_PER_BATCH: usize = 200;

/// Selects the events that match every field that is given.
#[derive(Debug, Clone, Default)]
pub struct EventFilter {
    /// With none, every type.
    pub types: Vec<&'static str>,
    pub session: Option<SessionId>,
    pub pool: Option<Segment>,
    /// Those with a lower id.
    pub before: Option<u64>,
}

/// Where a reading begins.
#[derive(Debug, Clone, Copy)]
pub enum EventStart {
    Oldest,
    After(u64),
    /// So many matching events before the end.
    Recent(usize),
}

#[derive(Debug)]
pub struct StoredEvent {
    pub id: u64,
    pub time: Time,
    /// As it was written, so that a node passes on whole the types that only a newer one knows.
    pub json: Box<RawValue>,
}

#[derive(Debug)]
pub struct EventPage {
    pub events: Vec<StoredEvent>,
    /// The cursor to go on from. It is past the events that the filter left out.
    pub next: u64,
    pub has_more: bool,
}

/// A cursor from which no reading would be complete.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum LostCursor {
    #[error("the events up to {deleted} have been deleted: go on after {deleted}")]
    Behind { deleted: u64 },
    #[error("the last event is {last}: the cursor is from another store, or from before a restore")]
    Ahead { last: u64 },
}

impl Store {
    pub async fn events(
        &self,
        start: EventStart,
        filter: EventFilter,
        limit: usize,
    ) -> Result<Result<EventPage, LostCursor>, StoreError> {
        self.lists.read(move |database| filter.page(database, start, limit)).await
    }

    /// Returns once the last event, of any node, is another than `cursor`.
    pub async fn wait_for_event(&self, cursor: u64) -> Result<(), StoreError> {
        let asked = Instant::now();
        loop {
            let mut known = self.last_event.lock().await;
            let (last, good_until) = match *known {
                Some((last, good_until)) if Instant::now() < good_until => (last, good_until),
                _ => {
                    let good_until = Instant::now() + POLL_EVERY;
                    *known.insert((self.feed.read(last_id).await?, good_until))
                }
            };
            drop(known);
            // A lower id may only be older than the caller's own reading.
            if last > cursor || (last < cursor && good_until > asked + POLL_EVERY) {
                return Ok(());
            }
            sleep_until(good_until).await;
        }
    }

    /// For an event that goes with no other change to the store.
    pub async fn record_event(
        &self,
        actor: Actor,
        subject: Subject,
        change: Change,
    ) -> Result<(), StoreError> {
        let emit = move |transaction: &mut Transaction| {
            transaction.emit(&actor, subject.clone(), change.clone());
            Ok(())
        };
        self.queue.write(Vec::new(), emit).await
    }

    /// The digest of the config that any node last put in force.
    pub async fn last_policy(&self) -> Result<Option<String>, StoreError> {
        let select = Statement::new("SELECT policy FROM postern", values![]);
        Ok(self.lookups.select(select, |mut row| row.optional()).await?.pop().flatten())
    }

    /// The config is in force already, so in an outage this returns, and its event is written later.
    /// A store's first config has no `old` one, and no event.
    pub async fn record_policy(
        &self,
        actor: Actor,
        trigger: ReloadTrigger,
        node: String,
        old: Option<String>,
        new: String,
    ) {
        let record = move |transaction: &mut Transaction| {
            transaction.write(Statement::new("UPDATE postern SET policy = $1", values![&*new]));
            if let Some(old) = old.clone() {
                let change =
                    Change::PolicyChanged { trigger, node: node.clone(), old, new: new.clone() };
                transaction.emit(&actor, Subject::default(), change);
            }
        };
        self.queue.write_eventually(Vec::new(), record).await;
    }

    /// Makes an event of each host that is new for its session, on all nodes. Safe to repeat.
    pub async fn record_refusals(
        &self,
        refusals: Vec<(Subject, Vec<HostRefusal>)>,
    ) -> Result<(), StoreError> {
        for batch in refusals.chunks(SESSIONS_PER_BATCH).map(<[_]>::to_vec) {
            let sessions = batch.iter().filter_map(|(subject, _)| subject.session.clone());
            let keys = sessions.map(RowKey::RefusedHosts).collect();
            let record = move |transaction: &mut Transaction| {
                for (subject, refusals) in &batch {
                    refusals.iter().for_each(|it| record_refusal(transaction, subject, it));
                }
                Ok(())
            };
            self.queue.write(keys, record).await?;
        }
        Ok(())
    }
}

fn record_refusal(transaction: &mut Transaction, subject: &Subject, refusal: &HostRefusal) {
    let Some(id) = &subject.session else { return };
    let known = transaction.refused_hosts(id);
    if known.len() < MAX_REFUSED_HOSTS && !known.contains(&refusal.host) {
        transaction.add_refused_host(id, refusal.host.clone());
        transaction.emit(&Actor::Session, subject.clone(), Change::HostRefused(refusal.clone()));
    }
}

fn last_id(database: &mut dyn Database) -> Result<u64> {
    Ok(Sequences::read(database.query(Sequences::select())?)?.event)
}

impl EventFilter {
    /// The three queries need no common snapshot: events are only added at the end, which is read
    /// first, and only deleted at the start, which is read last.
    fn page(
        &self,
        database: &mut dyn Database,
        start: EventStart,
        limit: usize,
    ) -> Result<Result<EventPage, LostCursor>> {
        let last = last_id(database)?;
        let after = match start {
            EventStart::Oldest => 0,
            EventStart::After(cursor) if cursor > last => {
                return Ok(Err(LostCursor::Ahead { last }));
            }
            EventStart::After(cursor) => cursor,
            EventStart::Recent(count) => {
                let select = self.select("id", 0, last, &format!("DESC LIMIT 1 OFFSET {count}"));
                database.query(select)?.pop().map_or(Ok(0), |mut row| row.count())?
            }
        };
        let select = self.select("id, time, body", after, last, &format!("LIMIT {}", limit + 1));
        let read = |mut row: Row| {
            Ok(StoredEvent { id: row.count()?, time: row.time()?, json: row.json()? })
        };
        let mut events =
            database.query(select)?.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        if matches!(start, EventStart::After(_)) {
            let select = "SELECT COALESCE((SELECT MIN(id) FROM events) - 1, event) FROM postern";
            let deleted = only(database.query(Statement::new(select, values![]))?)?.count()?;
            if after < deleted {
                return Ok(Err(LostCursor::Behind { deleted }));
            }
        }
        let has_more = events.len() > limit;
        events.truncate(limit);
        let next = events.last().filter(|_| has_more).map_or(last, |event| event.id);
        Ok(Ok(EventPage { events, next, has_more }))
    }

    fn select(&self, columns: &str, after: u64, last: u64, tail: &str) -> Statement {
        let mut binder = Binder::default();
        let mut sql = format!("SELECT {columns} FROM events WHERE true");
        sql += &binder.and([("id >", Some(after)), ("id <=", Some(last)), ("id <", self.before)]);
        sql += &binder.and([("session =", self.session.as_ref()), ("pool =", self.pool.as_ref())]);
        if !self.types.is_empty() {
            let places = Vec::from_iter(self.types.iter().map(|name| binder.bind(*name)));
            sql += &format!(" AND type IN ({})", places.join(", "));
        }
        Statement::new(format!("{sql} ORDER BY id {tail}"), binder.0)
    }
}
