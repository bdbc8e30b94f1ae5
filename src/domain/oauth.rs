//! A service's OAuth 2 settings, and the logins that are stored for it.

use http::Uri;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Host, Invalid, Origin, Sealed, SecretRef, Segment, SessionRecord, Template, Time, VarValue,
    sha256_hex,
};

/// In the config it may hold `{names}`; `OAuth2<String>` has them filled in.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct OAuth2<Text = Template> {
    pub grant: OAuthGrant<Text>,
    pub client_secret: Option<SecretRef<Text>>,
    pub client: OAuthSettings,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum OAuthGrant<Text = Template> {
    ClientCredentials,
    /// RFC 8693.
    TokenExchange {
        subject: SecretRef<Text>,
        subject_type: String,
    },
    /// From the login that is stored for this account.
    RefreshToken {
        account: Text,
    },
}

/// What a login lacks of these, `postern login` discovers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct OAuthSettings {
    pub token_url: Option<Uri>,
    pub client_id: Option<String>,
    pub scopes: Vec<String>,
    pub audience: Option<String>,
    /// RFC 8707. This and `issuer` are compared as text, so they keep their spelling.
    pub resource: Option<String>,
    pub issuer: Option<String>,
    pub authorization_url: Option<Uri>,
    pub device_url: Option<Uri>,
    pub redirect_url: Option<Uri>,
}

impl OAuth2 {
    pub fn resolve(&self, session: &SessionRecord) -> Result<OAuth2<String>, Invalid> {
        let grant = match &self.grant {
            OAuthGrant::ClientCredentials => OAuthGrant::ClientCredentials,
            OAuthGrant::TokenExchange { subject, subject_type } => OAuthGrant::TokenExchange {
                subject: session.resolve(subject)?,
                subject_type: subject_type.clone(),
            },
            OAuthGrant::RefreshToken { account } => {
                OAuthGrant::RefreshToken { account: account.fill(&session.id, &session.vars)? }
            }
        };
        let client_secret =
            self.client_secret.as_ref().map(|it| session.resolve(it)).transpose()?;
        Ok(OAuth2 { grant, client_secret, client: self.client.clone() })
    }
}

/// The hosts that the config names for a login. In the extensions of one of Postern's own requests,
/// it holds any other host, which a server has named, to a public address unless one of these is private.
#[derive(Debug, Clone, Default)]
pub struct ConfiguredHosts(pub Vec<Host>);

impl OAuthSettings {
    /// Where discovery begins, if there is any.
    pub fn discovery_url(&self) -> Option<&String> {
        self.issuer.as_ref().or(self.resource.as_ref().filter(|_| self.token_url.is_none()))
    }

    pub fn hosts(&self) -> ConfiguredHosts {
        let start = self.discovery_url().and_then(|url| url.parse().ok());
        let urls = [&start, &self.token_url, &self.device_url].into_iter().flatten();
        ConfiguredHosts(urls.flat_map(Origin::of_url).map(|origin| origin.host).collect())
    }

    /// Differs for another server or client, which a login must not be sent to.
    pub fn digest(&self) -> String {
        let token_url = self.token_url.as_ref().map(Uri::to_string);
        let parts = [&token_url, &self.client_id, &self.audience, &self.resource, &self.issuer];
        sha256_hex(serde_json::json!(parts).to_string())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct LoginName {
    pub service: Segment,
    pub account: VarValue,
}

impl std::fmt::Display for LoginName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.service, self.account)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginRecord {
    pub name: LoginName,
    /// The [`OAuthSettings::digest`] that it was made under.
    pub settings: String,
    /// The SHA-256 of its first token. That is spent, so a repeated call must not bring it back.
    pub first_token: String,
    /// The same of the last few logins that it replaced, the newest first.
    pub earlier_tokens: Vec<String>,
    pub created_at: Time,
    /// Gone once the server has refused them.
    pub tokens: Option<Sealed>,
    /// When the access token ends.
    pub expires_at: Option<Time>,
    /// When to ask for the next. Without one, there is no refresh token.
    pub renew_at: Option<Time>,
    /// The last refresh left the refresh token as it was, so it is not for a single use.
    pub is_reusable: bool,
    /// Random, and new at each start and end of a refresh.
    pub revision: Segment,
    /// Set before the refresh token is sent, and until the outcome is stored.
    pub refreshing_since: Option<Time>,
    pub lost: Option<LoginLoss>,
}

impl LoginRecord {
    /// What its encrypted tokens are bound to.
    pub fn owner(&self) -> String {
        format!("login/{}/{}", self.name, self.settings)
    }
}

/// Why a login can no longer be refreshed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LoginLoss {
    /// The server refused the refresh token.
    Revoked,
    /// Nobody knows whether a refresh spent the refresh token.
    Interrupted,
    /// Its access token has ended, and it came with no refresh token.
    Expired,
}

impl LoginLoss {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Revoked => "revoked",
            Self::Interrupted => "interrupted",
            Self::Expired => "expired",
        }
    }
}
