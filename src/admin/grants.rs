//! Adding one permission to one session, and taking it back.

use axum::Json;
use http::StatusCode;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::caller::{Caller, VisibleSession};
use super::input::{Body, Name};
use super::span::Span;
use super::{Api, ApiResult, Failure, Problem};
use crate::domain::{GrantView, Permission, Segment, SessionState, Time, schema};
use crate::policy::MAX_PERMISSION;
use crate::session;
use crate::store::StoreError;

const MAX_USES: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewGrant {
    #[serde(default, deserialize_with = "not_null")]
    allow: Option<String>,
    #[serde(default, deserialize_with = "not_null")]
    service: Option<String>,
    #[serde(default, deserialize_with = "not_null")]
    repo: Option<String>,
    #[serde(default, deserialize_with = "not_null")]
    push: Option<String>,
    id: Option<Segment>,
    expires_in: Option<Span>,
    /// JSON has one kind of number, so `2.0` is an integer too.
    uses: Option<f64>,
}

schema::schemas! {
    NewGrant => {
        "description": "One permission, which must lie within the profile's `grantable`.",
        "oneOf": [
            schema_with("NewAllowGrant", "allow", "A rule, or an `@list`.", "api.customer.example"),
            schema_with("NewServiceGrant", "service", "A service, or a glob of `service.operation`.", "github.mergePull"),
            schema_with("NewRepoGrant", "repo", "A repository, or a glob of them.", "acme/app"),
            schema_with("NewPushGrant", "push", "A branch or a full ref, or a glob of them.", "release/1.2"),
        ],
    }
}

fn schema_with(title: &str, key: &str, about: &str, example: &str) -> Value {
    let or_null = |name: &str, about: &str| {
        let schema = json!({ "$ref": format!("#/components/schemas/{name}") });
        json!({ "description": about, "oneOf": [{ "type": "null" }, schema] })
    };
    json!({
        "title": title,
        "type": "object",
        "required": [key],
        "additionalProperties": false,
        "properties": {
            key: {
                "description": about,
                "type": "string",
                "minLength": 1,
                "maxLength": MAX_PERMISSION,
                "examples": [example],
            },
            "id": or_null("Segment", "Without one, a random id. With one, the call is safe to repeat."),
            "expires_in": or_null("Span", "Without it, the grant lasts as long as the session."),
            "uses": {
                "description": "How many requests it lets through, on all nodes together.",
                "type": ["integer", "null"],
                "minimum": 1,
                "maximum": MAX_USES,
            },
        },
    })
}

fn not_null<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    String::deserialize(input).map(Some)
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Grants {
    /// The oldest first.
    pub grants: Vec<GrantView>,
}

/// Grant a session one more permission
///
/// A grant above the profile's `grantable` gets 403. Other nodes have it within a second.
#[utoipa::path(post, path = "/v1/sessions/{id}/grants", operation_id = "createGrant",
    params(("id" = Segment, Path)), request_body = NewGrant,
    responses(
        (status = 201, body = GrantView),
        (status = 200, body = GrantView, description = "The same call has been made before."),
        (status = 409, body = Failure),
    ))]
pub(super) async fn create(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Body(new): Body<NewGrant>,
) -> Result<(StatusCode, Json<GrantView>), Problem> {
    api.check_use(&caller, &id).await?;
    let (grant, is_new) = api.proxy.sessions.grant(&caller.actor, &id, new.try_into()?).await?;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json((&*grant).into())))
}

/// List a session's grants
///
/// Those that are used up are listed, and those that have expired are not.
#[utoipa::path(get, path = "/v1/sessions/{id}/grants", operation_id = "listGrants",
    params(("id" = Segment, Path)), responses((status = 200, body = Grants)))]
pub(super) async fn list(api: Api, VisibleSession(id): VisibleSession) -> ApiResult<Grants> {
    let record = api.proxy.store.session(&id).await?.ok_or(StoreError::NotFound)?.record;
    let now = Time::now();
    let held = record.grants.iter().filter(|_| record.state == SessionState::Active);
    let grants = held.filter(|it| !it.has_expired(now)).map(|it| (&**it).into()).collect();
    Ok(Json(Grants { grants }))
}

/// Revoke a grant
///
/// The open requests that need it are cut.
#[utoipa::path(delete, path = "/v1/sessions/{id}/grants/{grant}", operation_id = "revokeGrant",
    params(("id" = Segment, Path), ("grant" = Segment, Path)),
    responses((status = 200, body = GrantView), (status = 409, body = Failure)))]
pub(super) async fn revoke(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Name(grant): Name,
) -> ApiResult<GrantView> {
    let revoked = api.proxy.sessions.revoke_grant(&caller.actor, &id, &grant).await?;
    let missing = || Problem::not_found(format!("session {id} has no grant {grant}"));
    Ok(Json((&*revoked.ok_or_else(missing)?).into()))
}

impl TryFrom<NewGrant> for session::NewGrant {
    type Error = Problem;

    fn try_from(new: NewGrant) -> Result<Self, Problem> {
        let NewGrant { allow, service, repo, push, id, expires_in, uses } = new;
        let mut given = Permission::of_each(allow, service, repo, push);
        let (Some(permission), None) = (given.next(), given.next()) else {
            return Err(Problem::bad_request("give one of `allow`, `service`, `repo` and `push`"));
        };
        if uses.is_some_and(|it| it.fract() != 0.0 || !(1.0..=MAX_USES.into()).contains(&it)) {
            return Err(Problem::bad_request(format!(
                "`uses` is a whole number from 1 to {MAX_USES}"
            )));
        }
        let expires_in = expires_in.map(|span| span.positive("expires_in")).transpose()?;
        Ok(Self { id, permission, expires_in, uses: uses.map(|it| it as u32) })
    }
}
