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

pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> CommandResult {
    let mut out = csv::Writer::from_writer(Vec::new());
    for row in rows {
        out.write_record(row.iter().map(|cell| safe_cell(cell)))?;
    }
    io::stdout().write_all(&out.into_inner()?)?;
    Ok(ExitCode::SUCCESS)
}

/// Text that neither a spreadsheet nor a terminal acts on. Sandboxes choose the names of models.
fn safe_cell(text: &str) -> String {
    let text = terminal::printable(text);
    // Where the list separator is a semicolon, a cell also starts after each of those.
    let cells =
        text.split(';').map(|cell| match cell.trim_start_matches([' ', '"']).chars().next() {
            Some('=' | '+' | '-' | '@' | '＝' | '＋' | '－' | '＠') => format!("'{cell}"),
            _ => cell.to_owned(),
        });
    cells.collect::<Vec<_>>().join(";")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_never_a_formula() {
        assert_eq!(safe_cell("=cmd|' /c calc'!A1"), "'=cmd|' /c calc'!A1");
        assert_eq!(safe_cell(" @x;+y;gpt-5"), "' @x;'+y;gpt-5");
        assert_eq!(safe_cell("\t=1\n"), "\\t=1\\n");
    }
}
