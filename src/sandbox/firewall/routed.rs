//! The `inet` table: what a sandbox's IP packets may reach.
//!
//! They are filtered in the prerouting hook, so no rule of another table, in input or forward, can
//! let one past. An error that the host sends about a packet quotes it, and goes to the address
//! that it claims to be from, so a forged source is a way out too.

use std::net::{IpAddr, SocketAddr};

use super::{Firewall, SandboxListeners, guard, limits};
use crate::domain::Invalid;

/// Just after NAT.
pub const ADMIT_PRIORITY: i32 = -90;
pub const NO_COMPLAINTS: &str = "icmpv6 type parameter-problem @th,112,8 0 drop";

/// With no extension header, about which the kernel could send an error. The protocol is a number,
/// because `nft` looks its name up in /etc/protocols, which a minimal system lacks.
const DISCOVERY: &str =
    "ip6 nexthdr 58 ip6 hoplimit 255 icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";

pub fn rules(firewall: &Firewall) -> Result<String, Invalid> {
    let [divert, admit] =
        listener_rules(&firewall.listeners)?.map(|rules| rules.join("\n        "));
    let (table, interfaces) = (firewall.links.interfaces.table(), &firewall.links.interfaces);
    let addresses = [limits::IPV4, limits::IPV6].map(limits::addresses).concat();
    let (flows, seen) = (limits::flows(firewall), guard::clear_mark());
    let unlimited = if firewall.links.is_shared { "accept" } else { "iifname @bridges accept" };
    let skip_others = format!("iifname != \"{interfaces}\" iifname != @bridges accept");
    let drop_unknown_ports = firewall.links.drop_unknown_ports();
    let mut script = format!(
        r#"add table inet {table}
flush table inet {table}
table inet {table} {{
    set bridges {{
        type ifname
    }}

{addresses}
    chain addresses {{
        {unlimited}
        meta nfproto vmap {{ ipv4 : goto from-ipv4, ipv6 : goto from-ipv6 }}
    }}

    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject
    }}

{flows}
    # A connection begins with SYN, or the kernel would track one that Postern knows nothing of.
    chain enter {{
        ct state != new accept
        tcp flags & (syn | ack) != syn goto refuse
        goto count
    }}

    # The source must be one that is routed back the way it came. This is before the kernel joins
    # fragments, which it does whatever link each came by.
    chain senders {{
        type filter hook prerouting priority -450
        {skip_others}
        meta iifkind "bridge" iifname != @bridges drop
        {drop_unknown_ports}
        ip6 saddr {{ ::, fe80::/10 }} {DISCOVERY} goto addresses
        ip6 saddr {{ ::, fe80::/10 }} drop
        ip saddr 0.0.0.0/8 drop
        fib saddr . iif oif missing drop
        goto addresses
    }}

    # The kernel complains of a bad hop-by-hop header before any rule has seen the packet.
    chain complaints {{
        type filter hook output priority filter
        {NO_COMPLAINTS}
    }}

    chain divert {{
        type nat hook prerouting priority dstnat - 10
        {skip_others}
        {divert}
    }}

    # Only Postern, and answers on connections that the host itself opened. A source route could
    # take a packet onward. ICMP errors stay out: a "related" one can be about anyone's connection.
    chain admit {{
        type filter hook prerouting priority {ADMIT_PRIORITY}
        {skip_others}
        {seen}
        ip hdrlength != 5 drop
        meta nfproto ipv6 exthdr rt exists drop
        {admit}
        ct state established ct direction reply fib daddr type local accept
        {DISCOVERY} ip6 daddr ff02::/16 accept
        {DISCOVERY} fib daddr type local accept
        ip6 saddr {{ ::, fe80::/10 }} drop
        ct state invalid drop
        goto refuse
    }}
}}
"#
    );
    for bridge in &firewall.links.bridges {
        script += &format!("add element inet {table} bridges {{ \"{bridge}\" }}\n");
    }
    Ok(script + "\n")
}

/// Those that send packets to the listeners, and those that let them in.
fn listener_rules(listen: &SandboxListeners) -> Result<[Vec<String>; 2], Invalid> {
    let (mut divert, mut admit) = (Vec::new(), Vec::new());
    if let Some(proxy) = listen.proxy {
        // On 0.0.0.0 it leaves the same port of IPv6 free for another program.
        let family = if proxy.is_ipv4() { "meta nfproto ipv4 " } else { "" };
        let rule = format!("{family}{} tcp dport {}", to_host(proxy.ip()), proxy.port());
        divert.push(format!("{rule} accept"));
        admit.push(format!("{rule} goto enter"));
    }
    let listeners = [
        ("dns", listen.dns, "meta l4proto { tcp, udp }", " th dport 53"),
        ("transparent", listen.transparent, "meta l4proto tcp", ""),
    ];
    for (name, listener, protocols, ports) in listeners {
        let Some(at) = listener else { continue };
        divert.push(format!("{protocols}{ports} {}", send_to(name, at)?));
        let (host, port) = (to_host(at.ip()), at.port());
        admit.push(format!("ct status dnat {host} {protocols} th dport {port} goto enter"));
    }
    Ok([divert, admit])
}

fn to_host(address: IpAddr) -> String {
    match address {
        _ if address.is_unspecified() => "fib daddr type local".into(),
        IpAddr::V4(address) => format!("ip daddr {address}"),
        IpAddr::V6(address) => format!("ip6 daddr {address}"),
    }
}

fn send_to(listener: &str, at: SocketAddr) -> Result<String, Invalid> {
    if at.ip().is_loopback() || at.port() == 0 {
        return Err(Invalid(format!(
            "sandboxes cannot be sent to {at}: give `{listener}` in [listen] a fixed port on 0.0.0.0"
        )));
    }
    Ok(match at {
        _ if at.ip().is_unspecified() => format!("redirect to :{}", at.port()),
        SocketAddr::V4(_) => format!("dnat ip to {at}"),
        SocketAddr::V6(_) => format!("dnat ip6 to {at}"),
    })
}
