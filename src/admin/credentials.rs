//! The calls that give out what a sandbox needs: its token, placeholders and variables.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use axum::Json;
use http::{StatusCode, Uri};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::caller::{Caller, VisibleSession};
use super::input::{Body, Params, Span};
use super::secrets::SessionSecrets;
use super::span::SpanOrZero;
use super::{Admin, Api, ApiResult, Failure, Problem};
use crate::config::Agent;
use crate::domain::{
    Change, Permission, Secret, Segment, Subject, Time, UsdInput, VarValue, schema,
};
use crate::policy::Permissions;
use crate::sandbox::firewall::FirewallStatus;
use crate::session::env::{DEFAULT_CA_BUNDLE, Inputs, Way, environment};
use crate::session::{self, ServiceCredential, SessionSnapshot};

const DEFAULT_GRACE: Duration = Duration::from_secs(60);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSession {
    profile: String,
    /// Without one, a random id. With one, the call is safe to repeat.
    id: Option<Segment>,
    /// The sandbox's addresses. The session is then honoured from these alone.
    source: Option<Sources>,
    /// The scope of `source`. The default is the `[fleet] network` of the node that is called.
    #[schema(value_type = Option<schema::IndexedName>)]
    network: Option<String>,
    /// Values for the names in rules, secret references and S3 prefixes.
    #[serde(default)]
    #[schema(value_type = schema::Vars)]
    vars: BTreeMap<String, VarValue>,
    #[serde(default)]
    #[schema(value_type = schema::Labels)]
    labels: BTreeMap<String, String>,
    /// `service.operation` globs that narrow the profile's.
    #[schema(value_type = Option<schema::ServiceGlobs>)]
    services: Option<Vec<String>>,
    /// Rules to grant it, within the profile's `grantable`.
    #[serde(default)]
    #[schema(max_items = 256)]
    allow: Vec<String>,
    /// Repositories to grant it, within the profile's `grantable`.
    #[serde(default)]
    #[schema(max_items = 256)]
    repos: Vec<String>,
    /// Keeps its requests and responses, even if its profile does not.
    #[serde(default)]
    capture: bool,
    budget_usd: Option<UsdInput>,
    pool: Option<Segment>,
    idle_timeout: Option<Span>,
    max_lifetime: Option<Span>,
    secrets: Option<SessionSecrets>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an IP address, or a list of them")]
enum Sources {
    One(IpAddr),
    Many(Vec<IpAddr>),
}

schema::schemas! {
    Sources => {
        "oneOf": [
            { "$ref": "#/components/schemas/Address" },
            {
                "type": "array",
                "items": { "$ref": "#/components/schemas/Address" },
                "minItems": 1,
                "maxItems": 64,
            },
        ],
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rotation {
    /// How long the old token is still honoured. The default is `1m`.
    #[schema(value_type = Option<SpanOrZero>)]
    grace: Option<Span>,
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct Setting {
    /// How the sandbox reaches Postern: by default, transparent with a source and connect without
    #[arg(long)]
    pub way: Option<Way>,
    /// Where the sandbox has the public roots and Postern's CA, if not in the system's bundle
    #[arg(long, value_name = "PATH")]
    #[param(pattern = r"^/[^\x00-\x1f\x7f-\x9f]*$")]
    pub ca_bundle: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Credentials {
    pub id: Segment,
    pub token: String,
    /// By service.
    pub placeholders: BTreeMap<String, String>,
    /// The variables to set in the sandbox.
    pub env: BTreeMap<String, String>,
    /// The certificate that the sandbox must trust.
    pub ca_pem: String,
    /// When it expires if it is never used.
    #[schema(required)]
    pub expires_at: Option<Time>,
}

/// Make a session, or resume one that has expired
#[utoipa::path(post, path = "/v1/sessions", operation_id = "createSession", params(Setting),
    request_body = NewSession,
    responses(
        (status = 201, body = Credentials),
        (status = 200, body = Credentials, description = "The same call has been made before."),
        (status = 409, body = Failure),
    ))]
pub(super) async fn create(
    api: Api,
    caller: Caller,
    Params(setting, _): Params<Setting>,
    Body(new): Body<NewSession>,
) -> Result<(StatusCode, Json<Credentials>), Problem> {
    api.check(&setting)?;
    let mut new = new.try_into()?;
    caller.limit(&mut new)?;
    let own_network = api.proxy.sessions.config().config.fleet.network.clone();
    if !new.sources.is_empty() && new.network.as_ref().is_none_or(|network| *network == own_network)
    {
        check_firewall()?;
    }
    let (snapshot, is_new) = api.proxy.sessions.create(new, &caller.actor).await?;
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, api.credentials(&caller, &snapshot, &setting)?))
}

/// So that an orchestrator starts no sandbox on this host that nothing would confine.
pub(super) fn check_firewall() -> Result<(), Problem> {
    let Some(problem) = FirewallStatus::current_problem() else { return Ok(()) };
    let message = format!("the firewall may not confine a sandbox: {problem}");
    Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "firewall_down", message))
}

/// Show an active session's credentials again
#[utoipa::path(get, path = "/v1/sessions/{id}/env", operation_id = "getCredentials",
    params(("id" = Segment, Path), Setting), responses((status = 200, body = Credentials), (status = 409, body = Failure)))]
