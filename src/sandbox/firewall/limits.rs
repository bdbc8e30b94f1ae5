//! Each sandbox's share of the kernel's tables of neighbours and of tracked connections.

use super::{Firewall, Links};

/// A link may use this many addresses of a family at once, and take as many more in a minute.
const ADDRESSES: u32 = 16;
/// Tracked connections beyond twice `max_connections`, for those that are opening or being refused.
const SPARE_FLOWS: u32 = 3072;
/// The limit under the default `max_connections`, for rules that are loaded before any profile.
const MIN_FLOWS: u32 = 4096;
/// Up to this, closed connections are tracked for the usual two minutes: 4,600 of them at most.
const MANY_CONNECTIONS: &str = "30/second burst 1000 packets";
/// The most elements of a set. The kernel allocates only those in use.
const SIZE: &str = "size 262144";

pub const IPV4: (&str, &str) = ("ipv4", "ip saddr");
pub const IPV6: (&str, &str) = ("ipv6", "ip6 saddr");

/// A chain `from-FAMILY` that drops the packets of a link's excess addresses, each of which would
/// take a neighbour entry. An address must be admitted again every minute, so they cannot pile up.
pub fn addresses((family, source): (&str, &str)) -> String {
    let expiring = format!("{SIZE}; flags dynamic, timeout; timeout 1m");
    let too_fast = format!("limit rate over {ADDRESSES}/minute burst {ADDRESSES} packets");
    format!(
        "    set known-{family} {{ type iface_index . {family}_addr; {expiring}; }}
    set pace-{family} {{ type iface_index; {expiring}; }}
    chain from-{family} {{
        iif . {source} @known-{family} return
        update @pace-{family} {{ iif {too_fast} }} drop
        add @known-{family} {{ iif . {source} }} return
        drop
    }}
"
    )
}

/// The host makes a neighbour entry for whichever sender an ARP request names.
pub fn arp_table(links: &Links) -> String {
    let (table, interfaces) = (links.interfaces.table(), &links.interfaces);
    let script = format!("add table arp {table}\nflush table arp {table}\n");
    if links.is_shared {
        return script;
    }
    let addresses = addresses(("ipv4", "arp saddr ip"));
    let drop_unknown_ports = links.drop_unknown_ports();
    format!(
        r#"{script}table arp {table} {{
{addresses}
    chain senders {{
        type filter hook input priority filter
        {drop_unknown_ports}
        iifname "{interfaces}" meta iifkind "bridge" accept
        iifname "{interfaces}" jump from-ipv4
    }}
}}
"#
    )
}

/// A chain `count` for the first packet of each connection or DNS query. TCP and UDP are counted
/// apart, by link where a link is one sandbox, and else by address. The kernel does not count a
/// closed connection, so a link that opens many has them forgotten soon. That is not done for all,
/// since a port that is then used again can meet the host's old socket, and wait for a retry.
pub fn flows(firewall: &Firewall) -> String {
    let most =
        firewall.max_connections.saturating_mul(2).saturating_add(SPARE_FLOWS).max(MIN_FLOWS);
    let count = |set, key| {
        format!("add @flows-{set} {{ {key} . meta l4proto ct count over {most} }} goto refuse")
    };
    let by_link = match firewall.links.is_shared {
        true => String::new(),
        false => format!("iifname != @bridges {}", count("link", "iif")),
    };
    let by_address = if firewall.links.is_shared { "" } else { "iifname @bridges " };
    let [ipv4, ipv6] = [IPV4, IPV6].map(|(family, source)| count(family, source));
    let set = |name, key| {
        format!("set flows-{name} {{ type {key} . inet_proto; {SIZE}; flags dynamic; }}")
    };
    let sets = [set("link", "iface_index"), set("ipv4", "ipv4_addr"), set("ipv6", "ipv6_addr")];
    let sets = sets.join("\n    ");
    format!(
        r#"    {sets}
    set pace-flows {{ type iface_index; {SIZE}; flags dynamic, timeout; timeout 2m; }}
    ct timeout brief-tcp {{ protocol tcp; policy = {{ time_wait: 1, close: 1 }}; }}
    ct timeout brief-udp {{ protocol udp; policy = {{ unreplied: 8, replied: 8 }}; }}
    chain count {{
        {by_link}
        {by_address}{ipv4}
        {by_address}{ipv6}
        meta l4proto tcp update @pace-flows {{ iif limit rate over {MANY_CONNECTIONS} }} ct timeout set "brief-tcp"
        meta l4proto udp ct timeout set "brief-udp"
        accept
    }}
"#
    )
}
