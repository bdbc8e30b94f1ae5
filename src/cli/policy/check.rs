//! `postern check`

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::counted;
use crate::cli::{CommandResult, NO};
use crate::config::{self, Config, Problems};

#[derive(clap::Args)]
pub struct Args {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Print the JSON Schema of a config, for an editor, and check nothing
    #[arg(long)]
    schema: bool,
    /// First wait until no process has one of the files open for writing
    #[arg(long)]
    wait: bool,
}

impl Args {
    pub fn run(self, named: Option<&Path>) -> CommandResult {
        let mut out = io::stdout();
        if self.schema {
            writeln!(out, "{:#}", config::schema())?;
            return Ok(ExitCode::SUCCESS);
        }
        let path = super::existing_config(named)?;
        let name = path.display();
        File::open(&path).with_context(|| format!("cannot read {name}"))?;
        if self.wait {
            // Its mistakes are reported below.
            let _ = Config::load_whole(named, &[], Duration::MAX);
        }
        let config = match Config::load(named) {
            Ok(config) => config,
            Err(errors) => {
                eprintln!("{errors}\n");
                writeln!(out, "{name}: {}", counted(errors.0.len() as u64, "error"))?;
                return Ok(NO);
            }
        };
        let failures =
            Problems(config.tests.iter().filter_map(|test| test.failure(&config)).collect());
        for problems in
            [&config.warnings, &failures].into_iter().filter(|problems| !problems.0.is_empty())
        {
            eprintln!("{problems}\n");
        }
        let (failed, warnings) = (failures.0.len(), config.warnings.0.len());
        let counts = [
            (config.policy.services().len(), "service"),
            (config.policy.profiles().count(), "profile"),
            (warnings, "warning"),
            (config.tests.len() - failed, "test"),
        ];
        let counts = counts.map(|(count, noun)| counted(count as u64, noun)).join(", ");
        writeln!(out, "{name}: {counts} passed, {failed} failed")?;
        Ok(if failed > 0 || (self.strict && warnings > 0) { NO } else { ExitCode::SUCCESS })
    }
}
