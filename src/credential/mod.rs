//! Placeholders, their replacement in requests, and the scrubbing of responses.

pub mod access_token;
mod derive;
mod frames;
pub mod google;
pub mod identity_token;
mod issued;
pub mod scram;
mod scrub;
mod seal;
pub mod sigv4;
pub mod swap;

pub use derive::{TOKEN_PREFIX, TokenKey};
pub use frames::ScrubFrames;
pub use issued::{IssuedKey, IssuedValue};
pub use scrub::{ISSUED_WITHIN, MAX_ISSUED, MAX_ISSUED_BYTES, ScrubStream, Scrubber};
pub use seal::SealingKeys;
