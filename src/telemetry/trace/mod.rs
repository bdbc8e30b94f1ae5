//! OpenTelemetry: a span for each record, exported over OTLP as the `OTEL_*` variables say.
//!
//! A span is made when its request has ended, and put in a bounded queue that another thread
//! empties. So a slow collector loses spans, and delays nothing.

mod client;
mod span;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanContext, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider};
use prometheus::IntCounterVec;

use super::Record;
use crate::domain::{SessionRecord, Time};
use crate::policy::{Operation, Service};
use crate::upstream::Upstream;
use client::CollectorClient;

/// How long a process that is ending waits for the collector.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// The span that a request's `traceparent` names.
#[derive(Clone)]
pub struct TraceParent(Box<SpanContext>);

impl Tracer {
    /// `None` unless a variable asks for traces. It exports on the calling runtime.
    pub(super) fn from_env(
        upstream: Arc<Upstream>,
        exports: IntCounterVec,
    ) -> Result<Option<Self>> {
        let exporters = variable("OTEL_TRACES_EXPORTER");
        let is_wanted = match &exporters {
            Some(names) => names.split(',').any(|name| name.trim() == "otlp"),
            None => exporter_variable("ENDPOINT").is_some(),
        };
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|it| it == "true") {
            return Ok(None);
        }
        let protocol = exporter_variable("PROTOCOL").unwrap_or_else(|| "http/protobuf".into());
        ensure!(
            protocol == "http/protobuf",
            "the protocol {protocol:?} is not supported: set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to \
             http/protobuf, and use the collector's HTTP port (usually 4318)"
        );
        let millis = exporter_variable("TIMEOUT").and_then(|it| it.parse().ok());
        let timeout = Duration::from_millis(millis.filter(|it| *it > 0).unwrap_or(10_000));
        let client = CollectorClient::new(upstream, timeout, exports);
        let exporter = SpanExporter::builder().with_http().with_http_client(client).build()?;

        let mut builder = SdkTracerProvider::builder().with_resource(resource());
        // The usual default would let a sandbox turn its own spans off.
        if variable("OTEL_TRACES_SAMPLER").is_none() {
            builder = builder.with_sampler(Sampler::AlwaysOn);
        }
        let provider = builder.with_batch_exporter(exporter).build();
        Ok(Some(Self { tracer: provider.tracer("postern"), provider }))
    }

    pub fn parent_in(&self, headers: &HeaderMap) -> Option<TraceParent> {
        let context = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        let span = context.span();
        let found = Some(span.span_context()).filter(|it| it.is_valid())?;
        // `tracestate` is left out: it is the sandbox's own text, of any length.
        let (trace, span, flags) = (found.trace_id(), found.span_id(), found.trace_flags());
        Some(TraceParent(SpanContext::new(trace, span, flags, true, Default::default()).into()))
    }

    pub fn export(
        &self,
        record: &Record<'_>,
        session: &SessionRecord,
        operation: Option<(&Service, &Operation)>,
        parent: Option<TraceParent>,
    ) {
        let context = parent
            .into_iter()
            .fold(Context::new(), |context, parent| context.with_remote_span_context(*parent.0));
        let (builder, status) = span::describe(record, session, operation);
        let start = UNIX_EPOCH + record.time.since(Time::default());
        let mut span = builder.with_start_time(start).start_with_context(&self.tracer, &context);
        span.set_status(status);
        span.end_with_timestamp(start + record.duration);
    }

    /// Exports what is queued. Nothing is exported after it.
    pub(super) async fn stop(&self) {
        let provider = self.provider.clone();
        // A failure has been logged by the client.
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIMEOUT))
            .await;
    }
}

fn resource() -> Resource {
    let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
    let builder = || Resource::builder().with_attribute(version.clone());
    let detected = builder().build();
    match detected.get(&"service.name".into()) {
        Some(name) if !name.as_str().starts_with("unknown_service") => detected,
        _ => builder().with_service_name("postern").build(),
    }
}

/// In lower case. An empty one counts as unset, as the specification says.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|it| it.trim().to_lowercase()).filter(|it| !it.is_empty())
}

/// The variable for traces, or else the one for all signals.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}
