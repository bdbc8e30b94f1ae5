use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::domain::{Code, Period, Segment, Time};

fn usd(nanos: i64) -> Usd {
    Usd::from_nanos(nanos)
}

fn balance(budget: i64, spent: i64, held: i64) -> Balance {
    Balance { budget: Some(usd(budget)), spent: usd(spent), held: usd(held) }
}

fn code(decision: HoldDecision) -> Option<Code> {
    let HoldDecision::Refuse(refusal) = decision else { return None };
    Some(refusal.code)
}

const OVERDUE: QueuePosition = QueuePosition {
    has_rivals: false,
    is_behind_rival: false,
    has_follower: false,
    is_overdue: true,
};

fn claim(worst: i64, reduced: i64, minimum: i64, session: Balance) -> Claim {
    let [worst, reduced, minimum] = [worst, reduced, minimum].map(usd);
    Claim { worst, reduced, minimum, whole_only: false, session, pool: None }
}

#[test]
fn a_call_goes_with_an_ample_limit_rather_than_wait() {
    let (now, has_follower) = (
        QueuePosition::default(),
        QueuePosition { has_follower: true, ..QueuePosition::default() },
    );
    let decision =
        |worst, held, position| claim(worst, 15, 1, balance(100, 0, held)).decide(position);
    assert_eq!(decision(60, 0, has_follower), HoldDecision::Admit(usd(60)));
    assert_eq!(decision(60, 60, now), HoldDecision::Admit(usd(20)));
    assert_eq!(decision(60, 80, now), HoldDecision::Admit(usd(15)));
    assert_eq!(decision(60, 95, now), HoldDecision::Wait(Blocked::Session));
    assert_eq!(decision(200, 0, now), HoldDecision::Admit(usd(100)));
    assert_eq!(decision(200, 0, has_follower), HoldDecision::Admit(usd(50)));
    let whole = Claim { whole_only: true, ..claim(60, 15, 1, balance(100, 10, 50)) };
    assert_eq!(whole.decide(now), HoldDecision::Short { free: usd(40) });
}

#[test]
fn only_settled_spend_lowers_or_exhausts_a_call() {
    let claim = |session| claim(50, 50, 10, session);
    let now = QueuePosition::default();
    assert_eq!(claim(balance(100, 0, 50)).decide(now), HoldDecision::Admit(usd(50)));
    assert_eq!(claim(balance(100, 0, 51)).decide(now), HoldDecision::Wait(Blocked::Session));
    assert_eq!(code(claim(balance(100, 0, 51)).decide(OVERDUE)), Some(Code::BudgetBusy));
    assert_eq!(claim(balance(100, 70, 0)).decide(now), HoldDecision::Admit(usd(30)));
    assert_eq!(claim(balance(100, 70, 5)).decide(OVERDUE), HoldDecision::Admit(usd(25)));
    assert_eq!(code(claim(balance(100, 91, 0)).decide(now)), Some(Code::BudgetExhausted));
    assert_eq!(claim(Balance::default()).decide(now), HoldDecision::Admit(usd(50)));
}

#[test]
fn one_session_cannot_hold_the_whole_of_a_contended_pool() {
    let claim = |shared| Claim {
        pool: Some(SharedBalance { balance: balance(100, 0, 0), shared }),
        ..claim(500, 500, 1, Balance::default())
    };
    assert_eq!(claim(false).decide(QueuePosition::default()), HoldDecision::Admit(usd(100)));
    assert_eq!(claim(true).decide(QueuePosition::default()), HoldDecision::Admit(usd(100)));
    let contended = QueuePosition { has_rivals: true, ..QueuePosition::default() };
    assert_eq!(claim(true).decide(contended), HoldDecision::Admit(usd(50)));
}

#[test]
fn sessions_are_served_round_robin_and_none_overtakes_a_call_that_waits_for_the_pool() {
    let [a, b, pool] = ["a", "b", "p"].map(|name| name.parse::<Segment>().unwrap());
    let claimants =
        [&a, &a, &a, &b].map(|session| Claimant { session, pool: Some(&pool), overdue: false });
    let mut order = Vec::new();
    serve(&claimants, |index, position| {
        order.push((index, position.is_behind_rival));
        if index == 3 { HoldDecision::Wait(Blocked::Pool) } else { HoldDecision::Admit(usd(1)) }
    });
    assert_eq!(order, [(0, false), (3, false), (1, true), (2, true)]);
}

