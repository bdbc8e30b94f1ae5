//! The pods that this node knows of, and bringing their sessions in step with them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use foldhash::HashMap;

use super::pod::Pod;
use crate::domain::{Actor, KubernetesSettings, Namespace, SessionId, Time};
use crate::session::{Sessions, StartingSandbox, WatchedSandbox};
use crate::store::StoreError;

/// Another node's clock may be this far behind, and must not get a new pod's session ended.
const CLOCK_SKEW_MILLIS: i64 = 60_000;

/// Those of all watched namespaces, with or without a label, as any may take over an address.
pub struct Pods<'a> {
    sessions: &'a Sessions,
    settings: &'a KubernetesSettings,
    by_id: HashMap<SessionId, KnownPod<'a>>,
    by_address: HashMap<IpAddr, Vec<SessionId>>,
}

struct KnownPod<'a> {
    namespace: &'a Namespace,
    name: String,
    addresses: Vec<IpAddr>,
    sandbox: Option<WatchedSandbox>,
    /// What the log last said of why it has no session.
    problem: Option<String>,
    _starting: Option<StartingSandbox<'a>>,
}

impl<'a> Pods<'a> {
    pub fn new(sessions: &'a Sessions, settings: &'a KubernetesSettings) -> Self {
        Self { sessions, settings, by_id: HashMap::default(), by_address: HashMap::default() }
    }

    /// `pods` are all that the namespace had at some moment after `asked_at`.
    pub async fn replace(
        &mut self,
        namespace: &'a Namespace,
        pods: Vec<Pod>,
        asked_at: Time,
    ) -> anyhow::Result<()> {
        let mut gone = self.ids(|_, known| known.namespace == namespace);
        let mut neighbours = BTreeSet::new();
        for pod in pods.iter().filter(|pod| !pod.is_over()) {
            let id = pod.session_id()?;
            gone.remove(&id);
            neighbours.extend(self.insert(namespace, id, pod));
        }
        for id in gone {
            neighbours.extend(self.remove(&id).iter().flat_map(|it| self.at(&it.addresses)));
        }
        let own = self.ids(|_, known| known.namespace == namespace);
        for id in neighbours.difference(&own) {
            self.attach(id).await?;
        }
        let sandboxes = own.iter().map(|id| self.sandbox(id)).collect();
        let (watcher, listed_at) =
            (namespace.watcher(), Time::from_millis(asked_at.millis() - CLOCK_SKEW_MILLIS));
        let refused = self.sessions.attach_all(watcher, sandboxes, listed_at, &Actor::System);
        for (id, why) in refused.await? {
            self.warn(&id, why);
        }
        Ok(())
    }

    pub async fn update(&mut self, namespace: &'a Namespace, pod: &Pod) -> anyhow::Result<()> {
        if pod.is_over() {
            return self.end(pod).await;
        }
        let id = pod.session_id()?;
        for id in self.insert(namespace, id.clone(), pod).iter().chain([&id]) {
            self.attach(id).await?;
        }
        Ok(())
    }

    pub async fn end(&mut self, pod: &Pod) -> anyhow::Result<()> {
        let id = pod.session_id()?;
        let Some(known) = self.remove(&id) else { return Ok(()) };
        if known.sandbox.is_some() || self.sessions.snapshot(id.as_str()).is_some() {
            match self.sessions.end(&id, &Actor::System).await {
                Ok(_) | Err(StoreError::NotFound) => {}
                Err(error) => return Err(error.into()),
            }
        }
        for id in self.at(&known.addresses) {
            self.attach(&id).await?;
        }
        Ok(())
    }

    /// Those that have a session and should not, or the reverse. A missing pool may exist by now.
    pub fn out_of_step(&self) -> BTreeSet<SessionId> {
        self.ids(|id, known| {
            let is_wanted = known.sandbox.as_ref().is_some_and(|it| !it.addresses.is_empty());
            self.sessions.is_watching(known.namespace)
                && is_wanted != self.sessions.snapshot(id.as_str()).is_some()
        })
    }

    pub async fn attach(&mut self, id: &SessionId) -> Result<(), StoreError> {
        let Some(known) = self.by_id.get(id) else { return Ok(()) };
        // Nothing else takes an address back from a namespace that has left the config.
        for holder in known.addresses.iter().filter_map(|address| self.sessions.at(*address)) {
            let namespace = holder.session.namespace.as_ref();
            if let Some(other) = namespace.filter(|it| !self.settings.namespaces.contains_key(it)) {
                let stopped = WatchedSandbox::stopped(holder.session.record().id.clone());
                self.sessions.attach(other.watcher(), stopped, &Actor::System).await?;
            }
        }
        let watcher = known.namespace.watcher();
        match self.sessions.attach(watcher, self.sandbox(id), &Actor::System).await {
            Err(StoreError::Conflict(why) | StoreError::Invalid(why)) => self.warn(id, why),
            other => other?,
        }
        Ok(())
    }

    /// It counts as stopped while another pod reports its address: one of the two is out of date.
    fn sandbox(&self, id: &SessionId) -> WatchedSandbox {
        let sandbox = self.by_id.get(id).and_then(|known| known.sandbox.clone());
        let is_alone = |it: &WatchedSandbox| self.at(&it.addresses).iter().all(|at| at == id);
        sandbox.filter(is_alone).unwrap_or_else(|| WatchedSandbox::stopped(id.clone()))
    }

    /// Gives the other pods at its old and new addresses.
    fn insert(&mut self, namespace: &'a Namespace, id: SessionId, pod: &Pod) -> Vec<SessionId> {
        let (mut touched, problem) =
            self.remove(&id).map(|old| (old.addresses, old.problem)).unwrap_or_default();
        let addresses = pod.addresses();
        touched.extend(&addresses);
        let neighbours = self.at(&touched);
        for address in &addresses {
            self.by_address.entry(*address).or_default().push(id.clone());
        }
        let rules = &self.settings.namespaces[namespace];
        let read = pod.sandbox(namespace, rules, &self.settings.label_prefix);
        let sandbox = read.clone().unwrap_or_default();
        let _starting =
            (sandbox.is_some() && pod.is_starting()).then(|| self.sessions.expect_sandbox());
        let name = pod.name().to_owned();
        let known = KnownPod { namespace, name, addresses, sandbox, problem, _starting };
        self.by_id.insert(id.clone(), known);
        if let Err(why) = read {
            self.warn(&id, why.0);
        }
        neighbours
    }

    fn remove(&mut self, id: &SessionId) -> Option<KnownPod<'a>> {
        let known = self.by_id.remove(id)?;
        for address in &known.addresses {
            let mut others = self.by_address.remove(address).unwrap_or_default();
            others.retain(|other| other != id);
            self.by_address.extend((!others.is_empty()).then_some((*address, others)));
        }
        Some(known)
    }

    fn at(&self, addresses: &[IpAddr]) -> Vec<SessionId> {
        addresses.iter().filter_map(|it| self.by_address.get(it)).flatten().cloned().collect()
    }

    fn ids(&self, matches: impl Fn(&SessionId, &KnownPod<'_>) -> bool) -> BTreeSet<SessionId> {
        self.by_id.iter().filter(|(id, it)| matches(id, it)).map(|(id, _)| id.clone()).collect()
    }

    fn warn(&mut self, id: &SessionId, why: String) {
        if let Some(pod) = self.by_id.get_mut(id).filter(|it| it.problem.as_ref() != Some(&why)) {
            tracing::warn!("the pod {}/{} has no session: {why}", pod.namespace.name(), pod.name);
            pod.problem = Some(why);
        }
    }
}
