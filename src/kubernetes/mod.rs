//! Gives each labelled pod of the watched namespaces a session, for as long as it has its address.

mod api;
mod pod;
mod pods;

use std::time::Duration;

use anyhow::ensure;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::domain::{KubernetesSettings, Namespace};
use crate::session::Sessions;
use crate::vault::Vault;
use api::{PodApi, PodChanges};
use pod::Version;
use pods::Pods;

const CHECK_CONFIG: Duration = Duration::from_millis(500);
const REPAIR: Duration = Duration::from_secs(5);
const MAX_BATCH: usize = 1_000;
/// The least time from one list of a namespace to the next. Pods are refused meanwhile, so it is short.
const RETRY_WATCH: Duration = Duration::from_secs(2);

type IsDraining<'a> = dyn Fn() -> bool + Sync + 'a;

/// Follows the config, and never returns.
pub async fn watch(sessions: &Sessions, vault: &Vault, is_draining: &IsDraining<'_>) {
    loop {
        let settings = sessions.config().config.kubernetes.clone();
        let changed = async {
            while sessions.config().config.kubernetes == settings {
                sleep(CHECK_CONFIG).await;
            }
        };
        match &settings {
            Some(settings) => tokio::select! {
                () = watch_all(sessions, vault, settings, is_draining) => {}
                () = changed => {}
            },
            None => changed.await,
        }
    }
}

struct Watcher<'a> {
    sessions: &'a Sessions,
    vault: &'a Vault,
    settings: &'a KubernetesSettings,
    pods: Mutex<Pods<'a>>,
}

async fn watch_all(
    sessions: &Sessions,
    vault: &Vault,
    settings: &KubernetesSettings,
    is_draining: &IsDraining<'_>,
) {
    sessions.expect_new_addresses();
    let pods = Mutex::new(Pods::new(sessions, settings));
    let watcher = Watcher { sessions, vault, settings, pods };
    let watches = settings.namespaces.keys().map(|namespace| watcher.keep_watching(namespace));
    tokio::join!(join_all(watches), watcher.keep_repairing(is_draining));
}

impl<'a> Watcher<'a> {
    async fn keep_watching(&self, namespace: &'a Namespace) {
        let mut last_failure = None;
        loop {
            let began = Instant::now();
            let failure = self.list_and_watch(namespace).await.err().map(|why| format!("{why:#}"));
            let is_new = failure != last_failure || began.elapsed() > RETRY_WATCH;
            if let Some(why) = failure.as_ref().filter(|_| is_new) {
                tracing::error!("cannot watch the pods of {}: {why}", namespace.name());
            }
            last_failure = failure;
            sleep_until(began + RETRY_WATCH).await;
        }
    }

    async fn list_and_watch(&self, namespace: &'a Namespace) -> anyhow::Result<()> {
        let api = PodApi::new(self.settings, namespace, self.vault)?;
        let (pods, mut version) = api.list().await?;
        self.pods.lock().await.replace(namespace, pods, version).await?;
        loop {
            let began = Instant::now();
            self.follow(namespace, api.watch(version).await?, &mut version).await?;
            // The server ends each watch in time. One that it ends at once is a failure.
            ensure!(began.elapsed() > RETRY_WATCH, "the API server ended the watch");
        }
    }

    /// The watch is open only while it waits, as changes that are not yet stored are not in force.
    async fn follow(
        &self,
        namespace: &'a Namespace,
        mut changes: PodChanges,
        version: &mut Version,
    ) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        loop {
            let (now, ready) = (Instant::now(), changes.next().now_or_never());
            let is_drained = ready.is_none();
            if !batch.is_empty()
                && (batch.len() == MAX_BATCH || !matches!(ready, Some(Ok(Some(_)))))
            {
                self.pods.lock().await.apply(namespace, std::mem::take(&mut batch)).await?;
                if is_drained {
                    self.sessions.caught_up(namespace, now);
                    continue;
                }
            }
            let change = match ready {
                Some(change) => change,
                None => {
                    let _open = self.sessions.open_watch(namespace);
                    changes.next().await
                }
            };
            let Some(change) = change? else { return Ok(()) };
            *version = change.version();
            batch.push(change);
        }
    }

    async fn keep_repairing(&self, is_draining: &IsDraining<'_>) {
        loop {
            sleep(REPAIR).await;
            // A node that is being replaced may have an older config than the others.
            if !is_draining() {
                // The store says elsewhere that it is down.
                let _ = self.pods.lock().await.repair().await;
            }
        }
    }
}
