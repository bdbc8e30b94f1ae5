//! What models cost. The first of these that has a model counts: the config's `[price]` tables, a
//! fetched table, the built-in table, and an estimate from the model's family.

mod card;
mod fetched;
mod names;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use quick_cache::sync::Cache;

use crate::domain::{PriceOverride, PriceSettings, Time, Usd};
use crate::meter::traits::TRAITS;
use card::costs_extra;
pub use card::{ASSUMED_OUTPUT, Card, LARGE_WINDOW, Source, USUAL_WEB_SEARCH};
pub use fetched::Fetched;
use table::PriceTable;

/// Prices change by date and, at some providers, by the half hour.
const PERIOD: Duration = Duration::from_secs(1800);
const CACHED_CARDS: usize = 4096;
/// Anthropic's inference in the United States alone, which adds this percentage to any other tier.
pub const US_ONLY: &str = "us";
const US_ONLY_SURCHARGE: u64 = 10;
pub const OPENROUTER: &str = "openrouter";

static BUILT_IN: LazyLock<PriceTable> = LazyLock::new(|| {
    PriceTable::parse(include_str!("built_in.json")).expect("the built-in table is valid")
});

pub struct Prices {
    overrides: HashMap<String, PriceOverride>,
    estimates_unknown: bool,
    fetched: Option<Arc<Fetched>>,
    cards: Cache<Lookup, Option<Arc<Card>>>,
    /// By family. A sandbox can invent any number of names in one.
    estimates: Cache<Lookup, Option<Card>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Lookup {
    provider: Option<String>,
    /// Those of one model, in lower case, the most exact first.
    names: Vec<String>,
    tier: Option<String>,
    time: DateTime,
}

/// The day on which the built-in table was made.
pub fn built_in_date() -> Time {
    let start = BUILT_IN.date.and_then(|date| Offset::UTC.to_timestamp(date.into()).ok());
    Time::from_millis(start.map_or(0, |start| start.as_millisecond()))
}

fn utc(time: Time) -> DateTime {
    Offset::UTC.to_datetime(time.timestamp())
}

impl Prices {
    pub fn new(settings: &PriceSettings, fetched: Option<Arc<Fetched>>) -> Self {
        let overrides = settings.overrides.iter();
        Self {
            overrides: overrides.map(|(name, it)| (name.to_lowercase(), it.clone())).collect(),
            estimates_unknown: settings.estimates_unknown,
            fetched,
            cards: Cache::new(CACHED_CARDS),
            estimates: Cache::new(CACHED_CARDS),
        }
    }

    pub fn fetched(&self) -> Option<&Arc<Fetched>> {
        self.fetched.as_ref()
    }

    pub fn built_in_models() -> usize {
        BUILT_IN.len()
    }

    /// The provider that a service names, or else the one that makes `model`.
    pub fn provider(&self, named: Option<&str>, model: &str) -> Option<&str> {
        let model = model.to_lowercase();
        self.tables().find_map(|table| table.provider(named, &model)).map(|it| it.id.as_str())
    }

    /// `names` are those of one model, the most exact first. `tier` may be several, joined by `+`.
    pub fn card(
        &self,
        provider: Option<&str>,
        names: &[&str],
        tier: Option<&str>,
        time: Time,
    ) -> Option<Arc<Card>> {
        let is_standard =
            |tier: &str| matches!(tier, "auto" | "default" | "standard" | "on_demand");
        let start = time.millis() - time.millis() % PERIOD.as_millis() as i64;
        let lookup = Lookup {
            provider: provider.map(Into::into),
            names: names.iter().map(|name| name.to_lowercase()).collect(),
            tier: tier.filter(|tier| !is_standard(tier)).map(str::to_lowercase),
            time: utc(Time::from_millis(start)),
        };
        self.cards.get(&lookup).unwrap_or_else(|| {
            let card = self.look_up(&lookup).map(|card| Arc::new(self.with_limits(card, &lookup)));
            self.cards.insert(lookup, card.clone());
            card
        })
    }

    fn look_up(&self, lookup: &Lookup) -> Option<Card> {
        let tier = lookup.tier.as_deref();
        if let Some(card) = tier.and_then(|tier| self.overridden(lookup, &format!("@{tier}"))) {
            return Some(card);
        }
        if let Some(tier) = tier.filter(|tier| tier.split('+').any(|part| part == US_ONLY)) {
            let rest = Vec::from_iter(tier.split('+').filter(|part| *part != US_ONLY)).join("+");
            let tier = Some(rest).filter(|rest| !rest.is_empty());
            let card = self.look_up(&Lookup { tier, ..lookup.clone() })?;
            return Some(card.with_surcharge(US_ONLY_SURCHARGE));
        }
        match self.overridden(lookup, "") {
            Some(card) => Some(Card { lacks_tier: tier.is_some_and(costs_extra), ..card }),
            None => self.listed(lookup).or_else(|| self.estimated(lookup)),
        }
    }

