//! The rows that one transaction works on: loaded together, changed in memory, saved together.

mod load;
mod save;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::approval_rows::ApprovalChanges;
use super::rows::{PoolRow, Stored, StoredToken, WebhookRow};
use super::schema::Sequences;
use super::sql::{SqlParams, Statement};
use crate::domain::{
    Actor, AdminToken, ApprovalClosed, ApprovalState, Change, Event, LedgerEntry, LoginRecord,
    RequestId, Segment, SessionId, SessionRecord, SessionState, Subject, Time, Traffic,
};

/// A row that a change needs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Session(SessionId),
    /// Loads whether the id belonged to a session whose rows have been deleted.
    Retired(SessionId),
    /// Loads the last session at this network and address.
    Source(String, IpAddr),
    Pool(Segment),
    /// The hold is deleted as it is loaded, so only its settlement may name it.
    Hold(RequestId),
    Response(String),
    Token(Segment),
    RefusedHosts(SessionId),
    Webhook(Segment),
    Login(String),
}

/// A session, what it used, and when it was last active.
pub type TrafficRow = (SessionId, Traffic, Time);

/// A hold as it is stored. Its amount is the cost of its entry.
#[derive(Clone)]
pub struct StoredHold {
    pub id: RequestId,
    pub entry: LedgerEntry,
}

pub struct Transaction {
    pub now: Time,
    /// Pools' periods go by the database's clock, so that nodes cannot disagree on the day.
    pub pool_time: Time,
    sequences: Sequences,
    initial_sequences: Sequences,
    sessions: HashMap<SessionId, Stored>,
    sources: HashMap<(String, IpAddr), SessionId>,
    pools: HashMap<Segment, PoolRow>,
    tokens: HashMap<Segment, StoredToken>,
    pub retired: HashSet<SessionId>,
    /// Of the holds that were named, those that nobody has settled.
    pub open_holds: HashSet<RequestId>,
    /// Of the responses that were named, those that have been charged, with their service.
    pub responses: HashSet<(String, String)>,
    pub new_holds: Vec<StoredHold>,
    entries: Vec<(u64, LedgerEntry)>,
    events: Vec<Event>,
    pub approvals: ApprovalChanges,
    refused_hosts: HashMap<SessionId, Vec<String>>,
    webhooks: HashMap<Segment, WebhookRow>,
    logins: HashMap<String, LoginRecord>,
    /// For rows that no change reads.
    statements: Vec<Statement>,
    changed: Changed,
}

#[derive(Default)]
struct Changed {
    /// Made or resumed, so their tags and sources are new.
    started: BTreeSet<SessionId>,
    /// The started sessions that were resumed, whose old tags and sources must be deleted.
    resumed: BTreeSet<SessionId>,
    records: BTreeSet<SessionId>,
    usage: BTreeSet<SessionId>,
    /// One that is no longer loaded has been deleted.
    pools: BTreeSet<Segment>,
    tokens: BTreeSet<Segment>,
    refused_hosts: BTreeSet<SessionId>,
    webhooks: BTreeSet<Segment>,
    logins: BTreeSet<String>,
}

impl Transaction {
    pub fn session(&self, id: &SessionId) -> Option<&Stored> {
        self.sessions.get(id)
    }

    /// The last session at an address.
    pub fn session_at(&self, network: &str, address: IpAddr) -> Option<&SessionRecord> {
        let record = &self.session(self.sources.get(&(network.to_owned(), address))?)?.record;
        // It may have been resumed elsewhere, earlier in this batch.
        (record.network == network && record.sources.contains(&address)).then_some(record)
    }

    /// Makes or resumes a session, and gives it its addresses.
    pub fn start(&mut self, record: SessionRecord) -> Stored {
        for address in &record.sources {
            self.sources.insert((record.network.clone(), *address), record.id.clone());
        }
        self.changed.started.insert(record.id.clone());
        self.changed.usage.insert(record.id.clone());
        if let Some(stored) = self.sessions.get_mut(&record.id) {
            stored.last_active = self.now;
            self.changed.resumed.insert(record.id.clone());
        }
        self.put(record)
    }

    /// Replaces a record, and gives it the next version.
    pub fn put(&mut self, mut record: SessionRecord) -> Stored {
        self.close_approvals(&mut record);
        self.sequences.version += 1;
        self.changed.records.insert(record.id.clone());
        let version = self.sequences.version;
        let stored = match self.sessions.remove(&record.id) {
            Some(old) => Stored { record, version, ..old },
            None => Stored {
                last_active: record.created_at,
                record,
                version,
                usage: Default::default(),
                held: Default::default(),
                thresholds: Default::default(),
                known_budget: None,
            },
        };
        self.sessions.insert(stored.record.id.clone(), stored.clone());
        stored
    }

