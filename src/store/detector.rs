//! The check that each node makes once a heartbeat, to find the nodes that have died.

use std::collections::HashMap;

use anyhow::Result;

use super::sql::{Database, Statement, values};
use super::transaction::StoredHold;
use crate::domain::Segment;

/// A node with holds is dead once it has written nothing while this node made this many checks in a
/// row without an error. No clocks are compared, so a database outage marks no node as dead.
const SILENT_ROUNDS: u32 = 15;

pub struct FailureDetector {
    node: Segment,
    /// For each other node with holds: its last batch, and for how many rounds that has been so.
    watched: HashMap<Segment, (u64, u32)>,
}

pub struct Liveness {
    /// If so, this node must write, as its heartbeat and as proof that the database takes writes.
    pub holds_are_open: bool,
    pub orphans: Vec<StoredHold>,
}

impl FailureDetector {
    pub fn new(node: Segment) -> Self {
        Self { node, watched: HashMap::new() }
    }

    pub fn check(&mut self, database: &mut dyn Database) -> Result<Liveness> {
        let holders = database.query(Statement::new(
            "SELECT id, batch FROM nodes WHERE EXISTS (SELECT 1 FROM holds WHERE node = nodes.id)",
            values![],
        ))?;
        let mut liveness = Liveness { holds_are_open: !holders.is_empty(), orphans: Vec::new() };
        let before = std::mem::take(&mut self.watched);
        for mut row in holders {
            let (node, batch): (Segment, _) = (row.text()?, row.count()?);
            let silent = match before.get(&node) {
                Some((last, rounds)) if *last == batch => rounds + 1,
                _ => 0,
            };
            if silent >= SILENT_ROUNDS && !database.is_alive(node.as_str()) {
                let holds = holds_of(database, Some(&node))?;
                tracing::warn!("{node} has gone silent: charging its {} open calls", holds.len());
                liveness.orphans.extend(holds);
            } else if node != self.node {
                self.watched.insert(node, (batch, silent));
            }
        }
        Ok(liveness)
    }

    /// What stopped this node from writing may have stopped the others too.
    pub fn reset(&mut self) {
        self.watched.clear();
    }
}

/// The open holds of one node, or of all.
pub fn holds_of(database: &mut dyn Database, node: Option<&Segment>) -> Result<Vec<StoredHold>> {
    let select = "SELECT id, entry FROM holds WHERE node = $1 OR $1 IS NULL";
    let rows = database.query(Statement::new(select, values![node]))?;
    rows.into_iter().map(|mut row| Ok(StoredHold { id: row.text()?, entry: row.json()? })).collect()
}
