//! Sessions that follow containers and pods, which a watcher reports.
//!
//! A sandbox keeps one session for as long as it exists, so starting it again gives no new budget.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use foldhash::HashMap;

use super::Sessions;
use super::manage::{NewSession, digest};
use super::snapshot::EffectiveLimits;
use crate::domain::{
    Actor, LabelSettings, Segment, SessionFilter, SessionId, SessionRecord, SessionState, Time,
};
use crate::store::{Page, StoreError};

/// The label of a session that names its watcher.
const WATCHER_LABEL: &str = "postern.watcher";
const PAGE: usize = 1_000;

/// The ids that each watcher reported last. Only the store knows of expired sessions otherwise.
pub(super) type Reported = HashMap<Segment, BTreeSet<SessionId>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WatchedSandbox {
    /// No other sandbox ever has it.
    pub id: SessionId,
    /// It has none while it is stopped.
    pub addresses: Vec<IpAddr>,
    /// Read when the session is made, and again only when `labels` change.
    pub settings: LabelSettings,
    pub labels: BTreeMap<String, String>,
}

impl WatchedSandbox {
    pub fn stopped(id: SessionId) -> Self {
        let (addresses, settings, labels) = Default::default();
        Self { id, addresses, settings, labels }
    }

    fn into_record(self, watcher: &Segment, network: &str) -> SessionRecord {
        let Self { id, addresses, settings: LabelSettings { profile, budget, pool }, mut labels } =
            self;
        labels.insert(WATCHER_LABEL.into(), watcher.to_string());
        let (id, sources) = (Some(id), addresses);
        let new = NewSession { id, profile, sources, labels, budget, pool, ..Default::default() };
        let mut record = new.into_record(network);
        record.request_digest = digest(format!("{:?}", (&record.sources, &record.labels)).as_ref());
        SessionRecord { watcher: Some(watcher.clone()), ..record }
    }
}

impl Sessions {
    /// `sandboxes` is all that the watcher has. Its other sessions end, or only expire if they were
    /// made after `listed_at`. The result says why each running sandbox that has no session has none.
    pub async fn attach_all(
        &self,
        watcher: &Segment,
        mut sandboxes: Vec<WatchedSandbox>,
        listed_at: Time,
        actor: &Actor,
    ) -> Result<BTreeMap<SessionId, String>, StoreError> {
        let reported = &mut *self.reported.lock().await;
        let listed = BTreeSet::from_iter(sandboxes.iter().map(|it| it.id.clone()));
        let mut known = match reported.get(watcher) {
            Some(earlier) => earlier.clone(),
            None => self.expired_of(watcher).await?,
        };
        let active = self.all().into_iter().map(|session| session.record());
        known.extend(active.filter(|it| self.is_of(watcher, it)).map(|it| it.id.clone()));
        for gone in known.difference(&listed) {
            let record = self.store.session(gone).await?.map(|stored| stored.record);
            match record.filter(|it| self.is_of(watcher, it)) {
                Some(it) if it.created_at <= listed_at => drop(self.end(gone, actor).await?),
                Some(_) => sandboxes.push(WatchedSandbox::stopped(gone.clone())),
                None => {}
            }
        }
        reported.insert(watcher.clone(), sandboxes.iter().map(|it| it.id.clone()).collect());

        let wanted = sandboxes.into_iter().map(|it| it.into_record(watcher, &self.network));
        let wanted = Vec::from_iter(wanted);
        // First, as one sandbox may now have the address that another had.
        self.expire_changed(&wanted).await?;
        let mut refused = BTreeMap::new();
        for record in wanted {
            let id = record.id.clone();
            match self.start_watched(record, actor).await {
                Err(StoreError::Conflict(why) | StoreError::Invalid(why)) => {
                    refused.insert(id, why);
                }
                other => other?,
            }
        }
        Ok(refused)
    }

