//! The CA and its leaves, and the TLS settings of every connection.

mod ca;
mod chain;
mod explain;
mod handshake;
mod java;
mod pem;
pub mod postgres;
mod signer;
mod state;
#[cfg(test)]
mod tests;
mod verify;

pub use ca::Ca;
pub use explain::{cause, explain, is_untrusted};
pub use handshake::{client_config, client_config_trusting, client_config_with, listener_config};
pub use java::java_trust_store;
pub use pem::private_key;
pub use state::{create_private_dir, write_private};
pub use verify::{MAX_MISSING_ISSUERS, MissingIssuer, Verifier, has_system_roots};
