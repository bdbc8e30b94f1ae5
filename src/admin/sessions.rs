//! Finding, changing and ending sessions.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::caller::{Caller, VisibleSession};
use super::input::{Body, Params, check_search, page_size};
use super::secrets::SessionSecrets;
use super::{Admin, Api, ApiResult, Failure, Problem};
use crate::domain::{
    Segment, SessionFilter, SessionState, Time, Usage, Usd, UsdInput, VarValue, schema,
};
use crate::session::Update;
use crate::store::{Order, Page, Stored};

pub const MAX_PAGE: usize = 1_000;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Session {
    pub id: Segment,
    pub profile: String,
    pub state: SessionState,
    #[schema(value_type = Vec<String>)]
    pub source: Vec<IpAddr>,
    pub network: String,
    pub vars: BTreeMap<String, VarValue>,
    pub labels: BTreeMap<String, String>,
    #[schema(required)]
    pub services: Option<Vec<String>>,
    #[schema(required)]
    pub pool: Option<Segment>,
    /// Its own or its profile's. A pool's is apart from this.
    #[schema(required)]
    pub budget_usd: Option<Usd>,
    /// The budget less what is spent.
    #[schema(required)]
    pub remaining_usd: Option<Usd>,
    /// Set aside for calls that are running.
    pub held_usd: Usd,
    /// The names of the secrets that it holds.
    pub secrets: Vec<Segment>,
    /// Whether its requests are captured, by its own setting or its profile's.
    #[serde(default)]
    #[schema(required)]
    pub capture: bool,
    pub created_at: Time,
    pub last_active: Time,
    /// When an active session expires if it stays idle.
    #[schema(required)]
    pub expires_at: Option<Time>,
    pub usage: Usage,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sessions {
    pub sessions: Vec<Session>,
    /// The `after` of the next page, if there is one.
    #[schema(required)]
    pub next: Option<Segment>,
}

#[derive(Default, PartialEq, Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Those with this profile
    #[arg(long)]
    pub profile: Option<String>,
    /// Those in this pool
    #[arg(long)]
    pub pool: Option<Segment>,
    /// Those with this label, given as KEY=VALUE; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(default)]
    #[param(value_type = Option<Vec<LabelPair>>, inline)]
    pub label: Vec<String>,
    /// Those with this address
    #[arg(long, value_name = "ADDRESS")]
    #[param(value_type = Option<schema::Address>)]
    pub source: Option<IpAddr>,
    /// Those in this state
    #[arg(long)]
    pub state: Option<SessionState>,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Those whose id, profile, pool, address or `KEY=VALUE` label holds this, in any letter case.
    #[param(max_length = 1024)]
    pub search: Option<String>,
    /// Any order but `id` is paged by `offset`. `share` is the share of its budget that is spent.
    pub order: Option<Order>,
    /// The `next` of the page before. It goes only with the order `id`.
    pub after: Option<Segment>,
    /// How many to skip.
    pub offset: Option<u64>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<usize>,
}

struct LabelPair;
/// The schema of [`Change`].
struct SessionChange;

schema::schemas! {
    LabelPair => { "type": "string", "pattern": "=", "examples": ["team=red"] }
    SessionChange => {
        "type": "object",
        "properties": {
            "profile": { "description": "Its new profile.", "type": ["string", "null"] },
            "budget_usd": {
                "description": "Its whole new budget, with what it has spent.",
                "oneOf": [{ "$ref": "#/components/schemas/UsdInput" }, { "type": "null" }],
            },
            "capture": {
                "description": "Its own setting. False does not stop the capture that its profile asks for.",
                "type": ["boolean", "null"],
            },
            "secrets": {
                "oneOf": [{ "$ref": "#/components/schemas/SessionSecrets" }, { "type": "null" }],
            },
        },
        "additionalProperties": false,
        "not": {
            "properties": {
                "profile": { "type": "null" },
                "budget_usd": { "type": "null" },
                "capture": { "type": "null" },
                "secrets": { "type": "null" },
            },
        },
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    profile: Option<String>,
    budget_usd: Option<UsdInput>,
    capture: Option<bool>,
    secrets: Option<SessionSecrets>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Ended {
    /// How many sessions this call ended.
    pub ended: u64,
}

/// List sessions
#[utoipa::path(get, path = "/v1/sessions", operation_id = "listSessions", params(Filter, Paging),
    responses((status = 200, body = Sessions)))]
pub(super) async fn list(
    api: Api,
    caller: Caller,
    Params(filter, paging): Params<Filter, Paging>,
) -> ApiResult<Sessions> {
    let Paging { search, order, after, offset, limit } = paging;
    check_search(search.as_deref())?;
    let (order, size) = (order.unwrap_or_default(), page_size(limit, 100, MAX_PAGE)?);
    if after.is_some() && order != Order::Id {
        return Err(Problem::bad_request("`after` goes only with the order `id`"));
    }
    let page = Page { search, order, after, offset: offset.unwrap_or(0), limit: size + 1 };
    let mut found = api.proxy.store.sessions(filter.within(&caller)?, page).await?;
    let more = found.len() > size && order == Order::Id;
    found.truncate(size);
    let next = found.last().filter(|_| more).map(|stored| stored.record.id.clone());
    Ok(Json(Sessions { sessions: found.into_iter().map(|it| api.describe(it)).collect(), next }))
}

