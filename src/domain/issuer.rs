//! A platform whose JWTs say which session a hosted sandbox has.

use std::collections::BTreeMap;
use std::str::FromStr;

use http::Uri;

use super::{Invalid, Origin, Segment, SessionId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JwtIssuer {
    pub platform: Platform,
    /// The `iss` claim.
    pub url: String,
    pub keys_url: Uri,
    pub audience: Audience,
    /// Each of these claims must have one of its values.
    pub claims: BTreeMap<String, Vec<String>>,
    pub session: SessionPattern,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    Daytona,
    Vercel,
}

impl Platform {
    pub const DAYTONA_HEADER: &str = "daytona-identity-token";
    pub const VERCEL_HEADER: &str = "vercel-sandbox-oidc-token";

    /// Where its JWT comes.
    pub fn header(self) -> &'static str {
        match self {
            Self::Daytona => Self::DAYTONA_HEADER,
            Self::Vercel => Self::VERCEL_HEADER,
        }
    }
}

/// An `https` URL. It equals itself with or without port 443 and a final slash.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Audience(Origin, String);

impl Audience {
    pub fn has_path(&self) -> bool {
        !self.1.is_empty()
    }
}

impl FromStr for Audience {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = text.starts_with("https://") && !text.contains(['?', '#']);
        let url = text.parse::<Uri>().ok().filter(|_| is_plain);
        let url =
            url.ok_or_else(|| Invalid::new("an audience is an https:// URL with no query"))?;
        Ok(Self(Origin::of_url(&url)?, url.path().trim_end_matches('/').into()))
    }
}

/// `PREFIX{CLAIM}`. Whoever makes a sandbox may choose the claim's value, so the prefix keeps other
/// sessions out of their reach.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SessionPattern {
    prefix: Segment,
    pub claim: String,
}

impl SessionPattern {
    pub fn id(&self, value: &str) -> Option<SessionId> {
        format!("{}{value}", self.prefix).parse().ok().filter(|_| !value.is_empty())
    }

    /// Whether some id fits both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, theirs) = (self.prefix.as_str(), other.prefix.as_str());
        own.starts_with(theirs) || theirs.starts_with(own)
    }
}

impl FromStr for SessionPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.strip_suffix('}').and_then(|rest| rest.split_once('{')) {
            Some((prefix, claim))
                if !prefix.is_empty() && !claim.is_empty() && !claim.contains(['{', '}']) =>
            {
                Ok(Self { prefix: prefix.parse()?, claim: claim.into() })
            }
            _ => Err(Invalid::new(
                "`session` is a prefix and then one claim, such as \"vercel-{sandbox_name}\"",
            )),
        }
    }
}
