//! Commands that confine a sandbox.

mod config_maps;
mod demo;
mod docker;
mod env;
mod firewall;
mod run;

use std::process::ExitCode;

use super::{CommandResult, Global};
use crate::sandbox::confine::{MONITOR_COMMAND, monitor};
pub use run::{is_trusted_here, load_run_config};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a short tour of the real proxy. It needs no key and no internet
    Demo(demo::Args),
    /// Run a command in a sandbox: it changes only its project, and reaches only what you allow
    #[command(after_help = "Example:\n  postern run --budget 5 -- claude")]
    Run(Box<run::Args>),
    /// Let `postern run` use this project's postern.toml, as it is now
    Trust(run::TrustArgs),
    /// Print or load the nftables rules that route sandboxes through Postern
    Firewall(firewall::Args),
    /// Print the variables for a container or pod that gets its session from a label
    Env(env::Args),
    #[command(name = MONITOR_COMMAND, hide = true)]
    Monitor { channel: i32 },
}

impl Command {
    pub fn run(self, global: &Global) -> CommandResult {
        match self {
            Self::Demo(args) => demo::run(&args),
            Self::Run(args) => run::run(*args, global),
            Self::Trust(args) => run::trust(&args, global),
            Self::Firewall(args) => firewall::run(&args, global),
            Self::Env(args) => env::run(&args, global),
            Self::Monitor { channel } => monitor(channel).map(|()| ExitCode::SUCCESS),
        }
    }
}
