//! The hosts that sandboxes most often want and no rule grants.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::sharded::Sharded;
use super::{Outcome, Record, SessionTelemetry, Subject};
use crate::domain::{Code, Origin, Segment};
use crate::policy::Facts;

/// A thread that has counted this many hosts forgets the rarer half.
const MAX_HOSTS: usize = 512;
/// A request with a longer path is not kept.
const MAX_PATH: usize = 1024;

#[derive(Debug, Clone)]
pub struct RefusedHost {
    pub profile: Arc<str>,
    pub origin: Origin,
    /// `None` where observe mode let the requests through.
    pub code: Option<Code>,
    /// The advice that came with the latest refusal.
    pub fix: Option<String>,
    /// The latest request, without its query, if all that it lacked was a rule.
    pub unlisted: Option<Facts>,
    pub count: u64,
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
            Subject::Dns(_) | Subject::Unreadable => return,
        };
        let mut hosts = self.0.local();
        if hosts.len() >= MAX_HOSTS {
            let mut counts: Vec<u64> = hosts.values().map(|entry| entry.count).collect();
            let median = *counts.select_nth_unstable(MAX_HOSTS / 2).1;
            hosts.retain(|_, entry| entry.count > median);
        }
        let entry = hosts
            .entry((account.pool.clone(), (account.profile.clone(), origin, code)))
            .or_insert_with_key(|(_, key)| {
                let (profile, origin, code) = key.clone();
                RefusedHost { profile, origin, code, fix: None, unlisted: None, count: 0 }
            });
        entry.count += 1;
        entry.fix = record.refusal.and_then(|refusal| refusal.fix.clone());
        entry.unlisted = unlisted(record);
    }

    pub fn ranked(&self, pool: Option<&Segment>) -> Vec<RefusedHost> {
        let mut merged = HashMap::<RefusedKey, RefusedHost>::default();
        for hosts in self.0.each() {
            for ((_, key), entry) in
                hosts.iter().filter(|((of, _), _)| pool.is_none() || pool == of.as_ref())
            {
                let fresh = || RefusedHost { count: 0, ..entry.clone() };
                merged.entry(key.clone()).or_insert_with(fresh).count += entry.count;
            }
        }
        let mut ranked: Vec<_> = merged.into_values().collect();
        ranked.sort_by_key(|host| (Reverse(host.count), host.origin.authority()));
        ranked
    }
}

fn unlisted(record: &Record<'_>) -> Option<Facts> {
    let Subject::Request(facts) = record.subject else { return None };
    let path = facts.target.path();
    if record.rule.is_some() || facts.credential.placeholder.is_some() || path.len() > MAX_PATH {
        return None;
    }
    Some(Facts::new(facts.origin.clone(), facts.method.clone(), path.parse().ok()?))
}
