//! What a credential is made from, and the making of it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use rustls::ClientConfig;

use super::command::Commands;
use super::logins::Logins;
use super::oauth2::{self, ASSUMED_LIFETIME, OAuthClient, TokenError};
use super::{Key, Unavailable, aws, github, google, hashicorp, local, workload};
use crate::credential::SealingKeys;
use crate::credential::google::{Author, is_access_token};
use crate::credential::sigv4::AwsKeys;
use crate::domain::{
    Auth, Federation, GivenSecret, Invalid, LoginName, NEEDS_POSTGRES, OAuth2, OAuthGrant, Secret,
    SecretRef, SessionRecord, VaultSettings,
};
use crate::store::StoreError;
use crate::upstream::Upstream;

/// An [`Auth`] with a session's names filled in. Sessions with equal sources share a credential.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SecretSource {
    Key(SecretRef<String>),
    AwsKeys(SecretRef<String>),
    AwsChain,
    OAuth2(Box<OAuth2<String>>),
    Login(LoginName, Box<OAuth2<String>>),
    GitHubApp(github::Installation),
    /// Without a reference, the machine's own credentials.
    Google(Option<SecretRef<String>>),
    WorkloadIdentity(SecretRef<String>, Box<Federation>),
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
    /// Set once they are read, as they may come from another source.
    pub keys: OnceLock<Arc<SealingKeys>>,
    pub logins: OnceLock<Logins>,
    pub commands: Commands,
    aws: aws::AwsAccount,
    upstream: Arc<Upstream>,
}