#[test]
fn a_period_starts_again_at_midnight_in_utc_and_never_twice() {
    let at = |text: &str| format!("{text}Z").parse::<Time>().unwrap();
    let spend = Spend::default().plus(usd(1), at("2027-01-30T12:00:00"));
    let spend = spend.plus(usd(2), at("2027-01-31T00:00:00"));
    let spend = spend.plus(usd(4), at("2027-01-30T23:59:59"));
    let sums =
        |now| [Some(Period::Day), Some(Period::Month), None].map(|it| spend.within(it, at(now)));
    assert_eq!(sums("2027-01-31T23:59:59"), [6, 7, 7].map(usd));
    assert_eq!(sums("2027-02-01T00:00:00"), [0, 0, 7].map(usd));
}

#[derive(Debug, Clone)]
enum Event {
    Request { session: usize, worst: i64, minimum: i64 },
    Settle { which: usize, percent: u64 },
    TimeUp,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        4 => (0..3_usize, 0..400_i64, 0..60_i64)
            .prop_map(|(session, worst, minimum)| Event::Request { session, worst, minimum }),
        4 => (any::<usize>(), prop_oneof![0..=100_u64, Just(100)])
            .prop_map(|(which, percent)| Event::Settle { which, percent }),
        1 => Just(Event::TimeUp),
    ]
}

/// Three sessions in one pool.
struct Model {
    sessions: [Balance; 3],
    pool: Balance,
    waiters: Vec<(usize, Usd, Usd)>,
    holds: Vec<(usize, Usd)>,
}

impl Model {
    fn apply(&mut self, event: &Event) {
        match *event {
            Event::Request { session, worst, minimum } => {
                self.waiters.push((session, usd(worst), usd(minimum)))
            }
            Event::Settle { which, percent } if !self.holds.is_empty() => {
                let (session, amount) = self.holds.swap_remove(which % self.holds.len());
                for balance in [&mut self.sessions[session], &mut self.pool] {
                    balance.held = balance.held - amount;
                    balance.spent += amount.times(percent, 100);
                }
            }
            _ => {}
        }
        self.serve(matches!(event, Event::TimeUp));
    }

    fn serve(&mut self, overdue: bool) {
        let names = ["a", "b", "c", "pool"].map(|name| name.parse::<Segment>().unwrap());
        let waiters = std::mem::take(&mut self.waiters);
        let claimant = |call: &(usize, _, _)| Claimant {
            session: &names[call.0],
            pool: names.last(),
            overdue,
        };
        let decisions = serve(&Vec::from_iter(waiters.iter().map(claimant)), |index, position| {
            let (session, worst, minimum) = waiters[index];
            let pool = Some(SharedBalance { balance: self.pool, shared: true });
            let (reduced, session_free) = (worst.times(1, 4), self.sessions[session]);
            let decision =
                Claim { worst, reduced, minimum, whole_only: false, session: session_free, pool }
                    .decide(position);
            if let HoldDecision::Admit(amount) = decision {
                assert!((minimum.min(worst)..=worst).contains(&amount));
                self.sessions[session].held += amount;
                self.pool.held += amount;
                self.holds.push((session, amount));
            }
            decision
        });
        assert_eq!(decisions.len(), waiters.len());
        let waiting =
            decisions.iter().filter(|(_, decision)| matches!(decision, HoldDecision::Wait(_)));
        self.waiters = waiting.map(|(index, _)| waiters[*index]).collect();
        assert!(self.waiters.is_empty() || !overdue);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn no_order_of_holds_and_settlements_passes_a_cap(
        budgets in [0..800_i64, 0..800_i64, 0..800_i64],
        pool in 0..1500_i64,
        events in prop::collection::vec(event(), 0..80),
    ) {
        let (sessions, pool) = (budgets.map(|budget| balance(budget, 0, 0)), balance(pool, 0, 0));
        let mut balance_keys = Model { sessions, pool, waiters: Vec::new(), holds: Vec::new() };
        for event in &events {
            balance_keys.apply(event);
            for balance in balance_keys.sessions.iter().chain([&balance_keys.pool]) {
                prop_assert!(Some(balance.spent + balance.held) <= balance.budget);
            }
            prop_assert!(balance_keys.waiters.is_empty() || !balance_keys.holds.is_empty(), "waiting for nothing");
        }
    }
}
