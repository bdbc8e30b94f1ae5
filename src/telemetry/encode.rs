//! Writing an audit line. [`Line`](super::Line) reads it back.
//!
//! A line has three parts. Repeats of a refusal differ only in the first and the last.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::{Kind, Record, Subject};
use crate::domain::{Charge, Grant, Host, SessionRecord};
use crate::policy::{Facts, Inspector, PostgresFacts, PostgresRequest, RuleSource};

/// Appends `,"name":value`.
macro_rules! field {
    ($out:expr, $name:literal, $value:expr) => {{
        $out.extend_from_slice(concat!(",\"", $name, "\":").as_bytes());
        json($out, &$value);
    }};
}

macro_rules! optional {
    ($out:expr, $name:literal, $value:expr) => {
        if let Some(value) = $value {
            field!($out, $name, value);
        }
    };
}

fn json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("plain values always serialise");
}

/// The fields that are the same in all of a session's lines.
pub fn session(session: &SessionRecord) -> Vec<u8> {
    let mut fields = Vec::new();
    let out = &mut fields;
    field!(out, "session", session.id);
    field!(out, "profile", session.profile);
    optional!(out, "pool", &session.pool);
    optional!(out, "labels", Some(&session.labels).filter(|labels| !labels.is_empty()));
    optional!(out, "vars", Some(&session.vars).filter(|vars| !vars.is_empty()));
    optional!(out, "services", &session.services);
    fields
}

/// Remembers the text of the latest millisecond, which busy threads need many times over.
#[derive(Default)]
pub struct LineStart {
    millis: Option<i64>,
    text: String,
}

impl LineStart {
    pub fn write(&mut self, out: &mut Vec<u8>, record: &Record<'_>) {
        if self.millis.replace(record.time.millis()) != Some(record.time.millis()) {
            self.text = format!("{{\"time\":\"{}\",\"request_id\":\"", record.time);
        }
        out.extend_from_slice(self.text.as_bytes());
        out.extend_from_slice(&record.request_id.digits());
        out.push(b'"');
    }
}

/// All of a line that stands for one request, after its start.
pub fn after_start(out: &mut Vec<u8>, session: &[u8], record: &Record<'_>) {
    decision(out, session, record);
    response(out, record);
    Amounts::of(record).close(out);
}

/// Who asked for what, and what was decided.
pub fn decision(out: &mut Vec<u8>, session: &[u8], record: &Record<'_>) {
    field!(out, "source", record.source);
    out.extend_from_slice(session);
    field!(out, "via", record.via);
    subject(out, record.subject);
    field!(out, "decision", record.decision);
    if let Some(refusal) = record.refusal {
        field!(out, "code", refusal.code);
        field!(out, "message", refusal.message);
        optional!(out, "fix", &refusal.fix);
    }
    optional!(out, "rule", record.rule.map(RuleSource::label));
    grants(out, record.grants);
    optional!(out, "service", record.service);
    optional!(out, "operation", record.operation);
    optional!(out, "approval", record.approval);
    optional!(out, "status", record.status);
    optional!(out, "error", record.error.map(|it| it.as_str()));
}

fn grants(out: &mut Vec<u8>, grants: &[Arc<Grant>]) {
    for (index, grant) in grants.iter().enumerate() {
        out.extend_from_slice(if index == 0 { b",\"grants\":[{\"id\":" } else { b",{\"id\":" });
        json(out, &grant.id.as_str());
        out.push(b',');
        json(out, &grant.permission.key());
        out.push(b':');
        json(out, &grant.permission.text());
        field!(out, "under", grant.under);
        optional!(out, "digest", &grant.digest);
        out.extend_from_slice(if index + 1 == grants.len() { b"}]" } else { b"}" });
    }
}

fn subject(out: &mut Vec<u8>, subject: Subject<'_>) {
    field!(out, "kind", Kind::of(subject));
    match subject {
        Subject::Request(facts) => request(out, facts),
        Subject::Tunnel(to) | Subject::Handshake(to) => destination(out, &to.host, to.port),
        Subject::Postgres(facts) => postgres(out, facts),
        Subject::Dns(name) => field!(out, "host", name),
        Subject::Unreadable => {}
    }
}

