//! An audit line, read back.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Outcome, Subject};
use crate::domain::{
    Authority, Code, Grant, Origin, PostgresLogin, RequestId, Segment, SessionId, Time, Tokens,
    Usd, Vars, Via,
};
use crate::policy::{Credential, Details, Facts, Inspector, PostgresFacts, PostgresRequest, s3};

#[derive(Deserialize)]
pub struct Line {
    pub time: Time,
    pub request_id: RequestId,
    pub source: IpAddr,
    pub session: Option<SessionId>,
    pub profile: Option<String>,
    pub pool: Option<Segment>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub vars: Vars,
    /// The globs by which the session narrowed its profile.
    pub services: Option<Vec<String>>,
    pub via: Via,
    pub kind: Kind,
    pub method: Option<String>,
    pub method_override: Option<String>,
    pub scheme: Option<String>,
    /// For [`Kind::Dns`], the name as it was asked for: it need not be a valid one.
    pub host: Option<String>,
    pub port: Option<u16>,
    pub path: Option<String>,
    #[serde(default)]
    pub websocket: bool,
    /// For [`Kind::Postgres`], as the client named them.
    pub user: Option<String>,
    pub database: Option<String>,
    #[serde(default)]
    pub cancel: bool,
    /// The service whose placeholder the request carried.
    pub placeholder: Option<Arc<str>>,
    #[serde(default)]
    pub presigned: bool,
    #[serde(default)]
    pub issued: bool,
    #[serde(default)]
    pub foreign: bool,
    /// Whether `details` were read from the request.
    #[serde(default)]
    pub inspected: bool,
    pub inspectors: Option<Vec<Inspector>>,
    pub rejected_by: Option<Inspector>,
    pub s3_operation: Option<String>,
    pub decision: Outcome,
    pub code: Option<Code>,
    pub message: Option<String>,
    pub fix: Option<String>,
    pub rule: Option<String>,
    /// Each as far as the decision depends on it.
    #[serde(default)]
    pub grants: Vec<Arc<Grant>>,
    pub service: Option<String>,
    pub operation: Option<String>,
    pub approval: Option<Segment>,
    pub status: Option<u16>,
    pub error: Option<String>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub duration_ms: f64,
    pub first_byte_ms: Option<f64>,
    /// The ledger's name for the model, where it is not the one that was asked for.
    pub charged_model: Option<String>,
    pub tokens: Option<Tokens>,
    pub cost_usd: Option<Usd>,
    #[serde(default)]
    pub estimated: bool,
    /// How many requests the line stands for.
    #[serde(default = "one")]
    pub count: u64,
    /// Those requests had the same session and code, but only the first is described.
    #[serde(default)]
    pub mixed: bool,
    #[serde(flatten)]
    pub details: Details,
}

fn one() -> u64 {
    1
}

impl Line {
    /// What the decision was made on. Only a [`Kind::Request`] has facts.
    pub fn facts(&self) -> Option<Facts> {
        // Older logs name no inspectors, and have the S3 operation only as `operation`.
        let all = if self.inspected { &Inspector::ALL[..] } else { &[] };
        let inspectors = self.inspectors.as_deref().unwrap_or(all);
        let operation = self.s3_operation.as_deref().or(self.operation.as_deref());
        Some(Facts {
            s3_operation: s3::OPERATIONS.into_iter().find(|name| Some(*name) == operation),
            method: self.method.as_ref()?.parse().ok()?,
            method_override: self.method_override.as_ref().and_then(|it| it.parse().ok()),
            origin: Origin::new(self.authority()?, self.scheme.as_deref()? == "https"),
            target: self.path.as_ref()?.parse().ok()?,
            websocket: self.websocket,
            credential: Credential {
                placeholder: self.placeholder.clone(),
                presigned: self.presigned,
                issued: self.issued,
                foreign: self.foreign,
            },
            inspections: inspectors.iter().map(|by| (*by, self.details.clone())).collect(),
            rejected_by: self.rejected_by,
        })
    }

    /// The same for a [`Kind::Postgres`].
    pub fn postgres(&self) -> Option<PostgresFacts> {
        let to = (self.kind == Kind::Postgres).then(|| self.authority())??;
        let request = match self.user.clone().zip(self.database.clone()) {
            Some((user, database)) => PostgresRequest::Login(PostgresLogin { user, database }),
            None if self.cancel => PostgresRequest::Cancel,
            None => PostgresRequest::Unreadable,
        };
        Some(PostgresFacts { to, request, placeholder: self.placeholder.clone() })
    }

    /// Whether it was refused for its session's budget, even if a person was asked for more.
    pub fn is_over_budget(&self) -> bool {
        // A model call that names its rule was allowed by it.
        let is_allowed_call = self.details.model.is_some() && self.rule.is_some();
        self.code == Some(Code::BudgetExhausted)
            || (self.code == Some(Code::ApprovalPending) && is_allowed_call)
    }

    pub fn authority(&self) -> Option<Authority> {
        Some(Authority { host: self.host.as_ref()?.parse().ok()?, port: self.port? })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Request,
    Tunnel,
    Postgres,
    Handshake,
    Dns,
    Unreadable,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Tunnel => "tunnel",
            Self::Postgres => "postgres",
            Self::Handshake => "handshake",
            Self::Dns => "dns",
            Self::Unreadable => "unreadable",
        }
    }

    pub(super) fn of(subject: Subject<'_>) -> Self {
        match subject {
            Subject::Request(_) => Self::Request,
            Subject::Tunnel(_) => Self::Tunnel,
            Subject::Postgres(_) => Self::Postgres,
            Subject::Handshake(_) => Self::Handshake,
            Subject::Dns(_) => Self::Dns,
            Subject::Unreadable => Self::Unreadable,
        }
    }
}
