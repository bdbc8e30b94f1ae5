//! Where secrets come from, and the cache that keeps them at hand.

mod aws;
mod cache;
mod command;
mod github;
mod google;
mod hashicorp;
mod jwt;
mod leases;
mod local;
mod logins;
pub mod oauth2;
mod source;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;

use crate::credential::sigv4::AwsKeys;
use crate::credential::{Scrubber, SealingKeys};
use crate::domain::{
    Auth, Code, LoginName, Refusal, Secret, SecretRef, SessionRecord, Time, VaultSettings,
};
use crate::policy::{Policy, Service};
use crate::store::{Store, StoreError};
use crate::upstream::Upstream;
pub use cache::Health;
use cache::{Cache, EntryHandle};
pub use command::{CommandOutput, stop_prompting};
pub use google::ambient as google_ambient;
pub use leases::{Lease, Leases, OwnLeases};
pub use local::{decode, read as read_local};
pub use logins::{LoginSecrets, Logins};
use source::{SecretSource, SecretSources};

pub struct Vault {
    sources: Arc<SecretSources>,
    cache: Arc<Cache>,
    pub leases: Leases,
}

/// One session's handle on the credential of one service. While any is held, that is kept fresh.
#[derive(Clone)]
pub struct CredentialHandle {
    service: Arc<str>,
    entry: Option<EntryHandle>,
    /// Set if there can be no value. The entry may still know earlier ones.
    refusal: Option<Box<Refusal>>,
    /// A value that was read before this may have been rotated before the session was made.
    since: Time,
}

/// By service, the credentials that are made from one session's own secrets. They are dropped with it.
#[derive(Default)]
pub struct OwnCredentials(Mutex<OwnEntries>);

#[derive(Default)]
struct OwnEntries {
    by_service: BTreeMap<Arc<str>, (SecretSource, EntryHandle)>,
    /// Set once the session has changed, so that an older snapshot brings no removed secret back.
    latest: Option<Arc<SessionRecord>>,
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
    /// Like `Withheld`, as there is no such secret.
    #[error("{0}")]
    Missing(String),
    /// Like `Withheld`, and only its user can mend that.
    #[error("{0}")]
    NeedsLogin(String),
}

impl Vault {
    /// Secrets are fetched on the runtime that calls this, which must outlive the vault.
    pub fn new(settings: VaultSettings, tls: ClientConfig, upstream: Arc<Upstream>) -> Arc<Self> {
        let cache = Cache::new(&settings);
        let sources = Arc::new(SecretSources::new(settings, tls, upstream));
        Arc::new(Self { leases: Leases::new(sources.clone()), sources, cache })
    }

    /// Logs in to Vault now if `policy` needs it, so that an idle proxy's token does not lapse.
    /// Commands will run again, as a reload is how their user says that a value has changed.
    pub fn prepare(&self, policy: &Policy) {
        self.sources.commands.forget();
        self.cache.renew(SecretSource::is_printed);
        let mut secrets = policy.services().iter().flat_map(|it| &it.auth).flat_map(Auth::secrets);
        if secrets
            .any(|secret| matches!(secret, SecretRef::Vault { .. } | SecretRef::VaultLease { .. }))
        {
            self.sources.hashicorp.stay_logged_in();
        }
    }

    /// Takes the store, and the keys that decrypt what it keeps.
    pub fn unlock(&self, store: Store, keys: Arc<SealingKeys>) {
        self.sources.logins.get_or_init(|| Logins::new(store, keys.clone()));
        self.sources.keys.get_or_init(|| keys);
    }

    pub fn logins(&self) -> Result<&Logins, StoreError> {
        self.sources.logins()
    }

    /// Has the next request read a login that was just changed.
    pub fn forget(&self, login: &LoginName) {
        self.cache.forget(|source| matches!(source, SecretSource::Login(name, _) if name == login));
    }

    /// Reads one of Postern's own secrets. Only a command's output is cached.
    pub async fn read(&self, reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
        self.sources.read(reference).await
    }

    /// Makes a service's credential once more, for the cause that a sandbox's refusal leaves out.
    pub async fn failure(&self, service: &Service, session: &SessionRecord) -> Option<Unavailable> {
        let source =
            SecretSource::new(&service.name, service.auth.as_ref()?, session, None).ok()?;
        self.sources.fetch(&source).await.err()
    }

    /// `repos` are the lists of globs that a GitHub App's token is narrowed to.
    pub fn slot(
        &self,
        service: &Service,
        session: &SessionRecord,
        own: &OwnCredentials,
        repos: Option<&[Vec<String>]>,
    ) -> CredentialHandle {
        let given =
            || service.auth.iter().flat_map(Auth::secrets).flat_map(SecretRef::session_name);
        let own = given().next().map(|_| own.0.lock());
        let latest = own.as_ref().and_then(|own| own.latest.clone());
        let session = latest.as_deref().unwrap_or(session);
        let source = match &service.auth {
            Some(auth) => {
                SecretSource::new(&service.name, auth, session, repos).map_err(|invalid| invalid.0)
            }
            None => Err("it has no `secret` in the config".to_owned()),
        };
        let name = &service.name;
        let secrets = service.auth.iter().flat_map(Auth::secrets);
        let is_chosen = secrets.flat_map(SecretRef::templates).any(|it| it.names().count() > 0);
        let handle = |entry: Option<EntryHandle>, refusal: Option<Refusal>, since| {
            if let Some((entry, _)) = entry.as_ref().filter(|_| is_chosen) {
                entry.is_chosen.store(true, Ordering::Relaxed);
            }
            CredentialHandle { service: name.clone(), entry, refusal: refusal.map(Box::new), since }
        };
        let source = match source {
            Ok(source) => source,
            Err(why) => {
                let message = format!("service `{name}` has no credential: {why}");
                let refusal = Refusal::new(Code::SecretUnavailable, message);
                return handle(None, Some(refusal), Time::default());
            }
        };
        let Some(mut own) = own else {
            // The session may come from a node whose clock is ahead.
            let made = source.can_be_rotated().then(|| session.created_at.min(Time::now()));
            let entry = self.cache.entry(source, &self.sources);
            return handle(Some(entry), None, made.unwrap_or_default());
        };
        let refusal = given().any(|name| !session.secrets.contains_key(name)).then(|| {
            let message = format!("this session was given no credential for service `{name}`");
            Refusal::new(Code::NoCredential, message)
                .fix("ask whoever started the session to add one to its `secrets`")
        });
        handle(Some(self.own_entry(name, source, &mut own)), refusal, Time::default())
    }

