//! `postern events`

use std::process::ExitCode;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::client::{AdminClient, query};
use super::output;
use crate::admin::events::{After, Events, MAX_PAGE, Position, Selection};
use crate::cli::CommandResult;
use crate::cli::terminal::{harmless_json, printable};
use crate::domain::{Actor, Segment, Time};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Start after this event, or with `latest` from now on [default: from the oldest]
    #[arg(long, value_name = "ID")]
    after: Option<After>,
    /// Start so many events before the end, at most 1,000
    #[arg(long, short = 'n', value_name = "COUNT", conflicts_with = "after")]
    recent: Option<usize>,
    /// Go on printing new events
    #[arg(long, short)]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

/// Any event, also of a type that only a newer server knows.
#[derive(Deserialize)]
struct AnyEvent {
    id: u64,
    time: Time,
    r#type: String,
    actor: Actor,
    session: Option<Segment>,
    pool: Option<Segment>,
    data: Value,
}

pub async fn run(admin: AdminClient, args: Args) -> CommandResult {
    let Args { selection, after, recent, follow, json } = args;
    let target = |position: &Position| {
        anyhow::Ok(format!("events?{}&{}", query(&selection)?, query(position)?))
    };
    let mut position = Position { after, recent, limit: Some(MAX_PAGE), ..Position::default() };
    let mut cursor = loop {
        let Events { events, next, more } = admin.get(&target(&position)?).await?;
        for event in events {
            show(event.get(), json)?;
        }
        position = Position { after: Some(After::Id(next)), recent: None, ..position };
        if !more {
            break next;
        }
    };
    if !follow {
        return Ok(ExitCode::SUCCESS);
    }
    let each = |lines: &[u8]| {
        for line in str::from_utf8(lines)?.lines().filter(|line| !line.is_empty()) {
            cursor = show(line, json)?;
        }
        Ok(())
    };
    let outcome = admin.lines(&target(&Position { follow: Some(true), ..position })?, each).await;
    let advice = format!("the stream has ended: go on with --after {cursor}");
    match outcome {
        Err(error) if error.is::<std::io::Error>() => Err(error),
        Err(error) => Err(error.context(advice)),
        Ok(()) => bail!(advice),
    }
}

/// Gives the event's id.
fn show(json: &str, as_json: bool) -> Result<u64> {
    let AnyEvent { id, time, r#type, actor, session, pool, data } = serde_json::from_str(json)?;
    let line = if as_json {
        harmless_json(json)
    } else {
        let about = [("session", session), ("pool", pool)].into_iter();
        let mut words =
            Vec::from_iter(about.filter_map(|(kind, name)| Some(format!("{kind}={}", name?))));
        fields("", &data, &mut words);
        let time = time.timestamp().strftime("%FT%TZ");
        printable(format!("{id} {time} {type} by {actor}  {}", words.join(" ")).trim_end())
    };
    output::text(&(line + "\n"))?;
    Ok(id)
}

/// `name=value` for all that is not empty, and `name=old->new` for what changed.
fn fields(name: &str, value: &Value, words: &mut Vec<String>) {
    let inner = |key: &str| if name.is_empty() { key.to_owned() } else { format!("{name}.{key}") };
    match (value, &value["old"], &value["new"]) {
        (_, Value::Object(old), Value::Object(new)) if name.is_empty() => {
            let changed = old
                .iter()
                .filter_map(|(key, old)| Some((key, old, new.get(key).filter(|it| *it != old)?)));
            words.extend(
                changed.map(|(key, old, new)| format!("{key}={}->{}", word(old), word(new))),
            );
        }
        (Value::Object(all), ..) => {
            all.iter().for_each(|(key, value)| fields(&inner(key), value, words))
        }
        (Value::Null, ..) => {}
        (Value::Array(items), ..) if items.is_empty() => {}
        _ => words.push(format!("{}={}", word(&name.into()), word(value))),
    }
}

/// Text is quoted unless it is plain, so that it cannot pass for other fields.
fn word(value: &Value) -> String {
    let is_plain = |text: &&str| {
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_.:/@*".contains(c))
    };
    value.as_str().filter(is_plain).map_or_else(|| value.to_string(), str::to_owned)
}
