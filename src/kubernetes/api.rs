//! Listing and watching a namespace's pods.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Bytes, BytesMut};
use http::Request;
use http::header::AUTHORIZATION;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::Deserialize;
use tokio::time::timeout;

use super::pod::{Pod, Version};
use crate::domain::{KubernetesSettings, Namespace, excerpt};
use crate::tls::client_config_trusting;
use crate::vault::Vault;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A server that has gone silent is noticed within twice this.
const PING: Duration = Duration::from_secs(2);
const WATCH_SECONDS: &str = "1800";
const PAGE: &str = "200";
const MAX_PAGE: usize = 64 << 20;
/// The API server stores no object of more than 1.5 MiB.
const MAX_EVENT: usize = 8 << 20;

pub struct PodApi<'a> {
    http: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    url: String,
    settings: &'a KubernetesSettings,
    vault: &'a Vault,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMetadata,
    items: Vec<Pod>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: Version,
    #[serde(default)]
    r#continue: String,
}

#[derive(Default, Deserialize)]
struct Failure {
    message: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event {
    Added(Pod),
    Modified(Pod),
    Deleted(Pod),
    Bookmark { metadata: ListMetadata },
    Error(Failure),
}

pub enum PodChange {
    Updated(Pod),
    Deleted(Pod),
    /// Nothing has changed up to this version.
    Bookmark(Version),
}

impl PodChange {
    pub fn version(&self) -> Version {
        match self {
            Self::Updated(pod) | Self::Deleted(pod) => pod.version(),
            Self::Bookmark(version) => *version,
        }
    }
}

/// The body of a watch, which has one event a line.
pub struct PodChanges {
    body: Incoming,
    unread: BytesMut,
}

impl<'a> PodApi<'a> {
    pub fn new(
        settings: &'a KubernetesSettings,
        namespace: &Namespace,
        vault: &'a Vault,
    ) -> Result<Self> {
        let server = settings.api.as_ref().map_or_else(own_cluster, |it| Ok(it.to_string()))?;
        let tls = client_config_trusting(&settings.ca_file)
            .with_context(|| format!("cannot read {}", settings.ca_file.display()))?;
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
        let http = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_only(true)
            .http2_keep_alive_interval(PING)
            .http2_keep_alive_timeout(PING)
            .build(connector.enable_http2().build());
        let (server, name) = (server.trim_end_matches('/'), namespace.name());
        Ok(Self { http, url: format!("{server}/api/v1/namespaces/{name}/pods"), settings, vault })
    }

    /// All of them as they are now, and the version to watch from.
    pub async fn list(&self) -> Result<(Vec<Pod>, Version)> {
        let (mut pods, mut next) = (Vec::new(), String::new());
        loop {
            let body = read(self.get(&[("limit", PAGE), ("continue", &next)]).await?).await?;
            let Page { metadata, items } =
                serde_json::from_slice(&body).context("cannot read the list of pods")?;
            pods.extend(items);
            next = metadata.r#continue;
            if next.is_empty() {
                return Ok((pods, metadata.resource_version));
            }
        }
    }

    pub async fn watch(&self, Version(from): Version) -> Result<PodChanges> {
        let query = [
            ("watch", "1"),
            ("resourceVersion", &from.to_string()),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", WATCH_SECONDS),
        ];
        Ok(PodChanges { body: self.get(&query).await?, unread: BytesMut::new() })
    }

    async fn get(&self, query: &[(&str, &str)]) -> Result<Incoming> {
        // Read each time, as the kubelet replaces it.
        let token = self.vault.read(&self.settings.token).await.map_err(|why| anyhow!("{why}"))?;
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let request = Request::get(format!("{}?{query}", self.url))
            .header(AUTHORIZATION, format!("Bearer {}", token.expose()))
            .body(Empty::new())?;
        let response = timeout(TIMEOUT, self.http.request(request)).await;
        let response = response.context("the API server sent no response")??;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let failure = serde_json::from_slice(&read(response.into_body()).await?);
        let Failure { message } = failure.unwrap_or_default();
        bail!("the API server responded with {status}: {}", excerpt(&message, 300))
    }
}

impl PodChanges {
    /// `None` once the server has ended the watch. A call that is dropped loses nothing.
    pub async fn next(&mut self) -> Result<Option<PodChange>> {
        let mut searched = 0;
        let line = loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                break self.unread.split_to(searched + end + 1);
            }
            searched = self.unread.len();
            ensure!(searched <= MAX_EVENT, "an event is longer than {MAX_EVENT} bytes");
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.unread.extend_from_slice(&frame?.into_data().unwrap_or_default());
        };
        Ok(Some(match serde_json::from_slice(&line).context("cannot read an event")? {
            Event::Added(pod) | Event::Modified(pod) => PodChange::Updated(pod),
            Event::Deleted(pod) => PodChange::Deleted(pod),
            Event::Bookmark { metadata } => PodChange::Bookmark(metadata.resource_version),
            Event::Error(Failure { message }) => {
                bail!("the watch failed: {}", excerpt(&message, 300))
            }
        }))
    }
}

fn own_cluster() -> Result<String> {
    let variable =
        |name| std::env::var(name).context("outside a pod, set `api` under [kubernetes]");
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    Ok(format!("https://{host}:{port}"))
}

async fn read(body: Incoming) -> Result<Bytes> {
    let whole = timeout(TIMEOUT, Limited::new(body, MAX_PAGE).collect()).await?;
    Ok(whole.map_err(anyhow::Error::from_boxed)?.to_bytes())
}
