//! The OAuth 2 client credentials grant (RFC 6749, section 4.4).

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Uri};
use serde_json::Value;

use super::source::FetchedSecret;
use super::{Unavailable, call, field, json};
use crate::domain::{Secret, SecretRef};
use crate::upstream::Upstream;

/// For a token that does not say how long it lasts.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(600);
/// Only these are logged: free text from a token server may quote the client's secret.
const ERRORS: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct OAuthClient {
    pub token_url: Uri,
    pub id: String,
    pub secret: SecretRef<String>,
    pub scopes: Vec<String>,
    pub audience: Option<String>,
}

#[derive(Clone, Copy)]
enum ClientAuth {
    Basic,
    InBody,
}

impl OAuthClient {
    pub async fn token(
        &self,
        upstream: &Upstream,
        secret: Secret,
    ) -> Result<FetchedSecret, Unavailable> {
        let requested_at = SystemTime::now();
        let mut response = call(upstream, self.request(&secret, ClientAuth::Basic)?).await?;
        // The standard obliges servers to take Basic, but many read only the body.
        if matches!(response.status().as_u16(), 400 | 401 | 403) {
            response = call(upstream, self.request(&secret, ClientAuth::InBody)?).await?;
        }
        let (status, body) = (response.status(), json::<Value>(&response));
        if !status.is_success() {
            let body = body.unwrap_or_default();
            let error = ERRORS.into_iter().find(|known| body["error"] == *known).unwrap_or("");
            return Err(Unavailable::of_status(status, format!("it responded {status} {error}")));
        }
        let body = body?;
        let seconds = match &body["expires_in"] {
            Value::String(text) => text.parse().ok(),
            number => number.as_f64(),
        };
        let lifetime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let lifetime = lifetime.filter(|it| !it.is_zero()).unwrap_or(ASSUMED_LIFETIME);
        let mut fetched =
            FetchedSecret::token(field(&body, "access_token")?)?.lasting(requested_at, lifetime);
        fetched.secrets.push(secret);
        Ok(fetched)
    }

    fn request(&self, secret: &Secret, login: ClientAuth) -> Result<Request<Bytes>, http::Error> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials");
        if !self.scopes.is_empty() {
            form.append_pair("scope", &self.scopes.join(" "));
        }
        if let Some(audience) = &self.audience {
            form.append_pair("audience", audience);
        }
        let mut request = Request::post(&self.token_url)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(ACCEPT, "application/json");
        match login {
            ClientAuth::Basic => {
                let halves = [&self.id, secret.expose()]
                    .map(|half| form_urlencoded::byte_serialize(half.as_bytes()).collect());
                let pair = STANDARD.encode(<[String]>::join(&halves, ":"));
                request = request.header(AUTHORIZATION, format!("Basic {pair}"));
            }
            ClientAuth::InBody => {
                form.append_pair("client_id", &self.id);
                form.append_pair("client_secret", secret.expose());
            }
        }
        request.body(form.finish().into())
    }
}
