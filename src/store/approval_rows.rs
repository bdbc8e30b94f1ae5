//! How approvals map to rows and back. A row is for people: requests go by the session's record.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::sql::{Row, SqlValue, Statement, values};
use crate::domain::{
    Actor, Approval, ApprovalDecision, ApprovalId, ApprovalState, Permission, Time, Usd,
};

pub const SELECT: &str = "SELECT seq, record, state, decision FROM approvals";

/// An approval, with what only its decision needs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredApproval {
    pub approval: Approval,
    /// What the decision `once` grants, for one use.
    pub once: Vec<Permission>,
    /// The amount that its decision named.
    #[serde(skip)]
    pub budget: Option<Usd>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredDecision {
    pub decision: ApprovalDecision,
    pub budget: Option<Usd>,
    pub by: Actor,
    pub at: Time,
}

/// What one transaction does to the table.
#[derive(Default)]
pub struct ApprovalChanges {
    /// Each with a number that orders it among all approvals.
    pub opened: Vec<(u64, StoredApproval)>,
    pub decisions: BTreeMap<ApprovalId, StoredDecision>,
    pub states: BTreeMap<ApprovalId, ApprovalState>,
}

impl ApprovalChanges {
    pub fn statements(&self, now: Time) -> [Statement; 3] {
        let opened = self.opened.iter().map(|(seq, stored)| {
            let Approval { id, session, pool, state, .. } = &stored.approval;
            values![id, *seq, session, pool.as_ref(), state.as_str(), now, SqlValue::json(stored)]
        });
        [
            Statement::insert(
                "approvals",
                "id, seq, session, pool, state, changed, record",
                opened,
            ),
            Statement::each(
                "UPDATE approvals SET decision = r.column2 FROM {rows} AS r WHERE id = r.column1",
                self.decisions.iter().map(|(id, decision)| values![id, SqlValue::json(decision)]),
            ),
            Statement::each(
                "UPDATE approvals SET state = r.column2, changed = r.column3
                    FROM {rows} AS r WHERE id = r.column1",
                self.states.iter().map(|(id, state)| values![id, state.as_str(), now]),
            ),
        ]
    }
}

/// Reads a row of `SELECT`.
pub fn read(mut row: Row) -> Result<(u64, StoredApproval)> {
    let (seq, mut stored): (_, StoredApproval) = (row.count()?, row.json()?);
    let approval = &mut stored.approval;
    approval.state = serde_json::from_value(row.text::<String>()?.into())?;
    if let Some(json) = row.optional::<String>()? {
        let StoredDecision { decision, budget, by, at } = serde_json::from_str(&json)?;
        (approval.decision, approval.decided_by) = (Some(decision), Some(by));
        (approval.decided_at, stored.budget) = (Some(at), budget);
    }
    Ok((seq, stored))
}
