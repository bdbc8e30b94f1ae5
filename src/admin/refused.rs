//! What this node refuses most, and what would allow it.

use std::cmp::Reverse;

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::caller::Caller;
use super::{Admin, Api};
use crate::config::list_allowing;
use crate::domain::{Code, Segment, Vars};
use crate::policy::{Action, Intent, Permissions, Verdict, site_in_rule, suggest_rule};
use crate::telemetry::{self, Reason};

const ROWS: usize = 50;

#[derive(Serialize, ToSchema)]
pub struct RefusedHosts {
    hosts: Vec<RefusedHost>,
}

#[derive(Serialize, ToSchema)]
pub struct RefusedHost {
    host: String,
    profile: String,
    count: u64,
    /// The requests went through, but only because the profile is in `observe` mode.
    observed: bool,
    /// The built-in list, or else the narrowest `allow` entry, that would let them through.
    #[schema(required)]
    allow: Option<String>,
    /// Advice, for where no entry would.
    #[schema(required)]
    fix: Option<String>,
    /// The latest that were refused, and still would be.
    sessions: Vec<Segment>,
}

/// List the 50 hosts that this node has refused most
///
/// A host has a row for each change that it needs. A row goes once its request would pass.
/// A token that is held to a pool gets those of its pool.
#[utoipa::path(get, path = "/v1/refused", operation_id = "listRefusedHosts",
    responses((status = 200, body = RefusedHosts)))]
pub(super) async fn list(api: Api, caller: Caller) -> Json<RefusedHosts> {
    // After a change of the config, there may be thousands of requests to decide again.
    let rows = tokio::task::spawn_blocking(move || rows(&api, caller.pool()));
    Json(RefusedHosts { hosts: rows.await.unwrap_or_default() })
}

fn rows(api: &Admin, pool: Option<&Segment>) -> Vec<RefusedHost> {
    let mut hosts = Vec::new();
    for host in api.proxy.telemetry.refused_hosts(pool) {
        let mut rows = Vec::<RefusedHost>::new();
        for row in host.reasons.iter().filter_map(|reason| api.describe_refusal(&host, reason)) {
            // One list covers many paths.
            match rows.iter_mut().find(|it| it.allow.is_some() && it.allow == row.allow) {
                Some(same) => {
                    same.count += row.count;
                    let new = row.sessions.into_iter().filter(|id| !same.sessions.contains(id));
                    let new = Vec::from_iter(new);
                    same.sessions.extend(new);
                }
                None => rows.push(row),
            }
        }
        rows.sort_by_key(|row| Reverse(row.count));
        hosts.extend(rows);
        if hosts.len() >= ROWS {
            break;
        }
    }
    hosts.truncate(ROWS);
    hosts
}

impl Admin {
    /// `None` if it is fixed for all its sessions.
    fn describe_refusal(
        &self,
        host: &telemetry::RefusedHost,
        reason: &Reason,
    ) -> Option<RefusedHost> {
        let is_fixed = |id: &Segment| {
            reason.intent.as_ref().is_some_and(|intent| self.would_pass(&host.profile, id, intent))
        };
        let (fixed, sessions): (Vec<_>, _) = reason.sessions.iter().cloned().partition(is_fixed);
        if !fixed.is_empty() {
            self.proxy.telemetry.forget_refusal(host, reason, &fixed);
        }
        if sessions.is_empty() {
            return None;
        }
        let policy = self.proxy.sessions.config().config.policy.clone();
        let is_denied = host.code == Some(Code::Denied);
        let allow = match &reason.intent {
            Some(Intent::Request(facts)) if reason.is_unlisted && !is_denied => {
                // A service's host calls for a grant of its operations, which the refusal has worded.
                let of_service = policy.services_at(&host.origin.host).next().is_some();
                let list = list_allowing(facts).map(str::to_owned);
                list.or_else(|| (!of_service).then(|| suggest_rule(facts)))
            }
            _ => None,
        };
        let denied = || "Nothing, while a deny rule covers it".to_owned();
        Some(RefusedHost {
            host: site_in_rule(&host.origin),
            profile: host.profile.to_string(),
            count: reason.count,
            observed: host.code.is_none(),
            allow,
            fix: reason.fix.clone().or_else(|| is_denied.then(denied)),
            sessions,
        })
    }

    /// For a session that is over, whether it would pass for a new one with the same profile.
    fn would_pass(&self, profile: &str, id: &Segment, intent: &Intent) -> bool {
        let verdict = match self.proxy.sessions.snapshot(id.as_str()) {
            Some(snapshot) => snapshot.permissions.evaluate(intent, false),
            None => {
                let policy = self.proxy.sessions.config().config.policy.clone();
                let Some(profile) = policy.profile(profile) else { return true };
                Permissions::new(&policy, profile, id, &Vars::default()).evaluate(intent, false)
            }
        };
        match verdict {
            Verdict::Decided(it) => !matches!(it.action, Action::Refuse(_) | Action::Observe),
            // It now gets further than it did: nothing had asked for its body then.
            Verdict::Inspect(inspection) => {
                !matches!(intent, Intent::Request(it) if it.rejected_by == Some(inspection.inspector()))
            }
        }
    }
}
