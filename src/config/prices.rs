//! `[prices]` and `[price."MODEL"]`.

use std::path::Path;

use http::Uri;

use super::value::{Table, Value};
use super::{Diagnostic, keys};
use crate::domain::{Origin, PriceOverride, PriceSettings, PriceSource};

/// The source where the config names none, as for a `postern run` that has no config.
const SOURCE_VARIABLE: &str = "POSTERN_PRICES";
const GENAI_PRICES: &str = "https://genai-prices.pydantic.dev/v1/prices";

pub fn read(top: &Table<'_>) -> PriceSettings {
    let table = top.table("prices");
    let source = match (table.get("source"), std::env::var(SOURCE_VARIABLE)) {
        (Some(value), _) if value.is_off() => None,
        (Some(value), _) => {
            value.text().and_then(|text| value.accept(source(text, value.folder()))?)
        }
        (None, Ok(text)) if !text.trim().is_empty() => source(text.trim(), Path::new(""))
            .unwrap_or_else(|why| {
                top.at.report.add(Diagnostic::error(None, format!("{SOURCE_VARIABLE}: {why}")));
                None
            }),
        (None, _) => Some(PriceSource::Url(Uri::from_static(GENAI_PRICES))),
    };
    PriceSettings {
        source,
        estimates_unknown: table.read("unknown", |value| value.choice(keys::UNKNOWN_MODELS))
            != Some("refuse"),
        overrides: top.entries("price").into_iter().filter_map(price).collect(),
    }
}

fn source(text: &str, folder: &Path) -> Result<Option<PriceSource>, &'static str> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    if let Some(path) = text.strip_prefix("file:").filter(|path| !path.is_empty()) {
        return Ok(Some(PriceSource::File(folder.join(path.strip_prefix("//").unwrap_or(path)))));
    }
    let url = text.parse::<Uri>().ok().and_then(|url| Some((Origin::of_url(&url).ok()?, url)));
    match url {
        Some((origin, url)) if origin.is_confidential() => Ok(Some(PriceSource::Url(url))),
        Some(_) => Err("over plain HTTP, anybody on the way could change the prices: use https://"),
        None => Err("the source of prices is an https:// URL, file:PATH or \"off\""),
    }
}

fn price(entry: Value<'_>) -> Option<(String, PriceOverride)> {
    let table = entry.table(keys::PRICE);
    let [input, output] = ["input", "output"].map(|key| table.need(key)?.dollars());
    let [cache_read, cache_write] =
        ["cache_read", "cache_write"].map(|key| table.read(key, Value::dollars));
    let [max_output, context_window] = ["max_output", "context_window"]
        .map(|key| table.get(key)?.count(1..=u32::MAX).map(u64::from));
    let price = PriceOverride {
        input: input?,
        output: output?,
        cache_read,
        cache_write,
        max_output,
        context_window,
    };
    Some((entry.key.to_owned(), price))
}
