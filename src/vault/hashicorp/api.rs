//! One call to Vault's HTTP API, and what its response means.

use std::time::Duration;

use bytes::Bytes;
use http::header::LOCATION;
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::{AsciiSet, utf8_percent_encode};
use rustls::ClientConfig;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::domain::{Secret, VaultSettings, form};
use crate::vault::cache::FETCH_TIMEOUT;
use crate::vault::{Unavailable, json};

const CALL_TIMEOUT: Duration = Duration::from_secs(8);
/// The delays before retrying a Vault node that has not caught up with the active one.
const REPLICATION_RETRIES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// Thousands of tenants may want their secrets in one moment.
const MAX_CALLS: usize = 32;
const MAX_RESPONSE: usize = 4 << 20;
const IN_PATH: &AsciiSet = &form::RESERVED.remove(b'/');

/// It connects directly, as the credentials of a corporate proxy may be among its secrets.
pub struct VaultApi {
    http: HttpClient<HttpsConnector<HttpConnector>, Full<Bytes>>,
    calls: Semaphore,
    address: Option<String>,
    namespace: Option<String>,
}

impl VaultApi {
    pub fn new(settings: &VaultSettings, tls: ClientConfig) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let address =
            settings.address.as_ref().map(Uri::to_string).or_else(|| variable("VAULT_ADDR"));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let mut http = HttpClient::builder(TokioExecutor::new());
        Self {
            // A kept connection would be tied to the runtime that opened it, and calls are rare.
            http: http.pool_max_idle_per_host(0).build(connector.enable_http1().build()),
            address: address.map(|address| address.trim().trim_end_matches('/').to_owned()),
            namespace: settings.namespace.clone().or_else(|| variable("VAULT_NAMESPACE")),
            calls: Semaphore::new(MAX_CALLS),
        }
    }

    pub async fn get(
        &self,
        location: &str,
        token: &Secret,
    ) -> Result<Response<Bytes>, Unavailable> {
        self.call(Method::GET, location, Some(token), None).await
    }

    pub async fn call(
        &self,
        method: Method,
        location: &str,
        token: Option<&Secret>,
        body: Option<Value>,
    ) -> Result<Response<Bytes>, Unavailable> {
        let address = self.address.as_ref().ok_or_else(|| {
            Unavailable::Withheld("set `address` under [vault], or VAULT_ADDR".into())
        })?;
        let busy = |_| Unavailable::Outage(format!("too many calls wait for {address}"));
        let _permit = timeout(FETCH_TIMEOUT, self.calls.acquire()).await.map_err(busy)?;
        let body = Bytes::from(body.map(|body| body.to_string()).unwrap_or_default());
        let send = async |url: &str| {
            let mut request = Request::builder().method(&method).uri(url);
            for (name, value) in [
                ("x-vault-request", Some("true")),
                ("x-vault-token", token.map(Secret::expose)),
                ("x-vault-namespace", self.namespace.as_deref()),
            ] {
                request = value.into_iter().fold(request, |it, value| it.header(name, value));
            }
            let request = request.body(Full::new(body.clone()))?;
            let response = timeout(CALL_TIMEOUT, self.send(request)).await;
            let response = response.unwrap_or_else(|_| Err(anyhow::anyhow!("it sent no response")));
            response.map_err(|why| Unavailable::Outage(format!("cannot reach {address}: {why:#}")))
        };
        let url = format!("{address}/v1/{}", utf8_percent_encode(location, IN_PATH));
        let mut waits = REPLICATION_RETRIES.into_iter();
        loop {
            let mut response = send(&url).await?;
            if let Some(url) = active_node(&response, address) {
                response = send(&url.to_string()).await?;
            }
            match waits.next() {
                Some(wait) if response.status() == StatusCode::PRECONDITION_FAILED => {
                    sleep(wait).await
                }
                _ => return Ok(response),
            }
        }
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> anyhow::Result<Response<Bytes>> {
        let (head, body) = self.http.request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE).collect().await;
        Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
    }
}

/// The active node that a standby redirects to. The redirect is followed only from HTTPS to HTTPS.
fn active_node(response: &Response<Bytes>, address: &str) -> Option<Uri> {
    let url: Uri = response.headers().get(LOCATION)?.to_str().ok()?.parse().ok()?;
    let is_safe = address.starts_with("https:") && url.scheme_str() == Some("https");
    (response.status() == StatusCode::TEMPORARY_REDIRECT && is_safe).then_some(url)
}

pub fn accepted(response: &Response<Bytes>) -> Result<Value, Unavailable> {
    let (status, body) = (response.status(), json::<Value>(response));
    if status.is_success() {
        return body;
    }
    // An error that is not JSON comes from something in front of Vault.
    let body = body.map_err(|_| Unavailable::Outage(format!("Vault's address gave {status}")))?;
    let error = body["errors"][0].as_str().unwrap_or("no such secret, or it was deleted");
    // KV responds with 400 while it upgrades a mount to version 2.
    let is_upgrading = error.contains("non-versioned to versioned");
    let error: Vec<_> = error.split_whitespace().take(40).collect();
    let message = format!("Vault responded {status}: {}", error.join(" "));
    Err(if is_upgrading {
        Unavailable::Outage(message)
    } else if status == StatusCode::NOT_FOUND && body["errors"][0].is_null() {
        Unavailable::Missing(message)
    } else {
        Unavailable::of_status(status, message)
    })
}
