//! Dynamic database credentials: getting, renewing and revoking their leases.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde_json::{Value, json};

use super::VaultClient;
use super::api::accepted;
use crate::domain::Secret;
use crate::vault::{Unavailable, field};

const GONE: [&str; 3] = ["lease not found", "invalid lease", "lease expired"];

pub struct Leased {
    pub id: String,
    pub user: String,
    pub password: Secret,
    pub duration: Duration,
}

impl VaultClient {
    /// Each call has Vault make a new role.
    pub async fn lease(&self, path: &str) -> Result<Leased, Unavailable> {
        let ask = |token| async move { accepted(&self.api.get(path, &token).await?) };
        let body = self.with_token(ask).await?;
        let id = body["lease_id"].as_str().filter(|id| !id.is_empty());
        let unleased =
            || Unavailable::Withheld("it has no lease: end the reference with #KEY".into());
        Ok(Leased {
            id: id.ok_or_else(unleased)?.into(),
            user: field(&body["data"], "username")?.expose().into(),
            password: field(&body["data"], "password")?,
            duration: duration(&body),
        })
    }

    /// How long the lease lasts from now. Zero if Vault no longer has it.
    pub async fn renew(&self, id: &str) -> Result<Duration, Unavailable> {
        self.with_token(|token| async move {
            let body = Some(json!({ "lease_id": id }));
            let response =
                self.api.call(Method::PUT, "sys/leases/renew", Some(&token), body).await?;
            Ok(unless_gone(&response)?.map_or(Duration::ZERO, |body| duration(&body)))
        })
        .await
    }

    /// The id is in the path, so that a policy can allow only one role's leases.
    pub async fn revoke(&self, id: &str) -> Result<(), Unavailable> {
        self.with_token(|token| async move {
            let location = format!("sys/leases/revoke/{id}");
            let response = self.api.call(Method::PUT, &location, Some(&token), None).await?;
            if response.status().is_success() { Ok(()) } else { unless_gone(&response).map(drop) }
        })
        .await
    }
}

/// `None` if Vault no longer has the lease.
fn unless_gone(response: &Response<Bytes>) -> Result<Option<Value>, Unavailable> {
    match accepted(response) {
        // Vault also responds with 400 when it cannot reach the database.
        Err(why) if response.status() == StatusCode::BAD_REQUEST => {
            let why = why.to_string();
            let is_gone = GONE.iter().any(|words| why.contains(words));
            is_gone.then_some(None).ok_or(Unavailable::Outage(why))
        }
        body => body.map(Some),
    }
}

fn duration(body: &Value) -> Duration {
    Duration::from_secs(body["lease_duration"].as_u64().unwrap_or(0).min(u32::MAX.into()))
}
