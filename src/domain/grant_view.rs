//! A grant as the API and events show it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Actor, Basis, Grant, GrantId, Permission, Segment, Time};

/// One permission that was added to a session. It has one of the fields that name a permission.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Grant)]
pub struct GrantView {
    #[schema(value_type = Segment)]
    pub id: GrantId,
    #[serde(flatten)]
    #[schema(value_type = PermissionFields, inline)]
    pub permission: Permission,
    pub under: Basis,
    pub created_at: Time,
    pub created_by: Actor,
    #[schema(required)]
    pub expires_at: Option<Time>,
    #[schema(required)]
    pub uses: Option<u32>,
    #[schema(required)]
    pub uses_left: Option<u32>,
}

/// Stands in for [`Permission`], so that a generated client has one type for every grant.
struct PermissionFields;

super::schema::schemas! {
    PermissionFields => {
        "type": "object",
        "properties": serde_json::Value::from_iter(
            ["allow", "service", "repo", "push", "mcp_tool", "tunnel"]
                .map(|key| (key, serde_json::json!({ "type": "string" }))),
        ),
    }
}

impl From<&Grant> for GrantView {
    fn from(grant: &Grant) -> Self {
        let uses_left = grant.uses_left();
        let Grant { id, permission, under, created_at, created_by, expires_at, uses, .. } =
            grant.clone();
        Self { id, permission, under, created_at, created_by, expires_at, uses, uses_left }
    }
}

impl Permission {
    /// Those that the four fields of a call name, or the four flags of a command.
    pub fn of_each<Texts: IntoIterator<Item = String>>(
        allow: Texts,
        service: Texts,
        repo: Texts,
        push: Texts,
    ) -> impl Iterator<Item = Self> {
        (allow.into_iter().map(Self::Allow))
            .chain(service.into_iter().map(Self::Service))
            .chain(repo.into_iter().map(Self::Repo))
            .chain(push.into_iter().map(Self::Push))
    }
}

/// `KEY=TEXT`, as `explain` and `[[test]]` take it.
impl std::str::FromStr for Permission {
    type Err = super::Invalid;

    fn from_str(text: &str) -> Result<Self, super::Invalid> {
        let (key, text) = text.split_once('=').unwrap_or_default();
        let field = serde_json::json!({ key.trim(): text.trim() });
        serde_json::from_value(field).map_err(|_| {
            super::Invalid::new(
                "write a grant as allow=RULE, service=GLOB, repo=OWNER/NAME or push=REF",
            )
        })
    }
}

impl Grant {
    /// Whether `other` comes from the same call, made again.
    pub fn is_repeated_by(&self, other: &Self) -> bool {
        let lifetime = |it: &Self| it.expires_at.map(|end| end.since(it.created_at));
        (&self.permission, self.under, self.uses, lifetime(self))
            == (&other.permission, other.under, other.uses, lifetime(other))
    }
}
