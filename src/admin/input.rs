//! Reading a call strictly: a misspelt filter must not widen what a call ends.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use bytes::Bytes;
use http::request::Parts;
use http::{StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Problem;
pub use super::span::Span;
use crate::domain::Segment;

const MAX_BODY: usize = 256 << 10;
const MAX_SEARCH: usize = 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A JSON object, whatever the `Content-Type`. No body, or `null`, is an empty one.
pub struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let bytes = read_body(request.into_body()).await?;
        let json = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            b"" | b"null" => b"{}",
            json @ [b'{', ..] => json,
            _ => return Err(Problem::bad_request("the body must be a JSON object")),
        };
        let mut reader = serde_json::Deserializer::from_slice(json);
        let value = serde_path_to_error::deserialize(&mut reader).map_err(Problem::bad_request)?;
        reader.end().map_err(Problem::bad_request)?;
        Ok(Self(value))
    }
}

pub async fn read_body(body: axum::body::Body) -> Result<Bytes, Problem> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let message = format!("a body is at most {MAX_BODY} bytes");
            Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message))
        }
        _ => Err(Problem::bad_request("the body did not arrive whole")),
    }
}

/// A query with the parameters of `A` and `B`. [`check_query`] has refused any others.
pub struct Params<A, B = Nothing>(pub A, pub B);

#[derive(Deserialize)]
pub struct Nothing {}

impl<S, A, B> FromRequestParts<S> for Params<A, B>
where
    S: Sync,
    A: DeserializeOwned,
    B: DeserializeOwned,
{
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = parts.uri.query().unwrap_or_default().as_bytes();
        Ok(Self(parse(query)?, parse(query)?))
    }
}

pub fn check_query(target: &Uri, known: &[String]) -> Result<(), Problem> {
    for (name, value) in form_urlencoded::parse(target.query().unwrap_or_default().as_bytes()) {
        if !known.iter().any(|known| *known == name) {
            let takes = if known.is_empty() { "none".into() } else { known.join(", ") };
            let message = format!("unknown parameter {name:?}; this call takes {takes}");
            return Err(Problem::bad_request(message));
        }
        if value.is_empty() {
            return Err(Problem::bad_request(format!("the parameter `{name}` is empty")));
        }
    }
    Ok(())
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

/// How many items a page has.
pub fn page_size(requested: Option<usize>, default: usize, max: usize) -> Result<usize, Problem> {
    Some(requested.unwrap_or(default))
        .filter(|size| (1..=max).contains(size))
        .ok_or_else(|| Problem::bad_request(format!("`limit` is from 1 to {max}")))
}

pub fn check_search(text: Option<&str>) -> Result<(), Problem> {
    match text.is_some_and(|text| text.chars().count() > MAX_SEARCH) {
        true => Err(Problem::bad_request(format!("`search` is at most {MAX_SEARCH} characters"))),
        false => Ok(()),
    }
}
