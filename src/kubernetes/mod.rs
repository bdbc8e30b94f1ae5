//! Gives each labelled pod of the watched namespaces a session, for as long as it has its address.

mod api;
mod pod;
mod pods;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::domain::{KubernetesSettings, Namespace, Time};
use crate::session::Sessions;
use crate::vault::Vault;
use api::{PodApi, PodChange};
use pods::Pods;

const CHECK_CONFIG: Duration = Duration::from_millis(500);
const RETRY_PODS: Duration = Duration::from_secs(5);
/// The least time from one list of a namespace to the next. Pods are refused meanwhile, so it is short.
const RETRY_WATCH: Duration = Duration::from_secs(2);

/// Follows the config, and never returns.
pub async fn watch(sessions: &Sessions, vault: &Vault) {
    loop {
        let settings = sessions.config().config.kubernetes.clone();
        let changed = async {
            while sessions.config().config.kubernetes == settings {
                sleep(CHECK_CONFIG).await;
            }
        };
        match &settings {
            Some(settings) => tokio::select! {
                () = watch_all(sessions, vault, settings) => {}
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

async fn watch_all(sessions: &Sessions, vault: &Vault, settings: &KubernetesSettings) {
    sessions.expect_new_addresses();
    let pods = Mutex::new(Pods::new(sessions, settings));
    let watcher = Watcher { sessions, vault, settings, pods };
    let watches = settings.namespaces.keys().map(|namespace| watcher.keep_watching(namespace));
    tokio::join!(join_all(watches), watcher.retry_pods());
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
        let (api, asked_at) = (PodApi::new(self.settings, namespace, self.vault)?, Time::now());
        let (pods, version) = api.list().await?;
        self.pods.lock().await.replace(namespace, pods, asked_at).await?;
        let mut changes = api.watch(&version).await?;
        loop {
            // Closed while a change is stored, since a store that hangs would leave it out of force.
            let open = self.sessions.open_watch(namespace);
            let change = changes.next().await?;
            drop(open);
            match change {
                Some(PodChange::Updated(pod)) => {
                    self.pods.lock().await.update(namespace, &pod).await?
                }
                Some(PodChange::Deleted(pod)) => self.pods.lock().await.end(&pod).await?,
                None => return Ok(()),
            }
        }
    }

    async fn retry_pods(&self) {
        loop {
            sleep(RETRY_PODS).await;
            let ids = self.pods.lock().await.out_of_step();
            for id in ids {
                // The store says elsewhere that it is down.
                if self.pods.lock().await.attach(&id).await.is_err() {
                    break;
                }
            }
        }
    }
}
