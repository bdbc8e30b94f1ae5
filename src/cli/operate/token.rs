//! `postern token`

use http::Method;
use serde::Serialize;
use serde_json::json;

use super::client::{AdminClient, query};
use super::output::{self, or_dash, row};
use crate::admin::tokens::{AdminTokens, IssuedToken, MAX_PAGE, Selection};
use crate::cli::{CommandResult, pairs};
use crate::domain::{AdminToken, Role, Segment, Time};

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
    /// Make a token, and print it. It cannot be shown again
    Create(New),
    /// List the tokens
    List {
        /// Those held to this pool
        #[arg(long)]
        pool: Option<Segment>,
    },
    /// Revoke a token, on every node
    Revoke { name: Segment },
}

#[derive(clap::Args, Serialize)]
struct New {
    /// Who has it. Events name it as their actor
    name: Segment,
    /// What it may do
    #[arg(long)]
    role: Role,
    /// It sees nothing of any other pool
    #[arg(long)]
    pool: Option<Segment>,
    /// A profile that its sessions may have; may be repeated [default: any]
    #[arg(long = "profile", value_name = "NAME", value_delimiter = ',')]
    profiles: Option<Vec<String>>,
    /// A var that its sessions get; may be repeated. They can have no others
    #[arg(long = "var", value_name = "NAME=VALUE")]
    #[serde(skip)]
    vars: Vec<String>,
    /// How long it lasts, such as 90d [default: until it is revoked]
    #[arg(long, value_name = "TIME")]
    expires_in: Option<String>,
}

pub async fn run(admin: AdminClient, Args { action, json }: Args) -> CommandResult {
    match action {
        Action::Create(new) => {
            let mut body = json!(new);
            body["vars"] = json!(pairs(&new.vars)?);
            let issued: IssuedToken = admin.call(Method::POST, "tokens", &body).await?;
            if json { output::json(&issued) } else { output::text(&(issued.token + "\n")) }
        }
        Action::List { pool } => {
            let mut selection = Selection { pool, after: None, limit: Some(MAX_PAGE) };
            let mut tokens = Vec::new();
            loop {
                let page: AdminTokens =
                    admin.get(&format!("tokens?{}", query(&selection)?)).await?;
                tokens.extend(page.tokens);
                selection.after = page.next;
                if selection.after.is_none() {
                    break if json { output::json(&tokens) } else { table(&tokens) };
                }
            }
        }
        Action::Revoke { name } => {
            let token: AdminToken =
                admin.call(Method::DELETE, &format!("tokens/{name}"), &()).await?;
            if json { output::json(&token) } else { output::text(&format!("revoked {name}\n")) }
        }
    }
}

fn table(tokens: &[AdminToken]) -> CommandResult {
    let rows = tokens.iter().map(|token| {
        let vars = token.scope.vars.iter().map(|(name, value)| format!("{name}={value}"));
        let is_over = token.has_expired(Time::now());
        row![
            token.name,
            token.role.as_str(),
            or_dash(token.scope.pool.as_ref()),
            or_dash(token.scope.profiles.as_ref().map(|names| names.join(","))),
            or_dash(Some(Vec::from_iter(vars).join(","))),
            if is_over { "expired".into() } else { or_dash(token.expires_at) },
            token.created_by,
        ]
    });
    let heading = row!["NAME", "ROLE", "POOL", "PROFILES", "VARS", "EXPIRES", "MADE BY"];
    output::table([heading].into_iter().chain(rows))
}
