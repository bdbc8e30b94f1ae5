//! Calling a running Postern's admin API.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::{Method, Request, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::admin::Failure;
use crate::cli::Global;
use crate::config::Config;
use crate::domain::{Permission, Secret, SessionId};
use crate::files::read_untrusted;
use crate::server::{RunStore, RunsAdmin};
use crate::socket::listeners_on;
use crate::tls::client_config;
use crate::upstream::{Dialer, Upstream};
use crate::vault::Vault;

const URL_VARIABLE: &str = "POSTERN_ADMIN_URL";
const TOKEN_VARIABLE: &str = "POSTERN_ADMIN_TOKEN";
/// A little above the longest that the server works on a report.
const TIMEOUT: Duration = Duration::from_secs(130);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct AdminClient {
    pub url: String,
    pub(super) token: Secret,
    /// Set where this process itself serves the API, for the user's runs.
    pub(super) runs: Option<RunsAdmin>,
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl AdminClient {
    /// The Postern that the environment names, or else the one that runs with this config.
    pub async fn find(global: &Global) -> Result<Self> {
        let config = LazyCell::new(|| Config::despite_mistakes(global.config.as_deref()));
        let config = || config.as_ref().map_err(|problems| anyhow!("{problems}"));
        let url = named_url().unwrap_or_else(|| local_url(config()?))?;
        let token = match variable(TOKEN_VARIABLE) {
            Some(token) => Secret::new(token),
            None => local_token(config()?).await?,
        };
        Self::at(url, token)
    }

    /// The same Postern, for a caller that has a token of its own.
    pub fn with_token(config: &Config, token: Secret) -> Result<Self> {
        Self::at(named_url().unwrap_or_else(|| local_url(config))?, token)
    }

    /// For a caller that nobody watches. While Postern is down, any user can take its port.
    pub fn check_listener(&self, config: &Config) -> Result<()> {
        if Self::is_in_environment() {
            return Ok(());
        }
        let at = self.url.rsplit('/').next().unwrap_or_default().parse()?;
        let (owners, server) = (listeners_on(at), config.state_dir.metadata()?.uid());
        ensure!(!owners.is_empty(), "nothing listens at {at}: start `postern serve`");
        ensure!(owners.iter().all(|it| [0, server].contains(it)), "another user listens at {at}");
        Ok(())
    }

    pub async fn of_runs(store: &RunStore) -> Result<Self> {
        let runs = store.admin().await?;
        let client = Self::at(format!("http://{}", runs.address), runs.token.clone())?;
        Ok(Self { runs: Some(runs), ..client })
    }

    /// Whether anything points at a server: a variable, a named config, or a server's state folder.
    pub fn has_server(global: &Global) -> bool {
        let has_served =
            |it: Config| it.state_dir.join("listeners.json").try_exists().unwrap_or(true);
        Self::is_in_environment()
            || global.config.is_some()
            || Config::despite_mistakes(None).is_ok_and(has_served)
    }

    pub fn is_in_environment() -> bool {
        variable(URL_VARIABLE).is_some()
    }

    pub fn is_of_runs(&self) -> bool {
        self.runs.is_some()
    }

    /// What the API of the runs cannot check, as it has none of their configs.
    pub fn check_run_has(&self, id: &SessionId, permission: &Permission) -> Result<()> {
        match (&self.runs, permission) {
            (Some(runs), Permission::Service(glob)) => runs.store.check_has_operation(id, glob),
            _ => Ok(()),
        }
    }

    fn at(url: String, token: Secret) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let tls = HttpsConnectorBuilder::new().with_tls_config(client_config(&[])?);
        let connector = tls.https_or_http().enable_http1().wrap_connector(tcp);
        Ok(Self {
            url,
            token,
            runs: None,
            client: Client::builder(TokioExecutor::new()).build(connector),
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T> {
        self.call(Method::GET, target, &()).await
    }

    /// A `body` of `()` sends none. A refusal is an error that holds its `Problem`.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let response = self.open(method, target, body).await?.collect().await?.to_bytes();
        serde_json::from_slice(&response).with_context(|| format!("{} is not a Postern", self.url))
    }

    /// Gives `each` the whole lines of a response as they arrive, until it ends.
    pub async fn lines(
        &self,
        target: &str,
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut body, mut pending) = (self.open(Method::GET, target, &()).await?, Vec::new());
        while let Some(frame) = body.frame().await {
            pending.extend(frame.context("Postern has gone away")?.into_data().unwrap_or_default());
            let whole = memchr::memrchr(b'\n', &pending).map_or(0, |end| end + 1);
            each(&pending[..whole])?;
            pending.drain(..whole);
        }
        Ok(())
    }

    pub async fn open(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<Incoming> {
        let body = Some(serde_json::to_string(body)?).filter(|json| json != "null");
        let request = (Request::builder().method(method).uri(format!("{}/v1/{target}", self.url)))
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token.expose().trim()))
            .body(body.unwrap_or_default().into())?;
        let response = tokio::time::timeout(TIMEOUT, self.client.request(request)).await;
        let (head, body) = (response.map_err(|_| anyhow!("{} gave no response", self.url))?)
            .with_context(|| {
                format!("cannot reach {} (start `postern serve`, or set {URL_VARIABLE})", self.url)
            })?
            .into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        match serde_json::from_slice::<Failure>(&body.collect().await?.to_bytes()) {
            Ok(failure) => Err(failure.error.into()),
            Err(_) => bail!("{} responded with {}", self.url, head.status),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.trim().is_empty())
}

fn named_url() -> Option<Result<String>> {
    let url = variable(URL_VARIABLE)?.trim().trim_end_matches('/').to_owned();
    Some(
        match url.parse::<Uri>().is_ok_and(|it| matches!(it.scheme_str(), Some("http" | "https"))) {
            true => Ok(url),
            false => Err(anyhow!("{URL_VARIABLE} must be a URL such as http://127.0.0.1:15000")),
        },
    )
}

fn local_url(config: &Config) -> Result<String> {
    let listeners = state_file(config, "listeners.json", URL_VARIABLE)?;
    let listeners: BTreeMap<String, SocketAddr> = serde_json::from_str(&listeners)?;
    let mut at = *listeners.get("admin").context("the admin listener is turned off")?;
    if at.ip().is_unspecified() {
        at.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    // The folder may have come with untrusted code, and must not send tokens and secrets elsewhere.
    UdpSocket::bind((at.ip(), 0)).with_context(|| {
        format!("listeners.json names {at}, which is not this machine: set {URL_VARIABLE}")
    })?;
    Ok(format!("{}://{at}", if config.listen.admin_tls.is_some() { "https" } else { "http" }))
}

async fn local_token(config: &Config) -> Result<Secret> {
    let Some(reference) = &config.admin_token else {
        return state_file(config, "admin.token", TOKEN_VARIABLE).map(Secret::new);
    };
    let upstream = Upstream::new(Dialer::new(&config.upstream, None, Vec::new())?);
    let vault =
        Vault::new(config.vault.clone(), client_config(&config.upstream.extra_roots)?, upstream);
    let unreadable = || format!("cannot read `admin_token`; {TOKEN_VARIABLE} can stand in for it");
    vault.read(reference).await.with_context(unreadable)
}

fn state_file(config: &Config, name: &str, instead: &str) -> Result<String> {
    let path = config.state_dir.join(name);
    read_untrusted(&path).with_context(|| {
        let path = path.display();
        format!(
            "cannot read {path} (start `postern serve` and run this as its user, or set {instead})"
        )
    })
}

pub fn query(parameters: &impl Serialize) -> Result<String> {
    Ok(serde_html_form::to_string(parameters)?)
}
