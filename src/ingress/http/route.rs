//! What both versions of HTTP need of a connection.

use std::time::Duration;

use http::{Request, Response};

use crate::domain::Via;
use crate::exchange::DownstreamBody;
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
