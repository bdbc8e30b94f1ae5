//! `postern pool`

use anyhow::Context;
use http::Method;

use super::client::AdminClient;
use super::output::{self, or_dash, row};
use crate::admin::Problem;
use crate::admin::pools::{Pool, PoolBudget, Pools};
use crate::cli::CommandResult;
use crate::domain::{Period, Segment, Usd, UsdInput};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print the API's response
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a pool, or change it. What is not given stays as it is
    Set {
        name: Segment,
        /// What its sessions may spend together, in dollars
        #[arg(long, value_name = "USD", required_unless_present = "period")]
        budget: Option<Usd>,
        /// Spend starts again from zero each UTC day or month, or never
        #[arg(long)]
        period: Option<NewPeriod>,
    },
    /// List the pools
    List,
    /// Delete a pool that is no longer in use. Its ledger entries stay
    Delete { name: Segment },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum NewPeriod {
    Day,
    Month,
    None,
}

impl Args {
    pub fn makes_a_pool(&self) -> bool {
        matches!(self.action, Action::Set { .. })
    }
}

pub async fn run(admin: AdminClient, Args { action, json }: Args) -> CommandResult {
    match action {
        Action::Set { name, budget, period } => {
            let path = format!("pools/{name}");
            let is_missing = |it: &Problem| it.code == "not_found";
            let old = match admin.get::<Pool>(&path).await {
                Err(error) if error.downcast_ref().is_some_and(is_missing) => None,
                old => Some(old?),
            };
            let budget_usd = budget.or(old.as_ref().map(|old| old.budget_usd));
            let budget_usd = UsdInput(budget_usd.context("a new pool needs a --budget")?);
            let period = match period {
                Some(NewPeriod::Day) => Some(Period::Day),
                Some(NewPeriod::Month) => Some(Period::Month),
                Some(NewPeriod::None) => None,
                None => old.and_then(|old| old.period),
            };
            let pool: Pool =
                admin.call(Method::PUT, &path, &PoolBudget { budget_usd, period }).await?;
            if json { output::json(&pool) } else { table(&[pool]) }
        }
        Action::Delete { name } => {
            let pool: Pool = admin.call(Method::DELETE, &format!("pools/{name}"), &()).await?;
            if json { output::json(&pool) } else { output::text(&format!("deleted {name}\n")) }
        }
        Action::List => {
            let Pools { pools } = admin.get("pools").await?;
            if json { output::json(&pools) } else { table(&pools) }
        }
    }
}

fn table(pools: &[Pool]) -> CommandResult {
    let rows = pools.iter().map(|pool| {
        let period = or_dash(pool.period.map(Period::as_str));
        row![pool.name, period, pool.budget_usd, pool.spent_usd, pool.held_usd, pool.remaining_usd]
    });
    output::table(
        [row!["POOL", "PERIOD", "BUDGET", "SPENT", "HELD", "LEFT"]].into_iter().chain(rows),
    )
}
