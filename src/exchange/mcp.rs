//! A WebSocket under `mcp_tools`. A message that calls tools is authorized and recorded as a POST
//! of it would be.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::inspect;
use super::messages::{self, ClientMessages, Ending};
use super::record::RecordSubject;
use super::refusal::Refused;
use crate::domain::{Code, Refusal};
use crate::policy::{Details, Facts, Inspector, Intent, Scope, in_protocol};
use crate::resources::Fill;
use crate::socket::Socket;
use crate::telemetry::Interruption::Cancelled;

/// The most different tools that one socket may call.
const MAX_TOOLS: usize = 1000;

pub async fn relay(
    mut permit: Permit,
    facts: Arc<Facts>,
    client: Socket,
    upstream: Socket,
    scrub: impl FnMut(Bytes) -> io::Result<Bytes>,
) {
    let (outbound, inbound) = messages::split(&permit.admission, client, upstream, scrub);
    let mut calls = ToolCalls { upgrade: &permit.admission, facts, called: BTreeSet::new() };
    let outcome = tokio::try_join!(calls.send_allowed(outbound), inbound.pass_all());
    permit.finish(outcome.err().flatten());
}

struct ToolCalls<'a> {
    upgrade: &'a Admission,
    facts: Arc<Facts>,
    called: BTreeSet<String>,
}

impl ToolCalls<'_> {
    async fn send_allowed(&mut self, mut messages: ClientMessages<'_>) -> Result<(), Ending> {
        while let Some(message) = messages.next(Scope::MCP.body_limit()).await? {
            let Err(refused) = Box::pin(self.check(message.clone())).await else {
                messages.send(message, messages.is_binary()).await?;
                continue;
            };
            let reply = match &refused.record.subject {
                RecordSubject::Request(facts) => in_protocol(facts, &refused.refusal),
                _ => None,
            };
            refused.record_only();
            // With no id to respond to, only closing tells the client.
            messages.reply(reply.ok_or(Cancelled)?.into_body()).await?;
        }
        messages.shut_down().await;
        Ok(())
    }

    async fn check(&mut self, message: Bytes) -> Result<(), Refused> {
        let read = inspect::parse(message.len(), move || {
            Scope::MCP.read(&http::Request::new(()).into_parts().0, &message, true)
        });
        let read = read.await.map(Option::unwrap_or_default);
        if read.as_ref().is_ok_and(|details| details.mcp_tools.is_empty()) {
            return Ok(());
        }
        let (upgrade, mut record) = (self.upgrade, messages::record(self.upgrade));
        let details = match read {
            Ok(details) => details,
            Err(refusal) => {
                let facts = Facts { rejected_by: Some(Inspector::Mcp), ..self.facts_with(None) };
                record.subject = RecordSubject::Request(facts.into());
                return Err(Refused { record, refusal });
            }
        };
        let (tools, facts) = (details.mcp_tools.clone(), Arc::new(self.facts_with(Some(details))));
        record.subject = RecordSubject::Request(facts.clone());
        let admission = Admission::new(&upgrade.proxy, record, Ok(upgrade.stream.caller())).await?;
        let mut permit = authorize(admission, Intent::Request(facts), Payload::None).await?;
        self.register(tools).map_err(|it| permit.admission.refuse(it))?;
        permit.begin();
        permit.finish(None);
        Ok(())
    }

    /// Postern does not see a call end, so the socket needs each tool for as long as it lasts.
    fn register(&mut self, mut tools: Vec<String>) -> Result<(), Refusal> {
        tools.retain(|tool| !self.called.contains(tool));
        if tools.is_empty() {
            return Ok(());
        }
        if self.called.len() + tools.len() > MAX_TOOLS {
            let message = format!("one WebSocket may call {MAX_TOOLS} different tools");
            return Err(Refusal::new(Code::TooLarge, message).fix("open another"));
        }
        let Admission { stream, snapshot, record, .. } = self.upgrade;
        let size: usize = tools.iter().map(|tool| size_of::<String>() + tool.len()).sum();
        stream.reserve_memory(2 * size, Fill::All)?;
        self.called.extend(tools);
        let mcp_tools = self.called.iter().cloned().collect();
        let facts = self.facts_with(Some(Details { mcp_tools, ..Details::default() }));
        stream.register_intent(Intent::Request(facts.into()), &record.grants, snapshot)
    }

    fn facts_with(&self, details: Option<Details>) -> Facts {
        let mut facts = Facts::clone(&self.facts);
        facts.inspections.retain(|(inspector, _)| *inspector != Inspector::Mcp);
        facts.inspections.extend(details.map(|details| (Inspector::Mcp, details)));
        facts
    }
}
