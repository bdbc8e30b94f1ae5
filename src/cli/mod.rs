//! The command line: one file a command, grouped by who types it.

mod operate;
mod policy;
mod sandbox;
mod serve;
pub mod terminal;
mod user_files;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::{CommandFactory, Parser};

/// A command's exit status: success for yes, [`NO`] for a negative answer. An error exits with 2.
pub type CommandResult = anyhow::Result<ExitCode>;

pub const NO: ExitCode = ExitCode::FAILURE;

/// An egress proxy for sandboxes that run untrusted AI agents
#[derive(Parser)]
#[command(name = "postern", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
pub struct Global {
    /// The config file [default: postern.toml, then /etc/postern/postern.toml]
    #[arg(long, short, global = true, env = "POSTERN_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the proxy
    Serve(serve::Args),
    /// Replace the running proxy with the program that is now installed, and drop no connection
    Upgrade,
    #[command(flatten)]
    Sandbox(sandbox::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Operate(operate::Command),
    /// Print the admin API's OpenAPI document
    Openapi,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Man {
        /// Such as ~/.local/share/man/man1
        folder: PathBuf,
    },
}

pub fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let outcome = match command {
        Command::Serve(args) => serve::run(&global, args),
        Command::Upgrade => serve::upgrade(&global),
        Command::Sandbox(command) => command.run(&global),
        Command::Policy(command) => command.run(&global),
        Command::Operate(command) => command.run(&global),
        Command::Openapi => openapi(),
        Command::Completions { shell } => completions(shell),
        Command::Man { folder } => man_pages(&folder),
    };
    outcome.unwrap_or_else(|error| {
        let closed_pipe = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
        if error.downcast_ref().is_some_and(closed_pipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("postern: {error:#}");
        ExitCode::from(2)
    })
}

fn openapi() -> CommandResult {
    let document = format!("{:#}\n", crate::admin::document());
    io::Write::write_all(&mut io::stdout(), document.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: clap_complete::Shell) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "postern", &mut script);
    io::Write::write_all(&mut io::stdout(), &script)?;
    Ok(ExitCode::SUCCESS)
}

fn man_pages(folder: &Path) -> CommandResult {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// The values of a flag that takes `KEY=VALUE`.
fn pairs(typed: &[String]) -> anyhow::Result<BTreeMap<&str, &str>> {
    let mut pairs = BTreeMap::new();
    for pair in typed {
        let (key, value) = pair.split_once('=').with_context(|| format!("{pair:?} has no `=`"))?;
        ensure!(pairs.insert(key, value).is_none(), "{key:?} is given twice");
    }
    Ok(pairs)
}

/// Runs the async part of a command on the calling thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
