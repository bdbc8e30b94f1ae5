//! Calls to an OAuth 2 token endpoint (RFC 6749), and the grants that keep no state.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use http::{Request, StatusCode, Uri};
use serde_json::Value;

use super::source::FetchedSecret;
use super::{Unavailable, json};
use crate::domain::{ConfiguredHosts, OAuthSettings, Secret};
use crate::upstream::{Upstream, WasSent};

/// For a token that does not say how long it lasts.
pub const ASSUMED_LIFETIME: Duration = Duration::from_secs(600);
pub(super) const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
pub(super) const TOKEN_EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
/// Only the errors of these three lists are logged: free text from a server may quote a secret.
const OF_THE_REQUEST: [&str; 8] = [
    "invalid_request",
    "invalid_client",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
    "invalid_target",
    "temporarily_unavailable",
    // GitHub's word for `invalid_client`.
    "incorrect_client_credentials",
];
/// The standard's word, then GitHub's, Slack's and OpenAI's three.
const OF_THE_GRANT: [&str; 6] = [
    "invalid_grant",
    "bad_refresh_token",
    "invalid_refresh_token",
    "refresh_token_expired",
    "refresh_token_invalidated",
    "refresh_token_reused",
];
const OF_A_DEVICE_CODE: [&str; 4] =
    ["authorization_pending", "slow_down", "access_denied", "expired_token"];
/// Stands for any other error.
const UNRECOGNISED: &str = "with an unrecognised error";
const REFRESH: (&str, &str) = ("grant_type", "refresh_token");

#[derive(Debug, Clone)]
pub struct OAuthClient {
    pub token_url: Uri,
    pub id: Option<String>,
    pub secret: Option<Secret>,
    /// Named in each request.
    pub resource: Option<String>,
    pub configured: ConfiguredHosts,
}

/// What a token endpoint gave.
#[derive(Debug, Clone, Default)]
pub struct Tokens {
    pub access: Option<Secret>,
    pub refresh: Option<Secret>,
    pub lifetime: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("{0}")]
    NotSent(String),
    /// The server says that it issued nothing.
    #[error("it responded {status} {error}")]
    Refused { status: StatusCode, error: &'static str },
    /// It may have acted on the request.
    #[error("{0}")]
    Unknown(String),
}

#[derive(Clone, Copy)]
enum ClientAuth {
    Basic,
    InBody,
}

impl OAuthClient {
    /// `None` if the settings leave the endpoint to discovery.
    pub fn of(settings: &OAuthSettings, secret: Option<Secret>) -> Option<Self> {
        let (id, resource) = (settings.client_id.clone(), settings.resource.clone());
        let (token_url, configured) = (settings.token_url.clone()?, settings.hosts());
        Some(Self { token_url, id, secret, resource, configured })
    }

    /// As JSON, with its secret in clear.
    pub fn exposed(&self) -> Value {
        serde_json::json!({
            "token_url": self.token_url.to_string(),
            "id": self.id,
            "secret": self.secret.as_ref().map(Secret::expose),
            "resource": self.resource,
        })
    }

    /// By client credentials, or in exchange for a `subject` token of the given type.
    pub(super) async fn access_token(
        &self,
        upstream: &Upstream,
        settings: &OAuthSettings,
        subject: Option<(&Secret, &str)>,
    ) -> Result<FetchedSecret, TokenError> {
        let (requested_at, scope) = (SystemTime::now(), settings.scopes.join(" "));
        let mut form = match subject {
            None => vec![("grant_type", "client_credentials")],
            Some((token, kind)) => vec![
                ("grant_type", TOKEN_EXCHANGE),
                ("subject_token", token.expose()),
                ("subject_token_type", kind),
            ],
        };
        form.extend([("scope", &*scope), ("audience", settings.audience.as_deref().unwrap_or(""))]);
        let Tokens { access, lifetime, .. } = self.tokens(upstream, &form).await?;
        let fetched = access.and_then(|token| FetchedSecret::token(token).ok());
        let mut fetched = fetched.ok_or_else(TokenError::no_token)?;
        fetched.secrets.extend(self.secret.iter().chain(subject.map(|it| it.0)).cloned());
        Ok(fetched.lasting(requested_at, lifetime.unwrap_or(ASSUMED_LIFETIME)))
    }

    /// `Refused` only where the server is known not to have spent the token, or never to take it.
    pub(super) async fn refresh(
        &self,
        upstream: &Upstream,
        token: &str,
    ) -> Result<Tokens, TokenError> {
        let outcome = self.tokens(upstream, &[REFRESH, ("refresh_token", token)]).await;
        outcome.map_err(|failure| match failure {
            TokenError::Refused { status, error }
                if status != StatusCode::TOO_MANY_REQUESTS
                    && !OF_THE_REQUEST.contains(&error)
                    && !failure.is_of_the_grant() =>
            {
                TokenError::Unknown(failure.to_string())
            }
            _ => failure,
        })
    }

