//! Money set aside for a call, and its settlement.

use std::time::Instant;

use tokio::sync::oneshot;

use super::job::{Job, Persistence, job};
use super::rows::state_of;
use super::thresholds;
use super::transaction::{RowKey, StoredHold, Transaction};
use crate::budget::{self, Balance, Claim, Claimant, HoldDecision, QueuePosition};
use crate::domain::{Actor, Charge, Code, LedgerEntry, Refusal, RequestId, SessionState, Usd};

/// Response ids are indexed. A longer one is not stored, so its response is charged each time.
const MAX_RESPONSE_ID: usize = 512;

pub struct HoldRequest {
    /// What the ledger gets, as an estimate of the amount held, if this node dies.
    pub entry: LedgerEntry,
    /// The session's budget, as this node knows it.
    pub budget: Option<Usd>,
    /// The budget in this node's copy of the record, which shows whether `budget` is up to date.
    pub own_budget: Option<Usd>,
    pub worst: Usd,
    /// `worst`, `ample` and `least` mean what they do in [`Claim`].
    pub reduced: Usd,
    pub minimum: Usd,
}

/// A hold request that the writer has yet to grant or refuse.
pub struct PendingHold {
    pub request: HoldRequest,
    pub whole_only: bool,
    pub keys: Vec<RowKey>,
    pub deadline: Instant,
}

pub enum HoldReply {
    /// The hold, and what is still free after it.
    Granted(Box<StoredHold>, Usd),
    Short {
        free: Usd,
    },
    Refused(Refusal),
    Waiting,
}

impl StoredHold {
    /// Charges the whole hold, since its node died and the real cost of the call is unknown.
    pub fn forfeit(self) -> Box<dyn Job> {
        let estimate = self.entry.charge.clone();
        self.settlement(Some(estimate)).0
    }

    pub fn settlement(
        self,
        mut charge: Option<Charge>,
    ) -> (Box<dyn Job>, oneshot::Receiver<Option<Charge>>) {
        let mut keys = balance_keys(&self.entry);
        keys.push(RowKey::Hold(self.id));
        if let Some(Charge { response_id, .. }) = &mut charge {
            response_id.take_if(|id| id.len() > MAX_RESPONSE_ID);
            keys.extend(response_id.clone().map(RowKey::Response));
        }
        job(keys, Persistence::UntilWritten, move |transaction| {
            self.settle(transaction, charge.clone())
        })
    }

    fn settle(&self, transaction: &mut Transaction, charge: Option<Charge>) -> Option<Charge> {
        let entry = &self.entry;
        if !transaction.open_holds.remove(&self.id) {
            // Another node declared this node dead, and has already charged the estimate.
            return Some(entry.charge.clone());
        }
        let charge = charge.filter(|charge| match &charge.response_id {
            Some(id) => transaction.responses.insert((entry.service.clone(), id.clone())),
            None => true,
        });
        let (cost, tokens) = charge.as_ref().map(|c| (c.cost_usd, c.tokens)).unwrap_or_default();
        let (held, now) = (entry.charge.cost_usd, transaction.pool_time);
        if let Some(session) = transaction.usage_mut(&entry.session) {
            session.held = session.held - held;
            session.usage.cost_usd += cost;
            session.usage.tokens += tokens;
        }
        thresholds::check_session(transaction, &Actor::Session, &entry.session, false);
        // A hold of nothing does not keep its pool from being deleted.
        if let Some(name) = entry.pool.as_ref().filter(|name| transaction.pool(name).is_some()) {
            let pool = transaction.pool_mut(name);
            pool.held = pool.held - held;
            pool.spend = pool.spend.plus(cost, now);
            thresholds::check_pool(transaction, &Actor::Session, name, Some(&entry.session), false);
        }
        transaction.append_to_ledger(LedgerEntry { charge: charge.clone()?, ..entry.clone() });
        charge
    }
}

pub fn balance_keys(entry: &LedgerEntry) -> Vec<RowKey> {
    let pool = entry.pool.clone().map(RowKey::Pool);
    [RowKey::Session(entry.session.clone())].into_iter().chain(pool).collect()
}

