//! Getting a login's access token, so that no refresh token is ever spent twice.
//!
//! A node records its attempt in the store before it sends the token, and only one node's record
//! is taken. It stores the outcome, and then reads the new token back as every other node does. An
//! attempt with no outcome is not repeated.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{LoginSecrets, Logins};
use crate::domain::{
    Actor, LoginLoss, LoginName, LoginRecord, OAuthSettings, Secret, Segment, Time,
};
use crate::store::StoreError;
use crate::upstream::Upstream;
use crate::vault::Unavailable;
use crate::vault::oauth2::{OAuthClient, TokenError, Tokens};
use crate::vault::source::FetchedSecret;

/// An attempt that is this old is taken for a dead node's. If its outcome does come, it still counts.
const ABANDONED_AFTER: Duration = Duration::from_secs(20);
/// How often a node that has no token looks for the outcome of another's attempt.
const OUTCOME_POLL: Duration = Duration::from_millis(100);
/// How soon a node sees that a login was replaced or removed.
const REREAD_AFTER: Duration = Duration::from_secs(10);
/// After an attempt that spent nothing, for the whole fleet.
const RETRY_AFTER: Duration = Duration::from_secs(3);

impl Logins {
    /// `client_secret` is awaited only for a refresh.
    pub(in crate::vault) async fn access_token(
        &self,
        upstream: &Arc<Upstream>,
        name: &LoginName,
        settings: &OAuthSettings,
        client_secret: impl Future<Output = Result<Option<Secret>, Unavailable>>,
    ) -> Result<FetchedSecret, Unavailable> {
        let needs_login = |why: &str| Unavailable::NeedsLogin(why.into());
        let (mut client_secret, mut failure) = (Some(client_secret), None);
        // A refresh may replace a token that other nodes have sent, and that is still good.
        let mut first_access = None;
        loop {
            let login =
                self.store.login(name).await?.ok_or_else(|| needs_login("there is none"))?;
            if login.settings != settings.digest() {
                return Err(needs_login("it was made for another server or client"));
            }
            let secrets = self.secrets(&login).map_err(|why| Unavailable::Withheld(why.0))?;
            let secrets = secrets.ok_or_else(|| needs_login("the server has revoked it"))?;
            first_access = first_access.or_else(|| secrets.tokens.access.clone());
            let now = Time::now();
            let is_due = login.lost.is_none() && login.renew_at.is_some_and(|due| due <= now);
            match login.refreshing_since {
                Some(since) if login.lost.is_none() && now > since + ABANDONED_AFTER => {
                    let revision = login.revision;
                    self.change_if(name, revision, give_up).await?;
                    continue;
                }
                None if is_due && let Some(secret) = client_secret.take() => {
                    let attempt = async {
                        self.refresh(upstream, &login, secrets, settings, secret.await?).await
                    };
                    failure = attempt.await.err();
                    continue;
                }
                _ => {}
            }
            if let Some(mut fetched) = usable(&login, &secrets, now) {
                fetched.secrets.splice(..0, first_access);
                failure.inspect(|why| tracing::warn!("cannot refresh the login {name}: {why}"));
                return Ok(fetched);
            }
            match login {
                LoginRecord { lost: Some(loss), .. } => {
                    return Err(needs_login(&format!("it is lost ({})", loss.as_str())));
                }
                LoginRecord { renew_at: None, revision, .. } => {
                    let expire = |login: &mut LoginRecord| login.lost = Some(LoginLoss::Expired);
                    self.change_if(name, revision, expire).await?;
                }
                LoginRecord { refreshing_since: Some(_), .. } => {
                    tokio::time::sleep(OUTCOME_POLL).await;
                }
                _ => {
                    let recent = || Unavailable::Outage("its last refresh failed".into());
                    return Err(failure.unwrap_or_else(recent));
                }
            }
        }
    }

    /// Also `Ok` if another node was first.
    async fn refresh(
        &self,
        upstream: &Arc<Upstream>,
        login: &LoginRecord,
        secrets: LoginSecrets,
        settings: &OAuthSettings,
        client_secret: Option<Secret>,
    ) -> Result<(), Unavailable> {
        let client = secrets.client.clone().or_else(|| OAuthClient::of(settings, None));
        let Some(mut client) = client.filter(|_| !self.refreshes.is_closed()) else {
            return Err(Unavailable::Outage("this node cannot refresh it now".into()));
        };
        (client.secret, client.configured) = (client.secret.or(client_secret), settings.hosts());
        let (this, upstream, login) = (self.clone(), upstream.clone(), login.clone());
        let attempt = async move { this.attempt(&upstream, &client, login, secrets).await };
        self.refreshes.spawn(attempt).await.map_err(|why| Unavailable::Outage(why.to_string()))?
    }

