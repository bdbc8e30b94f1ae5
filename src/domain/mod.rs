//! The value types that every other folder uses. Nothing here does I/O.

mod approval;
mod cloud;
mod command;
mod event;
mod event_schema;
pub mod form;
mod grant;
mod grant_view;
mod hash;
mod host;
mod id;
mod issuer;
mod kubernetes;
mod money;
mod oauth;
mod path_place;
mod postgres;
mod refusal;
pub mod schema;
mod secret;
mod service;
mod session;
mod settings;
mod template;
mod text;
mod time;
mod timings;
mod token;
mod usage;
mod var;
mod watched;

pub use approval::{
    APPROVED_FOR, ActiveApproval, Approval, ApprovalBudget, ApprovalClosed, ApprovalDecided,
    ApprovalDecision, ApprovalFilter, ApprovalId, ApprovalKeys, ApprovalKind, ApprovalRequest,
    ApprovalState, MAX_PENDING, PENDING_FOR, RefUpdate, Standing,
};
pub use cloud::{Federation, FederationProvider, GoogleProject};
pub use command::SecretCommand;
pub use event::{
    Actor, BudgetScope, Change, Event, HostRefusal, PoolSettings, ReloadTrigger, SessionSettings,
    Subject,
};
pub use grant::{Basis, Grant, GrantId, MAX_GRANTS, Permission};
pub use grant_view::GrantView;
pub use hash::sha256_hex;
pub use host::{Authority, Host, HostName, Origin, client_of};
pub use id::{RequestId, Segment, SessionId, random_bytes};
pub use issuer::{Audience, JwtIssuer, Platform, SessionPattern};
pub use kubernetes::{KubernetesSettings, Namespace, is_dns_label};
pub use money::{Usd, UsdInput};
pub use oauth::{
    ConfiguredHosts, LoginLoss, LoginName, LoginRecord, OAuth2, OAuthGrant, OAuthSettings,
};
pub use path_place::PathPlace;
pub use postgres::{Postgres, PostgresAuth, PostgresLogin};
pub use refusal::{Code, Refusal};
pub use secret::{GivenSecret, NEEDS_POSTGRES, Sealed, Secret, SecretRef};
pub use service::{
    Auth, Authenticator, Bucket, Dialect, ErrorShape, KeyShape, Place, PriceOverride,
};
pub use session::{Period, Pool, Seed, SessionFilter, SessionRecord, SessionState, Via};
pub use settings::{
    CaSettings, CaptureSettings, EventRetention, Fleet, Listen, ListenerTls, PriceSettings,
    PriceSource, VaultAuth, VaultSettings, Webhook,
};
pub use template::Template;
pub use text::{excerpt, printable};
pub use time::Time;
pub use timings::{Measured, Phase, Timings};
pub use token::{AdminToken, Role, TokenScope};
pub use usage::{Charge, ChargeLine, LedgerEntry, Tokens, Traffic, Usage};
pub use var::{VarValue, Vars};
pub use watched::{
    BUDGET_LABEL, LabelRules, LabelSettings, POOL_LABEL, PROFILE_LABEL, ReportVersion,
};

/// Why a piece of text is not a value of some type, worded for the person who typed it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

/// Makes a type travel through serde as the text of its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <std::borrow::Cow<'de, str>>::deserialize(input)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

macro_rules! display_as_str {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }
    )*};
}
display_as_str!(Code, HostName, Segment, Template);