fn request(out: &mut Vec<u8>, facts: &Facts) {
    field!(out, "method", facts.method.as_str());
    optional!(out, "method_override", facts.method_override.as_ref().map(|it| it.as_str()));
    field!(out, "scheme", if facts.origin.tls { "https" } else { "http" });
    destination(out, &facts.origin.host, facts.origin.port);
    field!(out, "path", facts.target.path());
    optional!(out, "websocket", facts.websocket.then_some(true));
    optional!(out, "placeholder", &facts.credential.placeholder);
    optional!(out, "presigned", facts.credential.presigned.then_some(true));
    optional!(out, "issued", facts.credential.issued.then_some(true));
    optional!(out, "foreign", facts.credential.foreign.then_some(true));
    optional!(out, "s3_operation", facts.s3_operation);
    optional!(out, "rejected_by", facts.rejected_by);
    if !facts.inspections.is_empty() {
        field!(out, "inspected", true);
        field!(out, "inspectors", Vec::from_iter(facts.inspections.iter().map(|(by, _)| by)));
    }
    for (_, details) in &facts.inspections {
        // The object's fields join the line's own: `{` becomes a comma, and `}` goes.
        let start = out.len();
        json(out, details);
        out[start] = b',';
        out.pop();
        if out.len() == start + 1 {
            out.pop();
        }
    }
}

fn postgres(out: &mut Vec<u8>, facts: &PostgresFacts) {
    destination(out, &facts.to.host, facts.to.port);
    if let PostgresRequest::Login(login) = &facts.request {
        field!(out, "user", login.user);
        field!(out, "database", login.database);
    }
    optional!(out, "cancel", (facts.request == PostgresRequest::Cancel).then_some(true));
    optional!(out, "placeholder", &facts.placeholder);
}

fn destination(out: &mut Vec<u8>, host: &Host, port: u16) {
    match host {
        Host::Name(name) => field!(out, "host", name.as_str()),
        Host::Ip(_) => field!(out, "host", host),
    }
    field!(out, "port", port);
}

/// The end of a line: the counts and the duration.
#[derive(Clone, Copy)]
pub struct Amounts {
    pub count: u64,
    /// The requests that share the line differ in more than their time.
    pub mixed: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub duration: Duration,
}

impl Amounts {
    pub fn of(record: &Record<'_>) -> Self {
        let &Record { bytes_sent, bytes_received, duration, .. } = record;
        Self { count: 1, mixed: false, bytes_sent, bytes_received, duration }
    }

    pub fn close(self, out: &mut Vec<u8>) {
        field!(out, "bytes_sent", self.bytes_sent);
        field!(out, "bytes_received", self.bytes_received);
        field!(out, "duration_ms", milliseconds(self.duration));
        if self.count > 1 {
            field!(out, "count", self.count);
            optional!(out, "mixed", self.mixed.then_some(true));
        }
        out.extend_from_slice(b"}\n");
    }
}

/// What only a request that waited, or went upstream, has.
fn response(out: &mut Vec<u8>, record: &Record<'_>) {
    optional!(out, "upstream_addr", &record.timings.address);
    for (phase, time) in record.timings.phases() {
        out.push(b',');
        json(out, &phase.field());
        out.push(b':');
        json(out, &milliseconds(time));
    }
    if let Some(response) = record.response {
        optional!(out, "upstream_request_id", &response.request_id);
        field!(out, "first_byte_ms", milliseconds(response.first_byte));
    }
    let Some(charge) = record.charge else { return };
    let asked_for = match record.subject {
        Subject::Request(facts) => {
            facts.details(Inspector::Model).and_then(|it| it.model.as_deref())
        }
        _ => None,
    };
    cost(out, asked_for, charge);
}

pub fn cost(out: &mut Vec<u8>, asked_for: Option<&str>, charge: &Charge) {
    match asked_for {
        None => field!(out, "model", charge.model),
        Some(model) if model != charge.model => field!(out, "charged_model", charge.model),
        Some(_) => {}
    }
    field!(out, "tokens", charge.tokens);
    field!(out, "cost_usd", charge.cost_usd);
    field!(out, "estimated", charge.estimated);
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
