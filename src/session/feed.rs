//! Keeping this node's sessions in step with the store, and with the policy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::identify::is_outdated;
use super::{ActiveConfig, Session, Sessions};
use crate::domain::{Refusal, SessionId, SessionRecord, SessionState, Time};
use crate::policy::Policy;
use crate::store::{self, StoreError, Stored};

/// However many unknown tokens arrive, the store is asked no more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// Passed to the store as the time of last activity, it expires a session whatever that was.
pub(super) const AT_ONCE: Time = Time::from_millis(i64::MAX);

#[derive(Default)]
pub(super) struct Position {
    version: Option<u64>,
    /// When the last reading began, and what came of it.
    last: Option<(Instant, Result<(), StoreError>)>,
}

impl Sessions {
    /// Returns once a change that this node has made is in force here.
    pub(super) async fn catch_up(&self, version: u64) -> Result<(), StoreError> {
        let position = &mut *self.feed.lock().await;
        if position.version >= Some(version) {
            return Ok(());
        }
        self.read_feed(position).await
    }

    /// Returns once all that was in the store at the time of the call is in force here.
    pub(super) async fn refresh(&self) -> Result<(), StoreError> {
        let asked = Instant::now();
        loop {
            let mut position = self.feed.lock().await;
            let due = match &position.last {
                Some((began, outcome)) if *began >= asked => return outcome.clone(),
                Some((began, _)) if began.elapsed() < MIN_INTERVAL => *began + MIN_INTERVAL,
                _ => return self.read_feed(&mut position).await,
            };
            drop(position);
            tokio::time::sleep_until(due).await;
        }
    }

    /// A node that cannot read the store misses revocations, so it serves only until its lease ends.
    pub fn check_lease(&self, now: Time) -> Result<(), Refusal> {
        let confirmed = Time::from_millis(self.confirmed.load(Relaxed));
        match self.lease.get().copied() {
            Some(lease) if now > confirmed + lease => Err(store::unavailable()),
            _ => Ok(()),
        }
    }

    async fn read_feed(&self, position: &mut Position) -> Result<(), StoreError> {
        let (began, now) = (Instant::now(), Time::now());
        let outcome = self.store.changes(position.version).await.map(|(version, changes)| {
            if Some(version) < position.version {
                // The store was restored from a backup, and has listed all that it knows.
                self.all().iter().for_each(|session| self.remove(&session.record().id));
            }
            position.version = Some(version);
            changes.into_iter().for_each(|stored| self.apply(stored));
            self.confirmed.store(now.millis(), Relaxed);
        });
        position.last = Some((began, outcome.clone()));
        outcome
    }

    fn apply(&self, Stored { record, last_active, .. }: Stored) {
        let record = Arc::new(record);
        let sources = if record.network == self.network { &record.sources[..] } else { &[] };
        let known = self.session(record.id.as_str());
        // A resumed session has a new seed, and inherits nothing that was open.
        let same = known.filter(|known| known.record().seed == record.seed);
        if same.is_none() || record.state != SessionState::Active {
            self.remove(&record.id);
        }
        match record.state {
            SessionState::Active => {}
            SessionState::Expired => return,
            SessionState::Ended => {
                let index = &mut *self.index.write();
                let vacant = sources.iter().filter(|at| !index.by_source.contains_key(*at));
                return index.barred.extend(vacant);
            }
        }
        let session = same.unwrap_or_else(|| Arc::new(Session::new(record.clone(), last_active)));
        session.state.lock().record = record.clone();
        // A reload may have removed its profile meanwhile. With no snapshot, upkeep expires it.
        let policy =
            Some(self.policy()).filter(|it| sources.is_empty() || !is_outdated(&record, it));
        self.apply_policy(&session, policy.as_ref(), &record);
        let index = &mut *self.index.write();
        for source in sources {
            index.barred.remove(source);
            index.by_source.insert(*source, session.clone());
            self.arrivals.get().inspect(|arrivals| arrivals.release(*source));
        }
        index.by_id.insert(record.id.clone(), session);
    }

    fn remove(&self, id: &SessionId) {
        let mut index = self.index.write();
        let Some(session) = index.by_id.remove(id) else { return };
        for source in &session.record().sources {
            if index.by_source.get(source).is_some_and(|there| Arc::ptr_eq(there, &session)) {
                index.by_source.remove(source);
            }
        }
        drop(index);
        session.revoke();
        self.leaving.lock().push(session);
    }

    /// A session whose profile is gone is revoked.
    fn apply_policy(
        &self,
        session: &Session,
        policy: Option<&Arc<Policy>>,
        record: &Arc<SessionRecord>,
    ) {
        match policy.and_then(|policy| self.make_snapshot(policy, record, session.snapshot())) {
            Some(snapshot) => session.update(snapshot),
            None => session.revoke(),
        }
    }

    /// Returns once the config is in force, and what it no longer allows is aborted.
    pub async fn activate(&self, config: Arc<ActiveConfig>) {
        let in_order = self.feed.lock().await;
        let policy = config.config.policy.clone();
        self.active.store(config);
        let mut outdated = Vec::new();
        for session in self.all() {
            let record = session.record();
            if record.network == self.network && is_outdated(&record, &policy) {
                outdated.push((record.id.clone(), AT_ONCE));
                session.revoke();
            } else {
                self.apply_policy(&session, Some(&policy), &record);
            }
            tokio::task::coop::consume_budget().await;
        }
        drop(in_order);
        // Each comes back, with its spend, under the profile that now has its address.
        if !outdated.is_empty() {
            self.expire(outdated).await;
        }
    }

    pub(super) async fn expire(&self, due: Vec<(SessionId, Time)>) {
        let expired = async { self.store.expire(due).await.and(self.refresh().await) };
        if let Err(error) = expired.await {
            tracing::debug!("sessions could not be marked as expired: {error}");
        }
    }
}
