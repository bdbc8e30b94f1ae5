//! Which of its session's grants a request may use, and taking a use of those that are counted.
//!
//! The store alone counts. A use is durable before anything is sent, so neither a race nor a crash
//! lets a request through twice.

use std::sync::Arc;

use super::admission::Admission;
use crate::domain::{Grant, GrantId, Refusal, Time};
use crate::policy::{Decision, Intent, Verdict};
use crate::store;

/// What one request has to do with counted grants.
#[derive(Clone, Default)]
pub struct GrantUses {
    /// Of the request, once it is known. It makes the grants that are bound to it usable.
    pub digest: Option<String>,
    /// The grants of the request that this one is a part of, which has taken their uses.
    inherited: Vec<GrantId>,
    taken: Vec<GrantId>,
    /// Other requests took their last uses first.
    lost: Vec<GrantId>,
}

impl GrantUses {
    /// For a request that Postern makes on behalf of one with these grants, or that travels inside it.
    pub fn within(grants: &[Arc<Grant>]) -> Self {
        Self { inherited: grants.iter().map(|grant| grant.id.clone()).collect(), ..Self::default() }
    }

    fn has_paid_for(&self, grant: &Grant) -> bool {
        self.inherited.contains(&grant.id) || self.taken.contains(&grant.id)
    }

    fn is_usable(&self, grant: &Grant) -> bool {
        let is_open = !grant.is_used_up()
            && (grant.digest.is_none() || grant.digest == self.digest)
            && !self.lost.contains(&grant.id);
        // The snapshot drops it only at the next sweep.
        let has_expired = grant.expires_at.is_some() && grant.has_expired(Time::now());
        (is_open || self.has_paid_for(grant)) && !has_expired
    }

    /// The grants that a decision would take a use of.
    pub(super) fn owed<'a>(&self, decision: &'a Decision) -> impl Iterator<Item = &'a GrantId> {
        let needed = decision.grants.iter().filter(|_| decision.action.refusal().is_none());
        needed.filter(|it| it.uses.is_some() && !self.has_paid_for(it)).map(|grant| &grant.id)
    }
}

impl Admission {
    pub(super) fn evaluate(&self, intent: &Intent) -> Verdict {
        let is_usable = |grant: &Grant| self.record.uses.is_usable(grant);
        self.snapshot.evaluate(intent, &is_usable)
    }

    /// False if another request took a last use first. This one is then to be evaluated again.
    pub(super) async fn take_uses(&mut self, decision: &Decision) -> Result<bool, Refusal> {
        if self.record.uses.owed(decision).next().is_none() {
            return Ok(true);
        }
        Box::pin(async {
            let owed = Vec::from_iter(self.record.uses.owed(decision).cloned());
            let taking = self.proxy.sessions.take_uses(&self.snapshot.record.id, owed.clone());
            let lacking = taking.await.map_err(|why| match why {
                store::StoreError::Unavailable(_) => store::unavailable(),
                _ => crate::session::gone(),
            })?;
            let has_all = lacking.is_empty();
            self.record.uses.lost.extend(lacking);
            self.record.uses.taken.extend(owed.into_iter().filter(|_| has_all));
            Ok(has_all)
        })
        .await
    }

    /// For a request that is refused with nothing sent.
    pub(super) async fn return_uses(&mut self) {
        if !self.record.uses.taken.is_empty() {
            let taken = std::mem::take(&mut self.record.uses.taken);
            Box::pin(self.proxy.sessions.return_uses(&self.snapshot.record.id, taken)).await;
        }
    }
}
