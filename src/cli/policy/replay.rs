//! `postern replay`

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

use super::{audit, counted};
use crate::cli::{CommandResult, NO, terminal};
use crate::config::{self, Config};
use crate::domain::Code;
use crate::policy::{Action, Decision, Policy, Profile, Verdict};
use crate::telemetry::{Kind, Line};

#[derive(clap::Args)]
pub struct Args {
    /// Audit logs; `-` is standard input, and a .gz file is unpacked
    #[arg(required = true, value_name = "AUDIT_FILE")]
    files: Vec<PathBuf>,
    /// Evaluate every line under this profile, not under its own
    #[arg(long, short)]
    profile: Option<String>,
    /// Print one JSON object for each change
    #[arg(long)]
    json: bool,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
struct ChangedDecision {
    /// First, for the JSON. It is 0 until equal changes have been summed.
    count: u64,
    was: &'static str,
    now: &'static str,
    profile: String,
    request: String,
    why: String,
}

impl Args {
    pub fn run(self, named: Option<&Path>) -> CommandResult {
        let policy = Config::load(Some(&super::existing_config(named)?))?.policy;
        let forced =
            self.profile.as_ref().map(|name| config::profile_named(&policy, name)).transpose()?;
        let (replayed, mut changes) =
            (AtomicU64::new(0), foldhash::HashMap::<ChangedDecision, u64>::default());
        let find_change = |line: Line| {
            let name = audit::profile_name(&policy, &line).filter(|_| was_up_to_policy(&line))?;
            replayed.fetch_add(line.count, Ordering::Relaxed);
            let profile = forced.or(policy.profile(name));
            Some((change(&policy, profile, &line)?, line.count))
        };
        audit::scan(&self.files, find_change, |(change, count)| {
            *changes.entry(change).or_default() += count
        })?;

        let differing = changes.values().sum::<u64>();
        let mut changes =
            Vec::from_iter(changes.into_iter().map(|(it, count)| ChangedDecision { count, ..it }));
        changes.sort_unstable_by(|a, b| b.count.cmp(&a.count).then_with(|| a.cmp(b)));
        self.print(changes)?;
        eprintln!(
            "{differing} of {} would be decided differently",
            counted(replayed.into_inner(), "request")
        );
        Ok(if differing > 0 { NO } else { ExitCode::SUCCESS })
    }

    fn print(&self, changes: Vec<ChangedDecision>) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let mut rows =
            vec![["COUNT", "WAS", "NOW", "PROFILE", "REQUEST", "WHY"].map(String::from).to_vec()];
        for change in changes {
            if self.json {
                let json = serde_json::to_string(&change)?;
                writeln!(out, "{}", terminal::harmless_json(&json))?;
            } else {
                let ChangedDecision { count, was, now, profile, request, why } = change;
                rows.push(vec![count.to_string(), was.into(), now.into(), profile, request, why]);
            }
        }
        if rows.len() > 1 {
            terminal::table(&mut out, &rows)?;
        }
        out.flush()
    }
}

/// A refusal for a budget, a rate limit or an address says nothing about the rules.
fn was_up_to_policy(line: &Line) -> bool {
    let by_rules = line.code.is_some_and(Code::is_by_policy);
    matches!(line.kind, Kind::Request | Kind::Tunnel | Kind::Postgres)
        && (line.decision != crate::telemetry::Outcome::Deny || by_rules)
}

fn change(
    policy: &Arc<Policy>,
    profile: Option<&Arc<Profile>>,
    line: &Line,
) -> Option<ChangedDecision> {
    let (was, facts) = (line.decision.as_str(), line.facts());
    let verdict = profile.map(|profile| audit::evaluate(policy, profile, line, facts.as_ref()));
    let (now, why) = match verdict {
        None => ("deny", "the config has no such profile".to_owned()),
        Some(None) if was == "deny" => return None,
        Some(None) => ("unknown", "it would be read, not tunnelled".to_owned()),
        Some(Some(Verdict::Inspect(it))) if Some(it.inspector()) == line.rejected_by => {
            return None;
        }
        Some(Some(Verdict::Inspect(_))) => {
            ("unknown", "it depends on the body, which was not read then".to_owned())
        }
        Some(Some(Verdict::Decided(Decision { action, rule, .. }))) => {
            let now = if action == Action::Tunnel { "allow" } else { action.as_str() };
            match (action, rule) {
                _ if now == was => return None,
                (Action::Refuse(it), rule) if it.code != Code::Denied || rule.is_none() => {
                    (now, it.message)
                }
                (_, rule) => (now, rule.map_or("no rule allows it".into(), |it| it.to_string())),
            }
        }
    };
    let request = match (facts, line.postgres()) {
        (Some(facts), _) => format!("{} {}{}", facts.method, facts.origin, facts.target.path()),
        (_, Some(facts)) => facts.to_string(),
        _ => format!("tunnel {}", line.authority()?),
    };
    let profile = line.profile.clone().unwrap_or_default();
    (now != was).then_some(ChangedDecision { count: 0, was, now, profile, request, why })
}
