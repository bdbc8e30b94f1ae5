//! OpenAI's Responses over a WebSocket. Each `response.create` is a call of its own, which is
//! authorized, held, settled and recorded as it would be over HTTP.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use crate::domain::{Code, Dialect, Refusal};
use crate::exchange::admission::Admission;
use crate::exchange::authorize::{Payload, Permit, authorize};
use crate::exchange::capture::Capture;
use crate::exchange::messages::{self, ClientMessages, Ending, ServerMessages};
use crate::exchange::record::RecordSubject;
use crate::exchange::refusal::{self, Refused};
use crate::meter::{EventKind, MAX_REQUEST, ModelCall, UsageReader};
use crate::policy::{Facts, Inspector, Intent};
use crate::session::Stream;
use crate::socket::Socket;
use crate::telemetry::Interruption::Cancelled;
use crate::telemetry::Outcome;
use crate::upstream::RequestBody;

const DIALECT: Dialect = Dialect::OpenaiResponses;

struct Conversation {
    /// The permit, facts and head of the upgrade request.
    permit: Permit,
    facts: Arc<Facts>,
    head: Parts,
    running: Mutex<Vec<Running>>,
    /// By lane. The successors of a steered call inherit its settings, so its stream is kept: the
    /// socket is aborted if that call would no longer be allowed.
    steered: Mutex<HashMap<Option<String>, Arc<Stream>>>,
    /// Interrupts that the provider has yet to acknowledge. An error may be about one of them.
    interrupts: AtomicUsize,
    changed: Notify,
}

struct Running {
    /// Its `stream_id`.
    lane: Option<String>,
    /// The provider has accepted it.
    has_begun: bool,
    permit: Permit,
}

pub async fn relay(
    permit: Permit,
    facts: Arc<Facts>,
    client: Socket,
    upstream: Socket,
    scrub: impl FnMut(Bytes) -> io::Result<Bytes>,
) {
    let mut head = http::Request::new(()).into_parts().0;
    head.uri = facts.target.clone().into();
    let (running, steered, interrupts, changed) = Default::default();
    let mut conversation =
        Conversation { permit, facts, head, running, steered, interrupts, changed };
    let (calls, events) = messages::split(&conversation.permit.admission, client, upstream, scrub);
    let outcome =
        tokio::try_join!(conversation.send_calls(calls), conversation.pass_events(events));
    conversation.permit.finish(outcome.err().flatten());
}

impl Conversation {
    async fn send_calls(&self, mut calls: ClientMessages<'_>) -> Result<(), Ending> {
        while let Some(message) = calls.next(MAX_REQUEST).await? {
            match self.prepare(message).await {
                Ok(call) => calls.send(call, false).await?,
                Err(event) => calls.reply(event).await?,
            }
        }
        // The provider would otherwise go on with calls that nobody reads.
        Err((!self.running.lock().is_empty()).then_some(Cancelled))
    }

    /// Gives the message to send on, or else the error event for the client.
    async fn prepare(&self, message: Bytes) -> Result<Bytes, Bytes> {
        let mut lane = None;
        self.authorize_message(message, &mut lane).await.map_err(|mut refused| {
            let Refusal { code, .. } = refused.refusal;
            let message = refusal::in_words(&refused.refusal);
            let error =
                json!({ "type": "invalid_request_error", "code": code, "message": message });
            let mut event =
                json!({ "type": "error", "status": code.status().as_u16(), "error": error });
            if let Some(lane) = lane {
                event["stream_id"] = lane.into();
            }
            refused.record.status = Some(code.status());
            let event = Bytes::from(event.to_string());
            refused.record.capture.iter().for_each(|capture| capture.event(&event));
            refused.record_only();
            event
        })
    }

