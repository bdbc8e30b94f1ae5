//! `postern prices`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Map, Value, json};

use super::output::{self, or_dash, row};
use crate::cli::terminal::printable;
use crate::cli::{CommandResult, Global, NO};
use crate::config::Config;
use crate::domain::Time;
use crate::meter::{Card, Item, Prices, Source};
use crate::pricing::{PriceTable, Pricing, user_folder};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The model whose price to show. MODEL@TIER shows one service tier
    model: Option<String>,
    /// The provider that serves it, such as aws or openrouter [default: the model's maker]
    #[arg(long, value_name = "ID", requires = "model")]
    provider: Option<String>,
    /// Print JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Fetch the price table now. A running Postern takes it up within seconds
    Update,
}

pub async fn run(global: &Global, args: Args) -> CommandResult {
    let config = Config::load(global.config.as_deref())?;
    let folder = config.path.as_ref().map_or_else(user_folder, |_| Some(config.state_dir.clone()));
    let pricing = Pricing::open(&config.prices, true, folder.as_deref());
    if args.action.is_some() {
        let source = config.prices.source.as_ref();
        let source =
            source.context("the source of prices is \"off\", so there is none to fetch")?;
        let (upstream, _) = crate::server::upstream_and_vault(&config, &Default::default()).await?;
        let failed = || format!("the prices are not refreshed from {source}");
        pricing.download(&upstream).await.with_context(failed)?;
        if let Some(problem) = pricing.table().problem {
            bail!("{}: {problem}", failed());
        }
    }
    let table = pricing.table();
    match &args.model {
        Some(model) => show(&pricing.prices(), &table, model, &args),
        None if args.json => output::json(&table),
        None => output::table(describe(&table)),
    }
}

fn show(prices: &Prices, table: &PriceTable, typed: &str, args: &Args) -> CommandResult {
    // Vertex AI's names have a date after the `@`.
    let is_tier = |(_, tier): &(&str, &str)| !tier.starts_with(|c: char| c.is_ascii_digit());
    let (model, tier) = typed.rsplit_once('@').filter(is_tier).unzip();
    let model = model.unwrap_or(typed).trim();
    let provider = prices.provider(args.provider.as_deref(), model);
    let card = prices.card(provider.or(args.provider.as_deref()), &[model], tier, Time::now());
    let Some(card) = card.filter(|card| !card.lacks_tier) else {
        let advice = match provider {
            Some(_) => "give it a [price] in the config",
            None => "name a known provider with --provider, or give it a [price] in the config",
        };
        eprintln!("postern: no price is known for {typed:?}: {advice}");
        return Ok(NO);
    };
    if args.json {
        return output::json(&json!({
            "model": typed, "provider": provider, "priced_as": card.priced_as, "source": card.source,
            "context_window": card.context_window, "max_output": card.max_output,
            "rates": Value::from_iter(card.steps.iter().map(|(above, rates)| {
                let rates = Item::ALL.map(|item| (item.name().to_owned(), json!(rates[item])));
                json!({"input_above": above, "usd": Map::from_iter(rates)})
            })),
            "table": table,
        }));
    }
    let source = match card.source {
        Source::Config => format!("[price.{:?}] in the config", card.priced_as),
        Source::Fetched => format!("{} in the fetched table", card.priced_as),
        Source::BuiltIn => format!("{} in the built-in table", card.priced_as),
        Source::Estimated => format!("estimated, as the highest prices of {}", card.priced_as),
    };
    let facts = [
        row!["Model", typed],
        row!["Provider", or_dash(provider)],
        row!["Price", source],
        row!["Context window", or_dash(card.context_window)],
        row!["Max output", or_dash(card.max_output)],
    ];
    output::table(facts.into_iter().chain(describe(table)))?;
    output::text("\n")?;
    output::table(rates(&card))?;
    Ok(ExitCode::SUCCESS)
}

fn rates(card: &Card) -> impl Iterator<Item = Vec<String>> {
    let above = card.steps.iter().skip(1).map(|(above, _)| format!("INPUT ABOVE {above}"));
    let heading = row!["ITEM", "PER", "USD"].into_iter().chain(above).collect();
    let rows = Item::ALL.into_iter().map(|item| {
        let rates = card.steps.iter().map(|(_, rates)| rates[item].to_string());
        row![item.name(), item.per()].into_iter().chain(rates).collect()
    });
    [heading].into_iter().chain(rows)
}

fn describe(table: &PriceTable) -> Vec<Vec<String>> {
    let mut rows = vec![
        row!["Table", format!("{}, with {} models", age(table), table.models)],
        row!["Refreshed from", table.source.as_deref().unwrap_or("nowhere: the source is off")],
    ];
    rows.extend(table.problem.iter().map(|problem| row!["Ignored", printable(problem)]));
    rows.extend(table.implausible.iter().map(|model| row!["Implausible", printable(model)]));
    rows
}

pub fn age(table: &PriceTable) -> String {
    let seconds = Time::now().since(table.updated_at).as_secs();
    let age = match seconds {
        ..86_400 => humantime::format_duration(Duration::from_secs(seconds / 60 * 60)).to_string(),
        86_400..172_800 => "1 day".to_owned(),
        _ => format!("{} days", seconds / 86_400),
    };
    format!("{}, {age} old", if table.fetched { "fetched" } else { "built in" })
}
