//! A permission that was added to one session.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Actor, Invalid, Segment, SessionRecord, Time};

/// The most that a session has in force. As many again are kept once they are used up.
pub const MAX_GRANTS: usize = 256;

pub type GrantId = Segment;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: GrantId,
    #[serde(flatten)]
    pub permission: Permission,
    pub under: Basis,
    /// An audit line leaves this out, with the other fields that no decision depends on.
    #[serde(default)]
    pub created_at: Time,
    #[serde(default = "unknown")]
    pub created_by: Actor,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// How many requests it may let through.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uses: Option<u32>,
    /// Counted only if there are `uses`.
    #[serde(default)]
    pub used: u32,
    /// Of the one request that it was approved for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

fn unknown() -> Actor {
    Actor::System
}

/// As it was typed: one entry of a profile's `allow`, `services`, `git.repos` or `git.push`.
/// Only an approval adds to `mcp_tools` or `tunnel`.
#[derive(
    Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    Allow(String),
    Service(String),
    Repo(String),
    Push(String),
    McpTool(String),
    Tunnel(String),
}

/// The ceiling that a request must match, as well as the grant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// The profile's `grantable`.
    Grantable,
    /// The profile's `ask`.
    Ask,
    /// None: the owner of a `postern run` made the grant.
    Owner,
}

impl Grant {
    /// One that lasts as long as its session.
    pub fn new(permission: Permission, under: Basis, created_by: &Actor) -> Self {
        Self {
            id: Segment::random("g-"),
            permission,
            under,
            created_at: Time::now(),
            created_by: created_by.clone(),
            expires_at: None,
            uses: None,
            used: 0,
            digest: None,
        }
    }

    pub fn uses_left(&self) -> Option<u32> {
        self.uses.map(|uses| uses.saturating_sub(self.used))
    }

    /// Whether it serves any request, any number of times.
    pub fn is_standing(&self) -> bool {
        self.uses.is_none() && self.digest.is_none()
    }

    pub fn is_used_up(&self) -> bool {
        self.uses_left() == Some(0)
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }
}

impl Permission {
    /// Its field in the API, and its flag.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Allow(_) => "allow",
            Self::Service(_) => "service",
            Self::Repo(_) => "repo",
            Self::Push(_) => "push",
            Self::McpTool(_) => "mcp_tool",
            Self::Tunnel(_) => "tunnel",
        }
    }

    pub fn text(&self) -> &str {
        let (Self::Allow(text)
        | Self::Service(text)
        | Self::Repo(text)
        | Self::Push(text)
        | Self::McpTool(text)
        | Self::Tunnel(text)) = self;
        text
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.key(), self.text())
    }
}

impl Basis {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Grantable => "grantable",
            Self::Ask => "ask",
            Self::Owner => "owner",
        }
    }
}

impl SessionRecord {
    /// Also forgets the grants that have expired. The latest that are used up stay, as the requests
    /// that took their uses may still be open.
    pub fn add_grant(&mut self, grant: Grant, now: Time) -> Result<(), Invalid> {
        self.grants.retain(|old| !old.has_expired(now));
        let used_up = self.grants.iter().filter(|old| old.is_used_up()).count();
        if self.grants.len() - used_up >= MAX_GRANTS {
            return Err(Invalid(format!(
                "a session has at most {MAX_GRANTS} grants in force: revoke one first"
            )));
        }
        let mut surplus = 0..used_up.saturating_sub(MAX_GRANTS);
        self.grants.retain(|old| !old.is_used_up() || surplus.next().is_none());
        self.grants.push(Arc::new(grant));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_holds_a_bounded_number_of_grants() {
        let (mut record, now) = (SessionRecord::plain("s"), Time::now());
        let grant =
            || Grant::new(Permission::Allow("a.test".into()), Basis::Grantable, &Actor::System);
        for _ in 0..3 * MAX_GRANTS {
            record.add_grant(Grant { uses: Some(1), used: 1, ..grant() }, now).unwrap();
            record.add_grant(Grant { expires_at: Some(now), ..grant() }, now).unwrap();
        }
        for _ in 0..MAX_GRANTS {
            record.add_grant(grant(), now).unwrap();
        }
        assert!(record.add_grant(grant(), now).unwrap_err().0.contains("at most 256"));
        assert_eq!(record.grants.len(), 2 * MAX_GRANTS);
    }
}
