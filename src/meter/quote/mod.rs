//! The worst case of a call: the most that it can cost, as it stands or with a lower output limit.

mod charge;
mod fit;

use std::sync::Arc;

use super::call::{FRAMING_TOKENS, IMAGE_TOKENS, ModelCall, Size};
use super::counts::{Counts, Item};
use super::dialect::{OtherModel, Output};
use super::history::Quirks;
use super::prices::{ASSUMED_OUTPUT, Card, LARGE_WINDOW, OPENROUTER, Prices, Source};
use super::traits::TRAITS;
use crate::domain::{Charge, Code, Dialect, GoogleProject, Refusal, Time, Usd};
pub use charge::Timing;
pub use fit::{Additions, Rewritten};

const MILLION: u64 = 1_000_000;
/// What one use of a provider's tool is taken to add to the prompt.
const TOOL_RESULT_TOKENS: u64 = 16_000;
/// A call is not lowered to fewer tokens of output than this.
const LEAST_OUTPUT: u64 = 256;
/// Agents work well with this, so a call is lowered to it rather than wait for other calls.
const AMPLE_OUTPUT: u64 = 32_000;
/// For estimates alone. The worst case takes every byte for a token.
pub(super) const BYTES_PER_TOKEN: u64 = 3;
/// The prices up to which a router may choose a host, in percent of the table's: when money is
/// short, and when it is not.
const ROUTED_PERCENT: (u64, u64) = (125, 400);
/// The same where the router chooses the model, in percent of its most expensive model's.
const AUTO_ROUTED_PERCENT: (u64, u64) = (5, 100);
/// In percent of the table's prices, which are those of Vertex AI's global endpoint.
const REGION_SURCHARGE: u64 = 10;

/// What a quote depends on beside the call.
#[derive(Clone)]
pub struct Basis {
    pub prices: Arc<Prices>,
    pub provider: Option<String>,
    /// The service has a provider's preset and a host of its own, whose models may be anybody's.
    pub is_other_host: bool,
    pub time: Time,
    /// The session has a budget or a pool.
    pub is_capped: bool,
    pub quirks: Quirks,
}

/// What a call can cost. It keeps nothing of the request's body.
pub struct Quote {
    basis: Basis,
    model: String,
    /// As asked for.
    tier: Option<String>,
    /// Vertex AI was asked to run it in one region.
    is_in_region: bool,
    /// The most that all but the output can cost.
    fixed: Usd,
    /// What a million more in the output limit can cost.
    output_rate: Usd,
    /// The output limit that applies if the call goes unchanged.
    own_limit: u64,
    /// The one that is held for.
    limit: u64,
    least_limit: u64,
    /// The highest limit that can be put in the request.
    highest_limit: u64,
    routing: Option<Routing>,
    choices: u64,
    /// The most tokens that the prompt can be.
    input: u64,
    likely_input: u64,
    /// What the provider's tools may add, for a call that ends before it has reported them.
    tool_input: u64,
    paid_searches: u64,
    always_searches: bool,
    only_searches: bool,
    has_other_models: bool,
    /// Bedrock's Invoke also reaches models that are billed by the image or the second.
    may_bill_by_item: bool,
    retrieves: bool,
    unknown: Option<Refusal>,
    has_unlisted_model: bool,
}

/// A router picks among hosts with prices of their own. It is told the most that is held for.
struct Routing {
    /// The table's prices of input and output, of the most expensive model that the call names.
    rates: (Usd, Usd),
    percent: u64,
    least_percent: u64,
}

impl Quote {
    pub fn new(basis: Basis, call: &ModelCall) -> Self {
        let settings = &call.settings;
        let mut quote = Self {
            basis,
            model: settings.model.clone().unwrap_or_default(),
            tier: settings.tier.clone(),
            is_in_region: settings.location.as_ref().is_some_and(|it| it != GoogleProject::GLOBAL),
            fixed: Usd::ZERO,
            output_rate: Usd::ZERO,
            own_limit: 0,
            limit: 0,
            least_limit: 0,
            highest_limit: 0,
            routing: None,
            choices: settings.more_choices.saturating_add(1),
            input: 0,
            likely_input: (call.body.len() as u64).div_ceil(BYTES_PER_TOKEN),
            tool_input: settings.tool_uses.saturating_mul(TOOL_RESULT_TOKENS),
            paid_searches: settings.paid_searches,
            always_searches: settings.always_searches,
            only_searches: call.dialect() == Dialect::OpenaiSearch,
            has_other_models: !settings.other_models.is_empty(),
            may_bill_by_item: call.dialect() == Dialect::BedrockInvoke
                && settings.limits.is_empty()
                && !settings.has_no_output,
            retrieves: settings.retrieves,
            unknown: settings.unmeterable.as_deref().map(unmeterable),
            has_unlisted_model: false,
        };
        if quote.only_searches {
            quote.fixed = quote.search_fees().cost_usd;
        } else if !call.body.is_empty() {
            quote.add_models(call);
        }
        quote
    }

