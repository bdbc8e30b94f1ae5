//! What a service is made of, apart from its rules.

use std::collections::BTreeMap;
use std::str::FromStr;

use http::{HeaderName, HeaderValue, Uri};
use serde::{Deserialize, Serialize};

use super::{
    Federation, GoogleProject, Invalid, OAuth2, OAuthGrant, Origin, PathPlace, SecretRef, Template,
    Usd,
};

/// Where in a request a credential travels.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Place {
    /// `prefix` and `suffix` stand round the credential when Postern adds the header itself.
    Header {
        name: HeaderName,
        prefix: String,
        suffix: String,
    },
    Query {
        key: String,
    },
    Path(PathPlace),
}

impl FromStr for Place {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let forms = || {
            Invalid::new(
                "write where the credential travels as \"Authorization: Bearer {}\", \"X-Api-Key: {}\", \"?key={}\" or \"/bot{}/\"",
            )
        };
        let text = text.trim();
        if text.starts_with('/') {
            return text.parse().map(Self::Path);
        }
        if let Some(query) = text.strip_prefix('?') {
            let key = query.strip_suffix("={}").filter(|key| !key.is_empty()).ok_or_else(forms)?;
            return Ok(Self::Query { key: key.to_owned() });
        }
        let (name, value) = text.split_once(':').ok_or_else(forms)?;
        HeaderValue::from_str(value).map_err(|_| forms())?;
        let (prefix, suffix) = value.trim().split_once("{}").ok_or_else(forms)?;
        let name = name.trim().parse().map_err(|_| forms())?;
        Ok(Self::Header { name, prefix: prefix.to_owned(), suffix: suffix.to_owned() })
    }
}

/// How a credential is presented in a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Authenticator {
    /// As it is, in one of the service's [`Place`]s.
    Token,
    /// As an AWS Signature Version 4.
    SigV4 { region: String, signing_name: String },
    /// As a token, for one project. SDKs get the placeholder from a metadata server.
    Google(GoogleProject),
    /// As Anthropic takes an access token, wherever the placeholder was.
    AnthropicOAuth,
}

impl Authenticator {
    /// Whether `Authorization` holds a signature. An SDK signs for all its services with one key,
    /// so such services accept one another's placeholders.
    pub fn signs(&self) -> bool {
        matches!(self, Self::SigV4 { .. })
    }

    pub fn project(&self) -> Option<&GoogleProject> {
        if let Self::Google(project) = self { Some(project) } else { None }
    }

    /// The variables that an SDK needs in order to authenticate with `key`.
    pub fn variables<'a>(&'a self, key: &'a str) -> Vec<(&'static str, &'a str)> {
        if let Self::Google(GoogleProject { id, regions }) = self {
            return vec![
                ("GOOGLE_CLOUD_PROJECT", id),
                ("GOOGLE_CLOUD_LOCATION", &regions[0]),
                ("ANTHROPIC_VERTEX_PROJECT_ID", id),
                ("CLOUD_ML_REGION", &regions[0]),
            ];
        }
        let Self::SigV4 { region, .. } = self else { return Vec::new() };
        vec![
            ("AWS_ACCESS_KEY_ID", key),
            // Postern drops the sandbox's signature unread, but an SDK needs something to sign with.
            ("AWS_SECRET_ACCESS_KEY", "postern-signs-for-you"),
            ("AWS_REGION", region),
            ("AWS_DEFAULT_REGION", region),
        ]
    }
}

/// Where the credential that Postern sends to a service comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Auth {
    /// A stored key, sent as it is.
    Key(SecretRef),
    /// AWS access keys. Without `keys`, the standard credential chain.
    Aws { keys: Option<SecretRef> },
    /// Access tokens of OAuth 2.
    OAuth2(Box<OAuth2>),
    /// Google's access tokens. Without `credentials`, from the machine's own.
    Google { credentials: Option<SecretRef> },
    /// A model provider's access tokens, in exchange for an identity token.
    WorkloadIdentity { token: SecretRef, federation: Box<Federation> },
    /// Installation tokens of a GitHub App.
    GitHubApp {
        api_url: Uri,
        app_id: String,
        installation_id: Template,
        private_key: SecretRef,
        permissions: BTreeMap<String, String>,
    },
}

