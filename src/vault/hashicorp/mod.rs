//! The KV and database engines of HashiCorp Vault and OpenBao.

mod api;
mod lease;
mod login;

use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ClientConfig;
use serde_json::Value;

use super::{Unavailable, field};
use crate::domain::{Secret, VaultSettings};
use api::{VaultApi, accepted};
pub use lease::Leased;
use login::VaultLogin;

pub struct VaultClient {
    api: Arc<VaultApi>,
    login: Arc<VaultLogin>,
    mounts: Mutex<Vec<Mount>>,
}

#[derive(Clone, PartialEq)]
struct Mount {
    /// Ends in a slash.
    path: String,
    is_versioned: bool,
}

impl VaultClient {
    pub fn new(settings: VaultSettings, tls: ClientConfig) -> Self {
        let api = Arc::new(VaultApi::new(&settings, tls));
        Self { login: VaultLogin::new(api.clone(), settings.auth), api, mounts: Mutex::default() }
    }

    pub fn stay_logged_in(&self) {
        self.login.keep_alive();
    }

    pub async fn read(&self, path: &str, key: &str) -> Result<Secret, Unavailable> {
        let fields = self.with_token(|token| async move { self.fields(&token, path).await });
        field(&fields.await?, key)
    }

    async fn with_token<T, F: Future<Output = Result<T, Unavailable>>>(
        &self,
        call: impl Fn(Secret) -> F,
    ) -> Result<T, Unavailable> {
        self.stay_logged_in();
        let log_in = async || self.login.token().await.map_err(Unavailable::required);
        let token = log_in().await?;
        match call(token.clone()).await {
            // Vault gives the same response for an expired token as for a forbidden path.
            Err(Unavailable::Withheld(_)) if self.login.forget_if_dead(&token).await? => {
                call(log_in().await?).await
            }
            outcome => outcome,
        }
    }

    async fn fields(&self, token: &Secret, path: &str) -> Result<Value, Unavailable> {
        let known = self.mounts.lock().iter().find(|it| path.starts_with(&it.path)).cloned();
        let Some(known) = known else {
            return self.fields_in(&self.find_mount(token, path).await?, token, path).await;
        };
        match self.fields_in(&known, token, path).await {
            // The mount may have been upgraded to version 2, or recreated.
            Err(why @ (Unavailable::Withheld(_) | Unavailable::Missing(_))) => {
                match self.find_mount(token, path).await {
                    Ok(mount) if mount != known => self.fields_in(&mount, token, path).await,
                    _ => Err(why),
                }
            }
            fields => fields,
        }
    }

    async fn fields_in(
        &self,
        mount: &Mount,
        token: &Secret,
        path: &str,
    ) -> Result<Value, Unavailable> {
        let name = path.strip_prefix(&mount.path).unwrap_or(path);
        let (folder, fields) =
            if mount.is_versioned { ("data/", "/data/data") } else { ("", "/data") };
        let response = self.api.get(&format!("{}{folder}{name}", mount.path), token).await?;
        let body = accepted(&response).map_err(|why| match name.starts_with("data/") {
            true => why.about("write the path as `vault kv get` takes it, without `data/`"),
            false => why,
        })?;
        Ok(body.pointer(fields).cloned().unwrap_or_default())
    }

    /// Looks up the mount as the `vault` command does, since its name may have several segments.
    async fn find_mount(&self, token: &Secret, path: &str) -> Result<Mount, Unavailable> {
        let response = self.api.get(&format!("sys/internal/ui/mounts/{path}"), token).await?;
        let body = match accepted(&response) {
            Err(Unavailable::Withheld(_) | Unavailable::Missing(_)) => Value::Null,
            // A proxy in front of Vault may keep all of `sys` from its clients.
            Err(_) if matches!(response.status().as_u16(), 403 | 404) => Value::Null,
            body => body?,
        };
        let Some(found) = body["data"]["path"].as_str().and_then(|it| as_in_path(it, path)) else {
            let first = path.split('/').next().unwrap_or(path);
            return Ok(Mount { path: format!("{first}/"), is_versioned: true });
        };
        let is_versioned = body["data"]["options"]["version"] == "2";
        let mount = Mount { path: found.to_owned(), is_versioned };
        let mut mounts = self.mounts.lock();
        mounts.retain(|old| !path.starts_with(&old.path));
        mounts.push(mount.clone());
        Ok(mount)
    }
}

/// Strips leading namespaces from `mount`. Vault names it from the root namespace, but `path` is
/// relative to the namespace that Postern uses.
fn as_in_path<'a>(mount: &'a str, path: &str) -> Option<&'a str> {
    let tails = std::iter::successors(Some(mount), |rest| Some(rest.split_once('/')?.1));
    tails.filter(|tail| !tail.is_empty()).find(|tail| path.starts_with(tail))
}
