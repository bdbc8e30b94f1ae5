//! Finds the boundaries in a byte stream that arrives in chunks of any size.

mod events;
pub mod http2;
pub mod websocket;

pub use events::{Event, Events, Framing};
