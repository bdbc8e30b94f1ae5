//! What goes into a decision, and what comes out.

use std::sync::Arc;

use http::Method;
use http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};

use super::{Operation, Reply, RuleSource, Scope, Service, s3};
use crate::domain::{Dialect, Grant, Origin, Refusal};

/// Everything that the policy reads of a request. The audit log keeps it, for `replay`.
#[derive(Debug, Clone)]
pub struct Facts {
    pub origin: Origin,
    pub method: Method,
    /// From a header such as `X-HTTP-Method-Override`. Many servers act on it in place of `method`.
    pub method_override: Option<Method>,
    /// As sent. Only its path is logged.
    pub target: PathAndQuery,
    /// Set by [`super::Policy::classify`], as it depends on the query. If unset, routing works it
    /// out from `target`.
    pub s3_operation: Option<&'static str>,
    pub websocket: bool,
    pub credential: Credential,
    /// The result of each inspector that has read the request.
    pub inspections: Vec<(Inspector, Details)>,
    /// The inspector that refused the request instead of giving a result.
    pub rejected_by: Option<Inspector>,
}

impl Facts {
    /// A request with no credential, not yet inspected.
    pub fn new(origin: Origin, method: Method, target: PathAndQuery) -> Self {
        Self {
            origin,
            method,
            method_override: None,
            target,
            s3_operation: None,
            websocket: false,
            credential: Credential::default(),
            inspections: Vec::new(),
            rejected_by: None,
        }
    }

    /// `None` if that inspector has not read the request.
    pub fn details(&self, inspector: Inspector) -> Option<&Details> {
        self.inspections.iter().find(|(by, _)| *by == inspector).map(|(_, details)| details)
    }
}

/// What a request carries in the places where credentials travel.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Credential {
    /// The service that the placeholder was issued for, whatever the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<Arc<str>>,
    /// `placeholder` stands for a URL that `/api/presign` made for this session.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub presigned: bool,
    /// `placeholder` stands for a token that the service issued to this session.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub issued: bool,
    /// A credential that Postern did not issue to this session.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
}

/// A parser for one kind of request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Inspector {
    Model,
    Git,
    Graphql,
    Mcp,
    S3,
    /// For a service's `inspect` or `registry`.
    Fields,
}

impl Inspector {
    pub const ALL: [Self; 6] =
        [Self::Model, Self::Git, Self::Graphql, Self::Mcp, Self::S3, Self::Fields];
}

/// What one inspector found. Each fills in only its own fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Fallbacks and advisors.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_models: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub provider_tools: Vec<String>,
    /// The git refs that it would move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refs: Option<Vec<String>>,
    /// The GraphQL mutations that it would run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mutations: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mcp_tools: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<s3::Access>,
    /// The repository of a container registry that it takes a blob from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mounted_from: Option<String>,
    /// It assigns or mentions one of GitHub's agents.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub starts_agent: bool,
    /// Its body has another credential than its head.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub foreign_in_body: bool,
    #[serde(skip)]
    pub reply: Reply,
}

#[derive(Debug, Clone)]
pub enum Verdict {
    Decided(Decision),
    /// Add its result to `inspections` and evaluate again. No inspector is asked for twice.
    Inspect(Inspection),
}

#[derive(Debug, Clone)]
pub enum Inspection {
    /// The model and the provider's tools, which the meter reads.
    Model(Dialect),
    /// Only whether a prompt has URLs for the provider to fetch.
    Prompt,
    Scope(Scope),
}

impl Inspection {
    pub fn inspector(&self) -> Inspector {
        match self {
            Self::Model(_) | Self::Prompt => Inspector::Model,
            Self::Scope(scope) => scope.inspector(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Decision {
    pub action: Action,
    pub rule: Option<Arc<RuleSource>>,
    /// With a refusal, the operation that was asked for, if there was one.
    pub operation: Option<(Arc<Service>, Arc<Operation>)>,
    /// Those that it needs. With a refusal, those that matched and were not enough.
    pub grants: Vec<Arc<Grant>>,
}

impl Decision {
    /// One that no rule, operation or grant is behind.
    pub fn plain(action: Action) -> Self {
        Self { action, rule: None, operation: None, grants: Vec::new() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// With no secret.
    Forward,
    /// With the secret of the operation's service. Never without TLS.
    Swap,
    /// With no secret, and only because the profile is in `observe` mode.
    Observe,
    Tunnel,
    Refuse(Refusal),
}

impl Action {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Forward | Self::Swap => "allow",
            Self::Refuse(_) => "deny",
            Self::Observe => "observe",
            Self::Tunnel => "tunnel",
        }
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        if let Self::Refuse(refusal) = self { Some(refusal) } else { None }
    }
}
