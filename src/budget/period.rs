//! A pool's spend, by UTC day and month.

use std::time::Duration;

use jiff::tz::Offset;

use crate::domain::{Period, Time, Usd};

/// A clock that is set back by more than this was wrong, and not just a little fast.
const MAX_SKEW: Duration = Duration::from_secs(3600);

/// All three sums are kept, so that a pool whose period is changed knows what it has spent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spend {
    pub total: Usd,
    pub month: Usd,
    pub day: Usd,
    /// A moment in the day and month that the sums are for.
    pub as_of: Time,
}

impl Spend {
    pub fn within(self, period: Option<Period>, now: Time) -> Usd {
        match period {
            None => self.total,
            Some(Period::Month) => self.at(now).month,
            Some(Period::Day) => self.at(now).day,
        }
    }

    #[must_use]
    pub fn plus(self, cost: Usd, now: Time) -> Self {
        let Self { total, month, day, as_of } = self.at(now);
        Self { total: total + cost, month: month + cost, day: day + cost, as_of }
    }

    /// Whether a period has begun since the sums were last added to.
    pub fn is_of_past_period(self, period: Option<Period>, now: Time) -> bool {
        let marked = Self { month: Usd::MAX, day: Usd::MAX, ..self };
        period.is_some() && marked.within(period, now) == Usd::ZERO
    }

    /// Whether the sums were last added to by a clock that was far ahead.
    pub fn is_from_future(self, now: Time) -> bool {
        self.as_of > now + MAX_SKEW
    }

    /// A small step back is ignored, or a period would start twice. After a large one, the sums
    /// count for the present period, or no new one would start until the clock had caught up.
    #[must_use]
    pub fn at(self, now: Time) -> Self {
        if self.is_from_future(now) {
            return Self { as_of: now, ..self };
        }
        let now = now.max(self.as_of);
        let date = |time: Time| Offset::UTC.to_datetime(time.timestamp()).date();
        let (then, today) = (date(self.as_of), date(now));
        let same_month = then.first_of_month() == today.first_of_month();
        Self {
            total: self.total,
            month: if same_month { self.month } else { Usd::ZERO },
            day: if then == today { self.day } else { Usd::ZERO },
            as_of: now,
        }
    }
}
