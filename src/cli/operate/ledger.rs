//! `postern ledger`

use std::process::ExitCode;

use anyhow::Result;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::client::{AdminClient, query};
use super::output::{self, row};
use crate::admin::usage::{Cursor, Entry};
use crate::cli::CommandResult;
use crate::cli::terminal::harmless_json;
use crate::domain::{Charge, LedgerEntry, Segment};

const COLUMNS: &str = "cursor,time,request_id,session,profile,pool,service,operation,model,\
    input,cache_read,cache_write,output,cost_usd,estimated,labels";

#[derive(clap::Args)]
pub struct Args {
    /// Start after the entry with this cursor
    #[arg(long, value_name = "CURSOR")]
    after: Option<u64>,
    /// Only this pool's entries
    #[arg(long)]
    pool: Option<Segment>,
    /// Print CSV, in place of one JSON object a line
    #[arg(long)]
    csv: bool,
    /// Give this label a column of its own; may be repeated
    #[arg(long, value_name = "KEY", requires = "csv")]
    label: Vec<String>,
}

/// A page of the ledger, with its entries as the server wrote them.
#[derive(Deserialize)]
struct Page {
    entries: Vec<Box<RawValue>>,
    next: u64,
}

pub async fn run(admin: AdminClient, Args { after, pool, csv, label }: Args) -> CommandResult {
    if csv {
        let labels = label.iter().map(|key| format!("label:{key}"));
        output::csv([COLUMNS.split(',').map(str::to_owned).chain(labels).collect()])?;
    }
    let mut cursor = Cursor { after, limit: None, pool };
    loop {
        let Page { entries, next } = admin.get(&format!("usage?{}", query(&cursor)?)).await?;
        if entries.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
        let entries = entries.iter().map(|entry| entry.get());
        if csv {
            let rows = entries.map(|entry| cells(&serde_json::from_str(entry)?, &label));
            output::csv(rows.collect::<Result<Vec<_>>>()?)?;
        } else {
            output::text(&String::from_iter(entries.map(|entry| harmless_json(entry) + "\n")))?;
        }
        cursor.after = Some(next);
    }
}

fn cells(Entry { cursor, entry, labels }: &Entry, keys: &[String]) -> Result<Vec<String>> {
    let LedgerEntry { time, request_id, session, profile, pool, service, operation, charge } =
        entry;
    let Charge { model, tokens, cost_usd, estimated, .. } = charge;
    let pool = pool.as_ref().map_or("", Segment::as_str);
    let mut cells =
        row![cursor, time, request_id, session, profile, pool, service, operation, model];
    cells.extend(row![tokens.input, tokens.cache_read, tokens.cache_write, tokens.output]);
    cells.extend(row![cost_usd, estimated, harmless_json(&serde_json::to_string(labels)?)]);
    cells.extend(keys.iter().map(|key| labels.get(key).cloned().unwrap_or_default()));
    Ok(cells)
}