    fn overridden(&self, lookup: &Lookup, suffix: &str) -> Option<Card> {
        let mut names = lookup.names.iter().map(|name| format!("{name}{suffix}"));
        let card = names.find_map(|it| Some(Card::of_override(&it, self.overrides.get(&it)?)))?;
        let Some(listed) = self.listed(lookup) else { return Some(card) };
        let context_window = card.context_window.or(listed.context_window);
        Some(Card { context_window, is_built_in: listed.is_built_in, ..card })
    }

    fn listed(&self, lookup: &Lookup) -> Option<Card> {
        let spellings = |name: &String| {
            // OpenRouter's `:nitro` and the like choose among the hosts of one model.
            let is_routed = lookup.provider.as_deref() == Some(OPENROUTER);
            let plain = name.split_once(':').filter(|_| is_routed).map(|it| it.0.to_owned());
            // Vertex AI writes a version after `@`.
            let is_googles = lookup.provider.as_deref() == Some("google");
            let plain = plain.or(name.split_once('@').filter(|_| is_googles).map(|it| it.0.into()));
            [Some(name.clone()), names::with_dashed_date(name), plain].into_iter().flatten()
        };
        lookup.names.iter().flat_map(spellings).find_map(|name| {
            let card_in = |table: &PriceTable| {
                let provider = table.provider(lookup.provider.as_deref(), &name)?;
                let (model, is_own) = table.models_of(provider).find(|it| it.0.matches(&name))?;
                model.card(lookup.tier.as_deref(), is_own, lookup.time)
            };
            let fetched = self.fetched.as_ref().and_then(|fetched| card_in(&fetched.table));
            let built_in = card_in(&BUILT_IN).map(|card| Card { is_built_in: true, ..card });
            let card = match (fetched, built_in) {
                (Some(new), Some(old)) if !new.lacks_tier || old.lacks_tier => {
                    fetched::checked(&new, &old)
                }
                (_, Some(old)) => return Some(old),
                // A new model with no prices is more likely a mistake than free.
                (new, None) => new.filter(|it| !it.is_free() || name.ends_with(":free"))?,
            };
            Some(Card { source: Source::Fetched, ..card })
        })
    }

    /// The highest of each price among the current models that are most like this one by name.
    fn estimated(&self, lookup: &Lookup) -> Option<Card> {
        let id = lookup.provider.as_deref().filter(|_| self.estimates_unknown)?;
        let models = self.tables().filter_map(|it| Some(it.models_of(it.provider(Some(id), "")?)));
        let current = models.flatten().filter(|(model, _)| model.deprecated != Some(true));
        let name = lookup.names.first()?;
        // Embeddings cost a hundredth of what other models do.
        let embeds = TRAITS.embeds.is_of(name);
        let alike = current.filter(|(model, _)| !embeds || TRAITS.embeds.is_of(&model.id));
        let (words, members) = names::closest(name, alike.map(|it| (it.0.id.as_str(), it)));
        let family = Vec::from_iter(words.into_iter().chain(["*"])).join("-");
        let key = Lookup { names: vec![family.clone(), embeds.to_string()], ..lookup.clone() };
        let estimate = || {
            let tier = lookup.tier.as_deref();
            let cards = members.iter().filter_map(|(it, own)| it.card(tier, *own, lookup.time));
            let card = cards.reduce(|a, b| Card {
                context_window: a.context_window.max(b.context_window),
                lacks_tier: a.lacks_tier && b.lacks_tier,
                ..a.combined(&b, Usd::max)
            });
            let card = card.filter(|card| !card.is_free());
            Ok::<_, ()>(card.map(|card| Card {
                source: Source::Estimated,
                priced_as: family,
                ..card
            }))
        };
        self.estimates.get_or_insert_with(&key, estimate).ok()?
    }

    fn with_limits(&self, card: Card, lookup: &Lookup) -> Card {
        let assumed = if card.is_built_in { ASSUMED_OUTPUT } else { 1 };
        let listed = |name: &String| {
            let in_table = |table: &PriceTable| table.max_output.get(names::bare(name)).copied();
            let fetched = self.fetched.as_ref().and_then(|fetched| in_table(&fetched.table));
            fetched::checked_limit(fetched, in_table(&BUILT_IN), assumed)
        };
        let max_output = card
            .max_output
            .or_else(|| lookup.names.iter().chain([&card.priced_as]).find_map(listed));
        let family_output =
            lookup.names.first().filter(|_| max_output.is_none()).and_then(|name| {
                let fetched = self.fetched.iter().flat_map(|fetched| &fetched.table.max_output);
                let limits = (fetched.filter(|(name, it)| listed(name) == Some(**it)))
                    .chain(&BUILT_IN.max_output);
                let (words, limits) = names::closest(name, limits.map(|(name, it)| (&**name, *it)));
                let mut counts = BTreeMap::<u64, usize>::new();
                limits.into_iter().for_each(|limit| *counts.entry(limit).or_default() += 1);
                let commonest = counts.into_iter().max_by_key(|(_, count)| *count);
                commonest.filter(|_| !words.is_empty()).map(|(limit, _)| limit)
            });
        Card { max_output, family_output, ..card }
    }

    fn tables(&self) -> impl Iterator<Item = &PriceTable> {
        self.fetched.iter().map(|fetched| &fetched.table).chain([&*BUILT_IN])
    }
}
