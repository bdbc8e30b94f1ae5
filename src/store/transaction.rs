//! The rows that one transaction works on: loaded together, changed in memory, saved together.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use anyhow::{Result, anyhow};

use super::approval_rows::ApprovalChanges;
use super::rows::{
    self, POOL_COLUMNS, POOLS, PoolRow, SESSIONS, Stored, StoredToken, TOKENS, USAGE_COLUMNS,
    WEBHOOK_COLUMNS, WebhookRow,
};
use super::schema::Sequences;
use super::sql::{Database, SqlParams, SqlValue, Statement, Step, texts, values};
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

const ADD_TRAFFIC: &str = "UPDATE usage SET
        requests = requests + r.column2, refused = refused + r.column3,
        bytes_sent = bytes_sent + r.column4, bytes_received = bytes_received + r.column5,
        last_active = CASE WHEN last_active > r.column6 THEN last_active ELSE r.column6 END
    FROM {rows} AS r WHERE session = r.column1";
const AT_SOURCES: &str =
    "FROM sources JOIN {rows} AS r ON network = r.column1 AND address = r.column2";

impl Transaction {
    /// Begins the transaction and loads the rows. Traffic is a plain sum, so SQL adds it here.
    pub fn open<'a>(
        database: &mut dyn Database,
        keys: impl Iterator<Item = &'a RowKey>,
        traffic: &[TrafficRow],
    ) -> Result<Self> {
        let [mut sessions, mut retired, mut sources, mut pools, mut holds, mut responses] =
            [const { vec![] }; 6];
        let mut tokens = Vec::new();
        let [mut refused_hosts, mut webhooks] = [const { vec![] }; 2];
        let mut logins = Vec::new();
        for key in keys.collect::<BTreeSet<_>>() {
            match key {
                RowKey::Session(id) => sessions.push(values![id]),
                RowKey::Retired(id) => retired.push(values![id]),
                RowKey::Source(network, at) => sources.push(values![&**network, at.to_string()]),
                RowKey::Pool(name) => pools.push(values![name]),
                RowKey::Token(name) => tokens.push(values![name]),
                RowKey::Hold(id) => holds.push(values![id.to_string()]),
                RowKey::Response(id) => responses.push(values![&**id]),
                RowKey::RefusedHosts(id) => refused_hosts.push(values![id]),
                RowKey::Login(name) => logins.push(values![&**name]),
                RowKey::Webhook(name) => webhooks.push(values![name]),
            }
        }
        let traffic = traffic.iter().map(|(id, used, active)| {
            values![id, used.requests, used.refused, used.bytes_sent, used.bytes_received, *active]
        });
        let clock = match pools.is_empty() {
            true => Statement::each(database.clock(), []),
            false => Statement::new(database.clock(), Vec::new()),
        };
        let loads = [
            Sequences::select(),
            clock,
            Statement::each(ADD_TRAFFIC, traffic),
            Statement::lazy(|| format!("{} WHERE id = {{keys}}", *SESSIONS), sessions),
            Statement::each("SELECT id FROM retired WHERE id = {keys}", retired),
            Statement::lazy(
                || format!("{} WHERE id IN (SELECT sources.session {AT_SOURCES})", *SESSIONS),
                sources.clone(),
            ),
            Statement::lazy(|| format!("SELECT network, address, session {AT_SOURCES}"), sources),
            Statement::lazy(|| format!("{} WHERE name = {{keys}}", *POOLS), pools),
            Statement::lazy(|| format!("{TOKENS} WHERE name = {{keys}}"), tokens),
            Statement::each("DELETE FROM holds WHERE id = {keys} RETURNING id", holds),
            Statement::each(
                "SELECT service, response_id FROM ledger
                    WHERE response_id = {keys} AND response_id IS NOT NULL",
                responses,
            ),
            Statement::each(
                "SELECT session, hosts FROM refused_hosts WHERE session = {keys}",
                refused_hosts,
            ),
            Statement::lazy(
                || format!("SELECT name, {WEBHOOK_COLUMNS} FROM webhooks WHERE name = {{keys}}"),
                webhooks,
            ),
            Statement::each("SELECT name, record FROM logins WHERE name = {keys}", logins),
        ];
        let loaded = database.run(Step::Begin, &loads)?.try_into();
        let [
            sequences,
            mut clock,
            _,
            sessions,
            retired,
            at_sources,
            sources,
            pools,
            tokens,
            holds,
            responses,
            refused_hosts,
            webhooks,
            logins,
        ]: [_; 14] = loaded.map_err(|_| anyhow!("the database returned too few results"))?;

        let sequences = Sequences::read(sequences)?;
        let now = Time::now();
        let mut transaction = Self {
            now,
            pool_time: clock.pop().map_or(Ok(now), |mut row| row.time())?,
            sequences,
            initial_sequences: sequences,
            changed: Changed::default(),
            sessions: (sessions.into_iter().chain(at_sources))
                .map(|row| rows::read_session(row).map(|stored| (stored.record.id.clone(), stored)))
                .collect::<Result<_>>()?,
            sources: (sources.into_iter())
                .map(|mut row| Ok(((row.text()?, row.text()?), row.text()?)))
                .collect::<Result<_>>()?,
            pools: pools.into_iter().map(PoolRow::read).collect::<Result<_>>()?,
            tokens: (tokens.into_iter())
                .map(|row| StoredToken::read(row).map(|it| (it.token.name.clone(), it)))
                .collect::<Result<_>>()?,
            retired: texts(retired)?,
            open_holds: texts(holds)?,
            responses: (responses.into_iter())
                .map(|mut row| Ok((row.text()?, row.text()?)))
                .collect::<Result<_>>()?,
            new_holds: Vec::new(),
            entries: Vec::new(),
            events: Vec::new(),
            approvals: ApprovalChanges::default(),
            refused_hosts: (refused_hosts.into_iter())
                .map(|mut row| Ok((row.text()?, row.json()?)))
                .collect::<Result<_>>()?,
            webhooks: webhooks.into_iter().map(WebhookRow::read).collect::<Result<_>>()?,
            logins: (logins.into_iter())
                .map(|mut row| Ok((row.text()?, row.json()?)))
                .collect::<Result<_>>()?,
            statements: Vec::new(),
        };
        for (name, pool) in &mut transaction.pools {
            if pool.spend.is_of_past_period(pool.period, transaction.pool_time) {
                (pool.spend, pool.thresholds) =
                    (pool.spend.at(transaction.pool_time), Default::default());
            } else if pool.spend.is_from_future(transaction.pool_time) {
                // The corrected time is saved now, as an exhausted pool gets no settlement to save it.
                pool.spend = pool.spend.at(transaction.pool_time);
                transaction.changed.pools.insert(name.clone());
            }
        }
        Ok(transaction)
    }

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

    /// The statements that save what has changed: none if nothing has.
    pub fn changes(&self, node: &Segment) -> Vec<Statement> {
        let Changed {
            logins,
            started,
            resumed,
            records,
            usage,
            pools,
            tokens,
            refused_hosts,
            webhooks,
        } = &self.changed;
        let ids = || resumed.iter().map(|id| values![id]);
        let sources = self.sources.iter().filter(|((network, address), id)| {
            started.contains(*id) && self.session_at(network, *address).is_some()
        });
        let mut writes = vec![
            Statement::upsert(
                "sessions",
                "id",
                "version, changed, state, profile, pool, record",
                self.each(records).map(|stored| rows::record_row(stored, self.now)),
            ),
            Statement::upsert(
                "usage",
                "session",
                USAGE_COLUMNS,
                self.each(usage).map(rows::usage_row),
            ),
            Statement::each("DELETE FROM tags WHERE session = {keys}", ids()),
            Statement::insert(
                "tags",
                "session, name, value",
                self.each(started).flat_map(rows::tag_rows),
            ),
            Statement::each("DELETE FROM sources WHERE session = {keys}", ids()),
            Statement::upsert(
                "sources",
                "network, address",
                "session",
                sources.map(|((network, at), id)| values![&**network, at.to_string(), id]),
            ),
            Statement::upsert(
                "pools",
                "name",
                POOL_COLUMNS,
                pools.iter().filter_map(|name| Some(self.pool(name)?.row(name))),
            ),
            Statement::each(
                "DELETE FROM tokens WHERE name = {keys}",
                tokens.iter().map(|name| values![name]),
            ),
            Statement::insert(
                "tokens",
                "name, pool, expires, digest, record",
                tokens.iter().filter_map(|name| self.tokens.get(name)).map(StoredToken::row),
            ),
            Statement::insert(
                "holds",
                "id, node, entry",
                (self.new_holds.iter())
                    .map(|hold| values![hold.id.to_string(), node, SqlValue::json(&hold.entry)]),
            ),
            rows::insert_entries(&self.entries),
            rows::insert_events(&self.events),
            Statement::each(
                "DELETE FROM pools WHERE name = {keys}",
                pools.iter().filter(|name| self.pool(name).is_none()).map(|name| values![name]),
            ),
            Statement::upsert(
                "refused_hosts",
                "session",
                "hosts",
                refused_hosts.iter().map(|id| values![id, SqlValue::json(&self.refused_hosts(id))]),
            ),
            Statement::upsert(
                "webhooks",
                "name",
                WEBHOOK_COLUMNS,
                webhooks.iter().filter_map(|name| Some(self.webhook(name)?.row(name))),
            ),
            Statement::each(
                "DELETE FROM logins WHERE name = {keys}",
                logins.iter().map(|name| values![&**name]),
            ),
            Statement::insert(
                "logins",
                "name, record",
                (logins.iter())
                    .filter_map(|name| Some(values![&**name, SqlValue::json(self.login(name)?)])),
            ),
        ];
        writes.extend(self.statements.iter().cloned());
        writes.extend(self.approvals.statements(self.now));
        writes.retain(|statement| !statement.is_empty());
        if self.sequences != self.initial_sequences {
            writes.push(self.sequences.update());
        }
        writes
    }

    fn each<'a>(&'a self, ids: &'a BTreeSet<SessionId>) -> impl Iterator<Item = &'a Stored> {
        ids.iter().filter_map(|id| self.session(id))
    }
}