    async fn authorize_message(
        &self,
        message: Bytes,
        lane: &mut Option<String>,
    ) -> Result<Bytes, Refused> {
        let (mut record, upgrade) =
            (messages::record(&self.permit.admission), &self.permit.admission);
        // Only a call takes a stream. A session that is at its limit can still interrupt one.
        let admit = |record, is_call| {
            Admission::open(&upgrade.proxy, record, Ok(upgrade.stream.caller()), is_call)
        };
        let call = match super::parse(DIALECT, &self.head, message).await {
            Ok(call) => call,
            Err(refusal) => return Err(admit(record, false).await?.refuse(refusal)),
        };
        *lane = call.lane().map(str::to_owned);
        self.wait_for_lane(lane.as_deref(), call.creates()).await;
        let inspections = vec![(Inspector::Model, super::details(&call))];
        let facts = Arc::new(Facts { inspections, ..Facts::clone(&self.facts) });
        record.subject = RecordSubject::Request(facts.clone());
        let mut admission = admit(record, call.creates()).await?;
        if call.creates()
            && let Some(capture) = Capture::start(&admission, &facts, &self.head)
        {
            admission
                .record
                .capture
                .insert(capture)
                .request(RequestBody::Whole(call.body().clone()));
        }
        if call.creates() && call.model().is_none() {
            let refusal = Refusal::bad_request("`response.create` must name its model");
            return Err(admission.refuse(refusal));
        }
        if !call.creates() {
            let mut permit = authorize(admission, Intent::Request(facts), Payload::None).await?;
            let message =
                self.control_message(call, &permit).map_err(|it| permit.admission.refuse(it))?;
            permit.begin();
            permit.finish(None);
            return Ok(message);
        }
        let payload = Payload::Call(&self.head, Box::new(call));
        let mut permit = authorize(admission, Intent::Request(facts), payload).await?;
        let Some(meter) = &mut permit.meter else {
            let refusal = Refusal::new(Code::NotAllowed, "no operation allows this call");
            return Err(permit.admission.refuse(refusal));
        };
        meter.sending();
        let (message, _) = meter.take_request();
        permit.begin();
        self.running.lock().push(Running { lane: lane.clone(), has_begun: false, permit });
        Ok(message)
    }

    /// An error event does not say which call it rejects, so only one may be unconfirmed at a time.
    async fn wait_for_lane(&self, lane: Option<&str>, creates: bool) {
        let is_in_the_way = |call: &Running| !call.has_begun || call.lane.as_deref() == lane;
        while creates && self.running.lock().iter().any(is_in_the_way) {
            self.changed.notified().await;
        }
    }

    /// For a message that starts no call of its own.
    fn control_message(&self, call: ModelCall, permit: &Permit) -> Result<Bytes, Refusal> {
        match () {
            () if call.interrupts() => self.interrupt(&call),
            () if permit.admission.snapshot.is_capped() => Err(Refusal::new(
                Code::Unmetered,
                "the session has a budget, so it can send only `response.create` and `response.interrupt`",
            )),
            () => Ok(call.into_body()),
        }
    }

    /// The provider acknowledges each interrupt once, perhaps with an error. That must not be taken for
    /// the end of a call, which would then be free.
    fn interrupt(&self, call: &ModelCall) -> Result<Bytes, Refusal> {
        let message = call.plain_interrupt().ok_or_else(|| {
            Refusal::bad_request(
                "`response.interrupt` takes a `response_id` and a `mode`, as strings",
            )
        })?;
        self.interrupts.fetch_add(1, Relaxed);
        Ok(message)
    }

