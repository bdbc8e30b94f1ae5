//! The firewall, `postern run` and `postern demo`.

mod agents;
mod asking;
mod bridge;
mod clouds;
mod commands;
mod files;
mod firewall;
mod git;
mod guard;
mod harness;
mod helper;
mod hiding;
mod packets;
mod ports;
mod prices;
mod process;
mod run;
mod sessions;
mod settings;
mod setup;
mod shares;
pub mod user;
mod ways_out;
mod wire;