    fn add_models(&mut self, call: &ModelCall) {
        let settings = &call.settings;
        let card = self.worst_card(&self.model.clone());
        self.set_limits(call, card.as_deref());
        if let Some(card) = card {
            let bound = call.input_bound(window(call, &card));
            self.input = call.size.map_or(bound, |size| bound.min(size.known + size.bounded));
            self.add(
                call,
                &card,
                self.input,
                (settings.tool_uses.saturating_add(1), 1),
                Output::Shared,
            );
            let likely = match call.size {
                Some(size) => size.known + size.bounded / BYTES_PER_TOKEN,
                None if call.is_open_ended() => bound,
                None => {
                    let added = settings.added_input + settings.earlier_input;
                    self.likely_input + added + call.content.images * IMAGE_TOKENS
                }
            };
            self.likely_input = likely.min(self.input);
        }
        for OtherModel { name, runs, output } in &settings.other_models {
            if let Some(card) = self.worst_card(name) {
                // What one model has measured does not hold for another's tokenizer.
                let input = call.input_bound(window(call, &card));
                self.add(call, &card, input, (*runs, *runs), *output);
            }
        }
    }

    /// A provider may ignore a request for a cheaper tier, so that does not lower the worst case.
    fn worst_card(&mut self, model: &str) -> Option<Arc<Card>> {
        let asked = self.tier.as_deref().filter(|tier| *tier != "auto");
        let tier = asked.or(self.basis.quirks.default_tier.as_deref()).filter(|it| *it != "flex");
        let card = self.card(&[model], tier);
        self.has_unlisted_model |= card.as_ref().is_none_or(|it| it.source == Source::Estimated);
        let name = match (&card, tier) {
            (None, _) => model.to_owned(),
            (Some(card), Some(tier)) if card.lacks_tier => format!("{model}@{tier}"),
            _ => return card,
        };
        self.unknown.get_or_insert_with(|| {
            let message = format!("the session has a budget, and no price is known for {name:?}");
            Refusal::new(Code::Unmetered, message).fix(format!(
                "add [price.{name:?}] to the config, with `input` and `output` in dollars per million tokens"
            ))
        });
        card
    }

    fn card(&self, names: &[&str], tier: Option<&str>) -> Option<Arc<Card>> {
        let card =
            self.basis.prices.card(self.basis.provider.as_deref(), names, tier, self.basis.time)?;
        let is_unfounded = card.source == Source::Estimated
            && (self.may_bill_by_item || (self.basis.is_other_host && !card.has_family()));
        let costs_more =
            self.is_in_region && !names.iter().any(|it| TRAITS.one_price_everywhere.is_of(it));
        (!is_unfounded).then(|| match costs_more {
            true => Arc::new(Card::clone(&card).with_surcharge(REGION_SURCHARGE)),
            false => card,
        })
    }

    fn is_from(&self, provider: &str) -> bool {
        self.basis.provider.as_deref() == Some(provider)
    }

    fn set_limits(&mut self, call: &ModelCall, card: Option<&Card>) {
        let settings = &call.settings;
        // Other hosts with Anthropic's format may read a limit of zero as none.
        let is_copy = call.dialect() == Dialect::AnthropicMessages && !self.is_from("anthropic");
        let ceiling = card.map_or(ASSUMED_OUTPUT, Card::output_ceiling);
        let accepted = card.and_then(|card| card.max_output.or(card.family_output));
        let accepted = self.basis.quirks.max_output.or(accepted).unwrap_or(ASSUMED_OUTPUT);
        (self.own_limit, self.highest_limit) = match settings.limits.iter().map(|it| it.1).max() {
            _ if settings.has_no_output && !is_copy => (0, 0),
            Some(asked) => (asked, asked),
            // To insist on the model's maximum would refuse every call under a small budget.
            None if settings.takes_no_limit => (ceiling, AMPLE_OUTPUT.min(ceiling)),
            None if settings.limit_path.is_none() => (ceiling, ceiling),
            None => (ceiling, accepted.min(ceiling)),
        };
        self.limit = self.own_limit;
        let minimum = LEAST_OUTPUT + settings.thinking.map_or(0, |thinking| thinking.minimum);
        let can_be_lowered = !settings.limits.is_empty() || settings.limit_path.is_some();
        self.least_limit = if can_be_lowered { minimum } else { u64::MAX }.min(self.highest_limit);
    }

