//! `postern tail`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::client::{AdminClient, query};
use super::recent::RecentLines;
use crate::admin::audit::{Extent, Gap, LineFilter, LineMatcher};
use crate::cli::CommandResult;
use crate::cli::terminal::{harmless_json, printable};
use crate::server::RunStore;
use crate::telemetry::{Kind, Line};

const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: LineFilter,
    /// How many earlier lines to start with
    #[arg(long, short = 'n', default_value_t = 10)]
    lines: usize,
    /// Stop after the earlier lines
    #[arg(long)]
    no_follow: bool,
    /// Print the audit lines themselves
    #[arg(long)]
    json: bool,
}

pub async fn run(admin: AdminClient, args: Args) -> CommandResult {
    let span = Extent { recent: Some(args.lines), follow: Some(!args.no_follow) };
    let target = format!("audit?{}&{}", query(&args.filter)?, query(&span)?);
    admin
        .lines(&target, |lines| show(lines.split_inclusive(|&byte| byte == b'\n'), args.json))
        .await?;
    ensure!(args.no_follow, "Postern has gone away, or no longer takes this token");
    Ok(ExitCode::SUCCESS)
}

pub async fn of_runs(store: &RunStore, args: Args) -> CommandResult {
    let (matcher, mut recent) =
        (LineMatcher::new(args.filter)?, RecentLines::open(store.recent_lines()));
    let earlier = recent.read()?;
    let earlier: Vec<_> = matcher.lines(&earlier).collect();
    if earlier.len() < args.lines && store.recent_lines().with_added_extension("1").exists() {
        eprintln!(
            "postern: earlier lines may have been dropped; `postern run --audit` keeps them all"
        );
    }
    show(earlier[earlier.len().saturating_sub(args.lines)..].iter().copied(), args.json)?;
    if args.no_follow {
        return Ok(ExitCode::SUCCESS);
    }
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        show(matcher.lines(&recent.read()?), args.json)?;
    }
}

fn show<'a>(lines: impl Iterator<Item = &'a [u8]>, as_json: bool) -> Result<()> {
    let mut shown = Vec::new();
    for line in lines {
        if line.starts_with(b"{\"gap\"") {
            match serde_json::from_slice::<Gap>(line)?.before {
                Some(time) => eprintln!(
                    "postern: this node holds no lines from before {time}; the audit log has them all"
                ),
                None => eprintln!(
                    "postern: some lines came too fast to show; the audit log has them all"
                ),
            }
        } else if as_json {
            shown.extend(harmless_json(str::from_utf8(line)?).bytes());
        } else {
            writeln!(shown, "{}", printable(&describe(line)?))?;
        }
    }
    Ok(io::stdout().write_all(&shown)?)
}

fn describe(line: &[u8]) -> Result<String> {
    let line: Line = serde_json::from_slice(line)?;
    let verb = match line.kind {
        Kind::Request => line.method.as_deref().unwrap_or_default(),
        Kind::Postgres if line.cancel => "cancel",
        other => other.as_str(),
    };
    let port = line.port.filter(|port| ![80, 443].contains(port)).map(|port| format!(":{port}"));
    let path = line.path.or(line.database.map(|name| format!("/{name}")));
    let target: String = [line.host, port, path].into_iter().flatten().collect();
    let outcome = [
        line.status.map(|status| status.to_string()),
        line.code.map(|code| code.to_string()),
        line.error,
        line.details.model,
        line.cost_usd.map(|cost| super::output::spend("$", cost, line.estimated)),
        Some(format!("{:.0}ms", line.duration_ms)),
        (line.count > 1).then(|| format!("({} times)", line.count)),
    ];
    Ok(format!(
        "{} {:<7} {} {verb} {target}  {}",
        line.time.timestamp().strftime("%TZ"),
        line.decision.as_str(),
        line.session.map_or(line.source.to_string(), |id| id.to_string()),
        Vec::from_iter(outcome.into_iter().flatten()).join(" "),
    ))
}
