//! The one authorization stage. Nothing is forwarded, and no secret is read, without the [`Permit`]
//! that only [`authorize`] can make.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::admission::Admission;
use super::approval::{Asking, Next};
use super::body::BufferedBody;
use super::inspect;
use super::metering::{self, Meter};
use super::record::RecordSubject;
use super::refusal::{self, Refused};
use super::response::DownstreamBody;
use crate::domain::{Code, Origin, Refusal};
use crate::meter::ModelCall;
use crate::policy::{
    Action, Cost, Decision, Facts, Inspection, Inspector, Intent, Service, Verdict,
};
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

/// The parts of a [`Payload`], with the model call once its body has been read as one.
pub(super) struct Readable<'a> {
    pub head: Option<&'a Parts>,
    pub body: Option<&'a mut BufferedBody>,
    pub call: Option<Box<ModelCall>>,
}

impl<'a> From<Payload<'a>> for Readable<'a> {
    fn from(payload: Payload<'a>) -> Self {
        match payload {
            Payload::None => Self { head: None, body: None, call: None },
            Payload::Body(head, body) => Self { head: Some(head), body: Some(body), call: None },
            Payload::Call(head, call) => Self { head: Some(head), body: None, call: Some(call) },
        }
    }
}

/// Evaluates the policy, asks a person if it says so, takes the uses of grants, registers the request
/// for revocation, and holds its worst-case cost.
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
                Intent::Postgres(facts) => Origin::new(facts.to.clone(), true),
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
    payload: Payload<'_>,
) -> Result<(Action, Option<Box<Meter>>), Refusal> {
    let (mut request, mut asking) = (Readable::from(payload), None);
    // It goes round again only when a person has been asked for more budget.
    loop {
        let decision = decide(admission, intent, &mut request, &mut asking).await?;
        if let Action::Refuse(refusal) = decision.action {
            if let (Intent::Request(facts), Some(body)) = (&*intent, request.body) {
                inspect::discard_refused_push(facts, body).await;
            }
            return Err(refusal);
        }

        let registered =
            admission.stream.register_intent(intent.clone(), &decision.grants, &admission.snapshot);
        // The line of a request whose grant has just been revoked must not say that it has it.
        registered.inspect_err(|_| admission.record.grants.clear())?;
        admission.record.track(intent, outcome_of(&decision.action), request.call.is_some());

        let (Intent::Request(facts), Some(head)) = (&*intent, request.head) else {
            return Ok((decision.action, None));
        };
        let (call, operation) = match (request.call.take(), &decision.operation) {
            (Some(call), Some(operation)) => (call, operation),
            // Reading a model call takes its body, so only its operation can send it.
            (Some(_), None) => {
                return Err(Refusal::new(Code::NotAllowed, "no operation allows this call"));
            }
            // The policy should have asked for the call to be read. If it did not, fail closed.
            (None, _) if decision.cost() != Cost::Free && admission.snapshot.is_capped() => {
                let message = "the call cannot be metered, and the session has a budget";
                return Err(Refusal::new(Code::Unmetered, message));
            }
            (None, _) => return Ok((decision.action, None)),
        };
        let may_ask = admission.snapshot.permissions.profile.ask.budget;
        let kept = may_ask.then(|| (call.dialect(), call.body().clone()));
        let held = Box::pin(metering::reserve(admission, operation, facts, head, *call)).await;
        match (held, kept) {
            (Err(refusal), Some((dialect, text))) if refusal.code == Code::BudgetExhausted => {
                let asking = asking.get_or_insert_with(|| Asking::start(admission));
                // Nothing watches the client of a WebSocket while one of its messages waits.
                let may_hold = request.body.is_some();
                Box::pin(asking.for_budget(admission, intent, may_hold, &decision, &refusal))
                    .await?;
                request.call = Some(Box::pin(metering::parse(dialect, head, text)).await?.into());
            }
            (held, _) => return Ok((decision.action, Some(held?))),
        }
    }
}

/// Evaluates until nothing more is to be read or asked, and takes the uses of grants.
async fn decide(
    admission: &mut Admission,
    intent: &mut Intent,
    request: &mut Readable<'_>,
    asking: &mut Option<Box<Asking>>,
) -> Result<Decision, Refusal> {
    loop {
        let inspection = match admission.evaluate(intent) {
            Verdict::Inspect(inspection) => inspection,
            Verdict::Decided(decision) if Asking::applies(admission, &decision) => {
                record_decision(admission, &decision);
                let asking = asking.get_or_insert_with(|| Asking::start(admission));
                match Box::pin(asking.for_permission(admission, intent, request, &decision)).await {
                    Ok(Next::Inspect(inspection)) => inspection,
                    Ok(Next::Evaluate) => continue,
                    Ok(Next::Refuse) => return Ok(decision),
                    Err(why) => return Ok(Decision { action: Action::Refuse(why), ..decision }),
                }
            }
            Verdict::Decided(decision) if admission.take_uses(&decision).await? => {
                record_decision(admission, &decision);
                return Ok(decision);
            }
            Verdict::Decided(_) => continue,
        };
        // Reading the body takes as long as the client likes.
        admission.record.track(intent, Outcome::Deny, false);
        if asking.as_ref().is_some_and(|it| it.has_read_body()) {
            let message = "the policy changed while the request waited, so send it again";
            return Err(Refusal::new(Code::Overloaded, message));
        }
        read(admission, intent, request, inspection).await?;
    }
}

/// Adds an inspector's result to the intent.
async fn read(
    admission: &mut Admission,
    intent: &mut Intent,
    Readable { head, body, call }: &mut Readable<'_>,
    inspection: Inspection,
) -> Result<(), Refusal> {
    let (Intent::Request(facts), Some(head), Some(body)) = (intent, head, body) else {
        return Err(Refusal::new(Code::NotAllowed, "the policy has to read a body"));
    };
    let inspector = inspection.inspector();
    let result = match inspection {
        // A model call has taken the body, so this would find it empty, and pass it.
        _ if call.is_some() => Err(Refusal::new(Code::NotAllowed, "the body has been read")),
        Inspection::Scope(scope) => Box::pin(inspect::read(scope, head, body)).await,
        Inspection::Prompt => Box::pin(metering::read_prompt(head, body)).await,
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
    result
}

fn outcome_of(allowing: &Action) -> Outcome {
    if *allowing == Action::Observe { Outcome::Observe } else { Outcome::Allow }
}

fn record_decision(admission: &mut Admission, decision: &Decision) {
    let record = &mut admission.record;
    record.rule.clone_from(&decision.rule);
    record.operation.clone_from(&decision.operation);
    record.grants.clone_from(&decision.grants);
    if let Some(id) =
        decision.grants.iter().find_map(|it| admission.snapshot.record.approval_of(&it.id))
    {
        record.approval = Some(id.clone());
    }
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

    /// That service.
    pub(super) fn swapped_service(&self) -> Option<&Arc<Service>> {
        self.admission.record.operation.as_ref().map(|it| &it.0).filter(|_| self.swaps())
    }

    /// Whether the request has placeholders for tokens that this service issued.
    pub(super) fn swaps_issued(&self) -> bool {
        let subject = &self.admission.record.subject;
        self.swaps() && matches!(subject, RecordSubject::Request(facts) if facts.credential.issued)
    }

    /// Whether it is a login at a container registry.
    pub(super) fn is_for_token_endpoint(&self) -> bool {
        let operation = self.admission.record.operation.as_ref();
        operation.is_some_and(|(service, operation)| service.is_token_endpoint(operation))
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
