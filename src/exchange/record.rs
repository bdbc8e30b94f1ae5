//! The one record of a request, tunnel, failed handshake or refused name.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use http::request::Parts;
use http::uri::PathAndQuery;
use tracing::Span;

use super::capture::Capture;
use super::counter::ByteCounter;
use super::grants::GrantUses;
use super::state::ProxyState;
use crate::domain::{
    ApprovalId, Authority, Charge, Code, Grant, Origin, Refusal, RequestId, Time, Timings, Traffic,
    Via,
};
use crate::policy::{Cost, Facts, Intent, Operation, PostgresFacts, RuleSource, Service};
use crate::session::{Session, SessionSnapshot};
use crate::telemetry::{
    Interruption, OpenKey, OpenRequest, Outcome, Record, SessionTelemetry, Subject, Telemetry,
    TraceParent, UpstreamResponse,
};

/// It writes the audit line, the metrics and the session's counts once. If nothing finishes it,
/// that happens when it is dropped.
#[derive(Clone)]
pub struct RequestRecord {
    pub id: RequestId,
    pub time: Time,
    pub started: Instant,
    pub source: IpAddr,
    pub via: Via,
    /// Tells the client's connection from others.
    pub connection: u64,
    /// The client knows that it has reached a proxy, and can be asked for its credentials.
    pub is_proxy_request: bool,
    pub subject: RecordSubject,
    pub session: Option<(Arc<SessionSnapshot>, Arc<ByteCounter>)>,
    /// Names the session, now over, whose token the client showed.
    pub former_session: Option<Arc<SessionTelemetry>>,
    pub outcome: Outcome,
    pub rule: Option<Arc<RuleSource>>,
    pub operation: Option<(Arc<Service>, Arc<Operation>)>,
    pub grants: Vec<Arc<Grant>>,
    pub(super) uses: GrantUses,
    pub approval: Option<ApprovalId>,
    pub refusal: Option<Box<Refusal>>,
    pub status: Option<StatusCode>,
    pub timings: Timings,
    response: Option<UpstreamResponse>,
    pub span: Span,
    trace_parent: Option<TraceParent>,
    pub(super) capture: Option<Capture>,
    telemetry: Arc<Telemetry>,
    open: Option<OpenKey>,
    is_finished: bool,
}

#[derive(Clone)]
pub enum RecordSubject {
    Request(Arc<Facts>),
    Tunnel(Authority),
    Postgres(Arc<PostgresFacts>),
    Handshake(Authority),
    Dns(String),
    Unreadable,
}

impl RequestRecord {
    pub fn new(telemetry: &Arc<Telemetry>, source: IpAddr, via: Via) -> Box<Self> {
        let id = RequestId::fresh();
        Box::new(Self {
            id,
            time: Time::now(),
            started: Instant::now(),
            source,
            via,
            connection: 0,
            is_proxy_request: false,
            subject: RecordSubject::Unreadable,
            session: None,
            former_session: None,
            outcome: Outcome::Deny,
            rule: None,
            operation: None,
            grants: Vec::new(),
            uses: GrantUses::default(),
            approval: None,
            refusal: None,
            status: None,
            timings: Timings::default(),
            response: None,
            span: tracing::debug_span!(parent: None, "request", %id),
            trace_parent: None,
            capture: None,
            telemetry: telemetry.clone(),
            open: None,
            is_finished: false,
        })
    }

    /// Makes it the record of an HTTP request, and gives the facts that the head alone shows.
    pub fn describe(&mut self, proxy: &ProxyState, origin: &Origin, head: &Parts) -> Arc<Facts> {
        // A copy, or a long response would keep the whole buffer that the request was read into.
        let target = head.uri.path_and_query().and_then(|target| target.as_str().try_into().ok());
        let target = target.unwrap_or_else(|| PathAndQuery::from_static("/"));
        let mut facts = Facts::new(origin.clone(), head.method.clone(), target);
        proxy.sessions.config().config.policy.redact(&mut facts);
        let facts = Arc::new(facts);
        self.subject = RecordSubject::Request(facts.clone());
        self.trace_parent = self.telemetry.tracer().and_then(|it| it.parent_in(&head.headers));
        facts
    }

    /// Puts it in a session's name, without using any of that session's limits.
    pub fn attribute_to(&mut self, session: &Arc<Session>) {
        self.session = session.snapshot().map(|snapshot| (snapshot, ByteCounter::new(session)));
    }

    /// Says what its line is to be if the process dies before the request ends.
    pub fn track(&mut self, intent: &Intent, decision: Outcome, may_be_charged: bool) {
        let Some((snapshot, counter)) = &self.session else { return };
        let request = OpenRequest {
            id: self.id,
            time: self.time,
            started: self.started,
            source: self.source,
            via: self.via,
            intent: intent.clone(),
            decision,
            rule: self.rule.clone(),
            grants: self.grants.clone(),
            operation: self.operation.clone(),
            approval: self.approval.clone(),
            session: snapshot.account.clone(),
            bytes: counter.clone(),
            may_be_charged,
        };
        self.open = self.telemetry.track(self.open, request);
    }

