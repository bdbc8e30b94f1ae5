//! Looking names up, exactly as written: no search list ever adds to them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, FutureExt, ready, select};
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::system_conf::read_system_conf;
use hickory_resolver::{Hosts, TokioResolver};
use tokio::time::timeout;
use tracing::debug;

use crate::domain::HostName;

/// Of each family. Trying more would only make a failed dial take longer.
const MAX_ADDRESSES: usize = 8;
/// How long the answer for one family waits for the other's (RFC 8305, section 3).
pub const RESOLUTION_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    #[error("the name has no address")]
    NoSuchName,
    #[error("the name could not be looked up")]
    Failed,
}

pub struct Resolver {
    dns: TokioResolver,
    hosts: Hosts,
}

/// Some resolvers never answer for IPv6, so one family is used without waiting for the other.
pub struct Addresses<'a, A> {
    pub first: Vec<A>,
    pub later: BoxFuture<'a, Vec<A>>,
}

impl<'a, A: Send + 'a> Addresses<'a, A> {
    pub fn only(first: Vec<A>) -> Self {
        Self { first, later: ready(Vec::new()).boxed() }
    }

    pub fn filter_map<B>(self, keep: impl Fn(A) -> Option<B> + Send + 'a) -> Addresses<'a, B> {
        let keep = move |all: Vec<A>| all.into_iter().filter_map(&keep).collect();
        Addresses { first: keep(self.first), later: self.later.map(keep).boxed() }
    }
}

impl Resolver {
    /// Uses the system's name servers if `servers` is empty.
    pub fn new(servers: &[SocketAddr]) -> anyhow::Result<Self> {
        let at = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let servers = match servers {
            // With no server named, the C library asks this host.
            [] => read_system_conf().map_or_else(
                |_| vec![at(&SocketAddr::from(([127, 0, 0, 1], 53)))],
                |(system, _)| system.into_parts().2,
            ),
            servers => servers.iter().map(at).collect(),
        };
        let config = ResolverConfig::from_name_servers(servers);
        let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::new());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.timeout = Duration::from_secs(2);
        options.negative_max_ttl = Some(Duration::from_secs(5));
        options.cache_size = 32_768;
        options.max_active_requests = 4096;
        Ok(Self { dns: builder.build()?, hosts: Hosts::from_system().unwrap_or_default() })
    }

    /// IPv4 comes first, unless it is late or has no address.
    pub async fn addresses<'a>(
        &'a self,
        name: &'a HostName,
    ) -> Result<Addresses<'a, IpAddr>, Unresolved> {
        let [v4, v6] = [RecordType::A, RecordType::AAAA].map(|it| self.family(name, it).boxed());
        let (first, later) = match select(v4, v6).await {
            Either::Right((Ok(v6), mut v4)) if !v6.is_empty() => {
                match timeout(RESOLUTION_DELAY, &mut v4).await {
                    Ok(v4) => (v4, ready(Ok(v6)).boxed()),
                    Err(_) => (Ok(v6), v4),
                }
            }
            Either::Left(both) | Either::Right(both) => both,
        };
        match first {
            Ok(first) if !first.is_empty() => {
                Ok(Addresses { first, later: later.map(Result::unwrap_or_default).boxed() })
            }
            first => match later.await {
                Ok(later) if !later.is_empty() => Ok(Addresses::only(later)),
                later => Err(first.and(later).err().unwrap_or(Unresolved::NoSuchName)),
            },
        }
    }

    /// The A or the AAAA records.
    pub async fn family(
        &self,
        name: &HostName,
        kind: RecordType,
    ) -> Result<Vec<IpAddr>, Unresolved> {
        let records = self.records(name, kind).await?;
        let addresses = records.iter().filter_map(RData::ip_addr).map(|it| it.to_canonical());
        Ok(addresses.take(MAX_ADDRESSES).collect())
    }

    /// Empty if the name exists, but has none of this kind.
    pub async fn records(
        &self,
        name: &HostName,
        kind: RecordType,
    ) -> Result<Vec<RData>, Unresolved> {
        let full = Name::from_ascii(format!("{name}.")).map_err(|_| Unresolved::NoSuchName)?;
        let data = |found: Lookup| {
            let data = found.answers().iter().map(|record| record.data.clone());
            data.filter(|data| data.record_type() == kind).collect()
        };
        // As in the C library, a name in /etc/hosts has only the addresses that are listed there.
        let listed = |kind| self.hosts.lookup_static_host(&Query::query(full.clone(), kind));
        if kind.is_ip_addr() && listed(RecordType::A).or(listed(RecordType::AAAA)).is_some() {
            return Ok(listed(kind).map(data).unwrap_or_default());
        }
        let found = self.dns.lookup(full, kind).await;
        match found.inspect_err(|error| debug!(%name, %kind, %error, "DNS lookup failed")) {
            Ok(found) => {
                debug!(%name, %kind, count = found.answers().len(), "DNS lookup succeeded");
                Ok(data(found))
            }
            Err(error) if error.is_nx_domain() => Err(Unresolved::NoSuchName),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(_) => Err(Unresolved::Failed),
        }
    }
}
