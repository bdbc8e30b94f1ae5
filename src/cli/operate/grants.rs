//! `postern session grant`, `grants` and `revoke`

use std::process::ExitCode;

use http::Method;
use serde_json::json;

use super::client::AdminClient;
use super::output::{self, or_dash, row};
use crate::admin::grants::Grants;
use crate::cli::CommandResult;
use crate::domain::{GrantView, Permission, Segment};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Give a live session more permissions, each as a grant of its own
    Grant {
        id: Segment,
        #[command(flatten)]
        permissions: Permissions,
        /// How long they last, such as 30m [default: as long as the session]
        #[arg(long, value_name = "TIME")]
        expires_in: Option<String>,
        /// How many requests each lets through [default: any number]
        #[arg(long, value_name = "COUNT")]
        uses: Option<u32>,
    },
    /// List a session's grants
    Grants { id: Segment },
    /// Take a grant back, and cut the requests that need it
    Revoke { id: Segment, grant: Segment },
}

#[derive(clap::Args)]
#[group(required = true)]
pub struct Permissions {
    /// A rule, or an @list; may be repeated
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// A service, or a glob of service.operation; may be repeated
    #[arg(long, value_name = "GLOB")]
    service: Vec<String>,
    /// A repository; may be repeated
    #[arg(long, value_name = "OWNER/NAME")]
    repo: Vec<String>,
    /// A branch or ref that it may move; may be repeated
    #[arg(long, value_name = "REF")]
    push: Vec<String>,
}

pub async fn run(admin: &AdminClient, action: Action, as_json: bool) -> CommandResult {
    let revoke = async |id: &Segment, grant: &Segment| {
        admin.call::<GrantView>(Method::DELETE, &format!("sessions/{id}/grants/{grant}"), &()).await
    };
    let grants = match action {
        Action::Grant { id, permissions, expires_in, uses } => {
            let Permissions { allow, service, repo, push } = permissions;
            let mut made = Vec::<GrantView>::new();
            for permission in Permission::of_each(allow, service, repo, push) {
                let mut body = json!({ "expires_in": expires_in, "uses": uses });
                body[permission.key()] = permission.text().into();
                let granting = async {
                    admin.check_run_has(&id, &permission)?;
                    admin.call(Method::POST, &format!("sessions/{id}/grants"), &body).await
                };
                match granting.await {
                    Ok(grant) => made.push(grant),
                    Err(error) => {
                        // A command that fails leaves nothing behind.
                        for grant in &made {
                            revoke(&id, &grant.id).await?;
                        }
                        return Err(error);
                    }
                }
            }
            made
        }
        Action::Grants { id } => {
            let listed: Grants = admin.get(&format!("sessions/{id}/grants")).await?;
            if as_json {
                return output::json(&listed);
            }
            listed.grants
        }
        Action::Revoke { id, grant } => {
            let revoked = revoke(&id, &grant).await?;
            return match as_json {
                true => output::json(&revoked),
                false => output::table([row!["revoked", revoked.id, revoked.permission]]),
            };
        }
    };
    if as_json {
        return grants.iter().try_fold(ExitCode::SUCCESS, |_, grant| output::json(grant));
    }
    let cells = |it: &GrantView| {
        let (left, end) = (or_dash(it.uses_left), or_dash(it.expires_at));
        row![it.id, it.permission, left, end, it.under.as_str(), it.created_by]
    };
    let heading = row!["GRANT", "PERMISSION", "USES LEFT", "EXPIRES", "UNDER", "BY"];
    output::table([heading].into_iter().chain(grants.iter().map(cells)))
}
