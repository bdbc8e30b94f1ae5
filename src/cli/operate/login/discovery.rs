//! Finding where a service's users log in (RFC 9728, RFC 8414), and registering there (RFC 7591).

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, Uri};
use serde::Deserialize;
use serde_json::{Value, json};

use super::device::GRANT_TYPE as DEVICE_CODE;
use crate::cli::terminal::printable;
use crate::domain::{ConfiguredHosts, OAuthSettings, Origin, Secret};
use crate::framing::challenge;
use crate::upstream::Upstream;

/// The config's settings, with what they left out.
pub struct Discovered {
    pub settings: OAuthSettings,
    pub configured: ConfiguredHosts,
    registration_url: Option<Uri>,
    /// The server says that it names itself when the browser returns (RFC 9207).
    pub sends_issuer: bool,
}

#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Vec<String>,
    scopes_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct ServerMetadata {
    issuer: String,
    token_endpoint: String,
    authorization_endpoint: Option<String>,
    device_authorization_endpoint: Option<String>,
    registration_endpoint: Option<String>,
    scopes_supported: Option<Vec<String>>,
    code_challenge_methods_supported: Option<Vec<String>>,
    authorization_response_iss_parameter_supported: Option<bool>,
}

pub async fn discover(upstream: &Upstream, given: &OAuthSettings) -> Result<Discovered> {
    let (mut settings, configured) = (given.clone(), given.hosts());
    let Some(start) = given.discovery_url() else {
        return Ok(Discovered {
            settings,
            configured,
            registration_url: None,
            sends_issuer: false,
        });
    };
    // A remote server must not be able to point Postern at this machine's own ports.
    let needs_tls = Origin::of_url(&start.parse()?)?.tls;
    let url = |text: &str| {
        let is_safe = |it: Origin| it.tls || (!needs_tls && it.is_confidential());
        let url = text.parse().ok().filter(|url| Origin::of_url(url).is_ok_and(is_safe));
        url.with_context(|| format!("the server names {text:?}, which is not an https URL"))
    };
    let issuer = match &given.issuer {
        Some(issuer) => issuer.clone(),
        None => issuer_of(upstream, &configured, &url(start)?, &url, &mut settings).await?,
    };
    let (origin, path) = split(&url(&issuer)?);
    let mut places = vec![
        format!("{origin}/.well-known/oauth-authorization-server{path}"),
        format!("{origin}/.well-known/openid-configuration{path}"),
        format!("{origin}{path}/.well-known/openid-configuration"),
    ];
    places.dedup();
    let server: ServerMetadata = first_document(upstream, &configured, &places)
        .await?
        .with_context(|| format!("{issuer:?} publishes no metadata: put its URLs in `oauth2`"))?;
    ensure!(
        server.issuer.trim_end_matches('/') == issuer.trim_end_matches('/'),
        "the metadata of {issuer:?} is that of {:?}",
        server.issuer
    );
    let lacks_pkce = (server.code_challenge_methods_supported.as_ref())
        .map_or(given.issuer.is_none(), |all| !all.iter().any(|method| method == "S256"));
    let found = |endpoint: Option<String>| endpoint.as_deref().map(url).transpose();
    let authorization_url = found(server.authorization_endpoint.filter(|_| !lacks_pkce))?;
    settings.authorization_url = settings.authorization_url.or(authorization_url);
    settings.device_url = settings.device_url.or(found(server.device_authorization_endpoint)?);
    settings.token_url = settings.token_url.or(Some(url(&server.token_endpoint)?));
    settings.issuer = Some(server.issuer);
    // An OpenID provider gives no refresh token without it.
    let offline = "offline_access".to_owned();
    if server.scopes_supported.is_some_and(|all| all.contains(&offline))
        && !settings.scopes.is_empty()
        && !settings.scopes.contains(&offline)
    {
        settings.scopes.push(offline);
    }
    let sends_issuer = server.authorization_response_iss_parameter_supported == Some(true);
    Ok(Discovered {
        settings,
        configured,
        registration_url: found(server.registration_endpoint)?,
        sends_issuer,
    })
}

