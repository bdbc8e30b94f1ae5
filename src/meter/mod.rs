//! What a model call may cost, and what it did cost.
//!
//! [`ModelCall`] reads a request, [`Quote`] bounds its cost and lowers it to fit a hold, and
//! [`UsageReader`] finds the usage in the response as that passes.

mod call;
mod content;
mod conversation;
mod counting;
mod counts;
mod dialect;
mod history;
mod json;
mod prices;
mod prompt;
mod quote;
mod response;
#[cfg(test)]
mod tests;
mod traits;

pub use call::{MAX_REQUEST, ModelCall, Size, tools_to_read};
pub use conversation::{Conversation, Part, TURNS_COMPARED};
pub use counting::Counting;
pub use counts::Item;
pub use history::{PromptHistory, Quirks, QuirksKey};
pub use prices::{Card, Fetched, Prices, Source, built_in_date};
pub use prompt::{Digest, Prompt};
pub use quote::{Additions, Basis, Quote, Rewritten, Timing};
pub use response::{EventKind, ReportedUsage, UsageFilter, UsageReader, event_stream_as_text};
