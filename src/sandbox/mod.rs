//! Confining a sandbox's network.

pub mod confine;
pub mod docker;
pub mod firewall;
mod netlink;