    fn own_entry(
        &self,
        service: &Arc<str>,
        source: SecretSource,
        OwnEntries { by_service: own, .. }: &mut OwnEntries,
    ) -> EntryHandle {
        let replaced = match own.get(service) {
            Some((same, entry)) if *same == source && !entry.0.stopped.is_cancelled() => {
                return entry.clone();
            }
            other => other.map(|(_, (entry, _))| &**entry),
        };
        let entry = self.cache.private_entry(source.clone(), &self.sources, replaced);
        own.insert(service.clone(), (source, entry.clone()));
        entry
    }

    pub fn health(&self) -> Health {
        self.cache.health()
    }
}

impl OwnCredentials {
    /// Stops renewing what the session's secrets or its policy no longer give. It is still scrubbed.
    pub fn follow(&self, session: &Arc<SessionRecord>, policy: &Policy) {
        let mut own = self.0.lock();
        own.latest = Some(session.clone());
        for (name, (source, (entry, _))) in &own.by_service {
            let repos = match source {
                SecretSource::GitHubApp(installation) => installation.repos.as_deref(),
                _ => None,
            };
            let auth = policy.service(name).and_then(|service| service.auth.as_ref());
            let now = auth.and_then(|auth| SecretSource::new(name, auth, session, repos).ok());
            if now.as_ref() != Some(source) {
                entry.stopped.cancel();
            }
        }
    }
}

impl CredentialHandle {
    /// Matches every value seen so far, even if none is available now. Nothing is fetched.
    pub fn last_scrubber(&self) -> Option<Arc<Scrubber>> {
        self.entry.as_ref()?.0.scrubber.load_full()
    }

    /// Those values.
    pub fn known_values(&self) -> Vec<Secret> {
        self.entry.as_ref().map(|(entry, _)| entry.known.lock().clone()).unwrap_or_default()
    }

    /// Whether it has a value now, and is not a secret that was given with its session.
    pub fn is_shared_and_cached(&self) -> bool {
        self.entry.as_ref().is_some_and(|(entry, _)| !entry.is_private && entry.current().is_some())
    }

    pub async fn get(&self) -> Result<Arc<Material>, Refusal> {
        let (Some((entry, _)), None) = (&self.entry, &self.refusal) else {
            return Err(self.refusal());
        };
        if entry.was_read_since(self.since)
            && let Some(material) = entry.current()
        {
            return Ok(material);
        }
        Box::pin(entry.fetched(self.since)).await.ok_or_else(|| self.refusal())
    }

    fn refusal(&self) -> Refusal {
        if let Some(refusal) = &self.refusal {
            return (**refusal).clone();
        }
        if self.entry.as_ref().is_some_and(|(entry, _)| entry.needs_login()) {
            let message = format!("service `{}` needs its user to log in", self.service);
            return Refusal::new(Code::LoginRequired, message)
                .fix("ask the user to log in, outside the sandbox; Postern's log has the cause");
        }
        if self.entry.as_ref().is_some_and(|(entry, _)| entry.is_missing()) {
            let message = format!("this session has no credential for service `{}`", self.service);
            return Refusal::new(Code::NoCredential, message)
                .fix("ask whoever started the session to store one; Postern's log says where");
        }
        unavailable(&self.service)
    }
}

fn unavailable(service: &str) -> Refusal {
    let message = format!("the credential of service `{service}` is unavailable");
    Refusal::new(Code::SecretUnavailable, message)
        .fix("try again shortly; Postern's log tells its operator the cause")
}

impl Unavailable {
    fn of_status(status: StatusCode, message: String) -> Self {
        match status.as_u16() {
            400 | 401 | 403 | 404 | 422 => Self::Withheld(message),
            _ => Self::Outage(message),
        }
    }

    /// For a secret whose absence is the operator's mistake, whichever session needs it.
    fn required(self) -> Self {
        if let Self::Missing(why) = self { Self::Withheld(why) } else { self }
    }

    fn about(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Outage(why) => Self::Outage(format!("{subject}: {why}")),
            Self::Withheld(why) => Self::Withheld(format!("{subject}: {why}")),
            Self::Missing(why) => Self::Missing(format!("{subject}: {why}")),
            Self::NeedsLogin(why) => Self::NeedsLogin(format!("{subject}: {why}")),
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
            Err(Unavailable::Missing(format!("the secret has no key `{key}`, only {keys:?}")))
        }
    }
}

/// When to replace something that lasts for `lifetime`, leaving time to ride out a failure.
fn renewal(lifetime: Duration) -> Duration {
    (lifetime / 2).clamp(Duration::from_millis(250), Duration::from_secs(3600))
}
