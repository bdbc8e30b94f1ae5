//! `postern run`

mod advice;
mod agents;
mod conceal;
mod environment;
mod launch;
mod quiet;
mod secrets;
mod summary;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::bail;

pub use launch::{Options, launch};

use crate::cli::{CommandResult, Global, block_on};
use crate::config::{Config, RunFlags};
use crate::domain::Usd;
use crate::sandbox::confine::{Confined, exit_like};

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
    /// Where a service's key is, as in openai=file:key.txt [default: its usual variable]
    #[arg(long, value_name = "SERVICE=REF")]
    secret: Vec<String>,
    /// Relay connections unread, for SSH, databases and pinned certificates
    #[arg(long, value_name = "HOST:PORT")]
    tunnel: Vec<String>,
    /// Let the model's provider run a tool that goes round the allowlist, such as web_search
    #[arg(long, value_name = "GLOB")]
    provider_tool: Vec<String>,
    /// The most that model calls may cost
    #[arg(long, value_name = "USD")]
    budget: Option<Usd>,
    /// Start from this profile of the config
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Let through what no rule allows, and list it
    #[arg(long)]
    observe: bool,
    /// Print no summary
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args, global: &Global) -> CommandResult {
    let confined = Confined::start()?;
    let mut flags = args.flags()?;
    let file = Config::load_or_empty(args.config_path(global).as_deref())?;
    let without_agents = file.with_flags(&flags)?;
    for warning in agents::add(&mut flags, &args, &without_agents.policy)? {
        writeln!(io::stderr(), "postern: {warning}")?;
    }
    let config = file.with_flags(&flags)?;
    let (status, summary) = block_on(launch(confined, config, &args.options))?;
    if !args.quiet {
        summary.print();
    }
    Ok(exit_like(status))
}

impl Args {
    /// A `postern.toml` that merely lies in the folder may have come with untrusted code, and could
    /// send the caller's keys anywhere. It counts only when asked for.
    fn config_path(&self, global: &Global) -> Option<PathBuf> {
        global.config.clone().or_else(|| self.profile.as_ref().and_then(|_| Config::locate(None)))
    }

    fn flags(&self) -> anyhow::Result<RunFlags> {
        // Not left to clap, which would quote a key that was pasted here.
        let pair = |text: &String| match text.split_once('=') {
            Some((service, reference)) => Ok((service.trim().into(), reference.into())),
            None => bail!("write --secret as SERVICE=env:NAME or SERVICE=file:PATH"),
        };
        Ok(RunFlags {
            profile: self.profile.clone(),
            agents: Vec::new(),
            allow: self.allow.clone(),
            tunnel: self.tunnel.clone(),
            services: self.service.clone(),
            secrets: self.secret.iter().map(pair).collect::<Result<_, _>>()?,
            provider_tools: self.provider_tool.clone(),
            budget: self.budget,
            observe: self.observe,
        })
    }
}
