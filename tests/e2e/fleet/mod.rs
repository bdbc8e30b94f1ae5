//! Many nodes on PostgreSQL, and the faults that one node must survive.

mod cap;
mod faults;
mod records;
mod sharing;
mod upgrade;

use postern::domain::Usd;

use crate::support::Value;

fn cost(entries: &[Value]) -> Usd {
    entries.iter().map(|entry| entry["cost_usd"].as_str().unwrap().parse::<Usd>().unwrap()).sum()
}
