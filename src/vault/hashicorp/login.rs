//! Logging in to Vault, and staying logged in.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::api::{VaultApi, accepted};
use crate::domain::{Secret, SecretRef, VaultAuth};
use crate::vault::{Unavailable, field, local, renewal};

const RETRY: Duration = Duration::from_secs(5);
/// How often a token that cannot be renewed is looked at again, in case it was replaced.
const RECHECK: Duration = Duration::from_secs(60);

pub struct VaultLogin {
    api: Arc<VaultApi>,
    auth: VaultAuth,
    lease: Mutex<Option<Lease>>,
    runtime: Handle,
    renewing: Once,
}

struct Lease {
    token: Secret,
    duration: Duration,
    renew_at: Instant,
}

impl VaultLogin {
    pub fn new(api: Arc<VaultApi>, auth: Option<VaultAuth>) -> Arc<Self> {
        Arc::new(Self {
            api,
            auth: auth.unwrap_or(VaultAuth::Token { token: SecretRef::Env("VAULT_TOKEN".into()) }),
            lease: Mutex::new(None),
            runtime: Handle::current(),
            renewing: Once::new(),
        })
    }

    pub async fn token(&self) -> Result<Secret, Unavailable> {
        let mut lease = self.lease.lock().await;
        if let Some(lease) = &*lease {
            return Ok(lease.token.clone());
        }
        let fresh = self.log_in().await?;
        let token = fresh.token.clone();
        // A token that was given is read each time, as an agent may replace it.
        *lease = Some(fresh).filter(|_| !matches!(self.auth, VaultAuth::Token { .. }));
        Ok(token)
    }

    async fn log_in(&self) -> Result<Lease, Unavailable> {
        // A failed login counts as an outage, since it does not show that any secret was withdrawn.
        let failed = |why: String| Unavailable::Outage(format!("cannot log in: {why}"));
        let (VaultAuth::Token { token: credential }
        | VaultAuth::AppRole { secret_id: credential, .. }
        | VaultAuth::Kubernetes { jwt: credential, .. }) = &self.auth;
        let credential = local::read(credential).await.map_err(|why| failed(why.to_string()))?;
        let (mount, body) = match &self.auth {
            VaultAuth::Token { .. } => return Ok(Lease::new(credential, Duration::ZERO)),
            VaultAuth::AppRole { mount, role_id, .. } => {
                (mount, json!({ "role_id": role_id, "secret_id": credential.expose() }))
            }
            VaultAuth::Kubernetes { mount, role, .. } => {
                (mount, json!({ "role": role, "jwt": credential.expose() }))
            }
        };
        let response =
            self.api.call(Method::POST, &format!("auth/{mount}/login"), None, Some(body)).await;
        let lease = response.and_then(|response| {
            let body = accepted(&response)?;
            Ok(Lease::new(field(&body["auth"], "client_token")?, duration(&body)))
        });
        // An error may quote what it refuses.
        lease.map_err(|why| failed(why.to_string().replace(credential.expose(), "***")))
    }

    pub async fn forget_if_dead(&self, token: &Secret) -> Result<bool, Unavailable> {
        let response = self.api.get("auth/token/lookup-self", token).await?;
        let is_dead = response.status() == StatusCode::FORBIDDEN;
        if is_dead {
            self.lease.lock().await.take_if(|lease| lease.token.is(token.expose().as_bytes()));
        }
        Ok(is_dead)
    }

    pub fn keep_alive(self: &Arc<Self>) {
        async fn renew_forever(login: Weak<VaultLogin>) {
            while let Some(login) = login.upgrade() {
                let wait = login.renew().await.unwrap_or_else(|why| {
                    tracing::debug!("cannot renew the Vault token: {why}");
                    RETRY
                });
                drop(login);
                sleep(wait).await;
            }
        }
        self.renewing.call_once(|| drop(self.runtime.spawn(renew_forever(Arc::downgrade(self)))));
    }

    /// Returns when to do it again.
    async fn renew(&self) -> Result<Duration, Unavailable> {
        let token = self.token().await?;
        let current =
            self.lease.lock().await.as_ref().map(|lease| (lease.duration, lease.renew_at));
        if let Some((_, due)) = current.filter(|(_, due)| *due > Instant::now()) {
            return Ok(due - Instant::now());
        }
        let response =
            self.api.call(Method::POST, "auth/token/renew-self", Some(&token), None).await?;
        let granted = match accepted(&response) {
            Ok(body) => duration(&body),
            Err(Unavailable::Withheld(_) | Unavailable::Missing(_)) => Duration::ZERO,
            Err(outage) => return Err(outage),
        };
        match current {
            Some((full, _)) if is_running_out(full, granted) => {
                *self.lease.lock().await = Some(self.log_in().await?);
                Ok(Duration::ZERO)
            }
            _ if granted.is_zero() => Ok(RECHECK),
            _ => Ok(renewal(granted)),
        }
    }
}

impl Lease {
    fn new(token: Secret, duration: Duration) -> Self {
        let wait = if duration.is_zero() { RECHECK } else { renewal(duration) };
        Self { token, duration, renew_at: Instant::now() + wait }
    }
}

/// Whether a renewal shows that the token is near its maximum lifetime. A shorter grant alone does
/// not, and a needless login could spend one use of the secret id.
fn is_running_out(full: Duration, granted: Duration) -> bool {
    granted < full.min(2 * renewal(full))
}

fn duration(body: &Value) -> Duration {
    Duration::from_secs(body["auth"]["lease_duration"].as_u64().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_replaced_only_near_its_end() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let in_minutes = |full, granted| is_running_out(minutes(full), minutes(granted));
        assert!(in_minutes(60, 30) && in_minutes(60, 0) && in_minutes(768 * 60, 119));
        assert!(!in_minutes(60, 60) && !in_minutes(0, 0) && !in_minutes(768 * 60, 767 * 60));
    }
}
