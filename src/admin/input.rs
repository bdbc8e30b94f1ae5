//! Reading a call strictly: a misspelt filter must not widen what a call ends.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::StatusCode;
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use utoipa::{IntoParams, ToSchema};

use super::Problem;
use crate::domain::Segment;

const MAX_BODY: usize = 256 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A JSON object, whatever the `Content-Type`. No body is an empty one.
pub struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let reading = Limited::new(request.into_body(), MAX_BODY).collect();
        let bytes = match tokio::time::timeout(BODY_TIMEOUT, reading).await {
            Ok(Ok(body)) => body.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                let message = format!("a body is at most {MAX_BODY} bytes");
                return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message));
            }
            _ => return Err(Problem::bad_request("the body did not arrive whole")),
        };
        let json = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            [] => b"{}",
            json @ [b'{', ..] => json,
            _ => return Err(Problem::bad_request("the body must be a JSON object")),
        };
        let mut reader = serde_json::Deserializer::from_slice(json);
        let value = serde_path_to_error::deserialize(&mut reader).map_err(Problem::bad_request)?;
        reader.end().map_err(Problem::bad_request)?;
        Ok(Self(value))
    }
}

/// A query that holds the parameters of `A` and `B`, and no others.
pub struct Params<A, B = Nothing>(pub A, pub B);

#[derive(Deserialize, IntoParams)]
pub struct Nothing {}

impl<S, A, B> FromRequestParts<S> for Params<A, B>
where
    S: Sync,
    A: DeserializeOwned + IntoParams,
    B: DeserializeOwned + IntoParams,
{
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = parts.uri.query().unwrap_or_default().as_bytes();
        let known = [A::into_params(|| None), B::into_params(|| None)].concat();
        for (name, value) in form_urlencoded::parse(query) {
            if !known.iter().any(|parameter| parameter.name == name) {
                let names: Vec<_> = known.iter().map(|parameter| &*parameter.name).collect();
                let takes = if names.is_empty() { "none".into() } else { names.join(", ") };
                let message = format!("unknown parameter {name:?}; this call takes {takes}");
                return Err(Problem::bad_request(message));
            }
            if value.is_empty() {
                return Err(Problem::bad_request(format!("the parameter `{name}` is empty")));
            }
        }
        Ok(Self(parse(query)?, parse(query)?))
    }
}

fn parse<T: DeserializeOwned>(query: &[u8]) -> Result<T, Problem> {
    serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(query))
        .map_err(Problem::bad_request)
}

/// The last name in the path.
pub struct Name(pub Segment);

impl<S: Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let last = path_names(parts).await?.pop();
        last.map(Self).ok_or_else(|| Problem::not_found("the path names nothing"))
    }
}

pub async fn path_names(parts: &mut Parts) -> Result<Vec<Segment>, Problem> {
    let names = Path::<Vec<String>>::from_request_parts(parts, &()).await;
    names.map_err(Problem::bad_request)?.iter().map(|name| Ok(name.parse()?)).collect()
}

/// A length of time, such as `30m` or `1h 30m`. A number counts as seconds.
#[derive(ToSchema)]
#[schema(value_type = String, example = "30m")]
pub struct Span(pub Duration);

impl Span {
    pub fn positive(self, field: &str) -> Result<Duration, Problem> {
        let span = Some(self.0).filter(|span| !span.is_zero());
        span.ok_or_else(|| Problem::bad_request(format!("`{field}` is zero")))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let span = match serde_json::Value::deserialize(input)? {
            serde_json::Value::String(text) => humantime::parse_duration(text.trim()).ok(),
            number => number.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        };
        span.map(Self).ok_or_else(|| D::Error::custom("expected a time such as \"30m\" or \"8h\""))
    }
}

/// How many items a page has.
pub fn page_size(requested: Option<usize>, default: usize, max: usize) -> Result<usize, Problem> {
    Some(requested.unwrap_or(default))
        .filter(|size| (1..=max).contains(size))
        .ok_or_else(|| Problem::bad_request(format!("`limit` is from 1 to {max}")))
}
