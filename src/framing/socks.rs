//! The three messages of a SOCKS5 client (RFC 1928 and RFC 1929). None is longer than 513 bytes.

use std::net::IpAddr;

use crate::domain::{Authority, Host, Invalid};

pub const VERSION: u8 = 5;
pub const LOGIN_VERSION: u8 = 1;
pub const NO_LOGIN: u8 = 0;
pub const PASSWORD_LOGIN: u8 = 2;
pub const NO_METHOD: u8 = 0xff;

const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

/// A message and its length.
pub type Parsed<T> = Result<(T, usize), Unparsed>;

#[derive(Debug, PartialEq, Eq)]
pub enum Unparsed {
    Incomplete,
    Invalid(Reply, Invalid),
}

/// The response to a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reply {
    Succeeded = 0,
    Failure = 1,
    NotAllowed = 2,
    HostUnreachable = 4,
    CommandNotSupported = 7,
    AddressTypeNotSupported = 8,
}

impl Reply {
    /// Its bound address is all zeros, which tells the client nothing of Postern's network.
    pub fn bytes(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

/// The methods of login that the client offers.
pub fn greeting(bytes: &[u8]) -> Parsed<Vec<u8>> {
    parse(bytes, VERSION, |rest| Ok(counted(rest)?.to_vec()))
}

/// The user name and the password.
pub fn login(bytes: &[u8]) -> Parsed<[Vec<u8>; 2]> {
    parse(bytes, LOGIN_VERSION, |rest| Ok([counted(rest)?.to_vec(), counted(rest)?.to_vec()]))
}

/// Where the client wants to connect.
pub fn request(bytes: &[u8]) -> Parsed<Authority> {
    parse(bytes, VERSION, |rest| {
        let [command, _reserved, address_type] = fixed(rest)?;
        let host: Result<Host, Invalid> = match address_type {
            IPV4 => Ok(IpAddr::from(fixed::<4>(rest)?).into()),
            IPV6 => Ok(IpAddr::from(fixed::<16>(rest)?).into()),
            NAME => String::from_utf8_lossy(counted(rest)?).parse(),
            _ => return Err(invalid(Reply::AddressTypeNotSupported, "an unknown type of address")),
        };
        let port = u16::from_be_bytes(fixed(rest)?);
        match host {
            _ if command != CONNECT => {
                Err(invalid(Reply::CommandNotSupported, "a command other than CONNECT"))
            }
            _ if port == 0 => Err(invalid(Reply::Failure, "port 0")),
            Ok(host) => Ok(Authority { host, port }),
            Err(why) => Err(Unparsed::Invalid(Reply::Failure, why)),
        }
    })
}

fn parse<T>(
    bytes: &[u8],
    version: u8,
    fields: impl FnOnce(&mut &[u8]) -> Result<T, Unparsed>,
) -> Parsed<T> {
    let mut rest = bytes;
    if fixed(&mut rest)? != [version] {
        return Err(invalid(Reply::Failure, "the wrong version"));
    }
    Ok((fields(&mut rest)?, bytes.len() - rest.len()))
}

fn fixed<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], Unparsed> {
    let (field, after) = rest.split_first_chunk().ok_or(Unparsed::Incomplete)?;
    *rest = after;
    Ok(*field)
}

/// A field that starts with its length.
fn counted<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Unparsed> {
    let [length] = fixed(rest)?;
    rest.split_off(..usize::from(length)).ok_or(Unparsed::Incomplete)
}

fn invalid(reply: Reply, what: &str) -> Unparsed {
    Unparsed::Invalid(reply, Invalid(format!("the SOCKS5 message has {what}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_incomplete_until_its_last_byte_and_takes_no_more() {
        let mapped = [b"\x05\x01\0\x04", &[0; 10][..], b"\xff\xff\xc0\0\x02\x07\0\x50"].concat();
        for (bytes, target) in [
            (&b"\x05\x01\0\x03\x07A.Test.\x01\xbb"[..], "a.test:443"),
            (b"\x05\x01\0\x03\x03::1\0\x50", "[::1]:80"),
            (b"\x05\x01\0\x01\xc0\0\x02\x07\0\x50", "192.0.2.7:80"),
            (&mapped, "192.0.2.7:80"),
        ] {
            for cut in 0..bytes.len() {
                assert_eq!(request(&bytes[..cut]), Err(Unparsed::Incomplete));
            }
            let followed = [bytes, b"GET /"].concat();
            assert_eq!(request(&followed), Ok((target.parse().unwrap(), bytes.len())));
        }
    }

    #[test]
    fn a_bad_request_gets_the_reply_for_its_fault() {
        for (bytes, expected) in [
            (&b"\x04"[..], Reply::Failure),
            (b"\x05\x02\0\x01\0\0\0\0\0\x50", Reply::CommandNotSupported),
            (b"\x05\x03\0\x01\0\0\0\0\0\0", Reply::CommandNotSupported),
            (b"\x05\x01\0\x09", Reply::AddressTypeNotSupported),
            (b"\x05\x01\0\x03\0\0\x50", Reply::Failure),
            (b"\x05\x01\0\x03\x03a\0b\0\x50", Reply::Failure),
            (b"\x05\x01\0\x03\x03a\xffb\0\x50", Reply::Failure),
            (b"\x05\x01\0\x03\x05127.1\0\x50", Reply::Failure),
            (b"\x05\x01\0\x03\x01a\0\0", Reply::Failure),
        ] {
            let outcome = request(bytes);
            assert!(
                matches!(outcome, Err(Unparsed::Invalid(it, _)) if it == expected),
                "{bytes:?}"
            );
        }
    }
}
