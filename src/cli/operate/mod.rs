//! Commands for those who run the proxy.

mod ca;
mod client;
mod doctor;
mod output;
mod pool;
mod prices;
mod session;
mod tail;
mod usage;

use super::{CommandResult, Global, NO, block_on, terminal};
use crate::admin::Problem;
use client::AdminClient;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make, list, change and end sessions
    Session(session::Args),
    /// Set and list the budgets that sessions share
    Pool(pool::Args),
    /// Report what model calls have cost
    Usage(usage::Args),
    /// Show a model's price and the age of the price table, or update the table
    Prices(prices::Args),
    /// Follow a running Postern's decisions
    Tail(tail::Args),
    /// Print the CA certificate that sandboxes must trust, or rotate it
    Ca(ca::Args),
    /// Check a deployment, and say what to do about each fault
    Doctor(doctor::Args),
}

impl Command {
    pub fn run(self, global: &Global) -> CommandResult {
        let admin = || AdminClient::find(global);
        let outcome = block_on(async {
            match self {
                Self::Session(args) => session::run(admin().await?, args).await,
                Self::Pool(args) => pool::run(admin().await?, args).await,
                Self::Usage(args) => usage::run(admin().await?, args).await,
                Self::Prices(args) => prices::run(global, args).await,
                Self::Tail(args) => tail::run(admin().await?, args).await,
                Self::Ca(args) => ca::run(global, args).await,
                Self::Doctor(args) => doctor::run(global, args).await,
            }
        });
        outcome.or_else(|error| match error.downcast_ref::<Problem>() {
            Some(problem) if problem.code == "not_found" => {
                eprintln!("postern: {}", terminal::printable(&problem.message));
                Ok(NO)
            }
            _ => Err(error),
        })
    }
}