impl SecretSource {
    pub fn new(
        service: &str,
        auth: &Auth,
        session: &SessionRecord,
        repos: Option<&[Vec<String>]>,
    ) -> Result<Self, Invalid> {
        let fill = |reference: &SecretRef| session.resolve(reference);
        Ok(match auth.clone() {
            Auth::Key(secret) => Self::Key(fill(&secret)?),
            Auth::Aws { keys: Some(keys) } => Self::AwsKeys(fill(&keys)?),
            Auth::Aws { keys: None } => Self::AwsChain,
            Auth::Google { credentials } => {
                Self::Google(credentials.as_ref().map(fill).transpose()?)
            }
            Auth::WorkloadIdentity { token, federation } => {
                Self::WorkloadIdentity(fill(&token)?, federation)
            }
            Auth::OAuth2(oauth) => {
                let oauth = Box::new(oauth.resolve(session)?);
                let OAuthGrant::RefreshToken { account } = &oauth.grant else {
                    return Ok(Self::OAuth2(oauth));
                };
                Self::Login(
                    LoginName { service: service.parse()?, account: account.parse()? },
                    oauth,
                )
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

    /// Whether a command's output may itself be the credential.
    pub fn is_printed(&self) -> bool {
        let (Self::Key(it) | Self::AwsKeys(it) | Self::Google(Some(it))) = self else {
            return false;
        };
        matches!(it, SecretRef::Command(_))
    }

    /// Whether it is a stored value that its owner can replace at any time.
    pub fn can_be_rotated(&self) -> bool {
        let (Self::Key(reference) | Self::AwsKeys(reference)) = self else {
            return matches!(self, Self::Login(..));
        };
        matches!(
            reference,
            SecretRef::File { .. } | SecretRef::Vault { .. } | SecretRef::Aws { .. }
        )
    }
}

impl SecretSources {
    pub fn new(settings: VaultSettings, tls: ClientConfig, upstream: Arc<Upstream>) -> Self {
        let aws = aws::AwsAccount::new(settings.refresh);
        let hashicorp = hashicorp::VaultClient::new(settings, tls);
        Self {
            hashicorp,
            keys: OnceLock::new(),
            logins: OnceLock::new(),
            commands: Commands::default(),
            aws,
            upstream,
        }
    }

    pub fn logins(&self) -> Result<&Logins, StoreError> {
        self.logins.get().ok_or_else(|| StoreError::Unavailable("it is not open yet".into()))
    }

    async fn client_secret(&self, oauth: &OAuth2<String>) -> Result<Option<Secret>, Unavailable> {
        let Some(reference) = &oauth.client_secret else { return Ok(None) };
        // Beside a user's token, it is the operator's to provide.
        let has_subject = matches!(oauth.grant, OAuthGrant::TokenExchange { .. });
        let secret = self.read(reference).await;
        secret.map(Some).map_err(|why| if has_subject { why.required() } else { why })
    }

    async fn google_token(
        &self,
        reference: &SecretRef<String>,
    ) -> Result<FetchedSecret, Unavailable> {
        let credentials = self.read(reference).await?;
        let author = match reference {
            SecretRef::Command(command) if is_access_token(&credentials) => {
                return self.commands.key(command).await.map_err(|why| why.about(reference));
            }
            SecretRef::Session { .. } => Author::User,
            SecretRef::File { base, path } => google::author_of(&base.join(path)),
            _ => Author::Operator,
        };
        let token = google::token(&self.upstream, &credentials, author).await;
        token.map_err(|why| why.about(reference))
    }

    /// A command runs again, where [`Self::read`] would give its last output.
    async fn read_anew(&self, reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
        let SecretRef::Command(command) = reference else { return self.read(reference).await };
        let output = self.commands.new_output(command).await;
        output.map(|it| it.secret).map_err(|why| why.about(reference))
    }

    async fn oauth2_token(&self, oauth: &OAuth2<String>) -> Result<FetchedSecret, Unavailable> {
        let client = OAuthClient::of(&oauth.client, self.client_secret(oauth).await?);
        let client = client.ok_or_else(|| Unavailable::Withheld("it has no `token_url`".into()))?;
        let (subject, is_users) = match &oauth.grant {
            OAuthGrant::TokenExchange { subject, subject_type } => {
                (Some((self.read(subject).await?, &**subject_type)), is_given(subject))
            }
            _ => (None, false),
        };
        let subject = subject.as_ref().map(|(token, kind)| (token, *kind));
        client.access_token(&self.upstream, &oauth.client, subject).await.map_err(|error| {
            // RFC 8693, section 2.2.2, has `invalid_request` for a token that is no good.
            let is_refused = error.is_of_the_grant()
                || matches!(error, TokenError::Refused { error: "invalid_request", .. });
            match is_users && is_refused {
                true => Unavailable::NeedsLogin(error.to_string()),
                false => error.into(),
            }
            .about(&client.token_url)
        })
    }

    fn open(&self, given: Option<&GivenSecret>) -> Result<Secret, Unavailable> {
        let Some((given, keys)) = given.zip(self.keys.get()) else {
            return Err(Unavailable::Withheld("the session was not given it".into()));
        };
        keys.open(&given.sealed, &given.owner).map_err(|why| Unavailable::Withheld(why.0))
    }

    pub async fn read(&self, reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
        match reference {
            SecretRef::Env(_) | SecretRef::File { .. } => return local::read(reference).await,
            SecretRef::Vault { path, key } => self.hashicorp.read(path, key).await,
            SecretRef::VaultLease { .. } => Err(Unavailable::Withheld(NEEDS_POSTGRES.into())),
            SecretRef::Aws { id, key } => self.aws.secret(&self.upstream, id, key.as_deref()).await,
            SecretRef::Command(command) => self.commands.output(command).await.map(|it| it.secret),
            SecretRef::Session { given, .. } => self.open(given.as_deref()),
        }
        .map_err(|why| why.about(reference))
    }

    pub async fn fetch(&self, source: &SecretSource) -> Result<FetchedSecret, Unavailable> {
        match source {
            SecretSource::Key(reference @ SecretRef::Command(command)) => {
                self.commands.key(command).await.map_err(|why| why.about(reference))
            }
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
            SecretSource::Google(None) => google::ambient::token(&self.upstream).await,
            SecretSource::Google(Some(reference)) => self.google_token(reference).await,
            SecretSource::WorkloadIdentity(reference, federation) => {
                let (identity, is_users) = (self.read_anew(reference).await?, is_given(reference));
                let token = workload::token(&self.upstream, federation, identity, is_users).await;
                token.map_err(|why| why.about(&federation.token_url))
            }
            SecretSource::OAuth2(oauth) => self.oauth2_token(oauth).await,
            SecretSource::Login(name, oauth) => {
                let (settings, secret) = (&oauth.client, self.client_secret(oauth));
                let token =
                    self.logins()?.access_token(&self.upstream, name, settings, secret).await;
                token.map_err(|why| why.about(format_args!("the login {name}")))
            }
            SecretSource::GitHubApp(installation) => {
                let key = self.read(&installation.private_key).await?;
                let token = installation.token(&self.upstream, &key).await;
                token.map_err(|why| why.about(format!("GitHub installation {}", installation.id)))
            }
        }
    }
}

fn is_given(reference: &SecretRef<String>) -> bool {
    matches!(reference, SecretRef::Session { .. })
}

impl FetchedSecret {
    /// From a token endpoint's response to a request that was made at `asked`.
    pub fn issued(response: &serde_json::Value, asked: SystemTime) -> Result<Self, Unavailable> {
        let token = response["access_token"].as_str().and_then(|it| local::trim(it).ok());
        let token = token.ok_or_else(TokenError::no_token)?;
        let lifetime = oauth2::seconds(&response["expires_in"]).unwrap_or(ASSUMED_LIFETIME);
        Ok(Self::token(token)?.lasting(asked, lifetime))
    }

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
