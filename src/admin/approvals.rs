//! Requests that wait for a person, and the person's decision.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::caller::Caller;
use super::input::{Body, Name, Params, page_size};
use super::{Api, ApiResult, Failure, Problem};
use crate::domain::{Approval, ApprovalDecision, ApprovalFilter, ApprovalState, Segment, UsdInput};
use crate::store::StoredApproval;

const DEFAULT_PAGE: usize = 100;
pub const MAX_PAGE: usize = 1000;

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ApprovalQuery {
    pub state: Option<ApprovalState>,
    pub session: Option<Segment>,
    pub pool: Option<Segment>,
    /// Whether the newest come first. The default is false.
    pub newest_first: Option<bool>,
    /// The `next` of the page before
    pub after: Option<u64>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Approvals {
    pub approvals: Vec<Approval>,
    /// Set if there may be more: pass it as `after`.
    #[schema(required)]
    pub next: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Decide {
    pub decision: ApprovalDecision,
    /// The session's new budget. Approving the kind `budget` needs it, and nothing else takes it
    pub budget_usd: Option<UsdInput>,
}

/// List approvals, oldest first
#[utoipa::path(get, path = "/v1/approvals", operation_id = "listApprovals", params(ApprovalQuery),
    responses((status = 200, body = Approvals)))]
pub(super) async fn list(
    api: Api,
    caller: Caller,
    Params(query, _): Params<ApprovalQuery>,
) -> ApiResult<Approvals> {
    let ApprovalQuery { state, session, pool, newest_first, after, limit } = query;
    let limit = page_size(limit, DEFAULT_PAGE, MAX_PAGE)?;
    let filter = ApprovalFilter { state, session, pool: caller.pool_filter(pool)? };
    let page = api.proxy.store.approvals(filter, after, newest_first == Some(true), limit).await?;
    let next = page.last().filter(|_| page.len() == limit).map(|(seq, _)| *seq);
    Ok(Json(Approvals { approvals: page.into_iter().map(|(_, it)| it.approval).collect(), next }))
}

/// Show an approval
#[utoipa::path(get, path = "/v1/approvals/{id}", operation_id = "getApproval",
    params(("id" = Segment, Path)), responses((status = 200, body = Approval)))]
pub(super) async fn show(api: Api, caller: Caller, Name(id): Name) -> ApiResult<Approval> {
    Ok(Json(find(&api, &caller, &id).await?.approval))
}

/// Decide an approval
///
/// `once` lets that one request through, `session` adds the approval's `grants` to the session,
/// and `deny` lasts for the session. Repeating the decision that was made changes nothing.
#[utoipa::path(post, path = "/v1/approvals/{id}", operation_id = "decideApproval",
    params(("id" = Segment, Path)), request_body = Decide,
    responses((status = 200, body = Approval),
        (status = 409, body = Failure, description = "It has expired, or was decided otherwise")))]
pub(super) async fn decide(
    api: Api,
    caller: Caller,
    Name(id): Name,
    Body(Decide { decision, budget_usd }): Body<Decide>,
) -> ApiResult<Approval> {
    let stored = find(&api, &caller, &id).await?;
    // Like ending a session, a denial adds nothing to it.
    if decision != ApprovalDecision::Deny {
        api.check_use(&caller, &stored.approval.session).await?;
    }
    let budget_usd = budget_usd.map(|amount| amount.0);
    Ok(Json(api.proxy.sessions.decide(stored, decision, budget_usd, &caller.actor).await?))
}

async fn find(api: &Api, caller: &Caller, id: &Segment) -> Result<StoredApproval, Problem> {
    let stored = api.proxy.store.approval(id).await?;
    (stored.filter(|it| caller.sees(it.approval.pool.as_ref())))
        .ok_or_else(|| Problem::not_found(format!("there is no approval {id}")))
}
