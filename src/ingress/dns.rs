//! The sandbox's resolver. A name that the session may not reach is never looked up.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::peer::Peer;
use super::protocol::READ_TIMEOUT;
use super::state::ListenerState;
use super::target::OWN_NAME;
use super::udp::Datagrams;
use crate::domain::{Code, HostName, Refusal, Time, Via};
use crate::exchange::{RecordSubject, RequestRecord};
use crate::policy::Permissions;
use crate::resources::Fill;
use crate::session::{Caller, RateLimit, SessionSnapshot};
use crate::upstream::{DESCRIPTORS_TO_RESOLVE, LOCAL_ANSWER, LOCAL_ANSWER_V6, Unresolved};

/// In seconds. Postern dials by name, so a stale answer does no harm.
const TTL: u32 = 30;
/// Keeps any answer inside the 512 bytes of plain DNS.
const MAX_ANSWERS: usize = 8;
const MAX_QUERY: usize = 1232;
/// What a datagram may hold without EDNS, and a TCP message.
const PLAIN_DATAGRAM: usize = 512;
const MAX_STREAMED: usize = 16 << 10;
const MAX_RECORDS: usize = 64;
/// The services whose SRV records may be asked for under a tunnelled name. With a free choice of
/// label, a query could carry data out.
const SERVICES: &str = "amqp amqps autodiscover couchbase couchbases etcd-client etcd-client-ssl \
    grpc grpclb imap imaps kafka kerberos ldap ldaps matrix minecraft mongodb mqtt mysql mysqlx nats \
    pop3 pop3s postgres postgresql redis secure-mqtt sip sips smtp ssh submission submissions \
    xmpp-client xmpp-server xmpps-client";
const MAX_IN_FLIGHT: usize = 16_384;

/// Serves the UDP socket, also while Postern drains. Once another process does, it answers the
/// queries that it has taken, and returns.
pub async fn datagrams(
    shared: Arc<ListenerState>,
    socket: std::net::UdpSocket,
    replaced: Arc<super::Stop>,
) -> io::Result<()> {
    let socket = Arc::new(Datagrams::new(socket)?);
    let slots = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
    let mut buffer = [0; MAX_QUERY];
    let mut replaced = std::pin::pin!(replaced.triggered());
    loop {
        let received = tokio::select! {
            biased;
            () = &mut replaced => break,
            received = socket.receive(&mut buffer) => received,
        };
        let Ok((length, sender)) = received else { continue };
        let (Ok(query), Ok(permit)) =
            (Message::from_vec(&buffer[..length]), slots.clone().try_acquire_owned())
        else {
            continue;
        };
        let (shared, socket) = (shared.clone(), socket.clone());
        tokio::spawn(async move {
            let limit = usize::from(query.max_payload()).clamp(PLAIN_DATAGRAM, MAX_QUERY);
            if let Some(response) = respond(&shared, sender.address(), query, limit).await {
                socket.reply(&response, &sender);
            }
            drop(permit);
        });
    }
    let _ = slots.acquire_many(MAX_IN_FLIGHT as u32).await;
    Ok(())
}

pub async fn stream(shared: Arc<ListenerState>, mut stream: TcpStream, from: SocketAddr) {
    let peer = Peer::new(shared, from.ip());
    let mut exchange = async || {
        let mut query = [0; MAX_QUERY];
        let query = query.get_mut(..stream.read_u16().await.ok()?.into())?;
        stream.read_exact(query).await.ok()?;
        let query = Message::from_vec(query).ok()?;
        let response = respond(&peer.shared, peer.source, query, MAX_STREAMED).await?;
        let length = u16::try_from(response.len()).ok()?.to_be_bytes();
        stream.write_all(&[&length[..], &response].concat()).await.ok()
    };
    while !peer.shared.stop.is_triggered()
        && matches!(timeout(READ_TIMEOUT, exchange()).await, Ok(Some(())))
    {}
}

async fn respond(
    shared: &ListenerState,
    source: IpAddr,
    query: Message,
    limit: usize,
) -> Option<Vec<u8>> {
    if query.metadata.message_type != MessageType::Query {
        return None;
    }
    let outcome = match &query.queries[..] {
        _ if query.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
        _ if query.version() > 0 => Err(ResponseCode::BADVERS),
        [question] => answers(shared, source, question).await,
        _ => Err(ResponseCode::FormErr),
    };
    reply_within(limit, query, outcome)
}

