//! The hosts that a session has been refused. A request only notes them, and upkeep writes them.

use std::sync::Arc;

use super::{Session, Sessions};
use crate::domain::{Code, Host, HostRefusal, Subject};
use crate::store::MAX_REFUSED_HOSTS;

#[derive(Default)]
pub(super) struct Refusals {
    first: Vec<(Host, u16, Code)>,
    /// How many of them the store has.
    reported: usize,
}

impl Session {
    pub fn note_refusal(&self, host: &Host, port: u16, code: Code) {
        let first = &mut self.refusals.lock().first;
        if first.len() < MAX_REFUSED_HOSTS && first.iter().all(|(known, ..)| known != host) {
            first.push((host.clone(), port, code));
        }
    }
}

impl Sessions {
    /// What cannot be written now is sent again the next time.
    pub(super) async fn report_refusals(&self, sessions: &[Arc<Session>]) {
        let (mut batch, mut counts) = (Vec::new(), Vec::new());
        for session in sessions {
            let refusals = session.refusals.lock();
            let new = refusals.first[refusals.reported..].iter().map(|(host, port, code)| {
                HostRefusal { host: host.to_string(), port: *port, code: code.to_string() }
            });
            let (new, count) = (Vec::from_iter(new), refusals.first.len());
            drop(refusals);
            if !new.is_empty() {
                batch.push((Subject::session(&session.record()), new));
                counts.push((session, count));
            }
        }
        if self.store.record_refusals(batch).await.is_ok() {
            counts
                .into_iter()
                .for_each(|(session, count)| session.refusals.lock().reported = count);
        }
    }
}