    pub async fn tokens(
        &self,
        upstream: &Upstream,
        form: &[(&str, &str)],
    ) -> Result<Tokens, TokenError> {
        let body = self.post(upstream, &self.token_url, form).await?;
        let token = |key: &str| {
            let is_usable = |text: &&str| !text.is_empty() && !text.contains(char::is_control);
            body[key].as_str().map(str::trim).filter(is_usable).map(Secret::new)
        };
        let (access, refresh) = (token("access_token"), token("refresh_token"));
        if access.is_none() && refresh.is_none() {
            return Err(TokenError::no_token());
        }
        Ok(Tokens { access, refresh, lifetime: seconds(&body["expires_in"]) })
    }

    /// Sends a form as this client, without its empty fields.
    pub async fn post(
        &self,
        upstream: &Upstream,
        url: &Uri,
        form: &[(&str, &str)],
    ) -> Result<Value, TokenError> {
        let may_resend = |status, error| match error {
            _ if OF_THE_REQUEST.contains(&error) => true,
            // Any other response may have spent a refresh token.
            _ if form.contains(&REFRESH) => status == StatusCode::UNAUTHORIZED && error.is_empty(),
            _ => matches!(error, "" | UNRECOGNISED),
        };
        if self.secret.is_some() {
            match send(upstream, self.request(url, form, ClientAuth::Basic)).await {
                // The standard obliges servers to take Basic, but many read only the body.
                Err(TokenError::Refused { status, error })
                    if matches!(status.as_u16(), 200 | 400 | 401 | 403)
                        && may_resend(status, error) => {}
                outcome => return outcome,
            }
        }
        send(upstream, self.request(url, form, ClientAuth::InBody)).await
    }

    fn request(
        &self,
        url: &Uri,
        fields: &[(&str, &str)],
        login: ClientAuth,
    ) -> Result<Request<Bytes>, http::Error> {
        let id = self.id.as_deref().unwrap_or("");
        let secret = self.secret.as_ref().map_or("", Secret::expose);
        let mut fields = [fields, &[("resource", self.resource.as_deref().unwrap_or(""))]].concat();
        let mut request = Request::post(url)
            .extension(self.configured.clone())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(ACCEPT, "application/json");
        match login {
            ClientAuth::Basic => {
                let halves = [id, secret]
                    .map(|half| form_urlencoded::byte_serialize(half.as_bytes()).collect());
                let pair = STANDARD.encode(<[String]>::join(&halves, ":"));
                request = request.header(AUTHORIZATION, format!("Basic {pair}"));
            }
            ClientAuth::InBody => fields.extend([("client_id", id), ("client_secret", secret)]),
        }
        request.body(encode_form(&fields).into())
    }
}

/// Leaves out the empty fields.
pub fn encode_form(fields: &[(&str, &str)]) -> String {
    let given = fields.iter().filter(|(_, value)| !value.is_empty());
    form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
}

/// A time above zero, as a number or as text.
pub fn seconds(value: &Value) -> Option<Duration> {
    let seconds = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero())
}

pub(super) async fn send(
    upstream: &Upstream,
    request: Result<Request<Bytes>, http::Error>,
) -> Result<Value, TokenError> {
    let mut request = request.map_err(|error| TokenError::NotSent(error.to_string()))?;
    let was_sent = WasSent::default();
    request.extensions_mut().insert(was_sent.clone());
    let response = upstream.fetch(request).await.map_err(|refusal| match was_sent.get() {
        true => TokenError::Unknown(refusal.message),
        false => TokenError::NotSent(refusal.message),
    })?;
    let (status, body) = (response.status(), json::<Value>(&response).unwrap_or_default());
    let mut known = OF_THE_REQUEST.into_iter().chain(OF_THE_GRANT).chain(OF_A_DEVICE_CODE);
    let other = if body["error"].is_null() { "" } else { UNRECOGNISED };
    // OpenAI's error is an object.
    let code = body["error"].get("code").unwrap_or(&body["error"]);
    let error = known.find(|known| code == *known).unwrap_or(other);
    // A gateway's error says nothing of what the server behind it did.
    let says_later = error == "temporarily_unavailable"
        || (status == StatusCode::SERVICE_UNAVAILABLE
            && response.headers().contains_key(RETRY_AFTER));
    // GitHub and Slack send their errors with 200.
    let is_error = !body["error"].is_null() && body["access_token"].is_null();
    match status {
        _ if status.is_server_error() && !says_later => {
            Err(TokenError::Unknown(format!("it responded {status} {error}")))
        }
        _ if is_error || !status.is_success() => Err(TokenError::Refused { status, error }),
        _ => Ok(body),
    }
}

impl TokenError {
    pub(super) fn no_token() -> Self {
        Self::Unknown("the response holds no access token".into())
    }

    /// The server will never take the token that was presented.
    pub(super) fn is_of_the_grant(&self) -> bool {
        matches!(self, Self::Refused { error, .. } if OF_THE_GRANT.contains(error))
    }
}

impl From<TokenError> for Unavailable {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Refused { status, .. } => Self::of_status(status, error.to_string()),
            TokenError::NotSent(why) | TokenError::Unknown(why) => Self::Outage(why),
        }
    }
}
