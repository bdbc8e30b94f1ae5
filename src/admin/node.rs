//! The state of the node that is called.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::Json;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Caller;
use super::permission::Permission;
use super::process::Resources;
use super::{Api, ApiResult, Problem};
use crate::domain::{Time, Usage};
use crate::sandbox::firewall::FirewallStatus;

const SECRETS_AT_ONCE: usize = 16;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// Whether the token of this call cannot change sessions.
    pub read_only: bool,
    pub ready: bool,
    pub store_up: bool,
    /// Whether the last fetch of each secret in use worked.
    pub vault_up: bool,
    pub audit_up: bool,
    pub last_reload_ok: bool,
    /// The mistakes that failed the last reload. They quote the config, so only an admin gets them.
    #[schema(required)]
    pub reload_error: Option<String>,
    /// Why the firewall's rules on this node's host cannot be relied on.
    #[schema(required)]
    pub firewall_problem: Option<String>,
    pub ca_expires_at: Time,
    #[schema(value_type = BTreeMap<String, String>)]
    pub listeners: BTreeMap<String, SocketAddr>,
    /// The active sessions of the whole fleet.
    pub sessions: usize,
    pub connections: usize,
    pub open_descriptors: u64,
    pub max_descriptors: u64,
    #[serde(default)]
    #[schema(required)]
    pub started_at: Time,
    /// Whether other nodes may share its store.
    #[serde(default)]
    #[schema(required)]
    pub in_fleet: bool,
    /// Since this node started.
    pub totals: Usage,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Secrets {
    pub secrets: Vec<SecretCheck>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SecretCheck {
    pub service: String,
    /// Where it is kept.
    pub reference: String,
    /// False where the reference holds a session's `vars`.
    pub tried: bool,
    /// Why it cannot be read.
    #[schema(required)]
    pub problem: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Reloaded {
    profiles: usize,
    services: usize,
}

/// Show this node's health and totals
#[utoipa::path(get, path = "/v1/status", operation_id = "getStatus",
    responses((status = 200, body = Status)))]
pub(super) async fn status(api: Api, caller: Caller) -> Json<Status> {
    let (proxy, resources) = (&api.proxy, Resources::measure());
    let secrets = proxy.vault.health();
    Json(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        read_only: Permission::Manage.check(&caller).is_err(),
        ready: api.control.is_ready(),
        store_up: proxy.store.health().up,
        vault_up: secrets.stale + secrets.unavailable == 0,
        audit_up: proxy.telemetry.audit_up(),
        last_reload_ok: proxy.telemetry.last_reload_ok(),
        reload_error: Permission::ManageNode.check(&caller).ok().and(api.control.reload_error()),
        started_at: api.started_at,
        in_fleet: proxy.sessions.config().config.fleet.store.is_some(),
        firewall_problem: FirewallStatus::current_problem(),
        ca_expires_at: proxy.sessions.config().ca.expires(),
        listeners: api.control.listeners(),
        sessions: proxy.sessions.active(),
        connections: proxy.sessions.open_connections(),
        open_descriptors: resources.open_descriptors,
        max_descriptors: resources.max_descriptors,
        totals: proxy.telemetry.totals(),
    })
}

/// Try to read each service's secret
///
/// No secret is in the response.
#[utoipa::path(get, path = "/v1/secrets", operation_id = "checkSecrets",
    responses((status = 200, body = Secrets)))]
pub(super) async fn secrets(api: Api) -> Json<Secrets> {
    let policy = api.proxy.sessions.config().config.policy.clone();
    let checks = policy.services().iter().filter_map(|service| {
        let reference = service.auth.as_ref()?.secret()?;
        let (fixed, vault) = (reference.fixed().ok(), api.proxy.vault.clone());
        let (service, reference) = (service.name.to_string(), reference.to_string());
        Some(async move {
            let problem = match &fixed {
                Some(fixed) => vault.read(fixed).await.err().map(|why| why.to_string()),
                None => None,
            };
            SecretCheck { service, reference, tried: fixed.is_some(), problem }
        })
    });
    let checks = stream::iter(checks.collect::<Vec<_>>()).buffered(SECRETS_AT_ONCE);
    Json(Secrets { secrets: checks.collect().await })
}

/// Load the config again
///
/// Responds once the new policy is in force. If it has mistakes, the old one stays.
#[utoipa::path(post, path = "/v1/reload", operation_id = "reload",
    responses((status = 200, body = Reloaded)))]
pub(super) async fn reload(api: Api, caller: Caller) -> ApiResult<Reloaded> {
    let invalid = |mistakes| Problem::new(StatusCode::BAD_REQUEST, "invalid_config", mistakes);
    // In a task of its own, so that a caller who leaves does not stop it halfway.
    let control = api.control.clone();
    let reloading = tokio::spawn(async move { control.reload(caller.actor).await });
    reloading.await.unwrap_or_else(|why| Err(why.to_string())).map_err(invalid)?;
    let policy = &api.proxy.sessions.config().config.policy;
    Ok(Json(Reloaded { profiles: policy.profiles().count(), services: policy.services().len() }))
}
