//! What an active session has open on this node, and closing what it no longer may.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::{Notify, Semaphore};

use super::SessionSnapshot;
use super::issued::RecentTokens;
use super::limits::{Rate, RateLimit, RateLimiters};
use super::refusals::Refusals;
use crate::domain::{Code, Grant, HostName, Namespace, Refusal, SessionRecord, Time, Traffic};
use crate::policy::{Action, Decision, Intent, Verdict};
use crate::resources::ResourceKind::Memory;
use crate::resources::{self, Allocation, Fill, ResourceQuota};
use crate::scheduler::{self, AbortHandle};

/// What a connection at rest is counted as: its task, its keys and part of a TLS record.
const CONNECTION_MEMORY: usize = 16 << 10;
const MAX_LOOKUPS: usize = 256;
const REMEMBERED_ANSWERS: usize = 1024;

pub struct Session {
    /// Unique in this process.
    pub number: u64,
    /// Set for the session of a pod.
    pub namespace: Option<Namespace>,
    pub(super) state: Mutex<ActiveState>,
    pub quota: Arc<ResourceQuota>,
    /// Bounds the DNS lookups that are under way for it.
    pub lookups: Semaphore,
    /// Not yet sent to the store: requests, refusals, bytes sent and bytes received.
    unreported: [AtomicU64; 4],
    /// Wakes the requests that wait for an approval, when the snapshot is replaced.
    pub(super) changed: Notify,
    /// Held while an approval is being opened.
    pub(super) asking: tokio::sync::Mutex<()>,
    pub(super) requests: Rate,
    limiters: RateLimiters,
    pub(super) refusals: Mutex<Refusals>,
    pub(super) issued: Mutex<Vec<RecentTokens>>,
}

pub(super) struct ActiveState {
    pub record: Arc<SessionRecord>,
    /// `None` once it is over, or while its profile is missing.
    pub snapshot: Option<Arc<SessionSnapshot>>,
    pub last_active: Time,
    /// Idleness is not looked into again before this.
    pub next_check: Time,
    /// When the first of the snapshot's grants expires.
    pub next_expiry: Option<Time>,
    pub streams: Slab<StreamEntry>,
    connections: Slab<Option<AbortHandle>>,
    /// The latest DNS answers, last first. They name tunnels in which the server speaks first.
    answers: VecDeque<(IpAddr, HostName)>,
}

pub(super) struct StreamEntry {
    pub abort_handle: AbortHandle,
    pub token: Option<u32>,
    pub intent: Option<Intent>,
    /// Those that it was allowed by. They serve it even once they are used up.
    pub grants: Box<[Arc<Grant>]>,
}

/// One of a session's connections.
pub struct ConnectionPermit {
    pub session: Arc<Session>,
    key: usize,
    _held: [Allocation; 2],
}

impl Session {
    pub(super) fn new(record: Arc<SessionRecord>, last_active: Time) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let namespace = record.watcher.as_ref().and_then(Namespace::of_watcher);
        let state = ActiveState {
            record,
            snapshot: None,
            last_active,
            next_check: last_active,
            next_expiry: None,
            streams: Slab::new(),
            connections: Slab::new(),
            answers: VecDeque::new(),
        };
        Self {
            number: NUMBERS.fetch_add(1, Relaxed),
            namespace,
            state: Mutex::new(state),
            quota: ResourceQuota::new(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            unreported: Default::default(),
            changed: Notify::new(),
            asking: Default::default(),
            requests: Rate::default(),
            limiters: RateLimiters::default(),
            refusals: Mutex::default(),
            issued: Mutex::default(),
        }
    }

    pub fn snapshot(&self) -> Option<Arc<SessionSnapshot>> {
        self.state.lock().snapshot.clone()
    }

    pub fn record(&self) -> Arc<SessionRecord> {
        self.state.lock().record.clone()
    }

    pub(super) fn connections(&self) -> usize {
        self.state.lock().connections.len()
    }

    /// Counts a connection. With an abort handle, it is aborted when the session is over.
    pub fn open_connection(
        self: &Arc<Self>,
        abort_handle: Option<AbortHandle>,
    ) -> Result<ConnectionPermit, Refusal> {
        let state = &mut *self.state.lock();
        let profile = &state.snapshot.as_ref().ok_or_else(gone)?.permissions.profile;
        let limit = profile.max_connections;
        if state.connections.len() >= limit as usize {
            return Err(over(
                format!("{limit} connections open"),
                "max_connections",
                profile.name_in_config(),
            ));
        }
        let (mut memory, mut descriptor) = (self.quota.memory(), self.quota.descriptors());
        memory.reserve(CONNECTION_MEMORY, Fill::All)?;
        descriptor.reserve(1, Fill::Most)?;
        let key = state.connections.insert(abort_handle);
        Ok(ConnectionPermit { session: self.clone(), key, _held: [memory, descriptor] })
    }

    /// Waits until the session is within the rate. False if the wait would be too long.
    pub async fn throttle(&self, limit: RateLimit) -> bool {
        self.limiters.throttle(limit).await
    }

    /// Counts the calling task's time and buffers against this session from now on.
    pub fn own_current_task(&self) {
        scheduler::set_owner(scheduler::Owner::Session(self.number));
        resources::set_current(&self.quota);
    }

