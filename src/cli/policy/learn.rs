//! `postern learn`

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use super::audit;
use super::proposal::{Proposal, Style, Suggestion};
use crate::cli::CommandResult;
use crate::config::{self, Config};
use crate::domain::{Code, Segment};
use crate::policy::{Action, Cost, Decision, Facts, Policy, Profile, Verdict};
use crate::telemetry::{self, Kind, Line};

#[derive(clap::Args)]
pub struct Args {
    /// Audit logs; `-` is standard input, and a .gz file is unpacked
    #[arg(required = true, value_name = "AUDIT_FILE")]
    files: Vec<PathBuf>,
    /// Read only the lines of this profile
    #[arg(long, short)]
    profile: Option<String>,
    /// Propose whole hosts, or the paths that were used on them
    #[arg(long, value_parser = ["host", "path"], default_value = "host")]
    by: String,
    /// Propose *.DOMAIN for this many hosts below one domain, unless anybody can register names there
    #[arg(long, value_name = "HOSTS", value_parser = clap::value_parser!(u16).range(2..))]
    wildcards: Option<u16>,
}

impl Args {
    pub fn run(self, named: Option<&Path>) -> CommandResult {
        let policy = Config::load(named)?.policy;
        let blank = Arc::new(Profile::new(""));
        let find_suggestion = |line: Line| {
            let is_wanted = line.decision == telemetry::Outcome::Observe
                || matches!(line.code, Some(Code::NotAllowed | Code::ApprovalPending));
            let name = audit::profile_name(&policy, &line).filter(|_| is_wanted)?;
            let name: Segment = name
                .parse()
                .ok()
                .filter(|_| self.profile.as_ref().is_none_or(|only| only == name))?;
            let suggestion =
                suggestion(&policy, policy.profile(name.as_str()).unwrap_or(&blank), &line)?;
            Some((name, suggestion, line.count))
        };
        let mut proposals = BTreeMap::<Segment, Proposal>::new();
        audit::scan(&self.files, find_suggestion, |(name, suggestion, count)| {
            proposals.entry(name).or_default().add(suggestion, count)
        })?;

        let mut out = BufWriter::new(io::stdout().lock());
        if proposals.is_empty() {
            writeln!(
                out,
                "# Nothing to add: the config allows, or denies by a rule, all that this log shows."
            )?;
        } else {
            writeln!(out, "# Sandboxes chose these hosts: read each line before you adopt it.")?;
            writeln!(out, "# Each key here replaces the profile's own, whose entries it repeats.")?;
        }
        let style =
            Style { by_path: self.by == "path", wildcards: self.wildcards.map(usize::from) };
        for (name, proposal) in proposals {
            proposal.write(
                &mut out,
                name.as_str(),
                policy.profile(name.as_str()).unwrap_or(&blank),
                style,
            )?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// What the profile lacks for a request. `None` if it has it by now, or denies it on purpose.
fn suggestion(policy: &Arc<Policy>, profile: &Arc<Profile>, line: &Line) -> Option<Suggestion> {
    if line.kind == Kind::Postgres {
        let Verdict::Decided(decision) = audit::evaluate(policy, profile, line, None)? else {
            return None;
        };
        let refusal = decision.action.refusal().filter(|it| it.code == Code::NotAllowed)?;
        return Some(match decision.operation.filter(|_| line.services.is_none()) {
            Some((service, _)) => Suggestion::Operation(service.name.to_string()),
            None => Suggestion::Choice(refusal.clone()),
        });
    }
    let facts = line.facts()?;
    let decision = match audit::evaluate(policy, profile, line, Some(&facts))? {
        Verdict::Decided(decision) => decision,
        Verdict::Inspect(_) if line.rule.is_none() && line.operation.is_none() => {
            return Some(rule_for(facts));
        }
        Verdict::Inspect(_) => return None,
    };
    let Decision { action, rule, operation, .. } = decision;
    let refusal = match action {
        Action::Observe => return Some(rule_for(facts)),
        Action::Refuse(refusal) if refusal.code == Code::NotAllowed => refusal,
        _ => return None,
    };
    let needs_secret = facts.credential.placeholder.is_some();
    Some(match operation {
        // A limit on a grant, or the session's own narrowing, was somebody's choice.
        _ if rule.is_some() || (needs_secret && line.services.is_some()) => {
            Suggestion::Choice(refusal)
        }
        Some((service, operation)) if needs_secret || operation.cost != Cost::Free => {
            Suggestion::Operation(format!("{}.{}", service.name, operation.name))
        }
        None if needs_secret => Suggestion::Choice(refusal),
        _ => rule_for(facts),
    })
}

fn rule_for(facts: Facts) -> Suggestion {
    config::list_allowing(&facts).map_or_else(|| Suggestion::Rule(facts), Suggestion::List)
}
