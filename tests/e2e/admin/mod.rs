//! The admin API, the commands that call it, and monitoring.

mod api;
mod captures;
mod commands;
mod diagnosis;
mod events;
mod monitoring;
mod roles;
mod schemathesis;
mod tokens;
mod webhooks;

use crate::support::{Office, Postern, World};

async fn start(world: &World) -> (Office, Postern) {
    (Office::new(world).await, world.postern(Office::CONFIG).await)
}
