//! Where a request's time went before it was sent, and the address that it went to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Approval,
    Budget,
    Dns,
    Connect,
    Tls,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Approval, Self::Budget, Self::Dns, Self::Connect, Self::Tls];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Approval => "approval",
            Self::Budget => "budget",
            Self::Dns => "dns",
            Self::Connect => "connect",
            Self::Tls => "tls",
        }
    }

    /// The name of its time in an audit line.
    pub fn field(self) -> &'static str {
        match self {
            Self::Approval => "approval_wait_ms",
            Self::Budget => "budget_wait_ms",
            Self::Dns => "dns_ms",
            Self::Connect => "connect_ms",
            Self::Tls => "tls_ms",
        }
    }
}

/// It belongs to the request's record, so a request that is given up keeps what it had measured.
#[derive(Default)]
pub struct Timings(Mutex<Measured>);

#[derive(Clone, Default)]
pub struct Measured {
    /// `ADDRESS:PORT`, as text, since every request on a connection logs it.
    pub address: Option<Arc<str>>,
    /// Boxed, as most requests have no phase.
    phases: Option<Box<Phases>>,
}

#[derive(Clone, Default)]
struct Phases {
    current: Option<Phase>,
    totals: [Option<Duration>; Phase::ALL.len()],
}

/// Adds the time until it is dropped to its phase.
#[must_use]
pub struct PhaseTimer<'a> {
    timings: &'a Timings,
    phase: Phase,
    started: Instant,
}

impl Timings {
    pub fn start(&self, phase: Phase) -> PhaseTimer<'_> {
        self.0.lock().phases.get_or_insert_default().current = Some(phase);
        PhaseTimer { timings: self, phase, started: Instant::now() }
    }

    pub async fn time<T>(&self, phase: Phase, work: impl Future<Output = T>) -> T {
        let _timer = self.start(phase);
        work.await
    }

    pub fn set_address(&self, address: Option<Arc<str>>) {
        self.0.lock().address = address;
    }

    pub fn current_phase(&self) -> Option<Phase> {
        self.0.lock().phases.as_ref()?.current
    }

    pub fn measured(&self) -> Measured {
        self.0.lock().clone()
    }

    pub fn get_mut(&mut self) -> &Measured {
        self.0.get_mut()
    }
}

impl Clone for Timings {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.measured()))
    }
}

impl Measured {
    pub const NONE: &'static Self = &Self { address: None, phases: None };

    /// Each phase that the request was in, with all the time that it spent there.
    pub fn phases(&self) -> impl Iterator<Item = (Phase, Duration)> {
        let totals = self.phases.iter().flat_map(|phases| phases.totals);
        Phase::ALL.into_iter().zip(totals).filter_map(|(phase, total)| Some((phase, total?)))
    }
}

impl Drop for PhaseTimer<'_> {
    fn drop(&mut self) {
        let mut measured = self.timings.0.lock();
        let phases = measured.phases.get_or_insert_default();
        phases.current = None;
        *phases.totals[self.phase as usize].get_or_insert_default() += self.started.elapsed();
    }
}
