//! What sessions use, and what it costs.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{RequestId, Segment, Time, Usd};

/// The four counts do not overlap: `input` leaves out cached tokens, and `output` includes reasoning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        self.input = self.input.saturating_add(other.input);
        self.cache_read = self.cache_read.saturating_add(other.cache_read);
        self.cache_write = self.cache_write.saturating_add(other.cache_write);
        self.output = self.output.saturating_add(other.output);
    }
}

/// `requests` includes the refused ones. Bytes are those of bodies and tunnels, as the sandbox sees them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Traffic {
    pub requests: u64,
    pub refused: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.refused += other.refused;
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    #[serde(flatten)]
    pub traffic: Traffic,
    pub cost_usd: Usd,
    pub tokens: Tokens,
}

/// What one model call cost.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Charge {
    pub model: String,
    pub tokens: Tokens,
    pub cost_usd: Usd,
    /// The provider did not report all of the usage.
    pub estimated: bool,
    /// The counts and the prices behind `cost_usd`. Empty where no price is known.
    pub lines: Vec<ChargeLine>,
    /// The provider's id for a response that can be fetched again. Each is charged once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ChargeLine {
    pub model: String,
    /// Such as `input`, `cache_write_1h` or `web_search`.
    pub item: String,
    pub count: u64,
    /// The price of `per` units.
    pub price_usd: Usd,
    pub per: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LedgerEntry {
    pub time: Time,
    pub request_id: RequestId,
    pub session: Segment,
    pub profile: String,
    #[schema(required)]
    pub pool: Option<Segment>,
    pub service: String,
    pub operation: String,
    #[serde(flatten)]
    pub charge: Charge,
}
