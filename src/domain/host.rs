//! The one host parser. Rules and requests both go through it, so what is matched is what is dialled.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use super::{Invalid, serde_as_text};

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
/// Bounds the IDNA work: no longer spelling maps to a name that fits.
const MAX_SPELLING: usize = 4 * MAX_NAME;

/// A DNS name in lower-case ASCII, without a final dot.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for HostName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |why: &str| Invalid(format!("{text:?} is not a host name: {why}"));
        if text.len() > MAX_SPELLING {
            return Err(Invalid::new("the host name is too long"));
        }
        let ascii = idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::URL)
            .map_err(|_| invalid("it has a character that names cannot hold"))?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if name.len() > MAX_NAME {
            return Err(invalid("it is longer than 253 characters"));
        }
        for label in name.split('.') {
            if label.is_empty() || label.len() > MAX_LABEL {
                return Err(invalid("each part between dots needs 1 to 63 characters"));
            }
            if !label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_') {
                return Err(invalid("it has a character that names cannot hold"));
            }
        }
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err(invalid("it ends in a number; write an address as four decimal parts"));
        }
        Ok(Self(name.into()))
    }
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|b| b.is_ascii_hexdigit()),
        None => label.bytes().all(|b| b.is_ascii_digit()),
    }
}

/// A name or an address. IPv4-mapped IPv6 addresses are held as IPv4.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Name(HostName),
    Ip(IpAddr),
}

impl Host {
    pub fn name(&self) -> Option<&HostName> {
        match self {
            Self::Name(name) => Some(name),
            Self::Ip(_) => None,
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Ip(address.to_canonical())
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address: Ipv6Addr =
                inner.parse().map_err(|_| Invalid(format!("{text:?} is not an IPv6 address")))?;
            return Ok(IpAddr::V6(address).into());
        }
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(address.into()),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

/// As in a URL: IPv6 addresses are in brackets.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(IpAddr::V4(address)) => address.fmt(f),
            Self::Ip(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Authority {
    pub host: Host,
    pub port: u16,
}

impl Authority {
    /// Reads `host[:port]`. Without `default_port`, the port must be written.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, Invalid> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        if host.contains(':') && !host.starts_with('[') {
            return Err(Invalid(format!("{text:?} needs brackets round its IPv6 address")));
        }
        let port = match port {
            None => default_port,
            Some(digits) if digits.starts_with('+') => None,
            Some(digits) => digits.parse().ok().filter(|port| *port != 0),
        };
        let port = port.ok_or_else(|| Invalid(format!("{text:?} needs a port from 1 to 65535")))?;
        Ok(Self { host: host.parse()?, port })
    }
}

impl FromStr for Authority {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, None)
    }
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Where a request goes, and whether it travels over TLS.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
}

impl Origin {
    /// Whether the connection is encrypted, or stays on this machine.
    pub fn is_confidential(&self) -> bool {
        match &self.host {
            _ if self.tls => true,
            Host::Ip(address) => address.is_loopback(),
            Host::Name(name) => name.as_str() == "localhost",
        }
    }

    pub fn new(Authority { host, port }: Authority, tls: bool) -> Self {
        Self { host, port, tls }
    }

    pub fn of_url(url: &http::Uri) -> Result<Self, Invalid> {
        let tls = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("https" | "wss") => true,
            Some("http" | "ws") => false,
            _ => return Err(Invalid::new("a URL starts with https:// or http://")),
        };
        let authority = url.authority().map_or("", http::uri::Authority::as_str);
        if authority.contains('@') {
            return Err(Invalid::new("a URL here cannot hold a user name or a password"));
        }
        Ok(Self::new(Authority::parse(authority, Some(Self::default_port(tls)))?, tls))
    }

    pub fn default_port(tls: bool) -> u16 {
        if tls { 443 } else { 80 }
    }

    pub fn authority(&self) -> Authority {
        Authority { host: self.host.clone(), port: self.port }
    }

    /// The value of a `Host` header: the port is left out where the scheme implies it.
    pub fn host_header(&self) -> String {
        if self.port == Self::default_port(self.tls) {
            self.host.to_string()
        } else {
            self.authority().to_string()
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.host_header())
    }
}

serde_as_text!(HostName);
serde_as_text!(Host);
serde_as_text!(Authority);

/// What the limits of one unknown client go by. On the internet, an IPv6 client has a whole /64.
pub fn client_of(source: IpAddr) -> IpAddr {
    match source {
        IpAddr::V6(address) if address.segments()[0] >> 13 == 1 => {
            Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into()
        }
        _ => source,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(text: &str) -> String {
        text.parse::<Host>().unwrap().to_string()
    }

    #[test]
    fn spellings_of_one_host_are_equal() {
        assert_eq!(host("DENIED.Test."), "denied.test");
        assert_eq!(host("Bücher.example"), "xn--bcher-kva.example");
        assert_eq!(host("[::ffff:192.0.2.7]"), "192.0.2.7");
        assert_eq!(host("2001:DB8::1"), "[2001:db8::1]");
    }

    #[test]
    fn what_resolvers_could_read_differently_is_refused() {
        let long_label = format!("{}.test", "a".repeat(64));
        for text in [
            "",
            ".",
            "a..b",
            "a.test..",
            "a\0.test",
            "a b.test",
            "a\r\n.test",
            "a%2e.test",
            "a@b",
            "*.test",
            "2130706433",
            "0x7f.1",
            "127.1",
            "010.0.0.1",
            "1.2.3.4.",
            "[1.2.3.4]",
            &long_label,
        ] {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn ports_are_strict() {
        assert_eq!(Authority::parse("[::1]", Some(80)).unwrap().to_string(), "[::1]:80");
        assert_eq!(Authority::parse("A.test:8443", None).unwrap().to_string(), "a.test:8443");
        for text in ["a.test:", "a.test:0", "a.test:+80", "a.test:65536", "::1", "a.test:80:80"] {
            assert!(Authority::parse(text, Some(80)).is_err(), "{text:?}");
        }
    }
}
