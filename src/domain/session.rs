//! Sessions and pools as they are stored.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ActiveApproval, Authority, GivenSecret, Grant, Invalid, ReportVersion, Sealed, SecretRef,
    Segment, SessionId, Time, Usd, Vars, random_bytes,
};

/// One run of one sandbox. Its usage and its last activity are kept beside it, as they change often.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionRecord {
    pub id: SessionId,
    pub profile: String,
    pub state: SessionState,
    /// The scope in which `sources` are unique.
    pub network: String,
    pub sources: Vec<IpAddr>,
    /// Made for an address by a profile's `sources`, not through the API.
    pub implicit: bool,
    /// Who reports its container or pod. Such a session has no idle timeout, and common placeholders.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watcher: Option<Segment>,
    /// Of the report that last started or expired it, where several nodes report the same sandboxes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report_version: Option<ReportVersion>,
    pub vars: Vars,
    pub labels: BTreeMap<String, String>,
    /// `service.operation` globs that narrow the profile's.
    pub services: Option<Vec<String>>,
    /// The oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Arc<Grant>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<ActiveApproval>,
    /// Its requests are captured, even if its profile's are not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub capture: bool,
    /// Without one, the profile's budget applies.
    pub budget: Option<Usd>,
    pub pool: Option<Segment>,
    pub idle_timeout: Option<Duration>,
    pub created_at: Time,
    /// The end of its maximum lifetime.
    pub deadline: Option<Time>,
    /// A digest of the API call that made it, which tells a retry from a conflicting call.
    pub request_digest: String,
    pub seed: Seed,
    /// The values of `session:NAME`. Only an active session has any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<Segment, Sealed>,
    /// Counts rotations of the token.
    pub token_generation: u32,
    /// Until when the token before the current one is honoured.
    pub old_token_until: Option<Time>,
}

impl SessionRecord {
    pub fn has_same_watcher(&self, other: &Self) -> bool {
        (&self.watcher, &self.network) == (&other.watcher, &other.network)
    }

    pub fn overrules(&self, other: &Self) -> bool {
        self.report_version.zip(other.report_version).is_some_and(|(a, b)| a.overrules(b))
    }

    /// What the encrypted value of one of its `secrets` is bound to.
    pub fn secret_owner(&self, name: &Segment) -> String {
        format!("session/{}/{}/{name}", self.id, hex::encode(self.seed.0))
    }

    /// The reference with this session's `vars` filled in, or with the value that it was given.
    pub fn resolve(&self, reference: &SecretRef) -> Result<SecretRef<String>, Invalid> {
        let Some(name) = reference.session_name() else {
            return reference.fill(&self.id, &self.vars);
        };
        let given = |sealed: &Sealed| {
            Box::new(GivenSecret { sealed: sealed.clone(), owner: self.secret_owner(name) })
        };
        Ok(SecretRef::Session { name: name.clone(), given: self.secrets.get(name).map(given) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum SessionState {
    Active,
    /// Final: the id is never used again.
    Ended,
    /// It can be resumed.
    Expired,
}

impl SessionState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Ended => "ended",
            Self::Expired => "expired",
        }
    }
}

/// The random value that a session's token and placeholders are derived from, with the token key.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed(pub [u8; 16]);

impl Seed {
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Seed(..)")
    }
}

/// Selects the sessions that match every field that is given.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SessionFilter {
    pub profile: Option<String>,
    pub pool: Option<Segment>,
    pub labels: BTreeMap<String, String>,
    pub source: Option<IpAddr>,
    pub state: Option<SessionState>,
}

/// A budget that several sessions share.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pool {
    pub name: Segment,
    pub budget: Usd,
    pub period: Option<Period>,
    /// Settled in the current period.
    pub spent: Usd,
    pub held: Usd,
    /// All of it is spent, or it has refused a call.
    pub is_exhausted: bool,
}

/// A UTC day or month, after which a pool's spend starts again from zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    Month,
}

impl Period {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }
}

/// How a request reached Postern.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Transparent,
    /// CONNECT, or an absolute URL sent to the proxy listener.
    Connect,
    Socks,
    /// By a hosted platform, which has decrypted it.
    Forwarded,
    Gateway,
    /// `POST /api/proxy` and the rest of the sandbox's API.
    Call,
    Dns,
}

impl Via {
    /// Whether `dialled` may be what the client resolved a name to. The name is then taken from the
    /// SNI or the `Host`.
    pub fn hides_name(self, dialled: &Authority) -> bool {
        matches!(self, Self::Transparent | Self::Socks) && dialled.host.name().is_none()
    }
}

#[cfg(test)]
impl SessionRecord {
    /// Active, with the profile `default` and no settings of its own.
    pub fn plain(id: &str) -> Self {
        Self {
            id: id.parse().unwrap(),
            profile: "default".into(),
            state: SessionState::Active,
            network: String::new(),
            sources: Vec::new(),
            implicit: false,
            watcher: None,
            report_version: None,
            vars: Default::default(),
            labels: Default::default(),
            services: None,
            grants: Vec::new(),
            approvals: Vec::new(),
            capture: false,
            budget: None,
            pool: None,
            idle_timeout: None,
            created_at: Time::now(),
            deadline: None,
            request_digest: String::new(),
            seed: Seed::random(),
            secrets: BTreeMap::new(),
            token_generation: 0,
            old_token_until: None,
        }
    }
}
