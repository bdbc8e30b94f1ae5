//! A connection to a PostgreSQL service, up to the message that says what it is for.

use tokio::time::timeout;

use super::dns::synthetic_addresses;
use super::handshake::handshake;
use super::peer::Peer;
use super::protocol::Protocol;
use crate::domain::{Authority, Code, Host, HostName, Refusal, Via};
use crate::exchange::postgres::{self, Client, STEP_TIMEOUT};
use crate::exchange::{RecordSubject, Refused};
use crate::framing::postgres::{CancelKey, Opening, Parsed, Startup};
use crate::policy::{Permissions, PostgresFacts, PostgresRequest};
use crate::session::Caller;
use crate::socket::Socket;
use crate::tls;
use crate::upstream::LOCAL_ANSWER;

/// The server that a client means.
pub struct Target {
    to: Authority,
    /// Only its port is known, so a name in the ClientHello replaces it.
    is_guess: bool,
}

enum Request {
    Login(Startup),
    Cancel(Option<CancelKey>),
}

/// What a client's start-up has shown so far.
struct Negotiation<'a> {
    peer: &'a Peer,
    caller: Option<&'a Caller>,
    to: &'a Authority,
    server_name: Option<HostName>,
}

/// `None` unless the connection is to be read as PostgreSQL.
pub fn target(
    peer: &Peer,
    caller: Option<&Caller>,
    via: Via,
    dialled: &Authority,
) -> Option<Target> {
    let config = peer.proxy().sessions.config();
    let on_port = || config.config.policy.database_servers().filter(|it| it.port == dialled.port);
    on_port().next()?;
    let snapshot = caller.and_then(|caller| caller.session.snapshot());
    let permissions: Option<&Permissions> = snapshot.as_ref().map(|it| &it.permissions);
    let is_read = |to: &&Authority| permissions.is_none_or(|it| it.logs_in_at(to));
    let known = |to: &Authority| Some(Target { to: to.clone(), is_guess: false });
    if let Some(to) = on_port().filter(is_read).find(|to| *to == dialled) {
        return known(to);
    }
    let (Host::Ip(address), true) = (&dialled.host, via.hides_name(dialled)) else { return None };
    let names = caller.map(|caller| caller.session.names_at(*address)).unwrap_or_default();
    let at_address = on_port().filter(is_read).filter_map(|to| {
        let name = to.host.name().filter(|name| synthetic_addresses(name).contains(address))?;
        // Two names may share an address. The one that was asked for last is meant.
        Some((names.iter().position(|it| it == name).unwrap_or(usize::MAX), to))
    });
    if let Some((_, to)) = at_address.min() {
        return known(to);
    }
    // A SOCKS client may have asked another resolver than Postern's.
    let is_unnamed = via == Via::Socks && names.is_empty() && *address != LOCAL_ANSWER;
    let is_other =
        matches!(dialled.port, 80 | 443) || permissions.is_some_and(|it| it.tunnels_to(dialled));
    let first = on_port().find(is_read).filter(|_| is_unnamed && !is_other)?;
    let to = if on_port().all(|other| other == first) { first } else { dialled };
    Some(Target { to: to.clone(), is_guess: true })
}

/// `counted` is the caller, if its session has room for the connection.
pub async fn serve(
    peer: &Peer,
    mut socket: Socket,
    via: Via,
    caller: Option<Caller>,
    counted: Result<Caller, Refusal>,
    Target { mut to, is_guess }: Target,
) {
    // A health check, which opens a connection and closes it.
    if let Ok(Err(_)) = timeout(STEP_TIMEOUT / 5, socket.peek_some()).await {
        return socket.close().await;
    }
    let mut record = peer.record(via);
    caller.iter().for_each(|caller| record.attribute_to(&caller.session));
    let mut negotiation = Negotiation { peer, caller: caller.as_ref(), to: &to, server_name: None };
    let mut negotiated = Box::pin(negotiation.run(socket)).await;
    match negotiation.server_name.map(Host::Name) {
        Some(host) if is_guess => to.host = host,
        Some(host) if host != to.host => {
            let message = format!("the ClientHello on a connection to {to} is not for that name");
            let refusal = Refusal::new(Code::HostMismatch, message);
            if let Ok((client, _)) = negotiated {
                negotiated = Err((Some(client), refusal));
            }
        }
        _ => {}
    }
    match negotiated {
        Ok((client, Request::Login(startup))) => {
            postgres::log_in(peer.proxy(), record, counted, to, client, startup).await;
        }
        Ok((client, Request::Cancel(key))) => {
            Box::pin(postgres::cancel(peer.proxy(), record, counted, to, client, key)).await;
        }
        Err((client, refusal)) => {
            let facts = PostgresFacts::new(to, PostgresRequest::Unreadable);
            record.subject = RecordSubject::Postgres(facts.into());
            tell(client, Refused { record, refusal }).await;
        }
    }
}

