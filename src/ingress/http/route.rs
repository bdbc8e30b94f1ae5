//! What both versions of HTTP need of a connection.

use std::pin::Pin;
use std::time::Duration;

use http::{Request, Response};

use crate::domain::{Refusal, Via};
use crate::exchange::{DownstreamBody, Refused};
use crate::ingress::peer::Peer;
use crate::upstream::RequestBody;

/// A connection with no request open is closed after one to two of these intervals.
pub const IDLE_TICK: Duration = Duration::from_secs(120);
/// The same while Postern drains. A client that is about to send gets its response.
pub const DRAIN_TICK: Duration = Duration::from_millis(500);
pub const MAX_HEAD: usize = 128 << 10;

/// What serves the requests of one connection.
pub trait Route: Send + Sync + 'static {
    fn peer(&self) -> &Peer;

    fn via(&self) -> Via;

    fn respond(
        &self,
        request: Request<RequestBody>,
    ) -> impl Future<Output = Response<DownstreamBody>> + Send;
}

/// For a refusal that comes before any request has been read.
pub async fn attribute(route: &impl Route, refusal: Refusal) -> Refused {
    let mut record = route.peer().record(route.via());
    if let Ok(caller) = route.peer().identify(None).await {
        record.attribute_to(&caller.session);
    }
    Refused { record, refusal }
}

/// Allocates first, so that a large future is built in its place. `Box::pin` would copy it there.
#[inline(always)]
pub fn boxed<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
