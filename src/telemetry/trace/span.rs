//! A record as a span, by the conventions for HTTP clients and for GenAI.
//!
//! Like an audit line, it has no query, header or body.

use opentelemetry::trace::{SpanBuilder, SpanKind, Status};
use opentelemetry::{Key, KeyValue, Value};

use crate::domain::{Charge, Dialect, SessionRecord};
use crate::policy::{Cost, Facts, Inspector, Operation, PostgresFacts, Service};
use crate::telemetry::encode::milliseconds;
use crate::telemetry::{Interruption, Kind, Record, Subject};

/// Of a text that a sandbox chose, in bytes. It bounds the memory of the exporter's queue.
const MAX_TEXT: usize = 1024;
/// The SDK keeps 128 attributes, and labels come last.
const MAX_LABELS: usize = 32;

struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn add(&mut self, key: impl Into<Key>, value: impl Into<Value>) {
        self.0.push(KeyValue::new(key, value));
    }

    fn text<'a>(&mut self, key: impl Into<Key>, text: impl Into<Option<&'a str>>) {
        if let Some(text) = text.into() {
            self.add(key, shortened(text).to_owned());
        }
    }

    fn count(&mut self, key: &'static str, count: u64) {
        self.add(key, i64::try_from(count).unwrap_or(i64::MAX));
    }
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}

pub fn describe(
    record: &Record<'_>,
    session: &SessionRecord,
    operation: Option<(&Service, &Operation)>,
) -> (SpanBuilder, Status) {
    let mut out = Attributes(Vec::with_capacity(32));
    let mut name = Kind::of(record.subject).as_str().to_owned();
    match record.subject {
        Subject::Request(facts) => {
            name = shortened(facts.method.as_str()).to_owned();
            http(&mut out, record, facts);
            if let Some((service, Operation { cost: Cost::Metered(dialect), .. })) = operation {
                name = model_call(&mut out, record, facts, service, *dialect);
                out.text("gen_ai.conversation.id", session.id.as_str());
            }
        }
        Subject::Tunnel(to)
        | Subject::Handshake(to)
        | Subject::Postgres(PostgresFacts { to, .. }) => {
            out.add("server.address", to.host.to_string());
            out.count("server.port", to.port.into());
        }
        Subject::Dns(name) => out.text("dns.question.name", name),
        Subject::Unreadable => {}
    }
    upstream(&mut out, record);
    decision(&mut out, record, session);
    let error = error_type(record);
    out.text("error.type", error.as_deref());
    for (label, value) in session.labels.iter().take(MAX_LABELS) {
        out.text(format!("postern.label.{label}"), value.as_str());
    }
    let message = record.refusal.map_or("", |refusal| shortened(&refusal.message));
    let status = error.map_or(Status::Unset, |_| Status::error(message.to_owned()));
    let builder = SpanBuilder::from_name(name).with_kind(SpanKind::Client);
    (SpanBuilder { attributes: Some(out.0), ..builder }, status)
}

fn http(out: &mut Attributes, record: &Record<'_>, facts: &Facts) {
    out.text("http.request.method", facts.method.as_str());
    out.add("url.full", format!("{}{}", facts.origin, shortened(facts.target.path())));
    out.add("server.address", facts.origin.host.to_string());
    out.count("server.port", facts.origin.port.into());
    if let Some(status) = record.status {
        out.count("http.response.status_code", status.into());
    }
}

/// Gives the span's name.
fn model_call(
    out: &mut Attributes,
    record: &Record<'_>,
    facts: &Facts,
    service: &Service,
    dialect: Dialect,
) -> String {
    let operation = match dialect {
        Dialect::OpenaiEmbeddings => "embeddings",
        Dialect::OpenaiSearch => "retrieval",
        Dialect::Gemini => "generate_content",
        _ => "chat",
    };
    let provider = match service.provider.as_deref() {
        Some("aws") => "aws.bedrock",
        Some("azure") => "azure.ai.openai",
        Some("google") if service.authenticator.project().is_some() => "gcp.vertex_ai",
        Some("google") => "gcp.gemini",
        other => other.unwrap_or(&service.name),
    };
    let model = facts.details(Inspector::Model).and_then(|it| it.model.as_deref());
    out.add("gen_ai.operation.name", operation);
    out.text("gen_ai.provider.name", provider);
    out.text("gen_ai.request.model", model);
    record.charge.inspect(|charge| usage(out, charge));
    model.map_or_else(|| operation.to_owned(), |model| format!("{operation} {}", shortened(model)))
}

fn usage(out: &mut Attributes, Charge { model, tokens, cost_usd, estimated, .. }: &Charge) {
    // Unlike the ledger's, this count includes the cached tokens.
    let input = tokens.input.saturating_add(tokens.cache_read).saturating_add(tokens.cache_write);
    out.text("gen_ai.response.model", model.as_str());
    out.count("gen_ai.usage.input_tokens", input);
    out.count("gen_ai.usage.cache_read.input_tokens", tokens.cache_read);
    out.count("gen_ai.usage.cache_write.input_tokens", tokens.cache_write);
    out.count("gen_ai.usage.output_tokens", tokens.output);
    out.add("postern.cost_usd", cost_usd.nanos() as f64 / 1e9);
    out.add("postern.estimated", *estimated);
}

fn upstream(out: &mut Attributes, record: &Record<'_>) {
    let peer = record.timings.address.as_deref().and_then(|it| it.parse().ok());
    if let Some::<std::net::SocketAddr>(peer) = peer {
        out.add("network.peer.address", peer.ip().to_string());
        out.count("network.peer.port", peer.port().into());
    }
    for (phase, time) in record.timings.phases() {
        out.add(format!("postern.{}", phase.field()), milliseconds(time));
    }
    if let Some(response) = record.response {
        out.add("postern.first_byte_ms", milliseconds(response.first_byte));
        out.text("postern.upstream_request_id", response.request_id.as_deref());
    }
    out.count("postern.bytes_sent", record.bytes_sent);
    out.count("postern.bytes_received", record.bytes_received);
}

fn decision(out: &mut Attributes, record: &Record<'_>, session: &SessionRecord) {
    out.add("postern.request_id", record.request_id.to_string());
    out.text("session.id", session.id.as_str());
    out.text("postern.profile", session.profile.as_str());
    out.text("postern.pool", session.pool.as_ref().map(|pool| pool.as_str()));
    out.add("postern.decision", record.decision.as_str());
    out.text("postern.rule", record.rule.map(|rule| rule.label()));
    out.text("postern.service", record.service);
    out.text("postern.operation", record.operation);
}

/// A client that leaves is no error, by the conventions.
fn error_type(record: &Record<'_>) -> Option<String> {
    let failure = record.error.filter(|it| *it != Interruption::Cancelled);
    let named = record.refusal.map(|it| it.code.as_str()).or(failure.map(Interruption::as_str));
    named.map(Into::into).or_else(|| record.status.filter(|it| *it >= 400).map(|it| it.to_string()))
}
