//! What a dial needs from the request that it is for.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};

use super::admission::Admission;
use super::approval::NeverAsk;
use super::request::{Destination, handle};
use crate::domain::{Origin, Timings};
use crate::policy::DeniedAddresses;
use crate::upstream::{RequestBody, Requester};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_CERTIFICATE: usize = 16 << 10;

impl Requester for Admission {
    fn denied_addresses(&self) -> &DeniedAddresses {
        &self.snapshot.permissions.denied_addresses
    }

    fn timings(&self) -> &Timings {
        &self.record.timings
    }

    /// That server is not verified yet, and it chose the URL. So the download is a request of the
    /// session's own: its policy decides, and it has a record.
    fn download_issuer(&self, origin: Origin, url: Uri) -> BoxFuture<'_, Option<Bytes>> {
        let download = async move {
            let (mut head, body) = Request::new(RequestBody::Whole(Bytes::new())).into_parts();
            head.uri = url;
            head.extensions.insert(NeverAsk);
            let host = origin.host_header().try_into().ok()?;
            let ((record, caller), to) =
                (self.related(), Destination { origin, host, service: None });
            let response = handle(&self.proxy, record, Ok(caller), to, head, body).await;
            let body = (response.status() == StatusCode::OK).then(|| response.into_body())?;
            Some(Limited::new(body, MAX_CERTIFICATE).collect().await.ok()?.to_bytes())
        };
        Box::pin(async { tokio::time::timeout(TIMEOUT, download).await.ok()? })
    }
}
