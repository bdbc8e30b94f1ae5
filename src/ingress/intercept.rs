//! A connection that was addressed to an upstream: relayed if a `tunnel` rule says so, else read.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use rustls::server::ClientHello;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::handshake::handshake;
use super::intercepted::Intercepted;
use super::peer::Peer;
use super::protocol::{Protocol, READ_TIMEOUT};
use super::{http, postgres};
use crate::domain::{Authority, Code, Host, HostName, Refusal, Via};
use crate::exchange::{Permit, RecordSubject, Refused, tunnel};
use crate::framing;
use crate::session::Caller;
use crate::socket::Socket;
use crate::telemetry::Interruption;

/// A client that sends nothing for this long is taken to use a server-first protocol.
const DETECTION_TIMEOUT: Duration = Duration::from_millis(100);

/// `dialled` is the address that the firewall saw, or a target of CONNECT or SOCKS5 that is no tunnel.
pub async fn serve(peer: Arc<Peer>, socket: Socket, via: Via, dialled: Authority) {
    if let Some((route, socket)) = Box::pin(open(peer, socket, via, dialled)).await {
        http::serve(route, socket).await;
    }
}

/// Gives what is left to serve as HTTP, if anything is.
pub async fn open(
    peer: Arc<Peer>,
    mut socket: Socket,
    via: Via,
    dialled: Authority,
) -> Option<(Arc<Intercepted>, Socket)> {
    let caller = peer.identify(None).await;
    // Whoever is refused here is refused again at their first request, where they can read why.
    let counted =
        caller.clone().and_then(|caller| peer.count_connection(&caller, true).map(|()| caller));
    if let Some(target) = postgres::target(&peer, caller.as_ref().ok(), via, &dialled) {
        Box::pin(postgres::serve(&peer, socket, via, caller.ok(), counted, target)).await;
        return None;
    }
    let is_web = matches!(dialled.port, 80 | 443);
    let by_address = caller.as_ref().ok().and_then(|caller| tunnel_at(caller, &dialled));
    let is_likely_tunnel = by_address.is_some() && !is_web;
    let first_bytes = timeout(
        if is_likely_tunnel { DETECTION_TIMEOUT } else { READ_TIMEOUT },
        socket.peek_some(),
    );
    let mut protocol = match first_bytes.await {
        _ if is_likely_tunnel && !Protocol::is_tls(&socket) => Protocol::Other,
        Ok(Ok(())) => timeout(READ_TIMEOUT, Protocol::read(&mut socket)).await.ok()?.ok()?,
        Err(_) if !is_web => Protocol::Other,
        // A browser opens connections in case it needs them.
        Ok(Err(_)) | Err(_) => {
            socket.close().await;
            return None;
        }
    };

    let server_name = protocol.server_name();
    let named =
        server_name.clone().map(|name| Authority { host: Host::Name(name), port: dialled.port });
    let to_tunnel = match (&protocol, &named) {
        (Protocol::Other, _) => by_address.or_else(|| Some(last_name_at(&caller, &dialled))),
        _ if !via.hides_name(&dialled) => None,
        (_, Some(named)) if caller.as_ref().is_ok_and(|caller| is_tunnel(caller, named)) => {
            Some(named.clone())
        }
        // Under any other name, only a rule for the address itself applies.
        (_, Some(_)) => by_address.filter(|to| *to == dialled),
        (Protocol::Http, _) => {
            by_address.filter(|to| *to == dialled || *to == last_name_at(&caller, &dialled))
        }
        (_, None) => by_address,
    };
    if let Some(to) = to_tunnel {
        let snapshot = caller.as_ref().ok().and_then(|caller| caller.session.snapshot());
        let may_be_held = snapshot.is_some_and(|it| it.permissions.may_ask_for_tunnel(&to));
        let opened = tokio::select! {
            biased;
            opened = Box::pin(tunnel::open(peer.proxy(), peer.record(via), counted, &to)) => opened,
            () = tunnel::until_reset(&mut socket), if may_be_held => return None,
        };
        match (opened, protocol) {
            (Ok((permit, upstream)), _) => relay_checked(permit, socket, upstream, to).await,
            (Err(refused), Protocol::Tls(..)) => refused.record_only(),
            (Err(refused), _) if framing::postgres::is_opening(socket.peeked()) => {
                Box::pin(postgres::refuse(&peer, caller.as_ref().ok(), socket, &to, refused)).await;
            }
            (Err(refused), _) => refuse_in_clear(socket, refused).await,
        }
        return None;
    }

    let tls = !matches!(protocol, Protocol::Http);
    if tls {
        let to = named.unwrap_or_else(|| dialled.clone());
        let caller = caller.ok();
        let as_it_is = |config, _: ClientHello<'_>| Ok(config);
        let secured = handshake(&peer, caller.as_ref(), socket, protocol, &to.host, as_it_is);
        let secured = timeout(READ_TIMEOUT, secured).await;
        match secured.unwrap_or_else(|_| Err(Refusal::bad_request("the TLS handshake stalled"))) {
            Ok(secured) => socket = secured,
            Err(refusal) => {
                let mut record = peer.record(via);
                caller.inspect(|caller| record.attribute_to(&caller.session));
                record.subject = RecordSubject::Handshake(to);
                record.refused(refusal);
                return None;
            }
        }
    }
    Some((Arc::new(Intercepted::new(peer, via, dialled, server_name, tls)), socket))
}

