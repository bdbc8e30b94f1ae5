//! A question for a person: may this session do something that its policy does not allow?

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Actor, GrantId, Permission, Segment, SessionId, SessionRecord, SessionState, Time, Usd,
};

pub type ApprovalId = Segment;

/// The most approvals of one session that wait for a decision, and the most about one topic.
pub const MAX_PENDING: usize = 32;
const MAX_PENDING_ON_TOPIC: usize = 8;
/// A denial lasts for the session, so one that has had this many can ask no more.
const MAX_DENIED: usize = 128;
/// How long an approval waits for its decision, and a `once` for its request.
pub const PENDING_FOR: Duration = Duration::from_secs(24 * 3600);
pub const APPROVED_FOR: Duration = Duration::from_secs(3600);

/// Text that the sandbox chose is shortened, and has its unprintable characters escaped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: Segment,
    pub session: Segment,
    #[schema(required)]
    pub pool: Option<Segment>,
    pub profile: String,
    /// The session's.
    pub labels: BTreeMap<String, String>,
    pub kind: ApprovalKind,
    /// What will happen, in one line.
    pub summary: String,
    pub request: ApprovalRequest,
    /// For the kind `budget`.
    #[schema(required)]
    pub budget: Option<ApprovalBudget>,
    /// What the decision `session` adds to the session.
    pub grants: Vec<Permission>,
    /// The decisions that it takes.
    pub decisions: Vec<ApprovalDecision>,
    pub opened_at: Time,
    pub state: ApprovalState,
    #[schema(required)]
    pub decision: Option<ApprovalDecision>,
    #[schema(required)]
    pub decided_by: Option<Actor>,
    #[schema(required)]
    pub decided_at: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalKind {
    Host,
    Operation,
    Push,
    Repo,
    Tunnel,
    Budget,
}

/// What Postern parsed of the request. Its query, headers and body may hold secrets, and are left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ApprovalRequest {
    /// A tunnel has none.
    #[schema(required)]
    pub method: Option<String>,
    pub host: String,
    pub port: u16,
    #[schema(required)]
    pub path: Option<String>,
    /// As `service.operation`.
    #[schema(required)]
    pub operation: Option<String>,
    /// For git's own protocol.
    #[schema(required)]
    pub repo: Option<String>,
    pub refs: Vec<RefUpdate>,
    /// GraphQL's.
    pub mutations: Vec<String>,
    pub mcp_tools: Vec<String>,
    #[schema(required)]
    pub model: Option<String>,
    pub query_bytes: u64,
    /// Unknown for a push, and for a body of over 1 MiB.
    #[schema(required)]
    pub body_bytes: Option<u64>,
}

/// A git ref that the request would move.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RefUpdate {
    pub name: String,
    /// Object ids, which only a push gives. One of zeros means that there is no such ref.
    #[schema(required)]
    pub old: Option<String>,
    #[schema(required)]
    pub new: Option<String>,
}

/// As it stood when the approval was opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ApprovalBudget {
    pub budget_usd: Usd,
    pub spent_usd: Usd,
    /// The most that an approver can raise it to.
    #[schema(required)]
    pub max_budget_usd: Option<Usd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalDecision {
    Once,
    Session,
    Deny,
}

/// `approved` is a `once` that has not been `used` yet. `granted` is for the session. One that
/// has `expired` waited too long, or its session is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalState {
    Pending,
    Approved,
    Used,
    Granted,
    Denied,
    Expired,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ApprovalDecided {
    pub id: Segment,
    pub decision: ApprovalDecision,
    /// The session's new budget.
    #[schema(required)]
    pub budget_usd: Option<Usd>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ApprovalClosed {
    pub id: Segment,
}

impl ApprovalDecision {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Once => "once",
            Self::Session => "session",
            Self::Deny => "deny",
        }
    }
}

impl ApprovalState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Approved => "approved",
            Self::Used => "used",
            Self::Granted => "granted",
            Self::Denied => "denied",
            Self::Expired => "expired",
        }
    }
}

/// The digests by which a request finds its approval.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalKeys {
    /// Of all that `once` is bound to. Equal requests have the same.
    pub request: String,
    /// Of what the summary names, which is what a denial covers.
    pub topic: String,
    /// Of what `session` would grant. `None` if that is nothing.
    pub grants: Option<String>,
}

impl ApprovalKeys {
    const BUDGET: &str = "budget";

    /// A session has one question about its budget at a time.
    pub fn of_budget() -> Self {
        Self { request: Self::BUDGET.into(), topic: Self::BUDGET.into(), grants: None }
    }
}

/// An approval that is pending, approved or denied, as its session's record has it. So it reaches
/// every node with that record, and changes in one step with the session's grants.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveApproval {
    pub id: ApprovalId,
    pub keys: ApprovalKeys,
    pub state: ApprovalState,
    pub expires_at: Option<Time>,
    /// The grants of one use that a `once` made.
    pub grants: Vec<GrantId>,
}

/// Where a request stands among its session's approvals.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    Unasked,
    /// Its own, or another on its topic if that has too many.
    Pending(ApprovalId),
    Denied(ApprovalId),
    TooManyPending,
    TooManyDenied,
}

