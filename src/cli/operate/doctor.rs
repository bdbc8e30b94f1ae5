//! `postern doctor`

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;

use super::client::AdminClient;
use super::{output, prices};
use crate::admin::node::{SecretCheck, Secrets, Status};
use crate::cli::terminal::printable;
use crate::cli::{CommandResult, Global, NO};
use crate::config::Config;
use crate::domain::Time;
use crate::pricing::PriceTable;
use crate::sandbox::firewall::{self, DockerStatus, FirewallStatus};

const CA_WARNING_DAYS: u64 = 30;
const PRICES_WARNING_DAYS: u64 = 30;
/// Each connection from a sandbox takes one descriptor, and often another upstream.
const ENOUGH_DESCRIPTORS: u64 = 16_384;
const ENOUGH_DISK: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    found: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warn,
    Fail,
}

fn ok(check: &'static str, found: impl ToString) -> Finding {
    Finding { check, level: Level::Ok, found: found.to_string(), fix: None }
}

fn warn(check: &'static str, found: impl ToString, fix: impl ToString) -> Finding {
    Finding { level: Level::Warn, fix: Some(fix.to_string()), ..ok(check, found) }
}

fn fail(check: &'static str, found: impl ToString, fix: impl ToString) -> Finding {
    Finding { level: Level::Fail, ..warn(check, found, fix) }
}

pub async fn run(global: &Global, args: Args) -> CommandResult {
    let config = Config::load(global.config.as_deref());
    let all_profiles = config.iter().flat_map(|config| config.policy.profiles());
    let max_connections = all_profiles.map(|profile| profile.max_connections).max().unwrap_or(0);
    let has_docker = config.as_ref().is_ok_and(|config| config.docker.is_some());
    let mut findings = match config {
        Ok(config) => vec![profiles(&config), state_folder(&config.state_dir)],
        Err(_) => vec![fail("config", "it cannot be loaded", "run `postern check` to see why")],
    };
    let server = async {
        let admin = AdminClient::find(global).await?;
        anyhow::Ok((admin.get::<Status>("status").await?, admin))
    };
    match server.await {
        Ok((status, admin)) => {
            findings.extend(health(&status));
            findings.extend([ca(&status), descriptors(&status)]);
            findings.extend(admin.get("prices").await.ok().as_ref().map(price_table));
            findings.extend(secrets(&admin).await);
            findings.extend(firewall(&status, max_connections));
        }
        Err(error) => {
            let fix = "the other checks need a running Postern and its admin token";
            findings.push(fail("server", format!("{error:#}"), fix));
        }
    }
    if has_docker {
        findings.extend(docker());
    }
    if args.json { output::json(&findings) } else { output::text(&render(&findings)) }?;
    Ok(if findings.iter().any(|it| it.level == Level::Fail) { NO } else { ExitCode::SUCCESS })
}

fn render(findings: &[Finding]) -> String {
    let lines = findings.iter().map(|Finding { check, level, found, fix }| {
        let mark = ["ok", "warn", "FAIL"][*level as usize];
        let fix = fix.as_ref().map(|fix| format!("{:19}{fix}\n", "")).unwrap_or_default();
        format!("{mark:<6}{check:<13}{}\n{fix}", printable(found))
    });
    lines.collect()
}

fn profiles(config: &Config) -> Finding {
    match config.policy.profiles().find(|profile| profile.observe) {
        _ if config.path.is_none() => {
            warn("config", "there is none, so all is refused", "start with `postern init`")
        }
        Some(profile) => warn(
            "config",
            format!(
                "the profile `{}` only observes: it lets any public host through",
                profile.name
            ),
            "make rules with `postern learn`, then remove its `mode`",
        ),
        None => ok("config", "it is valid"),
    }
}

fn state_folder(path: &Path) -> Finding {
    let (name, check) = (path.display(), "state folder");
    let Ok((folder, disk)) =
        (path.metadata()).and_then(|folder| Ok((folder, nix::sys::statvfs::statvfs(path)?)))
    else {
        return warn(check, format!("{name} cannot be read"), "`postern serve` makes it");
    };
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    let found = format!("{name} has {} MiB free", free >> 20);
    if folder.mode() & 0o077 != 0 {
        fail(check, format!("other users can enter {name}"), format!("run `chmod 700 {name}`"))
    } else if free < ENOUGH_DISK {
        warn(check, found, "free some space: with a full disk, model calls are refused")
    } else {
        ok(check, found)
    }
}

fn health(status: &Status) -> Vec<Finding> {
    let listeners = status.listeners.iter().map(|(name, at)| format!("{name} {at}"));
    let checks = [
        (status.ready, "server", "serving", "not ready", "it is draining, or see the other checks"),
        (
            status.last_reload_ok,
            "reload",
            "the policy in force is the latest that was read",
            "the last reload failed, so an older policy is in force",
            "see its log, or run `postern check`",
        ),
        (
            status.store_up,
            "store",
            "it can be written",
            "it cannot be written, so model calls and new sessions are refused",
            "its log has the cause: check the disk, or the database",
        ),
        (
            status.audit_up,
            "audit log",
            "it can be written",
            "it is blocked, so requests are refused",
            "check its disk, or whatever reads its pipe",
        ),
    ];
    let findings = checks.map(|(well, check, good, bad, fix)| match well {
        true => ok(check, good),
        false => fail(check, bad, fix),
    });
    findings.into_iter().chain([ok("listeners", Vec::from_iter(listeners).join(", "))]).collect()
}

