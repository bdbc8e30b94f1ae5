//! All that requests share.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::capture::Captures;
use crate::meter::PromptHistory;
use crate::pricing::Pricing;
use crate::session::Sessions;
use crate::store::Store;
use crate::telemetry::Telemetry;
use crate::upstream::Upstream;
use crate::vault::Vault;

pub struct ProxyState {
    /// Also holds the config that is in force.
    pub sessions: Sessions,
    pub store: Store,
    pub telemetry: Arc<Telemetry>,
    pub vault: Arc<Vault>,
    pub upstream: Arc<Upstream>,
    pub pricing: Arc<Pricing>,
    pub captures: Arc<Captures>,
    pub history: PromptHistory,
    /// What a drain waits for.
    pub tasks: TaskTracker,
}
