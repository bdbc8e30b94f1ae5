//! Logging in with a code that is typed on another device (RFC 8628).

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use http::Uri;

use crate::cli::terminal::printable;
use crate::domain::OAuthSettings;
use crate::upstream::Upstream;
use crate::vault::oauth2::{OAuthClient, TokenError, Tokens, seconds};

pub const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
/// The standard's default interval, and what `slow_down` adds to it.
pub const STEP: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(1800);

pub async fn log_in(
    upstream: &Upstream,
    settings: &OAuthSettings,
    client: &OAuthClient,
    url: &Uri,
) -> Result<Tokens> {
    let scope = settings.scopes.join(" ");
    let form = [("scope", &*scope), ("audience", settings.audience.as_deref().unwrap_or_default())];
    let offer = client.post(upstream, url, &form).await.with_context(|| url.to_string())?;
    let text = |key: &str| offer[key].as_str().with_context(|| format!("{url} gave no `{key}`"));
    // The second is Google's spelling.
    let page = text("verification_uri").or_else(|error| text("verification_url").or(Err(error)))?;
    let form = [("grant_type", GRANT_TYPE), ("device_code", text("device_code")?)];
    prompt(page, text("user_code")?);

    let time = |key: &str, default| seconds(&offer[key]).unwrap_or(default).min(LONGEST_WAIT);
    let end = Instant::now() + time("expires_in", LONGEST_WAIT);
    let mut interval = time("interval", STEP).max(Duration::from_secs(1));
    while Instant::now() < end {
        tokio::time::sleep(interval).await;
        match client.tokens(upstream, &form).await {
            Err(TokenError::Refused { error: "authorization_pending", .. }) => {}
            Err(TokenError::Refused { error: "slow_down", .. } | TokenError::NotSent(_)) => {
                interval += STEP;
            }
            outcome => return outcome.with_context(|| client.token_url.to_string()),
        }
    }
    bail!("the code was not entered in time")
}

pub fn prompt(page: &str, code: &str) {
    eprintln!("On any device, open {} and enter {}", printable(page), printable(code));
}
