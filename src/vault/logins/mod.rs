//! Users' logins to services. Their tokens are kept in the store, encrypted.

mod refresh;

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio_util::task::TaskTracker;

use super::oauth2::{ASSUMED_LIFETIME, OAuthClient, Tokens};
use super::renewal;
use crate::credential::SealingKeys;
use crate::domain::{
    Actor, ConfiguredHosts, Invalid, LoginName, LoginRecord, OAuthSettings, Secret, Segment, Time,
    sha256_hex,
};
use crate::store::{Store, StoreError};

const RESEALED_AT_ONCE: usize = 500;
/// How many replaced logins of an account are remembered by their first token.
const EARLIER_TOKENS: usize = 8;

#[derive(Clone)]
pub struct Logins {
    store: Store,
    keys: Arc<SealingKeys>,
    /// Refreshes that are under way. Nothing cancels one, as its response is the only copy of a token.
    refreshes: TaskTracker,
}

/// The part of a login that is encrypted.
#[derive(Clone)]
pub struct LoginSecrets {
    pub tokens: Tokens,
    /// What was discovered or registered. Without it, the config has all that a refresh needs.
    pub client: Option<OAuthClient>,
}

impl Logins {
    pub fn new(store: Store, keys: Arc<SealingKeys>) -> Self {
        Self { store, keys, refreshes: TaskTracker::new() }
    }

    /// Replaces any login of that name, but never with a token that was given before.
    pub async fn save(
        &self,
        name: &LoginName,
        settings: &OAuthSettings,
        secrets: &LoginSecrets,
        actor: &Actor,
    ) -> Result<LoginRecord, StoreError> {
        let invalid = |why: &str| StoreError::Invalid(why.into());
        let first = secrets.tokens.refresh.as_ref().or(secrets.tokens.access.as_ref());
        let first = first.ok_or_else(|| invalid("give a `refresh_token` or an `access_token`"))?;
        if secrets.client.is_none() && settings.token_url.is_none() {
            return Err(invalid("the service has no `token_url`: set it, or use `postern login`"));
        }
        let mut new = LoginRecord {
            name: name.clone(),
            settings: settings.digest(),
            first_token: sha256_hex(first.expose()),
            earlier_tokens: Vec::new(),
            created_at: Time::now(),
            tokens: None,
            expires_at: None,
            renew_at: None,
            is_reusable: false,
            revision: Segment::random(""),
            refreshing_since: None,
            lost: None,
        };
        self.put_tokens(&mut new, secrets, Time::now());
        let save = move |login: &mut Option<LoginRecord>| {
            let mut new = new.clone();
            if let Some(old) = login {
                if (&old.first_token, &old.settings) == (&new.first_token, &new.settings) {
                    return Ok(old.clone());
                }
                let given = || std::iter::once(&old.first_token).chain(&old.earlier_tokens);
                if given().any(|token| *token == new.first_token) {
                    let why = "that token was given before, and may be spent: give a new one, \
                               or erase the login first";
                    return Err(StoreError::Conflict(why.into()));
                }
                new.earlier_tokens = given().take(EARLIER_TOKENS).cloned().collect();
            }
            Ok(login.insert(new).clone())
        };
        self.store.change_login(name, actor, save).await?
    }

    pub async fn remove(
        &self,
        name: &LoginName,
        actor: &Actor,
    ) -> Result<Option<LoginRecord>, StoreError> {
        self.store.change_login(name, actor, Option::take).await
    }

    pub async fn list(&self, after: &str, limit: usize) -> Result<Vec<LoginRecord>, StoreError> {
        self.store.logins(after, limit).await
    }

    /// Moves every login to the first key. Gives the number that were moved, and that no key opens.
    pub async fn reseal(&self) -> Result<(usize, usize), StoreError> {
        let (mut moved, mut unreadable, mut after) = (0, 0, String::new());
        loop {
            let mut page = self.list(&after, RESEALED_AT_ONCE).await?;
            let Some(last) = page.last() else { return Ok((moved, unreadable)) };
            after = last.name.to_string();
            page.retain_mut(|login| {
                reseal(login, &self.keys).inspect_err(|_| unreadable += 1).unwrap_or(false)
            });
            let write = async |login: &LoginRecord| {
                let keys = self.keys.clone();
                let change = move |login: &mut Option<LoginRecord>| {
                    _ = login.as_mut().map(|login| reseal(login, &keys));
                };
                self.store.change_login(&login.name, &Actor::System, change).await
            };
            moved += try_join_all(page.iter().map(write)).await?.len();
        }
    }

    /// Starts no more refreshes, and waits for those that are under way.
    pub async fn finish(&self) {
        self.refreshes.close();
        self.refreshes.wait().await;
    }

    /// The tokens were issued at `asked` or later.
    fn put_tokens(&self, login: &mut LoginRecord, secrets: &LoginSecrets, asked: Time) {
        let LoginSecrets { tokens: Tokens { access, refresh, lifetime }, client } = secrets;
        let lifetime = lifetime.or(refresh.as_ref().map(|_| ASSUMED_LIFETIME));
        let lifetime = lifetime.filter(|_| access.is_some());
        login.expires_at = lifetime.map(|lifetime| asked + lifetime);
        login.renew_at =
            refresh.as_ref().map(|_| asked + lifetime.map(renewal).unwrap_or_default());
        let client = client.as_ref().map(OAuthClient::exposed);
        let [access, refresh] = [access, refresh].map(|it| it.as_ref().map(Secret::expose));
        let text = json!({ "access": access, "refresh": refresh, "client": client }).to_string();
        login.tokens = Some(self.keys.seal(&Secret::new(text), &login.owner()));
    }

    /// `None` if the server has refused them.
    fn secrets(&self, login: &LoginRecord) -> Result<Option<LoginSecrets>, Invalid> {
        let Some(sealed) = &login.tokens else { return Ok(None) };
        let text = self.keys.open(sealed, &login.owner())?;
        let all: Value = serde_json::from_str(text.expose()).unwrap_or_default();
        let secret = |value: &Value| value.as_str().map(Secret::new);
        let text = |key: &str| all["client"][key].as_str().map(str::to_owned);
        let client =
            text("token_url").and_then(|url| url.parse().ok()).map(|token_url| OAuthClient {
                token_url,
                id: text("id"),
                secret: secret(&all["client"]["secret"]),
                resource: text("resource"),
                configured: ConfiguredHosts::default(),
            });
        let (access, refresh) = (secret(&all["access"]), secret(&all["refresh"]));
        Ok(Some(LoginSecrets { tokens: Tokens { access, refresh, lifetime: None }, client }))
    }
}

/// Whether it was under another key.
fn reseal(login: &mut LoginRecord, keys: &SealingKeys) -> Result<bool, Invalid> {
    let Some(sealed) = &login.tokens else { return Ok(false) };
    Ok(keys.reseal(sealed, &login.owner())?.map(|moved| login.tokens = Some(moved)).is_some())
}