    pub fn count(&self, traffic: Traffic) {
        let Traffic { requests, refused, bytes_sent, bytes_received } = traffic;
        let amounts = [requests, refused, bytes_sent, bytes_received];
        for (sum, amount) in self.unreported.iter().zip(amounts).filter(|(_, amount)| *amount > 0) {
            sum.fetch_add(amount, Relaxed);
        }
    }

    /// With `take`, the counts start again from zero.
    pub(super) fn unreported(&self, take: bool) -> Traffic {
        let read = |sum: &AtomicU64| match sum.load(Relaxed) {
            1.. if take => sum.swap(0, Relaxed),
            amount => amount,
        };
        let [requests, refused, bytes_sent, bytes_received] = self.unreported.each_ref().map(read);
        Traffic { requests, refused, bytes_sent, bytes_received }
    }

    pub(super) fn remember(&self, name: &HostName, addresses: &[IpAddr]) {
        let answers = &mut self.state.lock().answers;
        answers.retain(|(address, known)| known != name || !addresses.contains(address));
        addresses.iter().for_each(|address| answers.push_front((*address, name.clone())));
        answers.truncate(REMEMBERED_ANSWERS);
    }

    /// The oldest first.
    pub(super) fn answers(&self) -> Vec<(IpAddr, HostName)> {
        self.state.lock().answers.iter().rev().cloned().collect()
    }

    /// The names that this session was told are at an address, the latest first.
    pub fn names_at(&self, address: IpAddr) -> Vec<HostName> {
        let answers = &self.state.lock().answers;
        answers.iter().filter(|(at, _)| *at == address).map(|(_, name)| name.clone()).collect()
    }

    /// Puts a new snapshot in force, and aborts the requests that it does not allow.
    pub(super) fn update(&self, snapshot: Arc<SessionSnapshot>) {
        let state = &mut *self.state.lock();
        self.quota.set_limit(Memory, snapshot.permissions.profile.max_memory);
        state.put_in_force(snapshot);
        self.changed.notify_waiters();
    }

    /// Aborts all that the session has open, and admits nothing more.
    pub(super) fn revoke(&self) {
        let state = &mut *self.state.lock();
        state.snapshot = None;
        state.abort_forbidden();
        self.changed.notify_waiters();
    }

    pub(super) fn has_anything_open(&self) -> bool {
        let state = self.state.lock();
        !state.streams.is_empty() || !state.connections.is_empty()
    }
}

impl ActiveState {
    pub fn put_in_force(&mut self, snapshot: Arc<SessionSnapshot>) {
        self.next_expiry =
            snapshot.permissions.grants().iter().filter_map(|it| it.expires_at).min();
        (self.record, self.snapshot) = (snapshot.record.clone(), Some(snapshot));
        self.abort_forbidden();
    }

    pub fn abort_forbidden(&self) {
        let Some(snapshot) = &self.snapshot else { return self.abort_all() };
        for (_, entry) in &self.streams {
            let has_old_token = entry.token.is_some_and(|generation| !snapshot.honours(generation));
            let refusal = entry
                .intent
                .as_ref()
                .and_then(|intent| check(intent, &entry.grants, snapshot).err());
            if has_old_token || refusal.is_some() {
                let code = refusal.map(|refusal| refusal.code.as_str());
                tracing::debug!(session = %self.record.id, has_old_token, code, "revoking a request");
                entry.abort_handle.abort();
            }
        }
    }

    pub fn abort_all(&self) {
        self.streams.iter().for_each(|(_, open)| open.abort_handle.abort());
        self.connections
            .iter()
            .filter_map(|(_, abort_handle)| abort_handle.as_ref())
            .for_each(AbortHandle::abort);
    }
}

/// Whether an open request is still allowed. Its own grants are tried first, as a newer one could
/// make the decision depend on a body that has been sent.
pub(super) fn check(
    intent: &Intent,
    own: &[Arc<Grant>],
    snapshot: &SessionSnapshot,
) -> Result<(), Refusal> {
    // An id can be given again after a revocation.
    let is_own = |grant: &Grant| {
        own.iter().any(|it| (&it.id, it.created_at) == (&grant.id, grant.created_at))
    };
    check_among(intent, snapshot, &is_own)
        .or_else(|_| check_among(intent, snapshot, &|grant| is_own(grant) || grant.is_standing()))
}

fn check_among(
    intent: &Intent,
    snapshot: &SessionSnapshot,
    is_usable: &dyn Fn(&Grant) -> bool,
) -> Result<(), Refusal> {
    match snapshot.evaluate(intent, is_usable) {
        Verdict::Decided(Decision { action: Action::Refuse(refusal), .. }) => Err(refusal),
        Verdict::Decided(_) => Ok(()),
        Verdict::Inspect(_) => Err(Refusal::new(Code::NotAllowed, "the policy changed meanwhile")
            .fix("send the request again")),
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.session.state.lock().connections.remove(self.key);
    }
}

pub fn gone() -> Refusal {
    let message = "the session is over, its token was replaced, or its profile is gone";
    Refusal::new(Code::NoSession, message).fix("ask the platform for a new session")
}

pub(super) fn over(what: String, key: &str, profile: &str) -> Refusal {
    Refusal::new(Code::RateLimited, format!("this session is at its limit of {what}"))
        .fix(format!("try again shortly, or raise `{key}` in [profile.{profile}]"))
}