/// Show a session and its usage
#[utoipa::path(get, path = "/v1/sessions/{id}", operation_id = "getSession",
    params(("id" = Segment, Path)), responses((status = 200, body = Session)))]
pub(super) async fn show(api: Api, VisibleSession(id): VisibleSession) -> ApiResult<Session> {
    Ok(Json(api.describe(api.proxy.sessions.get(&id).await?)))
}

/// Change a session's profile, budget, capture or secrets
///
/// At least one must be given.
#[utoipa::path(patch, path = "/v1/sessions/{id}", operation_id = "updateSession",
    params(("id" = Segment, Path)), request_body = SessionChange,
    responses((status = 200, body = Session), (status = 409, body = Failure)))]
pub(super) async fn update(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Body(it): Body<Change>,
) -> ApiResult<Session> {
    if it.profile.is_none()
        && it.budget_usd.is_none()
        && it.capture.is_none()
        && it.secrets.is_none()
    {
        return Err(Problem::bad_request(
            "give a `profile`, a `budget_usd`, `capture` or `secrets`",
        ));
    }
    api.check_use(&caller, &id).await?;
    if let Some(profile) = &it.profile {
        caller.scope.check_profile(profile).map_err(Problem::forbidden)?;
    }
    api.proxy
        .sessions
        .update(
            &id,
            Update {
                profile: it.profile,
                budget: it.budget_usd.map(|amount| amount.0),
                capture: it.capture,
                secrets: it.secrets.unwrap_or_default().0,
            },
            &caller.actor,
        )
        .await?;
    show(api, VisibleSession(id)).await
}

/// Restart a session's idle clock
#[utoipa::path(post, path = "/v1/sessions/{id}/keepalive", operation_id = "keepAlive",
    params(("id" = Segment, Path)),
    responses((status = 200, body = Session), (status = 409, body = Failure)))]
pub(super) async fn keepalive(api: Api, VisibleSession(id): VisibleSession) -> ApiResult<Session> {
    Ok(Json(api.describe(api.proxy.sessions.keepalive(&id).await?)))
}

/// End a session for good
#[utoipa::path(delete, path = "/v1/sessions/{id}", operation_id = "endSession",
    params(("id" = Segment, Path)), responses((status = 200, body = Session)))]
pub(super) async fn end(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
) -> ApiResult<Session> {
    Ok(Json(api.describe(api.proxy.sessions.end(&id, &caller.actor).await?)))
}

/// End every session that matches
///
/// At least one filter must be given.
#[utoipa::path(delete, path = "/v1/sessions", operation_id = "endSessions", params(Filter),
    responses((status = 200, body = Ended)))]
pub(super) async fn end_all(
    api: Api,
    caller: Caller,
    Params(filter, _): Params<Filter>,
) -> ApiResult<Ended> {
    if filter == Filter::default() {
        return Err(Problem::bad_request("name a session, or give a filter such as `pool`"));
    }
    let filter = filter.within(&caller)?;
    Ok(Json(Ended { ended: api.proxy.sessions.end_matching(filter, &caller.actor).await? }))
}

impl Admin {
    fn describe(&self, Stored { record, usage, held, last_active, .. }: Stored) -> Session {
        let budget = self.proxy.sessions.budget(&record);
        let expires_at = self.proxy.sessions.expires_at(&record, last_active);
        Session {
            capture: self.proxy.sessions.is_captured(&record),
            id: record.id,
            profile: record.profile,
            state: record.state,
            source: record.sources,
            network: record.network,
            vars: record.vars,
            labels: record.labels,
            services: record.services,
            pool: record.pool,
            budget_usd: budget,
            remaining_usd: budget.map(|budget| budget - usage.cost_usd),
            held_usd: held,
            secrets: record.secrets.into_keys().collect(),
            created_at: record.created_at,
            last_active,
            expires_at: expires_at.filter(|_| record.state == SessionState::Active),
            usage,
        }
    }
}

impl Filter {
    fn within(self, caller: &Caller) -> Result<SessionFilter, Problem> {
        let Self { profile, pool, label, source, state } = self;
        let mut labels = BTreeMap::new();
        for pair in label {
            let malformed = || Problem::bad_request(format!("the label {pair:?} is not KEY=VALUE"));
            let (key, value) = pair.split_once('=').ok_or_else(malformed)?;
            if labels.insert(key.to_owned(), value.to_owned()).is_some() {
                return Err(Problem::bad_request(format!("the label {key:?} is given twice")));
            }
        }
        Ok(SessionFilter { profile, pool: caller.pool_filter(pool)?, labels, source, state })
    }
}
