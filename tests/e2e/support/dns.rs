//! The resolver of a test's internet, and asking any resolver.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use parking_lot::Mutex;

use super::{Namespace, soon};

#[derive(Clone, Default)]
pub struct Resolver(Arc<Mutex<Zone>>);

#[derive(Default)]
struct Zone {
    names: HashMap<String, Vec<RData>>,
    queries: Vec<String>,
    ttl: u32,
    silent: bool,
    ignored: Option<RecordType>,
}

impl Resolver {
    pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(11, 0, 0, 53)), 53);

    pub(super) fn start(internet: &Namespace) -> Self {
        let resolver = Self::default();
        resolver.set_ttl(60);
        let (socket, zone) = (internet.udp(Self::ADDRESS), resolver.0.clone());
        tokio::spawn(async move {
            let mut packet = [0; 4096];
            while let Ok((length, asker)) = socket.recv_from(&mut packet).await {
                let answer = zone.lock().answer(&packet[..length]);
                if let Some(answer) = answer {
                    socket.send_to(&answer, asker).await.unwrap();
                }
            }
        });
        resolver
    }

    /// Sets the A and AAAA records of a name, or of all below it with `*.name`.
    pub fn set(&self, name: &str, addresses: &[IpAddr]) {
        let records = addresses.iter().map(|&address| RData::from(address));
        self.0.lock().names.insert(name.into(), records.collect());
    }

    pub fn add(&self, name: &str, record: RData) {
        self.0.lock().names.entry(name.into()).or_default().push(record);
    }

    /// From now on, queries of this one kind get no answer.
    pub fn ignore(&self, kind: RecordType) {
        self.0.lock().ignored = Some(kind);
    }

    pub fn set_ttl(&self, seconds: u32) {
        self.0.lock().ttl = seconds;
    }

    /// A silent resolver records queries and answers none.
    pub fn set_silent(&self, silent: bool) {
        self.0.lock().silent = silent;
    }

    /// Each name that was asked for, in lower case and with no final dot.
    pub fn queries(&self) -> Vec<String> {
        self.0.lock().queries.clone()
    }
}

impl Zone {
    fn answer(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        let request = Message::from_vec(packet).ok()?;
        let query = request.queries.first()?;
        let name = query.name.to_ascii().trim_end_matches('.').to_lowercase();
        self.queries.push(name.clone());

        let mut response = Message::response(request.metadata.id, OpCode::Query);
        response.metadata.recursion_desired = request.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        response.add_query(query.clone());
        let wildcards = name.match_indices('.').map(|(at, _)| format!("*{}", &name[at..]));
        match [name.clone()].into_iter().chain(wildcards).find_map(|key| self.names.get(&key)) {
            None => response.metadata.response_code = ResponseCode::NXDomain,
            Some(records) => {
                let data = records.iter().cloned();
                let data = data.filter(|data| data.record_type() == query.query_type);
                let record = |data| Record::from_rdata(query.name.clone(), self.ttl, data);
                response.add_answers(data.map(record));
            }
        }
        response.to_vec().ok().filter(|_| !self.silent && self.ignored != Some(query.query_type))
    }
}

impl Namespace {
    /// The IPv4 addresses of a name, from the resolver that `/etc/resolv.conf` names.
    pub async fn resolve(&self, name: &str) -> Vec<IpAddr> {
        let response = self.ask(Resolver::ADDRESS, name, RecordType::A).await;
        response.answers.iter().filter_map(|record| record.data.ip_addr()).collect()
    }

    /// One query over UDP.
    pub async fn ask(&self, server: SocketAddr, name: &str, kind: RecordType) -> Message {
        let any: IpAddr = match server {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = self.udp((any, 0));
        socket.connect(server).await.unwrap();
        let mut query = Message::query();
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
        socket.send(&query.to_vec().unwrap()).await.unwrap();
        let mut packet = [0; 4096];
        let length = soon("a DNS answer", socket.recv(&mut packet)).await.unwrap();
        Message::from_vec(&packet[..length]).unwrap()
    }
}
