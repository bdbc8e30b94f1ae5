//! What each role may do.

use super::Problem;
use super::caller::Caller;
use crate::domain::Role::{self, Admin, Approver, Orchestrator, Viewer};

/// What a route needs. Where a token that is held to a pool may call it, the handler keeps to
/// that pool.
#[derive(Debug, Clone, Copy)]
pub enum Permission {
    Read,
    /// Figures that add up all pools.
    ReadNode,
    ReadCaptures,
    Approve,
    /// Sessions, their credentials and their grants.
    Manage,
    /// Pools, and what all of them share: logins and watchers.
    ManagePools,
    ManageTokens,
    ManageNode,
}

impl Permission {
    pub fn roles(self) -> &'static [Role] {
        match self {
            Self::Read | Self::ReadNode => &[Viewer, Approver, Orchestrator, Admin],
            Self::Approve => &[Approver, Admin],
            Self::Manage | Self::ManagePools => &[Orchestrator, Admin],
            Self::ReadCaptures | Self::ManageTokens | Self::ManageNode => &[Admin],
        }
    }

    fn spans_pools(self) -> bool {
        match self {
            Self::Read | Self::ReadCaptures | Self::Approve | Self::Manage | Self::ManageTokens => {
                false
            }
            Self::ReadNode | Self::ManagePools | Self::ManageNode => true,
        }
    }

    pub fn check(self, caller: &Caller) -> Result<(), Problem> {
        let has_role = self.roles().contains(&caller.role);
        if has_role && !(self.spans_pools() && caller.pool().is_some()) {
            return Ok(());
        }
        let message = format!("this needs {}", self.describe());
        Err(match caller.role {
            Viewer if !has_role => Problem::read_only(message),
            _ => Problem::forbidden(message),
        })
    }

    pub fn describe(self) -> String {
        let roles: Vec<_> = self.roles().iter().map(|role| role.as_str()).collect();
        let role = match self.roles() {
            [Viewer, ..] => "any role".to_owned(),
            _ => format!("the role {}", roles.join(" or ")),
        };
        let unheld = if self.spans_pools() { " that is not held to a pool" } else { "" };
        format!("a token of {role}{unheld}")
    }
}
