//! Cancelling a query.
//!
//! A client is given the server's key under a mask that is derived from its session. So any node can
//! take the mask off, with nothing stored, and from another session it gives a key that fits nothing.

use std::sync::Arc;

use super::client::Client;
use crate::domain::{Authority, Refusal, Timings};
use crate::exchange::admission::Admission;
use crate::exchange::authorize::{Payload, Permit, authorize};
use crate::exchange::grants::GrantUses;
use crate::exchange::{ProxyState, RecordSubject, Refused, RequestRecord};
use crate::framing::postgres::CancelKey;
use crate::policy::{DeniedAddresses, Intent, PostgresFacts, PostgresRequest};
use crate::resources::ResourceQuota;
use crate::session::{Caller, SessionSnapshot};
use crate::upstream::postgres::Server;

/// Puts the mask on, or takes it off. The process id stays, as clients compare it with a notification's.
pub fn masked(snapshot: &SessionSnapshot, to: &Authority, key: CancelKey) -> CancelKey {
    let mask = snapshot.cancel_mask(to, key.process);
    CancelKey { secret: std::array::from_fn(|at| key.secret[at] ^ mask[at]), ..key }
}

/// Serves a CancelRequest. As from a server, its client gets no answer but the close.
pub async fn cancel(
    proxy: &Arc<ProxyState>,
    mut record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    to: Authority,
    client: Client,
    key: Option<CancelKey>,
) {
    let facts = Arc::new(PostgresFacts::new(to, PostgresRequest::Cancel));
    record.subject = RecordSubject::Postgres(facts.clone());
    if let Err(refused) = forward(proxy, record, caller, facts, key).await {
        refused.record_only();
    }
    client.socket.close().await;
}

async fn forward(
    proxy: &Arc<ProxyState>,
    record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    facts: Arc<PostgresFacts>,
    key: Option<CancelKey>,
) -> Result<(), Refused> {
    let mut admission = Admission::new(proxy, record, caller).await?;
    let unknown = || Refusal::bad_request("this cancel key is not one that Postern gave out");
    let key = key.ok_or_else(|| admission.refuse(unknown()))?;
    // It is a part of a login, which has taken the use of any grant that it needed.
    admission.record.uses = GrantUses::within(admission.snapshot.permissions.grants());
    let mut permit = authorize(admission, Intent::Postgres(facts.clone()), Payload::None).await?;
    permit.admission.stream.reserve_descriptor().map_err(|it| permit.admission.refuse(it))?;
    permit.begin();
    let Admission { snapshot, record, .. } = &permit.admission;
    let (to, denied) = (&facts.to, &snapshot.permissions.denied_addresses);
    let server = Server { to, denied, timings: &record.timings };
    let sent = proxy.upstream.cancel(server, masked(snapshot, to, key)).await;
    sent.map_err(|refusal| permit.admission.refuse(refusal))?;
    permit.finish(None);
    Ok(())
}

/// A server does not notice that its connection is cut until the query has run, and has committed.
pub struct CancelOnDrop {
    proxy: Arc<ProxyState>,
    to: Authority,
    denied: DeniedAddresses,
    quota: Arc<ResourceQuota>,
    key: Option<CancelKey>,
}

impl CancelOnDrop {
    pub fn new(permit: &Permit, key: CancelKey) -> Self {
        let Admission { proxy, snapshot, counter, .. } = &permit.admission;
        let quota = counter.session.quota.clone();
        let (to, denied) = (permit.origin().authority(), &snapshot.permissions.denied_addresses);
        Self { proxy: proxy.clone(), to, denied: denied.clone(), quota, key: Some(key) }
    }

    /// For a connection that the server's side has ended.
    pub fn disarm(mut self) {
        self.key = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let upstream = self.proxy.upstream.clone();
        let (to, denied) = (self.to.clone(), self.denied.clone());
        // It is never refused, but the session's next connections may be.
        let mut descriptor = self.quota.descriptors();
        descriptor.set(1);
        self.proxy.tasks.spawn(async move {
            let _descriptor = descriptor;
            let server = Server { to: &to, denied: &denied, timings: &Timings::default() };
            if let Err(why) = upstream.cancel(server, key).await {
                tracing::warn!("the query of a cut connection may still be running: {why}");
            }
        });
    }
}
