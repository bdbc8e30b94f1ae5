//! Telling the user that the command waits for their approval.
//!
//! The terminal is the command's, and any text would land in the middle of its display. So a
//! terminal gets only what moves no cursor: a bell, a notification and a title.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};
use std::pin::pin;

use nix::sys::signal::{SigSet, Signal};
use tokio::task::spawn_blocking;

use crate::domain::{Approval, ApprovalKind, ApprovalState, SessionId, excerpt};
use crate::exchange::ProxyState;

/// xterm's stack of titles, which most terminals have too.
const SAVE_TITLE: &str = "\x1b[22;2t";
const RESTORE_TITLE: &str = "\x1b[23;2t";
const MAX_NOTIFICATION: usize = 160;

#[derive(Default)]
struct Title {
    is_saved: bool,
}

pub async fn announce_during<T>(
    work: impl Future<Output = T>,
    proxy: &ProxyState,
    session: &SessionId,
) -> T {
    let mut work = pin!(work);
    tokio::select! {
        outcome = &mut work => outcome,
        () = announce(proxy, session) => work.await,
    }
}

/// Ends with the session.
async fn announce(proxy: &ProxyState, session: &SessionId) {
    let (mut told, mut title) = (BTreeSet::new(), Title::default());
    let mut seen = proxy.sessions.snapshot(session.as_str());
    while let Some(snapshot) = seen {
        let pending = snapshot.record.approvals.iter();
        let pending = pending.filter(|it| it.state == ApprovalState::Pending);
        let pending = BTreeSet::from_iter(pending.map(|it| it.id.clone()));
        let mut new = Vec::new();
        for id in pending.difference(&told) {
            new.extend(proxy.store.approval(id).await.ok().flatten().map(|it| it.approval));
        }
        let text = match io::stderr().is_terminal() {
            // One bell is enough for a burst of requests.
            true => title.show(pending.len()) + &new.first().map(notification).unwrap_or_default(),
            false => new.iter().map(line).collect(),
        };
        // A terminal that is paused would block the thread that follows the store.
        if !text.is_empty() {
            spawn_blocking(move || write(&text)).await.ok();
        }
        told = pending;
        seen = proxy.sessions.next_snapshot(&snapshot).await;
    }
}

fn line(Approval { id, summary, kind, .. }: &Approval) -> String {
    let amount = if *kind == ApprovalKind::Budget { " --budget USD" } else { "" };
    format!(
        "postern: Waiting for approval: {summary}\n  \
         In another terminal: `postern approve {id}{amount}` or `postern deny {id}`\n"
    )
}

/// OSC 9, which iTerm2 began, and a bell for the terminals that lack it.
fn notification(approval: &Approval) -> String {
    // Some terminals take a byte of UTF-8 for the end of the sequence.
    let summary = excerpt(&approval.summary, MAX_NOTIFICATION);
    let summary = summary.replace(|c: char| !c.is_ascii() || c == ';', "?");
    format!("\x1b]9;Postern asks: {summary}. Run `postern approvals`.\x07\x07")
}

impl Title {
    fn show(&mut self, pending: usize) -> String {
        let was_saved = std::mem::replace(&mut self.is_saved, pending > 0);
        let title = format!("\x1b]2;{pending} waiting: run `postern approvals`\x07");
        match (was_saved, self.is_saved) {
            (false, false) => String::new(),
            (false, true) => format!("{SAVE_TITLE}{title}"),
            (true, true) => title,
            (true, false) => RESTORE_TITLE.into(),
        }
    }
}

impl Drop for Title {
    fn drop(&mut self) {
        write(&self.show(0));
    }
}

/// In one write, so that the command's output cannot land inside a sequence.
fn write(text: &str) {
    // The command has the foreground, and under `stty tostop` this write would stop Postern.
    if !text.is_empty() && SigSet::from(Signal::SIGTTOU).thread_block().is_ok() {
        io::stderr().write_all(text.as_bytes()).ok();
    }
}
