//! The call with which a watcher keeps one session for each of its containers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Caller;
use super::credentials::check_firewall;
use super::input::{Body, Name};
use super::{Api, ApiResult, Problem};
use crate::domain::{LabelSettings, Namespace, Segment, TokenScope, UsdInput, schema};
use crate::session::{Reporter, WatchedSandbox};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WatchedSandboxes {
    pub running: Vec<RunningSandbox>,
    /// The ids of those that may start again. Their sessions expire.
    pub stopped: Vec<Segment>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunningSandbox {
    /// That of its session. No other sandbox may ever have it.
    pub id: Segment,
    /// With none, it counts as stopped.
    #[schema(value_type = Vec<schema::Address>)]
    pub source: Vec<IpAddr>,
    /// This and the budget are read when the session is made, and again only when `labels` change.
    pub profile: String,
    pub budget_usd: Option<UsdInput>,
    pub pool: Option<Segment>,
    /// If they break a session's limits, only this sandbox is refused.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WatchResult {
    /// Why a running sandbox has no session, by its id.
    pub refused: BTreeMap<String, String>,
}

/// Report all of a watcher's sandboxes
///
/// Each that runs gets a session, or has its own resumed with what it has spent. The sessions of
/// those that are left out end. The token must have no scope.
#[utoipa::path(put, path = "/v1/watchers/{name}", operation_id = "putWatcher",
    params(("name" = Segment, Path)), request_body = WatchedSandboxes,
    responses((status = 200, body = WatchResult)))]
pub(super) async fn put(
    api: Api,
    caller: Caller,
    Name(name): Name,
    Body(WatchedSandboxes { running, stopped }): Body<WatchedSandboxes>,
) -> ApiResult<WatchResult> {
    if caller.scope != TokenScope::default() {
        // It could move any of the watcher's sessions to an address of its own.
        return Err(Problem::forbidden("this needs a token with no `profiles` or `vars`"));
    }
    if Namespace::of_watcher(&name).is_some() {
        return Err(Problem::bad_request("names that start with `kubernetes.` are Postern's own"));
    }
    let stopped = stopped.into_iter().map(WatchedSandbox::stopped);
    let sandboxes = Vec::from_iter(running.into_iter().map(Into::into).chain(stopped));
    let mut seen = BTreeSet::new();
    if let Some(twice) = sandboxes.iter().find(|it| !seen.insert(&it.id)) {
        return Err(Problem::bad_request(format!("the id {} is given twice", twice.id)));
    }
    check_firewall()?;
    let from = Reporter { watcher: &name, version: None };
    let refused = api.proxy.sessions.attach_all(from, sandboxes, &caller.actor);
    let refused = refused.await?.into_iter().map(|(id, why)| (id.to_string(), why));
    Ok(Json(WatchResult { refused: refused.collect() }))
}

impl From<RunningSandbox> for WatchedSandbox {
    fn from(
        RunningSandbox { id, source, profile, budget_usd, pool, labels }: RunningSandbox,
    ) -> Self {
        let settings = LabelSettings { profile, budget: budget_usd.map(|it| it.0), pool };
        Self { id, addresses: source, settings, labels }
    }
}
