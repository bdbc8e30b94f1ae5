//! Sending a call again when the upstream has rejected something that Postern added to it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::request::Parts;
use http::{Response, StatusCode};

use crate::domain::Via;
use crate::exchange::admission::Admission;
use crate::exchange::grants::GrantUses;
use crate::exchange::record::RequestRecord;
use crate::exchange::request::{Destination, handle};
use crate::exchange::response::DownstreamBody;
use crate::exchange::state::ProxyState;
use crate::meter::{Additions, Quirks, QuirksKey};
use crate::session::Caller;
use crate::upstream::RequestBody;

const REJECTIONS: [StatusCode; 2] = [StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY];
/// How much of an error is read before the client gets any of it, and for how long.
const MAX_ERROR: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

/// The call as the client sent it.
pub struct Original {
    pub head: Parts,
    pub body: Bytes,
    pub additions: Additions,
    pub quirks: Quirks,
    pub key: QuirksKey,
}

pub struct Resend {
    original: Box<Original>,
    to: Destination,
    caller: Caller,
    source: IpAddr,
    via: Via,
    uses: GrantUses,
}

impl Resend {
    pub fn new(original: Box<Original>, to: Destination, admission: &Admission) -> Self {
        let RequestRecord { source, via, .. } = *admission.record;
        let uses = GrantUses::within(&admission.record.grants);
        Self { original, to, caller: admission.stream.caller(), source, via, uses }
    }

    /// Gives `response` back, unless it objects to an addition. Each try has its own hold and
    /// record, and each leaves out or lowers something, so there are at most four.
    pub fn if_rejected(
        self,
        proxy: &Arc<ProxyState>,
        response: Response<DownstreamBody>,
    ) -> BoxFuture<'_, Response<DownstreamBody>> {
        Box::pin(async move {
            if !REJECTIONS.contains(&response.status()) {
                return response;
            }
            let Original { mut head, body, additions, mut quirks, key } = *self.original;
            let (parts, mut rest) = response.into_parts();
            let start = rest.read_start(MAX_ERROR, TIMEOUT).await;
            if !start.as_ref().is_ok_and(|error| additions.learn_from(error, &mut quirks)) {
                let body = DownstreamBody::Resumed(Box::new((Some(start), rest)));
                return Response::from_parts(parts, body);
            }
            drop(rest);
            head.headers.remove(CONTENT_ENCODING);
            head.headers.insert(CONTENT_LENGTH, body.len().into());
            head.extensions.insert(quirks.clone());
            let mut record = RequestRecord::new(&proxy.telemetry, self.source, self.via);
            record.uses = self.uses;
            tracing::debug!(parent: &record.span, ?additions, "sending a rejected call again");
            let response =
                handle(proxy, record, Ok(self.caller), self.to, head, RequestBody::Whole(body))
                    .await;
            // An error can quote the sandbox's own words, so it alone proves nothing.
            if response.status().is_success() {
                proxy.history.learn(&key, |known| known.add(&quirks));
            }
            response
        })
    }
}
