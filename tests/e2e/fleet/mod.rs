//! Many nodes on PostgreSQL, and the faults that one node must survive.

mod cap;
mod control;
mod faults;
mod kubernetes;
mod records;
mod sharing;
mod upgrade;

use postern::domain::Usd;

use crate::support::Value;

/// `scripts/test-crashes` asks for a hundred.
fn crash_rounds() -> u32 {
    std::env::var("POSTERN_TEST_ROUNDS").map_or(4, |text| text.parse().unwrap())
}

fn cost(entries: &[Value]) -> Usd {
    entries.iter().map(|entry| entry["cost_usd"].as_str().unwrap().parse::<Usd>().unwrap()).sum()
}