/// Asks an MCP server for its authorization server, and for its own name and scopes.
async fn issuer_of(
    upstream: &Upstream,
    configured: &ConfiguredHosts,
    resource: &Uri,
    url: &impl Fn(&str) -> Result<Uri>,
    settings: &mut OAuthSettings,
) -> Result<String> {
    let refusal = upstream.fetch(Request::get(resource).body(Bytes::new())?).await?;
    let parameter = |name| {
        let mut headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        headers.find_map(|header| challenge::parameter(header.to_str().ok()?, "Bearer", name))
    };
    let (origin, path) = split(resource);
    let named = parameter("resource_metadata").as_deref().map(url).transpose()?;
    let usual = [&*path, ""].map(|it| format!("{origin}/.well-known/oauth-protected-resource{it}"));
    let places: Vec<_> = named.iter().map(Uri::to_string).chain(usual).collect();
    let Some(metadata) = first_document::<ResourceMetadata>(upstream, configured, &places).await?
    else {
        // Before its revision of June 2025, MCP had the server be its own issuer.
        return Ok(origin);
    };
    // Or it could obtain a token that is meant for another.
    let (its_origin, its_path) = split(&url(&metadata.resource)?);
    ensure!(
        its_origin == origin && format!("{path}/").starts_with(&format!("{its_path}/")),
        "{resource} says that it is {:?}",
        metadata.resource
    );
    settings.resource = Some(metadata.resource);
    if settings.scopes.is_empty() {
        let asked = parameter("scope").map(|it| it.split_whitespace().map(Into::into).collect());
        settings.scopes = asked.or(metadata.scopes_supported).unwrap_or_default();
    }
    metadata.authorization_servers.into_iter().next().context("it names no authorization server")
}

/// The origin, and the path with no final slash.
fn split(url: &Uri) -> (String, String) {
    let authority = url.authority().map_or("", http::uri::Authority::as_str);
    let origin = format!("{}://{authority}", url.scheme_str().unwrap_or_default());
    (origin.to_ascii_lowercase(), url.path().trim_end_matches('/').to_owned())
}

async fn first_document<T: serde::de::DeserializeOwned>(
    upstream: &Upstream,
    configured: &ConfiguredHosts,
    places: &[String],
) -> Result<Option<T>> {
    for place in places {
        let request = Request::get(place).header(ACCEPT, "application/json");
        let request = request.extension(configured.clone()).body(Bytes::new())?;
        let response = upstream.fetch(request).await?;
        if response.status().is_success()
            && let Ok(document) = serde_json::from_slice(response.body())
        {
            return Ok(Some(document));
        }
    }
    Ok(None)
}

impl Discovered {
    /// Gives a new client's id and secret. Without a `redirect_url`, it is for device codes.
    pub async fn register(
        &self,
        upstream: &Upstream,
        redirect_url: Option<&str>,
    ) -> Result<(String, Option<Secret>)> {
        let url = self.registration_url.as_ref().context(
            "the server takes no new clients: register one there, and set `client_id` in `oauth2`",
        )?;
        let grant = if redirect_url.is_some() { "authorization_code" } else { DEVICE_CODE };
        let mut client = json!({
            "client_name": "Postern",
            "application_type": "native",
            "token_endpoint_auth_method": "none",
            "grant_types": [grant, "refresh_token"],
            "response_types": Vec::from_iter(redirect_url.map(|_| "code")),
            "redirect_uris": Vec::from_iter(redirect_url),
        });
        if !self.settings.scopes.is_empty() {
            client["scope"] = self.settings.scopes.join(" ").into();
        }
        let request = Request::post(url)
            .extension(self.configured.clone())
            .header(CONTENT_TYPE, "application/json");
        let response = upstream.fetch(request.body(client.to_string().into())?).await?;
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let Some(id) = body["client_id"].as_str().filter(|_| response.status().is_success()) else {
            let why = printable(body["error_description"].as_str().unwrap_or_default());
            bail!("{url} did not register Postern as a client: {} {why:.300}", response.status());
        };
        let secret = body["client_secret"].as_str().filter(|secret| !secret.is_empty());
        Ok((id.to_owned(), secret.map(Secret::new)))
    }
}
