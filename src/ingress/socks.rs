//! SOCKS5 on the proxy listener. The password is the session's token.

use std::sync::Arc;

use tokio::time::timeout;

use super::connect;
use super::peer::{Peer, keep_token};
use super::protocol::READ_TIMEOUT;
use crate::domain::{Authority, Code, Refusal, Via};
use crate::exchange::tunnel::until_reset;
use crate::exchange::{Refused, RequestRecord, Upgrade};
use crate::framing::socks::{
    self, LOGIN_VERSION, NO_LOGIN, NO_METHOD, PASSWORD_LOGIN, Parsed, Reply, Unparsed, VERSION,
};
use crate::session::Caller;
use crate::socket::{Socket, write_chunk};

const NO_METHOD_FITS: [u8; 2] = [VERSION, NO_METHOD];
const LOGIN_FAILED: [u8; 2] = [LOGIN_VERSION, 1];

/// A refusal, and the last bytes that the client gets.
struct Rejection(Refusal, Vec<u8>);

/// Does the handshake. Gives what serves the rest of the connection, unless it was refused.
pub async fn accept(peer: Arc<Peer>, mut socket: Socket) -> Option<(Upgrade, Socket)> {
    let mut record = peer.record(Via::Socks);
    let asked = timeout(READ_TIMEOUT, handshake(&peer, &mut record, &mut socket)).await;
    let (refused, last_bytes) = match asked.unwrap_or_else(|_| Err(broken("stalled"))) {
        Ok((caller, to)) => match tokio::select! {
            biased;
            opened = connect::open(&peer, record, caller, to) => opened,
            () = until_reset(&mut socket) => return None,
        } {
            Ok(upgrade) => {
                write_chunk(&mut socket, &Reply::Succeeded.bytes()).await.ok()?;
                return Some((upgrade, socket));
            }
            Err(refused) => {
                let reply = reply_for(refused.refusal.code);
                (refused, reply.bytes().into())
            }
        },
        Err(Rejection(refusal, last_bytes)) => (Refused { record, refusal }, last_bytes),
    };
    refused.record_only();
    let _ = timeout(READ_TIMEOUT, write_chunk(&mut socket, &last_bytes)).await;
    socket.close().await;
    None
}

async fn handshake(
    peer: &Peer,
    record: &mut RequestRecord,
    socket: &mut Socket,
) -> Result<(Caller, Authority), Rejection> {
    let methods = read(socket, socks::greeting, |_| NO_METHOD_FITS.into()).await?;
    let mut token = None;
    let (accepted, rejected) = if methods.contains(&PASSWORD_LOGIN) {
        send(socket, [VERSION, PASSWORD_LOGIN]).await?;
        let [user, password] = read(socket, socks::login, |_| LOGIN_FAILED.into()).await?;
        keep_token(&mut token, &password);
        keep_token(&mut token, &user);
        ([LOGIN_VERSION, 0], LOGIN_FAILED)
    } else if methods.contains(&NO_LOGIN) {
        ([VERSION, NO_LOGIN], NO_METHOD_FITS)
    } else {
        let refusal = Refusal::bad_request("the SOCKS5 client offers no login by password");
        return Err(Rejection(refusal, NO_METHOD_FITS.into()));
    };
    let caller = peer.identify_for(record, token.as_deref()).await;
    let caller = caller.map_err(|refusal| Rejection(refusal, rejected.into()))?;
    record.attribute_to(&caller.session);
    send(socket, accepted).await?;
    Ok((caller, read(socket, socks::request, |reply| reply.bytes().into()).await?))
}

/// What follows the message stays in the socket, as some clients do not wait for each response.
async fn read<T>(
    socket: &mut Socket,
    parse: fn(&[u8]) -> Parsed<T>,
    rejection: fn(Reply) -> Vec<u8>,
) -> Result<T, Rejection> {
    loop {
        match parse(socket.peeked()) {
            Ok((message, length)) => {
                socket.skip(length);
                return Ok(message);
            }
            Err(Unparsed::Incomplete) => {}
            Err(Unparsed::Invalid(reply, why)) => {
                return Err(Rejection(why.into(), rejection(reply)));
            }
        }
        socket.peek_more().await.map_err(|_| broken("broke off"))?;
    }
}

async fn send(socket: &mut Socket, bytes: [u8; 2]) -> Result<(), Rejection> {
    write_chunk(socket, &bytes).await.map_err(|_| broken("broke off"))
}

fn broken(how: &str) -> Rejection {
    Rejection(Refusal::bad_request(format!("the SOCKS5 handshake {how}")), Vec::new())
}

fn reply_for(code: Code) -> Reply {
    match code {
        Code::UpstreamUnreachable | Code::UpstreamTimeout => Reply::HostUnreachable,
        _ if code.status() == http::StatusCode::FORBIDDEN => Reply::NotAllowed,
        _ => Reply::Failure,
    }
}
