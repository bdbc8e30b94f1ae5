//! Which addresses may be dialled for a sandbox.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// Ordered from the most open to the most closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AddressClass {
    Public,
    /// Only for `private_hosts` and `connect_to`.
    Private,
    Never,
}

/// What refused names and `postern.internal` resolve to. It is redirected like any other address.
pub const LOCAL_ANSWER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The same for a sandbox that has no IPv4.
pub const LOCAL_ANSWER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);

const NEVER: &[&str] = &[
    "0.0.0.0/8",
    "100.100.100.200/32", // Alibaba Cloud's metadata
    "168.63.129.16/32",   // Azure's host agent
    "169.254.0.0/16",
    "192.0.0.192/32", // Oracle Cloud's metadata
    "198.18.0.1/32",
    "224.0.0.0/3",
    "::/128",
    "2001:2::1/128",
    "fd00:c1::a9fe:a9fe/128", // Oracle Cloud's metadata
    "fd00:ec2::/32",          // AWS's metadata, pod identity and resolver
    "fd20:ce::254/128",       // Google Cloud's metadata
    "fe80::/10",
    "ff00::/8",
];

const PRIVATE: &[&str] = &[
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    // All of IPv6 outside 2000::/3, and the special parts within.
    "::/3",
    "4000::/2",
    "8000::/1",
    "2001::/23",
    "2001:db8::/32",
    "3fff::/20",
];

static RANGES: LazyLock<Vec<(IpNet, AddressClass)>> = LazyLock::new(|| {
    let lists = [(NEVER, AddressClass::Never), (PRIVATE, AddressClass::Private)].into_iter();
    let ranges = lists.flat_map(|(list, classify)| list.iter().map(move |range| (range, classify)));
    ranges
        .map(|(range, classify)| (range.parse().expect("the ranges are valid"), classify))
        .collect()
});

pub fn classify(address: IpAddr) -> AddressClass {
    let listed = |address: IpAddr| {
        let range = RANGES.iter().find(|(range, _)| range.contains(&address));
        range.map_or(AddressClass::Public, |(_, classify)| *classify)
    };
    let address = address.to_canonical();
    let IpAddr::V6(wrapper) = address else { return listed(address) };
    match (wrapper.segments(), wrapped(wrapper)) {
        // On an IPv6-only network, this is how all of IPv4 is reached.
        ([0x64, 0xff9b, 0, 0, 0, 0, ..], Some(inner)) => listed(inner.into()),
        (_, Some(inner)) => listed(inner.into()).max(listed(address)),
        (_, None) => listed(address),
    }
}

/// The IPv4 address that a translator or a tunnel would turn this one into.
pub(super) fn wrapped(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    let inner = match address.segments() {
        _ if address.is_loopback() => return None,
        [0x2002, ..] => bits >> 80,
        [0x2001, 0, ..] => !bits,
        [0x64, 0xff9b, ..] | [0, 0, 0, 0, 0 | 0xffff, 0, ..] | [.., 0 | 0x200, 0x5efe, _, _] => {
            bits
        }
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(inner as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_class(expected: AddressClass, addresses: &str) {
        for address in addresses.split_whitespace() {
            assert_eq!(classify(address.parse().unwrap()), expected, "{address}");
        }
    }

    #[test]
    fn metadata_addresses_are_never_dialled_however_wrapped() {
        assert_class(
            AddressClass::Never,
            "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254
             fd00:ec2::23 fd20:ce::254 fe80::a9fe:a9fe ::ffff:169.254.169.254 ::169.254.169.254
             ::ffff:0:169.254.169.254 64:ff9b::169.254.169.254 64:ff9b:1::169.254.169.254
             2002:a9fe:a9fe::1 2001:0:1:2:3:4:5601:5601 2600::5efe:169.254.169.254
             0.0.0.0 :: 255.255.255.255 224.0.0.1 ff02::1",
        );
        assert_eq!(classify(LOCAL_ANSWER.into()), AddressClass::Never);
    }

    #[test]
    fn private_ranges_need_permission_however_wrapped() {
        assert_class(
            AddressClass::Private,
            "127.0.0.1 127.9.9.9 10.1.2.3 172.31.255.255 192.168.0.1 100.64.0.1 198.19.0.1
             203.0.113.9 ::1 fc00::1 fd12::1 fec0::1 2001:db8::1 ::ffff:127.0.0.1 ::10.0.0.1
             64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 2002:7f00:1::1",
        );
    }

    #[test]
    fn the_rest_is_public() {
        assert_class(
            AddressClass::Public,
            "1.1.1.1 172.32.0.1 100.128.0.1 223.255.255.255 2606:4700::1111 ::ffff:1.1.1.1
             64:ff9b::1.1.1.1",
        );
    }
}
