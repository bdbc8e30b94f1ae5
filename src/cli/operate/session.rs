//! `postern session`

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::client::{AdminClient, query};
use super::grants;
use super::output::{self, or_dash, row};
use super::secret_flag::session_secrets;
use crate::admin::credentials::{Credentials, Setting};
use crate::admin::sessions::{Ended, Filter, MAX_PAGE, Paging, Session, Sessions};
use crate::cli::{CommandResult, pairs, terminal};
use crate::domain::{Segment, SessionState, Usd};
use crate::session::env::{as_dotenv, as_shell};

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
    /// Make a session, and print the variables for its sandbox
    Create {
        #[command(flatten)]
        new: Box<New>,
        #[command(flatten)]
        variables: Variables,
    },
    /// List sessions
    List(Filter),
    /// Show a session and its usage
    Show { id: Segment },
    /// Print the variables for a session's sandbox
    Env {
        id: Segment,
        #[command(flatten)]
        variables: Variables,
    },
    /// Change a session's profile, budget, capture or secrets
    Update {
        id: Segment,
        #[command(flatten)]
        change: Change,
    },
    /// Give a session a new token, and print its variables
    Rotate {
        id: Segment,
        /// How long the old token is still honoured [default: 1m]
        #[arg(long, value_name = "TIME")]
        grace: Option<String>,
        #[command(flatten)]
        variables: Variables,
    },
    #[command(flatten)]
    Grants(grants::Action),
    /// Print what was captured of a session, as a HAR file
    Export { id: Segment },
    /// Restart a session's idle clock
    Keepalive { id: Segment },
    /// End one session for good, or all that match
    End {
        #[arg(required_unless_present = "Filter", conflicts_with = "Filter")]
        id: Option<Segment>,
        #[command(flatten)]
        filter: Filter,
    },
}

