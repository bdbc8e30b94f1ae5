//! A price table in the format of genai-prices, and the lookup of a model in it.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use fancy_regex::{Regex, RegexBuilder};
use jiff::civil::{Date, DateTime, Time as TimeOfDay};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::card::{Card, MAX_STEPS, Rates, USUAL_FILE_SEARCH, USUAL_WEB_SEARCH, costs_extra};
use crate::domain::{Invalid, Usd};
use crate::meter::counts::{Item, PerItem};

/// A sandbox chooses the names that a table's patterns are run on.
const MAX_BACKTRACKS: usize = 10_000;
const MAX_PATTERN_MEMORY: usize = 1 << 20;

#[derive(Deserialize)]
pub struct PriceTable {
    pub(super) providers: Vec<Provider>,
    /// The most tokens in one response, by model name. The genai-prices feed has none.
    #[serde(default)]
    pub(super) max_output: HashMap<String, u64>,
    /// Of the built-in table alone.
    pub(super) date: Option<Date>,
}

#[derive(Deserialize)]
pub struct Provider {
    pub id: String,
    provider_match: Option<ModelPattern>,
    model_match: Option<ModelPattern>,
    /// The makers whose models it also serves, at their prices.
    fallback_model_providers: Option<Vec<String>>,
    #[serde(deserialize_with = "readable")]
    pub models: Vec<Model>,
}

#[derive(Deserialize)]
pub struct Model {
    pub id: String,
    #[serde(rename = "match")]
    pattern: ModelPattern,
    context_window: Option<u64>,
    pub deprecated: Option<bool>,
    #[serde(deserialize_with = "one_or_many")]
    prices: Vec<Conditional>,
    price_variants: Option<Vec<Conditional>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ModelPattern {
    Equals(String),
    StartsWith(String),
    EndsWith(String),
    Contains(String),
    Regex(LazyRegex),
    Or(Vec<ModelPattern>),
    And(Vec<ModelPattern>),
}

#[derive(Deserialize)]
#[serde(transparent)]
struct LazyRegex {
    text: String,
    #[serde(skip)]
    compiled: OnceLock<Option<Regex>>,
}

#[derive(Deserialize)]
struct Conditional {
    constraint: Option<Constraint>,
    /// The request's settings that select a variant, such as `service_tier`.
    #[serde(default)]
    when: BTreeMap<String, String>,
    prices: PriceList,
}

/// A model with a constraint of an unknown kind is left out, rather than priced wrongly.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Constraint {
    start_date: Option<Date>,
    start_time: Option<UtcTime>,
    end_time: Option<UtcTime>,
    #[serde(rename = "type")]
    _kind: Option<de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct UtcTime(TimeOfDay);

/// By the name of the unit, such as `input_mtok`.
type PriceList = BTreeMap<String, Option<Price>>;

#[derive(Deserialize)]
#[serde(untagged)]
enum Price {
    Flat(Usd),
    Tiered { base: Usd, tiers: Vec<Tier> },
}

#[derive(Deserialize)]
struct Tier {
    start: u64,
    price: Usd,
}

impl PriceTable {
    /// Takes a list of providers, or an object with one under `providers`.
    pub fn parse(json: &str) -> Result<Self, Invalid> {
        let json = json.trim_start_matches('\u{feff}').trim_start();
        let of = |providers| Self { providers, max_output: HashMap::new(), date: None };
        let table: serde_json::Result<Self> = match json.starts_with('[') {
            true => serde_json::from_str(json).map(of),
            false => serde_json::from_str(json),
        };
        match table {
            Ok(table) if table.len() > 0 => Ok(table),
            Ok(_) => Err(Invalid::new("it lists no model")),
            Err(error) if error.is_eof() => Err(Invalid::new("it is empty or cut short")),
            Err(error) => Err(Invalid(format!("it is not a price table: {error:.200}"))),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.providers.iter().map(|provider| provider.models.len()).sum()
    }

    /// The provider with this id, or with none given, the maker of `model`.
    pub(super) fn provider(&self, id: Option<&str>, model: &str) -> Option<&Provider> {
        let mut all = self.providers.iter();
        let matches =
            |pattern: &Option<ModelPattern>, text| pattern.iter().any(|it| it.matches(text));
        let Some(id) = id else { return all.find(|it| matches(&it.model_match, model)) };
        let exact = all.clone().find(|provider| provider.id.eq_ignore_ascii_case(id));
        exact.or_else(|| all.find(|it| matches(&it.provider_match, id)))
    }

    /// A provider's own models, then those that it serves for others. True marks its own.
    pub(super) fn models_of<'a>(
        &'a self,
        provider: &'a Provider,
    ) -> impl Iterator<Item = (&'a Model, bool)> {
        let others = provider.fallback_model_providers.iter().flatten();
        let others = others.filter_map(|id| self.providers.iter().find(|it| it.id == *id));
        let own = provider.models.iter().map(|model| (model, true));
        own.chain(others.flat_map(|other| &other.models).map(|model| (model, false)))
    }
}

impl Model {
    /// `name` is in lower case.
    pub fn matches(&self, name: &str) -> bool {
        self.pattern.matches(name)
    }

    /// The days on which its prices change.
    pub fn start_dates(&self) -> impl Iterator<Item = Date> {
        self.prices.iter().filter_map(|prices| prices.constraint.as_ref()?.start_date)
    }

