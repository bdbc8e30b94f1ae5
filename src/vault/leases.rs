//! A session's own database role from Vault. One task renews each lease, and revokes it once
//! neither its session nor a connection holds it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::cache::FETCH_TIMEOUT;
use super::hashicorp::Leased;
use super::source::SecretSources;
use super::{Key, Material, Unavailable, renewal, unavailable};
use crate::credential::Scrubber;
use crate::domain::Refusal;

/// After a failure, Vault is not asked again for this long.
const BACKOFF: Duration = Duration::from_secs(1);
const REVOKE_ATTEMPTS: u32 = 6;
/// How long a node that stops waits for its revocations.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Leases {
    sources: Arc<SecretSources>,
    runtime: Handle,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

/// By service, with the path that each was read from.
#[derive(Default)]
pub struct OwnLeases(Mutex<BTreeMap<(Arc<str>, String), Slot>>);

#[derive(Clone, Default)]
struct Slot {
    /// Locked while Vault is asked, so that logins at one moment share a lease.
    latest: Arc<tokio::sync::Mutex<Latest>>,
    /// The config no longer has this path.
    removed: CancellationToken,
}

#[derive(Default)]
struct Latest {
    lease: Option<Arc<Lease>>,
    failed_at: Option<Instant>,
}

pub struct Lease {
    pub user: String,
    pub material: Arc<Material>,
    /// New logins take another lease.
    retired: CancellationToken,
    ended: CancellationToken,
    has_worked: AtomicBool,
    _held: DropGuard,
}

impl Lease {
    /// Waits until it has expired or been revoked. Dropping a role ends none of its connections.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn was_accepted(&self) {
        self.has_worked.store(true, Relaxed);
    }

    /// One that has never worked is kept: a replica may not have its role yet.
    pub fn was_rejected(&self) {
        if self.has_worked.load(Relaxed) {
            self.retired.cancel();
        }
    }
}

impl OwnLeases {
    /// Ends the leases of a path that its service no longer has. Those of a service that is only
    /// not held last as long as their connections, which a used-up grant may still allow.
    pub fn update(&self, path_of: impl Fn(&str) -> Option<String>, is_held: impl Fn(&str) -> bool) {
        self.0.lock().retain(|(service, path), slot| {
            if path_of(service).as_ref() != Some(path) {
                slot.removed.cancel();
            } else if !is_held(service) {
                slot.latest = Arc::default();
            }
            !slot.removed.is_cancelled()
        });
    }
}

impl Leases {
    pub(super) fn new(sources: Arc<SecretSources>) -> Self {
        let (tasks, stopping) = Default::default();
        Self { sources, runtime: Handle::current(), tasks, stopping }
    }

    /// The session's current lease, or a new one.
    pub async fn get(
        &self,
        own: &OwnLeases,
        service: &Arc<str>,
        path: String,
    ) -> Result<Arc<Lease>, Refusal> {
        let leased = timeout(FETCH_TIMEOUT, self.current_or_new(own, service, path)).await;
        leased.ok().flatten().ok_or_else(|| unavailable(service))
    }

    async fn current_or_new(
        &self,
        own: &OwnLeases,
        service: &Arc<str>,
        path: String,
    ) -> Option<Arc<Lease>> {
        let Slot { latest, removed } =
            own.0.lock().entry((service.clone(), path.clone())).or_default().clone();
        let mut latest = latest.lock_owned().await;
        if let Some(lease) = latest.lease.clone().filter(|lease| !lease.retired.is_cancelled()) {
            return Some(lease);
        }
        if latest.failed_at.is_some_and(|at| at.elapsed() < BACKOFF) {
            return None;
        }
        // In a task of its own, or a client that left would leave a lease that nobody knows of.
        let this = self.clone();
        let leasing = async move {
            latest.lease = this.lease(&path, removed).await;
            latest.failed_at = latest.lease.is_none().then(Instant::now);
            latest.lease.clone()
        };
        self.tasks.spawn_on(leasing, &self.runtime).await.ok()?
    }

    /// Revokes them all.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        if timeout(STOP_TIMEOUT, self.tasks.wait()).await.is_err() {
            tracing::warn!("{} of Vault's leases are left to expire", self.tasks.len());
        }
    }

    async fn lease(&self, path: &str, removed: CancellationToken) -> Option<Arc<Lease>> {
        let asked = Instant::now();
        let leased = self.sources.hashicorp.lease(path).await;
        let Leased { id, user, password, duration } = leased
            .inspect_err(|why| tracing::warn!("cannot read a secret: vault:{path}: {why}"))
            .ok()?;
        let (released, ended) = (self.stopping.child_token(), CancellationToken::new());
        let (retired, scrubber) =
            (ended.child_token(), Scrubber::new(std::slice::from_ref(&password)));
        let lease = Arc::new(Lease {
            user,
            material: Arc::new(Material { key: Key::Token(password), scrubber: scrubber.into() }),
            retired: retired.clone(),
            ended: ended.clone(),
            has_worked: false.into(),
            _held: released.clone().drop_guard(),
        });
        // The id is enough to renew the lease, so logs name its role.
        let (this, name) = (self.clone(), format!("{} from vault:{path}", lease.user));
        self.tasks.spawn(async move {
            tokio::select! {
                () = this.renew(&id, &name, asked, duration, &retired) => {}
                () = released.cancelled() => {}
                () = removed.cancelled() => {}
            }
            ended.cancel();
            // Also after its end here: a renewal whose answer was lost may have extended it.
            this.revoke(&id, &name).await;
        });
        Some(lease)
    }

    /// Returns when the lease is over.
    async fn renew(
        &self,
        id: &str,
        name: &str,
        asked: Instant,
        full: Duration,
        retired: &CancellationToken,
    ) {
        let (mut end, mut has_warned) = (asked + full, false);
        loop {
            sleep(renewal(end.saturating_duration_since(Instant::now()))).await;
            let asked = Instant::now();
            match tokio::time::timeout_at(end, self.sources.hashicorp.renew(id)).await {
                Ok(Ok(granted)) => {
                    (end, has_warned) = (asked + granted, false);
                    // It has reached its `max_ttl`.
                    if granted < full {
                        break;
                    }
                }
                Ok(Err(why)) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot renew the lease of {name}: {why}");
                    }
                    if !matches!(why, Unavailable::Outage(_)) || asked >= end {
                        break;
                    }
                }
                Err(_) => break,
            }
        }
        retired.cancel();
        sleep_until(end).await;
    }

    async fn revoke(&self, id: &str, name: &str) {
        for attempt in 1..=REVOKE_ATTEMPTS {
            match self.sources.hashicorp.revoke(id).await {
                Ok(()) => return,
                Err(Unavailable::Outage(_)) if attempt < REVOKE_ATTEMPTS => {
                    sleep(BACKOFF * 2u32.pow(attempt - 1)).await;
                }
                Err(why) => {
                    return tracing::warn!("the lease of {name} is left to expire: {why}");
                }
            }
        }
    }
}
