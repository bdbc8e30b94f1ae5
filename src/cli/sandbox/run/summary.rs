//! What the command reached, what it was refused, and the flag that would allow each refusal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;

use anyhow::Context;
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;

use super::advice::advice;
use super::quiet::Quiet;
use super::view::is_stream;
use crate::cli::terminal::{harmless_json, printable, table};
use crate::domain::{Code, Usage, Usd};
use crate::policy::Globs;
use crate::sandbox::confine::nofollow::FolderEntry;
use crate::sandbox::confine::{Ending, Notice};
use crate::server::RunStore;
use crate::session::SessionSnapshot;
use crate::telemetry::{Kind, Line, Outcome};
use crate::upstream::LOCAL_ANSWER;

/// A command can ask for any number of hosts.
const ROWS_KEPT: usize = 2000;
const ROWS_SHOWN: usize = 20;
/// As `timeout` has it.
const TIMED_OUT: u8 = 124;
const OUT_OF_MONEY: u8 = 123;

#[derive(Default)]
pub struct Summary {
    session: String,
    status: ExitStatus,
    timed_out: bool,
    /// The last model call was refused for lack of money.
    is_out_of_money: bool,
    notices: Vec<Notice>,
    notes: Vec<String>,
    file: Option<PathBuf>,
    rows: BTreeMap<Row, u64>,
    last_refused_name: Option<String>,
    is_partial: bool,
    usage: Usage,
    /// Model calls whose cost is an estimate, and those whose cost is not known at all.
    estimated: u64,
    unpriced: u64,
    budget: Option<Usd>,
    withheld: Vec<String>,
    quiet: Quiet,
    provider_tools: Globs,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    status: Status,
    host: String,
    is_lookup: bool,
    advice: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Reached,
    Observed,
    Failed,
    Refused,
}

impl Summary {
    pub fn new(snapshot: &SessionSnapshot, withheld: Vec<String>, file: Option<PathBuf>) -> Self {
        let profile = &snapshot.permissions.profile;
        Self {
            session: snapshot.record.id.to_string(),
            budget: snapshot.budget(),
            quiet: Quiet::of(profile),
            provider_tools: profile.provider_tools.clone(),
            withheld,
            file,
            ..Self::default()
        }
    }

