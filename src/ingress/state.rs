//! What all connections share.

use std::sync::Arc;

use super::stop::Stop;
use crate::exchange::ProxyState;
use crate::session::{Caller, Issuers, PendingConnections, RateLimit};

pub struct ListenerState {
    pub proxy: Arc<ProxyState>,
    pub pending: Arc<PendingConnections>,
    pub issuers: Issuers,
    pub stop: Stop,
}

impl ListenerState {
    /// Waits on the caller's rate limit, or else on the one that unauthenticated clients share.
    pub(super) async fn throttle(&self, caller: Option<&Caller>, limit: RateLimit) -> bool {
        match caller {
            Some(caller) => caller.session.throttle(limit).await,
            None => self.pending.throttle(limit).await,
        }
    }
}
