//! Why Postern responded to a request itself instead of forwarding it.

use http::StatusCode;

macro_rules! codes {
    ($($variant:ident = $name:literal, $status:ident;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum Code {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn status(self) -> StatusCode {
                match self {
                    $(Self::$variant => StatusCode::$status,)*
                }
            }
        }
    };
}

codes! {
    BadRequest = "bad_request", BAD_REQUEST;
    TooLarge = "too_large", PAYLOAD_TOO_LARGE;
    BudgetExhausted = "budget_exhausted", PAYMENT_REQUIRED;
    PoolExhausted = "pool_exhausted", PAYMENT_REQUIRED;
    Unmetered = "unmetered", PAYMENT_REQUIRED;
    NoSession = "no_session", FORBIDDEN;
    NotAllowed = "not_allowed", FORBIDDEN;
    ApprovalPending = "approval_pending", FORBIDDEN;
    Denied = "denied", FORBIDDEN;
    ForeignCredential = "foreign_credential", FORBIDDEN;
    NoCredential = "no_credential", FORBIDDEN;
    LoginRequired = "login_required", FORBIDDEN;
    PrivateAddress = "private_address", FORBIDDEN;
    HostMismatch = "host_mismatch", MISDIRECTED_REQUEST;
    RateLimited = "rate_limited", TOO_MANY_REQUESTS;
    BudgetBusy = "budget_busy", TOO_MANY_REQUESTS;
    UpstreamUnreachable = "upstream_unreachable", BAD_GATEWAY;
    UpstreamCertificate = "upstream_certificate", BAD_GATEWAY;
    UpstreamTimeout = "upstream_timeout", GATEWAY_TIMEOUT;
    SecretUnavailable = "secret_unavailable", SERVICE_UNAVAILABLE;
    StoreUnavailable = "store_unavailable", SERVICE_UNAVAILABLE;
    WatchUnavailable = "watch_unavailable", SERVICE_UNAVAILABLE;
    Overloaded = "overloaded", SERVICE_UNAVAILABLE;
}

impl Code {
    /// Whether the profile's rules and grants gave it.
    pub fn is_by_policy(self) -> bool {
        matches!(self, Self::NotAllowed | Self::Denied | Self::ForeignCredential)
    }

    /// Whether the same request could succeed a moment later.
    pub fn is_transient(self) -> bool {
        let status = self.status();
        (status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS)
            && self != Self::UpstreamCertificate
    }
}

/// The sandbox reads `message`, so it quotes no rule. Neither text may hold a secret or say where one
/// is kept.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    /// What was refused.
    pub message: String,
    /// What would allow it.
    pub fix: Option<String>,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), fix: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(Code::BadRequest, message)
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// How to change the policy is for the operator, who finds it in the audit log.
    pub fn fix_for_sandbox(&self) -> Option<&str> {
        self.fix.as_deref().filter(|_| !self.code.is_by_policy())
    }
}

impl From<super::Invalid> for Refusal {
    fn from(invalid: super::Invalid) -> Self {
        Self::bad_request(invalid.0)
    }
}