pub(super) async fn show(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Params(setting, _): Params<Setting>,
) -> ApiResult<Credentials> {
    api.check(&setting)?;
    let snapshot = api.proxy.sessions.current(&id).await?;
    let credentials = api.credentials(&caller, &snapshot, &setting)?;
    let subject = Subject::session(&snapshot.record);
    api.proxy.store.record_event(caller.actor, subject, Change::CredentialsRead {}).await?;
    Ok(credentials)
}

/// Give a session a new token
#[utoipa::path(post, path = "/v1/sessions/{id}/rotate", operation_id = "rotateToken",
    params(("id" = Segment, Path), Setting), request_body = Option<Rotation>,
    responses((status = 200, body = Credentials), (status = 409, body = Failure)))]
pub(super) async fn rotate(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Params(setting, _): Params<Setting>,
    Body(rotation): Body<Rotation>,
) -> ApiResult<Credentials> {
    api.check(&setting)?;
    api.check_use(&caller, &id).await?;
    let grace = rotation.grace.map_or(DEFAULT_GRACE, |span| span.0);
    api.credentials(
        &caller,
        &*api.proxy.sessions.rotate(&id, grace, &caller.actor).await?,
        &setting,
    )
}

impl Admin {
    fn credentials(
        &self,
        caller: &Caller,
        snapshot: &SessionSnapshot,
        setting: &Setting,
    ) -> ApiResult<Credentials> {
        caller.check_use(&snapshot.record)?;
        let (record, issued) = (&snapshot.record, snapshot.placeholders());
        let issued: Vec<&ServiceCredential> = issued.iter().map(|issued| &**issued).collect();
        let connects = record.sources.is_empty() && self.proxy_url().is_some();
        let default = if connects { Way::Connect } else { Way::Transparent };
        let named = |it: &&ServiceCredential| (it.service.name.to_string(), it.placeholder.clone());
        Ok(Json(Credentials {
            id: record.id.clone(),
            token: snapshot.token().expose().into(),
            placeholders: issued.iter().map(named).collect(),
            env: self.environment(
                setting,
                default,
                snapshot.token(),
                &issued,
                Some(&snapshot.permissions),
            )?,
            ca_pem: self.proxy.sessions.config().ca.pem().into(),
            expires_at: self.proxy.sessions.expires_at(record, record.created_at),
        }))
    }

    /// Comes before a change, so that a call that fails has changed nothing.
    fn check(&self, setting: &Setting) -> Result<(), Problem> {
        if setting
            .ca_bundle
            .as_ref()
            .is_some_and(|path| !path.starts_with('/') || path.contains(char::is_control))
        {
            return Err(Problem::bad_request(
                "`ca_bundle` is an absolute path in the sandbox, on one line",
            ));
        }
        self.environment(setting, Way::Transparent, &Secret::new(""), &[], None).map(drop)
    }

    fn environment(
        &self,
        setting: &Setting,
        default: Way,
        token: &Secret,
        issued: &[&ServiceCredential],
        permissions: Option<&Permissions>,
    ) -> Result<BTreeMap<String, String>, Problem> {
        let (way, proxy_url) = (setting.way.unwrap_or(default), self.proxy_url());
        if way != Way::Transparent && proxy_url.is_none() {
            return Err(Problem::bad_request(
                "Postern cannot tell how sandboxes reach its proxy listener: in [listen], set \
                 `public_url`, or give `proxy` one address",
            ));
        }
        Ok(environment(&Inputs {
            way,
            token,
            placeholders: issued.iter().map(|it| (&it.service, &*it.placeholder)).collect(),
            agents: permissions.iter().flat_map(|it| Agent::of(&it.profile)).collect(),
            permissions,
            proxy_url: proxy_url.as_ref(),
            ca_bundle: setting.ca_bundle.as_deref().unwrap_or(DEFAULT_CA_BUNDLE),
        })?)
    }

    fn proxy_url(&self) -> Option<Uri> {
        let active = self.proxy.sessions.config();
        active.config.listen.public_url.clone().or_else(|| {
            let at = self.control.listeners().remove("proxy")?;
            let scheme = if active.config.listen.proxy_tls.is_some() { "https" } else { "http" };
            format!("{scheme}://{at}").parse().ok().filter(|_| !at.ip().is_unspecified())
        })
    }
}

impl TryFrom<NewSession> for session::NewSession {
    type Error = Problem;

    fn try_from(new: NewSession) -> Result<Self, Problem> {
        let positive = |name, span: Option<Span>| span.map(|it| it.positive(name)).transpose();
        Ok(Self {
            profile: new.profile,
            id: new.id,
            sources: match new.source {
                None => Vec::new(),
                Some(Sources::One(address)) => vec![address],
                // The session would be honoured from anywhere, which is not what a list asks for.
                Some(Sources::Many(none)) if none.is_empty() => {
                    return Err(Problem::bad_request("`source` lists no address"));
                }
                Some(Sources::Many(addresses)) => addresses,
            },
            network: new.network,
            vars: new.vars,
            labels: new.labels,
            services: new.services,
            permissions: Permission::of_each(new.allow, Vec::new(), new.repos, Vec::new())
                .collect(),
            capture: new.capture,
            budget: new.budget_usd.map(|amount| amount.0),
            pool: new.pool,
            is_confined: false,
            idle_timeout: positive("idle_timeout", new.idle_timeout)?,
            max_lifetime: positive("max_lifetime", new.max_lifetime)?,
            secrets: new.secrets.unwrap_or_default().0,
        })
    }
}
