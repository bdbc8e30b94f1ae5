//! `postern ca`

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use http::Method;
use serde::de::IgnoredAny;

use super::client::AdminClient;
use super::output;
use crate::cli::{CommandResult, Global};
use crate::config::Config;
use crate::tls::Ca;

const TRUST_SCRIPT: &str = include_str!("../../../certs/trust.sh");

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Replace Postern's own CA. Running sandboxes keep working
    Rotate,
    /// Make this machine or image trust the CA. Run it in the sandbox's image, not on Postern's host
    Trust {
        /// What `postern ca` printed
        ca_file: PathBuf,
        /// [default: each one that is found]
        #[arg(value_parser = ["system", "java", "chromium"])]
        stores: Vec<String>,
    },
    /// Print `postern ca trust` as a shell script, for an image that has no Postern
    Script,
}

pub async fn run(global: &Global, args: Args) -> CommandResult {
    let config = || Config::load(global.config.as_deref());
    match args.action {
        None => output::text(&certificate(&config()?)?),
        Some(Action::Rotate) => rotate(global, &config()?).await,
        Some(Action::Trust { ca_file, stores }) => trust(&ca_file, &stores),
        Some(Action::Script) => output::text(TRUST_SCRIPT),
    }
}

fn trust(ca_file: &Path, stores: &[String]) -> CommandResult {
    let mut script = Command::new("sh");
    script.args(["-c", TRUST_SCRIPT, "postern"]).arg(std::path::absolute(ca_file)?).args(stores);
    ensure!(script.status().context("cannot run sh")?.success(), "the CA is not trusted");
    Ok(ExitCode::SUCCESS)
}

/// Postern's own CA is made if need be, so that an image can be built before the first start.
pub fn certificate(config: &Config) -> anyhow::Result<String> {
    if config.ca.is_none() {
        return Ok(Ca::open(&config.state_dir)?.pem().to_owned());
    }
    let path = config.state_dir.join("ca.crt");
    let missing = || format!("cannot read {}, which `postern serve` writes", path.display());
    fs::read_to_string(&path).with_context(missing)
}

async fn rotate(global: &Global, config: &Config) -> CommandResult {
    ensure!(
        config.ca.is_none(),
        "this CA is imported: name the new one in [ca], and the old one as its `previous`"
    );
    let (folder, me) = (&config.state_dir, nix::unistd::geteuid().as_raw());
    ensure!(
        !folder.metadata().is_ok_and(|folder| folder.uid() != me),
        "run this as the owner of {}, or Postern could not read the new key",
        folder.display()
    );
    Ca::rotate(folder)?;
    let reload = async { AdminClient::find(global).await?.call(Method::POST, "reload", &()).await };
    match reload.await {
        Ok(IgnoredAny) => eprintln!("The new CA is in use. `postern ca` prints it."),
        Err(error) => eprintln!("The new CA counts from the next start or reload: {error:#}"),
    }
    Ok(ExitCode::SUCCESS)
}
