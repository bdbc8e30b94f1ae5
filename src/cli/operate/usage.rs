//! `postern usage`

use anyhow::{Context, Result};
use jiff::civil::Date;
use serde_json::{Map, Value, json};

use super::client::{AdminClient, query};
use super::output::{self, or_dash, row};
use crate::admin::usage::{Report, Sums};
use crate::cli::CommandResult;
use crate::domain::{Segment, Time};
use crate::store::{GroupBy, ReportRow};

const SUMS: [&str; 7] =
    ["calls", "estimated", "input", "cache_read", "cache_write", "output", "cost_usd"];

#[derive(clap::Args)]
pub struct Args {
    /// What to group by: session, label:KEY, profile, pool, model, service or day; for runs, also project or command
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "session")]
    by: Vec<GroupBy>,
    /// From a UTC day (2027-01-01), a time (2027-01-01T12:00:00Z), or so long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<Time>,
    /// Up to, and not including, this
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<Time>,
    /// Only this session's calls
    #[arg(long, value_name = "ID")]
    session: Option<Segment>,
    /// Only calls made under this profile
    #[arg(long)]
    profile: Option<String>,
    /// Only this pool's calls
    #[arg(long)]
    pool: Option<Segment>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub async fn run(admin: AdminClient, args: Args) -> CommandResult {
    let Args { by, since, until, session, profile, pool, json, csv } = args;
    let sums = Sums { by, since, until, session, profile, pool };
    let report: Report = admin.get(&format!("usage/report?{}", query(&sums)?)).await?;
    if json {
        return output::json(&Vec::from_iter(
            report.rows.iter().map(|row| object(&report.by, row)),
        ));
    }
    let heading = report.by.iter().map(String::as_str).chain(SUMS);
    if csv {
        let rows = report.rows.iter().map(|row| {
            row.keys.iter().map(|key| key.clone().unwrap_or_default()).chain(amounts(row)).collect()
        });
        return output::csv([heading.map(str::to_owned).collect()].into_iter().chain(rows));
    }
    let total = total(&report);
    let rows = report.rows.iter().chain([&total]).map(|row| {
        Vec::from_iter(row.keys.iter().map(|key| or_dash(key.as_ref())).chain(amounts(row)))
    });
    output::table([heading.map(str::to_uppercase).collect()].into_iter().chain(rows))
}

fn amounts(&ReportRow { calls, estimated, tokens, cost_usd, .. }: &ReportRow) -> Vec<String> {
    row![
        calls,
        estimated,
        tokens.input,
        tokens.cache_read,
        tokens.cache_write,
        tokens.output,
        output::spend("", cost_usd, estimated > 0)
    ]
}

fn total(report: &Report) -> ReportRow {
    let mut total = ReportRow { keys: vec![None; report.by.len()], ..ReportRow::default() };
    total.keys[0] = Some("(total)".into());
    for row in &report.rows {
        total.calls += row.calls;
        total.estimated += row.estimated;
        total.tokens += row.tokens;
        total.cost_usd += row.cost_usd;
    }
    total
}

fn object(by: &[String], row: &ReportRow) -> Map<String, Value> {
    let keys = by.iter().zip(&row.keys).map(|(name, key)| (name.as_str(), json!(key)));
    let sums = [
        ("calls", json!(row.calls)),
        ("estimated", json!(row.estimated)),
        ("tokens", json!(row.tokens)),
        ("cost_usd", json!(row.cost_usd)),
    ];
    keys.chain(sums).map(|(name, value)| (name.to_owned(), value)).collect()
}

fn parse_time(text: &str) -> Result<Time> {
    let text = text.trim();
    if let Ok(ago) = humantime::parse_duration(text) {
        let ago = i64::try_from(ago.as_millis()).unwrap_or(i64::MAX);
        return Ok(Time::from_millis(Time::now().millis().saturating_sub(ago).max(0)));
    }
    let whole_day = text.parse::<Date>().ok().filter(|day| day.to_string() == text);
    let time = whole_day.map_or(text.to_owned(), |day| format!("{day}T00:00:00Z"));
    time.parse()
        .ok()
        .context("give a day (2027-01-31), a time (2027-01-31T12:00:00Z) or a span (7d)")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_a_zone_is_not_taken_for_its_day() {
        assert_eq!(parse_time("2027-01-31").unwrap().to_string(), "2027-01-31T00:00:00.000Z");
        assert!(parse_time("2027-01-31T12:00").is_err());
        assert!(parse_time("7d").unwrap() < parse_time("1h").unwrap());
    }
}
