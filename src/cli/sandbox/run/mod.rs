//! `postern run`

mod advice;
mod agents;
mod asking;
mod configs;
mod environment;
mod launch;
mod logins;
mod loopback;
mod quiet;
mod secrets;
mod summary;
mod view;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;

pub use configs::{TrustArgs, is_trusted_here, load as load_run_config, trust};
pub use launch::{Launch, launch};

use crate::cli::user_files::UserFiles;
use crate::cli::{CommandResult, Global, block_on};
use crate::config::RunFlags;
use crate::domain::{Segment, Usd};
use crate::policy::Policy;
use crate::sandbox::confine::{Confined, PublishedPort, exit_like};

#[derive(clap::Args)]
pub struct Args {
    /// The agent that the command starts, if that is not the command's own name
    #[arg(long, value_name = "NAME", value_parser = agents::names())]
    agent: Vec<String>,
    /// Let requests through, with no secret: a host, 'GET host/path/**', or a list such as @npm
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Grant a service, or some of its operations: anthropic, openai, 'github.get*'
    #[arg(long, value_name = "GLOB")]
    service: Vec<String>,
    /// Where a service's key is, as in openai=file:key.txt or 'openai=command:pass llm' [default: its usual variable]
    #[arg(long, value_name = "SERVICE=REF")]
    secret: Vec<String>,
    /// Relay connections unread, for SSH and databases; localhost:PORT reaches this machine's
    #[arg(long, value_name = "HOST:PORT")]
    tunnel: Vec<String>,
    /// Publish a port of the sandbox on this machine's loopback
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    port: Vec<PublishedPort>,
    /// Let the model's provider run a tool that goes round the allowlist, such as web_search
    #[arg(long, value_name = "GLOB")]
    provider_tool: Vec<String>,
    /// The most that model calls may cost
    #[arg(long, value_name = "USD")]
    budget: Option<Usd>,
    /// Also spend from this pool, which `postern pool set` has made
    #[arg(long, value_name = "NAME")]
    pool: Option<Segment>,
    /// Start from this profile of the config
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Let through what no rule allows, and list it
    #[arg(long)]
    observe: bool,
    /// Keep its requests and responses, for `postern session export` and the console
    #[arg(long)]
    capture: bool,
    /// Hold what no rule allows until you decide, with `postern approvals` in another terminal
    #[arg(long)]
    ask: bool,
    /// Show a file or folder. What the command writes there does not reach it
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the command change a file or folder outside the project, or a protected one inside
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Hide a file or folder that would be shown
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Show a login, a settings file or a socket as it is, with its secrets
    #[arg(long, value_name = "PATH")]
    reveal: Vec<PathBuf>,
    /// Pass on a variable that would be withheld because its name suggests a credential
    #[arg(long, value_name = "NAME")]
    env: Vec<OsString>,
    /// End the command after this long, such as 30m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    timeout: Option<Duration>,
    /// Append a line for each request to this file, for `postern learn`
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Write the summary to this file too, as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Print nothing of the summary but what was done to your files
    #[arg(long, short)]
    quiet: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> CommandResult {
    let confined = Confined::start()?;
    let user = UserFiles::find()?;
    let file = configs::load(global, args.profile.as_deref(), &user)?;
    let (typed, command) = args.into_flags()?;
    let mut flags = file.run.flags.clone().under(typed);
    let without_agents = file.with_flags(&flags)?;
    let added = agents::add(&mut flags, &command, &without_agents.policy, &user)?;
    for warning in added.warnings.iter().chain(&void_tunnels(&without_agents.policy)) {
        writeln!(io::stderr(), "postern: {warning}")?;
    }
    let profile = without_agents.policy.profile("run");
    let host_ports = profile.map(|it| loopback::host_ports(it)).transpose()?.unwrap_or_default();
    loopback::add_rules(&mut flags, &host_ports);
    let mut config = file.with_flags(&flags)?;
    loopback::allow_dialling(&mut config, &host_ports);
    let notes =
        Vec::from_iter(file.keys_for_servers(&flags).map(|keys| {
            format!("These settings apply to `postern serve`, and not to a run: {keys}.")
        }));
    let project = view::current_folder()?;
    let run = Launch { config, flags: &flags, command, project, user: &user, host_ports, notes };
    let summary = block_on(launch(confined, run))?;
    summary.print(flags.quiet == Some(true));
    summary.save()?;
    Ok(summary.own_status().map_or_else(|| exit_like(summary.status()), ExitCode::from))
}

/// A service's host is always read, also if the run is not granted that service.
fn void_tunnels(policy: &Policy) -> Vec<String> {
    let rules = policy.profile("run").into_iter().flat_map(|it| it.tunnel.rules());
    let warnings = rules.filter_map(|rule| {
        let host = rule.site.host.single()?;
        let service = &policy.services_at(&host).next()?.name;
        Some(format!(
            "{host} is not tunnelled, as it is a host of the service `{service}`. \
             Move that to a file which you give with --config only when you need it"
        ))
    });
    warnings.collect()
}

impl Args {
    fn into_flags(self) -> anyhow::Result<(RunFlags, Vec<OsString>)> {
        // Not left to clap, which would quote a key that was pasted here.
        let pair = |text: &String| match text.split_once('=') {
            Some((service, reference)) => Ok((service.trim().into(), reference.into())),
            None => bail!("write --secret as SERVICE=env:NAME or SERVICE=file:PATH"),
        };
        let flags = RunFlags {
            secrets: self.secret.iter().map(pair).collect::<Result<_, _>>()?,
            profile: self.profile,
            agent_names: self.agent,
            agents: Vec::new(),
            allow: self.allow,
            tunnel: self.tunnel,
            services: self.service,
            provider_tools: self.provider_tool,
            budget: self.budget,
            observe: self.observe.then_some(true),
            capture: self.capture.then_some(true),
            ask: self.ask.then_some(true),
            pool: self.pool,
            ports: self.port,
            read: self.read,
            write: self.write,
            hide: self.hide,
            reveal: self.reveal,
            env: self.env,
            timeout: self.timeout,
            audit: self.audit,
            summary: self.summary,
            quiet: self.quiet.then_some(true),
        };
        Ok((flags, self.command))
    }
}

/// A bare number is seconds, as for `timeout`.
fn timeout(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().map(Duration::from_secs).ok().or(humantime::parse_duration(text).ok());
    time.filter(|it| !it.is_zero()).ok_or("give a time above zero, such as 90s, 30m or 8h")
}
