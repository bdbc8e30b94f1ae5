//! The one authorization stage. Nothing is forwarded, and no secret is read, without the [`Permit`]
//! that only [`authorize`] can make.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::admission::Admission;
use super::body::BufferedBody;
use super::inspect;
use super::metering::{self, Meter};
use super::record::RecordSubject;
use super::refusal::{self, Refused};
use super::response::DownstreamBody;
use crate::domain::{Code, Origin, Refusal};
use crate::meter::ModelCall;
use crate::policy::{Action, Cost, Decision, Facts, Inspection, Inspector, Intent, Verdict};
use crate::resources::{Fill, SMALL_BUFFER};
use crate::telemetry::{Interruption, Outcome};

/// The permission to send one request, message or connection to `origin`.
///
/// It owns the request's stream, which is also its entry for revocation, and its budget hold.
/// However the request ends, the hold is settled and the record is written.
pub struct Permit {
    pub admission: Admission,
    pub(super) meter: Option<Box<Meter>>,
    origin: Origin,
    action: Action,
}

/// What can be read of a request beyond its intent.
pub enum Payload<'a> {
    None,
    /// A body that is read only as far as the policy needs.
    Body(&'a Parts, &'a mut BufferedBody),
    /// A model call that has been read already.
    Call(&'a Parts, Box<ModelCall>),
}

/// Evaluates the policy, takes the uses of grants, registers the request for revocation, and holds its
/// worst-case cost.
pub async fn authorize(
    mut admission: Admission,
    mut intent: Intent,
    payload: Payload<'_>,
) -> Result<Permit, Refused> {
    match check(&mut admission, &mut intent, payload).await {
        Ok((action, meter)) => {
            let origin = match intent {
                Intent::Request(facts) => facts.origin.clone(),
                Intent::Tunnel(to) => Origin::new(to, false),
            };
            Ok(Permit { admission, meter, origin, action })
        }
        Err(refusal) => {
            admission.return_uses().await;
            Err(admission.refuse(refusal))
        }
    }
}

async fn check(
    admission: &mut Admission,
    intent: &mut Intent,
    mut payload: Payload<'_>,
) -> Result<(Action, Option<Box<Meter>>), Refusal> {
    let mut call = None;
    let decision = loop {
        let inspection = match admission.evaluate(intent) {
            Verdict::Decided(decision) if admission.take_uses(&decision).await? => break decision,
            Verdict::Decided(_) => continue,
            Verdict::Inspect(inspection) => inspection,
        };
        // Reading the body takes as long as the client likes.
        admission.record.track(intent, Outcome::Deny, false);
        let (Intent::Request(facts), Payload::Body(head, body)) = (&mut *intent, &mut payload)
        else {
            return Err(Refusal::new(Code::NotAllowed, "the policy has to read a body"));
        };
        let inspector = inspection.inspector();
        let result = match inspection {
            // A model call has taken the body, so this would find it empty, and pass it.
            _ if call.is_some() => Err(Refusal::new(Code::NotAllowed, "the body has been read")),
            Inspection::Scope(scope) => Box::pin(inspect::read(scope, head, body)).await,
            Inspection::Model(dialect) => (Box::pin(metering::read(dialect, head, body)).await)
                .map(|read| metering::details(call.insert(read))),
        };
        // What was found is kept until the request ends.
        if let Ok(size @ 1..) = result.as_ref().map(|it| it.memory().saturating_sub(SMALL_BUFFER)) {
            admission.stream.reserve_memory(size, Fill::All)?;
        }
        // Drops the record's `Arc`, so that `make_mut` does not clone the facts.
        admission.record.subject = RecordSubject::Unreadable;
        let known = Arc::make_mut(facts);
        known.rejected_by = result.is_err().then_some(inspector);
        let result = result.map(|details| known.inspections.push((inspector, details)));
        admission.record.subject = RecordSubject::Request(facts.clone());
        result?;
    };
    record_decision(admission, &decision);
    if let Action::Refuse(refusal) = decision.action {
        if let (Intent::Request(facts), Payload::Body(_, body)) = (&*intent, payload) {
            inspect::discard_refused_push(facts, body).await;
        }
        return Err(refusal);
    }

    let registered =
        admission.stream.register_intent(intent.clone(), &decision.grants, &admission.snapshot);
    // The line of a request whose grant has just been revoked must not say that it has it.
    registered.inspect_err(|_| admission.record.grants.clear())?;
    let may_be_charged = call.is_some() || matches!(payload, Payload::Call(..));
    admission.record.track(intent, outcome_of(&decision.action), may_be_charged);

    let Intent::Request(facts) = intent else { return Ok((decision.action, None)) };
    let meter = match (payload, call, &decision.operation) {
        (Payload::Body(head, _), Some(call), Some(operation))
        | (Payload::Call(head, call), _, Some(operation)) => {
            Some(Box::pin(metering::reserve(admission, operation, facts, head, *call)).await?)
        }
        // Reading a model call takes its body, so only its operation can send it.
        (_, Some(_), None) => {
            return Err(Refusal::new(Code::NotAllowed, "no operation allows this call"));
        }
        // The policy should have asked for the call to be read. If it did not, fail closed.
        (Payload::Body(..), None, _)
            if decision.cost() != Cost::Free && admission.snapshot.is_capped() =>
        {
            let message = "the call cannot be metered, and the session has a budget";
            return Err(Refusal::new(Code::Unmetered, message));
        }
        _ => None,
    };
    Ok((decision.action, meter))
}