    /// Makes, resumes, moves or expires the sandbox's session. It is safe to repeat, on any node.
    pub async fn attach(
        &self,
        watcher: &Segment,
        sandbox: WatchedSandbox,
        actor: &Actor,
    ) -> Result<(), StoreError> {
        let wanted = sandbox.into_record(watcher, &self.network);
        self.expire_changed(std::slice::from_ref(&wanted)).await?;
        self.start_watched(wanted, actor).await
    }

    async fn expire_changed(&self, wanted: &[SessionRecord]) -> Result<(), StoreError> {
        let has_changed = |wanted: &&SessionRecord| {
            self.session(wanted.id.as_str()).map(|session| session.record()).is_some_and(|now| {
                has_same_watcher(&now, wanted) && now.request_digest != wanted.request_digest
            })
        };
        let changed =
            wanted.iter().filter(has_changed).map(|it| (it.id.clone(), it.request_digest.clone()));
        let changed = Vec::from_iter(changed);
        if changed.is_empty() {
            return Ok(());
        }
        self.store.expire_unless_made_as(changed).await?;
        // At once, where `refresh` could wait.
        self.catch_up(u64::MAX).await
    }

    async fn start_watched(&self, wanted: SessionRecord, actor: &Actor) -> Result<(), StoreError> {
        let is_in_force = self.snapshot(wanted.id.as_str()).is_some_and(|now| {
            has_same_watcher(&now.record, &wanted)
                && now.record.request_digest == wanted.request_digest
        });
        if wanted.sources.is_empty() || is_in_force {
            return Ok(());
        }
        let record = match self.store.session(&wanted.id).await? {
            Some(old) => self.resumed(old.record, wanted)?,
            None => wanted,
        };
        self.start(record, Vec::new(), actor, false).await.map(drop)
    }

    /// A sandbox can cause its own restart, which must not undo what an operator has changed.
    fn resumed(
        &self,
        old: SessionRecord,
        mut new: SessionRecord,
    ) -> Result<SessionRecord, StoreError> {
        let conflict = |why| Err(StoreError::Conflict(format!("session {} {why}", old.id)));
        if !has_same_watcher(&old, &new) {
            return conflict("is not this watcher's");
        }
        if old.state == SessionState::Ended {
            return conflict("was ended");
        }
        new.created_at = old.created_at;
        let policy = self.policy();
        let most = policy.profile(&old.profile).and_then(|profile| profile.max_budget);
        if new.labels == old.labels {
            new.profile.clone_from(&old.profile);
            new.budget = old.budget.map(|budget| budget.min(most.unwrap_or(budget)));
        }
        let limits = EffectiveLimits::of(&new, policy.profile(&new.profile).map(|it| &**it));
        if limits.deadline.is_some_and(|end| end <= Time::now()) {
            return conflict("is past its profile's `max_lifetime`");
        }
        Ok(new)
    }

    async fn expired_of(&self, watcher: &Segment) -> Result<BTreeSet<SessionId>, StoreError> {
        let filter = SessionFilter {
            labels: [(WATCHER_LABEL.into(), watcher.to_string())].into(),
            state: Some(SessionState::Expired),
            ..SessionFilter::default()
        };
        let (mut ids, mut after) = (BTreeSet::new(), None);
        loop {
            let page = Page { after, limit: PAGE, ..Page::default() };
            let found = self.store.sessions(filter.clone(), page).await?;
            after = found.get(PAGE - 1).map(|last| last.record.id.clone());
            ids.extend(found.into_iter().map(|stored| stored.record.id));
            if after.is_none() {
                return Ok(ids);
            }
        }
    }

    fn is_of(&self, watcher: &Segment, record: &SessionRecord) -> bool {
        record.watcher.as_ref() == Some(watcher) && record.network == self.network
    }
}

fn has_same_watcher(a: &SessionRecord, b: &SessionRecord) -> bool {
    (&a.watcher, &a.network) == (&b.watcher, &b.network)
}
