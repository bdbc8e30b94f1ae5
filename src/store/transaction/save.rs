//! Turns what a transaction has changed into statements.

use std::collections::BTreeSet;

use super::{Changed, Transaction};
use crate::domain::{Segment, SessionId};
use crate::store::rows::{self, POOL_COLUMNS, Stored, StoredToken, USAGE_COLUMNS, WEBHOOK_COLUMNS};
use crate::store::sql::{SqlValue, Statement, values};

impl Transaction {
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
