//! Commands for those who write the policy.

mod audit;
mod check;
mod explain;
mod init;
mod learn;
mod presets;
mod proposal;
mod replay;

use super::{CommandResult, Global};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a commented starter config
    Init,
    /// Validate the config and run its [[test]] cases
    Check(check::Args),
    /// Show the decision for a request, and the line behind it
    Explain(Box<explain::Args>),
    /// Propose rules that cover what an audit log shows as refused or observed
    Learn(learn::Args),
    /// List the requests of an audit log that this config would decide differently
    Replay(replay::Args),
    /// List the built-in services and @lists, or what one of them holds
    Presets(presets::Args),
}

impl Command {
    pub fn run(self, global: &Global) -> CommandResult {
        let config = global.config.as_deref();
        match self {
            Self::Init => init::run(config),
            Self::Check(args) => args.run(config),
            Self::Explain(args) => args.run(config),
            Self::Learn(args) => args.run(config),
            Self::Replay(args) => args.run(config),
            Self::Presets(args) => args.run(),
        }
    }
}

/// For a command that has nothing to say without a file.
fn existing_config(named: Option<&std::path::Path>) -> anyhow::Result<std::path::PathBuf> {
    crate::config::Config::locate(named).ok_or_else(|| {
        anyhow::anyhow!("there is no postern.toml here: name a config with --config, or write one with `postern init`")
    })
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
