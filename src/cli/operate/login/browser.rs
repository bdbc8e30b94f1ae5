//! Logging in with a browser: an authorization code with PKCE (RFC 7636), returned to loopback.

use std::collections::HashMap;
use std::future::ready;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use axum::Router;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{StatusCode, Uri};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::discovery::Discovered;
use crate::cli::operate::console::open_in_browser;
use crate::cli::terminal::printable;
use crate::domain::random_bytes;
use crate::upstream::Upstream;
use crate::vault::oauth2::{OAuthClient, Tokens, encode_form};

const TIMEOUT: Duration = Duration::from_secs(600);

/// Where the browser comes back to.
pub struct Redirect {
    pub url: String,
    listener: TcpListener,
}

impl Redirect {
    pub async fn listen(fixed: Option<&Uri>) -> Result<Self> {
        let host = fixed.and_then(Uri::host).filter(|it| *it != "localhost").unwrap_or("127.0.0.1");
        let address = format!("{host}:{}", fixed.map_or(0, |url| url.port_u16().unwrap_or(80)));
        let listener = TcpListener::bind(&address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        let own = format!("http://{}/callback", listener.local_addr()?);
        Ok(Self { url: fixed.map_or(own, Uri::to_string), listener })
    }
}

pub async fn log_in(
    upstream: &Upstream,
    found: &Discovered,
    client: &OAuthClient,
    page: &Uri,
    redirect: Redirect,
    opens_browser: bool,
) -> Result<Tokens> {
    let [verifier, state] = [(); 2].map(|()| URL_SAFE_NO_PAD.encode(random_bytes::<32>()));
    let settings = &found.settings;
    let is_offline = settings.scopes.iter().any(|scope| scope == "offline_access");
    let has_prompt = page.query().is_some_and(|query| query.contains("prompt="));
    let query = encode_form(&[
        ("response_type", "code"),
        ("client_id", client.id.as_deref().unwrap_or_default()),
        ("redirect_uri", &redirect.url),
        ("state", &state),
        ("code_challenge", &URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()))),
        ("code_challenge_method", "S256"),
        ("scope", &settings.scopes.join(" ")),
        ("resource", client.resource.as_deref().unwrap_or_default()),
        ("audience", settings.audience.as_deref().unwrap_or_default()),
        // OpenID Connect Core, section 11.
        ("prompt", if is_offline && !has_prompt { "consent" } else { "" }),
    ]);
    let page = format!("{page}{}{query}", if page.query().is_some() { '&' } else { '?' });
    eprintln!(
        "Log in at this address, with a browser on this machine:\n\n  {}\n",
        printable(&page)
    );
    if opens_browser {
        open_in_browser(&page);
    }

    let (returned, mut returns) = mpsc::channel(1);
    let callback = move |target: Uri| {
        let query = form_urlencoded::parse(target.query().unwrap_or_default().as_bytes());
        let query: HashMap<String, String> = query.into_owned().collect();
        // Any page or user of this machine can call the port.
        if query.get("state") != Some(&state) {
            return (StatusCode::BAD_REQUEST, "This is not the login that Postern is waiting for.");
        }
        let _ = returned.try_send(query);
        (StatusCode::OK, "Postern has the response. Close this page, and go back to the terminal.")
    };
    let server = axum::serve(
        redirect.listener,
        Router::new().fallback(move |target| ready(callback(target))),
    );
    let _server = AbortOnDropHandle::new(tokio::spawn(server.into_future()));
    let query = tokio::time::timeout(TIMEOUT, returns.recv()).await.ok().flatten();
    let query = query.context("the browser did not come back within ten minutes")?;
    if settings.issuer.is_some() && (found.sends_issuer || query.contains_key("iss")) {
        ensure!(query.get("iss") == settings.issuer.as_ref(), "another server has responded");
    }
    let Some(code) = query.get("code") else {
        let [error, detail] = ["error", "error_description"]
            .map(|key| query.get(key).map(|text| printable(text)).unwrap_or_default());
        bail!("the login was refused: {error:.100} {detail:.300}");
    };
    redeem(upstream, client, code, &redirect.url, &verifier).await
}

pub async fn redeem(
    upstream: &Upstream,
    client: &OAuthClient,
    code: &str,
    redirect_url: &str,
    verifier: &str,
) -> Result<Tokens> {
    let form = [
        ("grant_type", "authorization_code"),
        ("code", code),
        ("redirect_uri", redirect_url),
        ("code_verifier", verifier),
    ];
    client.tokens(upstream, &form).await.with_context(|| client.token_url.to_string())
}
