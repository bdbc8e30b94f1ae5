//! Who is calling, what they hold, and for how long.
//!
//! Every node keeps all active sessions in memory, and follows the store's feed of changes.

mod active;
mod answers;
mod approvals;
mod arrivals;
pub mod env;
mod feed;
mod former;
mod grants;
mod handover;
mod identify;
mod issued;
mod issuers;
mod limits;
mod links;
mod manage;
mod namespaces;
mod pending;
mod refusals;
mod secrets;
mod snapshot;
mod stream;
mod upkeep;
mod watched;

use std::net::IpAddr;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use crate::config::Config;
use crate::credential::{SealingKeys, TokenKey};
use crate::domain::{SessionId, SessionRecord, Time};
use crate::policy::Policy;
use crate::resources::ResourceQuota;
use crate::store::{Store, StoreError};
use crate::telemetry::Telemetry;
use crate::tls::Ca;
pub use active::{ConnectionPermit, Session, gone};
pub use answers::DnsAnswer;
pub use arrivals::StartingSandbox;
pub use grants::NewGrant;
pub use handover::SecretsInUse;
pub use identify::Caller;
pub use issuers::Issuers;
pub use limits::RateLimit;
pub use manage::{NewSession, Update};
pub use namespaces::OpenWatch;
pub use pending::{PendingConnections, PendingSlot};
pub use secrets::{MAX_SECRET, MAX_SECRETS, SecretChanges};
pub use snapshot::{ServiceCredential, SessionSnapshot};
pub use stream::{Stream, StreamHandle};
pub use watched::{Refused, Reporter, WatchedSandbox};

pub struct Sessions {
    store: Store,
    telemetry: Arc<Telemetry>,
    key: Arc<TokenKey>,
    sealing: Arc<SealingKeys>,
    /// The scope of the source addresses that this node sees.
    network: String,
    /// Set in a fleet, and in a process that an upgrade has replaced.
    lease: OnceLock<Duration>,
    /// Counts the other processes of upgrades.
    peers: tokio_util::task::TaskTracker,
    /// Set during and after an upgrade, for the process that takes over.
    answer_follower: Mutex<Option<std::sync::mpsc::SyncSender<DnsAnswer>>>,
    /// When the last reading of the feed began, in milliseconds.
    confirmed: AtomicI64,
    /// The only place where the policy is kept. Each session's snapshot is derived from it.
    active: ArcSwap<ActiveConfig>,
    index: RwLock<Index>,
    /// Whoever changes the index holds this, so that changes apply in order.
    feed: tokio::sync::Mutex<feed::Position>,
    /// Gone from the index, but their last requests are still to be counted.
    leaving: Mutex<Vec<Arc<Session>>>,
    implicit_session_rate: limits::Rate,
    former: former::FormerSessions,
    first_addresses: Mutex<links::FirstAddresses>,
    sole: OnceLock<SessionId>,
    reported: tokio::sync::Mutex<watched::Reported>,
    /// Set where a sandbox may connect before its watcher has reported it.
    arrivals: OnceLock<arrivals::Arrivals>,
    watches: namespaces::Watches,
}

/// What a reload replaces, all at once.
pub struct ActiveConfig {
    pub config: Config,
    pub ca: Arc<Ca>,
}

#[derive(Default)]
struct Index {
    by_id: HashMap<SessionId, Arc<Session>>,
    by_source: HashMap<IpAddr, Arc<Session>>,
    /// Addresses whose session was ended.
    barred: HashSet<IpAddr>,
}

impl Sessions {
    pub async fn open(
        store: Store,
        telemetry: Arc<Telemetry>,
        config: ActiveConfig,
        key: TokenKey,
        sealing: Arc<SealingKeys>,
        network: String,
        lease: Option<Duration>,
    ) -> Result<Self, StoreError> {
        let sessions = Self {
            store,
            telemetry,
            key: Arc::new(key),
            sealing,
            network,
            lease: lease.map(OnceLock::from).unwrap_or_default(),
            peers: Default::default(),
            answer_follower: Mutex::default(),
            confirmed: AtomicI64::new(0),
            active: ArcSwap::from_pointee(config),
            index: RwLock::default(),
            feed: Default::default(),
            leaving: Mutex::default(),
            implicit_session_rate: limits::Rate::default(),
            former: Default::default(),
            first_addresses: Mutex::default(),
            sole: OnceLock::new(),
            reported: Default::default(),
            arrivals: OnceLock::new(),
            watches: Default::default(),
        };
        sessions.refresh().await?;
        sessions.activate(sessions.config().clone()).await;
        sessions.recall_links().await?;
        Ok(sessions)
    }

    /// `None` unless it is active, with a profile that exists.
    pub fn snapshot(&self, id: &str) -> Option<Arc<SessionSnapshot>> {
        self.session(id)?.snapshot()
    }

    pub fn config(&self) -> Guard<Arc<ActiveConfig>> {
        self.active.load()
    }

    pub fn token_key(&self) -> &TokenKey {
        &self.key
    }

    pub fn active(&self) -> usize {
        self.index.read().by_id.len()
    }

    pub fn open_connections(&self) -> usize {
        self.all().iter().map(|session| session.connections()).sum()
    }

    /// The quotas of all active sessions.
    pub fn quotas(&self) -> Vec<Arc<ResourceQuota>> {
        self.index.read().by_id.values().map(|session| session.quota.clone()).collect()
    }

    /// Whether another server writes to the store.
    fn has_peers(&self) -> bool {
        self.lease.get().is_some() || !self.peers.is_empty()
    }

    fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.index.read().by_id.get(id).cloned()
    }

    fn all(&self) -> Vec<Arc<Session>> {
        self.index.read().by_id.values().cloned().collect()
    }

    fn policy(&self) -> Arc<Policy> {
        self.config().config.policy.clone()
    }

    fn make_snapshot(
        &self,
        policy: &Arc<Policy>,
        record: &Arc<SessionRecord>,
        before: Option<Arc<SessionSnapshot>>,
    ) -> Option<Arc<SessionSnapshot>> {
        let permissions = policy.permissions(record, Time::now())?;
        let account = self.telemetry.account(record);
        let mut snapshot =
            SessionSnapshot::new(record.clone(), permissions, account, self.key.clone());
        if let Some(before) = before {
            before.own.follow(record, policy);
            snapshot.own = before.own.clone();
            snapshot.inherit_leases(&before);
        }
        Some(Arc::new(snapshot))
    }
}