    async fn pass_events(
        &self,
        mut events: ServerMessages<'_, impl FnMut(Bytes) -> io::Result<Bytes>>,
    ) -> Result<(), Ending> {
        let new_reader = || UsageReader::new(DIALECT, &HeaderMap::new());
        let (mut reader, mut message) = (new_reader(), Vec::new());
        let (proxy, quota) =
            (&self.permit.admission.proxy, &self.permit.admission.counter.session.quota);
        let mut memory = quota.memory();
        loop {
            let (payload, is_last) = events.next_part().await?;
            reader.push(&payload);
            if self.running.lock().iter().any(|call| call.permit.admission.record.capture.is_some())
            {
                // One byte more, so that the capture knows that it is cut.
                let room = proxy.sessions.config().config.capture.max_body + 1;
                message.extend(payload.iter().take(room.saturating_sub(message.len())));
            }
            memory.set(if is_last { 0 } else { message.capacity() });
            if is_last
                && let Some(successor) = self.on_event(
                    std::mem::replace(&mut reader, new_reader()),
                    std::mem::take(&mut events.waited),
                    &std::mem::take(&mut message),
                )
            {
                Box::pin(self.charge_successor(successor)).await;
            }
        }
    }

    /// Gives the event back if it has the usage of a response that no call asked for.
    fn on_event(
        &self,
        reader: UsageReader,
        waited: Duration,
        message: &[u8],
    ) -> Option<UsageReader> {
        let (event, lane) = reader.event();
        let mut running = self.running.lock();
        let unconfirmed = running.iter().position(|call| !call.has_begun);
        let in_lane = running.iter().position(|call| call.lane.as_deref() == lane);
        let one_less = |count: usize| count.checked_sub(1);
        let acknowledges_interrupt = matches!(event, EventKind::Error | EventKind::InterruptReply)
            && self.interrupts.fetch_update(Relaxed, Relaxed, one_less).is_ok();
        let index = match event {
            _ if acknowledges_interrupt => None,
            EventKind::Error if lane.is_none() => unconfirmed.or(in_lane),
            EventKind::Steered => {
                let call = &running[in_lane?];
                self.steered.lock().insert(call.lane.clone(), call.permit.admission.stream.clone());
                None
            }
            EventKind::Other | EventKind::InterruptReply => None,
            _ => in_lane.or(unconfirmed.filter(|_| lane.is_none())),
        };
        let Some(index) = index else { return reader.is_final().then_some(reader) };
        let call = &mut running[index];
        call.permit.admission.record.capture.iter().for_each(|capture| capture.event(message));
        let meter = call.permit.meter.as_mut()?;
        meter.add_event(reader, waited);
        match (event, std::mem::replace(&mut call.has_begun, true)) {
            (EventKind::Error, false) => {
                meter.costs_nothing();
                call.permit.admission.record.responded(StatusCode::BAD_REQUEST, None);
            }
            (_, false) => call.permit.admission.record.responded(StatusCode::OK, None),
            _ => {}
        }
        if matches!(event, EventKind::Error | EventKind::End) {
            running.remove(index).permit.finish(None);
        }
        self.changed.notify_one();
        None
    }

    /// Steering can start a response with no `response.create`, in a session with no budget. It has
    /// run already, so it is charged and not authorized.
    async fn charge_successor(&self, reader: UsageReader) -> Option<()> {
        let (upgrade, mut record) =
            (&self.permit.admission, messages::record(&self.permit.admission));
        record.outcome = Outcome::Allow;
        let (proxy, counter, stream) =
            (upgrade.proxy.clone(), upgrade.counter.clone(), upgrade.stream.clone());
        let snapshot = counter.session.snapshot()?;
        // It is charged even if the audit log stays full.
        let _ = proxy.telemetry.wait_for_capacity(Some(&snapshot.account)).await;
        let mut admission = Admission { proxy, record, snapshot, counter, stream };
        let (operation, call) = (upgrade.record.operation.as_ref()?, ModelCall::empty(DIALECT));
        let mut meter =
            super::reserve(&admission, operation, &self.facts, &self.head, call).await.ok()?;
        meter.sending();
        meter.reader = Some(reader);
        let charge = meter.settle(true, &upgrade.proxy.history);
        upgrade.proxy.tasks.spawn(admission.record.finish_when_charged(None, charge));
        Some(())
    }
}
