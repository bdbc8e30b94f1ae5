//! Namespaces, origins and a running Postern. The harness drives the binary, not the library.
//!
//! ```text
//! sandbox ──veth, firewall──┐
//!                           ├── host: the test, Postern ──veth── internet: origins, the resolver
//! sandbox ──veth, firewall──┘
//! ```
//!
//! Each test has all of these to itself, with no route out, so fixed ports never clash.

mod body;
mod certificates;
mod client;
mod database;
mod dns;
mod events;
mod isolation;
mod namespace;
mod office;
mod origin;
mod postern;
mod process;
mod replay;
mod sandbox;
mod world;

use std::time::{Duration, Instant};

pub use body::{Body, BodySender, Reply, channel, full, request, respond};
pub use certificates::{Identity, TestCa};
pub use client::{Client, Connection, Io, Way};
pub use database::Database;
pub use dns::Resolver;
pub use isolation::{in_world, in_world_for};
pub use namespace::Namespace;
pub use office::Office;
pub use origin::{Origin, Seen, accept_websocket, echo, ok};
pub use postern::{Node, Postern, Session};
pub use process::{Output, Process, Run, tool};
pub use sandbox::Sandbox;
pub use serde_json::{Value, json};
pub use world::{Addresses, World};

/// The binary under test. Measurements name a release build, and the tests themselves need none.
pub const POSTERN: &str = match option_env!("POSTERN_BINARY") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_postern"),
};

/// How long anything that should happen may take on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Polls until `check` gives `true` or `Some`. `what` completes "gave up waiting for …".
pub async fn eventually<C: Check>(what: &str, mut check: impl AsyncFnMut() -> C) -> C::Value {
    let start = Instant::now();
    loop {
        if let Some(value) = check().await.passed() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        let pause = start.elapsed() / 10;
        tokio::time::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200))).await;
    }
}

/// Awaits `work`, and fails the test if it hangs.
pub async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TIMEOUT, work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub trait Check {
    type Value;

    fn passed(self) -> Option<Self::Value>;
}

impl Check for bool {
    type Value = ();

    fn passed(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Check for Option<T> {
    type Value = T;

    fn passed(self) -> Self {
        self
    }
}
