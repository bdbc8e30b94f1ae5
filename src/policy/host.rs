//! Patterns over hosts and ports.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use super::glob;
use crate::domain::{Authority, Host, HostName, Invalid};

/// Domains that are not public suffixes themselves, but under which anybody can get a name.
const SHARED_DOMAINS: &[&str] = &[
    "amazonaws.com",
    "amazonaws.com.cn",
    "on.aws",
    "azure.com",
    "windows.net",
    "googleusercontent.com",
    "aliyuncs.com",
    "atlassian.net",
    "zendesk.com",
];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum HostPattern {
    /// `*`
    Any,
    Name(HostName),
    /// `*.example.com`
    Below(HostName),
    /// `**.example.com`
    Tree(HostName),
    /// Any other use of `*`. A leading `*.` is held as `**.*.`, so that it is matched label by label.
    Glob(Box<str>),
    Range(IpNet),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Any, _) => true,
            (Self::Range(range), Host::Ip(address)) => range.contains(address),
            (Self::Name(own), Host::Name(name)) => own == name,
            (Self::Below(parent), Host::Name(name)) => is_below(name.as_str(), parent.as_str()),
            (Self::Tree(top), Host::Name(name)) => {
                top == name || is_below(name.as_str(), top.as_str())
            }
            (Self::Glob(pattern), Host::Name(name)) => {
                glob::matches_parts(pattern, name.as_str(), '.')
            }
            _ => false,
        }
    }

    /// The host, if the pattern stands for only one.
    pub fn single(&self) -> Option<Host> {
        match self {
            Self::Name(name) => Some(Host::Name(name.clone())),
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                Some(range.addr().into())
            }
            _ => None,
        }
    }

    /// One host that matches, and that no narrower pattern is likely to name.
    pub fn example(&self) -> Option<Host> {
        match self {
            Self::Any => "x0x.x0x".parse().ok(),
            Self::Name(name) => Some(Host::Name(name.clone())),
            Self::Below(name) | Self::Tree(name) => format!("x0x.{name}").parse().ok(),
            Self::Glob(pattern) => {
                pattern.trim_end_matches(".**").replace("**.", "").replace('*', "x0x").parse().ok()
            }
            Self::Range(range) => Some(range.network().into()),
        }
    }

    /// Whether it matches every host that `other` does. False if unsure.
    pub fn covers(&self, other: &Self) -> bool {
        let has = |name: &HostName| self.matches(&Host::Name(name.clone()));
        match (self, other) {
            (Self::Any, _) => true,
            (_, Self::Name(name)) => has(name),
            (Self::Range(outer), Self::Range(inner)) => outer.contains(inner),
            (Self::Below(_) | Self::Tree(_), Self::Tree(top)) => has(top),
            (Self::Below(_) | Self::Tree(_), Self::Below(_) | Self::Glob(_)) => {
                other.example().is_some_and(|host| self.matches(&host))
            }
            _ => self == other,
        }
    }

    /// Whether some host is known to match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let meets = |a: &Self, b: &Self| b.example().is_some_and(|host| a.matches(&host));
        meets(self, other) || meets(other, self)
    }

    /// Whether it covers names that anybody can register.
    pub fn is_publicly_registrable(&self) -> bool {
        let parent = match self {
            Self::Any => return true,
            Self::Name(_) | Self::Range(_) => return false,
            Self::Below(name) | Self::Tree(name) => name.as_str(),
            Self::Glob(pattern) => {
                let after_stars = pattern.rsplit('*').next().unwrap_or_default();
                after_stars.split_once('.').map_or("", |(_, parent)| parent)
            }
        };
        // With a label in front, so that the list's own wildcards (`*.compute.example`) count.
        let child = format!("x0x.{parent}");
        let is_suffix = psl::suffix(child.as_bytes())
            .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= parent.len());
        let is_shared = |shared: &&str| parent == *shared || is_below(parent, shared);
        parent.is_empty() || is_suffix || SHARED_DOMAINS.iter().any(is_shared)
    }

    /// As a denial has it. People read a star at either end as any text, dots included.
    pub(super) fn in_deny(self) -> Self {
        let Self::Glob(pattern) = &self else { return self };
        let before =
            if pattern.starts_with('*') && !pattern.starts_with("**.") { "**." } else { "" };
        let after = if pattern.ends_with('*') { ".**" } else { "" };
        Self::Glob(format!("{before}{pattern}{after}").into())
    }

    fn glob(text: &str) -> Result<Self, Invalid> {
        let (depth, rest) = match text.split_once('.') {
            // A leading `*.` already takes any depth.
            Some(("**", rest)) if rest.starts_with("*.") => return Self::glob(rest),
            Some(("**", rest)) => ("**.", rest),
            Some(("*", rest)) => ("**.*.", rest),
            _ => ("", text),
        };
        if !rest.contains('*') {
            let name = rest.parse()?;
            return Ok(if depth == "**." { Self::Tree(name) } else { Self::Below(name) });
        }
        let invalid = |why| Invalid(format!("{text:?} is not a host pattern: {why}"));
        if rest.contains("**") {
            return Err(invalid("`**` can only stand first, as in **.example.com"));
        }
        if rest.bytes().all(|b| b.is_ascii_digit() || b".*".contains(&b)) {
            return Err(invalid("write `*` for any host, or addresses as in 192.0.2.0/24"));
        }
        // The labels without a star get their IDNA spelling from the one host parser.
        let sample: HostName = rest.replace('*', "x").parse().map_err(|_| {
            invalid("it is made of letters, digits, `-`, `_` and `*`, with dots between")
        })?;
        let mut labels = Vec::new();
        for (typed, parsed) in rest.split('.').zip(sample.as_str().split('.')) {
            let label = if typed.contains('*') { typed } else { parsed };
            labels.push(label.to_ascii_lowercase());
        }
        let pattern = labels.join(".");
        if pattern.replace('*', "x") != sample.as_str() {
            return Err(invalid("a part with `*` in it must be ASCII"));
        }
        Ok(Self::Glob(format!("{depth}{pattern}").into()))
    }

    fn range(text: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid(format!("{text:?} is not a range such as 192.0.2.0/24"));
        let range: IpNet = text.replace(['[', ']'], "").parse().map_err(|_| invalid())?;
        let mapped = match (range.addr(), range.prefix_len().checked_sub(96)) {
            (IpAddr::V6(address), Some(length)) => {
                address.to_ipv4_mapped().and_then(|address| Ipv4Net::new(address, length).ok())
            }
            _ => None,
        };
        Ok(Self::Range(mapped.map_or(range, IpNet::V4).trunc()))
    }
}

