//! Asking for an approval, waiting for it, and deciding it.

use std::sync::Arc;

use super::active::gone;
use super::{Session, SessionSnapshot, Sessions};
use crate::domain::{
    ActiveApproval, Actor, Approval, ApprovalBudget, ApprovalDecision, ApprovalKeys, ApprovalState,
    Refusal, SessionId, Standing, Time, Usd,
};
use crate::store::{self, StoreError, StoredApproval};

impl SessionSnapshot {
    /// Whether a refused request would be refused alike. Opening an approval changes nothing of that.
    fn decides_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.permissions.profile, &other.permissions.profile)
            && self.permissions.grants() == other.permissions.grants()
            && self.record.budget == other.record.budget
    }
}

impl Session {
    /// Waits for a snapshot that makes a difference to a request which is held under `seen`.
    pub async fn next_answer(
        &self,
        seen: &Arc<SessionSnapshot>,
        keys: &ApprovalKeys,
    ) -> Option<Arc<SessionSnapshot>> {
        let (standing, mut next) = (seen.record.standing(keys), seen.clone());
        while next.decides_like(seen) && next.record.standing(keys) == standing {
            next = self.next_snapshot(&next).await?;
        }
        Some(next)
    }

    /// Waits until another snapshot than `seen` is in force. `None` once the session is over.
    async fn next_snapshot(&self, seen: &Arc<SessionSnapshot>) -> Option<Arc<SessionSnapshot>> {
        loop {
            let changed = self.changed.notified();
            match self.snapshot() {
                Some(snapshot) if Arc::ptr_eq(&snapshot, seen) => changed.await,
                other => return other,
            }
        }
    }
}

impl Sessions {
    pub async fn next_snapshot(&self, seen: &Arc<SessionSnapshot>) -> Option<Arc<SessionSnapshot>> {
        self.session(seen.record.id.as_str())?.next_snapshot(seen).await
    }

    /// Opens the approval that `make` gives, unless it is no longer needed or the request might now
    /// pass. Either way, the caller is to look again at the snapshot that it gets.
    pub async fn ask(
        &self,
        session: &Session,
        seen: &Arc<SessionSnapshot>,
        keys: &ApprovalKeys,
        make: impl Future<Output = Result<StoredApproval, StoreError>>,
    ) -> Result<Arc<SessionSnapshot>, Refusal> {
        // Of a thousand equal requests, only the first goes to the store.
        let _in_turn = session.asking.lock().await;
        let now = session.snapshot().ok_or_else(gone)?;
        if now.decides_like(seen) && now.record.standing(keys) == Standing::Unasked {
            let opened = async {
                let (keys, record) = (keys.clone(), now.record.clone());
                self.catch_up(self.store.open_approval(make.await?, keys, record).await?).await
            };
            opened.await.map_err(|error| match error {
                StoreError::Unavailable(_) => store::unavailable(),
                _ => gone(),
            })?;
        }
        session.snapshot().ok_or_else(gone)
    }

    /// The session's snapshot, with any decision that another node or command has just made.
    pub async fn latest_snapshot(&self, session: &Session) -> Option<Arc<SessionSnapshot>> {
        self.refresh().await.ok();
        session.snapshot()
    }

    /// Returns once the decision is durable and in force here. `budget` is the session's new one.
    pub async fn decide(
        &self,
        stored: StoredApproval,
        decision: ApprovalDecision,
        budget: Option<Usd>,
        by: &Actor,
    ) -> Result<Approval, StoreError> {
        let id = stored.approval.id.clone();
        if stored.approval.state == ApprovalState::Pending {
            self.check_decision(&stored.approval, decision, budget)?;
            let decided = self.store.decide_approval(stored, decision, budget, by.clone()).await?;
            self.catch_up(decided.unwrap_or(0)).await?;
        }
        let stored = self.store.approval(&id).await?.ok_or(StoreError::NotFound)?;
        let state = match stored.approval.state {
            // A repeat, as after a lost response, gets the same answer.
            _ if (stored.approval.decision, stored.budget) == (Some(decision), budget) => {
                return Ok(stored.approval);
            }
            ApprovalState::Pending | ApprovalState::Expired => "has expired".into(),
            state => format!("is {} already", state.as_str()),
        };
        Err(StoreError::Conflict(format!("approval {id} {state}")))
    }

    fn check_decision(
        &self,
        approval: &Approval,
        decision: ApprovalDecision,
        amount: Option<Usd>,
    ) -> Result<(), StoreError> {
        let budget = approval.budget.filter(|_| decision != ApprovalDecision::Deny);
        let why = match (budget, amount) {
            (None, None) if approval.decisions.contains(&decision) => return Ok(()),
            (None, None) if decision == ApprovalDecision::Once => {
                "this request is too large to be approved once: approve it for the session".into()
            }
            (None, None) => "this request can be approved only once".into(),
            (None, Some(_)) => "an amount goes only with the approval of more budget".into(),
            (Some(_), _) if decision == ApprovalDecision::Once => {
                "a budget is raised for the session: decide `session`, with `budget_usd`".into()
            }
            (Some(_), None) => "give the session's new budget as `budget_usd`".into(),
            (Some(ApprovalBudget { budget_usd, max_budget_usd, .. }), Some(amount)) => {
                // The commands that work on runs do not have the run's profile.
                let policy = self.policy();
                let most = policy.profile(&approval.profile).and_then(|it| it.max_budget);
                match most.into_iter().chain(max_budget_usd).min() {
                    Some(most) if amount > most => {
                        format!("the budget is above the profile's `max_budget_usd` of {most}")
                    }
                    _ if amount <= budget_usd => {
                        format!("the session's new budget must be above its ${budget_usd}")
                    }
                    _ => return Ok(()),
                }
            }
        };
        Err(StoreError::Invalid(why))
    }

    pub fn pending_approvals(&self) -> usize {
        let is_pending = |it: &&ActiveApproval| it.state == ApprovalState::Pending;
        self.all().iter().map(|it| it.record().approvals.iter().filter(is_pending).count()).sum()
    }

    pub(super) async fn expire_approvals(&self) {
        let (now, records) = (Time::now(), self.all().into_iter().map(|it| it.record()));
        let overdue = records.filter(|record| record.has_overdue_approval(now));
        let overdue: Vec<SessionId> = overdue.map(|record| record.id.clone()).take(1000).collect();
        // Whatever is left, or fails, is found again.
        if !overdue.is_empty() && self.store.expire_approvals(overdue).await.is_ok() {
            self.refresh().await.ok();
        }
    }
}
