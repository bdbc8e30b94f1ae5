//! What a sandbox asks to do, and the one function that says whether it may.

use std::sync::Arc;

use super::evaluation::Evaluation;
use super::scope::{self, Unmet};
use super::{Action, Cost, Decision, Facts, Permissions, Ports, PostgresFacts, Verdict};
use crate::domain::{Authority, Code, Grant, Refusal};

#[derive(Debug, Clone)]
pub enum Intent {
    /// An HTTP request. A WebSocket message is the upgrade request with the message's inspection, and
    /// presigning is the request that the URL would make.
    Request(Arc<Facts>),
    /// A connection that is relayed unread.
    Tunnel(Authority),
    /// A login to a database, or the cancelling of a query there.
    Postgres(Arc<PostgresFacts>),
}

impl Permissions {
    /// `is_capped` says that the session has a budget or a pool. Of its grants, those count that have
    /// a use left and are not bound to one request.
    pub fn evaluate(&self, intent: &Intent, is_capped: bool) -> Verdict {
        self.evaluate_among(intent, is_capped, &is_unbound)
    }

    /// The proxy, revocation, `explain`, `[[test]]` and `replay` all call this and nothing else.
    pub fn evaluate_among(
        &self,
        intent: &Intent,
        is_capped: bool,
        is_usable: &dyn Fn(&Grant) -> bool,
    ) -> Verdict {
        let facts = match intent {
            Intent::Request(facts) => facts,
            Intent::Tunnel(to) => return Verdict::Decided(self.evaluate_tunnel(to, is_usable)),
            Intent::Postgres(it) => return Verdict::Decided(self.evaluate_postgres(it, is_usable)),
        };
        let mut verdict = self.evaluate_request(facts, is_capped, is_usable);
        if let Verdict::Decided(Decision { action: Action::Refuse(refusal), .. }) = &mut verdict {
            self.advise_grant(facts, is_capped, refusal);
        }
        verdict
    }

    /// Leaves out each grant that the request passes without, so that none is named or used in vain.
    pub(super) fn evaluate_request(
        &self,
        facts: &Facts,
        is_capped: bool,
        is_usable: &dyn Fn(&Grant) -> bool,
    ) -> Verdict {
        let among = |is_usable: &dyn Fn(&Grant) -> bool| {
            Evaluation::new(self, is_usable).request(facts, is_capped)
        };
        let mut decision = match among(is_usable) {
            Verdict::Decided(decision) if decision.may_have_spare_grant() => decision,
            verdict => return verdict,
        };
        let mut spares = decision.grants.clone();
        spares.sort_by_key(|grant| grant.uses.is_some());
        while let Some(spare) = spares.pop() {
            let is_counted = spare.uses.is_some();
            let is_left = |grant: &Grant| {
                let may_stand_in = is_counted && grant.uses.is_none() && is_usable(grant);
                grant.id != spare.id
                    && (may_stand_in || decision.grants.iter().any(|it| it.id == grant.id))
            };
            match among(&is_left) {
                Verdict::Decided(Decision { action: Action::Refuse(_), .. }) => {}
                Verdict::Decided(Decision { action: Action::Observe, .. }) if !is_counted => {}
                Verdict::Decided(without) => decision = without,
                Verdict::Inspect(_) => {}
            }
        }
        Verdict::Decided(decision)
    }

    /// Whether a `tunnel` rule takes a connection to `to`. Otherwise Postern reads it as HTTP.
    pub fn tunnels_to(&self, to: &Authority) -> bool {
        // An approval for a port of the web must not make its HTTP unread.
        let is_web = Ports::Web.contains(to.port);
        // The owner of a run can be asked about any port, and most of those speak HTTP too.
        let is_asked = || !self.profile.ask.is_unlimited && self.may_ask_for_tunnel(to);
        self.decide_connection(to, &|grant| !is_web && is_unbound(grant)).is_some()
            || (!is_web && is_asked())
    }

    fn evaluate_tunnel(&self, to: &Authority, is_usable: &dyn Fn(&Grant) -> bool) -> Decision {
        self.decide_connection(to, is_usable).unwrap_or_else(|| {
            let message = format!("no rule allows a connection to {to} that is not HTTP");
            let fix = format!("add \"{to}\" to {}", self.profile.place_of("tunnel"));
            Decision::plain(Action::Refuse(Refusal::new(Code::NotAllowed, message).fix(fix)))
        })
    }
}

pub(super) fn is_unbound(grant: &Grant) -> bool {
    grant.digest.is_none() && !grant.is_used_up()
}

impl Evaluation<'_> {
    pub fn request(self, facts: &Facts, is_capped: bool) -> Verdict {
        let mut decision = match self.decide(facts) {
            Verdict::Decided(decision) => decision,
            inspect => return inspect,
        };
        if decision.action.refusal().is_none() {
            let checked = match scope::check_body(&self, facts, &mut decision) {
                Ok(()) => self.check_method_override(facts, &decision),
                Err(Unmet::Unread(inspection)) => return Verdict::Inspect(inspection),
                Err(Unmet::Limit(refusal)) => Err(refusal),
            };
            let checked = checked.and_then(|()| decision.check_cost(facts.websocket, is_capped));
            if let Err(refusal) = checked {
                decision.action = Action::Refuse(refusal);
            }
        }
        decision.grants = self.matched.into_inner();
        Verdict::Decided(decision)
    }

    /// The request must also be allowed, and free, under the method that its header names. Its
    /// response is masked by its own operation, which must do as well as the other would.
    fn check_method_override(&self, facts: &Facts, own: &Decision) -> Result<(), Refusal> {
        let Some(method) = facts.method_override.clone().filter(|it| *it != facts.method) else {
            return Ok(());
        };
        let overridden =
            Facts { method, inspections: Vec::new(), s3_operation: None, ..facts.clone() };
        let is_protected = |other: &Decision| {
            other
                .operation
                .as_ref()
                .zip(own.operation.as_ref())
                .is_none_or(|(other, own)| own.1.protects_as(&other.1))
        };
        match self.decide(&overridden) {
            Verdict::Decided(Decision { action: Action::Refuse(refusal), .. }) => Err(refusal),
            Verdict::Decided(other) if other.cost() == Cost::Free && is_protected(&other) => Ok(()),
            _ => Err(Refusal::bad_request("this request cannot override its method")
                .fix("send it with the method itself")),
        }
    }
}

impl Decision {
    pub fn cost(&self) -> Cost {
        self.operation.as_ref().map_or(Cost::Free, |(_, operation)| operation.cost)
    }

    fn may_have_spare_grant(&self) -> bool {
        match (&self.action, &self.grants[..], &self.rule) {
            (Action::Refuse(_), ..) | (_, [], _) => false,
            // The usual case, which takes one evaluation: it decided, and costs nothing to use.
            (_, [only], Some(rule)) => only.uses.is_some() || !rule.is_grant(),
            _ => true,
        }
    }

    fn check_cost(&self, websocket: bool, is_capped: bool) -> Result<(), Refusal> {
        match &self.operation {
            Some((service, operation)) if is_capped && operation.cost.is_unknown(websocket) => {
                let name = format!("{}.{}", service.name, operation.name);
                let message = format!(
                    "{name} costs money that Postern cannot meter, and the session has a budget"
                );
                Err(Refusal::new(Code::Unmetered, message)
                    .fix("use a session with no budget and no pool"))
            }
            _ => Ok(()),
        }
    }
}
