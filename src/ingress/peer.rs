//! The client of a connection, and the session that it counts against.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use http::header::PROXY_AUTHORIZATION;
use http::request::Parts;
use parking_lot::Mutex;

use super::state::ListenerState;
use crate::credential::{TokenKey, swap};
use crate::domain::{Code, Place, Refusal, Via};
use crate::exchange::{ProxyState, RequestRecord};
use crate::resources::ResourceQuota;
use crate::scheduler::{self, AbortHandle};
use crate::session::{Caller, ConnectionPermit, PendingSlot};

pub static PROXY_LOGIN: LazyLock<Place> = LazyLock::new(|| Place::Header {
    name: PROXY_AUTHORIZATION,
    prefix: "Bearer ".into(),
    suffix: String::new(),
});

pub struct Peer {
    pub shared: Arc<ListenerState>,
    pub source: IpAddr,
    number: u64,
    abort_handle: AbortHandle,
    identity: Mutex<Identity>,
}

enum Identity {
    Unauthenticated(#[expect(dead_code, reason = "it is held, not read")] PendingSlot),
    /// It is one of a session's connections, but each request authenticates separately.
    Counted(ConnectionPermit),
    /// It is one session's, and ends with it.
    Bound(ConnectionPermit, Caller),
}

impl Peer {
    /// For the calling task's connection.
    pub fn new(shared: Arc<ListenerState>, source: IpAddr) -> Arc<Self> {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(1);
        let number = CONNECTIONS.fetch_add(1, Relaxed);
        let abort_handle = scheduler::current();
        let identity =
            Identity::Unauthenticated(shared.pending.enter(source, abort_handle.clone()));
        Arc::new(Self { shared, source, number, abort_handle, identity: identity.into() })
    }

    pub fn proxy(&self) -> &Arc<ProxyState> {
        &self.shared.proxy
    }

    pub fn record(&self, via: Via) -> Box<RequestRecord> {
        let mut record = RequestRecord::new(&self.proxy().telemetry, self.source, via);
        record.connection = self.number;
        record
    }

    /// Whether it counts against a session that is still active.
    pub fn has_session(&self) -> bool {
        match &*self.identity.lock() {
            Identity::Unauthenticated(..) => false,
            Identity::Counted(permit) | Identity::Bound(permit, _) => {
                permit.session.snapshot().is_some()
            }
        }
    }

    /// That of the session which it counts against.
    pub fn quota(&self) -> Option<Arc<ResourceQuota>> {
        match &*self.identity.lock() {
            Identity::Unauthenticated(..) => None,
            Identity::Counted(permit) | Identity::Bound(permit, _) => {
                Some(permit.session.quota.clone())
            }
        }
    }

    /// The token decides; else the session that the connection is bound to; else the source.
    pub async fn identify(&self, token: Option<&str>) -> Result<Caller, Refusal> {
        if let (None, Identity::Bound(_, caller)) = (token, &*self.identity.lock()) {
            return Ok(caller.clone());
        }
        self.proxy().sessions.identify(self.source, token).await
    }

    /// The same, for a request whose record is to name the session even if that is over.
    pub async fn identify_for(
        &self,
        record: &mut RequestRecord,
        token: Option<&str>,
    ) -> Result<Caller, Refusal> {
        let caller = self.identify(token).await;
        if let (Err(Refusal { code: Code::NoSession, .. }), Some(token)) = (&caller, token) {
            record.former_session = Box::pin(self.proxy().sessions.former_account(token)).await;
        }
        caller
    }

    /// Identifies a request, and counts the connection against its session.
    pub async fn caller(
        &self,
        record: &mut RequestRecord,
        token: Option<&str>,
        bind: bool,
    ) -> Result<Caller, Refusal> {
        let caller = self.identify_for(record, token).await?;
        self.count_request(record, &caller, bind)?;
        Ok(caller)
    }

    /// The same, for a request that has been identified.
    pub fn count_request(
        &self,
        record: &mut RequestRecord,
        caller: &Caller,
        bind: bool,
    ) -> Result<(), Refusal> {
        self.count_connection(caller, bind).inspect_err(|_| record.attribute_to(&caller.session))
    }

    /// After a refused CONNECT, the connection's next request may be another session's.
    pub fn unbind(&self) {
        let slot = self.shared.pending.enter(self.source, self.abort_handle.clone());
        *self.identity.lock() = Identity::Unauthenticated(slot);
    }

    pub fn count_connection(&self, caller: &Caller, bind: bool) -> Result<(), Refusal> {
        caller.session.own_current_task();
        let identity = &mut *self.identity.lock();
        match identity {
            Identity::Bound(..) => return Ok(()),
            Identity::Counted(..) if !bind => return Ok(()),
            Identity::Counted(..) => {
                *identity = Identity::Unauthenticated(
                    self.shared.pending.enter(self.source, self.abort_handle.clone()),
                );
            }
            Identity::Unauthenticated(..) => {}
        }
        let permit = caller.session.open_connection(bind.then(|| self.abort_handle.clone()))?;
        *identity =
            if bind { Identity::Bound(permit, caller.clone()) } else { Identity::Counted(permit) };
        Ok(())
    }
}

/// The first thing in these places that has the form of a session's token.
pub fn token_in<'a>(head: &Parts, places: impl IntoIterator<Item = &'a Place>) -> Option<String> {
    let mut token = None;
    for place in places {
        swap::credentials(head, place, |credential| keep_token(&mut token, credential));
    }
    token
}

pub fn keep_token(token: &mut Option<String>, credential: &[u8]) {
    if token.is_none() {
        let text = str::from_utf8(credential).ok();
        *token = text.filter(|text| TokenKey::claimed_id(text).is_some()).map(Into::into);
    }
}
