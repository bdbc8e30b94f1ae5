//! Writing the audit lines that an earlier process died without writing.

use anyhow::Context;

use crate::config::Config;
use crate::store::Store;
use crate::telemetry::{Abandoned, Line, Telemetry};

/// The first call also starts this process's own journal.
pub async fn recover(config: &Config, telemetry: &Telemetry, store: &Store) -> anyhow::Result<()> {
    let (folder, audit_log) = (&config.state_dir.join("open-requests"), config.audit.as_deref());
    let cannot = || format!("cannot recover the audit lines in {}", folder.display());
    let mut abandoned = Abandoned::find(folder).with_context(cannot)?;
    audit_log.map(|log| abandoned.skip_those_in(log)).transpose().with_context(cannot)?;
    let flush_journal = telemetry.start_journal(folder);
    store.before_holds(flush_journal.clone());

    let mut lines = Vec::new();
    for entry in std::mem::take(&mut abandoned.entries) {
        // A power cut can leave anything in a file.
        if let Ok(line) = serde_json::from_slice::<Line>(&entry.line) {
            lines.push((entry, line));
        }
    }
    lines.sort_by_key(|(_, line)| line.time);
    let calls = lines.iter().filter(|(entry, _)| entry.may_be_charged);
    let calls = calls.filter_map(|(entry, line)| Some((line.session.clone()?, entry.id)));
    let charges = store.charges_of(calls.collect()).await.with_context(cannot)?;
    if !lines.is_empty() {
        tracing::warn!("recording {} requests that the last run left open", lines.len());
    }
    for (entry, line) in lines {
        let charge = charges.get(&entry.id);
        telemetry.record_recovered(entry, &line, charge);
    }
    flush_journal();
    abandoned.delete().with_context(cannot)
}
