//! Budgets that several sessions share.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Caller;
use super::input::{Body, Name};
use super::{Api, ApiResult, Failure, Problem};
use crate::domain::{self, Period, Segment, Usd, UsdInput};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolBudget {
    /// What its sessions may spend together, in dollars
    pub budget_usd: UsdInput,
    /// Spend starts again from zero each UTC day or month
    pub period: Option<Period>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub name: Segment,
    pub budget_usd: Usd,
    #[schema(required)]
    pub period: Option<Period>,
    /// In the current period.
    pub spent_usd: Usd,
    /// Set aside for calls that are running.
    pub held_usd: Usd,
    /// The budget less what is spent.
    pub remaining_usd: Usd,
    /// It is spent or has refused a call, in this period and since its budget was last raised.
    #[serde(default)]
    #[schema(required)]
    pub exhausted: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Pools {
    pub pools: Vec<Pool>,
}

impl From<domain::Pool> for Pool {
    fn from(pool: domain::Pool) -> Self {
        let domain::Pool { name, budget, period, spent, held, is_exhausted: exhausted } = pool;
        let remaining_usd = budget - spent;
        Self {
            name,
            budget_usd: budget,
            period,
            spent_usd: spent,
            held_usd: held,
            remaining_usd,
            exhausted,
        }
    }
}

/// Make a pool, or change it
///
/// What it has spent stays.
#[utoipa::path(put, path = "/v1/pools/{name}", operation_id = "putPool",
    params(("name" = Segment, Path)), request_body = PoolBudget,
    responses((status = 200, body = Pool)))]
pub(super) async fn put(
    api: Api,
    caller: Caller,
    Name(name): Name,
    Body(body): Body<PoolBudget>,
) -> ApiResult<Pool> {
    Ok(Json(
        api.proxy.store.put_pool(name, body.budget_usd.0, body.period, &caller.actor).await?.into(),
    ))
}

/// Show a pool
#[utoipa::path(get, path = "/v1/pools/{name}", operation_id = "getPool",
    params(("name" = Segment, Path)), responses((status = 200, body = Pool)))]
pub(super) async fn show(api: Api, caller: Caller, Name(name): Name) -> ApiResult<Pool> {
    let pool = api.proxy.store.pool(&name).await?.filter(|_| caller.sees(Some(&name)));
    found(pool, &name)
}

/// Delete a pool
///
/// Its ledger entries and events stay. A pool that is made again under its name has spent nothing.
#[utoipa::path(delete, path = "/v1/pools/{name}", operation_id = "deletePool",
    params(("name" = Segment, Path)),
    responses(
        (status = 200, body = Pool, description = "The pool as it was."),
        (status = 409, body = Failure, description = "It is still in use."),
    ))]
pub(super) async fn delete(api: Api, caller: Caller, Name(name): Name) -> ApiResult<Pool> {
    found(api.proxy.store.delete_pool(name.clone(), &caller.actor).await?, &name)
}

fn found(pool: Option<domain::Pool>, name: &Segment) -> ApiResult<Pool> {
    Ok(Json(pool.ok_or_else(|| Problem::not_found(format!("there is no pool {name}")))?.into()))
}

/// List the pools
#[utoipa::path(get, path = "/v1/pools", operation_id = "listPools",
    responses((status = 200, body = Pools)))]
pub(super) async fn list(api: Api, caller: Caller) -> ApiResult<Pools> {
    let pools = match caller.pool() {
        Some(own) => Vec::from_iter(api.proxy.store.pool(own).await?),
        None => api.proxy.store.pools().await?,
    };
    Ok(Json(Pools { pools: pools.into_iter().map(Pool::from).collect() }))
}
