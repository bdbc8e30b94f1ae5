//! The series that belong to no one session. Their labels come from the config or from fixed lists.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use prometheus::core::Collector;
use prometheus::local::{LocalHistogram, LocalIntCounter};
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
};

use super::counters::{self, Counters};
use super::sharded::Sharded;
use super::{Exposition, Interruption, Outcome, Record, SessionTelemetry, Subject, label};
use crate::domain::{Code, Usage};

/// From a package download on the same network to a model that thinks for ten minutes.
const SECONDS: [f64; 15] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0];
const STATUS_CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];

pub struct Metrics {
    /// By profile, then by service.
    totals: Sharded<HashMap<Arc<str>, HashMap<String, Total>>>,
    registry: Registry,
    duration: HistogramVec,
    first_byte: HistogramVec,
    phases: HistogramVec,
    responses: IntCounterVec,
    refusals: IntCounterVec,
    interruptions: IntCounterVec,
    estimated: IntCounter,
    reloads: IntCounterVec,
    pub trace_exports: IntCounterVec,
    pub captures: IntCounterVec,
    last_reload_ok: IntGauge,
    held: IntGauge,
}

/// Counts a request as held until it is dropped.
pub struct HeldRequest(IntGauge);

impl Drop for HeldRequest {
    fn drop(&mut self) {
        self.0.dec();
    }
}