fn outcome_of(allowing: &Action) -> Outcome {
    if *allowing == Action::Observe { Outcome::Observe } else { Outcome::Allow }
}

fn record_decision(admission: &mut Admission, decision: &Decision) {
    let record = &mut admission.record;
    record.rule.clone_from(&decision.rule);
    record.operation.clone_from(&decision.operation);
    record.grants.clone_from(&decision.grants);
    tracing::debug!(
        parent: &record.span,
        session = %admission.snapshot.record.id,
        allowed = !matches!(decision.action, Action::Refuse(_)),
        rule = decision.rule.as_ref().map(|rule| rule.label()),
        operation = decision.operation.as_ref().map(|(_, operation)| &*operation.name),
        "evaluated",
    );
}

impl Permit {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Whether the secret of the operation's service goes with the request.
    pub fn swaps(&self) -> bool {
        self.action == Action::Swap
    }

    /// For a WebSocket whose messages have to be read for tools, its facts as they were evaluated.
    pub(super) fn reads_tools(&self) -> Option<&Arc<Facts>> {
        let RecordSubject::Request(facts) = &self.admission.record.subject else { return None };
        Some(facts).filter(|it| it.websocket && it.details(Inspector::Mcp).is_some())
    }

    /// From here on the request counts as allowed, even if it then fails.
    pub fn begin(&mut self) {
        self.admission.record.outcome = outcome_of(&self.action);
    }

    /// Settles the hold and writes the record. Only the first call does anything.
    pub fn finish(&mut self, interruption: Option<Interruption>) {
        let Admission { proxy, record, .. } = &mut self.admission;
        let Some(meter) = self.meter.take() else { return record.finish(interruption) };
        let is_complete = interruption.is_none() && record.refusal.is_none();
        let charge = record.span.in_scope(|| meter.settle(is_complete, &proxy.history));
        proxy.tasks.spawn(record.finish_when_charged(interruption, charge));
    }

    /// Ends it with a refusal, in the form that its client can show.
    pub fn refuse(&mut self, refusal: Refusal) -> Response<DownstreamBody> {
        let Admission { proxy, record, .. } = &mut self.admission;
        let response: Response<Bytes> = refusal::respond(proxy, record, refusal);
        self.finish(None);
        response.map(DownstreamBody::Whole)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.admission.record.is_finished() {
            let interruption = self.admission.interruption();
            tracing::debug!(parent: &self.admission.record.span, ?interruption, "interrupted");
            self.finish(Some(interruption));
        }
    }
}
