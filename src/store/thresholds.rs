//! The events for budgets that pass 50, 80 or 100%. They use only rows that are loaded anyway.

use super::transaction::Transaction;
use crate::domain::{Actor, BudgetScope, Change, Segment, SessionId, Subject, Usd};

/// Sets the budget that a session's thresholds refer to.
pub fn set_session_budget(transaction: &mut Transaction, id: &SessionId, budget: Option<Usd>) {
    if transaction.session(id).is_some_and(|stored| stored.known_budget != budget)
        && let Some(stored) = transaction.usage_mut(id)
    {
        let new = budget.unwrap_or(Usd::MAX);
        if stored.known_budget.is_some_and(|old| new > old) {
            stored.thresholds = stored.thresholds.raised(new, stored.usage.cost_usd);
        }
        stored.known_budget = budget;
    }
}

pub fn check_session(
    transaction: &mut Transaction,
    actor: &Actor,
    id: &SessionId,
    is_refused: bool,
) {
    let Some(stored) = transaction.session(id) else { return };
    let Some(budget) = stored.known_budget else { return };
    let (old, spent) = (stored.thresholds, stored.usage.cost_usd);
    let new = old.advanced(budget, spent, is_refused);
    if new != old
        && let Some(stored) = transaction.usage_mut(id)
    {
        stored.thresholds = new;
        let subject = Subject::session(&stored.record);
        for change in changes(BudgetScope::Session, new.since(old), budget, spent) {
            transaction.emit(actor, subject.clone(), change);
        }
    }
}

/// `session` is the one whose call it was, if a call was the cause.
pub fn check_pool(
    transaction: &mut Transaction,
    actor: &Actor,
    name: &Segment,
    session: Option<&SessionId>,
    is_refused: bool,
) {
    let Some(pool) = transaction.pool(name) else { return };
    let (budget, spent) = (pool.budget, pool.spend.within(pool.period, transaction.pool_time));
    let old = pool.thresholds;
    let new = old.advanced(budget, spent, is_refused);
    if new != old {
        transaction.pool_mut(name).thresholds = new;
        let subject = Subject { session: session.cloned(), pool: Some(name.clone()) };
        for change in changes(BudgetScope::Pool, new.since(old), budget, spent) {
            transaction.emit(actor, subject.clone(), change);
        }
    }
}

fn changes(
    scope: BudgetScope,
    percents: impl Iterator<Item = u8>,
    budget_usd: Usd,
    spent_usd: Usd,
) -> impl Iterator<Item = Change> {
    percents.map(move |percent| Change::BudgetThreshold { scope, percent, budget_usd, spent_usd })
}