struct Total {
    counters: Counters,
    duration: LocalHistogram,
    first_byte: LocalHistogram,
    responses: [LocalIntCounter; STATUS_CLASSES.len()],
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let histogram = |name, label, help| {
            let options = HistogramOpts::new(name, help).buckets(SECONDS.into());
            register(&registry, HistogramVec::new(options, &[label])?)
        };
        // Each series starts at zero, or `rate` would miss its first step.
        let counters = |name, help, label, values: &[&str]| {
            let family = IntCounterVec::new(Opts::new(name, help), &[label])?;
            values.iter().for_each(|value| family.with_label_values(&[value]).reset());
            register(&registry, family)
        };
        let codes: Vec<&str> = Code::ALL.iter().map(|code| code.as_str()).collect();
        let estimated = IntCounter::new(
            "postern_estimated_charges_total",
            "Model calls whose usage was not all reported.",
        )?;
        let last_reload_ok = IntGauge::new(
            "postern_config_last_reload_successful",
            "Whether the latest attempt to load the config worked.",
        )?;
        last_reload_ok.set(1);
        let held = IntGauge::new("postern_requests_held", "Requests that wait for an approval.")?;
        let responses = IntCounterVec::new(
            Opts::new("postern_upstream_responses_total", "Responses from upstreams."),
            &["service", "class"],
        )?;
        Ok(Self {
            totals: Sharded::default(),
            duration: histogram(
                "postern_request_duration_seconds",
                "service",
                "Time from a forwarded request's arrival to the end of its response.",
            )?,
            first_byte: histogram(
                "postern_first_byte_seconds",
                "service",
                "Time from a forwarded request's arrival to the head of its response.",
            )?,
            phases: histogram(
                "postern_phase_seconds",
                "phase",
                "Time that a request waited for an approval, a budget, DNS, a connection or TLS.",
            )?,
            responses: register(&registry, responses)?,
            refusals: counters(
                "postern_refusals_total",
                "Requests that Postern refused.",
                "code",
                &codes,
            )?,
            interruptions: counters(
                "postern_interruptions_total",
                "Requests and tunnels that did not run to their end.",
                "reason",
                &Interruption::ALL.map(Interruption::as_str),
            )?,
            reloads: counters(
                "postern_config_reloads_total",
                "Attempts to load the config again.",
                "result",
                &["ok", "failed"],
            )?,
            trace_exports: counters(
                "postern_trace_exports_total",
                "Attempts to send a batch of spans to the collector.",
                "result",
                &["ok", "failed"],
            )?,
            captures: counters(
                "postern_captures_total",
                "Requests of sessions that are captured.",
                "result",
                &["stored", "skipped"],
            )?,
            estimated: register(&registry, estimated)?,
            last_reload_ok: register(&registry, last_reload_ok)?,
            held: register(&registry, held)?,
            registry,
        })
    }

    pub fn count(&self, account: &SessionTelemetry, record: &Record<'_>) {
        let counters = Counters::of(record);
        account.count(counters);
        self.add_to_total(&account.profile, record, counters);
        for (phase, time) in record.timings.phases() {
            self.phases.with_label_values(&[phase.as_str()]).observe(time.as_secs_f64());
        }
        if let Some(refusal) = record.refusal {
            self.refusals.with_label_values(&[refusal.code.as_str()]).inc();
        }
        if let Some(error) = record.error {
            self.interruptions.with_label_values(&[error.as_str()]).inc();
        }
        if record.charge.is_some_and(|charge| charge.estimated) {
            self.estimated.inc();
        }
    }

    fn add_to_total(&self, profile: &Arc<str>, record: &Record<'_>, counters: Counters) {
        let service = record.service.unwrap_or_default();
        let mut totals = self.totals.local();
        let total = match totals.get_mut(profile).and_then(|services| services.get_mut(service)) {
            Some(total) => total,
            None => {
                totals.entry(profile.clone()).or_default().entry(service.into()).or_insert(Total {
                    counters: Counters::default(),
                    duration: self.duration.with_label_values(&[service]).local(),
                    first_byte: self.first_byte.with_label_values(&[service]).local(),
                    responses: STATUS_CLASSES
                        .map(|class| self.responses.with_label_values(&[service, class]).local()),
                })
            }
        };
        total.counters += counters;
        if record.decision != Outcome::Deny && matches!(record.subject, Subject::Request(_)) {
            total.duration.observe(record.duration.as_secs_f64());
            if let Some(response) = record.response {
                total.first_byte.observe(response.first_byte.as_secs_f64());
                // RFC 9110, section 15: a status past 599 counts as a server's error.
                total.responses[usize::from(response.status / 100).clamp(1, 5) - 1].inc();
            }
        }
    }

    pub fn count_held(&self) -> HeldRequest {
        self.held.inc();
        HeldRequest(self.held.clone())
    }

    pub fn reloaded(&self, ok: bool) {
        self.reloads.with_label_values(&[if ok { "ok" } else { "failed" }]).inc();
        self.last_reload_ok.set(ok.into());
    }

    pub fn last_reload_ok(&self) -> bool {
        self.last_reload_ok.get() == 1
    }

    pub fn totals(&self) -> Usage {
        let mut sum = Counters::default();
        self.gather().into_values().for_each(|counters| sum += counters);
        sum.usage()
    }

    pub fn expose(&self, out: &mut Exposition) {
        let rows = self.gather().into_iter().map(|((profile, service), counters)| {
            ([label("profile", &profile), label("service", &service)].join(","), counters)
        });
        counters::expose(out, "postern_", &rows.collect::<Vec<_>>());
        out.registry(&self.registry);
    }

    /// Adds up the threads' totals, and hands their latencies to the registry.
    fn gather(&self) -> BTreeMap<(Arc<str>, String), Counters> {
        let mut sums = BTreeMap::<_, Counters>::new();
        for totals in self.totals.each() {
            for (profile, services) in totals.iter() {
                for (service, total) in services {
                    *sums.entry((profile.clone(), service.clone())).or_default() += total.counters;
                    total.duration.flush();
                    total.first_byte.flush();
                    total.responses.iter().for_each(LocalIntCounter::flush);
                }
            }
        }
        sums
    }
}

fn register<T: Collector + Clone + 'static>(registry: &Registry, it: T) -> prometheus::Result<T> {
    registry.register(Box::new(it.clone()))?;
    Ok(it)
}
