//! A connection that a client asks the proxy listener for, by CONNECT or by SOCKS5.

use std::sync::Arc;

use futures_util::FutureExt;

use super::intercept;
use super::peer::Peer;
use crate::domain::Authority;
use crate::exchange::{RecordSubject, Refused, RequestRecord, Upgrade, tunnel};
use crate::session::Caller;

/// Gives what serves the client, once that has been told of the success.
///
/// Any session may connect anywhere: few clients show the reason for a refused connection, and
/// nothing is looked up or dialled until a request inside it has been allowed.
pub async fn open(
    peer: &Arc<Peer>,
    mut record: Box<RequestRecord>,
    caller: Caller,
    to: Authority,
) -> Result<Upgrade, Refused> {
    record.subject = RecordSubject::Tunnel(to.clone());
    if let Err(refusal) = peer.count_request(&mut record, &caller, true) {
        return Err(Refused { record, refusal });
    }
    if intercept::is_tunnel(&caller, &to) {
        let opened = tunnel::open(peer.proxy(), record, Ok(caller), &to).await;
        let (permit, upstream) = opened.inspect_err(|_| peer.unbind())?;
        return Ok(Box::new(|client| {
            intercept::relay_checked(permit, client, upstream, to).boxed()
        }));
    }
    let (peer, via) = (peer.clone(), record.via);
    record.discard();
    Ok(Box::new(move |client| intercept::serve(peer, client, via, to).boxed()))
}
