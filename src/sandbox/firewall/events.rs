//! Learning from the kernel, as it happens, that someone else has changed one of the tables.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::sockopt::{RcvBuf, RcvBufForce};
use nix::sys::socket::{MsgFlags, SockProtocol, recv, setsockopt};

use super::InterfacePattern;
use crate::sandbox::netlink::{find_attribute, messages, subscribe};

/// The signature of `postern firewall`'s rules, which add to what is loaded.
pub const APPLIED: &str = "applied-by-postern";
/// The signature of the helper's, which replace it.
pub const RESTORED: &str = "restored-by-postern";

/// Holds the events of a transaction with some 50,000 rules.
const RECEIVE_BUFFER: usize = 32 << 20;
/// The length of `struct nfgenmsg`, which comes before the attributes.
const FAMILY_HEADER: usize = 4;
/// From linux/netfilter/nf_tables.h. Every kind of object names its table in attribute 1.
const NFTA_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;

/// Commands that leave nothing behind but an event, which shows whose transaction it is.
pub fn signature(interfaces: &InterfacePattern, name: &str) -> String {
    let table = interfaces.table();
    format!("add chain inet {table} {name}\ndelete chain inet {table} {name}\n")
}

pub struct Events {
    socket: OwnedFd,
    transaction: Transaction,
}

/// What has been read of the latest transaction.
#[derive(Default)]
struct Transaction {
    changed: BTreeSet<String>,
    deleted: BTreeSet<String>,
    is_applied: bool,
    is_restored: bool,
}

#[derive(Default)]
pub struct Changes {
    /// Whether any of Postern's tables has changed, by whomever.
    pub any: bool,
    /// The tables that someone else has changed.
    pub damaged: BTreeSet<String>,
    /// The kernel had more events than it could queue.
    pub are_incomplete: bool,
}

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let socket = subscribe(SockProtocol::NetlinkNetFilter, libc::NFNLGRP_NFTABLES as u32)?;
        setsockopt(&socket, RcvBufForce, &RECEIVE_BUFFER)
            .or_else(|_| setsockopt(&socket, RcvBuf, &RECEIVE_BUFFER))?;
        Ok(Self { socket, transaction: Transaction::default() })
    }

    /// Waits at most `millis` for the first event, and then takes those that are queued.
    pub fn wait(&mut self, millis: u16) -> io::Result<Changes> {
        match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], millis) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let (mut changes, mut datagram) = (Changes::default(), vec![0; 64 << 10]);
        // So that endless changes to other tables cannot put off a repair.
        while changes.damaged.is_empty() {
            match recv(self.socket.as_raw_fd(), &mut datagram, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => messages(&datagram[..length])
                    .for_each(|(kind, body)| self.transaction.read(kind, body, &mut changes)),
                Err(Errno::EAGAIN) => break,
                Err(Errno::ENOBUFS) => changes.are_incomplete = true,
                Err(error) => return Err(error.into()),
            }
        }
        if changes.are_incomplete {
            self.transaction = Transaction::default();
        }
        Ok(changes)
    }
}

impl Transaction {
    fn read(&mut self, kind: u16, body: &[u8], changes: &mut Changes) {
        let text = |attribute| {
            let value = find_attribute(body.get(FAMILY_HEADER..)?, attribute)?;
            str::from_utf8(value.strip_suffix(&[0])?).ok()
        };
        let kind = i32::from(kind & 0xff);
        if kind == libc::NFT_MSG_NEWGEN {
            let Self { changed, deleted, is_applied, is_restored } = std::mem::take(self);
            changes.any |= !changed.is_empty();
            if !is_restored {
                // A file may flush the ruleset and then load printed rules, which have no guests.
                changes.damaged.extend(if is_applied { deleted } else { changed });
            }
        } else if let Some(table) = text(NFTA_TABLE).filter(|name| name.starts_with("postern-")) {
            self.changed.insert(table.into());
            if kind == libc::NFT_MSG_DELTABLE {
                self.deleted.insert(table.into());
            } else if kind == libc::NFT_MSG_NEWCHAIN {
                self.is_applied |= text(NFTA_CHAIN_NAME) == Some(APPLIED);
                self.is_restored |= text(NFTA_CHAIN_NAME) == Some(RESTORED);
            }
        }
    }
}
