//! The firewall, `postern run` and `postern demo`.

mod agents;
mod bridge;
mod firewall;
mod harness;
mod helper;
mod hiding;
mod packets;
mod prices;
mod process;
mod run;
mod shares;
mod user;
mod wire;
