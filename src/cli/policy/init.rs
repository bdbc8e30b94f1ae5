//! `postern init`

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};

use crate::cli::CommandResult;
use crate::config::DEFAULT_PATHS;

pub fn run(named: Option<&Path>) -> CommandResult {
    let path = named.unwrap_or(Path::new(DEFAULT_PATHS[0]));
    let name = path.display();
    let created =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    if created.is_err() && path.exists() {
        bail!("{name} exists, and is left as it is: name another file with --config");
    }
    let written = created.and_then(|mut file| file.write_all(include_bytes!("starter.toml")));
    written.with_context(|| format!("cannot write {name}"))?;
    writeln!(
        std::io::stdout(),
        "Wrote {name}. Edit it, try it with `postern check`, then start `postern serve`."
    )?;
    Ok(ExitCode::SUCCESS)
}