#[derive(clap::Args, Serialize)]
struct New {
    /// What it may do
    #[arg(long, default_value = "default")]
    profile: String,
    /// Its id [default: a random one]
    #[arg(long)]
    id: Option<Segment>,
    /// The sandbox's address; may be repeated
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    source: Option<Vec<IpAddr>>,
    /// The scope of its addresses [default: the node's]
    #[arg(long)]
    network: Option<String>,
    /// A value for a name in rules, secret references and S3 prefixes; may be repeated
    #[arg(long = "var", value_name = "NAME=VALUE")]
    #[serde(skip)]
    vars: Vec<String>,
    /// A label for reports and filters; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE")]
    #[serde(skip)]
    labels: Vec<String>,
    /// Narrow the profile to these operations; may be repeated
    #[arg(long = "service", value_name = "GLOB")]
    services: Option<Vec<String>>,
    /// Grant it a rule, within the profile's `grantable`; may be repeated
    #[arg(long, value_name = "RULE")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    allow: Vec<String>,
    /// Grant it a repository, within the profile's `grantable`; may be repeated
    #[arg(long = "repo", value_name = "OWNER/NAME")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    repos: Vec<String>,
    /// Keep its requests and responses, for `export` and the console
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    capture: bool,
    /// What it may spend, in dollars [default: the profile's]
    #[arg(long = "budget", value_name = "USD")]
    budget_usd: Option<Usd>,
    /// A budget that it shares with other sessions
    #[arg(long)]
    pool: Option<Segment>,
    /// It expires after this long without traffic, such as 30m
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<String>,
    /// It expires after this long in any case, such as 8h
    #[arg(long, value_name = "TIME")]
    max_lifetime: Option<String>,
    /// The value of session:NAME, read from env:VAR, file:PATH or - (standard input); may be repeated
    #[arg(long = "secret", value_name = "NAME=FROM")]
    #[serde(skip)]
    secrets: Vec<String>,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Change {
    /// Its new profile
    #[arg(long)]
    profile: Option<String>,
    /// Its whole new budget in dollars, with what it has spent
    #[arg(long, value_name = "USD")]
    budget: Option<Usd>,
    /// Whether to keep its requests and responses, beyond what its profile says
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    capture: Option<bool>,
    /// A new value of session:NAME, read from env:VAR, file:PATH or - (standard input); may be repeated
    #[arg(long, value_name = "NAME=FROM")]
    secret: Vec<String>,
    /// Erase one of its secrets; may be repeated
    #[arg(long, value_name = "NAME")]
    remove_secret: Vec<Segment>,
}

#[derive(clap::Args)]
struct Variables {
    #[command(flatten)]
    setting: Setting,
    /// How to print them
    #[arg(long, default_value = "shell")]
    format: EnvFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum EnvFormat {
    /// For `eval`
    Shell,
    /// An environment file
    Dotenv,
    /// One object
    Json,
}

pub async fn run(admin: AdminClient, Args { action, json }: Args) -> CommandResult {
    let is_for_servers =
        matches!(action, Action::Create { .. } | Action::Env { .. } | Action::Rotate { .. });
    anyhow::ensure!(
        !(is_for_servers && admin.is_of_runs()),
        "this needs a server: start `postern serve`, or set POSTERN_ADMIN_URL. A run makes its own session"
    );
    let print_variables = async |method, path: String, body, variables: Variables| {
        let target = format!("{path}?{}", query(&variables.setting)?);
        let credentials: Credentials = admin.call(method, &target, &body).await?;
        let lines = match variables.format {
            _ if json => return output::json(&credentials),
            EnvFormat::Json => return output::json(&credentials.env),
            EnvFormat::Shell => as_shell(&credentials.env),
            EnvFormat::Dotenv => as_dotenv(&credentials.env),
        };
        output::text(&format!("# session {}\n{lines}", credentials.id))
    };
    let show = async |method, path: String, body| {
        let session: Session = admin.call(method, &format!("sessions/{path}"), &body).await?;
        if json { output::json(&session) } else { output::table(details(&session)) }
    };
    match action {
        Action::Create { new, variables } => {
            let mut body = json!(new);
            (body["vars"], body["labels"]) = (json!(pairs(&new.vars)?), json!(pairs(&new.labels)?));
            body["secrets"] = session_secrets(&new.secrets, &[]).await?;
            print_variables(Method::POST, "sessions".into(), body, variables).await
        }
        Action::Env { id, variables } => {
            print_variables(Method::GET, format!("sessions/{id}/env"), json!(null), variables).await
        }
        Action::Rotate { id, grace, variables } => {
            let body = json!({ "grace": grace });
            print_variables(Method::POST, format!("sessions/{id}/rotate"), body, variables).await
        }
        Action::Grants(action) => grants::run(&admin, action, json).await,
        Action::Show { id } => show(Method::GET, id.to_string(), None).await,
        Action::Update {
            id,
            change: Change { profile, budget, capture, secret, remove_secret },
        } => {
            let secrets = session_secrets(&secret, &remove_secret).await?;
            let mut body = json!({ "profile": profile, "budget_usd": budget, "secrets": secrets });
            if let Some(capture) = capture {
                body["capture"] = capture.into();
            }
            show(Method::PATCH, id.to_string(), Some(body)).await
        }
        Action::Export { id } => export(&admin, &id).await,
        Action::Keepalive { id } => show(Method::POST, format!("{id}/keepalive"), None).await,
        Action::End { id: Some(id), .. } => show(Method::DELETE, id.to_string(), None).await,
        Action::End { id: None, filter } => {
            let target = format!("sessions?{}", query(&filter)?);
            let done: Ended = admin.call(Method::DELETE, &target, &()).await?;
            if json {
                output::json(&done)
            } else {
                output::text(&format!("ended {}\n", done.ended))
            }
        }
        Action::List(filter) => {
            let sessions = all(&admin, &filter).await?;
            if json {
                return output::json(&sessions);
            }
            if admin.is_of_runs() {
                return output::table(runs(sessions));
            }
            let heading =
                row!["ID", "PROFILE", "STATE", "SOURCE", "REQUESTS", "REFUSED", "SPENT", "BUDGET"];
            output::table([heading].into_iter().chain(sessions.iter().map(summary)))
        }
    }
}

async fn export(admin: &AdminClient, id: &Segment) -> CommandResult {
    let mut printed = 0;
    let print = |text: &[u8]| {
        if printed == 0 && text.ends_with(b"[]}}\n") {
            eprintln!(
                "postern: nothing of {id} is captured. Turn capture on for its profile, or with --capture"
            );
        }
        printed += text.len();
        output::text(&terminal::harmless_json(str::from_utf8(text)?)).map(drop)
    };
    admin.lines(&format!("sessions/{id}/har"), print).await.map(|()| ExitCode::SUCCESS)
}

async fn all(admin: &AdminClient, filter: &Filter) -> Result<Vec<Session>> {
    let mut sessions = Vec::new();
    let mut paging = Paging { limit: Some(MAX_PAGE), ..Paging::default() };
    loop {
        let target = format!("sessions?{}&{}", query(filter)?, query(&paging)?);
        let page: Sessions = admin.get(&target).await?;
        sessions.extend(page.sessions);
        paging.after = page.next;
        if paging.after.is_none() {
            return Ok(sessions);
        }
    }
}

/// Those that are running come last, where they stay on the screen.
fn runs(mut sessions: Vec<Session>) -> Vec<Vec<String>> {
    sessions.sort_by_key(|it| (it.state == SessionState::Active, it.created_at));
    let heading =
        row!["ID", "COMMAND", "STATE", "PROJECT", "REQUESTS", "REFUSED", "SPENT", "BUDGET"];
    let labelled = |session: &Session| {
        let mut cells = summary(session);
        [cells[1], cells[3]] = ["command", "project"].map(|key| or_dash(session.labels.get(key)));
        cells
    };
    [heading].into_iter().chain(sessions.iter().map(labelled)).collect()
}

fn summary(session: &Session) -> Vec<String> {
    let Session { id, profile, state, source, usage, budget_usd, .. } = session;
    let (requests, refused) = (usage.traffic.requests, usage.traffic.refused);
    let (source, budget) = (listed(source), or_dash(*budget_usd));
    let spent = output::spend("", usage.cost_usd, usage.tokens != Default::default());
    row![id, profile, state.as_str(), source, requests, refused, spent, budget]
}

fn details(session: &Session) -> Vec<Vec<String>> {
    let (traffic, tokens) = (session.usage.traffic, session.usage.tokens);
    vec![
        row!["id", session.id],
        row!["profile", session.profile],
        row!["state", session.state.as_str()],
        row!["source", listed(&session.source)],
        row!["pool", or_dash(session.pool.as_ref())],
        row!["labels", listed(session.labels.iter().map(|(key, it)| format!("{key}={it}")))],
        row!["vars", listed(session.vars.iter().map(|(key, it)| format!("{key}={it}")))],
        row!["secrets", listed(&session.secrets)],
        row!["capture", if session.capture { "on" } else { "off" }],
        row!["created", session.created_at],
        row!["last active", session.last_active],
        row!["expires", or_dash(session.expires_at)],
        row!["requests", format!("{}, of which {} refused", traffic.requests, traffic.refused)],
        row!["bytes", format!("{} sent, {} received", traffic.bytes_sent, traffic.bytes_received)],
        row!["tokens", format!("{} input, {} output", tokens.input, tokens.output)],
        row!["cached", format!("{} read, {} written", tokens.cache_read, tokens.cache_write)],
        row!["spent", output::spend("$", session.usage.cost_usd, tokens != Default::default())],
        row!["budget", or_dash(session.budget_usd.map(|budget| format!("${budget}")))],
    ]
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    or_dash(Some(Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")))
}
