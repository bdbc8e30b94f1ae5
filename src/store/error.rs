//! How a call to the store fails.

use std::time::Duration;

use crate::domain::{Code, Refusal};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    #[error("{0}")]
    Conflict(String),
    #[error("there is no such session")]
    NotFound,
    #[error("{0}")]
    Invalid(String),
    /// It is well formed, and above a ceiling.
    #[error("{0}")]
    Forbidden(String),
}

impl StoreError {
    pub(super) fn timed_out(limit: Duration) -> Self {
        Self::Unavailable(format!("no response in {limit:?}"))
    }
}

/// What a sandbox is told. The cause may name hosts and files, so it stays in the log.
pub fn unavailable() -> Refusal {
    Refusal::new(Code::StoreUnavailable, "Postern cannot reach its store").fix("try again shortly")
}