    async fn attempt(
        &self,
        upstream: &Upstream,
        client: &OAuthClient,
        mut login: LoginRecord,
        mut secrets: LoginSecrets,
    ) -> Result<(), Unavailable> {
        let (name, attempt) = (login.name.clone(), Segment::random(""));
        let record = {
            let attempt = attempt.clone();
            move |login: &mut LoginRecord| {
                (login.revision, login.refreshing_since) = (attempt.clone(), Some(Time::now()));
            }
        };
        let (spent, asked) = (secrets.tokens.refresh.clone(), Time::now());
        let token = spent.as_ref().map_or("", Secret::expose);
        let outcome = match self.change_if(&name, login.revision.clone(), record).await {
            Ok(true) => client.refresh(upstream, token).await,
            Ok(false) => return Ok(()),
            // The attempt may be on record all the same, and is then withdrawn below.
            Err(error) => Err(TokenError::NotSent(error.to_string())),
        };
        (login.revision, login.renew_at) = (Segment::random(""), Some(Time::now() + RETRY_AFTER));
        match &outcome {
            Ok(tokens) => {
                let refresh = tokens.refresh.clone().filter(|new| !new.is(token.as_bytes()));
                login.is_reusable = refresh.is_none();
                secrets.tokens = Tokens { refresh: refresh.or(spent), ..tokens.clone() };
                self.put_tokens(&mut login, &secrets, asked);
            }
            Err(error) if error.is_of_the_grant() => {
                (login.tokens, login.expires_at) = (None, None);
                login.lost = Some(LoginLoss::Revoked);
            }
            Err(TokenError::Unknown(why)) if !login.is_reusable => {
                tracing::warn!("a refresh of the login {name} has no known outcome: {why}");
                login.lost = Some(LoginLoss::Interrupted);
            }
            Err(_) => {}
        }
        // The store's key may have changed since the login was read.
        let _ = super::reseal(&mut login, &self.keys);
        let finish = move |stored: &mut Option<LoginRecord>| {
            if let Some(stored) = stored.as_mut().filter(|it| it.revision == attempt) {
                stored.clone_from(&login);
            }
        };
        self.store.change_login_eventually(&name, finish).await;
        outcome.map(drop).map_err(Unavailable::from)
    }

    /// Whether the login was still at that revision.
    async fn change_if(
        &self,
        name: &LoginName,
        revision: Segment,
        change: impl Fn(&mut LoginRecord) + Send + 'static,
    ) -> Result<bool, StoreError> {
        let change = move |login: &mut Option<LoginRecord>| {
            login.as_mut().filter(|login| login.revision == revision).map(&change).is_some()
        };
        self.store.change_login(name, &Actor::System, change).await
    }
}

/// A lost login keeps its revision, so that a node which was only slow can still store its outcome.
fn give_up(login: &mut LoginRecord) {
    match login.is_reusable {
        true => (login.revision, login.refreshing_since) = (Segment::random(""), None),
        false => login.lost = Some(LoginLoss::Interrupted),
    }
}

/// An access token serves until it ends, also while it is refreshed or once its login is lost.
fn usable(login: &LoginRecord, secrets: &LoginSecrets, now: Time) -> Option<FetchedSecret> {
    let access = secrets.tokens.access.clone();
    let access = access.filter(|_| login.expires_at.is_none_or(|end| now < end))?;
    let mut fetched = FetchedSecret::token(access).ok()?;
    let client_secret = secrets.client.as_ref().and_then(|client| client.secret.clone());
    fetched.secrets.extend(secrets.tokens.refresh.clone().into_iter().chain(client_secret));
    fetched.expires =
        login.expires_at.and_then(|end| SystemTime::now().checked_add(end.since(now)));
    let due = login.renew_at.filter(|_| login.lost.is_none()).map(|due| due.since(now));
    fetched.renew_in = Some(due.unwrap_or(REREAD_AFTER).clamp(5 * OUTCOME_POLL, REREAD_AFTER));
    Some(fetched)
}

impl From<StoreError> for Unavailable {
    fn from(error: StoreError) -> Self {
        Self::Outage(error.to_string())
    }
}
