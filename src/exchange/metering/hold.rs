//! Holding a call's worst case. The bound of one token per byte is free to find, so it is tried
//! first. A tighter one is sought only where that would delay, lower or refuse the call.

use http::request::Parts;

use super::count::count;
use crate::domain::{LedgerEntry, Phase, Refusal, Usd};
use crate::exchange::admission::Admission;
use crate::meter::{Basis, Counting, Digest, ModelCall, Prompt, QuirksKey, Quote};
use crate::policy::{Facts, Service};
use crate::store::{Hold, HoldOutcome, HoldRequest};

/// Prompts are remembered once the free money is less than this many holds. It is then likely that
/// a later call needs a tighter bound, and not every provider can count.
const NEARLY_SHORT: u64 = 3;
/// Headers that can change how a prompt is counted.
const SIZING_HEADERS: [&str; 3] = ["anthropic-beta", "anthropic-version", "openai-beta"];

pub struct Reservation<'a> {
    pub admission: &'a Admission,
    pub service: &'a Service,
    pub facts: &'a Facts,
    pub head: &'a Parts,
    pub entry: LedgerEntry,
    pub basis: Basis,
    pub quirks: &'a QuirksKey,
}

pub struct Held {
    pub hold: Hold,
    pub quote: Quote,
    pub call: ModelCall,
    /// Under which the prompt's reported size is to be remembered.
    pub digest: Option<Digest>,
}

impl Reservation<'_> {
    pub async fn hold(&self, call: ModelCall) -> Result<Held, Refusal> {
        let proxy = &self.admission.proxy;
        let quote = Quote::new(self.basis.clone(), &call);
        if quote.has_unlisted_model() {
            proxy.pricing.saw_unknown_model();
        }
        if let Some(refusal) = quote.unknown().filter(|_| self.basis.is_capped) {
            return Err(refusal.clone());
        }
        let holding = proxy.store.hold_whole(self.hold_request(&quote));
        match self.admission.record.timings.time(Phase::Budget, holding).await? {
            HoldOutcome::Held(hold) if hold.free() > hold.amount().times(NEARLY_SHORT, 1) => {
                Ok(Held { hold, quote, call, digest: None })
            }
            HoldOutcome::Held(hold) => {
                let (call, prompt) = self.read_prompt(call).await?;
                Ok(Held { hold, quote, call, digest: prompt.and_then(|prompt| prompt.digest()) })
            }
            HoldOutcome::Short { free } => Box::pin(self.hold_tighter(call, free)).await,
        }
    }

    async fn hold_tighter(&self, call: ModelCall, free: Usd) -> Result<Held, Refusal> {
        let proxy = &self.admission.proxy;
        tracing::debug!(parent: &self.admission.record.span, %free, "the worst case does not fit");
        let (mut call, prompt) = self.read_prompt(call).await?;
        let tight = |call: &ModelCall| {
            let mut quote = Quote::new(self.basis.clone(), call);
            quote.tighten(free);
            quote
        };
        prompt.iter().for_each(|prompt| proxy.history.recall_prompt(prompt, &mut call));
        let (mut quote, digest) = (tight(&call), prompt.as_ref().and_then(Prompt::digest));
        if !self.basis.quirks.cannot_count
            && quote.may_gain_from_count(&mut call, free)
            && let Some(counting) =
                prompt.and_then(|it| Counting::of(&call, &it, self.head.uri.path()))
            && let Some(size) = count(self, counting).await
        {
            // An agent that is refused tries again, and need not be counted again.
            digest.into_iter().for_each(|digest| proxy.history.remember_prompt(digest, size.known));
            call.measure(size);
            quote = tight(&call);
        }
        let holding = proxy.store.hold(self.hold_request(&quote));
        let hold = self.admission.record.timings.time(Phase::Budget, holding).await?;
        Ok(Held { hold, quote, call, digest })
    }

    async fn read_prompt(&self, call: ModelCall) -> Result<(ModelCall, Option<Prompt>), Refusal> {
        let LedgerEntry { session, service, .. } = &self.entry;
        let headers = SIZING_HEADERS.iter().flat_map(|name| self.head.headers.get_all(*name));
        let scope = [session.as_str(), service, self.head.uri.path()].map(str::as_bytes);
        let scope = Vec::from_iter(scope.into_iter().chain(headers.map(|it| it.as_bytes())));
        let scope = scope.join(&b'\n');
        let length = call.json().len();
        let read = move || {
            let prompt = Prompt::read(&call, &scope);
            Ok((call, prompt))
        };
        crate::exchange::inspect::parse(length * 2, read).await
    }

    fn hold_request(&self, quote: &Quote) -> HoldRequest {
        HoldRequest {
            entry: LedgerEntry { charge: quote.if_lost(), ..self.entry.clone() },
            budget: self.admission.snapshot.budget(),
            own_budget: self.admission.snapshot.record.budget,
            worst: quote.worst(),
            reduced: quote.reduced(),
            minimum: quote.minimum(),
        }
    }
}
