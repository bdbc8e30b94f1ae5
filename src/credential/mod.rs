//! Placeholders, their replacement in requests, and the scrubbing of responses.

mod derive;
mod frames;
pub mod identity_token;
mod scrub;
mod seal;
pub mod sigv4;
pub mod swap;

pub use derive::{TOKEN_PREFIX, TokenKey};
pub use frames::ScrubFrames;
pub use scrub::{ScrubStream, Scrubber};
pub use seal::SealingKeys;
