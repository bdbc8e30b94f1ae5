//! Begins a transaction, and loads all its rows in one exchange with the database.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};

use super::{Changed, RowKey, TrafficRow, Transaction};
use crate::domain::Time;
use crate::store::approval_rows::ApprovalChanges;
use crate::store::rows::{
    self, POOLS, PoolRow, SESSIONS, StoredToken, TOKENS, WEBHOOK_COLUMNS, WebhookRow,
};
use crate::store::schema::Sequences;
use crate::store::sql::{Database, Statement, Step, texts, values};

const ADD_TRAFFIC: &str = "UPDATE usage SET
        requests = requests + r.column2, refused = refused + r.column3,
        bytes_sent = bytes_sent + r.column4, bytes_received = bytes_received + r.column5,
        last_active = CASE WHEN last_active > r.column6 THEN last_active ELSE r.column6 END
    FROM {rows} AS r WHERE session = r.column1";
const AT_SOURCES: &str =
    "FROM sources JOIN {rows} AS r ON network = r.column1 AND address = r.column2";

impl Transaction {
    /// Traffic is a plain sum, so SQL adds it here.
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
}
