//! Making, listing and revoking named tokens.

use axum::Json;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::authenticate::{RESERVED_NAMES, digest};
use super::caller::Caller;
use super::input::{Body, Name, Params, Span, page_size};
use super::permission::Permission;
use super::{Api, ApiResult, Failure, Problem};
use crate::domain::{Actor, AdminToken, Role, Segment, Time, TokenScope, Vars, schema};
use crate::store::{StoreError, StoredToken};

pub const MAX_PAGE: usize = 1_000;
/// Of `profiles`, and of `vars`.
const MAX_ENTRIES: usize = 256;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    /// Events name it as their actor. No other token may have it.
    name: Segment,
    role: Role,
    /// It sees nothing of any other pool, and its sessions are in this one.
    pool: Option<Segment>,
    /// The only profiles that its sessions may have. The default is any.
    #[schema(min_items = 1, max_items = 256)]
    profiles: Option<Vec<String>>,
    /// The `vars` that its sessions get. With any, or with a pool, they can have no others.
    #[serde(default)]
    #[schema(value_type = schema::Vars)]
    vars: Vars,
    /// The default is never.
    expires_in: Option<Span>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    /// It is not stored, so it cannot be shown again.
    pub token: String,
    #[serde(flatten)]
    pub details: AdminToken,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct AdminTokens {
    pub tokens: Vec<AdminToken>,
    /// The `after` of the next page, if there is one.
    #[schema(required)]
    pub next: Option<Segment>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    /// Those held to this pool.
    pub pool: Option<Segment>,
    /// The `next` of the page before.
    pub after: Option<Segment>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Identity {
    /// As events name it.
    actor: Actor,
    role: Role,
    /// Whether it cannot change sessions.
    read_only: bool,
    #[serde(flatten)]
    scope: TokenScope,
    #[schema(required)]
    expires_at: Option<Time>,
}

/// Make a named token
///
/// It cannot have a wider scope than the caller's, or outlast it.
#[utoipa::path(post, path = "/v1/tokens", operation_id = "createToken", request_body = NewToken,
    responses((status = 201, body = IssuedToken), (status = 409, body = Failure)))]
pub(super) async fn create(
    api: Api,
    caller: Caller,
    Body(new): Body<NewToken>,
) -> Result<(StatusCode, Json<IssuedToken>), Problem> {
    let details = new.into_token(caller.actor)?;
    caller.scope.check_covers(&details.scope).map_err(Problem::forbidden)?;
    if let Some(end) = caller.expires_at
        && details.expires_at.is_none_or(|it| it > end)
    {
        let message = format!("this token expires at {end}, and cannot make one that outlasts it");
        return Err(Problem::forbidden(message));
    }
    if RESERVED_NAMES.contains(&details.name.as_str()) {
        return Err(StoreError::Conflict(format!("the name {} is taken", details.name)).into());
    }
    let token = api.proxy.sessions.token_key().admin_token(&details.name);
    let stored = StoredToken { digest: digest(token.expose()), token: details.clone() };
    api.proxy.store.create_token(stored).await?;
    Ok((StatusCode::CREATED, Json(IssuedToken { token: token.expose().into(), details })))
}

/// List the named tokens
#[utoipa::path(get, path = "/v1/tokens", operation_id = "listTokens", params(Selection),
    responses((status = 200, body = AdminTokens)))]
pub(super) async fn list(
    api: Api,
    caller: Caller,
    Params(Selection { pool, after, limit }, _): Params<Selection>,
) -> ApiResult<AdminTokens> {
    let (pool, size) = (caller.pool_filter(pool)?, page_size(limit, 100, MAX_PAGE)?);
    let mut tokens = api.proxy.store.tokens(pool.as_ref(), after.as_ref(), size + 1).await?;
    let next = (tokens.len() > size).then(|| tokens[size - 1].name.clone());
    tokens.truncate(size);
    Ok(Json(AdminTokens { tokens, next }))
}

/// Revoke a named token
///
/// From the response on, every node refuses it. Its open streams end within a second.
#[utoipa::path(delete, path = "/v1/tokens/{name}", operation_id = "revokeToken",
    params(("name" = Segment, Path)), responses((status = 200, body = AdminToken)))]
pub(super) async fn revoke(api: Api, caller: Caller, Name(name): Name) -> ApiResult<AdminToken> {
    let Caller { actor, scope, .. } = caller;
    let is_covered = move |token: &AdminToken| scope.check_covers(&token.scope).is_ok();
    let revoked = api.proxy.store.revoke_token(actor, name.clone(), is_covered).await?;
    let missing =
        || Problem::not_found(format!("there is no token {name} that this one may revoke"));
    revoked.map(Json).ok_or_else(missing)
}

/// Show the role and scope of the token that calls
#[utoipa::path(get, path = "/v1/whoami", operation_id = "whoami",
    responses((status = 200, body = Identity)))]
pub(super) async fn whoami(caller: Caller) -> Json<Identity> {
    let read_only = Permission::Manage.check(&caller).is_err();
    let Caller { actor, role, scope, expires_at } = caller;
    Json(Identity { actor, role, read_only, scope, expires_at })
}

impl NewToken {
    fn into_token(self, created_by: Actor) -> Result<AdminToken, Problem> {
        let Self { name, role, pool, profiles, vars, expires_in } = self;
        if profiles.as_ref().is_some_and(Vec::is_empty) {
            return Err(Problem::bad_request("`profiles` lists no profile"));
        }
        if profiles.as_ref().map_or(0, Vec::len).max(vars.len()) > MAX_ENTRIES {
            let message = format!("`profiles` and `vars` take {MAX_ENTRIES} entries each");
            return Err(Problem::bad_request(message));
        }
        let lifetime = expires_in.map(|span| span.positive("expires_in")).transpose()?;
        let (scope, created_at) = (TokenScope { pool, profiles, vars }, Time::now());
        let expires_at = lifetime.map(|lifetime| created_at + lifetime);
        Ok(AdminToken { name, role, scope, created_at, created_by, expires_at })
    }
}
