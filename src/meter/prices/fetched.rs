//! A table from outside the binary, and the checks that it must pass. Its source is not trusted to
//! be right: a low price or a small window would let calls pass a cap.

use std::collections::HashSet;

use jiff::civil::{Date, DateTime};

use super::card::{Card, LARGE_WINDOW};
use super::table::PriceTable;
use super::{BUILT_IN, built_in_date, utc};
use crate::domain::{Invalid, Time, Usd};

/// A value may fall to this part of the built-in one, and no further.
const LEAST_SHARE: u64 = 4;
/// No model's price has risen this much, but a price in the wrong unit has.
const MOST_MULTIPLE: u64 = 100;

pub struct Fetched {
    pub(super) table: PriceTable,
    /// When it was downloaded, or when its file was last written.
    pub time: Time,
    /// The models that have a price or a limit that is ignored.
    pub implausible: Vec<String>,
}

impl Fetched {
    pub fn parse(json: &str, time: Time) -> Result<Self, Invalid> {
        let (table, now) = (PriceTable::parse(json)?, utc(Time::now()));
        if time < built_in_date() || is_older(&table, now.date()) {
            return Err(Invalid::new("it is older than the built-in table"));
        }
        Ok(Self { implausible: implausible(&table, now), table, time })
    }

    pub fn models(&self) -> usize {
        self.table.len()
    }
}

/// The fetched card, with the built-in value wherever its own is implausible.
pub fn checked(fetched: &Card, built_in: &Card) -> Card {
    let choose = |new: Usd, old: Usd| {
        let plausible = old.times(1, LEAST_SHARE)..=old.times(MOST_MULTIPLE, 1);
        if old == Usd::ZERO || plausible.contains(&new) { new } else { old }
    };
    Card {
        context_window: checked_limit(
            fetched.context_window,
            built_in.context_window,
            LARGE_WINDOW,
        ),
        is_built_in: true,
        ..fetched.combined(built_in, choose)
    }
}

/// `assumed` is what holds go by where the built-in table has no limit.
pub fn checked_limit(new: Option<u64>, old: Option<u64>, assumed: u64) -> Option<u64> {
    new.filter(|new| *new >= old.unwrap_or(assumed).div_ceil(LEAST_SHARE).max(1)).or(old)
}

/// For the report alone. Each lookup is checked again, as a new entry can take an old one's names.
fn implausible(table: &PriceTable, now: DateTime) -> Vec<String> {
    let mut found = Vec::new();
    for provider in &table.providers {
        let Some(known) = BUILT_IN.providers.iter().find(|it| it.id == provider.id) else {
            continue;
        };
        for model in &provider.models {
            let old = known.models.iter().find(|it| it.id == model.id);
            let [new, old] = [Some(model), old].map(|model| model?.card(None, true, now));
            let Some((new, old)) = new.zip(old) else { continue };
            let kept = checked(&new, &old);
            // A small window is ignored for a model that had none, but may well be right.
            let windows = new.context_window.zip(kept.context_window);
            if kept.steps != new.steps || windows.is_some_and(|(new, kept)| new != kept) {
                found.push(format!("{:.100}/{:.100}", provider.id, model.id));
            }
        }
    }
    found
}

/// The format has no date, and a mirror that has stopped updating serves its old copy as new. Such
/// a copy has no later change of price than the built-in table, and lacks more of it than it adds.
fn is_older(table: &PriceTable, today: Date) -> bool {
    let (new, old) = (entries(table), entries(&BUILT_IN));
    let last_change = |all: &HashSet<PriceKey<'_>>| {
        all.iter().filter_map(|it| it.2).filter(|it| *it <= today).max()
    };
    // A table of a few models adds to the built-in one, and is no copy of it.
    let is_copy = new.intersection(&old).count() > old.len() / 2;
    is_copy && last_change(&new) <= last_change(&old) && new.len() < old.len()
}

/// A provider, a model, and a day on which its price changes.
type PriceKey<'a> = (&'a str, &'a str, Option<Date>);

fn entries(table: &PriceTable) -> HashSet<PriceKey<'_>> {
    let mut entries = HashSet::new();
    for provider in &table.providers {
        for model in &provider.models {
            let dates = model.start_dates().map(Some).chain([None]);
            entries.extend(dates.map(|date| (&*provider.id, &*model.id, date)));
        }
    }
    entries
}
