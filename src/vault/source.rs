//! What a credential is made from, and the making of it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::ClientConfig;

use super::{Key, Unavailable, aws, github, hashicorp, local, oauth2};
use crate::credential::sigv4::AwsKeys;
use crate::domain::{Auth, Invalid, Secret, SecretRef, SessionRecord, VaultSettings};
use crate::upstream::Upstream;

/// An [`Auth`] with a session's names filled in. Sessions with equal sources share a credential.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SecretSource {
    Key(SecretRef<String>),
    AwsKeys(SecretRef<String>),
    AwsChain,
    OAuth2(oauth2::OAuthClient),
    GitHubApp(github::Installation),
}

pub struct FetchedSecret {
    pub key: Key,
    /// Everything that must be scrubbed from responses.
    pub secrets: Vec<Secret>,
    pub expires: Option<SystemTime>,
    /// Without one, it is read again at the usual interval.
    pub renew_in: Option<Duration>,
}

pub struct SecretSources {
    pub hashicorp: hashicorp::VaultClient,
    aws: aws::AwsAccount,
    upstream: Arc<Upstream>,
}

impl SecretSource {
    pub fn new(
        auth: &Auth,
        session: &SessionRecord,
        repos: Option<&[Vec<String>]>,
    ) -> Result<Self, Invalid> {
        let fill = |reference: &SecretRef| reference.fill(&session.id, &session.vars);
        Ok(match auth.clone() {
            Auth::Key(secret) => Self::Key(fill(&secret)?),
            Auth::Aws { keys: Some(keys) } => Self::AwsKeys(fill(&keys)?),
            Auth::Aws { keys: None } => Self::AwsChain,
            Auth::OAuth2 { token_url, client_id, client_secret, scopes, audience } => {
                let secret = fill(&client_secret)?;
                Self::OAuth2(oauth2::OAuthClient {
                    token_url,
                    id: client_id,
                    secret,
                    scopes,
                    audience,
                })
            }
            Auth::GitHubApp { api_url, app_id, installation_id, private_key, permissions } => {
                Self::GitHubApp(github::Installation {
                    api_url,
                    app_id,
                    id: installation_id.fill(&session.id, &session.vars)?,
                    private_key: fill(&private_key)?,
                    permissions,
                    repos: repos.map(<[_]>::to_vec),
                })
            }
        })
    }
}

impl SecretSources {
    pub fn new(settings: VaultSettings, tls: ClientConfig, upstream: Arc<Upstream>) -> Self {
        let aws = aws::AwsAccount::new(settings.refresh);
        Self { hashicorp: hashicorp::VaultClient::new(settings, tls), aws, upstream }
    }

    pub async fn read(&self, reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
        match reference {
            SecretRef::Env(_) | SecretRef::File { .. } => return local::read(reference).await,
            SecretRef::Vault { path, key } => self.hashicorp.read(path, key).await,
            SecretRef::Aws { id, key } => self.aws.secret(&self.upstream, id, key.as_deref()).await,
        }
        .map_err(|why| why.about(reference))
    }

    pub async fn fetch(&self, source: &SecretSource) -> Result<FetchedSecret, Unavailable> {
        match source {
            SecretSource::Key(reference) => FetchedSecret::token(self.read(reference).await?)
                .map_err(|why| why.about(reference)),
            SecretSource::AwsKeys(reference) => {
                let keys = aws::parse_keys(&self.read(reference).await?);
                // Re-read at the usual interval even if they expire later, as they may be rotated.
                Ok(FetchedSecret {
                    renew_in: None,
                    ..keys.map_err(|why| why.about(reference))?.into()
                })
            }
            SecretSource::AwsChain => Ok(self.aws.keys().await?.into()),
            SecretSource::OAuth2(client) => {
                let secret = self.read(&client.secret).await?;
                let token = client.token(&self.upstream, secret).await;
                token.map_err(|why| why.about(&client.token_url))
            }
            SecretSource::GitHubApp(installation) => {
                let key = self.read(&installation.private_key).await?;
                let token = installation.token(&self.upstream, &key).await;
                token.map_err(|why| why.about(format!("GitHub installation {}", installation.id)))
            }
        }
    }
}

impl FetchedSecret {
    pub fn token(token: Secret) -> Result<Self, Unavailable> {
        if token.expose().is_empty() || token.expose().contains(char::is_control) {
            let why = "a key is one line of text, and this is not";
            return Err(Unavailable::Withheld(why.into()));
        }
        let secrets = vec![token.clone()];
        Ok(Self { key: Key::Token(token), secrets, expires: None, renew_in: None })
    }

    /// Marks a token that was issued at `asked` or later.
    pub fn lasting(self, asked: SystemTime, lifetime: Duration) -> Self {
        let renew_in = Some(super::renewal(lifetime));
        Self { expires: asked.checked_add(lifetime), renew_in, ..self }
    }
}

impl From<AwsKeys> for FetchedSecret {
    fn from(keys: AwsKeys) -> Self {
        let secrets = [Some(keys.secret_access_key.clone()), keys.session_token.clone()];
        let left = keys.expires.map(aws::time_left);
        Self {
            secrets: secrets.into_iter().flatten().collect(),
            expires: keys.expires,
            renew_in: left.map(super::renewal),
            key: Key::Aws(keys),
        }
    }
}
