//! The parts of the config that the edges need, already checked.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use ipnet::IpNet;

use super::{PriceOverride, SecretRef, Segment, Time};

/// A listener that is `None` is turned off.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listen {
    /// The unspecified address covers IPv4 and IPv6, here and for `dns`.
    pub transparent: Option<SocketAddr>,
    pub dns: Option<SocketAddr>,
    pub proxy: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    /// How sandboxes reach the proxy listener.
    pub public_url: Option<Uri>,
    pub proxy_tls: Option<ListenerTls>,
    pub admin_tls: Option<ListenerTls>,
    /// The load balancers that open each connection with a PROXY protocol header.
    pub proxy_protocol_from: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListenerTls {
    pub cert: SecretRef<String>,
    pub key: SecretRef<String>,
}

/// An imported CA.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CaSettings {
    pub cert: SecretRef<String>,
    pub key: SecretRef<String>,
    /// The CA before this one, which running sandboxes may still trust.
    pub previous: Option<ListenerTls>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fleet {
    /// A PostgreSQL URL. Without one, SQLite in the state folder.
    pub store: Option<SecretRef<String>>,
    /// Without one, a key made in the state folder.
    pub token_key: Option<SecretRef<String>>,
    /// The first encrypts stored secrets, and any decrypts them. Without one, `token_key` if that is
    /// set, or else a key made in the state folder.
    pub secret_keys: Vec<SecretRef<String>>,
    /// The scope of source addresses on this node.
    pub network: String,
    /// How long a node that cannot reach the store goes on serving the sessions that it knows.
    pub lease: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VaultSettings {
    /// Without one, `VAULT_ADDR`.
    pub address: Option<Uri>,
    pub namespace: Option<String>,
    /// Without one, `VAULT_TOKEN`.
    pub auth: Option<VaultAuth>,
    /// How often a secret that is in use is read again, wherever it is kept.
    pub refresh: Duration,
    /// How long the last value serves while its source cannot be reached.
    pub outage_grace: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VaultAuth {
    Token { token: SecretRef<String> },
    AppRole { mount: String, role_id: String, secret_id: SecretRef<String> },
    Kubernetes { mount: String, role: String, jwt: SecretRef<String> },
}

/// An event is deleted once it is older than `age`, or `count` have come after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventRetention {
    pub age: Duration,
    pub count: u32,
}

impl Default for EventRetention {
    fn default() -> Self {
        Self { age: Duration::from_secs(90 * 86_400), count: 1_000_000 }
    }
}

/// The limits of capture. Sizes are in bytes, and all but `max_body` are as stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CaptureSettings {
    pub max_body: usize,
    pub max_session_size: u64,
    pub max_size: u64,
    pub retention: Duration,
}

impl Default for CaptureSettings {
    fn default() -> Self {
        Self {
            max_body: 4 << 20,
            max_session_size: 256 << 20,
            max_size: 2 << 30,
            retention: Duration::from_secs(7 * 86_400),
        }
    }
}

impl CaptureSettings {
    pub fn kept_since(&self) -> Time {
        let retention = (Time::default() + self.retention).millis();
        Time::from_millis(Time::now().millis().saturating_sub(retention))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Webhook {
    /// Names its cursor in the store, and stands for it in logs, as a URL may hold a token.
    pub name: Segment,
    pub url: Uri,
    /// Each adds a signature.
    pub secrets: Vec<SecretRef<String>>,
    /// With none, every type.
    pub types: Vec<&'static str>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PriceSettings {
    /// Without one, only the built-in table is used.
    pub source: Option<PriceSource>,
    /// Whether a model that no table lists gets the highest price of its family.
    pub estimates_unknown: bool,
    /// The `[price]` tables, by model.
    pub overrides: BTreeMap<String, PriceOverride>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PriceSource {
    Url(Uri),
    File(PathBuf),
}

/// Leaves out a URL's query, which may hold a mirror's token.
impl fmt::Display for PriceSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => f.write_str(url.to_string().split('?').next().unwrap_or_default()),
            Self::File(path) => write!(f, "file:{}", path.display()),
        }
    }
}
