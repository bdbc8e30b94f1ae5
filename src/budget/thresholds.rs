//! Which shares of a budget have been reported as spent, so that each is reported once.

use crate::domain::Usd;

const PERCENTS: [u8; 3] = [50, 80, 100];
/// The bit of 100%.
const EXHAUSTED: u8 = 1 << 2;

/// One bit for each of 50, 80 and 100%.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Thresholds(pub u8);

impl Thresholds {
    fn reached(budget: Usd, spent: Usd) -> u8 {
        let is_reached = |percent: u8| {
            spent > Usd::ZERO
                && i128::from(spent.nanos()) * 100
                    >= i128::from(budget.nanos()) * i128::from(percent)
        };
        PERCENTS.iter().rev().fold(0, |bits, percent| bits << 1 | u8::from(is_reached(*percent)))
    }

    /// Forgets those that the spend has not reached under a raised budget.
    #[must_use]
    pub fn raised(self, budget: Usd, spent: Usd) -> Self {
        Self(self.0 & Self::reached(budget, spent))
    }

    /// Holds keep spend below the budget, so a call that is refused for lack of money counts as 100%.
    #[must_use]
    pub fn advanced(self, budget: Usd, spent: Usd, is_refused: bool) -> Self {
        let reached = Self::reached(budget, spent) | if is_refused { EXHAUSTED } else { 0 };
        // Spend that goes on to a lower threshold shows that only one large call did not fit.
        let kept = if reached & !self.0 == 0 { self.0 } else { self.0 & !EXHAUSTED };
        Self(kept | reached)
    }

    pub fn is_exhausted(self) -> bool {
        self.0 & EXHAUSTED != 0
    }

    /// The percentages that `earlier` lacks, in rising order.
    pub fn since(self, earlier: Self) -> impl Iterator<Item = u8> {
        let new = self.0 & !earlier.0;
        PERCENTS.into_iter().zip(0..).filter(move |(_, bit)| new >> bit & 1 == 1).map(|it| it.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_large_call_that_is_refused_does_not_hide_the_real_end() {
        let (budget, mut thresholds) = (Usd::from_nanos(100), Thresholds::default());
        let mut step = |spent, is_refused| {
            let earlier = thresholds;
            thresholds = earlier.advanced(budget, Usd::from_nanos(spent), is_refused);
            Vec::from_iter(thresholds.since(earlier))
        };
        assert_eq!(step(0, true), [100]);
        assert!(step(49, true).is_empty());
        assert_eq!(step(80, false), [50, 80]);
        assert_eq!(step(99, true), [100]);
        assert!(step(100, false).is_empty());
    }
}