impl SessionRecord {
    pub fn standing(&self, keys: &ApprovalKeys) -> Standing {
        let all = |state| self.approvals.iter().filter(move |it| it.state == state);
        let (pending, denied) = (all(ApprovalState::Pending), all(ApprovalState::Denied));
        if let Some(denial) = denied.clone().find(|it| it.keys.topic == keys.topic) {
            return Standing::Denied(denial.id.clone());
        }
        let own = pending.clone().find(|it| it.keys.request == keys.request);
        let mut on_topic = pending.clone().filter(|it| it.keys.topic == keys.topic);
        match own.or_else(|| on_topic.nth(MAX_PENDING_ON_TOPIC - 1)) {
            Some(approval) => Standing::Pending(approval.id.clone()),
            None if denied.count() >= MAX_DENIED => Standing::TooManyDenied,
            None if pending.count() >= MAX_PENDING => Standing::TooManyPending,
            None => Standing::Unasked,
        }
    }

    /// The approval whose `once` made this grant.
    pub fn approval_of(&self, grant: &GrantId) -> Option<&ApprovalId> {
        self.approvals.iter().find(|it| it.grants.contains(grant)).map(|it| &it.id)
    }

    pub fn has_overdue_approval(&self, now: Time) -> bool {
        self.approvals.iter().any(|it| it.is_overdue(now))
    }

    /// Takes out the approvals that end as this record replaces `old`, and gives their last states.
    pub fn close_approvals(&mut self, old: &Self, now: Time) -> Vec<(ApprovalId, ApprovalState)> {
        let (is_over, mut closed) = (self.state != SessionState::Active, Vec::new());
        // A container can cause its own restart, and must not get to ask again that way.
        let may_restart = self.state == SessionState::Expired && self.watcher.is_some();
        for approval in std::mem::take(&mut self.approvals) {
            let grants = || self.grants.iter().filter(|it| approval.grants.contains(&it.id));
            let is_revoked = grants().count() < approval.grants.len();
            let is_moot = approval.keys.topic == ApprovalKeys::BUDGET && self.budget != old.budget;
            let state = match approval.state {
                ApprovalState::Denied if is_over && !may_restart => continue,
                ApprovalState::Denied => None,
                _ if grants().any(|grant| grant.used > 0) => Some(ApprovalState::Used),
                _ if is_over || is_revoked || is_moot || approval.is_overdue(now) => {
                    Some(ApprovalState::Expired)
                }
                _ => None,
            };
            let Some(state) = state else {
                self.approvals.push(approval);
                continue;
            };
            // One that was used stays, as its request may still be running.
            self.grants.retain(|grant| grant.used > 0 || !approval.grants.contains(&grant.id));
            closed.push((approval.id, state));
        }
        closed
    }
}

impl ActiveApproval {
    pub fn is_overdue(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }
}

/// Selects the approvals that match every field that is given.
#[derive(Debug, Clone, Default)]
pub struct ApprovalFilter {
    pub state: Option<ApprovalState>,
    pub session: Option<SessionId>,
    pub pool: Option<Segment>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(request: usize, topic: usize) -> ApprovalKeys {
        ApprovalKeys { request: request.to_string(), topic: topic.to_string(), grants: None }
    }

    fn add(record: &mut SessionRecord, keys: ApprovalKeys, state: ApprovalState) -> ApprovalId {
        let expires_at = (state != ApprovalState::Denied).then(|| record.created_at + PENDING_FOR);
        let id = Segment::random("a-");
        let approval = ActiveApproval { id: id.clone(), keys, state, expires_at, grants: vec![] };
        record.approvals.push(approval);
        id
    }

    #[test]
    fn one_topic_cannot_crowd_out_the_others() {
        let mut record = SessionRecord::plain("s");
        for number in 0..1000 {
            let keys = keys(number, number / 100);
            if record.standing(&keys) == Standing::Unasked {
                add(&mut record, keys, ApprovalState::Pending);
            }
        }
        let topics = Vec::from_iter(record.approvals.iter().map(|it| &*it.keys.topic));
        assert_eq!(topics, [["0"; 8], ["1"; 8], ["2"; 8], ["3"; 8]].concat());
        assert_eq!(record.standing(&keys(2, 0)), Standing::Pending(record.approvals[2].id.clone()));
        assert!(matches!(record.standing(&keys(99, 0)), Standing::Pending(_)));
        assert_eq!(record.standing(&keys(400, 4)), Standing::TooManyPending);
    }

    #[test]
    fn a_pending_approval_runs_out_and_a_denial_does_not() {
        let mut old = SessionRecord::plain("s");
        let pending = add(&mut old, keys(1, 1), ApprovalState::Pending);
        let denied = add(&mut old, keys(2, 2), ApprovalState::Denied);
        let (mut record, end) = (old.clone(), old.created_at + PENDING_FOR);
        assert_eq!(record.close_approvals(&old, old.created_at), []);
        assert!(record.has_overdue_approval(end));
        let expired = [(pending, ApprovalState::Expired)];
        assert_eq!(record.close_approvals(&old, end), expired);
        assert_eq!(record.standing(&keys(1, 1)), Standing::Unasked);
        assert_eq!(record.standing(&keys(3, 2)), Standing::Denied(denied));

        let mut ended = SessionRecord { state: SessionState::Ended, ..old.clone() };
        assert_eq!(ended.close_approvals(&old, old.created_at), expired);
        assert_eq!(ended.approvals, []);
    }
}
