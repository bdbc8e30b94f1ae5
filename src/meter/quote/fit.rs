//! The changes to a request that keep it within its hold, and make it report its usage.

use bytes::Bytes;
use serde_json::Value;

use super::{LEAST_OUTPUT, Quote, Routing};
use crate::domain::{Dialect, Usd};
use crate::meter::dialect::Thinking;
use crate::meter::json::{self, Edits};
use crate::meter::{ModelCall, Quirks, Source};

/// An output limit that models of any size accept.
const ALWAYS_ACCEPTED: u64 = 4096;
const MAX_PRICE: &str = "provider.max_price";

pub struct Rewritten {
    pub body: Bytes,
    pub lowered_to: Option<u64>,
    pub additions: Additions,
}

/// What Postern added to a request, and an upstream might not accept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Additions {
    /// The stream will hold usage that the client did not ask for.
    pub stream_options: bool,
    /// An output limit, where the client set none.
    pub limit: Option<u64>,
}

impl Quote {
    /// Makes the call cost at most `held`, which is at least [`Self::minimum`], and report its usage.
    pub fn fit(&mut self, call: &ModelCall, held: Usd) -> Rewritten {
        let (settings, mut edits) = (&call.settings, Edits::new(&call.body, &call.outline));
        if held < self.worst() {
            self.limit = self.limit_within(held).max(self.least_limit);
        }
        let lowered_to =
            Some(self.limit).filter(|it| *it < self.own_limit && !settings.takes_no_limit);
        let mut additions = Additions::default();
        if let Some(limit) = lowered_to {
            let too_high = settings.limits.iter().filter(|it| it.1 > limit).map(|it| it.0);
            let missing = self.limit_path(call).filter(|_| settings.limits.is_empty());
            additions.limit = missing.and(lowered_to);
            too_high.chain(missing).for_each(|path| edits.set(path, limit));
            if let Some(Thinking { path, budget, minimum }) = settings.thinking {
                edits.set(path, budget.min(minimum.max(limit - limit / 4)));
            }
        }
        if let Some(routing) = &self.routing {
            edits.set(MAX_PRICE, routing.max_price(json::at(&call.outline.value, MAX_PRICE)));
        }
        if settings.must_ask_for_usage && !self.basis.quirks.rejects_stream_options {
            additions.stream_options = true;
            edits.set("stream_options.include_usage", true);
        }
        let body = edits.apply().unwrap_or_else(|| call.body.clone());
        Rewritten { body, lowered_to, additions }
    }

    /// OpenAI's newer models reject `max_tokens`, and many other hosts know only that name.
    fn limit_path(&self, call: &ModelCall) -> Option<&'static str> {
        let is_openai = || {
            let is_priced_by_hand =
                self.card(&[&self.model], None).is_none_or(|card| card.source == Source::Config);
            self.basis.prices.provider(None, &self.model) == Some("openai")
                || self.is_from("azure")
                || (self.is_from("openai") && !is_priced_by_hand)
        };
        match call.dialect() {
            Dialect::OpenaiChat if is_openai() => Some("max_completion_tokens"),
            _ => call.settings.limit_path,
        }
    }
}

impl Routing {
    /// Lower prices that the client has set stay.
    fn max_price(&self, own: &Value) -> Value {
        let mut prices = own.as_object().cloned().unwrap_or_default();
        for (name, rate) in [("prompt", self.rates.0), ("completion", self.rates.1)] {
            let own = serde_json::from_value::<Usd>(own[name].clone()).unwrap_or(Usd::MAX);
            prices.insert(name.into(), own.min(rate.times(self.percent, 100)).to_string().into());
        }
        prices.into()
    }
}

impl Additions {
    /// Takes in an upstream's error. True if it objects to an addition, so that the call is worth
    /// sending again.
    pub fn learn_from(self, error: &[u8], quirks: &mut Quirks) -> bool {
        let error = String::from_utf8_lossy(error).to_lowercase().replace('_', "");
        let names = |names: &[&str]| names.iter().any(|name| error.contains(name));
        if self.stream_options && names(&["streamoptions", "includeusage"]) {
            quirks.rejects_stream_options = true;
            return true;
        }
        let is_about_limit =
            names(&["maxtokens", "maxcompletiontokens", "maxoutputtokens", "maximum tokens"]);
        let Some(sent) = self.limit.filter(|_| is_about_limit) else { return false };
        // Most errors give the highest value that is accepted. Google's give the first that is not.
        let numbers = error.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
        let stated = numbers.filter(|number| (4 * LEAST_OUTPUT..sent).contains(number)).max();
        let stated = stated.map(|number: u64| number - u64::from(names(&["exclusive"])));
        let first_try = stated.filter(|_| quirks.max_output.is_none());
        let next = first_try.or(Some(ALWAYS_ACCEPTED).filter(|next| *next < sent));
        quirks.max_output = next.or(quirks.max_output);
        next.is_some()
    }
}
