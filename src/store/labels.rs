//! The labels of ledger entries: those that the session had when the call was charged.
//!
//! Entries hold no copy, as labels can be far larger than an entry. They change only when a session
//! is resumed, and the old values are then kept in `past_labels`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::error::StoreError;
use super::handle::Store;
use super::rows::{LABEL_TAG, label_tag};
use super::sql::{Database, Statement, values};
use super::transaction::Transaction;
use crate::domain::{LedgerEntry, SessionId, SessionRecord};

/// A page of entries ends early rather than repeat more bytes of labels than this.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// Labels are read for this many entries at a time, so that a page which ends early reads few more.
const READ_AHEAD: usize = 500;

pub type Labels = BTreeMap<String, String>;

/// By tag: each value with the last entry that has it, the latest first.
pub type History = BTreeMap<String, Vec<(u64, Option<String>)>>;

pub fn keep_past(transaction: &mut Transaction, old: &Labels, resumed: &SessionRecord) {
    let (id, new, last) = (&resumed.id, &resumed.labels, transaction.last_entry());
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    let rows =
        changed.map(|key| values![id, label_tag(key), last, old.get(key).map(String::as_str)]);
    let insert =
        "INSERT INTO past_labels (session, name, last_seq, value) {values} ON CONFLICT DO NOTHING";
    transaction.write(Statement::each(insert, rows));
}

/// SQL for the value of a label in a row of `ledger`, given the placeholder of its tag.
pub fn value_in_ledger(tag: &str) -> String {
    let past = format!(
        "FROM past_labels AS p WHERE p.session = ledger.session AND name = {tag} AND last_seq >= seq"
    );
    format!(
        "CASE WHEN EXISTS (SELECT 1 {past}) THEN (SELECT value {past} ORDER BY last_seq LIMIT 1)
        ELSE (SELECT value FROM tags WHERE tags.session = ledger.session AND name = {tag}) END"
    )
}

impl Store {
    /// Gives each entry its labels. Where they are very large, only the first entries are returned.
    pub async fn with_labels(
        &self,
        entries: Vec<(u64, LedgerEntry)>,
    ) -> Result<Vec<(u64, LedgerEntry, Labels)>, StoreError> {
        let label = move |database: &mut dyn Database| {
            let (mut labelled, mut bytes, mut known) = (Vec::new(), 0, HashMap::new());
            let mut entries = entries.into_iter();
            while bytes <= MAX_PAGE_BYTES && !entries.as_slice().is_empty() {
                let sessions = entries.as_slice().iter().take(READ_AHEAD).map(|it| &it.1.session);
                let new = sessions.filter(|id| !known.contains_key(*id)).collect();
                known.extend(histories(database, new)?);
                for (seq, entry) in entries.by_ref().take(READ_AHEAD) {
                    let labels =
                        known.get(&entry.session).map(|it| at(it, seq)).unwrap_or_default();
                    bytes += labels.iter().map(|(key, it)| key.len() + it.len()).sum::<usize>();
                    labelled.push((seq, entry, labels));
                    if bytes > MAX_PAGE_BYTES {
                        break;
                    }
                }
            }
            Ok(labelled)
        };
        self.lists.read(label).await
    }
}

pub fn histories(
    database: &mut dyn Database,
    sessions: BTreeSet<&SessionId>,
) -> Result<HashMap<SessionId, History>> {
    let mut histories = HashMap::<SessionId, History>::new();
    // In this order, a session that is resumed between the two has its old values in the second.
    for select in [
        format!("SELECT session, name, {}, value FROM tags WHERE session = {{keys}}", i64::MAX),
        "SELECT session, name, last_seq, value FROM past_labels WHERE session = {keys}
            ORDER BY last_seq DESC"
            .to_owned(),
    ] {
        for mut row in
            database.query(Statement::each(select, sessions.iter().map(|id| values![*id])))?
        {
            let values = histories.entry(row.text()?).or_default().entry(row.text()?).or_default();
            values.push((row.count()?, row.optional()?));
        }
    }
    Ok(histories)
}

/// The labels of an entry, each by its tag.
pub fn tags_at(history: &History, seq: u64) -> impl Iterator<Item = (&str, &str)> {
    let labels = history.iter().filter(|(tag, _)| tag.starts_with(LABEL_TAG));
    labels.filter_map(move |(tag, values)| {
        let (_, value) = values.iter().rfind(|(last, _)| *last >= seq)?;
        Some((tag.as_str(), value.as_deref()?))
    })
}

fn at(history: &History, seq: u64) -> Labels {
    tags_at(history, seq)
        .map(|(tag, value)| (tag[LABEL_TAG.len()..].into(), value.into()))
        .collect()
}
