//! The narrowest grants that would let a refused request through.

use std::cell::RefCell;
use std::sync::Arc;

use super::evaluation::{Evaluation, Proposal};
use super::intent::is_unbound;
use super::{Facts, Inspection, Intent, Permissions, RuleSource, Verdict};
use crate::domain::{Actor, Basis, Code, Grant, Permission, Refusal, Time};

/// The most grants that are proposed for one request. A push can name thousands of refs.
pub(super) const MAX_PROPOSED: usize = 32;

const ADVICE: &str = "; or for this session alone: postern session grant ";

/// The part of a fix that is about the config, for when its session is over.
pub fn fix_for_config(fix: &str) -> &str {
    fix.split_once(ADVICE).map_or(fix, |(start, _)| start)
}

#[derive(Debug, Clone)]
pub enum Remedy {
    /// The request passes with all of these, and needs each. Never empty.
    Grants(Vec<Permission>),
    /// It depends on the body. Add the result to the facts, and ask again.
    Inspect(Inspection),
    None,
}

impl Permissions {
    /// For a request that is refused. With `once`, the grants are to be bound to its digest.
    pub fn narrowest_grants(
        &self,
        intent: &Intent,
        is_capped: bool,
        under: Basis,
        once: bool,
    ) -> Remedy {
        let Intent::Request(facts) = intent else { return Remedy::None };
        match self.propose(facts, is_capped, under, once) {
            Some((_, Some(inspection))) => Remedy::Inspect(inspection),
            Some((permissions, None)) => Remedy::Grants(permissions),
            None => Remedy::None,
        }
    }

    /// Adds to a refusal's fix the command that would grant the request, if there is one.
    pub(super) fn advise_grant(&self, facts: &Facts, is_capped: bool, refusal: &mut Refusal) {
        let Some(fix) = refusal.fix.as_mut().filter(|_| refusal.code == Code::NotAllowed) else {
            return;
        };
        let proposed = self.propose(facts, is_capped, self.profile.basis_of_api(), false);
        self.advise(fix, proposed.into_iter().flat_map(|(permissions, _)| permissions));
    }

    pub(super) fn advise(&self, fix: &mut String, grants: impl IntoIterator<Item = Permission>) {
        for (index, permission) in grants.into_iter().enumerate() {
            if index == 0 {
                fix.extend([ADVICE, self.id().as_str()]);
            }
            fix.push_str(&format!(" --{} '{}'", permission.key(), permission.text()));
        }
    }

    /// With an inspection, the permissions are those that it takes to get that far.
    fn propose(
        &self,
        facts: &Facts,
        is_capped: bool,
        under: Basis,
        once: bool,
    ) -> Option<(Vec<Permission>, Option<Inspection>)> {
        if self.profile.ceiling(under).is_empty() {
            return None;
        }
        [false, true].into_iter().find_map(|takes_wide| {
            let (permissions, source) = (RefCell::default(), RuleSource::new("", "", 0));
            let proposal = Proposal { under, once, takes_wide, permissions, source };
            let mut evaluation = Evaluation::new(self, &is_unbound);
            evaluation.proposal = Some(&proposal);
            let verdict = evaluation.request(facts, is_capped);
            let proposed = proposal.permissions.take();
            match verdict {
                Verdict::Inspect(inspection) => {
                    (takes_wide || !proposed.is_empty()).then_some((proposed, Some(inspection)))
                }
                Verdict::Decided(decision) if decision.action.refusal().is_some() => None,
                Verdict::Decided(_) => {
                    Some((self.needed_of(proposed, &proposal, facts, is_capped)?, None))
                }
            }
        })
    }

    /// Evaluates the request with real grants, so that what is proposed is known to work.
    fn needed_of(
        &self,
        proposed: Vec<Permission>,
        proposal: &Proposal,
        facts: &Facts,
        is_capped: bool,
    ) -> Option<Vec<Permission>> {
        let new = Vec::from_iter(proposed.into_iter().map(|permission| {
            let grant = Grant::new(permission, proposal.under, &Actor::System);
            // Counted, so that the session's own grants are preferred.
            Arc::new(Grant { uses: Some(1), digest: proposal.once.then(String::new), ..grant })
        }));
        let is_new = |grant: &Grant| new.iter().any(|it| it.id == grant.id);
        let granted = self.clone().with_grants(&[self.grants(), &new].concat(), Time::default());
        let is_usable = |grant: &Grant| is_unbound(grant) || is_new(grant);
        let Verdict::Decided(decision) = granted.evaluate_request(facts, is_capped, &is_usable)
        else {
            return None;
        };
        let needed = decision.grants.iter().filter(|grant| is_new(grant));
        let needed = Vec::from_iter(needed.map(|grant| grant.permission.clone()));
        (decision.action.refusal().is_none() && !needed.is_empty()).then_some(needed)
    }
}
