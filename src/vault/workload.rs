//! Access tokens of Anthropic and OpenAI, in exchange for a workload's identity token.

use std::time::SystemTime;

use http::Request;
use http::header::{CONTENT_TYPE, USER_AGENT};
use serde_json::Value;

use super::Unavailable;
use super::oauth2::{self, JWT_BEARER, TOKEN_EXCHANGE, TokenError};
use super::source::FetchedSecret;
use crate::credential::access_token::ANTHROPIC_OAUTH_BETA;
use crate::domain::{Federation, FederationProvider, Secret};
use crate::upstream::Upstream;

const FEDERATION_BETA: &str = "oidc-federation-2026-04-01";

/// `is_users` says that the identity token was given with a session.
pub async fn token(
    upstream: &Upstream,
    federation: &Federation,
    identity: Secret,
    is_users: bool,
) -> Result<FetchedSecret, Unavailable> {
    let mut request = Request::post(&federation.token_url)
        .header(CONTENT_TYPE, "application/json")
        .header(USER_AGENT, "postern");
    let (grant, field) = match federation.provider {
        FederationProvider::Anthropic => {
            let betas = format!("{ANTHROPIC_OAUTH_BETA},{FEDERATION_BETA}");
            request = request.header("anthropic-beta", betas);
            (JWT_BEARER, "assertion")
        }
        FederationProvider::Openai => (TOKEN_EXCHANGE, "subject_token"),
    };
    let ids = federation.fields.iter().map(|(name, value)| (*name, value.as_str()));
    let body = Value::from_iter(ids.chain([("grant_type", grant), (field, identity.expose())]));
    let asked = SystemTime::now();
    let response = oauth2::send(upstream, request.body(body.to_string().into())).await;
    let response = response.map_err(|error| match error {
        TokenError::Refused { status, .. } if matches!(status.as_u16(), 400 | 401 | 403) => {
            let why = format!("{error}; check the identity token and `workload_identity`");
            // An identity token may be stale or spent until its file is next written, while the
            // access token that it gave is still good.
            if is_users { Unavailable::NeedsLogin(why) } else { Unavailable::Outage(why) }
        }
        other => other.into(),
    })?;
    let mut fetched = FetchedSecret::issued(&response, asked)?;
    fetched.secrets.push(identity);
    Ok(fetched)
}
