//! Who may call the API, and what a browser may do with the responses.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, header};

use super::Problem;
use crate::domain::Secret;

/// No markup can be made from text, and nothing is loaded from, or sent to, another origin.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub struct AdminTokens {
    pub full: Secret,
    pub read_only: Secret,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Full,
    ReadOnly,
}

/// Taken by a handler that only reads, but whose response would let its caller act.
pub struct FullAccess;

pub async fn check(
    State(tokens): State<Arc<AdminTokens>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let role = match bearer(request.headers()) {
        Some(token) if tokens.full.is(token) => Role::Full,
        Some(token) if tokens.read_only.is(token) => Role::ReadOnly,
        _ => return Err(Problem::unauthorized()),
    };
    if role == Role::ReadOnly && !request.method().is_safe() {
        return Err(Problem::read_only());
    }
    request.extensions_mut().insert(role);
    Ok(next.run(request).await)
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = token.trim();
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then_some(token.as_bytes())
}

impl<S: Sync> FromRequestParts<S> for FullAccess {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        (parts.extensions.get() == Some(&Role::Full)).then_some(Self).ok_or_else(Problem::read_only)
    }
}

pub async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}