    /// Whatever ends a session, or uses or revokes a grant, also closes the approvals that depend on it.
    fn close_approvals(&mut self, record: &mut SessionRecord) {
        let Some(old) = self.sessions.get(&record.id) else { return };
        for (id, state) in record.close_approvals(&old.record, self.now) {
            self.approvals.states.insert(id.clone(), state);
            let (actor, change) = match state {
                ApprovalState::Used => {
                    (Actor::Session, Change::ApprovalUsed(ApprovalClosed { id }))
                }
                _ => (Actor::System, Change::ApprovalExpired(ApprovalClosed { id })),
            };
            self.emit(&actor, Subject::session(record), change);
        }
    }

    /// For changes to a session's usage and holds, not to its record.
    pub fn usage_mut(&mut self, id: &SessionId) -> Option<&mut Stored> {
        let stored = self.sessions.get_mut(id)?;
        self.changed.usage.insert(id.clone());
        Some(stored)
    }

    pub fn pool(&self, name: &Segment) -> Option<&PoolRow> {
        self.pools.get(name)
    }

    /// Makes the pool if there is none.
    pub fn pool_mut(&mut self, name: &Segment) -> &mut PoolRow {
        self.changed.pools.insert(name.clone());
        self.pools.entry(name.clone()).or_default()
    }

    pub fn token(&self, name: &Segment) -> Option<&AdminToken> {
        self.tokens.get(name).map(|stored| &stored.token)
    }

    /// `None` deletes it.
    pub fn set_token(&mut self, name: &Segment, token: Option<StoredToken>) {
        self.changed.tokens.insert(name.clone());
        self.tokens.remove(name);
        self.tokens.extend(token.map(|token| (name.clone(), token)));
    }

    /// Errs towards yes for a session that has ended in this transaction.
    pub fn has_active_session(&self, pool: &Segment) -> bool {
        let is_active_in_pool = |Stored { record, .. }: &Stored| {
            record.state == SessionState::Active && record.pool.as_ref() == Some(pool)
        };
        self.pool(pool).is_some_and(|pool| pool.active_sessions > 0)
            || self.sessions.values().any(is_active_in_pool)
    }

    pub fn delete_pool(&mut self, name: &Segment) {
        self.changed.pools.insert(name.clone());
        self.pools.remove(name);
    }

    pub fn refused_hosts(&self, id: &SessionId) -> &[String] {
        self.refused_hosts.get(id).map_or(&[], Vec::as_slice)
    }

    pub fn add_refused_host(&mut self, id: &SessionId, host: String) {
        self.changed.refused_hosts.insert(id.clone());
        self.refused_hosts.entry(id.clone()).or_default().push(host);
    }

    pub fn login(&self, name: &str) -> Option<&LoginRecord> {
        self.logins.get(name)
    }

    /// `None` deletes it.
    pub fn set_login(&mut self, name: &str, login: Option<LoginRecord>) {
        self.changed.logins.insert(name.to_owned());
        self.logins.remove(name);
        self.logins.extend(login.map(|login| (name.to_owned(), login)));
    }

    pub fn webhook(&self, name: &Segment) -> Option<&WebhookRow> {
        self.webhooks.get(name)
    }

    pub fn put_webhook(&mut self, name: &Segment, row: WebhookRow) {
        self.changed.webhooks.insert(name.clone());
        self.webhooks.insert(name.clone(), row);
    }

    /// For rows that no change reads. Statements with the same SQL are run as one: with all their
    /// rows, or else with the last one's parameters.
    pub fn write(&mut self, statement: Statement) {
        let Some(same) = self.statements.iter_mut().find(|it| it.sql == statement.sql) else {
            return self.statements.push(statement);
        };
        match (&mut same.params, statement.params) {
            (SqlParams::Each(rows), SqlParams::Each(more)) => rows.extend(more),
            (params, later) => *params = later,
        }
    }

    pub fn last_entry(&self) -> u64 {
        self.sequences.seq
    }

    pub fn last_event(&self) -> u64 {
        self.sequences.event
    }

    pub fn append_to_ledger(&mut self, entry: LedgerEntry) {
        self.sequences.seq += 1;
        self.entries.push((self.sequences.seq, entry));
    }

    /// The event commits with the rest of the transaction, or not at all.
    pub fn emit(&mut self, actor: &Actor, subject: Subject, change: Change) {
        self.sequences.event += 1;
        let (id, time) = (self.sequences.event, self.now);
        self.events.push(Event { id, time, actor: actor.clone(), subject, change });
    }
}
