//! Who may use the admin API, and for what.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Actor, Invalid, Segment, SessionRecord, Time, Vars, schema};

/// All that is known of a named token, but the token itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AdminToken {
    pub name: Segment,
    pub role: Role,
    #[serde(flatten)]
    pub scope: TokenScope,
    pub created_at: Time,
    pub created_by: Actor,
    #[schema(required)]
    pub expires_at: Option<Time>,
}

impl AdminToken {
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads, but no credential
    Viewer,
    /// Reads, and decides approvals
    Approver,
    /// Reads, and manages sessions, grants and pools
    Orchestrator,
    /// Does everything
    Admin,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Approver => "approver",
            Self::Orchestrator => "orchestrator",
            Self::Admin => "admin",
        }
    }
}

/// What a token is held to, within its role. The default holds it to nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenScope {
    /// The only pool that it sees.
    #[schema(required)]
    pub pool: Option<Segment>,
    /// The only profiles that its sessions may have. Null means any.
    #[schema(required)]
    pub profiles: Option<Vec<String>>,
    /// The `vars` that its sessions get. With any, or with a pool, they can have no others.
    #[schema(value_type = schema::Vars)]
    pub vars: Vars,
}

impl TokenScope {
    pub fn check_profile(&self, profile: &str) -> Result<(), Invalid> {
        match &self.profiles {
            Some(own) if !own.iter().any(|it| it == profile) => {
                Err(Invalid(format!("this token is held to the profiles: {}", own.join(", "))))
            }
            _ => Ok(()),
        }
    }

    /// A var that the caller could choose might name another tenant's secret.
    pub fn check_vars(&self, vars: &Vars) -> Result<(), Invalid> {
        let are_fixed = self.pool.is_some() || !self.vars.is_empty();
        match vars.iter().find(|(name, value)| self.vars.get(*name) != Some(value)) {
            Some((name, _)) if are_fixed => Err(Invalid(format!(
                "this token's `vars` are fixed, and it cannot choose {name:?}"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether `other` reaches nothing that this does not.
    pub fn check_covers(&self, other: &Self) -> Result<(), Invalid> {
        let wider =
            |field| Err(Invalid(format!("this token can only make one with its own `{field}`")));
        if self.pool.is_some() && other.pool != self.pool {
            return wider("pool");
        }
        if (self.pool.is_some() || !self.vars.is_empty()) && other.vars != self.vars {
            return wider("vars");
        }
        match &other.profiles {
            Some(profiles) => profiles.iter().try_for_each(|it| self.check_profile(it)),
            None if self.profiles.is_some() => wider("profiles"),
            None => Ok(()),
        }
    }

    /// Whether the token may act as this session, which someone else may have made.
    pub fn check_session(&self, record: &SessionRecord) -> Result<(), Invalid> {
        self.check_profile(&record.profile)?;
        self.check_vars(&record.vars)
    }
}
