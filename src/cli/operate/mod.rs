//! Commands for those who run the proxy.

mod approvals;
mod ca;
mod client;
mod console;
mod doctor;
mod events;
mod grants;
mod ledger;
mod login;
mod output;
mod pool;
mod prices;
mod recent;
mod secret_flag;
mod session;
mod tail;
mod token;
mod usage;

use super::user_files::UserFiles;
use super::{CommandResult, Global, NO, block_on, terminal};
use crate::admin::Problem;
use crate::server::RunStore;
pub(super) use ca::certificate as ca_certificate;
pub(super) use client::AdminClient;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make, list, change and end sessions
    Session(Targeted<session::Args>),
    /// List the requests that wait for your approval, or show one
    Approvals(Targeted<approvals::ListArgs>),
    /// Let a request through once, or for its session, or give it more budget
    Approve(Targeted<approvals::ApproveArgs>),
    /// Refuse a request that waits for approval, for the rest of its session
    Deny(Targeted<approvals::DenyArgs>),
    /// Set, list and delete the budgets that sessions share
    Pool(Targeted<pool::Args>),
    /// Make, list and revoke named tokens for the admin API
    Token(token::Args),
    /// Log in to a service, for sandboxes to use that login without holding it
    Login(Targeted<login::Args>),
    /// Erase a login
    Logout(Targeted<login::LogoutArgs>),
    /// Report what model calls have cost
    Usage(Targeted<usage::Args>),
    /// Export every charged call, with its session's labels
    Ledger(Targeted<ledger::Args>),
    /// List or follow what was done to sessions, pools and the policy, and by whom
    Events(Targeted<events::Args>),
    /// Show a model's price and the age of the price table, or update the table
    Prices(prices::Args),
    /// Follow the decisions of a server, or of your runs
    Tail(Targeted<tail::Args>),
    /// Open the console of a server, or of your runs, in a browser
    Console(Targeted<console::Args>),
    /// Print the CA certificate that sandboxes must trust, add it to an image, or rotate it
    Ca(ca::Args),
    /// Check a deployment, and say what to do about each fault
    Doctor(doctor::Args),
}

/// A command that works on a server, or on the user's own runs.
#[derive(clap::Args)]
pub struct Targeted<A: clap::Args> {
    #[command(flatten)]
    args: A,
    /// Work on your own runs, even if a server is set up here [default: if none is]
    #[arg(long, global = true, display_order = 101)]
    runs: bool,
}

impl<A: clap::Args> Targeted<A> {
    /// `None` for a server. With neither, the error about a server is the more useful.
    fn runs(&self, global: &Global, may_create: bool) -> anyhow::Result<Option<RunStore>> {
        let store = || UserFiles::find().map(|user| RunStore::in_state(&user.state));
        if self.runs {
            return store().map(Some);
        }
        Ok(store()
            .ok()
            .filter(|it| (may_create || it.exists()) && !AdminClient::has_server(global)))
    }

    async fn admin(&self, global: &Global, may_create: bool) -> anyhow::Result<AdminClient> {
        match self.runs(global, may_create)? {
            Some(store) => AdminClient::of_runs(&store).await,
            None => AdminClient::find(global).await,
        }
    }
}

impl Command {
    pub fn run(self, global: &Global) -> CommandResult {
        let outcome = block_on(async {
            match self {
                Self::Session(it) => session::run(it.admin(global, false).await?, it.args).await,
                Self::Approvals(it) => {
                    approvals::list(it.admin(global, false).await?, it.args).await
                }
                Self::Approve(it) => {
                    approvals::approve(it.admin(global, false).await?, it.args).await
                }
                Self::Deny(it) => approvals::deny(it.admin(global, false).await?, it.args).await,
                Self::Pool(it) => {
                    pool::run(it.admin(global, it.args.makes_a_pool()).await?, it.args).await
                }
                Self::Token(args) => token::run(AdminClient::find(global).await?, args).await,
                Self::Login(it) => login::log_in(global, it.runs(global, true)?, it.args).await,
                Self::Logout(it) => login::log_out(global, it.runs(global, true)?, it.args).await,
                Self::Usage(it) => usage::run(it.admin(global, false).await?, it.args).await,
                Self::Ledger(it) => ledger::run(it.admin(global, false).await?, it.args).await,
                Self::Events(it) => events::run(it.admin(global, false).await?, it.args).await,
                Self::Prices(args) => prices::run(global, args).await,
                Self::Tail(it) => match it.runs(global, false)? {
                    Some(store) => tail::of_runs(&store, it.args).await,
                    None => tail::run(AdminClient::find(global).await?, it.args).await,
                },
                Self::Console(it) => console::run(it.admin(global, true).await?, it.args).await,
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
