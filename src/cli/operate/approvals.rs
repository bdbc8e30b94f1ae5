//! `postern approvals`, `postern approve` and `postern deny`

use std::time::Duration;

use anyhow::bail;
use http::Method;

use super::client::{AdminClient, query};
use super::output::{self, or_dash, row};
use crate::admin::approvals::{ApprovalQuery, Approvals, Decide, MAX_PAGE};
use crate::cli::CommandResult;
use crate::domain::{
    Approval, ApprovalDecision, ApprovalKind, ApprovalState, Segment, Time, UsdInput, printable,
};

#[derive(clap::Args)]
pub struct ListArgs {
    /// Show all that is known of this one
    #[arg(conflicts_with_all = ["all", "session"])]
    id: Option<Segment>,
    /// Also list those that are decided or have expired
    #[arg(long)]
    all: bool,
    /// Only those of this session
    #[arg(long, value_name = "ID")]
    session: Option<Segment>,
    /// Print the API's response
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ApproveArgs {
    #[command(flatten)]
    target: DenyArgs,
    /// Allow it for the rest of the session, and not only once
    #[arg(long)]
    session: bool,
    /// For more budget: the session's new budget, in dollars
    #[arg(long, value_name = "USD")]
    budget: Option<UsdInput>,
}

#[derive(clap::Args)]
pub struct DenyArgs {
    /// As `postern approvals` lists it
    id: Segment,
    /// Print the API's response
    #[arg(long)]
    json: bool,
}

pub async fn list(admin: AdminClient, args: ListArgs) -> CommandResult {
    let ListArgs { id, all, session, json } = args;
    if let Some(id) = id {
        let approval = admin.get(&format!("approvals/{id}")).await?;
        return if json { output::json(&approval) } else { show(&approval) };
    }
    let state = (!all).then_some(ApprovalState::Pending);
    let mut wanted = ApprovalQuery { state, session, limit: Some(MAX_PAGE), ..Default::default() };
    let mut approvals = Vec::new();
    loop {
        let page: Approvals = admin.get(&format!("approvals?{}", query(&wanted)?)).await?;
        approvals.extend(page.approvals);
        let Some(next) = page.next else { break };
        wanted.after = Some(next);
    }
    if json {
        return output::json(&approvals);
    } else if approvals.is_empty() && !all {
        return output::text("Nothing waits for approval.\n");
    }
    // A run's session is easier to know by its project.
    let whose = |it: &Approval| match it.labels.get("project").filter(|_| admin.is_of_runs()) {
        Some(project) => project.clone(),
        None => it.session.to_string(),
    };
    let heading = if admin.is_of_runs() { "PROJECT" } else { "SESSION" };
    let rows = (approvals.iter())
        .map(|it| row![it.id, it.state.as_str(), age(it.opened_at), whose(it), it.summary]);
    output::table([row!["ID", "STATE", "AGE", heading, "REQUEST"]].into_iter().chain(rows))
}

pub async fn approve(admin: AdminClient, args: ApproveArgs) -> CommandResult {
    let ApproveArgs { target, session, budget } = args;
    let approval: Approval = admin.get(&format!("approvals/{}", target.id)).await?;
    if approval.kind == ApprovalKind::Budget && budget.is_none() {
        bail!("name the session's new budget with --budget USD ({})", printable(&approval.summary));
    }
    let is_lasting = session || budget.is_some();
    let decision = if is_lasting { ApprovalDecision::Session } else { ApprovalDecision::Once };
    decide(admin, target, Decide { decision, budget_usd: budget }).await
}

pub async fn deny(admin: AdminClient, args: DenyArgs) -> CommandResult {
    decide(admin, args, Decide { decision: ApprovalDecision::Deny, budget_usd: None }).await
}

async fn decide(
    admin: AdminClient,
    DenyArgs { id, json }: DenyArgs,
    body: Decide,
) -> CommandResult {
    let approval: Approval = admin.call(Method::POST, &format!("approvals/{id}"), &body).await?;
    if json {
        return output::json(&approval);
    }
    let line = match (body.decision, body.budget_usd) {
        (_, Some(UsdInput(budget))) => {
            format!("The budget of session {} is ${budget}.", approval.session)
        }
        (ApprovalDecision::Once, _) => format!("Approved once: {}", approval.summary),
        (ApprovalDecision::Session, _) => format!("Granted to the session: {}", grants(&approval)),
        (ApprovalDecision::Deny, _) => format!("Denied for the session: {}", approval.summary),
    };
    output::text(&(printable(&line) + "\n"))
}

fn show(approval: &Approval) -> CommandResult {
    let Approval { request, .. } = approval;
    let decisions = Vec::from_iter(approval.decisions.iter().map(|it| it.as_str()));
    let mut rows = vec![
        row!["Request", approval.summary],
        row!["State", approval.state.as_str()],
        row!["Opened", approval.opened_at],
        row!["Session", approval.session],
        row!["Profile", approval.profile],
    ];
    rows.extend(approval.pool.iter().map(|pool| row!["Pool", pool]));
    rows.extend(approval.labels.iter().map(|(key, value)| row!["Label", format!("{key}={value}")]));
    rows.extend(request.refs.iter().map(|it| {
        row![
            "Ref",
            format!("{} {}..{}", it.name, or_dash(it.old.as_ref()), or_dash(it.new.as_ref()))
        ]
    }));
    rows.extend(request.mutations.iter().map(|name| row!["Mutation", name]));
    rows.extend(request.mcp_tools.iter().map(|name| row!["MCP tool", name]));
    rows.extend(approval.budget.and_then(|it| it.max_budget_usd).map(|most| row!["At most", most]));
    rows.push(row!["Takes", decisions.join(", ")]);
    if !approval.grants.is_empty() {
        rows.push(row!["--session adds", grants(approval)]);
    }
    if let (Some(decision), Some(by)) = (approval.decision, &approval.decided_by) {
        rows.push(row!["Decided", format!("{}, by {by}", decision.as_str())]);
    }
    output::table(rows)
}

fn grants(approval: &Approval) -> String {
    Vec::from_iter(approval.grants.iter().map(ToString::to_string)).join(", ")
}

fn age(since: Time) -> String {
    let seconds = Duration::from_secs(Time::now().since(since).as_secs());
    let whole = humantime::format_duration(seconds).to_string();
    whole.split(' ').next().unwrap_or_default().to_owned()
}
