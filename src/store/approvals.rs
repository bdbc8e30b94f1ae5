//! An approval's life: opened, decided, and closed with its session's record.

use std::sync::Arc;

use super::approval_rows::{self, SELECT, StoredApproval, StoredDecision};
use super::error::StoreError;
use super::handle::Store;
use super::sessions;
use super::sql::{Binder, Statement, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{
    APPROVED_FOR, ActiveApproval, Actor, ApprovalDecided, ApprovalDecision, ApprovalFilter,
    ApprovalId, ApprovalKeys, ApprovalState, Basis, Change, Grant, PENDING_FOR, Segment, SessionId,
    SessionRecord, Standing, Subject, Usd,
};

impl Store {
    /// Does nothing if the session has such an approval, or has been granted something since `seen`.
    /// Gives the version of the session that says so.
    pub async fn open_approval(
        &self,
        new: StoredApproval,
        keys: ApprovalKeys,
        seen: Arc<SessionRecord>,
    ) -> Result<u64, StoreError> {
        let rows = vec![RowKey::Session(seen.id.clone())];
        self.queue.write(rows, move |transaction| open(transaction, &new, &keys, &seen)).await
    }

    /// The decision, its grants or budget, and its events commit together. Gives the session's new
    /// version, or `None` if the approval is not pending.
    pub async fn decide_approval(
        &self,
        stored: StoredApproval,
        decision: ApprovalDecision,
        budget: Option<Usd>,
        by: Actor,
    ) -> Result<Option<u64>, StoreError> {
        let rows = vec![RowKey::Session(stored.approval.session.clone())];
        let change = move |transaction: &mut Transaction| {
            let decided = StoredDecision { decision, budget, by: by.clone(), at: transaction.now };
            decide(transaction, &stored, decided)
        };
        self.queue.write(rows, change).await
    }

    /// Closes these sessions' approvals that have waited too long.
    pub async fn expire_approvals(&self, sessions: Vec<SessionId>) -> Result<(), StoreError> {
        let rows = sessions.iter().cloned().map(RowKey::Session).collect();
        let expire = move |transaction: &mut Transaction| {
            for id in &sessions {
                let record = transaction.session(id).map(|stored| &stored.record);
                if let Some(record) = record.filter(|it| it.has_overdue_approval(transaction.now)) {
                    transaction.put(record.clone());
                }
            }
            Ok(())
        };
        self.queue.write(rows, expire).await
    }

    pub async fn approval(&self, id: &ApprovalId) -> Result<Option<StoredApproval>, StoreError> {
        let select = Statement::new(format!("{SELECT} WHERE id = $1"), values![id]);
        Ok(self.lookups.select(select, approval_rows::read).await?.pop().map(|(_, stored)| stored))
    }

    /// Oldest first, each with the number to give as `after`.
    pub async fn approvals(
        &self,
        ApprovalFilter { state, session, pool }: ApprovalFilter,
        after: Option<u64>,
        is_newest_first: bool,
        limit: usize,
    ) -> Result<Vec<(u64, StoredApproval)>, StoreError> {
        let mut binder = Binder::default();
        let tests = binder.and([
            ("state =", state.map(ApprovalState::as_str)),
            ("session =", session.as_ref().map(Segment::as_str)),
            ("pool =", pool.as_ref().map(Segment::as_str)),
        ]);
        let (beyond, order) = if is_newest_first { ("seq <", "DESC") } else { ("seq >", "ASC") };
        let (after, limit) = (binder.and([(beyond, after)]), binder.bind(limit as u64));
        let sql = format!("{SELECT} WHERE true{after}{tests} ORDER BY seq {order} LIMIT {limit}");
        self.lists.select(Statement::new(sql, binder.0), approval_rows::read).await
    }
}

fn open(
    transaction: &mut Transaction,
    new: &StoredApproval,
    keys: &ApprovalKeys,
    seen: &SessionRecord,
) -> Result<u64, StoreError> {
    let stored = transaction.active_session(&seen.id)?;
    let record = &stored.record;
    let is_known = |grant: &Arc<Grant>| seen.grants.iter().any(|it| it.id == grant.id);
    let is_stale = record.budget != seen.budget || !record.grants.iter().all(is_known);
    if is_stale || record.standing(keys) != Standing::Unasked {
        return Ok(stored.version);
    }
    let mut record = record.clone();
    record.approvals.push(ActiveApproval {
        id: new.approval.id.clone(),
        keys: keys.clone(),
        state: ApprovalState::Pending,
        expires_at: Some(transaction.now + PENDING_FOR),
        grants: Vec::new(),
    });
    let (subject, version) = (Subject::session(&record), transaction.put(record).version);
    transaction.approvals.opened.push((version, new.clone()));
    let opened = Change::ApprovalOpened(Box::new(new.approval.clone()));
    transaction.emit(&Actor::Session, subject, opened);
    Ok(version)
}

fn decide(
    transaction: &mut Transaction,
    StoredApproval { approval, once, .. }: &StoredApproval,
    decided: StoredDecision,
) -> Result<Option<u64>, StoreError> {
    let (now, StoredDecision { decision, budget, by, .. }) = (transaction.now, &decided);
    let Ok(old) = transaction.active_session(&approval.session).map(|it| it.record.clone()) else {
        return Ok(None);
    };
    let is_pending =
        |it: &ActiveApproval| it.state == ApprovalState::Pending && !it.is_overdue(now);
    let Some(own) = old.approvals.iter().find(|it| it.id == approval.id && is_pending(it)) else {
        return Ok(None);
    };
    let (state, permissions) = match decision {
        ApprovalDecision::Deny => (ApprovalState::Denied, &[][..]),
        ApprovalDecision::Once => (ApprovalState::Approved, &once[..]),
        ApprovalDecision::Session => (ApprovalState::Granted, &approval.grants[..]),
    };
    let digest = (state == ApprovalState::Approved).then(|| own.keys.request.clone());
    let grants = Vec::from_iter(permissions.iter().map(|permission| Grant {
        uses: digest.as_ref().map(|_| 1),
        digest: digest.clone(),
        ..Grant::new(permission.clone(), Basis::Ask, by)
    }));
    let mut record = SessionRecord { budget: budget.or(old.budget), ..old.clone() };
    for grant in &grants {
        record.add_grant(grant.clone(), now).map_err(|why| StoreError::Conflict(why.0))?;
    }

    // The decision also answers the other approvals that it covers.
    let covers = |other: &ActiveApproval| match state {
        _ if other.id == own.id => true,
        ApprovalState::Denied => other.keys.topic == own.keys.topic,
        ApprovalState::Granted => own.keys.grants.is_some() && other.keys.grants == own.keys.grants,
        _ => false,
    };
    let (answered, others): (Vec<_>, _) =
        record.approvals.into_iter().partition(|it| is_pending(it) && covers(it));
    record.approvals = others;
    let expires_at = digest.as_ref().map(|_| now + APPROVED_FOR);
    if state != ApprovalState::Granted {
        let grants = grants.iter().map(|grant| grant.id.clone()).collect();
        record.approvals.push(ActiveApproval { state, expires_at, grants, ..own.clone() });
    }

    let subject = Subject::session(&record);
    for ActiveApproval { id, .. } in answered {
        transaction.approvals.states.insert(id.clone(), state);
        transaction.approvals.decisions.insert(id.clone(), decided.clone());
        let change = ApprovalDecided { id, decision: *decision, budget_usd: *budget };
        transaction.emit(by, subject.clone(), Change::ApprovalDecided(change));
    }
    transaction.emit_grants(&record, &Vec::from_iter(grants.into_iter().map(Arc::new)), by);
    let stored = sessions::update(transaction, &old.id, by, |old| old.clone_from(&record))?;
    Ok(Some(stored.version))
}
