//! The prices of one model, in one service tier, at one time.

use serde::{Deserialize, Serialize};

use crate::domain::{ChargeLine, PriceOverride, Usd};
use crate::meter::counts::{Counts, Item, PerItem};

/// For a thousand searches, where the table has no fee.
pub const USUAL_WEB_SEARCH: Usd = Usd::from_nanos(10_000_000_000);
pub const USUAL_FILE_SEARCH: Usd = Usd::from_nanos(2_500_000_000);
/// Where neither a model's output limit nor its context window is known.
pub const ASSUMED_OUTPUT: u64 = 128_000;
/// Where a model's context window is not known.
pub const LARGE_WINDOW: u64 = 1 << 20;
/// The most long-context steps that are read from a table.
pub const MAX_STEPS: usize = 16;

pub type Rates = PerItem<Usd>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    /// Each holds for calls whose input is above its count. The first count is zero.
    pub steps: Vec<(u64, Rates)>,
    pub context_window: Option<u64>,
    pub max_output: Option<u64>,
    /// The output limit that most of its family have, for when its own is not known.
    pub family_output: Option<u64>,
    /// The tier costs extra and the table does not say how much, so these rates are too low.
    pub lacks_tier: bool,
    pub source: Source,
    /// The built-in table lists the model, and so bounds what a fetched one can say of it.
    pub is_built_in: bool,
    /// The entry that the prices are from, such as `claude-opus-5`, or a family: `claude-opus-*`.
    pub priced_as: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Config,
    Fetched,
    BuiltIn,
    /// No table lists the model, so each rate is the highest in its family.
    Estimated,
}

pub fn costs_extra(tier: &str) -> bool {
    !matches!(tier, "flex" | "scale")
}

impl Card {
    /// `rates` is asked about one size of input above each threshold.
    pub(super) fn stepped(
        thresholds: impl Iterator<Item = u64>,
        max_steps: usize,
        rates: impl Fn(u64) -> Rates,
    ) -> Self {
        let thresholds = std::collections::BTreeSet::from_iter(thresholds.chain([0]));
        let steps = thresholds.into_iter().map(|above| (above, rates(above.saturating_add(1))));
        let mut steps: Vec<_> = steps.take(max_steps).collect();
        steps.dedup_by_key(|(_, rates)| *rates);
        Self {
            steps,
            context_window: None,
            max_output: None,
            family_output: None,
            lacks_tier: false,
            source: Source::BuiltIn,
            is_built_in: false,
            priced_as: String::new(),
        }
    }

    pub(super) fn of_override(name: &str, price: &PriceOverride) -> Self {
        let rates = Item::ALL.map(|item| match item {
            Item::Input | Item::InputAudio => price.input,
            Item::CacheRead | Item::CacheReadAudio => price.cache_read.unwrap_or(price.input),
            Item::CacheWrite => price.cache_write.unwrap_or(price.input),
            // An hour's write costs 2 times the input where five minutes' costs 1.25 times.
            Item::CacheWriteLong => price.cache_write.map_or(price.input, |it| it.times(8, 5)),
            Item::Output | Item::OutputAudio | Item::OutputImage => price.output,
            Item::WebSearch => USUAL_WEB_SEARCH,
            Item::FileSearch => USUAL_FILE_SEARCH,
        });
        Self {
            context_window: price.context_window,
            max_output: price.max_output,
            source: Source::Config,
            priced_as: name.to_owned(),
            ..Self::stepped(std::iter::empty(), 1, |_| PerItem(rates))
        }
    }

    /// Each rate is what `choose` makes of this card's and the other's.
    pub(super) fn combined(&self, other: &Self, choose: impl Fn(Usd, Usd) -> Usd) -> Self {
        let thresholds = self.steps.iter().chain(&other.steps).map(|(above, _)| *above);
        let rates = |input| {
            let (own, others) = (self.rates(input), other.rates(input));
            PerItem(Item::ALL.map(|item| choose(own[item], others[item])))
        };
        // One table's steps must not push out the other's, against which they are checked.
        Self { steps: Self::stepped(thresholds, 2 * MAX_STEPS, rates).steps, ..self.clone() }
    }

    /// Fees for searches stay as they are.
    pub fn with_surcharge(mut self, percent: u64) -> Self {
        for (_, rates) in &mut self.steps {
            for item in Item::ALL.into_iter().filter(|item| item.is_tokens()) {
                rates[item] = rates[item].times(100 + percent, 100);
            }
        }
        self
    }

    /// False for an estimate from all of a provider's models, as none has a like name.
    pub fn has_family(&self) -> bool {
        self.priced_as != "*"
    }

    pub(super) fn is_free(&self) -> bool {
        self.rates(0)[Item::Input] + self.rates(0)[Item::Output] == Usd::ZERO
    }

    /// The most that the model can write when nothing limits it.
    pub fn output_ceiling(&self) -> u64 {
        self.max_output.or(self.context_window).unwrap_or(ASSUMED_OUTPUT)
    }

    pub fn rates(&self, input: u64) -> &Rates {
        let step = self.steps.iter().rposition(|(above, _)| input > *above).unwrap_or(0);
        &self.steps[step].1
    }

    pub fn lines(&self, model: &str, counts: &Counts) -> Vec<ChargeLine> {
        let rates = self.rates(counts.all_input());
        let line = |item: Item| ChargeLine {
            model: model.to_owned(),
            item: item.name().to_owned(),
            count: counts[item],
            price_usd: rates[item],
            per: item.per(),
        };
        Item::ALL.into_iter().filter(|item| counts[*item] > 0).map(line).collect()
    }
}
