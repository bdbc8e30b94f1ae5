//! Whose token a client shows, once that session is over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use super::Sessions;
use super::limits::{Quota, Rate};
use crate::domain::SessionId;
use crate::telemetry::SessionTelemetry;

const CACHED: usize = 256;
/// A session that has expired can be resumed with other labels.
const CACHED_FOR: Duration = Duration::from_secs(5);
/// Past this, a refusal's line names no session.
const LOOKUPS_PER_SECOND: u32 = 50;

pub(super) struct FormerSessions {
    accounts: Cache<SessionId, (Instant, Option<Arc<SessionTelemetry>>)>,
    lookups: Rate,
}

impl Default for FormerSessions {
    fn default() -> Self {
        Self { accounts: Cache::new(CACHED), lookups: Rate::default() }
    }
}

impl Sessions {
    /// `None` unless this fleet made the token, for a session that is no longer active.
    pub async fn former_account(&self, token: &str) -> Option<Arc<SessionTelemetry>> {
        let id = self.key.sealed_id(token).filter(|id| self.snapshot(id.as_str()).is_none())?;
        let (FormerSessions { accounts, lookups }, now) = (&self.former, Instant::now());
        if let Some((_, account)) = accounts.get(&id).filter(|(at, _)| now < *at + CACHED_FOR) {
            return account;
        }
        lookups.reserve(Quota::each_second(LOOKUPS_PER_SECOND), now)?;
        let stored = self.store.session(&id).await.ok().flatten();
        let account = stored.map(|stored| self.telemetry.former_account(&stored.record));
        accounts.insert(id, (now, account.clone()));
        account
    }
}
