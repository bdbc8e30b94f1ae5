//! A model call on its way through: its worst case is held, then settled to what it used.

mod count;
mod detach;
mod hold;
mod resend;
pub mod websocket;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{HeaderName, StatusCode, response};

use super::admission::Admission;
use super::body::BufferedBody;
use crate::domain::{Charge, Dialect, LedgerEntry, Refusal, Time, Usd};
use crate::meter::{
    Basis, Digest, MAX_REQUEST, ModelCall, PromptHistory, Quirks, QuirksKey, Quote, ReportedUsage,
    Timing, UsageFilter, UsageReader, tools_to_read,
};
use crate::policy::{Details, Facts, Operation, Service};
use crate::resources::{Fill, SMALL_BUFFER};
use crate::store::Hold;
pub use detach::{Detachable, detachable};
use hold::Held;
use resend::Original;
pub use resend::Resend;

/// On the response to a call whose output limit was lowered: the new limit.
const LOWERED_HEADER: HeaderName = HeaderName::from_static("x-postern-output-limit");
/// In a longer gap between two chunks of text, the model may have been reasoning.
const STEADY_GAP: Duration = Duration::from_secs(1);

/// It lives in the call's permit, which settles it however the call ends.
pub struct Meter {
    /// The body to send, and the original if Postern has added something to it.
    request: (Bytes, Option<Box<Original>>),
    hold: Hold,
    quote: Quote,
    pub dialect: Dialect,
    /// A provider finishes, and bills, a call that is not streamed whether or not anyone waits.
    pub outlives_client: bool,
    service: Arc<str>,
    quirks: QuirksKey,
    /// Of the prompt, if its size is to be remembered.
    digest: Option<Digest>,
    lowered_to: Option<u64>,
    usage_filter: Option<UsageFilter>,
    /// `None` while the provider cannot have seen the call, or if it has rejected it.
    billable_since: Option<Instant>,
    reader: Option<UsageReader>,
    /// What the messages of a WebSocket have said.
    reported: ReportedUsage,
    /// As a WebSocket has given it, with or without usage.
    response_id: Option<String>,
    /// Since when Postern has been waiting for the upstream, and not for the client.
    waiting_since: Option<Instant>,
    has_had_text: bool,
    streaming: Duration,
}

pub async fn read(
    dialect: Dialect,
    head: &Parts,
    request_body: &mut BufferedBody,
) -> Result<Box<ModelCall>, Refusal> {
    request_body.decode_as(&head.headers)?;
    parse(dialect, head, request_body.take_text(MAX_REQUEST).await?).await.map(Box::new)
}

/// For a request that has a prompt and runs no model. Its body stays as it came.
pub async fn read_prompt(head: &Parts, body: &mut BufferedBody) -> Result<Details, Refusal> {
    body.decode_as(&head.headers)?;
    let text = body.read_all(MAX_REQUEST).await?.to_vec();
    let provider_tools =
        super::inspect::parse(text.len() / 2, move || tools_to_read(&text)).await?;
    Ok(Details { provider_tools, ..Details::default() })
}

pub async fn parse(dialect: Dialect, head: &Parts, body: Bytes) -> Result<ModelCall, Refusal> {
    let head = head.clone();
    // A scan is quicker than most parsers.
    super::inspect::parse(body.len() / 2, move || ModelCall::read(dialect, &head, body)).await
}

pub fn details(call: &ModelCall) -> Details {
    Details {
        model: call.model().map(Into::into),
        other_models: call.other_models().map(Into::into).collect(),
        provider_tools: call.provider_tools().to_vec(),
        ..Details::default()
    }
}

/// Holds the worst case of a call to `operation`.
pub async fn reserve(
    admission: &Admission,
    (service, operation): &(Arc<Service>, Arc<Operation>),
    facts: &Facts,
    head: &Parts,
    mut call: ModelCall,
) -> Result<Box<Meter>, Refusal> {
    let (Admission { proxy, record, snapshot, .. }, time) = (admission, Time::now());

    // It is kept for as long as the hold takes, which may be a wait for other calls.
    let mut parsed = admission.counter.session.quota.memory();
    parsed.reserve(call.memory().saturating_sub(SMALL_BUFFER), Fill::All)?;
    if !operation.takes_output_limit {
        call.forbid_limit();
    }
    proxy.history.recall_response(&service.name, &mut call);
    let key = QuirksKey::new(snapshot.record.id.as_str(), &service.name, &call);
    let mut quirks = proxy.history.quirks(&key);
    // A call that is being sent again has what its rejection showed.
    head.extensions.get::<Quirks>().into_iter().for_each(|shown| quirks.add(shown));
    let basis = Basis {
        prices: proxy.pricing.prices(),
        provider: service.provider.clone(),
        is_other_host: service.is_other_host,
        time,
        is_capped: snapshot.is_capped(),
        quirks,
    };
    let entry = LedgerEntry {
        time,
        request_id: record.id,
        session: snapshot.record.id.clone(),
        profile: snapshot.permissions.profile.name.to_string(),
        pool: snapshot.record.pool.clone(),
        service: service.name.to_string(),
        operation: operation.name.to_string(),
        charge: Charge::default(),
    };
    let request = hold::Reservation { admission, service, facts, head, entry, basis, quirks: &key };
    let Held { hold, mut quote, call, digest } = request.hold(call).await?;
    let quirks = request.basis.quirks;
    let (amount, length) = (hold.amount(), call.json().len());
    // An edit copies the body, which is far quicker than parsing it.
    let fit = move || Ok((quote.fit(&call, amount), quote, call));
    let (sent, quote, call) = super::inspect::parse(length / 4, fit).await?;
    tracing::debug!(parent: &record.span, held = %hold.amount(), lowered_to = sent.lowered_to, "holding");
    let (dialect, outlives_client, additions) =
        (call.dialect(), call.runs_unattended(), sent.additions);
    let original = (additions != Default::default()).then(|| {
        Box::new(Original {
            head: head.clone(),
            body: call.into_body(),
            additions,
            quirks,
            key: key.clone(),
        })
    });
    Ok(Box::new(Meter {
        request: (sent.body, original),
        hold,
        quote,
        dialect,
        outlives_client,
        service: service.name.clone(),
        quirks: key,
        digest,
        lowered_to: sent.lowered_to,
        usage_filter: additions.stream_options.then(UsageFilter::default),
        billable_since: None,
        reader: None,
        reported: ReportedUsage::default(),
        response_id: None,
        waiting_since: None,
        has_had_text: false,
        streaming: Duration::ZERO,
    }))
}