/// For a refused tunnel whose client speaks PostgreSQL. It shows no error before its start-up.
pub async fn refuse(
    peer: &Peer,
    caller: Option<&Caller>,
    socket: Socket,
    to: &Authority,
    refused: Refused,
) {
    let negotiated = Negotiation { peer, caller, to, server_name: None }.run(socket).await;
    tell(negotiated.map_or_else(|(client, _)| client, |(client, _)| Some(client)), refused).await;
}

async fn tell(client: Option<Client>, refused: Refused) {
    match client {
        Some(client) => Box::pin(client.refuse(refused, None)).await,
        None => refused.record_only(),
    }
}

impl Negotiation<'_> {
    /// The error has the client, unless a failed handshake has used it up.
    async fn run(
        &mut self,
        socket: Socket,
    ) -> Result<(Client, Request), (Option<Client>, Refusal)> {
        let mut client = Client { socket, binding: None };
        let (mut may_ask_for_tls, mut may_ask_for_gss) = (true, true);
        loop {
            let opening = match client.read(opening_or_tls).await {
                Ok(opening) => opening,
                Err(refusal) => return Err((Some(client), refusal)),
            };
            let (answer, starts_tls): (&[u8], _) = match opening {
                Some(Opening::Startup(startup)) => return Ok((client, Request::Login(startup))),
                Some(Opening::Cancel(key)) => return Ok((client, Request::Cancel(key))),
                Some(Opening::GssEncRequest) if may_ask_for_gss => (b"N", false),
                Some(Opening::SslRequest) if may_ask_for_tls => (b"S", true),
                None if may_ask_for_tls => (b"", true),
                _ => {
                    return Err((
                        Some(client),
                        Refusal::bad_request("encryption is asked for twice"),
                    ));
                }
            };
            (may_ask_for_tls, may_ask_for_gss) = (!starts_tls, false);
            client.send(answer).await.map_err(|refusal| (None, refusal))?;
            if starts_tls {
                let secured = timeout(STEP_TIMEOUT, self.secure(client.socket)).await;
                let stalled = |_| Err(Refusal::bad_request("the TLS handshake stalled"));
                client = secured.unwrap_or_else(stalled).map_err(|refusal| (None, refusal))?;
            }
        }
    }

    async fn secure(&mut self, mut socket: Socket) -> Result<Client, Refusal> {
        let protocol = Protocol::read(&mut socket).await;
        let mut protocol =
            protocol.map_err(|_| Refusal::bad_request("the TLS handshake broke off"))?;
        self.server_name = protocol.server_name();
        let host = self.server_name.clone().map_or_else(|| self.to.host.clone(), Host::Name);
        let mut binding = None;
        let socket = handshake(self.peer, self.caller, socket, protocol, &host, |web, hello| {
            let config;
            (config, binding) = tls::postgres::server_config(&web, hello)?;
            Ok(config)
        });
        Ok(Client { socket: socket.await?.allow_missing_close_notify(), binding })
    }
}

/// `None` for a ClientHello, which a client may send with no SSLRequest. That is left unread.
fn opening_or_tls(bytes: &[u8]) -> Parsed<Option<Opening>> {
    if Protocol::starts_tls(bytes) {
        return Ok(Some((None, 0)));
    }
    Ok(Opening::parse(bytes)?.map(|(opening, length)| (Some(opening), length)))
}
