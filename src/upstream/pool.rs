//! Each thread's connection pool. A connection serves one session at a time, until it is idle.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tracing::debug;

use super::{http1, http2};
use crate::domain::Origin;
use crate::policy::DeniedAddresses;
use crate::resources::{self, Allocation, ResourceQuota};
use crate::scheduler::Owner;

/// Less than the 60 s after which many load balancers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Idle connections that one thread keeps to one origin.
const MAX_IDLE: usize = 256;
/// Origins that one thread keeps connections to. Others are dialled for each request.
const MAX_ORIGINS: usize = 1024;
/// With more idle connections than this, a thread closes them sooner.
const MANY_IDLE: usize = 2048;
/// Once a session has this many requests open to an origin, further ones share a connection.
const MULTIPLEX_FROM: usize = 8;

/// What idle connections count against. One that does not fit is closed.
pub static IDLE_CONNECTIONS: LazyLock<Arc<ResourceQuota>> = LazyLock::new(ResourceQuota::new);

thread_local!(static POOL: RefCell<ConnectionPool> = RefCell::default());

/// Tells one session's use of connections from another's.
pub type OwnerId = u64;

#[derive(Default)]
struct ConnectionPool {
    /// That of the `Dialer` which made these connections. A new generation empties the pool.
    generation: Option<u64>,
    /// Sessions share only connections whose addresses had the same check.
    origins: HashMap<(Origin, DeniedAddresses), Arc<Mutex<Connections>>>,
    /// As of the last sweep.
    idle: usize,
}

#[derive(Default)]
struct Connections {
    idle_http1: Vec<(Box<http1::Connection>, Instant)>,
    idle_http2: Vec<(http2::Connection, Instant)>,
    /// Idle, and each kept for the client's connection that logged in on it.
    authenticated: Vec<((OwnerId, u64), Box<http1::Connection>, Instant)>,
    in_use: HashMap<OwnerId, OwnerState>,
    http1_only: bool,
    /// Whose streamed request the server wanted over HTTP/1.1, and when. Its client sends it again.
    http1_retries: HashMap<OwnerId, Instant>,
    last_id: u64,
}

#[derive(Default)]
struct OwnerState {
    requests: usize,
    http2: Vec<Multiplexed>,
    /// Held while an HTTP/2 connection is dialled, so that a burst makes only one.
    dialling: Option<Arc<tokio::sync::Mutex<()>>>,
}

struct Multiplexed {
    id: u64,
    connection: http2::Connection,
    streams: usize,
}

pub enum Connection {
    Http1(Box<http1::Connection>),
    Http2(http2::Connection),
}

impl Connection {
    pub fn address(&self) -> Option<Arc<str>> {
        match self {
            Self::Http1(connection) => connection.address.clone(),
            Self::Http2(connection) => connection.address.clone(),
        }
    }

    pub fn count_descriptor(&mut self, descriptor: Allocation) {
        match self {
            Self::Http1(connection) => connection.descriptor = descriptor,
            Self::Http2(connection) => connection.flow.count_descriptor(descriptor),
        }
    }
}

/// Which HTTP version a request requires or prefers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VersionPreference {
    Http1Only,
    Either,
    Http2,
}

/// One request's claim on the connections to an origin.
pub struct Checkout {
    connections: Arc<Mutex<Connections>>,
    owner: OwnerId,
    client: u64,
    multiplexed: Option<u64>,
}

impl Checkout {
    pub fn new(
        generation: u64,
        origin: &Origin,
        denied: &DeniedAddresses,
        owner: OwnerId,
        client: u64,
    ) -> Self {
        let key = (origin.clone(), denied.clone());
        let connections = POOL.with_borrow_mut(|pool| {
            if pool.generation != Some(generation) {
                debug!(generation, "starting an empty pool for new upstream settings");
                *pool =
                    ConnectionPool { generation: Some(generation), ..ConnectionPool::default() };
                tokio::spawn(sweep(generation));
            }
            match pool.origins.get(&key) {
                Some(connections) => connections.clone(),
                None if pool.origins.len() >= MAX_ORIGINS => Arc::default(),
                None => pool.origins.entry(key).or_default().clone(),
            }
        });
        connections.lock().in_use.entry(owner).or_default().requests += 1;
        Self { connections, owner, client, multiplexed: None }
    }

    /// Takes a pooled connection. If there is none and the caller should dial HTTP/2, the error
    /// holds the lock to take while dialling.
    pub fn take(
        &mut self,
        preference: VersionPreference,
    ) -> Result<Connection, Option<Arc<tokio::sync::Mutex<()>>>> {
        let connections = &mut *self.connections.lock();
        let client = (self.owner, self.client);
        if let Some(at) = connections.authenticated.iter().position(|it| it.0 == client)
            && resources::current()
                .is_none_or(|it| connections.authenticated[at].1.try_move_to(&it))
        {
            debug!("reusing the connection on which this client logged in");
            return Ok(Connection::Http1(connections.authenticated.remove(at).1));
        }
        let owned = connections.in_use.entry(self.owner).or_default();
        let is_concurrent = owned.requests > MULTIPLEX_FROM || !owned.http2.is_empty();
        let http2 = preference == VersionPreference::Http2
            || (preference == VersionPreference::Either && is_concurrent);
        if !http2 || connections.http1_only || connections.http1_retries.contains_key(&self.owner) {
            while connections.idle_http1.pop_if(|(it, since)| it.is_expiring(*since)).is_some() {}
            let quota = resources::current();
            let (connection, _) = (connections.idle_http1)
                .pop_if(|(idle, _)| quota.is_none_or(|quota| idle.try_move_to(&quota)))
                .ok_or(None)?;
            debug!("reusing an idle HTTP/1 connection");
            return Ok(Connection::Http1(connection));
        }
        loop {
            for entry in &mut owned.http2 {
                if entry.connection.has_capacity(entry.streams) && entry.connection.is_open() {
                    entry.streams += 1;
                    self.multiplexed = Some(entry.id);
                    debug!(streams = entry.streams, "reusing an HTTP/2 connection");
                    return Ok(Connection::Http2(entry.connection.clone()));
                }
            }
            let quota = resources::current();
            let fits = |(idle, _): &mut (http2::Connection, _)| {
                quota.as_ref().is_none_or(|quota| idle.flow.fits_in(quota))
            };
            let Some((mut connection, _)) = connections.idle_http2.pop_if(fits) else {
                return Err(Some(owned.dialling.get_or_insert_default().clone()));
            };
            if connection.has_capacity(0) && connection.is_open() {
                give_to(self.owner, &connection);
                connections.last_id += 1;
                owned.http2.push(Multiplexed { id: connections.last_id, connection, streams: 0 });
            }
        }
    }