impl Auth {
    /// The stored secret that the credential is, or is made from.
    pub fn secret(&self) -> Option<&SecretRef> {
        match self {
            Self::Key(secret) | Self::GitHubApp { private_key: secret, .. } => Some(secret),
            Self::WorkloadIdentity { token, .. } => Some(token),
            Self::Aws { keys } | Self::Google { credentials: keys } => keys.as_ref(),
            Self::OAuth2(oauth) => oauth.client_secret.as_ref(),
        }
    }

    /// Every stored secret that the credential needs.
    pub fn secrets(&self) -> impl Iterator<Item = &SecretRef> {
        let subject = self.oauth2().and_then(|oauth| match &oauth.grant {
            OAuthGrant::TokenExchange { subject, .. } => Some(subject),
            _ => None,
        });
        self.secret().into_iter().chain(subject)
    }

    fn oauth2(&self) -> Option<&OAuth2> {
        if let Self::OAuth2(oauth) = self { Some(oauth) } else { None }
    }

    /// The settings and the account, if the credential comes from a stored login.
    pub fn login(&self) -> Option<(&OAuth2, &Template)> {
        let oauth = self.oauth2()?;
        let OAuthGrant::RefreshToken { account } = &oauth.grant else { return None };
        Some((oauth, account))
    }

    pub fn set_secret(&mut self, new: SecretRef) {
        match self {
            Self::Key(secret) | Self::GitHubApp { private_key: secret, .. } => *secret = new,
            Self::WorkloadIdentity { token, .. } => *token = new,
            Self::Aws { keys } | Self::Google { credentials: keys } => *keys = Some(new),
            Self::OAuth2(oauth) => oauth.client_secret = Some(new),
        }
    }
}

/// The look of a placeholder: text in which `{N}` stands for N letters and digits.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct KeyShape(Template);

impl KeyShape {
    /// Fewer could be guessed by another session.
    const MIN_RANDOM: usize = 16;
    const MAX_RANDOM: usize = 2048;

    fn random_len(&self) -> usize {
        self.0.names().filter_map(|count| count.parse::<u16>().ok()).map(usize::from).sum()
    }

    pub fn fill(&self, mut random: impl Iterator<Item = char>) -> String {
        let mut key = String::new();
        for (index, part) in self.0.as_str().split(['{', '}']).enumerate() {
            match part.parse() {
                Ok(count) if index % 2 == 1 => key.extend(random.by_ref().take(count)),
                _ => key.push_str(part),
            }
        }
        key
    }
}

impl Default for KeyShape {
    fn default() -> Self {
        "postern-{32}".parse().expect("the default shape is valid")
    }
}

impl FromStr for KeyShape {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let shape = Self(text.parse()?);
        let counts = shape.0.names().all(|count| count.parse::<u16>().is_ok());
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.~:{}".contains(&b));
        if !counts || !plain || !(Self::MIN_RANDOM..=Self::MAX_RANDOM).contains(&shape.random_len())
        {
            return Err(Invalid::new(
                "a shape is letters, digits and `-_.~:`, with 16 to 2048 random characters in all, as in \"sk-{40}\"",
            ));
        }
        Ok(shape)
    }
}

/// The part of an S3 bucket that a service opens to its sessions.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub name: String,
    /// Where presigned URLs point.
    pub endpoint: Origin,
    /// Whether those URLs name the bucket in the path rather than in the host.
    pub path_style: bool,
    /// Never empty, and each ends in `/`.
    pub prefixes: Vec<Template>,
    /// The ARNs of the KMS keys that a request may name.
    pub kms_keys: Vec<String>,
}

/// The format of a model API's requests and of the usage in its responses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    AnthropicMessages,
    OpenaiChat,
    OpenaiResponses,
    OpenaiEmbeddings,
    OpenaiSearch,
    Gemini,
    BedrockConverse,
    BedrockInvoke,
}

/// The form of error that a service's SDKs can show.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorShape {
    #[default]
    Plain,
    Anthropic,
    Openai,
    Gemini,
    Aws,
    S3,
    Registry,
}

/// A `[price]` table, in dollars per million tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PriceOverride {
    pub input: Usd,
    pub output: Usd,
    pub cache_read: Option<Usd>,
    pub cache_write: Option<Usd>,
    pub max_output: Option<u64>,
    pub context_window: Option<u64>,
}