    pub fn responded(&mut self, status: StatusCode, request_id: Option<Box<str>>) {
        let first_byte = self.started.elapsed();
        self.status = Some(status);
        self.response = Some(UpstreamResponse { status: status.as_u16(), first_byte, request_id });
    }

    pub fn refused(&mut self, refusal: Refusal) {
        // These two are found after the policy has allowed the request.
        if matches!(refusal.code, Code::PrivateAddress | Code::HostMismatch) {
            self.outcome = Outcome::Deny;
        }
        self.span.in_scope(|| tracing::debug!(code = %refusal.code, "refused"));
        self.refusal = Some(Box::new(refusal));
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Moves the duty to write it into a copy. Dropping the original then writes nothing.
    pub fn take(&mut self) -> Box<Self> {
        let copy = Box::new(self.clone());
        self.is_finished = true;
        copy
    }

    /// For a CONNECT that is to be read: each request inside it gets a record instead.
    pub fn discard(mut self: Box<Self>) {
        self.is_finished = true;
    }

    pub fn finish(&mut self, interruption: Option<Interruption>) {
        if let Some(duration) = self.count() {
            self.write(duration, interruption, None);
        }
    }

    /// The line waits for the ledger's charge, so that the two agree.
    pub fn finish_when_charged<F: Future<Output = Option<Charge>>>(
        &mut self,
        interruption: Option<Interruption>,
        charge: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (duration, mut record) = (self.count(), self.clone());
        async move {
            let charge = charge.await;
            if let Some(duration) = duration {
                record.write(duration, interruption, charge.as_ref());
            }
        }
    }

    /// Gives how long the request took. `None` if it has been finished already.
    fn count(&mut self) -> Option<Duration> {
        if std::mem::replace(&mut self.is_finished, true) {
            return None;
        }
        if let Some((_, counter)) = &self.session {
            let refused = u64::from(self.outcome == Outcome::Deny);
            counter.session.count(Traffic { requests: 1, refused, ..Traffic::default() });
            if let Some(refusal) = &self.refusal {
                self.note_refusal(&counter.session, refusal.code);
            }
        }
        Some(self.started.elapsed())
    }

    fn note_refusal(&self, session: &Session, code: Code) {
        let (host, port) = match &self.subject {
            RecordSubject::Request(facts) => (&facts.origin.host, facts.origin.port),
            RecordSubject::Tunnel(to) | RecordSubject::Handshake(to) => (&to.host, to.port),
            RecordSubject::Postgres(facts) => (&facts.to.host, facts.to.port),
            // The client goes on to connect, and that refusal counts.
            RecordSubject::Dns(_) | RecordSubject::Unreadable => return,
        };
        if matches!(code, Code::NotAllowed | Code::Denied | Code::PrivateAddress) {
            session.note_refusal(host, port, code);
        }
    }

    fn write(&mut self, duration: Duration, error: Option<Interruption>, charge: Option<&Charge>) {
        let (bytes_sent, bytes_received) = self.session.as_ref().map_or((0, 0), |it| it.1.so_far());
        let record = Record {
            time: self.time,
            request_id: self.id,
            source: self.source,
            via: self.via,
            subject: match &self.subject {
                RecordSubject::Request(facts) => Subject::Request(facts),
                RecordSubject::Tunnel(to) => Subject::Tunnel(to),
                RecordSubject::Postgres(facts) => Subject::Postgres(facts),
                RecordSubject::Handshake(to) => Subject::Handshake(to),
                RecordSubject::Dns(name) => Subject::Dns(name),
                RecordSubject::Unreadable => Subject::Unreadable,
            },
            decision: self.outcome,
            refusal: self.refusal.as_deref(),
            rule: self.rule.as_deref(),
            grants: &self.grants,
            service: self.operation.as_ref().map(|(service, _)| &*service.name),
            operation: self.operation.as_ref().map(|(_, operation)| &*operation.name),
            approval: self.approval.as_ref(),
            status: self.status.map(|status| status.as_u16()),
            bytes_sent,
            bytes_received,
            duration,
            timings: self.timings.get_mut(),
            response: self.response.as_ref(),
            error,
            charge,
        };
        let account =
            self.session.as_ref().map(|it| &it.0.account).or(self.former_session.as_ref());
        self.telemetry.record(account.map(Arc::as_ref), &record);
        self.open.inspect(|key| self.telemetry.untrack(*key));
        let Some((snapshot, _)) = &self.session else { return };
        if let Some(tracer) = self.telemetry.tracer() {
            let operation = self.operation.as_ref().map(|(service, it)| (&**service, &**it));
            tracer.export(&record, &snapshot.record, operation, self.trace_parent.take());
        }
        if let Some(capture) = self.capture.take() {
            let is_call =
                self.operation.as_ref().is_some_and(|it| matches!(it.1.cost, Cost::Metered(_)));
            capture.finish(snapshot.account.line(&record), is_call);
        }
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        self.finish(self.refusal.is_none().then_some(Interruption::Cancelled));
    }
}