    /// `None` if it is not priced by the token. Only its own provider's tiers are known.
    pub fn card(&self, tier: Option<&str>, is_own: bool, time: DateTime) -> Option<Card> {
        let is_active = |prices: &&Conditional| prices.constraint.iter().all(|it| it.holds(time));
        let standard = self.prices.iter().rfind(is_active).or(self.prices.first())?;
        let is_for_tier = |variant: &&Conditional| {
            let names_tier = |key: &str| variant.when.get(key).map(String::as_str) == tier;
            variant.when.len() == 1 && ["service_tier", "speed"].into_iter().any(names_tier)
        };
        let variants = self.price_variants.iter().flatten().filter(|_| is_own && tier.is_some());
        let variants = variants.filter(is_for_tier).filter(is_active);
        // For each unit, the first list that has it counts.
        let lists: Vec<_> = variants.chain([standard]).map(|it| &it.prices).collect();
        let price = |unit: &str| lists.iter().find_map(|list| list.get(unit)?.as_ref());
        let all = || lists.iter().flat_map(|list| list.values().flatten());
        if price("input_mtok").or(price("output_mtok")).is_none() && all().next().is_some() {
            return None;
        }
        let rates = |input| rates(|unit| Some(price(unit)?.at(input)));
        Some(Card {
            context_window: self.context_window,
            lacks_tier: tier.is_some_and(costs_extra) && lists.len() == 1,
            priced_as: self.id.clone(),
            ..Card::stepped(all().flat_map(Price::thresholds), MAX_STEPS, rates)
        })
    }
}

/// An item with no price of its own costs what the item that it is a kind of costs.
fn rates(price: impl Fn(&str) -> Option<Usd>) -> Rates {
    PerItem(Item::ALL.map(|item| {
        let units: &[_] = match item {
            Item::Input => &["input_mtok"],
            Item::InputAudio => &["input_audio_mtok", "input_mtok"],
            Item::CacheRead => &["cache_read_mtok", "input_mtok"],
            Item::CacheReadAudio => {
                &["cache_audio_read_mtok", "input_audio_mtok", "cache_read_mtok", "input_mtok"]
            }
            Item::CacheWrite => &["cache_write_mtok", "input_mtok"],
            Item::CacheWriteLong => &["cache_write_1h_mtok", "cache_write_mtok", "input_mtok"],
            Item::Output => &["output_mtok"],
            Item::OutputAudio => &["output_audio_mtok", "output_mtok"],
            Item::OutputImage => &["output_image_mtok", "output_mtok"],
            Item::WebSearch => return price("web_searches_kcount").unwrap_or(USUAL_WEB_SEARCH),
            Item::FileSearch => {
                return price("storage_searches_kcount").unwrap_or(USUAL_FILE_SEARCH);
            }
        };
        units.iter().find_map(|unit| price(unit)).unwrap_or_default()
    }))
}

impl Price {
    fn thresholds(&self) -> impl Iterator<Item = u64> {
        let tiers = if let Self::Tiered { tiers, .. } = self { &tiers[..] } else { &[] };
        tiers.iter().map(|tier| tier.start)
    }

    /// Once a call's input is above a tier's start, that tier's price covers all of its tokens.
    fn at(&self, input: u64) -> Usd {
        match self {
            Self::Flat(price) => *price,
            Self::Tiered { base, tiers } => {
                let reached = tiers.iter().filter(|tier| input > tier.start);
                reached.max_by_key(|tier| tier.start).map_or(*base, |tier| tier.price)
            }
        }
    }
}

impl Constraint {
    fn holds(&self, now: DateTime) -> bool {
        let time = now.time();
        let is_in_hours = match (&self.start_time, &self.end_time) {
            (Some(UtcTime(start)), Some(UtcTime(end))) if end < start => {
                time >= *start || time < *end
            }
            (Some(UtcTime(start)), Some(UtcTime(end))) => (*start..*end).contains(&time),
            _ => true,
        };
        is_in_hours && self.start_date.is_none_or(|start| now.date() >= start)
    }
}

impl TryFrom<String> for UtcTime {
    type Error = jiff::Error;

    fn try_from(text: String) -> Result<Self, jiff::Error> {
        let moment: jiff::Timestamp = format!("2000-01-02T{text}").parse()?;
        Ok(Self(jiff::tz::Offset::UTC.to_datetime(moment).time()))
    }
}

impl ModelPattern {
    fn matches(&self, name: &str) -> bool {
        let is =
            |part: Option<&str>, text: &str| part.is_some_and(|it| it.eq_ignore_ascii_case(text));
        match self {
            Self::Equals(text) => name.eq_ignore_ascii_case(text),
            Self::StartsWith(text) => is(name.get(..text.len()), text),
            Self::EndsWith(text) => is(name.get(name.len().saturating_sub(text.len())..), text),
            Self::Contains(text) => name.contains(&text.to_ascii_lowercase()),
            Self::Regex(regex) => regex.matches(name),
            Self::Or(patterns) => patterns.iter().any(|pattern| pattern.matches(name)),
            Self::And(patterns) => patterns.iter().all(|pattern| pattern.matches(name)),
        }
    }
}

impl LazyRegex {
    fn matches(&self, name: &str) -> bool {
        let compile = || {
            let mut builder = RegexBuilder::new(&self.text);
            builder.backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_PATTERN_MEMORY);
            builder.build().ok()
        };
        self.compiled.get_or_init(compile).iter().any(|it| it.is_match(name).unwrap_or(false))
    }
}

/// Leaves out the entries that use what a later version of the format has added.
fn readable<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<Vec<T>, D::Error> {
    let entries = Vec::<&RawValue>::deserialize(input)?;
    Ok(entries.into_iter().filter_map(|entry| serde_json::from_str(entry.get()).ok()).collect())
}

fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Conditional>, D::Error> {
    let text = <&RawValue>::deserialize(input)?.get();
    let always = |prices| vec![Conditional { constraint: None, when: BTreeMap::new(), prices }];
    match text.starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::from_str(text).map(always),
    }
    .map_err(de::Error::custom)
}
