//! The ways to read sessions: by id, by filter, and as a feed of changes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::handle::Store;
use super::rows::{SESSIONS, SOURCE_TAG, Stored, label_tag, read_session};
use super::schema::Sequences;
use super::sql::{Binder, Database, Statement, Step, values};
use crate::domain::{SessionFilter, SessionId};

/// The most sessions that one round trip of the feed brings.
const FEED_PAGE: usize = 5_000;
/// Of a search, outside ASCII.
const MAX_FOLDED_LETTERS: usize = 24;

/// Which of the sessions that match a filter are wanted.
#[derive(Debug, Clone, Default)]
pub struct Page {
    /// Text that their id, profile, pool, an address or a label holds, in any letter case.
    pub search: Option<String>,
    pub order: Order,
    pub after: Option<SessionId>,
    pub offset: u64,
    pub limit: usize,
}

/// By id, or with the most spent, the largest share of a budget spent, the most refused or the last active first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Id,
    Spend,
    Share,
    Refused,
    Activity,
}

impl Store {
    pub async fn session(&self, id: &SessionId) -> Result<Option<Stored>, StoreError> {
        let select = Statement::new(format!("{} WHERE id = $1", *SESSIONS), values![id]);
        Ok(self.lookups.select(select, read_session).await?.pop())
    }

    pub async fn sessions(
        &self,
        filter: SessionFilter,
        page: Page,
    ) -> Result<Vec<Stored>, StoreError> {
        // The inner query sorts ids alone, and only one page of records is read.
        let (order, from) =
            (page.order.sql(), "SELECT id FROM sessions JOIN usage ON session = id");
        let mut select = page.select(&format!("{from} WHERE true"), &filter);
        select.sql = format!("{} WHERE id IN ({}) ORDER BY {order}", *SESSIONS, select.sql).into();
        self.lists.select(select, read_session).await
    }

    pub async fn has_had_sessions(&self) -> Result<bool, StoreError> {
        self.lookups
            .read(|database| Ok(Sequences::read(database.query(Sequences::select())?)?.version > 0))
            .await
    }

    pub(super) async fn ids_not_ended(
        &self,
        filter: &SessionFilter,
        after: Option<SessionId>,
        limit: usize,
    ) -> Result<Vec<SessionId>, StoreError> {
        let page = Page { after, limit, ..Page::default() };
        let select = page.select("SELECT id FROM sessions WHERE state <> 'ended'", filter);
        self.lookups.select(select, |mut row| row.text()).await
    }

    /// The sessions whose records changed after `since`, in commit order, and the next `since`.
    /// Without `since`: all active sessions, and the ended ones that still block a source address.
    pub async fn changes(&self, since: Option<u64>) -> Result<(u64, Vec<Stored>), StoreError> {
        self.feed.read(move |database| changes(database, since)).await
    }

    /// Whatever their state, in the order of their last changes.
    pub async fn last_at_each_source(&self, network: String) -> Result<Vec<Stored>, StoreError> {
        let at_source = "id IN (SELECT sources.session FROM sources WHERE network = $1)";
        let select = format!("{} WHERE {at_source} ORDER BY version", *SESSIONS);
        self.lists.select(Statement::new(select, values![network]), read_session).await
    }
}

fn changes(database: &mut dyn Database, since: Option<u64>) -> Result<(u64, Vec<Stored>)> {
    let sequences = Sequences::read(database.query(Sequences::select())?)?.version;
    // A cursor from the future means that the database was restored from a backup.
    let (mut cursor, history_until) = match since {
        Some(since) if since == sequences => return Ok((sequences, Vec::new())),
        Some(since) if since < sequences => (since, 0),
        _ => (0, sequences),
    };
    let select = format!(
        "{} WHERE version > $1 AND (version > $2 OR state = 'active' OR (state = 'ended'
            AND EXISTS (SELECT 1 FROM sources WHERE sources.session = id)))
        ORDER BY version LIMIT {FEED_PAGE}",
        *SESSIONS
    );
    let mut changed = Vec::new();
    loop {
        let page = Statement::new(select.clone(), values![cursor, history_until]);
        let rows = database.run_one(Step::Seek, page)?;
        let is_last = rows.len() < FEED_PAGE;
        for row in rows {
            let stored = read_session(row)?;
            cursor = stored.version;
            changed.push(stored);
        }
        if is_last {
            return Ok((cursor.max(sequences), changed));
        }
    }
}

impl Page {
    fn select(self, select: &str, filter: &SessionFilter) -> Statement {
        let Self { search, order, after, offset, limit } = self;
        let SessionFilter { profile, pool, labels, source, state } = filter;
        let mut binder = Binder::default();
        let mut sql = select.to_owned();
        sql += &binder.and([
            ("id >", after.as_ref().map(SessionId::as_str)),
            ("profile =", profile.as_deref()),
            ("pool =", pool.as_ref().map(|pool| pool.as_str())),
            ("state =", state.map(|state| state.as_str())),
        ]);
        let labels = labels.iter().map(|(key, value)| (label_tag(key), value.clone()));
        let source = source.map(|at| (SOURCE_TAG.to_owned(), at.to_canonical().to_string()));
        for (name, value) in labels.chain(source) {
            let (name, value) = (binder.bind(name), binder.bind(value));
            sql += &format!(
                " AND id IN (SELECT session FROM tags WHERE name = {name} AND value = {value})"
            );
        }
        if let Some(text) = search {
            sql += &search_clause(&text, &mut binder);
        }
        let (limit, offset) = (binder.bind(limit as u64), binder.bind(offset));
        sql += &format!(" ORDER BY {} LIMIT {limit} OFFSET {offset}", order.sql());
        Statement::new(sql, binder.0)
    }
}

impl Order {
    fn sql(self) -> &'static str {
        match self {
            Self::Id => "id",
            Self::Spend => "cost DESC, requests DESC, id",
            Self::Share => {
                "CASE WHEN budget > 0 THEN CAST(cost AS DOUBLE PRECISION) / budget
                    WHEN budget = 0 THEN 1 ELSE -1 END DESC, cost DESC, id"
            }
            Self::Refused => "refused DESC, id",
            Self::Activity => "last_active DESC, id",
        }
    }
}

fn search_clause(text: &str, binder: &mut Binder) -> String {
    let address = text.parse::<IpAddr>().map(|it| it.to_canonical().to_string());
    let text = address.unwrap_or_else(|_| text.to_lowercase());
    let escaped = text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
    let pattern = binder.bind(format!("%{escaped}%"));
    // SQLite's `lower` knows only ASCII, and PostgreSQL's depends on the locale.
    let others = BTreeSet::from_iter(text.chars().filter(|it| !it.is_ascii() && it.is_lowercase()));
    let pairs = others.into_iter().map(|it| (it.to_uppercase().to_string(), it.to_string()));
    let pairs = pairs.filter(|(upper, _)| !upper.is_ascii()).take(MAX_FOLDED_LETTERS);
    let others =
        Vec::from_iter(pairs.map(|(upper, lower)| (binder.bind(upper), binder.bind(lower))));
    let holds = |column: &str| {
        let fold = |sql, (upper, lower): &(_, _)| format!("replace({sql}, {upper}, {lower})");
        format!("lower({}) LIKE {pattern} ESCAPE '!'", others.iter().fold(column.to_owned(), fold))
    };
    let tag = if text.contains('=') { "name || '=' || value" } else { "value" };
    let [id, profile, pool, tag] = ["id", "profile", "pool", tag].map(holds);
    format!(
        " AND ({id} OR {profile} OR {pool} OR id IN (SELECT tags.session FROM tags WHERE {tag}))"
    )
}
