//! `postern serve` and `postern upgrade`.

use std::process::ExitCode;

use super::{CommandResult, Global, NO, block_on};
use crate::config::Config;
use crate::server::{self, Predecessor, SUCCESSOR_FLAG};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long = SUCCESSOR_FLAG, hide = true)]
    is_successor: bool,
}

pub fn run(global: &Global, args: Args) -> CommandResult {
    let mut predecessor = args.is_successor.then(Predecessor::attach).transpose()?;
    crate::telemetry::init_logging("info");
    let outcome = block_on(server::serve(global.config.as_deref(), predecessor.as_mut()));
    if let Some(predecessor) = &mut predecessor {
        predecessor.report_end(outcome.as_ref().err());
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

pub fn upgrade(global: &Global) -> CommandResult {
    let folder = Config::load(global.config.as_deref())?.state_dir;
    let Some(new) = block_on(server::request_upgrade(&folder))? else {
        eprintln!(
            "postern: no Postern that can be upgraded runs with the state folder {}",
            folder.display()
        );
        return Ok(NO);
    };
    println!(
        "Postern {} now serves, as process {}. The old process is finishing its streams.",
        new.version, new.pid
    );
    Ok(ExitCode::SUCCESS)
}