/// Records the holds that can be granted, and returns each waiter's index with its verdict.
pub fn serve(waiters: &[&PendingHold], transaction: &mut Transaction) -> Vec<(usize, HoldReply)> {
    let now = Instant::now();
    let claimants: Vec<_> = (waiters.iter())
        .map(|PendingHold { request, deadline, .. }| Claimant {
            session: &request.entry.session,
            pool: request.entry.pool.as_ref(),
            overdue: now >= *deadline,
        })
        .collect();
    let mut free = vec![Usd::ZERO; waiters.len()];
    let decisions = budget::serve(&claimants, |index, position| {
        let PendingHold { request, whole_only, .. } = waiters[index];
        let decision;
        (decision, free[index]) = request.decide(transaction, *whole_only, position);
        decision
    });
    let verdict = |(index, decision): (usize, HoldDecision)| match decision {
        HoldDecision::Admit(amount) => {
            let stored = waiters[index].request.to_stored(amount);
            transaction.new_holds.push(stored.clone());
            (index, HoldReply::Granted(Box::new(stored), free[index]))
        }
        HoldDecision::Refuse(refusal) => (index, HoldReply::Refused(refusal)),
        HoldDecision::Short { free } => (index, HoldReply::Short { free }),
        // It is behind a call of its own session that waits.
        HoldDecision::Wait(_) if waiters[index].whole_only => {
            (index, HoldReply::Short { free: Usd::ZERO })
        }
        HoldDecision::Wait(_) => (index, HoldReply::Waiting),
    };
    decisions.into_iter().map(verdict).collect()
}

impl HoldRequest {
    /// Returns the decision, and what is free after it.
    fn decide(
        &self,
        transaction: &mut Transaction,
        whole_only: bool,
        position: QueuePosition,
    ) -> (HoldDecision, Usd) {
        let LedgerEntry { session: id, pool, .. } = &self.entry;
        let session = transaction.session(id).filter(|stored| {
            state_of(&stored.record, transaction.now) == SessionState::Active
                && stored.record.pool == *pool
        });
        let Some(session) = session else {
            let refusal = Refusal::new(Code::NoSession, "the session is no longer active");
            return (HoldDecision::Refuse(refusal), Usd::ZERO);
        };
        // The budget may have been lowered while the call waited, or on another node.
        let budget = self.budget.into_iter().chain(session.record.budget).min();
        let is_current = self.own_budget == session.record.budget;
        let claim = Claim {
            worst: self.worst,
            reduced: self.reduced,
            minimum: self.minimum,
            whole_only,
            session: Balance { budget, spent: session.usage.cost_usd, held: session.held },
            pool: pool
                .as_ref()
                .and_then(|name| transaction.pool(name))
                .map(|p| p.balance(transaction.pool_time)),
        };
        let decision = claim.decide(position);
        let mut free =
            claim.session.free().min(claim.pool.map_or(Usd::MAX, |it| it.balance.free()));
        if let HoldDecision::Admit(amount) = decision {
            free = free - amount;
            if let Some(session) = transaction.usage_mut(id) {
                session.held += amount;
            }
            if let Some(name) = pool {
                transaction.pool_mut(name).held += amount;
            }
        }
        if is_current {
            thresholds::set_session_budget(transaction, id, budget);
        }
        match (&decision, pool) {
            (HoldDecision::Refuse(Refusal { code: Code::BudgetExhausted, .. }), _)
                if is_current =>
            {
                thresholds::check_session(transaction, &Actor::Session, id, true);
            }
            (HoldDecision::Refuse(Refusal { code: Code::PoolExhausted, .. }), Some(name)) => {
                thresholds::check_pool(transaction, &Actor::Session, name, Some(id), true);
            }
            _ => {}
        }
        (decision, free)
    }

    fn to_stored(&self, amount: Usd) -> StoredHold {
        let mut entry = self.entry.clone();
        if entry.charge.cost_usd != amount {
            // The lines describe the worst case, so they would not add up to the lowered amount.
            entry.charge.lines.clear();
        }
        entry.charge =
            Charge { cost_usd: amount, estimated: true, response_id: None, ..entry.charge };
        StoredHold { id: RequestId::fresh(), entry }
    }
}
