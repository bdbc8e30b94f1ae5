//! Which config files a run obeys, and `postern trust`.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};

use super::view::current_folder;
use crate::cli::user_files::UserFiles;
use crate::cli::{CommandResult, Global};
use crate::config::{Config, DEFAULT_PATHS};
use crate::domain::sha256_hex;
use crate::tls::write_private;

#[derive(clap::Args)]
pub struct TrustArgs {
    /// Stop trusting it
    #[arg(long)]
    revoke: bool,
}

/// The user's config, with a project's laid over it.
///
/// A `postern.toml` that merely lies in the folder may have come with untrusted code, and could send
/// the caller's keys anywhere. It counts only when it is trusted or asked for.
pub fn load(global: &Global, profile: Option<&str>, user: &UserFiles) -> anyhow::Result<Config> {
    let own_path = Some(user.config()).filter(|path| path.symlink_metadata().is_ok());
    let own = match &own_path {
        Some(path) => load_whole(Some(path))?,
        None => Config::load_or_empty(None)?,
    };
    if let Some(named) = &global.config {
        if own_path.is_some_and(|own| own.canonicalize().ok() == named.canonicalize().ok()) {
            return Ok(Config::load_or_empty(None)?.under(own));
        }
        return Ok(own.under(load_whole(Some(named))?));
    }
    let found = project_config(user)?;
    if let Some(path) = &found
        && let Ok(trusted) = fs::read_to_string(user.trust_record(path))
    {
        let config = load_projects(path)?;
        if trusted != fingerprint(&config) {
            bail!(
                "{} or a file that it names has changed since you trusted it.\n\
                 Read it, and then run `postern trust`, or `postern trust --revoke` to go without it",
                path.display()
            );
        }
        return Ok(own.under(config));
    }
    // A config that has no profiles still has an empty `default`.
    let has_profiles = own.run.keys.iter().any(|key| key == "profile" || key == "include");
    let is_own = |name: &str| has_profiles && own.policy.profile(name).is_some();
    if profile.is_some_and(|name| !is_own(name)) && Config::locate(None).is_some() {
        return Ok(own.under(load_whole(None)?));
    }
    if let Some(path) = found {
        let path = path.display();
        writeln!(io::stderr(), "postern: {path} is not used until you run `postern trust`")?;
    }
    Ok(Config::load_or_empty(None)?.under(own))
}

/// Whether the current folder's `postern.toml` is trusted as it is now.
pub fn is_trusted_here(user: &UserFiles) -> anyhow::Result<bool> {
    let path = current_folder()?.join(DEFAULT_PATHS[0]);
    let Ok(trusted) = fs::read_to_string(user.trust_record(&path)) else { return Ok(false) };
    Ok(trusted == fingerprint(&load_projects(&path)?))
}

/// Half a file may lack its `deny` rules or its budget.
fn load_whole(path: Option<&Path>) -> anyhow::Result<Config> {
    Config::load_whole(path, &[], Duration::MAX)
}

/// Trust lets it choose among the user's keys, and never lets it run a program.
fn load_projects(path: &Path) -> anyhow::Result<Config> {
    Config::load_whole_at(path, true, &[], Duration::MAX)
}

pub fn trust(args: &TrustArgs, global: &Global) -> CommandResult {
    let user = UserFiles::find()?;
    let path = match &global.config {
        Some(named) => crate::sandbox::confine::real_parent(&std::path::absolute(named)?),
        None => project_config(&user)?.context("there is no postern.toml in this project")?,
    };
    let (record, mut out) = (user.trust_record(&path), io::stdout());
    if args.revoke {
        fs::remove_file(record).with_context(|| format!("{} is not trusted", path.display()))?;
        writeln!(out, "`postern run` no longer uses {}", path.display())?;
        return Ok(ExitCode::SUCCESS);
    }
    let config = load_projects(&path)?;
    user.folder("trusted")?;
    write_private(&record, fingerprint(&config).as_bytes())?;
    writeln!(out, "`postern run` now uses these, until one of them changes:")?;
    for file in files(&config) {
        writeln!(out, "  {}", crate::cli::terminal::printable(&file.to_string_lossy()))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// In the current folder, or in one above it in the same repository.
fn project_config(user: &UserFiles) -> anyhow::Result<Option<PathBuf>> {
    let here = current_folder()?;
    let folders: Vec<&Path> =
        here.ancestors().take_while(|it| !user.home.starts_with(it)).collect();
    let top = folders.iter().position(|it| it.join(".git").exists()).unwrap_or(0);
    let mut paths = here.ancestors().take(top + 1).map(|it| it.join(DEFAULT_PATHS[0]));
    Ok(paths.find(|path| path.symlink_metadata().is_ok_and(|it| it.len() > 0)))
}

fn files(config: &Config) -> impl Iterator<Item = PathBuf> {
    super::secrets::policy_files(config).into_iter().filter(|path| path.is_file())
}

/// Of the names and contents of all its files, so that a new match of an `include` changes it too.
fn fingerprint(config: &Config) -> String {
    let line = |path: PathBuf| {
        let content = sha256_hex(fs::read(&path).unwrap_or_default());
        format!("{content} {}\n", sha256_hex(path.as_os_str().as_bytes()))
    };
    files(config).map(line).collect()
}
