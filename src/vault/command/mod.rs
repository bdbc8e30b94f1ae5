//! Secrets that a program prints. It may ask a person, so it runs as seldom as it can.

mod output;
mod process;
mod program;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Unavailable;
use super::source::FetchedSecret;
use crate::domain::SecretCommand;
pub use output::CommandOutput;
pub use process::stop_prompting;

const MIN_PAUSE: Duration = Duration::from_secs(1);
/// After a failure. A sandbox's requests must not keep a dialog on its user's screen.
const FIRST_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Commands(Mutex<HashMap<SecretCommand, Arc<tokio::sync::Mutex<Option<LastRun>>>>>);

struct LastRun {
    outcome: Result<CommandOutput, Unavailable>,
    /// By the wall clock, which runs on while a laptop sleeps.
    run_again_at: Option<SystemTime>,
    backoff: Duration,
    /// Its output has served a caller that needs a new one each time.
    is_spent: bool,
}

impl Commands {
    /// Has each command run again when its secret is next read.
    pub fn forget(&self) {
        self.0.lock().clear();
    }

    pub async fn output(&self, command: &SecretCommand) -> Result<CommandOutput, Unavailable> {
        self.last_run(command, false).await.map(|(output, _)| output)
    }

    /// An output that this has not given before, for an identity token, which may serve only once.
    pub async fn new_output(&self, command: &SecretCommand) -> Result<CommandOutput, Unavailable> {
        self.last_run(command, true).await.map(|(output, _)| output)
    }

    pub async fn key(&self, command: &SecretCommand) -> Result<FetchedSecret, Unavailable> {
        let (CommandOutput { secret, expires }, run_again_at) =
            self.last_run(command, false).await?;
        let renew_in = run_again_at.map(super::aws::time_left);
        Ok(FetchedSecret { expires, renew_in, ..FetchedSecret::token(secret)? })
    }

    /// A run outlasts a caller that stops waiting, and the next caller gets its outcome.
    async fn last_run(
        &self,
        command: &SecretCommand,
        spends: bool,
    ) -> Result<(CommandOutput, Option<SystemTime>), Unavailable> {
        let slot = self.0.lock().entry(command.clone()).or_default().clone();
        let mut last = slot.clone().lock_owned().await;
        let is_due = |it: &LastRun| it.run_again_at.is_some_and(|at| at <= SystemTime::now());
        if last.as_ref().is_none_or(|it| is_due(it) || spends && it.is_spent) {
            let command = command.clone();
            // Not a blocking task, for which the runtime would wait when Postern exits.
            std::thread::Builder::new()
                .spawn(move || *last = Some(LastRun::of(&command, last.as_ref())))
                .map_err(|why| Unavailable::Outage(format!("it cannot be started: {why}")))?;
            last = slot.lock_owned().await;
        }
        let last = last.as_mut().ok_or_else(|| Unavailable::Outage("it did not run".into()))?;
        last.is_spent |= spends && last.outcome.is_ok();
        Ok((last.outcome.clone()?, last.run_again_at))
    }
}

impl LastRun {
    fn of(command: &SecretCommand, before: Option<&Self>) -> Self {
        let outcome = program::prepare(command).and_then(|prepared| {
            let printed = process::run(prepared, command.timeout)?;
            CommandOutput::read(&printed, command.expires_in, SystemTime::now())
        });
        let backoff = match &outcome {
            Ok(_) => Duration::ZERO,
            Err(_) => {
                before.map_or(Duration::ZERO, |it| it.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF)
            }
        };
        let pause = match &outcome {
            Ok(output) => output.expires.map(|at| (super::aws::time_left(at) / 2).max(MIN_PAUSE)),
            Err(_) => Some(backoff),
        };
        let run_again_at = pause.map(|pause| SystemTime::now() + pause);
        Self { outcome, run_again_at, backoff, is_spent: false }
    }
}
