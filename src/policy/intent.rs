//! What a sandbox asks to do, and the one function that says whether it may.

use std::sync::Arc;

use super::scope::{self, Unmet};
use super::{Action, Cost, Decision, Facts, Permissions, Verdict};
use crate::domain::{Authority, Code, Refusal};

#[derive(Debug, Clone)]
pub enum Intent {
    /// An HTTP request. A WebSocket message is the upgrade request with the message's inspection, and
    /// presigning is the request that the URL would make.
    Request(Arc<Facts>),
    /// A connection that is relayed unread.
    Tunnel(Authority),
}

impl Permissions {
    /// The proxy, revocation, `explain`, `[[test]]` and `replay` all call this and nothing else.
    /// `is_capped` says that the session has a budget or a pool.
    pub fn evaluate(&self, intent: &Intent, is_capped: bool) -> Verdict {
        let facts = match intent {
            Intent::Request(facts) => facts,
            Intent::Tunnel(to) => return Verdict::Decided(self.evaluate_tunnel(to)),
        };
        let mut decision = match self.decide(facts) {
            Verdict::Decided(decision) if !matches!(decision.action, Action::Refuse(_)) => decision,
            other => return other,
        };
        let checked = match scope::check_body(self, facts, &mut decision) {
            Ok(()) => self.check_method_override(facts),
            Err(Unmet::Unread(inspection)) => return Verdict::Inspect(inspection),
            Err(Unmet::Limit(refusal)) => Err(refusal),
        };
        if let Err(refusal) = checked.and_then(|()| decision.check_cost(facts.websocket, is_capped))
        {
            decision.action = Action::Refuse(refusal);
        }
        Verdict::Decided(decision)
    }

    /// Whether a `tunnel` rule takes a connection to `to`. Otherwise Postern reads it as HTTP.
    pub fn tunnels_to(&self, to: &Authority) -> bool {
        self.decide_connection(to).is_some()
    }

    fn evaluate_tunnel(&self, to: &Authority) -> Decision {
        self.decide_connection(to).unwrap_or_else(|| {
            let message = format!("no rule allows a connection to {to} that is not HTTP");
            let fix = format!("add \"{to}\" to `tunnel` in [profile.{}]", self.profile.name);
            let action = Action::Refuse(Refusal::new(Code::NotAllowed, message).fix(fix));
            Decision { action, rule: None, operation: None }
        })
    }

    /// The request must also be allowed, and free, under the method that its header names.
    fn check_method_override(&self, facts: &Facts) -> Result<(), Refusal> {
        let Some(method) = facts.method_override.clone().filter(|it| *it != facts.method) else {
            return Ok(());
        };
        let overridden =
            Facts { method, inspections: Vec::new(), s3_operation: None, ..facts.clone() };
        match self.decide(&overridden) {
            Verdict::Decided(Decision { action: Action::Refuse(refusal), .. }) => Err(refusal),
            Verdict::Decided(decision) if decision.cost() == Cost::Free => Ok(()),
            _ => Err(Refusal::bad_request("this request cannot override its method")
                .fix("send it with the method itself")),
        }
    }
}

impl Decision {
    pub fn cost(&self) -> Cost {
        self.operation.as_ref().map_or(Cost::Free, |(_, operation)| operation.cost)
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
