//! Which Kubernetes namespaces this node is watching. A pod's address may be another's at any
//! time, so it identifies the pod only while the node would hear of that.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::{Session, Sessions};
use crate::domain::{Code, Namespace, Refusal};

/// Enough to store a change or to renew a watch, so that no request waits for those.
const LEAST_GRACE: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Watches {
    states: RwLock<HashMap<Namespace, WatchState>>,
    opened: Notify,
    has_had_all: AtomicBool,
}

enum WatchState {
    Open,
    CurrentAt(Instant),
}

/// While it exists, all that the API server has said of the namespace is in force.
pub struct OpenWatch<'a>(&'a Watches, &'a Namespace);

impl Drop for OpenWatch<'_> {
    fn drop(&mut self) {
        self.0.states.write().insert(self.1.clone(), WatchState::CurrentAt(Instant::now()));
    }
}

impl Sessions {
    pub fn open_watch<'a>(&'a self, namespace: &'a Namespace) -> OpenWatch<'a> {
        self.set_watch(namespace, WatchState::Open);
        OpenWatch(&self.watches, namespace)
    }

    /// All that the API server had said by then is in force.
    pub fn caught_up(&self, namespace: &Namespace, then: Instant) {
        self.set_watch(namespace, WatchState::CurrentAt(then));
    }

    fn set_watch(&self, namespace: &Namespace, state: WatchState) {
        self.watches.states.write().insert(namespace.clone(), state);
        self.watches.opened.notify_waiters();
    }

    pub fn is_watching(&self, namespace: &Namespace) -> bool {
        self.was_watching(namespace, || Duration::ZERO)
    }

    /// Once true it stays so, whatever a later config adds.
    pub fn has_watched_all(&self) -> bool {
        let (config, states) = (self.config(), self.watches.states.read());
        let mut wanted = config.config.kubernetes.iter().flat_map(|it| it.namespaces.keys());
        let has_all = wanted.all(|namespace| states.contains_key(namespace));
        self.watches.has_had_all.fetch_or(has_all, Relaxed) || has_all
    }

    /// The namespace of a pod's session, if its address may no longer be that pod's.
    pub(super) fn unwatched<'a>(&self, session: &'a Session) -> Option<&'a Namespace> {
        let grace = || {
            let settings = &self.config().config.kubernetes;
            settings.as_ref().map_or(Duration::ZERO, |it| it.outage_grace)
        };
        session.namespace.as_ref().filter(|namespace| !self.was_watching(namespace, grace))
    }

    pub(super) async fn wait_for_watch(&self, namespace: &Namespace) -> Result<(), Refusal> {
        let opened = async {
            loop {
                let next = self.watches.opened.notified();
                if self.is_watching(namespace) {
                    return;
                }
                next.await;
            }
        };
        timeout(MAX_WAIT, opened).await.map_err(|_| {
            let message = "Postern cannot ask Kubernetes which pod has this address";
            Refusal::new(Code::WatchUnavailable, message).fix("try again shortly")
        })
    }

    fn was_watching(&self, namespace: &Namespace, within: impl Fn() -> Duration) -> bool {
        match self.watches.states.read().get(namespace) {
            Some(WatchState::Open) => true,
            Some(WatchState::CurrentAt(then)) => then.elapsed() < within().max(LEAST_GRACE),
            None => false,
        }
    }
}
