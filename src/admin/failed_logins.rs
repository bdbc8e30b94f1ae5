//! Events for calls with a wrong token. Anyone who reaches the listener can make those, so they are
//! counted, and the longer they go on, the rarer their events are: under 200 a day.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::StatusCode;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::domain::{Actor, Change, Subject};
use crate::store::Store;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// Also how long there must be no failure for the pauses to start again from the first.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct FailedLogins {
    /// How many have had no event, and where the latest came from.
    unreported: Mutex<(u64, Option<IpAddr>)>,
    failed: Notify,
}

impl FailedLogins {
    pub fn start(store: Store) -> Arc<Self> {
        let logins = Arc::<Self>::default();
        tokio::spawn(logins.clone().report(store));
        logins
    }

    async fn report(self: Arc<Self>, store: Store) {
        let mut pause = FIRST_PAUSE;
        loop {
            if timeout(LONGEST_PAUSE, self.failed.notified()).await.is_err() {
                pause = FIRST_PAUSE;
                continue;
            }
            let (count @ 1.., address) = *self.unreported.lock() else { continue };
            let change = Change::LoginFailed { address, count };
            match store.record_event(Actor::Anonymous, Subject::default(), change).await {
                Ok(()) => self.unreported.lock().0 -= count,
                Err(_) => self.failed.notify_one(),
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// A call with no token at all, such as a browser's for an icon, is not a login.
pub async fn count(
    State(logins): State<Arc<FailedLogins>>,
    request: Request,
    next: Next,
) -> Response {
    let has_token = request.headers().contains_key(AUTHORIZATION);
    let from = request.extensions().get::<SocketAddr>().map(|peer| peer.ip().to_canonical());
    let response = next.run(request).await;
    if has_token && response.status() == StatusCode::UNAUTHORIZED {
        let mut unreported = logins.unreported.lock();
        *unreported = (unreported.0 + 1, from);
        logins.failed.notify_one();
    }
    response
}
