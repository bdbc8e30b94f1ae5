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
use crate::config::list_allowing;
use crate::domain::{Code, Time, Usage};
use crate::policy::{site_in_rule, suggest_rule};
use crate::sandbox::firewall::FirewallStatus;
use crate::telemetry;

const REFUSED_HOSTS: usize = 50;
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
    /// Since this node started.
    pub totals: Usage,
}

#[derive(Serialize, ToSchema)]
pub struct RefusedHosts {
    hosts: Vec<RefusedHost>,
}

#[derive(Serialize, ToSchema)]
pub struct RefusedHost {
    host: String,
    profile: String,
    count: u64,
    /// The requests went through, but only because the profile is in `observe` mode.
    observed: bool,
    /// The built-in list, or else the narrowest `allow` entry, that would let the latest through.
    #[schema(required)]
    allow: Option<String>,
    /// Advice, for where no entry would.
    #[schema(required)]
    fix: Option<String>,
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

/// List the 50 hosts that this node has refused most
///
/// A token that is held to a pool gets those of its pool.
#[utoipa::path(get, path = "/v1/refused", operation_id = "listRefusedHosts",
    responses((status = 200, body = RefusedHosts)))]
pub(super) async fn refused(api: Api, caller: Caller) -> Json<RefusedHosts> {
    let policy = api.proxy.sessions.config().config.policy.clone();
    let describe = |telemetry::RefusedHost { profile, origin, code, fix, unlisted, count }| {
        // A service's host calls for a grant of its operations, which the refusal has worded.
        let of_service = policy.services_at(&origin.host).next().is_some();
        let host = site_in_rule(&origin);
        let is_denied = code == Some(Code::Denied);
        let allow = unlisted.and_then(|facts| match list_allowing(&facts) {
            Some(list) => Some(list.to_owned()),
            None => (!of_service).then(|| suggest_rule(&facts)),
        });
        let fix = if is_denied { Some("Nothing, while a deny rule covers it".into()) } else { fix };
        let observed = code.is_none();
        RefusedHost { host, profile: profile.to_string(), count, observed, allow, fix }
    };
    let ranked = api.proxy.telemetry.refused_hosts(caller.pool()).into_iter();
    Json(RefusedHosts { hosts: ranked.take(REFUSED_HOSTS).map(describe).collect() })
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
    api.control.reload(caller.actor).await.map_err(invalid)?;
    let policy = &api.proxy.sessions.config().config.policy;
    Ok(Json(Reloaded { profiles: policy.profiles().count(), services: policy.services().len() }))
}
