//! What the commands here print alike.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::cli::{CommandResult, terminal};
use crate::domain::Usd;

pub fn json(value: &impl Serialize) -> CommandResult {
    text(&(terminal::harmless_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

pub fn text(text: &str) -> CommandResult {
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// The first row is the heading, if there is to be one.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> CommandResult {
    let mut out = BufWriter::new(io::stdout().lock());
    terminal::table(&mut out, &Vec::from_iter(rows))?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map(|it| it.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into())
}

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(super) use row;

/// Calls whose model has no price are entered at nothing, which is not what they cost.
pub fn spend(sign: &str, cost: Usd, has_calls: bool) -> String {
    if cost == Usd::ZERO && has_calls { "unpriced".into() } else { format!("{sign}{cost}") }
}
