//! `postern env`

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use http::Uri;

use super::config_maps;
use super::docker::flags;
use crate::cli::{CommandResult, Global};
use crate::config::{Agent, Config, profile_named};
use crate::credential::TokenKey;
use crate::domain::{Secret, Segment, Vars};
use crate::policy::Permissions;
use crate::sandbox::confine::CA_BUNDLE;
use crate::session::env::{self, DEFAULT_CA_BUNDLE, Inputs, Way};

#[derive(clap::Args)]
pub struct Args {
    /// The profile that the sandbox's label names
    #[arg(long, default_value = "default")]
    profile: String,
    /// Where the sandbox has the public roots and Postern's CA, if not in the system's bundle
    #[arg(long, value_name = "PATH")]
    ca_bundle: Option<String>,
    /// The proxy listener as the sandbox reaches it, where no firewall redirects its traffic
    #[arg(long, value_name = "URL", required_if_eq("format", "configmap"))]
    proxy: Option<Uri>,
    /// How to print them
    #[arg(long, default_value = "shell")]
    format: Format,
    /// Where `--format docker` writes the variables and the CA
    #[arg(long, value_name = "FOLDER", default_value = flags::DEFAULT_FOLDER)]
    dir: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// For `eval`
    Shell,
    /// An environment file
    Dotenv,
    /// One object
    Json,
    /// Flags for `docker run` or `podman run`, with the label and the CA too
    Docker,
    /// Two ConfigMaps for `kubectl apply`, the second with the CA
    Configmap,
}

pub fn run(args: &Args, global: &Global) -> CommandResult {
    let config = Config::load(global.config.as_deref())?;
    // A mount over the system's bundle would break the package that updates it.
    let is_mounted = matches!(args.format, Format::Docker | Format::Configmap);
    let usual = if is_mounted { CA_BUNDLE } else { DEFAULT_CA_BUNDLE };
    let ca_bundle = args.ca_bundle.as_deref().unwrap_or(usual);
    let variables = variables(&config, &args.profile, ca_bundle, args.proxy.as_ref())?;
    let text = match args.format {
        Format::Shell => env::as_shell(&variables),
        Format::Dotenv => env::as_dotenv(&variables),
        Format::Json => serde_json::to_string_pretty(&variables)? + "\n",
        Format::Docker => flags::write(&config, &args.profile, &variables, ca_bundle, &args.dir)?,
        Format::Configmap => config_maps::list(&config, &args.profile, &variables, ca_bundle)?,
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// They are the same for every watched session of the profile, and hold nothing secret.
pub fn variables(
    config: &Config,
    profile: &str,
    ca_bundle: &str,
    proxy_url: Option<&Uri>,
) -> anyhow::Result<BTreeMap<String, String>> {
    let profile = profile_named(&config.policy, profile)?;
    let permissions =
        Permissions::new(&config.policy, profile, &Segment::random("s-"), &Vars::default());
    let services = permissions.possible_services().into_iter().filter(|it| it.auth.is_some());
    let placeholders =
        Vec::from_iter(services.map(|it| (it, TokenKey::common_placeholder(&it.name, &it.shape))));
    let mut variables = env::environment(&Inputs {
        way: if proxy_url.is_some() { Way::Connect } else { Way::Transparent },
        token: &Secret::new(""),
        placeholders: placeholders.iter().map(|(service, it)| (*service, it.as_str())).collect(),
        agents: Agent::of(profile).collect(),
        permissions: Some(&permissions),
        proxy_url,
        ca_bundle,
    })?;
    variables.remove("POSTERN_TOKEN");
    Ok(variables)
}
