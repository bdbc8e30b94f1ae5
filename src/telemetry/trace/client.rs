//! Sends the exporter's requests as Postern's own, so that `[upstream]`'s proxy and roots apply.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use prometheus::IntCounterVec;
use tokio::runtime::Handle;

use crate::upstream::Upstream;

pub struct CollectorClient {
    upstream: Arc<Upstream>,
    /// The exporter's thread has none.
    runtime: Handle,
    timeout: Duration,
    exports: IntCounterVec,
    is_failing: AtomicBool,
}

impl CollectorClient {
    pub fn new(upstream: Arc<Upstream>, timeout: Duration, exports: IntCounterVec) -> Self {
        Self { upstream, runtime: Handle::current(), timeout, exports, is_failing: false.into() }
    }

    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (upstream, limit) = (self.upstream.clone(), self.timeout);
        let sending = async move { tokio::time::timeout(limit, upstream.fetch(request)).await };
        let outcome = self.runtime.spawn(sending).await?;
        Ok(outcome.map_err(|_| format!("the collector sent no response within {limit:?}"))??)
    }
}

#[async_trait::async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let outcome = self.send(request).await;
        let failure = match &outcome {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("the collector responded {}", response.status())),
            Err(error) => Some(error.to_string()),
        };
        self.exports.with_label_values(&[if failure.is_some() { "failed" } else { "ok" }]).inc();
        match (self.is_failing.swap(failure.is_some(), Relaxed), failure) {
            (false, Some(why)) => tracing::warn!("cannot export traces: {why}"),
            (true, None) => tracing::info!("traces are being exported again"),
            _ => {}
        }
        outcome
    }
}

impl fmt::Debug for CollectorClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CollectorClient")
    }
}
