//! `postern demo`: `postern run` with a stand-in provider outside and a small client inside.

mod provider;
mod tour;

use std::io::Write;

use crate::cli::sandbox::run::{Launch, launch};
use crate::cli::user_files::UserFiles;
use crate::cli::{CommandResult, block_on};
use crate::config::{Config, RunFlags};
use crate::sandbox::confine::{Confined, exit_like};
use provider::Provider;

const HOST: &str = "api.provider.example";
const KEY_VARIABLE: &str = "PROVIDER_API_KEY";

#[derive(clap::Args)]
pub struct Args {
    /// Play the part of the sandbox
    #[arg(long, hide = true)]
    inside: bool,
}

pub fn run(args: &Args) -> CommandResult {
    if args.inside {
        return block_on(tour::take()).map(|()| std::process::ExitCode::SUCCESS);
    }
    let confined = Confined::start()?;
    let folder = tempfile::tempdir()?;
    let summary = block_on(async {
        let provider = Provider::start().await?;
        let path = folder.path().join("postern.toml");
        std::fs::write(folder.path().join("provider.crt"), provider.ca_pem())?;
        std::fs::write(folder.path().join("key"), provider.key())?;
        std::fs::write(&path, policy(&provider))?;
        let config = Config::for_run(Some(&path), &RunFlags::default())?;
        let command = vec![std::env::current_exe()?.into(), "demo".into(), "--inside".into()];
        // It leaves nothing in the user's own state, and works in any folder.
        let project = folder.path().canonicalize()?.join("project");
        std::fs::create_dir(&project)?;
        let user = &UserFiles { state: folder.path().join("user"), ..UserFiles::find()? };
        let (flags, host_ports, notes) = (&RunFlags::default(), Vec::new(), Vec::new());
        launch(confined, Launch { config, flags, command, project, user, host_ports, notes }).await
    })?;
    drop(folder);
    let status = summary.status();
    summary.without_variables().print(false);
    if status.success() {
        let next = "postern run --budget 5 -- claude";
        writeln!(std::io::stdout(), "\nNow with an agent of your own:\n  {next}")?;
    }
    Ok(exit_like(status))
}

fn policy(provider: &Provider) -> String {
    let address = provider.address();
    format!(
        r#"
        [upstream]
        extra_roots = ["provider.crt"]
        connect_to = {{ "{HOST}:443" = "{address}" }}

        [service.provider]
        hosts = ["{HOST}"]
        secret = "file:key"
        env = "{KEY_VARIABLE}"

        [service.provider.operations]
        ask = {{ request = "POST /v1/messages", meter = "anthropic-messages" }}
        echo = "GET /echo"

        [prices]
        source = "off"

        [price.demo]
        input = 3
        output = 15

        [profile.default]
        services = ["provider"]
        budget_usd = 0.05
        "#
    )
}