    /// Counts audit lines, and shares them with `postern tail`, until `work` is done.
    pub async fn follow<T>(
        &mut self,
        lines: &mut Receiver<Bytes>,
        runs: &RunStore,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome,
                batch = lines.recv() => match batch {
                    Ok(batch) => self.count(&batch, runs),
                    Err(_) => self.is_partial = true,
                }
            }
        };
        loop {
            match lines.try_recv() {
                Ok(batch) => self.count(&batch, runs),
                Err(TryRecvError::Lagged(_)) => self.is_partial = true,
                Err(_) => return outcome,
            }
        }
    }

    fn count(&mut self, batch: &[u8], runs: &RunStore) {
        // A full disk costs `postern tail` some lines, and the run nothing.
        runs.append_recent(batch).ok();
        for mut line in serde_json::Deserializer::from_slice(batch).into_iter::<Line>().flatten() {
            if line.kind == Kind::Dns {
                self.last_refused_name.clone_from(&line.host);
            } else if line.host == Some(LOCAL_ANSWER.to_string()) {
                // Outside HTTP and TLS, only the lookup before it says which host was meant.
                line.host = self.last_refused_name.clone();
            }
            self.is_partial |= line.mixed;
            let is_unfunded = line.is_over_budget() || line.code == Some(Code::PoolExhausted);
            if is_unfunded || line.cost_usd > Some(Usd::ZERO) {
                self.is_out_of_money = is_unfunded;
            }
            match line.cost_usd.filter(|_| line.estimated) {
                Some(Usd::ZERO) => self.unpriced += 1,
                Some(_) => self.estimated += 1,
                None => {}
            }
            if self.quiet.covers(&line) {
                continue;
            }
            let row = Row::of(&line, &self.provider_tools);
            match self.rows.len() < ROWS_KEPT || self.rows.contains_key(&row) {
                true => *self.rows.entry(row).or_default() += line.count,
                false => self.is_partial = true,
            }
        }
    }

    pub fn has_refusals(&self) -> bool {
        self.rows.keys().any(|row| row.status == Status::Refused)
    }

    /// `budget` is the session's last, which another terminal may have changed.
    pub fn finish(
        &mut self,
        ending: Ending,
        usage: Usage,
        budget: Option<Usd>,
        notes: Vec<String>,
    ) {
        Ending { status: self.status, timed_out: self.timed_out, notices: self.notices } = ending;
        (self.usage, self.budget, self.notes) = (usage, budget, notes);
    }

    pub fn status(&self) -> ExitStatus {
        self.status
    }

    /// Agents exit with 0 or 1 when their money runs out, and with anything when they are told to end.
    /// A signal from the user still counts for more.
    pub fn own_status(&self) -> Option<u8> {
        let is_out_of_money = self.is_out_of_money && self.status.code().is_some();
        self.timed_out.then_some(TIMED_OUT).or(is_out_of_money.then_some(OUT_OF_MONEY))
    }

    pub fn without_variables(self) -> Self {
        Self { withheld: Vec::new(), ..self }
    }

    /// The command's status matters more than a terminal that has gone.
    pub fn print(&self, is_quiet: bool) {
        let out = &mut io::stderr().lock();
        if !is_quiet {
            self.write(out).ok();
        }
        for notice in &self.notices {
            writeln!(out, "{}{notice}", if is_quiet { "postern: " } else { "  " }).ok();
        }
    }

    /// The sandbox may have left a symlink at the file's path, which is replaced and not followed.
    pub fn save(&self) -> anyhow::Result<()> {
        let Some(path) = &self.file else { return Ok(()) };
        let text = harmless_json(&format!("{:#}\n", self.as_json()));
        let written = match is_stream(path) {
            true => File::options()
                .append(true)
                .open(path)
                .and_then(|mut it| it.write_all(text.as_bytes())),
            false => FolderEntry::with_parents("/".as_ref(), path)
                .and_then(|it| it.write(text.as_bytes())),
        };
        written.with_context(|| format!("cannot write the summary to {}", path.display()))
    }

    fn as_json(&self) -> Value {
        let host = |(row, count): (&Row, &u64)| {
            let advice = Some(&row.advice).filter(|it| !it.is_empty());
            json!({ "host": row.host, "status": row.status.as_str(), "count": count, "advice": advice })
        };
        let of_command = self.status.code().or(self.status.signal().map(|number| 128 + number));
        json!({
            "session": self.session,
            "outcome": match self.own_status() {
                Some(TIMED_OUT) => "timeout",
                Some(_) => "budget_exhausted",
                None => "exited",
            },
            "exit_status": self.own_status().map(i32::from).or(of_command),
            "command_status": of_command,
            "cost_usd": self.usage.cost_usd,
            "budget_usd": self.budget,
            "tokens": self.usage.tokens,
            "estimated_calls": self.estimated,
            "unpriced_calls": self.unpriced,
            "hosts": Vec::from_iter(self.rows_to_show().into_iter().map(host)),
            "hosts_are_partial": self.is_partial,
            "files": self.notices,
            "withheld": self.withheld,
            "notes": self.notes,
        })
    }

    fn rows_to_show(&self) -> Vec<(&Row, &u64)> {
        // A refused lookup is followed by a refused connection, which says more.
        let is_told_better = |row: &Row| {
            row.is_lookup
                && self.rows.keys().any(|other| !other.is_lookup && other.host == row.host)
        };
        let mut rows: Vec<_> = self.rows.iter().filter(|(row, _)| !is_told_better(row)).collect();
        rows.sort_by_key(|(row, count)| (row.status, std::cmp::Reverse(**count)));
        rows
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (rows, mut cells) = (self.rows_to_show(), Vec::new());
        for rows in rows.chunk_by(|a, b| a.0.status == b.0.status) {
            let status = format!("  {}", rows[0].0.status.as_str());
            for (row, count) in rows.iter().take(ROWS_SHOWN) {
                cells.push(vec![
                    status.clone(),
                    row.host.clone(),
                    format!("{count}×"),
                    row.advice.clone(),
                ]);
            }
            if rows.len() > ROWS_SHOWN {
                cells.push(vec![status, format!("and {} more", rows.len() - ROWS_SHOWN)]);
            }
        }

        let Usage { cost_usd, tokens, .. } = self.usage;
        let cap = self.budget.map(|budget| format!(" of ${budget}")).unwrap_or_default();
        let input = tokens.input + tokens.cache_read + tokens.cache_write;
        write!(out, "postern: ")?;
        if self.budget.is_some() || input > 0 {
            let spent = match (self.unpriced, cost_usd) {
                (0, _) => format!("${cost_usd}"),
                (_, Usd::ZERO) => "an unknown amount".to_owned(),
                _ => format!("at least ${cost_usd}"),
            };
            write!(out, "Spent {spent}{cap} ({input} tokens in, {} out). ", tokens.output)?;
        }
        writeln!(out, "{}", if cells.is_empty() { "Nothing used the network." } else { "Hosts:" })?;
        table(out, &cells)?;
        if self.unpriced > 0 {
            writeln!(
                out,
                "  Model calls with no price: {}. A [price] in a config gives one.",
                self.unpriced
            )?;
        }
        if self.estimated > 0 {
            writeln!(out, "  Model calls whose price or usage is estimated: {}.", self.estimated)?;
        }
        if self.is_partial {
            writeln!(out, "  There were too many to list them all.")?;
        }
        if !self.withheld.is_empty() {
            let names = printable(&self.withheld.join(", "));
            writeln!(out, "  Withheld variables (pass one with --env NAME): {names}")?;
        }
        if self.timed_out {
            writeln!(out, "  The command ran out of time, and was ended.")?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "  {note}"))
    }
}

impl Row {
    fn of(line: &Line, provider_tools: &Globs) -> Self {
        let status = match (line.decision, line.code) {
            (Outcome::Deny, _) => Status::Refused,
            (_, Some(_)) => Status::Failed,
            (Outcome::Observe, None) => Status::Observed,
            (Outcome::Allow, None) => Status::Reached,
        };
        let host = line.host.clone().unwrap_or_else(|| "(unreadable)".into());
        let advice = match status {
            Status::Reached => None,
            _ => provider_tool_flag(line, provider_tools).or_else(|| advice(line)),
        };
        Self { status, host, is_lookup: line.kind == Kind::Dns, advice: advice.unwrap_or_default() }
    }
}

/// The command chose the tool's name, so only a plain one is offered for pasting.
fn provider_tool_flag(line: &Line, granted: &Globs) -> Option<String> {
    let tool = line.details.provider_tools.iter().find(|tool| !granted.contains(tool))?;
    let is_plain = tool.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    (line.code == Some(Code::NotAllowed) && is_plain).then(|| format!("--provider-tool {tool}"))
}

impl Status {
    fn as_str(self) -> &'static str {
        match self {
            Self::Reached => "reached",
            Self::Observed => "observed",
            Self::Failed => "failed",
            Self::Refused => "refused",
        }
    }
}
