//! Google's access tokens, from a credentials file or from the machine's own service account.

pub mod ambient;

use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use serde_json::json;

use super::oauth2::{self, ASSUMED_LIFETIME, JWT_BEARER, TOKEN_EXCHANGE};
use super::source::FetchedSecret;
use super::{Key, Unavailable, call, field, jwt, local};
use crate::credential::google::{
    Author, GoogleCredentials, GoogleGrant, Impersonation, SubjectSource, TOKEN_URL,
};
use crate::domain::{Secret, Time};
use crate::files::Writable;
use crate::upstream::Upstream;

const LOGIN: &str = "gcloud auth application-default login";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";

/// A file of credentials says what Postern reads and where it sends that, so a sandbox must not choose.
pub fn author_of(file: &Path) -> Author {
    let is_safe = std::path::absolute(file).is_ok_and(|it| Writable::read().around(&it).is_none());
    if is_safe { Author::Operator } else { Author::Sandbox }
}

pub async fn token(
    upstream: &Upstream,
    credentials: &Secret,
    author: Author,
) -> Result<FetchedSecret, Unavailable> {
    let GoogleCredentials { grant, impersonation } = GoogleCredentials::parse(credentials, author)
        .map_err(|why| Unavailable::Withheld(why.0))?;
    // The credentials are there, so what else is absent is no user's lack of them.
    let own = granted(upstream, &grant, author).await.map_err(Unavailable::required)?;
    match (impersonation, &own.key) {
        (Some(account), Key::Token(token)) => {
            impersonate(upstream, &account, token).await.map_err(Unavailable::required)
        }
        _ => Ok(own),
    }
}

async fn granted(
    upstream: &Upstream,
    grant: &GoogleGrant,
    author: Author,
) -> Result<FetchedSecret, Unavailable> {
    let (assertion, identity);
    let (url, form) = match grant {
        GoogleGrant::AccessToken(token) => return FetchedSecret::token(token.clone()),
        GoogleGrant::ServiceAccount { token_url, email, key_id, key } => {
            let claims = json!({ "iss": email, "scope": SCOPE, "aud": TOKEN_URL });
            assertion = jwt::sign(key, key_id.as_deref(), claims)
                .map_err(|why| why.about("`private_key`"))?;
            (token_url, vec![("grant_type", JWT_BEARER), ("assertion", assertion.expose())])
        }
        // Google does not rotate these, so each node can refresh for itself.
        GoogleGrant::User { token_url, client_id, client_secret, refresh_token } => {
            let form = vec![
                ("grant_type", "refresh_token"),
                ("client_id", client_id.as_str()),
                ("client_secret", client_secret.expose()),
                ("refresh_token", refresh_token.expose()),
            ];
            (token_url, form)
        }
        GoogleGrant::External { token_url, audience, subject, subject_type, subject_field } => {
            identity = subject_token(upstream, subject, subject_field.as_deref())
                .await
                .map_err(|why| why.about("`credential_source`"))?;
            let form = vec![
                ("grant_type", TOKEN_EXCHANGE),
                ("audience", audience.as_str()),
                ("scope", SCOPE),
                ("requested_token_type", ACCESS_TOKEN),
                ("subject_token", identity.expose()),
                ("subject_token_type", subject_type.as_str()),
            ];
            (token_url, form)
        }
    };
    let asked = SystemTime::now();
    let request = Request::post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let request = request.body(oauth2::encode_form(&form).into());
    let response = oauth2::send(upstream, request).await.map_err(|error| {
        match grant {
            _ if !error.is_of_the_grant() => error.into(),
            _ if author == Author::User => Unavailable::NeedsLogin(error.to_string()),
            GoogleGrant::User { .. } => Unavailable::NeedsLogin(format!("{error}; run `{LOGIN}`")),
            _ => error.into(),
        }
        .about(url)
    })?;
    FetchedSecret::issued(&response, asked)
}

async fn subject_token(
    upstream: &Upstream,
    source: &SubjectSource,
    member: Option<&str>,
) -> Result<Secret, Unavailable> {
    let text = match source {
        SubjectSource::File(path) => local::file(path).await?,
        SubjectSource::Url(url, headers) => {
            let mut request = Request::get(url).header(USER_AGENT, "postern").body(Bytes::new())?;
            request.headers_mut().extend(headers.clone());
            let response = call(upstream, request).await?;
            let status = response.status();
            if !status.is_success() {
                return Err(Unavailable::of_status(status, format!("it responded {status}")));
            }
            local::decode(response.body())?
        }
    };
    let Some(member) = member else { return Ok(text) };
    let fields = serde_json::from_str(text.expose());
    field(&fields.map_err(|_| Unavailable::Outage("it is not JSON".into()))?, member)
}

async fn impersonate(
    upstream: &Upstream,
    Impersonation { url, delegates }: &Impersonation,
    token: &Secret,
) -> Result<FetchedSecret, Unavailable> {
    let request = Request::post(url)
        .header(AUTHORIZATION, format!("Bearer {}", token.expose()))
        .header(CONTENT_TYPE, "application/json")
        .body(json!({ "scope": [SCOPE], "delegates": delegates }).to_string().into());
    let asked = SystemTime::now();
    let response = oauth2::send(upstream, request).await;
    let response = response.map_err(|error| Unavailable::from(error).about(url))?;
    let end = response["expireTime"].as_str().and_then(|text| text.parse::<Time>().ok());
    let lifetime = end.map_or(ASSUMED_LIFETIME, |end| end.since(Time::now()));
    Ok(FetchedSecret::token(field(&response, "accessToken")?)?.lasting(asked, lifetime))
}