    /// Records which version the server chose on a connection that offered HTTP/2.
    pub fn negotiated(&mut self, connection: &Connection) {
        let connections = &mut *self.connections.lock();
        connections.http1_only = matches!(connection, Connection::Http1(_));
        if let Connection::Http2(connection) = connection {
            give_to(self.owner, connection);
            connections.last_id += 1;
            let entry =
                Multiplexed { id: connections.last_id, connection: connection.clone(), streams: 1 };
            self.multiplexed = Some(entry.id);
            connections.in_use.entry(self.owner).or_default().http2.push(entry);
        }
    }

    /// For this owner alone, and for a few seconds.
    pub fn avoid_http2(&self) {
        self.connections.lock().http1_retries.insert(self.owner, Instant::now());
    }

    pub fn close_idle(&self) {
        let connections = &mut *self.connections.lock();
        debug!(count = connections.idle(), "closing the origin's idle connections after a failure");
        connections.idle_http1.clear();
        connections.idle_http2.clear();
    }

    pub fn keep_http1(&self, mut connection: Box<http1::Connection>) {
        let connections = &mut *self.connections.lock();
        if !connection.is_idle() || !connection.try_move_to(&IDLE_CONNECTIONS) {
            debug!("closing an HTTP/1 connection that cannot be reused");
        } else if connection.is_authenticated {
            // The oldest gives way, as its client may be long gone.
            if connections.authenticated.len() == MAX_IDLE {
                connections.authenticated.remove(0);
            }
            connections.authenticated.push(((self.owner, self.client), connection, Instant::now()));
        } else {
            keep(&mut connections.idle_http1, connection);
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let connections = &mut *self.connections.lock();
        let Some(owned) = connections.in_use.get_mut(&self.owner) else { return };
        if let Some(at) = owned.http2.iter().position(|entry| Some(entry.id) == self.multiplexed) {
            owned.http2[at].streams -= 1;
            if owned.http2[at].streams == 0 {
                let connection = owned.http2.remove(at).connection;
                if connection.flow.fits_in(&IDLE_CONNECTIONS) {
                    connection.flow.move_to(&IDLE_CONNECTIONS, None);
                    keep(&mut connections.idle_http2, connection);
                }
            }
        }
        owned.requests -= 1;
        if owned.requests == 0 {
            connections.in_use.remove(&self.owner);
        }
    }
}

fn give_to(owner: OwnerId, connection: &http2::Connection) {
    if let Some(quota) = resources::current() {
        connection.flow.move_to(&quota, Some(Owner::Session(owner)));
    }
}

fn keep<T>(idle: &mut Vec<(T, Instant)>, connection: T) {
    if idle.len() < MAX_IDLE {
        idle.push((connection, Instant::now()));
    } else {
        debug!("closing a connection, as the origin has its maximum of idle ones");
    }
}

async fn sweep(generation: u64) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        if POOL.with_borrow(|pool| pool.generation != Some(generation)) {
            return;
        }
        POOL.with_borrow_mut(ConnectionPool::close_stale);
    }
}

impl Connections {
    fn idle(&self) -> usize {
        self.idle_http1.len() + self.idle_http2.len() + self.authenticated.len()
    }
}

impl ConnectionPool {
    fn close_stale(&mut self) {
        let idle_timeout = if self.idle > MANY_IDLE { SWEEP_INTERVAL } else { IDLE_TIMEOUT };
        self.idle = 0;
        self.origins.retain(|(origin, _), entry| {
            let connections = &mut *entry.lock();
            let before = connections.idle();
            let fresh = |since: &Instant| since.elapsed() < idle_timeout;
            connections
                .idle_http1
                .retain_mut(|(connection, since)| fresh(since) && connection.is_still_idle());
            connections
                .idle_http2
                .retain_mut(|(connection, since)| fresh(since) && connection.is_open());
            connections
                .authenticated
                .retain_mut(|(_, connection, since)| fresh(since) && connection.is_still_idle());
            connections.http1_retries.retain(|_, since| since.elapsed() < SWEEP_INTERVAL);
            let idle = connections.idle();
            if idle < before {
                debug!(%origin, count = before - idle, "closed stale idle connections");
            }
            self.idle += idle;
            idle > 0 || !connections.in_use.is_empty() || !connections.http1_retries.is_empty()
        });
    }
}