/// Serves a tunnel. A ClientHello that opens it must be for the same name, or a shared front end
/// would take it anywhere.
pub async fn relay_checked(
    mut permit: Permit,
    mut client: Socket,
    mut upstream: Socket,
    to: Authority,
) {
    let client_is_first = tokio::select! {
        biased;
        first_bytes = client.peek_some() => first_bytes.map(|()| true).map_err(|why| (why, Interruption::Cancelled)),
        first_bytes = upstream.peek_some() => first_bytes.map(|()| false).map_err(|why| (why, Interruption::UpstreamFailed)),
    };
    let client_is_first = match client_is_first {
        // A reset is reported once, so the relay would take it for a clean end.
        Err((why, cause)) if why.kind() != ErrorKind::UnexpectedEof => {
            return permit.finish(Some(cause));
        }
        outcome => outcome.unwrap_or(false),
    };
    if client_is_first && let Host::Name(name) = &to.host {
        let Ok(Ok(is_for_name)) = timeout(READ_TIMEOUT, is_for(name, &mut client)).await else {
            return;
        };
        if !is_for_name {
            let message = format!("the ClientHello in a tunnel to {to} is not for that name");
            let refusal = Refusal::new(Code::HostMismatch, message);
            return permit.admission.refuse(refusal).record_only();
        }
    }
    tunnel::relay(permit, client, upstream, Ok).await;
}

/// False if a TLS server could take the client's first bytes to ask for another name.
async fn is_for(name: &HostName, client: &mut Socket) -> std::io::Result<bool> {
    // Some servers skip a warning or a ChangeCipherSpec that comes before the ClientHello.
    if matches!(client.peeked(), [0x14 | 0x15]) {
        client.peek_more().await?;
    }
    if !Protocol::is_tls(client) {
        return Ok(!matches!(client.peeked(), [0x14 | 0x15, 3, ..]));
    }
    let mut protocol = Protocol::read(client).await?;
    let differs = protocol.server_name().is_some_and(|asked: HostName| asked != *name);
    Ok(!differs && !matches!(protocol, Protocol::BrokenTls(_)))
}

pub fn is_tunnel(caller: &Caller, to: &Authority) -> bool {
    caller.session.snapshot().is_some_and(|snapshot| snapshot.permissions.relays_unread(to))
}

/// A tunnel to a name that the session was told is at this address, or to the address itself.
fn tunnel_at(caller: &Caller, dialled: &Authority) -> Option<Authority> {
    let Host::Ip(address) = dialled.host else { return None };
    let names = caller.session.names_at(address).into_iter().map(Host::Name);
    let mut candidates =
        names.chain([dialled.host.clone()]).map(|host| Authority { host, port: dialled.port });
    candidates.find(|to| is_tunnel(caller, to))
}

fn last_name_at(caller: &Result<Caller, Refusal>, dialled: &Authority) -> Authority {
    let name = match (caller, &dialled.host) {
        (Ok(caller), Host::Ip(address)) => caller.session.names_at(*address).into_iter().next(),
        _ => None,
    };
    Authority { host: name.map_or_else(|| dialled.host.clone(), Host::Name), port: dialled.port }
}

/// The client does not speak HTTP, but many print what they did not expect.
async fn refuse_in_clear(mut socket: Socket, refused: Refused) {
    let refusal = &refused.refusal;
    let fix = refusal.fix_for_sandbox().map(|fix| format!(" Fix: {fix}.")).unwrap_or_default();
    let line = format!("Postern refused this ({}): {refusal}.{fix}\r\n", refusal.code);
    refused.record_only();
    if let Ok(Ok(())) = timeout(READ_TIMEOUT, socket.write_all(line.as_bytes())).await {
        socket.linger().await;
    }
}
