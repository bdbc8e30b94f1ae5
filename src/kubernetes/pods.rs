//! The pods that this node knows of, and bringing their sessions in step with them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use foldhash::HashMap;

use super::api::PodChange;
use super::pod::{Pod, Version};
use crate::domain::{Actor, KubernetesSettings, Namespace, SessionId};
use crate::session::{Refused, Reporter, Sessions, StartingSandbox, WatchedSandbox};
use crate::store::StoreError;

/// Those of all watched namespaces, with or without a label, as any may take over an address.
pub struct Pods<'a> {
    sessions: &'a Sessions,
    settings: &'a KubernetesSettings,
    by_id: HashMap<SessionId, KnownPod<'a>>,
    by_address: HashMap<IpAddr, Vec<SessionId>>,
    /// How far each namespace has been read.
    versions: HashMap<&'a Namespace, u64>,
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
        let (by_id, by_address, versions) = Default::default();
        Self { sessions, settings, by_id, by_address, versions }
    }

    /// `pods` are all that the namespace had at that version.
    pub async fn replace(
        &mut self,
        namespace: &'a Namespace,
        pods: Vec<Pod>,
        Version(version): Version,
    ) -> anyhow::Result<()> {
        let mut gone = self.ids(|known| known.namespace == namespace);
        let mut touched = BTreeSet::new();
        for pod in pods.iter().filter(|pod| !pod.is_over()) {
            let id = pod.session_id()?;
            gone.remove(&id);
            touched.extend(self.insert(namespace, id, pod));
        }
        for id in &gone {
            touched.extend(self.remove(id).iter().flat_map(|it| self.at(&it.addresses)));
        }
        self.versions.insert(namespace, version);
        let own = self.ids(|known| known.namespace == namespace);
        self.store(&touched - &own, gone.into_iter().map(|id| (namespace, id)).collect()).await?;
        let sandboxes = own.iter().map(|id| self.sandbox(id)).collect();
        let refused = self.sessions.attach_all(self.reporter(namespace), sandboxes, &Actor::System);
        self.warn_of(refused.await?);
        Ok(())
    }

    pub async fn apply(
        &mut self,
        namespace: &'a Namespace,
        changes: Vec<PodChange>,
    ) -> anyhow::Result<()> {
        let (mut touched, mut gone) = (BTreeSet::new(), Vec::new());
        for change in changes {
            self.versions.insert(namespace, change.version().0);
            match change {
                PodChange::Updated(pod) if !pod.is_over() => {
                    touched.extend(self.insert(namespace, pod.session_id()?, &pod));
                    touched.insert(pod.session_id()?);
                }
                PodChange::Updated(pod) | PodChange::Deleted(pod) => {
                    if let Some(known) = self.remove(&pod.session_id()?) {
                        touched.extend(self.at(&known.addresses));
                        gone.push((namespace, pod.session_id()?));
                    }
                }
                PodChange::Bookmark(_) => {}
            }
        }
        Ok(self.store(touched, gone).await?)
    }

    /// Mends what a slower node has written, and tries again where a pool or profile was missing.
    pub async fn repair(&mut self) -> Result<(), StoreError> {
        let (sessions, mut gone) = (self.sessions, Vec::new());
        for namespace in self.versions.keys().copied().filter(|it| sessions.is_watching(it)) {
            let active = sessions.active_of(namespace.watcher()).into_iter();
            gone.extend(active.filter(|id| !self.by_id.contains_key(id)).map(|id| (namespace, id)));
        }
        self.store(self.ids(|known| sessions.is_watching(known.namespace)), gone).await
    }

    async fn store(
        &mut self,
        touched: BTreeSet<SessionId>,
        gone: Vec<(&'a Namespace, SessionId)>,
    ) -> Result<(), StoreError> {
        let (mut sandboxes, mut strangers) = (Vec::new(), Vec::new());
        for (id, known) in touched.iter().filter_map(|id| self.by_id.get_key_value(id)) {
            let from = self.reporter(known.namespace);
            sandboxes.push((from, self.sandbox(id)));
            // Another node may have left the address with a pod that this one does not know.
            for holder in known.addresses.iter().filter_map(|address| self.sessions.at(*address)) {
                let id = holder.session.record().id.clone();
                let namespace = holder.session.namespace.clone();
                let namespace = namespace.filter(|_| !self.by_id.contains_key(&id));
                strangers.extend(namespace.map(|it| (it, from.version, id)));
            }
        }
        for (namespace, version, id) in &strangers {
            let from = Reporter { watcher: namespace.watcher(), version: *version };
            sandboxes.push((from, WatchedSandbox::stopped(id.clone())));
        }
        let gone = gone.into_iter().map(|(namespace, id)| (self.reporter(namespace), id)).collect();
        let refused = self.sessions.attach(sandboxes, gone, &Actor::System).await?;
        self.warn_of(refused);
        Ok(())
    }

    fn reporter(&self, namespace: &'a Namespace) -> Reporter<'a> {
        Reporter { watcher: namespace.watcher(), version: self.versions.get(namespace).copied() }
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

    fn ids(&self, matches: impl Fn(&KnownPod<'_>) -> bool) -> BTreeSet<SessionId> {
        self.by_id.iter().filter(|(_, it)| matches(it)).map(|(id, _)| id.clone()).collect()
    }

    fn warn_of(&mut self, refused: Refused) {
        refused.into_iter().for_each(|(id, why)| self.warn(&id, why));
    }

    fn warn(&mut self, id: &SessionId, why: String) {
        if let Some(pod) = self.by_id.get_mut(id).filter(|it| it.problem.as_ref() != Some(&why)) {
            tracing::warn!("the pod {}/{} has no session: {why}", pod.namespace.name(), pod.name);
            pod.problem = Some(why);
        }
    }
}
