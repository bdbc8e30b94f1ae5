//! Events: what happened to sessions, pools and the policy, and who did it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    AdminToken, Approval, ApprovalClosed, ApprovalDecided, GrantView, LoginLoss, LoginName, Period,
    Segment, SessionId, SessionRecord, Time, Usd, VarValue,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Counts from 1 with no gaps, in one order for the whole fleet.
    pub id: u64,
    pub time: Time,
    pub actor: Actor,
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(flatten)]
    pub change: Change,
}

/// Who did something.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Actor {
    /// A token of the admin API.
    Token { name: String },
    /// A user of the machine, with a command on the store of `postern run`.
    User { name: String },
    /// The sandbox of the event's session.
    Session,
    /// Postern itself.
    System,
    /// Someone with no valid token.
    Anonymous,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token { name } => write!(f, "token {name}"),
            Self::User { name } => write!(f, "user {name}"),
            Self::Session => f.write_str("session"),
            Self::System => f.write_str("system"),
            Self::Anonymous => f.write_str("anonymous"),
        }
    }
}

/// What an event is about. A token that is held to a pool sees only the events of that pool.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub session: Option<SessionId>,
    pub pool: Option<Segment>,
}

impl Subject {
    pub fn session(record: &SessionRecord) -> Self {
        Self { session: Some(record.id.clone()), pool: record.pool.clone() }
    }

    pub fn pool(name: &Segment) -> Self {
        Self { session: None, pool: Some(name.clone()) }
    }
}

/// An event's `type` and `data`. No payload may hold a secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", content = "data")]
pub enum Change {
    #[serde(rename = "session.created")]
    SessionCreated(SessionSettings),
    #[serde(rename = "session.resumed")]
    SessionResumed(SessionSettings),
    #[serde(rename = "session.changed")]
    SessionChanged { old: Box<SessionSettings>, new: Box<SessionSettings> },
    #[serde(rename = "session.ended")]
    SessionEnded { cost_usd: Usd },
    #[serde(rename = "session.expired")]
    SessionExpired { cost_usd: Usd },
    #[serde(rename = "session.credentials_read")]
    CredentialsRead {},
    #[serde(rename = "session.capture_read")]
    CaptureRead {},
    #[serde(rename = "session.token_rotated")]
    TokenRotated { old_token_until: Time },
    #[serde(rename = "session.secrets_changed")]
    SecretsChanged { set: Vec<Segment>, removed: Vec<Segment> },
    #[serde(rename = "session.host_refused")]
    HostRefused(HostRefusal),
    #[serde(rename = "grant.added")]
    GrantAdded(GrantView),
    #[serde(rename = "grant.revoked")]
    GrantRevoked(GrantView),
    #[serde(rename = "pool.created")]
    PoolCreated(PoolSettings),
    #[serde(rename = "pool.changed")]
    PoolChanged { old: PoolSettings, new: PoolSettings },
    #[serde(rename = "pool.deleted")]
    PoolDeleted {
        budget_usd: Usd,
        #[schema(required)]
        period: Option<Period>,
        spent_usd: Usd,
    },
    #[serde(rename = "budget.threshold")]
    BudgetThreshold { scope: BudgetScope, percent: u8, budget_usd: Usd, spent_usd: Usd },
    #[serde(rename = "policy.changed")]
    PolicyChanged { trigger: ReloadTrigger, node: String, old: String, new: String },
    #[serde(rename = "admin.login_failed")]
    LoginFailed {
        #[schema(required, value_type = Option<String>)]
        address: Option<IpAddr>,
        count: u64,
    },
    #[serde(rename = "approval.opened")]
    ApprovalOpened(Box<Approval>),
    #[serde(rename = "approval.decided")]
    ApprovalDecided(ApprovalDecided),
    #[serde(rename = "approval.used")]
    ApprovalUsed(ApprovalClosed),
    #[serde(rename = "approval.expired")]
    ApprovalExpired(ApprovalClosed),
    #[serde(rename = "login.created")]
    LoginCreated(LoginName),
    #[serde(rename = "login.removed")]
    LoginRemoved(LoginName),
    #[serde(rename = "login.lost")]
    LoginLost { service: Segment, account: VarValue, reason: LoginLoss },
    #[serde(rename = "token.created")]
    TokenCreated(AdminToken),
    #[serde(rename = "token.revoked")]
    TokenRevoked(AdminToken),
}

/// What was asked for a session. Where a value is absent, its profile's applies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SessionSettings {
    pub profile: String,
    #[schema(required)]
    pub budget_usd: Option<Usd>,
    pub labels: BTreeMap<String, String>,
    pub vars: BTreeMap<String, String>,
    #[schema(value_type = Vec<String>)]
    pub sources: Vec<IpAddr>,
    #[schema(required)]
    pub services: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub capture: bool,
}

impl From<&SessionRecord> for SessionSettings {
    fn from(record: &SessionRecord) -> Self {
        Self {
            profile: record.profile.clone(),
            budget_usd: record.budget,
            labels: record.labels.clone(),
            vars: record.vars.iter().map(|(name, it)| (name.clone(), it.to_string())).collect(),
            sources: record.sources.clone(),
            services: record.services.clone(),
            capture: record.capture,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PoolSettings {
    pub budget_usd: Usd,
    #[schema(required)]
    pub period: Option<Period>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BudgetScope {
    Session,
    Pool,
}

/// The first request to a host that the policy refused a session.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostRefusal {
    pub host: String,
    pub port: u16,
    /// `not_allowed`, `denied` or `private_address`.
    pub code: String,
}

/// What made a node read its config.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReloadTrigger {
    Api,
    Signal,
    File,
    Start,
}
