//! Just enough netlink to do without the `ip` and `nft` programs.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send,
    socket,
};

const HEADER: usize = 16;
const NESTED: u16 = 0x8000;

/// The flags that create an object and request an acknowledgement.
pub const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_APPEND;

pub fn message(kind: u16, flags: i32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
    [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &body].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len() as u16).to_ne_bytes();
    let mut attribute = [&length, &kind.to_ne_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &attributes.concat())
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

/// nftables takes its numbers in network byte order.
pub fn big_endian(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

/// Sends the messages in one datagram, and returns the first error among the responses.
pub fn request(protocol: SockProtocol, messages: &[Vec<u8>]) -> io::Result<()> {
    let socket = sent(protocol, &messages.concat())?;
    let mut response = [0; HEADER + 4];
    while recv(socket.as_raw_fd(), &mut response, MsgFlags::MSG_DONTWAIT).is_ok() {
        let [.., a, b, c, d] = response;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => {}
            error => return Err(io::Error::from_raw_os_error(-error)),
        }
    }
    Ok(())
}

/// The body of the response to one message, if it is of the `expected` kind.
pub fn query(protocol: SockProtocol, message: &[u8], expected: u16) -> Option<Vec<u8>> {
    let (socket, mut response) = (sent(protocol, message).ok()?, [0; 1024]);
    let length = recv(socket.as_raw_fd(), &mut response, MsgFlags::MSG_DONTWAIT).ok()?;
    let (kind, body) = messages(&response[..length]).next()?;
    (kind == expected).then(|| body.to_vec())
}

/// The bodies of all the responses to a message with `NLM_F_DUMP`.
pub fn dump(protocol: SockProtocol, message: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let (socket, mut datagram, mut all) = (sent(protocol, message)?, vec![0; 64 << 10], Vec::new());
    loop {
        let length = recv(socket.as_raw_fd(), &mut datagram, MsgFlags::MSG_DONTWAIT)?;
        for (kind, body) in messages(&datagram[..length]) {
            match i32::from(kind) {
                libc::NLMSG_DONE => return Ok(all),
                libc::NLMSG_ERROR => return Err(io::Error::other("the kernel refused a listing")),
                _ => all.push(body.to_vec()),
            }
        }
    }
}

/// A socket that gets the notices of one multicast group.
pub fn subscribe(protocol: SockProtocol, group: u32) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, 1 << (group - 1)))?;
    Ok(socket)
}

/// The kernel has queued its responses by the time that this returns.
fn sent(protocol: SockProtocol, datagram: &[u8]) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    send(socket.as_raw_fd(), datagram, MsgFlags::empty())?;
    Ok(socket)
}

/// The kind and the body of each message in a datagram.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d, e, f] = *datagram.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = datagram.get(HEADER..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([e, f]), body))
    })
}

pub fn find_attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
