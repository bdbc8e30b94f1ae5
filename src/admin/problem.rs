//! How a call fails.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::domain::Invalid;
use crate::store::StoreError;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub error: Problem,
}

#[derive(Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    #[serde(skip)]
    pub status: StatusCode,
    /// `bad_request`, `invalid_config`, `unauthorized`, `read_only`, `forbidden`, `not_found`,
    /// `method_not_allowed`, `conflict`, `cursor_lost`, `too_large`, `firewall_down` or
    /// `store_unavailable`.
    pub code: String,
    pub message: String,
}

impl Problem {
    pub(super) fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self { status, code: code.into(), message: message.to_string() }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub(super) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub(super) fn wrong_method() -> Self {
        let message = "this path does not take that method: see /openapi.json";
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    }

    pub(super) fn unauthorized() -> Self {
        let message = "send `Authorization: Bearer TOKEN`, with a named token that is neither \
                       expired nor revoked, or the content of admin.token in Postern's state folder";
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }

    pub(super) fn read_only(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, "read_only", message)
    }

    pub(super) fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Self::bad_request(invalid)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Invalid(_) => Self::bad_request(error),
            StoreError::Forbidden(_) => Self::forbidden(error),
            StoreError::NotFound => Self::not_found(error),
            StoreError::Conflict(_) => Self::new(StatusCode::CONFLICT, "conflict", error),
            StoreError::Unavailable(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", error)
            }
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        let advice = advice.map(|(name, value)| [(name, HeaderValue::from_static(value))]);
        (self.status, advice, Json(Failure { error: self })).into_response()
    }
}
