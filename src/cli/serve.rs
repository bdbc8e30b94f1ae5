//! `postern serve`.

use std::process::ExitCode;

use super::{CommandResult, Global, block_on};

pub fn run(global: &Global) -> CommandResult {
    crate::telemetry::init_logging("info");
    block_on(crate::server::serve(global.config.as_deref()))?;
    Ok(ExitCode::SUCCESS)
}
