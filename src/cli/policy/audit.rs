//! Reading an audit log on all cores, and evaluating its lines again.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, bail};

use super::counted;
use crate::domain::Via;
use crate::policy::{Details, Facts, Inspection, Intent, Permissions, Policy, Profile, Verdict};
use crate::telemetry::{Kind, Line};

/// What each core is given at a time.
const BATCH: u64 = 4 << 20;
/// The rest of a longer line counts as another line, and neither can be read.
const MAX_LINE: u64 = 16 << 20;

/// Runs `map` on each line, on many threads, and passes its results to `keep`, in order.
pub fn scan<T: Send>(
    paths: &[PathBuf],
    map: impl Fn(Line) -> Option<T> + Sync,
    mut keep: impl FnMut(T),
) -> anyhow::Result<()> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    for path in paths {
        let name = path.display();
        let (mut input, size) = open(path).with_context(|| format!("cannot read {name}"))?;
        let (mut bytes, mut lines, mut unreadable) = (0, 0, 0);
        loop {
            let batches: io::Result<Vec<Vec<u8>>> = (0..cores).map(|_| batch(&mut input)).collect();
            let batches = batches.with_context(|| format!("cannot read {name}"))?;
            if batches[0].is_empty() {
                break;
            }
            let outcomes: Vec<_> = thread::scope(|scope| {
                let workers: Vec<_> =
                    batches.iter().map(|batch| scope.spawn(|| read_lines(batch, &map))).collect();
                workers
                    .into_iter()
                    .map(|worker| worker.join().expect("mapping a line does not panic"))
                    .collect()
            });
            for result in outcomes.into_iter().flatten() {
                lines += 1;
                match result {
                    Ok(found) => found.into_iter().for_each(&mut keep),
                    Err(_) => unreadable += 1,
                }
            }
            bytes += batches.iter().map(|batch| batch.len() as u64).sum::<u64>();
            let percent = (100 * bytes).checked_div(size).map(|it| format!(", {}%", it.min(100)));
            let percent = percent.unwrap_or_default();
            show_progress(&format!("{name}: {}{percent}", counted(lines, "line")));
        }
        show_progress("");
        match unreadable {
            0 => {}
            all if all == lines => {
                bail!("{name} is not an audit log: none of its lines can be read")
            }
            some => eprintln!(
                "postern: {name}: skipped {} that could not be read",
                counted(some, "line")
            ),
        }
    }
    Ok(())
}

/// With its size, or 0 where that is not known.
fn open(path: &Path) -> io::Result<(Box<dyn BufRead>, u64)> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin().lock()), 0));
    }
    let file = File::open(path)?;
    if path.extension().is_some_and(|extension| extension == "gz") {
        return Ok((Box::new(BufReader::new(flate2::read::MultiGzDecoder::new(file))), 0));
    }
    let size = file.metadata()?.len();
    Ok((Box::new(BufReader::new(file)), size))
}

/// Whole lines. Empty at the end.
fn batch(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(BATCH as usize + 4096);
    input.take(BATCH).read_to_end(&mut bytes)?;
    input.take(MAX_LINE).read_until(b'\n', &mut bytes)?;
    Ok(bytes)
}

fn read_lines<T>(batch: &[u8], map: impl Fn(Line) -> T) -> Vec<serde_json::Result<T>> {
    let text = String::from_utf8_lossy(batch);
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    let parse = |line: &str| match serde_json::from_str(line) {
        // A last line with no end is still being written, or was truncated by a crash.
        Err(why) if why.is_eof() && batch.ends_with(line.as_bytes()) => None,
        result => Some(result.map(&map)),
    };
    lines.filter(|line| !line.is_empty()).filter_map(parse).collect()
}

fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

/// The name in the config of the profile that a line was evaluated under. `postern run` calls it `run`.
///
/// `None` for a line that no profile applied to.
pub fn profile_name<'a>(policy: &Policy, line: &'a Line) -> Option<&'a str> {
    let is_for_postern = line.host.as_deref() == Some(crate::ingress::OWN_NAME);
    let name = line.profile.as_deref().filter(|_| !is_for_postern)?;
    Some(if name == "run" && policy.profile(name).is_none() { "default" } else { name })
}

/// `None` for a tunnel that would now be read, which leaves nothing to evaluate.
pub fn evaluate(
    policy: &Arc<Policy>,
    profile: &Arc<Profile>,
    line: &Line,
    facts: Option<&Facts>,
) -> Option<Verdict> {
    let mut permissions = Permissions::new(policy, profile, line.session.as_ref()?, &line.vars)
        .with_grants(&line.grants, line.time);
    if let Some(globs) = &line.services {
        permissions = permissions.narrowed(globs);
    }
    // The line has only the grants that it could use. Whether a budget would refuse it is not up to
    // the rules.
    let evaluate = |intent| permissions.evaluate_among(&intent, false, &|_| true);
    if let Some(facts) = line.postgres() {
        let is_tunnel = permissions.relays_unread(&facts.to);
        let intent =
            if is_tunnel { Intent::Tunnel(facts.to) } else { Intent::Postgres(facts.into()) };
        return Some(evaluate(intent));
    }
    let may_tunnel = line.kind == Kind::Tunnel
        || (permissions.has_tunnels()
            && matches!(line.via, Via::Transparent | Via::Connect | Via::Socks));
    let was_approved = line.kind == Kind::Tunnel && !line.grants.is_empty();
    let is_tunnel = |to: &_| was_approved || (may_tunnel && permissions.relays_unread(to));
    if let Some(to) = line.authority().filter(is_tunnel) {
        return Some(evaluate(Intent::Tunnel(to)));
    }
    let mut facts = facts?.clone();
    policy.redact(&mut facts);
    loop {
        match evaluate(Intent::Request(facts.clone().into())) {
            Verdict::Inspect(Inspection::Scope(scope)) if scope.is_optional() => {
                facts.inspections.push((scope.inspector(), Details::default()))
            }
            verdict => return Some(verdict),
        }
    }
}