impl Meter {
    pub(super) fn take_request(&mut self) -> (Bytes, Option<Box<Original>>) {
        std::mem::take(&mut self.request)
    }

    pub fn sending(&mut self) {
        self.billable_since.get_or_insert_with(Instant::now);
    }

    pub fn costs_nothing(&mut self) {
        self.billable_since = None;
    }

    pub fn responded(&mut self, head: &mut response::Parts) {
        if let Some(limit) = self.lowered_to {
            head.headers.insert(LOWERED_HEADER, limit.into());
        }
        if head.status.is_success() {
            self.reader = Some(UsageReader::new(self.dialect, &head.headers));
        } else if !may_have_run(head.status) {
            self.costs_nothing();
        }
        self.usage_filter.take_if(|_| self.reader.is_none());
        if self.usage_filter.is_some() {
            head.headers.remove(CONTENT_LENGTH);
        }
    }

    /// Takes a decoded chunk of the response, and returns what goes on to the client.
    pub fn push(&mut self, chunk: Bytes, last: bool) -> Bytes {
        if let Some(reader) = &mut self.reader {
            let before = reader.text_tokens();
            reader.push(&chunk);
            let since = self.waiting_since.take();
            if reader.text_tokens() > before {
                self.note_text(since.map(|since| since.elapsed()).unwrap_or_default());
            }
        }
        match &mut self.usage_filter {
            Some(usage_filter) => usage_filter.push(&chunk, last),
            None => chunk,
        }
    }

    /// Takes one message of a WebSocket.
    fn add_event(&mut self, reader: UsageReader, waited: Duration) {
        if self.response_id.is_none() {
            self.response_id = reader.response_id().map(Into::into);
        }
        let reading = reader.finish(true);
        if reading.has_text() {
            self.note_text(waited);
        }
        self.reported.add(reading);
    }

    pub fn waits_for_upstream(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }

    /// Only a wait for the upstream shows how fast the model writes. While a slow client keeps
    /// Postern from reading, the model writes on unseen.
    fn note_text(&mut self, waited: Duration) {
        if std::mem::replace(&mut self.has_had_text, true) && waited <= STEADY_GAP {
            self.streaming += waited;
        }
    }

    /// The settlement is queued at once. The future gives what the ledger got.
    pub fn settle(
        self,
        is_complete: bool,
        history: &PromptHistory,
    ) -> impl Future<Output = Option<Charge>> + Send + use<> {
        let reading = self.reader.map_or(self.reported, |reader| reader.finish(is_complete));
        // A warm-up or an interrupted response may report no usage, and is continued all the same.
        let bounded = || self.response_id.as_deref().zip(self.quote.most_tokens());
        if let Some((id, tokens)) = reading.size().or_else(bounded) {
            history.remember_response(&self.service, id.to_owned(), tokens);
        }
        if let Some((digest, tokens)) = self.digest.zip(self.quote.reported_input(&reading)) {
            history.remember_prompt(digest, tokens);
        }
        if let Some(tier) = self.quote.default_tier(&reading) {
            history.learn(&self.quirks, |quirks| quirks.default_tier = Some(tier.to_owned()));
        }
        let (held, streaming) = (self.hold.amount(), self.streaming);
        let timing = self.billable_since.map(|since| Timing { total: since.elapsed(), streaming });
        let charge = timing.and_then(|timing| self.quote.charge(reading, timing, held));
        tracing::debug!(%held, cost = %charge.as_ref().map_or(Usd::ZERO, |it| it.cost_usd), "settling");
        self.hold.settle(charge)
    }
}

/// A gateway in front of the model gave up waiting for it.
fn may_have_run(status: StatusCode) -> bool {
    matches!(status.as_u16(), 504 | 524)
}
