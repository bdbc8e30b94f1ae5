//! Holds and settlements: who may hold how much, and in what order.
//!
//! The store applies these decisions in a transaction, so every backend has the same logic.

mod claim;
mod period;
mod queue;
mod thresholds;

pub use claim::{Blocked, Claim, HoldDecision, QueuePosition, SharedBalance};
pub use period::Spend;
pub use queue::{Claimant, serve};
pub use thresholds::Thresholds;

use crate::domain::Usd;

/// The budget, settled spend and open holds of a session or a pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Balance {
    pub budget: Option<Usd>,
    pub spent: Usd,
    pub held: Usd,
}

impl Balance {
    /// The budget less settled spend, ignoring holds.
    pub fn left(self) -> Usd {
        self.budget.map_or(Usd::MAX, |budget| budget - self.spent)
    }

    /// What is neither spent nor held.
    pub fn free(self) -> Usd {
        self.budget.map_or(Usd::MAX, |_| self.left() - self.held)
    }
}

#[cfg(test)]
mod tests;