/// The message that gives `outcome` as the answer to `query`.
pub fn reply(query: Message, outcome: Result<Vec<IpAddr>, ResponseCode>) -> Option<Vec<u8>> {
    let outcome = outcome.map(address_records);
    reply_within(PLAIN_DATAGRAM, query, outcome)
}

/// One that is longer than `limit` is marked as truncated, and the client asks again over TCP.
fn reply_within(
    limit: usize,
    query: Message,
    outcome: Result<Vec<RData>, ResponseCode>,
) -> Option<Vec<u8>> {
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = outcome.as_ref().err().copied().unwrap_or(ResponseCode::NoError);
    // RFC 6891, section 7: a query that has the option gets it back.
    if query.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_QUERY as u16);
        reply.set_edns(edns);
    }
    if let Some(question) = query.queries.into_iter().next() {
        for data in outcome.into_iter().flatten().take(MAX_RECORDS) {
            reply.add_answer(Record::from_rdata(question.name.clone(), TTL, data));
        }
        reply.add_query(question);
    }
    let whole = reply.to_vec().ok().filter(|whole| whole.len() <= limit);
    whole.or_else(|| reply.truncate().to_vec().ok())
}

fn address_records(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<RData> {
    addresses.into_iter().take(MAX_ANSWERS).map(RData::from).collect()
}

async fn answers(
    shared: &ListenerState,
    source: IpAddr,
    question: &Query,
) -> Result<Vec<RData>, ResponseCode> {
    let caller = shared.proxy.sessions.identify(source, None).await;
    if !shared.throttle(caller.as_ref().ok(), RateLimit::Dns).await {
        return Err(ResponseCode::Refused);
    }
    let snapshot = caller.as_ref().ok().and_then(|caller| caller.session.snapshot());
    let spelled = question.name.to_ascii().to_ascii_lowercase();
    let spelled = spelled.trim_end_matches('.');
    let name = spelled.parse::<HostName>().ok();
    let families = Families::of(source, snapshot.as_deref());
    let wanted = match (question.query_class, question.query_type) {
        (DNSClass::IN, RecordType::A) => Some(IpAddr::V4(LOCAL_ANSWER)),
        (DNSClass::IN, RecordType::AAAA) if families.v6 => Some(IpAddr::V6(LOCAL_ANSWER_V6)),
        _ => None,
    };
    // One local address is enough, and IPv4 is the one that every firewall setup redirects.
    let local = wanted.filter(|local| local.is_ipv4() || !families.v4);
    if spelled == OWN_NAME {
        return Ok(address_records(local));
    }
    let permissions = snapshot.as_ref().map(|snapshot| &snapshot.permissions);
    // RFC 6761: these names are the sandbox's own loopback.
    if spelled.ends_with(".localhost") {
        let loopback = wanted.filter(IpAddr::is_ipv4).map(|_| Ipv4Addr::LOCALHOST.into());
        return Ok(address_records(loopback));
    }
    // It is not looked up, and any node can tell from the address which database is meant.
    if let (Ok(caller), Some(name), Some(_)) = (&caller, &name, wanted)
        && permissions.is_some_and(|it| it.logs_in_at_name(name))
    {
        let address = local.map(|local| synthetic_address(name, local));
        shared.proxy.sessions.remember_answer(&caller.session, name, address.as_slice());
        return Ok(address_records(address));
    }
    let is_for_tunnel =
        permissions.zip(name.as_ref()).is_some_and(|(it, name)| locates_tunnel(it, name, question));
    // It is not looked up, but a connection to it has to say which name a person is asked about.
    let askable =
        name.clone().filter(|name| permissions.is_some_and(|it| it.may_ask_for_tunnel_at(name)));
    let allowed =
        name.filter(|name| is_for_tunnel || permissions.is_some_and(|it| it.may_resolve(name)));
    let (Ok(caller), Some(name), Some(snapshot)) = (&caller, allowed, snapshot) else {
        let mut local = local;
        if let (Ok(caller), Some(name), Some(address)) = (&caller, &askable, &mut local) {
            *address = synthetic_address(name, *address);
            shared.proxy.sessions.remember_answer(&caller.session, name, &[*address]);
        }
        // Clients ask for these beside A, which would make three records of one name.
        if local.is_some() || !matches!(question.query_type, RecordType::AAAA | RecordType::HTTPS) {
            record_refusal(shared, source, spelled, caller);
        }
        return Ok(address_records(local));
    };
    if wanted.is_none() && !is_for_tunnel {
        return Ok(Vec::new());
    }
    shared.proxy.sessions.check_lease(Time::now()).map_err(|_| ResponseCode::ServFail)?;
    let _lookup = caller.session.lookups.try_acquire().map_err(|_| ResponseCode::ServFail)?;
    let mut sockets = caller.session.quota.descriptors();
    sockets.reserve(DESCRIPTORS_TO_RESOLVE, Fill::Most).map_err(|_| ResponseCode::ServFail)?;
    let (upstream, kind) = (&shared.proxy.upstream, question.query_type);
    let code = |why| match why {
        Unresolved::NoSuchName => ResponseCode::NXDomain,
        Unresolved::Failed => ResponseCode::ServFail,
    };
    let Some(wanted) = wanted else { return upstream.records(&name, kind).await.map_err(code) };
    let mut found = upstream.addresses(&name, kind).await.map_err(code)?;
    found.retain(|address| address.is_ipv4() == wanted.is_ipv4());
    found.truncate(MAX_ANSWERS);
    if found.is_empty() {
        found.extend(local.map(|local| {
            if snapshot.permissions.has_tunnels() { synthetic_address(&name, local) } else { local }
        }));
    }
    if snapshot.permissions.has_tunnels() {
        shared.proxy.sessions.remember_answer(&caller.session, &name, &found);
    }
    Ok(address_records(found))
}

/// Whether this is how a client finds the servers of a tunnelled name, as `mongodb+srv` does.
fn locates_tunnel(permissions: &Permissions, name: &HostName, question: &Query) -> bool {
    let parent = || {
        let (service, parent) = name.as_str().strip_prefix('_')?.split_once("._tcp.")?;
        SERVICES.split(' ').any(|known| known == service).then(|| parent.parse().ok())?
    };
    match (question.query_class, question.query_type) {
        (DNSClass::IN, RecordType::TXT | RecordType::MX) => permissions.may_tunnel_to(name),
        (DNSClass::IN, RecordType::SRV) => {
            permissions.may_tunnel_to(&parent().unwrap_or(name.clone()))
        }
        _ => false,
    }
}

pub(super) fn synthetic_addresses(name: &HostName) -> [IpAddr; 2] {
    [LOCAL_ANSWER.into(), LOCAL_ANSWER_V6.into()].map(|local| synthetic_address(name, local))
}

/// A tunnel may be known only by the address that was dialled, so each name needs its own.
fn synthetic_address(name: &HostName, local: IpAddr) -> IpAddr {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let hash = hasher.finish();
    match local {
        IpAddr::V4(_) => Ipv4Addr::new(198, 19, (hash >> 8) as u8, 1 + (hash % 254) as u8).into(),
        IpAddr::V6(local) => IpAddr::V6((local.to_bits() | u128::from(hash)).into()),
    }
}

fn record_refusal(
    shared: &ListenerState,
    source: IpAddr,
    name: &str,
    caller: Result<Caller, Refusal>,
) {
    let mut record = RequestRecord::new(&shared.proxy.telemetry, source, Via::Dns);
    record.subject = RecordSubject::Dns(name.into());
    let refusal = caller.map(|caller| record.attribute_to(&caller.session)).err();
    record.refused(
        refusal.unwrap_or_else(|| Refusal::new(Code::NotAllowed, "no rule allows this name")),
    );
}

/// The kinds of address that a sandbox can use.
struct Families {
    v4: bool,
    v6: bool,
}

impl Families {
    fn of(source: IpAddr, snapshot: Option<&SessionSnapshot>) -> Self {
        let known =
            || snapshot.into_iter().flat_map(|snapshot| &snapshot.record.sources).chain([&source]);
        Self { v4: known().any(IpAddr::is_ipv4), v6: known().any(IpAddr::is_ipv6) }
    }
}
