//! What the operator names. All of it goes into a ruleset, so only plain characters pass.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::domain::{Invalid, serde_as_text};

const MAX_NAME: usize = 15;

// So that what the helper reads from its file is checked like an argument.
serde_as_text!(Interface);
serde_as_text!(InterfacePattern);
serde_as_text!(Guest);

/// The name of one network interface.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Interface(String);

impl FromStr for Interface {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        if !plain || !(1..=MAX_NAME).contains(&text.len()) {
            return Err(Invalid::new("an interface's name is 1 to 15 letters, digits and `-_.`"));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One interface, or all whose names start alike.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterfacePattern {
    stem: Interface,
    is_prefix: bool,
}

impl InterfacePattern {
    pub fn matches(&self, Interface(name): &Interface) -> bool {
        if self.is_prefix { name.starts_with(&self.stem.0) } else { *name == self.stem.0 }
    }

    /// Each pattern has tables of its own, so that loading one leaves the others in force.
    pub fn table(&self) -> String {
        format!("postern-{}{}", self.stem, if self.is_prefix { "/all" } else { "" })
    }
}

impl From<Interface> for InterfacePattern {
    fn from(stem: Interface) -> Self {
        Self { stem, is_prefix: false }
    }
}

impl FromStr for InterfacePattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let stem = text.strip_suffix('*').unwrap_or(text);
        if text == "*" || stem.contains(['*', '?', '[']) {
            return Err(Invalid::new("write a name, or the start of names and `*`, as in 'tap*'"));
        }
        let pattern = Self { stem: stem.parse()?, is_prefix: stem != text };
        if pattern.matches(&Interface("lo".into())) {
            return Err(Invalid::new("that covers loopback, which the host itself needs"));
        }
        Ok(pattern)
    }
}

impl fmt::Display for InterfacePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.stem, if self.is_prefix { "*" } else { "" })
    }
}

/// A port of a bridge, and the only addresses that may send from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Guest {
    pub port: Interface,
    pub(super) mac: String,
    pub addresses: Vec<IpAddr>,
}

impl FromStr for Guest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts: Vec<&str> = text.split(',').map(str::trim).collect();
        let [port, mac, addresses @ ..] = &parts[..] else { return Err(guest_form()) };
        let is_octet = |part: &str| part.len() == 2 && part.bytes().all(|b| b.is_ascii_hexdigit());
        if addresses.is_empty() || mac.split(':').count() != 6 || !mac.split(':').all(is_octet) {
            return Err(guest_form());
        }
        let address = |text: &&str| match text.parse::<IpAddr>() {
            Ok(address) => Ok(address.to_canonical()),
            Err(_) => Err(Invalid(format!("{text:?} is not an IP address"))),
        };
        Ok(Self {
            port: port.parse()?,
            mac: mac.to_ascii_lowercase(),
            addresses: addresses.iter().map(address).collect::<Result<_, _>>()?,
        })
    }
}

impl fmt::Display for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.port, self.mac)?;
        self.addresses.iter().try_for_each(|address| write!(f, ",{address}"))
    }
}

fn guest_form() -> Invalid {
    Invalid::new("write a port, a MAC and addresses, as in tap0,02:00:00:00:00:07,10.200.0.7")
}

#[cfg(test)]
mod tests {
    use serde::Serialize;
    use serde::de::DeserializeOwned;

    use super::*;

    #[test]
    fn nothing_but_a_name_reaches_the_ruleset() {
        for text in ["", "*", "l*", "lo", "t*p", "tap\" accept", "tap\n", "sixteen-letters-"] {
            assert!(text.parse::<InterfacePattern>().is_err(), "{text:?}");
        }
        for text in ["tap0", "tap0,02:00:00:00:00:07", "tap0,02:00:00:00:00:+7,10.0.0.7"] {
            assert!(text.parse::<Guest>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_saved_name_is_checked_like_a_typed_one() {
        fn assert_checked<T: FromStr<Err = Invalid> + Serialize + DeserializeOwned>(
            text: &str,
            part: &str,
        ) {
            let saved = serde_json::to_string(&text.parse::<T>().unwrap()).unwrap();
            let read: T = serde_json::from_str(&saved).unwrap();
            assert_eq!(serde_json::to_string(&read).unwrap(), saved);
            let edited = saved.replace(part, &format!("{part}; flush ruleset"));
            assert!(serde_json::from_str::<T>(&edited).is_err(), "{edited}");
        }
        assert_checked::<Interface>("br0", "br0");
        assert_checked::<InterfacePattern>("tap*", "tap");
        assert_checked::<Guest>("tap0,02:00:00:00:00:07,10.0.0.7,fd00::7", ":07");
    }

    #[test]
    fn a_name_and_a_prefix_have_different_tables() {
        let [name, prefix] = ["tap", "tap*"].map(|text| text.parse::<InterfacePattern>().unwrap());
        assert_ne!(name.table(), prefix.table());
        let tap0 = "tap0".parse().unwrap();
        assert!(prefix.matches(&tap0) && !name.matches(&tap0));
    }
}
