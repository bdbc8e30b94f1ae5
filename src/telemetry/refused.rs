//! The hosts that sandboxes most often want and no rule grants, each with its reasons.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::sharded::Sharded;
use super::{Outcome, Record, SessionTelemetry, Subject};
use crate::domain::{Code, Origin, Segment, SessionId};
use crate::policy::{Facts, Intent, fix_for_config};

/// A thread that has counted this many hosts forgets the rarer half.
const MAX_HOSTS: usize = 512;
/// For one host. One more takes the place of the rarest.
const MAX_REASONS: usize = 8;
/// For one reason. The latest are kept.
const MAX_SESSIONS: usize = 8;
/// A request with a longer path, or with more found in its body, is not kept.
const MAX_KEPT_BYTES: usize = 1024;

#[derive(Debug, Clone)]
pub struct RefusedHost {
    pub profile: Arc<str>,
    pub origin: Origin,
    /// `None` where observe mode let the requests through.
    pub code: Option<Code>,
    pub count: u64,
    pub reasons: Vec<Reason>,
}

/// The refusals that one change to the config would end.
#[derive(Debug, Clone)]
pub struct Reason {
    /// That change. Observe mode gives none.
    pub fix: Option<String>,
    /// The first such request, without its query.
    pub intent: Option<Intent>,
    /// All that it lacked was a rule.
    pub is_unlisted: bool,
    pub count: u64,
    pub sessions: Vec<SessionId>,
}

type RefusedKey = (Arc<str>, Origin, Option<Code>);

#[derive(Default)]
pub struct RefusedHosts(Sharded<HashMap<(Option<Segment>, RefusedKey), RefusedHost>>);

impl RefusedHosts {
    pub fn count(&self, account: &SessionTelemetry, record: &Record<'_>) {
        let code = match (record.decision, record.refusal.map(|refusal| refusal.code)) {
            (Outcome::Observe, _) => None,
            (Outcome::Deny, code @ Some(Code::NotAllowed | Code::Denied)) => code,
            _ => return,
        };
        let origin = match record.subject {
            Subject::Request(facts) => facts.origin.clone(),
            Subject::Tunnel(to) | Subject::Handshake(to) => Origin::new(to.clone(), true),
            Subject::Postgres(facts) => Origin::new(facts.to.clone(), true),
            // The client goes on to connect, and that refusal counts.
            _ => return,
        };
        let Some(session) = &account.id else { return };
        let mut hosts = self.0.local();
        if hosts.len() >= MAX_HOSTS {
            let mut counts: Vec<u64> = hosts.values().map(|entry| entry.count).collect();
            let median = *counts.select_nth_unstable(MAX_HOSTS / 2).1;
            hosts.retain(|_, entry| entry.count > median);
        }
        let host = hosts
            .entry((account.pool.clone(), (account.profile.clone(), origin, code)))
            .or_insert_with_key(|(_, key)| {
                let (profile, origin, code) = key.clone();
                RefusedHost { profile, origin, code, count: 0, reasons: Vec::new() }
            });
        host.count += 1;
        let reason = host.reason_for(record);
        reason.count += 1;
        reason.add_session(session);
    }

    pub fn ranked(&self, pool: Option<&Segment>) -> Vec<RefusedHost> {
        let mut merged = HashMap::<RefusedKey, RefusedHost>::default();
        for hosts in self.0.each() {
            for ((_, key), entry) in
                hosts.iter().filter(|((of, _), _)| pool.is_none() || pool == of.as_ref())
            {
                let known = merged.entry(key.clone());
                known.and_modify(|host| host.add(entry)).or_insert_with(|| entry.clone());
            }
        }
        let mut ranked: Vec<_> = merged.into_values().collect();
        ranked.sort_by_key(|host| (Reverse(host.count), host.origin.authority()));
        ranked
    }

    /// A reason goes with its last session, and a host with its last reason.
    pub fn forget(&self, of: &RefusedHost, reason: &Reason, sessions: &[SessionId]) {
        for mut hosts in self.0.each() {
            hosts.retain(|_, host| {
                if (&host.profile, &host.origin, host.code) == (&of.profile, &of.origin, of.code) {
                    for it in host.reasons.iter_mut().filter(|it| it.fix == reason.fix) {
                        it.sessions.retain(|id| !sessions.contains(id));
                    }
                    host.reasons.retain(|it| !it.sessions.is_empty());
                }
                !host.reasons.is_empty()
            });
        }
    }
}

impl RefusedHost {
    fn reason_for(&mut self, record: &Record<'_>) -> &mut Reason {
        let fix = record.refusal.and_then(|refusal| refusal.fix.as_deref()).map(fix_for_config);
        let known = self.reasons.iter().position(|it| it.fix.as_deref() == fix);
        let place = known.unwrap_or_else(|| {
            if self.reasons.len() == MAX_REASONS {
                self.reasons.sort_by_key(|it| Reverse(it.count));
                self.reasons.pop();
            }
            let has_placeholder =
                matches!(record.subject, Subject::Request(it) if it.credential.placeholder.is_some());
            self.reasons.push(Reason {
                fix: fix.map(Into::into),
                intent: intent(record.subject),
                is_unlisted: record.rule.is_none() && !has_placeholder,
                count: 0,
                sessions: Vec::new(),
            });
            self.reasons.len() - 1
        });
        &mut self.reasons[place]
    }

    fn add(&mut self, other: &Self) {
        self.count += other.count;
        for reason in &other.reasons {
            match self.reasons.iter_mut().find(|it| it.fix == reason.fix) {
                Some(same) => {
                    same.count += reason.count;
                    reason.sessions.iter().for_each(|id| same.add_session(id));
                }
                None => self.reasons.push(reason.clone()),
            }
        }
    }
}

impl Reason {
    fn add_session(&mut self, id: &SessionId) {
        if !self.sessions.contains(id) {
            self.sessions.truncate(MAX_SESSIONS - 1);
            self.sessions.insert(0, id.clone());
        }
    }
}

fn intent(subject: Subject<'_>) -> Option<Intent> {
    let facts = match subject {
        Subject::Request(facts) => facts,
        Subject::Tunnel(to) | Subject::Handshake(to) => return Some(Intent::Tunnel(to.clone())),
        Subject::Postgres(facts) => return Some(Intent::Postgres(facts.clone().into())),
        _ => return None,
    };
    let mut room = [0; MAX_KEPT_BYTES];
    serde_json::to_writer(&mut room[..], &facts.inspections).ok()?;
    let path = Some(facts.target.path()).filter(|path| path.len() <= MAX_KEPT_BYTES)?;
    Some(Intent::Request(Arc::new(Facts { target: path.parse().ok()?, ..facts.clone() })))
}
