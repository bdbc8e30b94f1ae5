//! What the request path reports.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::domain::{
    ApprovalId, Authority, Charge, Grant, Measured, Refusal, RequestId, Time, Via,
};
use crate::policy::{Facts, PostgresFacts, RuleSource};

pub struct Record<'a> {
    pub time: Time,
    pub request_id: RequestId,
    pub source: IpAddr,
    pub via: Via,
    pub subject: Subject<'a>,
    pub decision: Outcome,
    /// With [`Outcome::Allow`], the request was let through and failed upstream.
    pub refusal: Option<&'a Refusal>,
    pub rule: Option<&'a RuleSource>,
    pub grants: &'a [Arc<Grant>],
    /// A name from the config, never one that a sandbox made up: it becomes a metric's label.
    pub service: Option<&'a str>,
    pub operation: Option<&'a str>,
    /// The last that the request waited for, was denied by or used.
    pub approval: Option<&'a ApprovalId>,
    pub status: Option<u16>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub duration: Duration,
    pub timings: &'a Measured,
    pub response: Option<&'a UpstreamResponse>,
    pub error: Option<Interruption>,
    pub charge: Option<&'a Charge>,
}

/// The head of an upstream's response. Postern may still have refused to pass it on.
#[derive(Clone)]
pub struct UpstreamResponse {
    pub status: u16,
    /// From the request's arrival.
    pub first_byte: Duration,
    pub request_id: Option<Box<str>>,
}

/// Why a request did not run to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// The client left.
    Cancelled,
    /// The session ended, or lost the permission.
    Revoked,
    UpstreamFailed,
    /// The process died. The next one writes the line.
    Crashed,
}

impl Interruption {
    /// Those that a process can count.
    pub const ALL: [Self; 3] = [Self::Cancelled, Self::Revoked, Self::UpstreamFailed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cancelled => "cancelled",
            Self::Revoked => "revoked",
            Self::UpstreamFailed => "upstream_failed",
            Self::Crashed => "crashed",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Request(&'a Facts),
    Tunnel(&'a Authority),
    Postgres(&'a PostgresFacts),
    Handshake(&'a Authority),
    Dns(&'a str),
    Unreadable,
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Allow,
    Deny,
    Observe,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Observe => "observe",
        }
    }
}
