//! `postern console`

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::IgnoredAny;
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

use super::client::AdminClient;
use super::output;
use crate::cli::CommandResult;
use crate::cli::user_files::UserFiles;

/// How long a browser has to read the page that signs it in to a server.
const BROWSER_START: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// Only print the address
    #[arg(long)]
    no_browser: bool,
}

pub async fn run(admin: AdminClient, args: Args) -> CommandResult {
    admin.get::<IgnoredAny>("whoami").await?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let token = utf8_percent_encode(admin.token.expose().trim(), NON_ALPHANUMERIC);
    let page = (!args.no_browser).then(|| signing_in_page(&admin)).transpose()?;
    page.iter().for_each(|page| open_in_browser(page.path()));
    let serving = async {
        match &admin.runs {
            Some(runs) => {
                output::text(&format!("{}/#token={token}\n", admin.url))?;
                eprintln!("This is the console of your runs, until you press Ctrl-C.");
                match runs.follow_runs().await? {}
            }
            // A server's token is not printed: it works for others too, and for longer.
            None => output::text(&format!("{}/\n", admin.url))?,
        };
        if page.is_some() {
            tokio::time::sleep(BROWSER_START).await;
        }
        Ok(ExitCode::SUCCESS)
    };
    tokio::select! {
        outcome = serving => outcome,
        _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
    }
}

/// Every user of the machine can read a program's arguments, so the token goes in a private file.
fn signing_in_page(admin: &AdminClient) -> Result<NamedTempFile> {
    let folder = UserFiles::find()?.folder("console")?;
    let mut page = tempfile::Builder::new().prefix("open-").suffix(".html").tempfile_in(folder)?;
    let [url, token] = [&admin.url, admin.token.expose().trim()]
        .map(|it| it.replace('&', "&amp;").replace('"', "&quot;"));
    write!(
        page,
        r#"<!doctype html><meta charset="utf-8"><form method="post" action="{url}/">
<input type="hidden" name="token" value="{token}"></form><script>document.forms[0].submit()</script>"#
    )?;
    Ok(page)
}

/// A failure is ignored. The caller prints the address, for a machine that has no browser.
pub(super) fn open_in_browser(page: impl AsRef<OsStr>) {
    let mut open = Command::new(std::env::var_os("BROWSER").unwrap_or_else(|| "xdg-open".into()));
    open.arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    std::thread::spawn(move || open.status());
}