fn ca(status: &Status) -> Finding {
    let days = status.ca_expires_at.since(Time::now()).as_secs() / 86_400;
    let (found, fix) = (format!("{days} days are left"), "run `postern ca rotate`, or renew [ca]");
    match days {
        0 => fail("CA", found, fix),
        1..CA_WARNING_DAYS => warn("CA", found, fix),
        _ => ok("CA", found),
    }
}

fn price_table(table: &PriceTable) -> Finding {
    let found = format!("the table is {}", prices::age(table));
    let is_old = Time::now().since(table.updated_at).as_secs() / 86_400 >= PRICES_WARNING_DAYS;
    if let Some(problem) = &table.problem {
        let fix =
            "fix `source` under [prices], or the route to it; `postern prices update` tries it";
        warn("prices", format!("{found}, and cannot be refreshed: {problem}"), fix)
    } else if let Some(model) = table.implausible.first() {
        let fix = "`postern prices` lists them; where the new value is right, add a [price]";
        warn("prices", format!("implausible values are ignored, as for {model}"), fix)
    } else if is_old {
        warn("prices", found, "a cap is only as right as the prices: set `source` under [prices]")
    } else {
        ok("prices", found)
    }
}

fn descriptors(status: &Status) -> Finding {
    let (open, most) = (status.open_descriptors, status.max_descriptors);
    let found = format!("{open} of {most} are in use");
    match most < ENOUGH_DESCRIPTORS || open > most / 5 * 4 {
        true => warn("descriptors", found, "raise the hard limit: LimitNOFILE, or `ulimit -Hn`"),
        false => ok("descriptors", found),
    }
}

async fn secrets(admin: &AdminClient) -> Vec<Finding> {
    let finding = |SecretCheck { service, reference, tried, problem }| match problem {
        Some(why) => fail(
            "secret",
            format!("{service}: {why}"),
            format!("the server must be able to read {reference}"),
        ),
        None if tried => ok("secret", format!("{service}: {reference} can be read")),
        None => ok("secret", format!("{service}: {reference} varies by session, so was not tried")),
    };
    match admin.get::<Secrets>("secrets").await {
        Ok(checked) => checked.secrets.into_iter().map(finding).collect(),
        Err(error) => vec![warn("secret", "none was tried", error)],
    }
}

fn firewall(status: &Status, max_connections: u32) -> Vec<Finding> {
    let apply = "run `postern firewall --interface 'tap*' --apply`, with the sandboxes' interfaces";
    if let Some(problem) = &status.firewall_problem {
        return vec![fail(
            "firewall",
            problem,
            format!(
                "start postern-firewall.service, or {apply}. With no sandboxes here, add --remove"
            ),
        )];
    }
    if !status.listeners.contains_key("transparent") {
        return Vec::new();
    }
    let Some(tables) = firewall::loaded() else {
        return vec![warn("firewall", "the rules cannot be read", "run this as root, with `nft`")];
    };
    let mut findings =
        Vec::from_iter(tables.iter().map(|table| table_finding(table, status, max_connections)));
    let Some(helper) = FirewallStatus::read() else {
        let found = match tables.is_empty() {
            true => "no rules are loaded, so nothing here makes a sandbox use Postern",
            false => "nothing would restore the rules after a flush",
        };
        findings.insert(0, warn("firewall", found, apply));
        return findings;
    };
    let missing = helper.missing_from(&tables);
    findings.extend(missing.map(|table| fail("firewall", format!("{table} is missing"), apply)));
    findings.extend(helper.unguarded.map(|why| {
        let found = format!("a flush would let packets out until the rules are back: {why}");
        warn("firewall", found, "use Linux 5.12 and nftables 0.9.9, or later")
    }));
    findings
}

/// The helper's messages say what to do.
fn docker() -> Vec<Finding> {
    let is_running = FirewallStatus::read().is_some_and(|helper| helper.problem().is_none());
    let Some(DockerStatus { failure, warnings }) = DockerStatus::read().filter(|_| is_running)
    else {
        let fix = "start postern-firewall.service, or `postern firewall --watch`";
        return vec![fail("docker", "no helper follows it, so new containers are cut off", fix)];
    };
    let state = match failure {
        Some(why) => Finding { level: Level::Fail, ..ok("docker", why) },
        None => ok("docker", "the helper follows it"),
    };
    let warnings =
        warnings.into_iter().map(|it| Finding { level: Level::Warn, ..ok("docker", it) });
    [state].into_iter().chain(warnings).collect()
}

fn table_finding(table: &str, status: &Status, max_connections: u32) -> Finding {
    let name = table.split_whitespace().next().unwrap_or_default();
    let targets =
        table.lines().filter(|rule| rule.contains(" redirect ") || rule.contains(" dnat ip"));
    let ports = Vec::from_iter(targets.filter_map(|rule| rule.rsplit(':').next()?.parse().ok()));
    let missed = ["transparent", "dns"].into_iter().find(|listener| {
        status.listeners.get(*listener).is_some_and(|at| !ports.contains(&at.port()))
    });
    let limit = table.split("ct count over ").nth(1).and_then(|rest| rest.split(' ').next());
    let again = "run `postern firewall --apply` again for those interfaces, with this config";
    match missed {
        None if limit
            .and_then(|it| it.parse().ok())
            .is_some_and(|it: u32| it < max_connections) =>
        {
            fail("firewall", format!("{name} allows fewer than `max_connections`"), again)
        }
        None => ok("firewall", format!("{name} sends its interfaces to this Postern")),
        Some(listener) => {
            fail("firewall", format!("{name} sends nothing to the `{listener}` listener"), again)
        }
    }
}
