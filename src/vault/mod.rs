//! Where secrets come from, and the cache that keeps them at hand.

mod aws;
mod cache;
mod github;
mod hashicorp;
mod local;
mod oauth2;
mod source;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use rustls::ClientConfig;
use serde::de::DeserializeOwned;

use crate::credential::Scrubber;
use crate::credential::sigv4::AwsKeys;
use crate::domain::{Code, Refusal, Secret, SecretRef, SessionRecord, VaultSettings};
use crate::policy::{Policy, Service};
use crate::upstream::Upstream;
pub use cache::Health;
use cache::{Cache, EntryHandle};
use source::{SecretSource, SecretSources};

pub struct Vault {
    sources: Arc<SecretSources>,
    cache: Arc<Cache>,
}

/// One session's handle on the credential of one service. While any is held, that is kept fresh.
#[derive(Clone)]
pub struct CredentialHandle {
    service: Arc<str>,
    entry: Result<EntryHandle, Refusal>,
}

pub struct Material {
    pub key: Key,
    /// Matches this key, the secret that it was made from, and their earlier values.
    pub scrubber: Arc<Scrubber>,
}

pub enum Key {
    Token(Secret),
    Aws(AwsKeys),
}

/// Worded for the operator: it may say where a secret is kept, but never holds one.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Unavailable {
    /// The source could not be reached, so the last value may be used for a while.
    #[error("{0}")]
    Outage(String),
    /// The source says that Postern cannot have it, so the last value is withdrawn.
    #[error("{0}")]
    Withheld(String),
}

impl Vault {
    /// Secrets are fetched on the runtime that calls this, which must outlive the vault.
    pub fn new(settings: VaultSettings, tls: ClientConfig, upstream: Arc<Upstream>) -> Arc<Self> {
        let cache = Cache::new(&settings);
        Arc::new(Self { sources: Arc::new(SecretSources::new(settings, tls, upstream)), cache })
    }

    /// Logs in to Vault now if `policy` needs it, so that an idle proxy's token does not lapse.
    pub fn prepare(&self, policy: &Policy) {
        let mut secrets = policy.services().iter().filter_map(|it| it.auth.as_ref()?.secret());
        if secrets.any(|secret| matches!(secret, SecretRef::Vault { .. })) {
            self.sources.hashicorp.stay_logged_in();
        }
    }

    /// Reads one of Postern's own secrets. Nothing is cached.
    pub async fn read(&self, reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
        self.sources.read(reference).await
    }

    /// `repos` are the lists of globs that a GitHub App's token is narrowed to.
    pub fn slot(
        &self,
        service: &Service,
        session: &SessionRecord,
        repos: Option<&[Vec<String>]>,
    ) -> CredentialHandle {
        let source = match &service.auth {
            Some(auth) => SecretSource::new(auth, session, repos).map_err(|invalid| invalid.0),
            None => Err("it has no `secret` in the config".to_owned()),
        };
        let entry = source.map(|source| self.cache.entry(source, &self.sources)).map_err(|why| {
            let message = format!("service `{}` has no credential: {why}", service.name);
            Refusal::new(Code::SecretUnavailable, message)
        });
        CredentialHandle { service: service.name.clone(), entry }
    }

    pub fn health(&self) -> Health {
        self.cache.health()
    }
}

impl CredentialHandle {
    /// Matches every value seen so far, even if none is available now. Nothing is fetched.
    pub fn last_scrubber(&self) -> Option<Arc<Scrubber>> {
        self.entry.as_ref().ok()?.0.scrubber.load_full()
    }

    pub async fn get(&self) -> Result<Arc<Material>, Refusal> {
        let (entry, _) = self.entry.as_ref().map_err(Refusal::clone)?;
        if let Some(material) = entry.current() {
            return Ok(material);
        }
        Box::pin(entry.fetched()).await.ok_or_else(|| {
            let message = format!("the credential of service `{}` is unavailable", self.service);
            Refusal::new(Code::SecretUnavailable, message)
                .fix("try again shortly; Postern's log tells its operator the cause")
        })
    }
}

impl Unavailable {
    fn of_status(status: StatusCode, message: String) -> Self {
        match status.as_u16() {
            400 | 401 | 403 | 404 | 422 => Self::Withheld(message),
            _ => Self::Outage(message),
        }
    }

    fn about(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Outage(why) => Self::Outage(format!("{subject}: {why}")),
            Self::Withheld(why) => Self::Withheld(format!("{subject}: {why}")),
        }
    }
}

impl From<http::Error> for Unavailable {
    fn from(error: http::Error) -> Self {
        Self::Withheld(format!("no request can be made of the settings: {error}"))
    }
}

async fn call(
    upstream: &Upstream,
    request: Request<Bytes>,
) -> Result<Response<Bytes>, Unavailable> {
    upstream.fetch(request).await.map_err(|refusal| Unavailable::Outage(refusal.message))
}

/// The parser's own message is dropped, as it may quote a secret.
fn json<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T, Unavailable> {
    serde_json::from_slice(response.body())
        .map_err(|_| Unavailable::Outage("the response is not the JSON that was expected".into()))
}

/// The text under `key` in a secret that has several.
fn field(fields: &serde_json::Value, key: &str) -> Result<Secret, Unavailable> {
    match fields.get(key) {
        Some(serde_json::Value::String(text)) => {
            local::trim(text).map_err(|_| Unavailable::Withheld(format!("`{key}` is empty")))
        }
        Some(other) if !other.is_null() => Ok(Secret::new(other.to_string())),
        _ => {
            let keys: Vec<_> = fields.as_object().into_iter().flat_map(|all| all.keys()).collect();
            Err(Unavailable::Withheld(format!("the secret has no key `{key}`, only {keys:?}")))
        }
    }
}

/// When to replace something that lasts for `lifetime`, leaving time to ride out a failure.
fn renewal(lifetime: Duration) -> Duration {
    (lifetime / 2).clamp(Duration::from_millis(250), Duration::from_secs(3600))
}