fn is_below(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|front| front.ends_with('.'))
}

impl From<Host> for HostPattern {
    fn from(host: Host) -> Self {
        match host {
            Host::Name(name) => Self::Name(name),
            Host::Ip(address) => Self::Range(address.into()),
        }
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim() {
            "*" | "**" => Ok(Self::Any),
            text if text.starts_with('.') && text.len() > 1 => Err(Invalid(format!(
                "write \"*{text}\" for the names below it, or \"**{text}\" to take in the name itself"
            ))),
            text if text.contains('/') => Self::range(text),
            text if text.contains('*') => Self::glob(text),
            text => text.parse::<Host>().map(Self::from),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.single()) {
            (_, Some(host)) => host.fmt(f),
            (Self::Below(name), _) => write!(f, "*.{name}"),
            (Self::Tree(name), _) => write!(f, "**.{name}"),
            (Self::Glob(pattern), _) => {
                f.write_str(&pattern.trim_end_matches(".**").replacen("**.*.", "*.", 1))
            }
            (Self::Range(range), _) => range.fmt(f),
            _ => f.write_str("*"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ports {
    /// None was written: 443 and 80.
    Web,
    One(u16),
    All,
}

impl Ports {
    pub fn contains(self, port: u16) -> bool {
        match self {
            Self::Web => port == 443 || port == 80,
            Self::One(own) => port == own,
            Self::All => true,
        }
    }

    pub fn covers(self, other: Self) -> bool {
        match other {
            Self::One(port) => self.contains(port),
            _ => self == other || self == Self::All,
        }
    }
}

/// `host[:port]`, where the host is a pattern and the port may be `*`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Site {
    pub host: HostPattern,
    pub ports: Ports,
}

impl Site {
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.ports.contains(port) && self.host.matches(host)
    }

    /// Where to send a request, if it stands for only one host.
    pub fn authority(&self) -> Option<Authority> {
        let port = if let Ports::One(port) = self.ports { port } else { 443 };
        Some(Authority { host: self.host.single()?, port })
    }
}

impl FromStr for Site {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (host, ports) = match text.rsplit_once(':') {
            // A colon may also be part of an IPv6 address, in brackets or not.
            Some((host, port))
                if !port.contains(']') && (!host.contains(':') || host.contains([']', '/'])) =>
            {
                let number = port.parse().ok().filter(|n| *n != 0 && !port.starts_with('+'));
                let ports = if port == "*" { Some(Ports::All) } else { number.map(Ports::One) };
                let invalid = || Invalid::new("a port is a number from 1 to 65535, or `*`");
                (host, ports.ok_or_else(invalid)?)
            }
            _ => (text, Ports::Web),
        };
        Ok(Self { host: host.parse()?, ports })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> HostPattern {
        text.parse().unwrap()
    }

    #[test]
    fn each_form_matches_what_the_manual_says() {
        for (text, yes, no) in [
            ("Example.COM.", "example.com", "a.example.com"),
            ("*.example.com", "a.b.example.com", "example.com"),
            ("*.example.com", "a.example.com", "badexample.com"),
            ("**.example.com", "example.com", "example.com.evil.test"),
            ("API-*.example.com.", "api-1.example.com", "api-1.x.example.com"),
            ("*.s3-*.example.com", "a.b.s3-x.example.com", "s3-x.example.com"),
            ("a-*.bücher.example", "a-1.xn--bcher-kva.example", "a-1.bucher.example"),
            ("192.0.2.9/24", "192.0.2.200", "192.0.3.1"),
            ("::ffff:192.0.2.0/120", "192.0.2.200", "192.0.3.1"),
            ("[2001:db8::1]", "2001:db8::1", "2001:db8::2"),
        ] {
            assert!(pattern(text).matches(&yes.parse().unwrap()), "{text} {yes}");
            assert!(!pattern(text).matches(&no.parse().unwrap()), "{text} {no}");
        }
        assert_eq!(pattern("**.*.example.com"), pattern("*.example.com"));
        for text in ["", ".example.com", "a.**.com", "10.0.*.*", "ü*.example", "a b*.test", "a/8"]
        {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }

    #[test]
    fn names_that_anybody_can_register_are_noticed() {
        for text in
            ["*", "*.com", "**.co.uk", "*.github.io", "x.*.amazonaws.com", "acme*.com", "acme.*"]
        {
            assert!(pattern(text).is_publicly_registrable(), "{text}");
        }
        for text in ["*.example.com", "api-*.example.co.uk", "acme.github.io", "*.corp", "*.a.test"]
        {
            assert!(!pattern(text).is_publicly_registrable(), "{text}");
        }
    }
}
