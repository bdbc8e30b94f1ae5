//! Postern: an egress proxy for sandboxes that run untrusted code.
//!
//! The folders are layers, listed here from the bottom up. Each uses only those before it.

pub mod domain;

pub mod framing;

pub mod policy;

pub mod meter;

pub mod budget;

pub mod credential;

pub mod resources;

pub mod scheduler;

pub mod files;

pub mod socket;

pub mod tls;

pub mod upstream;

pub mod store;

pub mod vault;

pub mod pricing;

pub mod webhook;

pub mod telemetry;

pub mod sandbox;

pub mod config;

pub mod session;

pub mod kubernetes;

pub mod exchange;

pub mod ingress;

pub mod admin;

pub mod server;

pub mod cli;
