//! Finds the boundaries in a byte stream that arrives in chunks of any size.

pub mod challenge;
pub mod chunked;
mod events;
pub mod head;
pub mod http2;
pub mod postgres;
pub mod socks;
pub mod target;
pub mod websocket;

pub use events::{Event, Events, Framing};