    /// Adds one model's part to the worst case. It reads the prompt `passes` times.
    fn add(
        &mut self,
        call: &ModelCall,
        card: &Card,
        input: u64,
        (passes, outputs): (u64, u64),
        limit: Output,
    ) {
        let (settings, content) = (&call.settings, call.content);
        let all_input = input.saturating_mul(passes).saturating_add(self.tool_input);
        let rates = card.rates(all_input);
        let highest = |items: &[(Item, bool)]| {
            items.iter().filter(|it| it.1).map(|it| rates[it.0]).max().unwrap_or_default()
        };
        let input_rate = highest(&[
            (Item::Input, true),
            (Item::InputAudio, content.opaque > 0 || content.may_change),
            (Item::CacheWrite, content.writes_cache || settings.caches_automatically),
            (Item::CacheWriteLong, content.long_cache),
        ]);
        let output = [Item::Output, Item::OutputAudio, Item::OutputImage].map(|item| (item, true));
        self.fixed += input_rate.times(all_input, MILLION)
            + rates[Item::WebSearch].times(settings.paid_searches, Item::WebSearch.per());
        let rate = highest(&output).times(self.choices.saturating_mul(outputs), 1);
        match limit {
            Output::Shared => self.output_rate += rate,
            Output::Own(limit) => self.fixed += rate.times(limit, MILLION),
            Output::Unlimited => self.fixed += rate.times(card.output_ceiling(), MILLION),
        }
        if self.basis.is_capped && self.is_from(OPENROUTER) {
            let is_auto = card.source == Source::Estimated && !card.has_family();
            let (least_percent, percent) =
                if is_auto { AUTO_ROUTED_PERCENT } else { ROUTED_PERCENT };
            let rates = (Usd::ZERO, Usd::ZERO);
            let routing = self.routing.get_or_insert(Routing { rates, percent, least_percent });
            let (input, output) = (card.rates(0)[Item::Input], card.rates(0)[Item::Output]);
            routing.rates = (routing.rates.0.max(input), routing.rates.1.max(output));
        }
    }

    /// Why the worst case is not known. Under a budget, the call is then refused.
    pub fn unknown(&self) -> Option<&Refusal> {
        self.unknown.as_ref()
    }

    pub fn has_unlisted_model(&self) -> bool {
        self.has_unlisted_model
    }

    pub fn worst(&self) -> Usd {
        self.cost_at(self.limit)
    }

    /// The worst case at a limit that does not hinder an agent.
    pub fn reduced(&self) -> Usd {
        self.cost_at(AMPLE_OUTPUT.max(self.least_limit).min(self.limit))
    }

    /// The worst case of the call when it is lowered as far as is useful.
    pub fn minimum(&self) -> Usd {
        self.cost_at(self.least_limit)
    }

    fn cost_at(&self, limit: u64) -> Usd {
        (self.fixed + self.output_rate.times(limit, MILLION)).times(self.percent(), 100)
    }

    fn percent(&self) -> u64 {
        self.routing.as_ref().map_or(100, |routing| routing.percent)
    }

    /// The highest limit whose worst case is within `money`.
    fn limit_within(&self, money: Usd) -> u64 {
        let at_table_prices = money.nanos() as u128 * 100 / u128::from(self.percent());
        let for_output = at_table_prices.saturating_sub(self.fixed.nanos() as u128);
        let limit = for_output * u128::from(MILLION) / self.output_rate.nanos().max(1) as u128;
        u64::try_from(limit).unwrap_or(u64::MAX).min(self.highest_limit)
    }

    /// Gives up the margins that only plenty of money allows, unless the call fits in `free`.
    pub fn tighten(&mut self, free: Usd) {
        if self.worst() <= free {
            return;
        }
        self.limit = self.highest_limit;
        let at_table_prices = self.fixed + self.output_rate.times(self.limit, MILLION);
        if let Some(routing) = &mut self.routing {
            // Half is left for calls beside this one.
            let percent = free.times(50, at_table_prices.nanos().unsigned_abs()).nanos();
            routing.percent = percent.unsigned_abs().clamp(routing.least_percent, routing.percent);
        }
    }

    /// Whether a count could make the call go, or could raise its limit by more than a trifle.
    pub fn may_gain_from_count(&self, call: &mut ModelCall, free: Usd) -> bool {
        let size = call.size;
        let known = size.map_or(call.settings.earlier_input, |size| size.known);
        call.size = Some(Size { known, bounded: 0 });
        let mut at_best = Self::new(self.basis.clone(), call);
        call.size = size;
        at_best.tighten(free);
        let limit = at_best.limit_within(free).max(self.least_limit);
        let (now, then) = (self.cost_at(limit), at_best.cost_at(limit));
        // A count has a margin of its own.
        let is_loose = self.input > FRAMING_TOKENS * 4 + known + known / 20;
        is_loose && now > free && (self.minimum() > free || now > then + free.times(1, 50))
    }

    /// What the ledger says of the call if nothing more is ever learnt.
    pub fn if_lost(&self) -> Charge {
        let tokens = Counts::of(self.likely_input, 0, 0, 0).tokens();
        Charge { model: self.model.clone(), tokens, estimated: true, ..Charge::default() }
    }

    /// The most tokens that the call and its response can be together.
    pub fn most_tokens(&self) -> Option<u64> {
        let output = self.limit.saturating_add(self.tool_input);
        (self.input > 0).then(|| self.input.saturating_add(output))
    }
}

fn window(call: &ModelCall, card: &Card) -> u64 {
    let window = card.context_window.unwrap_or(LARGE_WINDOW);
    if call.settings.long_context { window.max(LARGE_WINDOW) } else { window }
}

fn unmeterable(what: &str) -> Refusal {
    let message = format!("the session has a budget, and the cost of {what} cannot be metered");
    Refusal::new(Code::Unmetered, message)
        .fix("make the call without it, or from a session with no budget and no pool")
}
