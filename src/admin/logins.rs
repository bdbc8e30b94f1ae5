//! Users' logins to services.

use axum::Json;
use axum::extract::{FromRequestParts, Path};
use http::request::Parts;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::caller::Caller;
use super::input::{Body, Params, Span, page_size};
use super::secrets::TokenText;
use super::{Api, ApiResult, Failure, Problem};
use crate::domain::{
    ConfiguredHosts, LoginLoss, LoginName, LoginRecord, Origin, Role, Segment, Time, TokenScope,
    VarValue,
};
use crate::vault::LoginSecrets;
use crate::vault::oauth2::{OAuthClient, Tokens};

pub const MAX_PAGE: usize = 1_000;

/// It needs a `refresh_token`, an `access_token`, or both.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLogin {
    /// From now on only Postern may use it.
    refresh_token: Option<TokenText>,
    access_token: Option<TokenText>,
    /// How long the access token lasts.
    expires_in: Option<Span>,
    client: Option<LoginClient>,
}

/// What `postern login` has discovered or registered. Only an admin may give it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginClient {
    token_url: String,
    id: Option<String>,
    secret: Option<TokenText>,
    resource: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Login {
    pub service: Segment,
    pub account: VarValue,
    pub created_at: Time,
    /// When its access token ends.
    #[schema(required)]
    pub expires_at: Option<Time>,
    /// Set once it needs a new login.
    #[schema(required)]
    pub lost: Option<LoginLoss>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Logins {
    pub logins: Vec<Login>,
    /// The `after` of the next page, if there is one.
    #[schema(required)]
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LoginPaging {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
}

/// The login that the path names. It serves sessions of any pool, profile and vars.
pub struct NamedLogin(LoginName);

impl<S: Sync> FromRequestParts<S> for NamedLogin {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        if Caller::from_request_parts(parts, state).await?.scope != TokenScope::default() {
            return Err(Problem::forbidden("this token is held to some profiles or vars"));
        }
        let names = Path::<(String, String)>::from_request_parts(parts, &()).await;
        let Path((service, account)) = names.map_err(Problem::bad_request)?;
        Ok(Self(LoginName { service: service.parse()?, account: account.parse()? }))
    }
}

/// Store a user's login to a service
///
/// It replaces the account's last one. A repeat with the same token changes nothing.
#[utoipa::path(put, path = "/v1/logins/{service}/{account}", operation_id = "putLogin",
    params(("service" = Segment, Path), ("account" = VarValue, Path)), request_body = NewLogin,
    responses((status = 200, body = Login),
        (status = 409, body = Failure, description = "The token was given before, and may be spent.")))]
pub(super) async fn put(
    api: Api,
    caller: Caller,
    NamedLogin(name): NamedLogin,
    Body(new): Body<NewLogin>,
) -> ApiResult<Login> {
    if new.client.is_some() && caller.role != Role::Admin {
        // The service's client secret would be sent to its `token_url`.
        return Err(Problem::forbidden("only an admin may give `client`"));
    }
    let tokens = Tokens {
        access: new.access_token.map(|it| it.0),
        refresh: new.refresh_token.map(|it| it.0),
        lifetime: new.expires_in.map(|span| span.positive("expires_in")).transpose()?,
    };
    let secrets = LoginSecrets { tokens, client: new.client.map(TryInto::try_into).transpose()? };
    let policy = api.proxy.sessions.config().config.policy.clone();
    let service = policy.service(name.service.as_str());
    let (oauth, _) = service.and_then(|it| it.auth.as_ref()?.login()).ok_or_else(|| {
        Problem::not_found(format!("no service {} has the grant `refresh_token`", name.service))
    })?;
    let vault = &api.proxy.vault;
    let login = vault.logins()?.save(&name, &oauth.client, &secrets, &caller.actor).await?;
    vault.forget(&name);
    Ok(Json(login.into()))
}

/// Erase a login
///
/// The service is not told.
#[utoipa::path(delete, path = "/v1/logins/{service}/{account}", operation_id = "deleteLogin",
    params(("service" = Segment, Path), ("account" = VarValue, Path)),
    responses((status = 200, body = Login)))]
pub(super) async fn delete(
    api: Api,
    caller: Caller,
    NamedLogin(name): NamedLogin,
) -> ApiResult<Login> {
    let login = api.proxy.vault.logins()?.remove(&name, &caller.actor).await?;
    api.proxy.vault.forget(&name);
    let login = login.ok_or_else(|| Problem::not_found(format!("there is no login {name}")))?;
    Ok(Json(login.into()))
}

/// List the logins
///
/// No token is in the response.
#[utoipa::path(get, path = "/v1/logins", operation_id = "listLogins", params(LoginPaging),
    responses((status = 200, body = Logins)))]
pub(super) async fn list(api: Api, Params(paging, _): Params<LoginPaging>) -> ApiResult<Logins> {
    let (after, size) = (paging.after.unwrap_or_default(), page_size(paging.limit, 100, MAX_PAGE)?);
    Ok(Json(Logins::page(api.proxy.vault.logins()?.list(&after, size + 1).await?, size)))
}

impl Logins {
    /// `found` has one more than `size` if there is a next page.
    pub fn page(mut found: Vec<LoginRecord>, size: usize) -> Self {
        let has_more = found.len() > size;
        found.truncate(size);
        let next = found.last().filter(|_| has_more).map(|login| login.name.to_string());
        Self { logins: found.into_iter().map(Login::from).collect(), next }
    }
}

impl From<LoginRecord> for Login {
    fn from(LoginRecord { name, created_at, expires_at, lost, .. }: LoginRecord) -> Self {
        Self { service: name.service, account: name.account, created_at, expires_at, lost }
    }
}

impl TryFrom<LoginClient> for OAuthClient {
    type Error = Problem;

    fn try_from(
        LoginClient { token_url, id, secret, resource }: LoginClient,
    ) -> Result<Self, Problem> {
        let is_safe = |url: &http::Uri| Origin::of_url(url).is_ok_and(|it| it.is_confidential());
        let token_url = token_url.parse().ok().filter(is_safe);
        let token_url =
            token_url.ok_or_else(|| Problem::bad_request("`token_url` is an https URL"))?;
        let configured = ConfiguredHosts::default();
        Ok(Self { token_url, id, secret: secret.map(|it| it.0), resource, configured })
    }
}
