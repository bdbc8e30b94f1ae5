//! What runs by the clock: following the store, reporting traffic, and expiry.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::feed::AT_ONCE;
use super::identify::is_outdated;
use super::snapshot::EffectiveLimits;
use super::{Session, Sessions};
use crate::domain::{Time, Traffic};

/// A revocation on another node takes effect here within this, plus one query.
const FOLLOW_EVERY: Duration = Duration::from_millis(250);
const SWEEP_EVERY: Duration = Duration::from_millis(500);
const EXPIRE_APPROVALS_EVERY: Duration = Duration::from_secs(10);
const REPORT_EVERY: Duration = Duration::from_secs(1);

impl Sessions {
    /// Never returns. The loops are apart, so that a store that hangs cannot delay an abort.
    pub async fn upkeep(&self) {
        let (due, mut to_expire) = tokio::sync::mpsc::channel(1);
        let follow = async {
            loop {
                sleep(FOLLOW_EVERY).await;
                // Even a node that is alone must: a caller may leave between its commit and its
                // reading of the feed. The store logs an outage, and the lease bounds it.
                let _ = self.refresh().await;
            }
        };
        let report = async {
            loop {
                sleep(REPORT_EVERY).await;
                self.report_all().await;
            }
        };
        let sweep = async {
            loop {
                sleep(SWEEP_EVERY).await;
                let overdue = self.sweep();
                if !overdue.is_empty() {
                    // If the last batch is still waiting, the next sweep finds these again.
                    let _ = due.try_send(overdue);
                }
            }
        };
        let expire = async {
            while let Some(overdue) = to_expire.recv().await {
                self.expire(overdue).await;
            }
        };
        let approvals = async {
            loop {
                sleep(EXPIRE_APPROVALS_EVERY).await;
                self.expire_approvals().await;
            }
        };
        tokio::join!(follow, report, sweep, approvals, expire);
    }

    /// Aborts what has expired, and lists the sessions that the store should expire.
    fn sweep(&self) -> Vec<(crate::domain::SessionId, Time)> {
        let (now, policy) = (Time::now(), self.policy());
        let lease_expired = self.check_lease(now).is_err();
        let mut overdue = Vec::new();
        for session in self.all() {
            let state = &mut *session.state.lock();
            let record = state.record.clone();
            if state.next_expiry.is_some_and(|end| end <= now)
                && let Some(old) = &state.snapshot
                && let Some(snapshot) =
                    self.make_snapshot(&old.permissions.policy, &old.record, state.snapshot.clone())
            {
                state.put_in_force(snapshot);
            }
            let terms = EffectiveLimits::of(
                &record,
                state.snapshot.as_ref().map(|snapshot| &*snapshot.permissions.profile),
            );
            let outdated = || record.network == self.network && is_outdated(&record, &policy);
            if terms.deadline.is_some_and(|end| end <= now)
                || (state.snapshot.is_none() && outdated())
            {
                state.snapshot = None;
                overdue.push((record.id.clone(), AT_ONCE));
            } else if let Some(idle) = terms.idle_timeout
                && now >= state.next_check.max(state.last_active + idle)
                && state.streams.is_empty()
                && session.unreported(false) == Traffic::default()
            {
                // It may be busy on another node, which the store will know.
                state.next_check = now + idle / 8;
                let since = now.millis().saturating_sub_unsigned(idle.as_millis() as u64);
                overdue.push((record.id.clone(), Time::from_millis(since)));
            }
            if lease_expired {
                state.abort_all();
            } else if state.snapshot.is_none() || record.old_token_until.is_some() {
                state.abort_forbidden();
            }
        }
        overdue
    }

    pub async fn report_all(&self) {
        let mut sessions = self.all();
        self.leaving.lock().retain(|session| {
            sessions.push(session.clone());
            session.has_anything_open()
        });
        tokio::join!(self.report(&sessions, false), self.report_refusals(&sessions));
    }

    /// Sends the store what these sessions have used. With `touch`, each counts as active.
    pub(super) async fn report(&self, sessions: &[Arc<Session>], touch: bool) {
        let now = Time::now();
        let used = sessions.iter().filter_map(|session| {
            let traffic = session.unreported(true);
            let state = &mut *session.state.lock();
            let active = touch || traffic != Traffic::default() || !state.streams.is_empty();
            active.then(|| {
                state.last_active = now;
                (state.record.id.clone(), traffic, now)
            })
        });
        let used: Vec<_> = used.collect();
        if !used.is_empty() {
            // The store keeps what it cannot write yet, and says so in the log.
            let _ = self.store.add_traffic(used).await;
        }
    }

    /// For the end of a drain.
    pub fn abort_everything(&self) {
        self.all().iter().for_each(|session| session.state.lock().abort_all());
    }
}
