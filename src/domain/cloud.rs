//! The settings of services that are reached with a cloud's identity, and not with a key.

use http::Uri;

use super::{Authority, Invalid};

/// The part of Google Cloud that a service opens to its sessions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GoogleProject {
    pub id: String,
    /// Never empty. SDKs are told the first.
    pub regions: Vec<String>,
}

impl GoogleProject {
    /// The location that leaves the choice of a region to Google.
    pub const GLOBAL: &str = "global";

    pub fn vertex_host(region: &str) -> Result<Authority, Invalid> {
        let host = match region {
            Self::GLOBAL => "aiplatform.googleapis.com".to_owned(),
            "us" | "eu" => format!("aiplatform.{region}.rep.googleapis.com"),
            _ => format!("{region}-aiplatform.googleapis.com"),
        };
        Authority::parse(&host, Some(443))
    }
}

/// How a model provider trades a workload's identity token for an access token.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Federation {
    pub provider: FederationProvider,
    pub token_url: Uri,
    /// The ids that go into the request, under the provider's names for them.
    pub fields: Vec<(&'static str, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FederationProvider {
    Anthropic,
    Openai,
}
