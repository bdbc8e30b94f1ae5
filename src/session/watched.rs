//! Sessions that follow containers and pods, which a watcher reports.
//!
//! A sandbox keeps one session for as long as it exists, so starting it again gives no new budget.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use foldhash::HashMap;
use futures_util::future::join_all;

use super::Sessions;
use super::manage::NewSession;
use super::snapshot::EffectiveLimits;
use crate::domain::{
    Actor, LabelSettings, ReportVersion, Segment, SessionFilter, SessionId, SessionRecord,
    SessionState, Time, sha256_hex,
};
use crate::store::{Page, StoreError, Withdrawal};

/// The label of a session that names its watcher.
const WATCHER_LABEL: &str = "postern.watcher";
const PAGE: usize = 1_000;
/// The store commits these together.
const STARTS_AT_ONCE: usize = 64;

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

    fn into_record(self, from: Reporter<'_>, network: &str) -> SessionRecord {
        let Self { id, addresses, settings: LabelSettings { profile, budget, pool }, mut labels } =
            self;
        labels.insert(WATCHER_LABEL.into(), from.watcher.to_string());
        let (id, sources) = (Some(id), addresses);
        let new = NewSession { id, profile, sources, labels, budget, pool, ..Default::default() };
        let record = new.into_record(network);
        SessionRecord {
            request_digest: sha256_hex(format!("{:?}", (&record.sources, &record.labels))),
            watcher: Some(from.watcher.clone()),
            report_version: from
                .version
                .map(|number| ReportVersion { number, at: record.created_at }),
            ..record
        }
    }
}

#[derive(Clone, Copy)]
pub struct Reporter<'a> {
    pub watcher: &'a Segment,
    /// How far it has come, if other nodes report the same sandboxes.
    pub version: Option<u64>,
}

/// Why each running sandbox that has no session has none.
pub type Refused = BTreeMap<SessionId, String>;

impl Sessions {
    /// `sandboxes` is all that the watcher has. Its other sessions end.
    pub async fn attach_all(
        &self,
        from: Reporter<'_>,
        sandboxes: Vec<WatchedSandbox>,
        actor: &Actor,
    ) -> Result<Refused, StoreError> {
        let reported = &mut *self.reported.lock().await;
        let listed = BTreeSet::from_iter(sandboxes.iter().map(|it| it.id.clone()));
        let mut known = match reported.get(from.watcher) {
            Some(earlier) => earlier.clone(),
            None => self.expired_of(from.watcher).await?,
        };
        known.extend(self.active_of(from.watcher));
        let gone = known.difference(&listed).map(|id| (from, id.clone())).collect();
        let sandboxes = sandboxes.into_iter().map(|it| (from, it)).collect();
        let refused = self.attach(sandboxes, gone, actor).await?;
        reported.insert(from.watcher.clone(), listed);
        Ok(refused)
    }

    /// Makes, resumes, moves, expires or ends their sessions. It is safe to repeat, on any node.
    pub async fn attach(
        &self,
        sandboxes: Vec<(Reporter<'_>, WatchedSandbox)>,
        gone: Vec<(Reporter<'_>, SessionId)>,
        actor: &Actor,
    ) -> Result<Refused, StoreError> {
        let mut withdrawn = Vec::from_iter(gone.into_iter().map(|(from, id)| Withdrawal {
            new: WatchedSandbox::stopped(id).into_record(from, &self.network),
            is_gone: true,
        }));
        let mut wanted = Vec::new();
        for (from, sandbox) in sandboxes {
            let new = sandbox.into_record(from, &self.network);
            let old = self.session(new.id.as_str()).map(|session| session.record());
            match old.filter(|old| old.has_same_watcher(&new)) {
                Some(old) if old.overrules(&new) => continue,
                Some(old) if old.request_digest != new.request_digest => {
                    withdrawn.push(Withdrawal { new: new.clone(), is_gone: false });
                }
                Some(_) if self.snapshot(new.id.as_str()).is_some() => continue,
                _ => {}
            }
            wanted.extend(Some(new).filter(|it| !it.sources.is_empty()));
        }
        // First, as one sandbox may now have the address that another had.
        if !withdrawn.is_empty() {
            self.store.withdraw(withdrawn, actor).await?;
            // At once, where `refresh` could wait.
            self.catch_up(u64::MAX).await?;
        }
        let mut refused = Refused::new();
        for wanted in wanted.chunks(STARTS_AT_ONCE) {
            let starts = Vec::from_iter(wanted.iter().map(|it| self.start_watched(it, actor)));
            for (record, outcome) in wanted.iter().zip(join_all(starts).await) {
                match outcome {
                    Err(StoreError::Conflict(why) | StoreError::Invalid(why)) => {
                        refused.insert(record.id.clone(), why);
                    }
                    other => other?,
                }
            }
        }
        Ok(refused)
    }

    pub fn active_of(&self, watcher: &Segment) -> Vec<SessionId> {
        let records = self.all().into_iter().map(|session| session.record());
        let own = records.filter(|it| it.watcher.as_ref() == Some(watcher));
        own.filter(|it| it.network == self.network).map(|it| it.id.clone()).collect()
    }

    async fn start_watched(&self, wanted: &SessionRecord, actor: &Actor) -> Result<(), StoreError> {
        let record = match self.store.session(&wanted.id).await? {
            Some(old) if old.record.overrules(wanted) => return Ok(()),
            Some(old) => self.resumed(old.record, wanted.clone())?,
            None => wanted.clone(),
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
        if !old.has_same_watcher(&new) {
            return conflict("is not this watcher's");
        }
        if old.state == SessionState::Ended {
            return conflict("was ended");
        }
        (new.created_at, new.capture) = (old.created_at, old.capture);
        // Only denials outlast its expiry.
        new.approvals.clone_from(&old.approvals);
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
}
