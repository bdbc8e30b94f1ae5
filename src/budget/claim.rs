//! The decision on one call's request for a hold.

use super::Balance;
use crate::domain::{Code, Refusal, Usd};

/// One call, and the money that it would draw on.
#[derive(Debug, Clone, Copy)]
pub struct Claim {
    /// The most that the call can cost as it stands.
    pub worst: Usd,
    /// Its worst case with the output limit lowered to one that is still enough for most responses.
    pub reduced: Usd,
    /// Its worst case at the lowest output limit that is still worth a call.
    pub minimum: Usd,
    /// Grant all of `worst` now or report `Short`, so that the caller can try a tighter bound.
    pub whole_only: bool,
    pub session: Balance,
    pub pool: Option<SharedBalance>,
}

#[derive(Debug, Clone, Copy)]
pub struct SharedBalance {
    pub balance: Balance,
    /// More than one active session draws on it.
    pub shared: bool,
}

/// A call's place in the queue of hold requests.
#[derive(Debug, Clone, Copy, Default)]
pub struct QueuePosition {
    /// Another session has a call queued for the same pool.
    pub has_rivals: bool,
    /// Such a call is ahead of this one, and is waiting for money in the pool.
    pub is_behind_rival: bool,
    /// Another call of its own session is behind it.
    pub has_follower: bool,
    /// The call may wait no longer.
    pub is_overdue: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HoldDecision {
    Admit(Usd),
    Wait(Blocked),
    /// A claim that is `whole_only` does not fit in what is free.
    Short {
        free: Usd,
    },
    Refuse(Refusal),
}

/// Whose holds are in the way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocked {
    Session,
    Pool,
}

impl Claim {
    pub fn decide(&self, position: QueuePosition) -> HoldDecision {
        if self.worst == Usd::ZERO {
            return HoldDecision::Admit(Usd::ZERO);
        }
        let minimum = self.minimum.clamp(Usd::from_nanos(1), self.worst);
        let pool = self.pool.map(|pool| pool.balance).unwrap_or_default();
        let share = self.share(position).map(|share| share.max(minimum));
        let session_free =
            self.session.free().min(share.map_or(Usd::MAX, |all| all - self.session.held));
        let free = session_free.min(pool.free());
        let is_next = position.is_overdue || !position.is_behind_rival;
        if self.worst <= free && is_next {
            return HoldDecision::Admit(self.worst);
        } else if self.whole_only {
            return HoldDecision::Short { free };
        } else if self.session.left() < minimum {
            return HoldDecision::Refuse(session_exhausted(self.session, minimum));
        } else if pool.left() < minimum {
            return HoldDecision::Refuse(pool_exhausted(pool, minimum));
        }

        // What it would get if no other call held anything.
        let unblocked =
            self.worst.min(self.session.left()).min(pool.left()).min(share.unwrap_or(Usd::MAX));
        let reduced = self.reduced.clamp(minimum, self.worst);
        if (free < unblocked || position.has_follower) && free >= reduced && is_next {
            // Grant a lowered call now, and leave up to half of what is free for the next call.
            HoldDecision::Admit(reduced.max(free.times(1, 2)))
        } else if free >= unblocked && is_next {
            HoldDecision::Admit(unblocked)
        } else if !position.is_overdue {
            // Open holds will be released, so wait for them and do not lower the output limit.
            HoldDecision::Wait(if session_free < unblocked {
                Blocked::Session
            } else {
                Blocked::Pool
            })
        } else if unblocked < self.worst && free >= minimum {
            HoldDecision::Admit(free)
        } else {
            HoldDecision::Refuse(busy())
        }
    }

    /// The most of a shared pool that this session may hold: half of what is left. A session's only
    /// call is exempt if it keeps nobody waiting.
    fn share(&self, position: QueuePosition) -> Option<Usd> {
        let pool = self.pool.filter(|pool| pool.shared)?.balance;
        let is_alone = pool.held == Usd::ZERO || self.worst <= pool.free();
        let exempt = self.session.held == Usd::ZERO && is_alone && !position.has_rivals;
        (!exempt).then(|| Usd::from_nanos(pool.left().nanos() / 2))
    }
}

fn session_exhausted(balance: Balance, minimum: Usd) -> Refusal {
    Refusal::new(Code::BudgetExhausted, shortfall("session", balance, minimum))
        .fix("raise the session's `budget_usd`, or start a new session")
}

fn pool_exhausted(balance: Balance, minimum: Usd) -> Refusal {
    Refusal::new(Code::PoolExhausted, shortfall("session's pool", balance, minimum))
        .fix("raise the pool's `budget_usd`, or wait for its next period if it has one")
}

fn shortfall(whose: &str, balance: Balance, minimum: Usd) -> String {
    format!(
        "the {whose} has ${} left of its ${} budget, and this call needs at least ${minimum}",
        balance.left(),
        balance.budget.unwrap_or(Usd::MAX),
    )
}

pub(super) fn busy() -> Refusal {
    Refusal::new(Code::BudgetBusy, "calls that are still running hold the rest of the budget")
        .fix("try again when they have finished, or ask for fewer output tokens")
}
