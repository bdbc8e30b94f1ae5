//! What this node has learnt from earlier calls. All of it can be forgotten: a call is then held
//! for more, or sent twice.

use quick_cache::sync::Cache;

use super::call::{MAX_MODEL, Size};
use super::prompt::Digest;
use super::{ModelCall, Prompt};

const REMEMBERED: usize = 32_768;

pub struct PromptHistory {
    /// Tokens in and out, by service and response id. A call that continues a response of unknown
    /// size has to hold the price of a whole context window.
    responses: Cache<(String, String), u64>,
    /// Tokens in. A digest covers the session, so no session learns of another's prompts.
    prompts: Cache<Digest, u64>,
    /// By session, service and model. One sandbox cannot mislead Postern about another's calls.
    quirks: Cache<(String, String, String), Quirks>,
}

/// How an upstream has turned out to differ from what is assumed of it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Quirks {
    pub rejects_stream_options: bool,
    pub cannot_count: bool,
    /// It has rejected a higher output limit.
    pub max_output: Option<u64>,
    /// The service tier that it last used for a call that asked for none.
    pub default_tier: Option<String>,
}

impl Quirks {
    /// Takes in what a later try of a call has shown.
    pub fn add(&mut self, other: &Self) {
        self.rejects_stream_options |= other.rejects_stream_options;
        self.max_output = self.max_output.into_iter().chain(other.max_output).min();
    }
}

#[derive(Clone)]
pub struct QuirksKey((String, String, String));

impl QuirksKey {
    pub fn new(session: &str, service: &str, call: &ModelCall) -> Self {
        Self((session.into(), service.into(), call.model().unwrap_or_default().into()))
    }
}

impl Default for PromptHistory {
    fn default() -> Self {
        let (responses, prompts) = (Cache::new(REMEMBERED), Cache::new(REMEMBERED));
        Self { responses, prompts, quirks: Cache::new(REMEMBERED) }
    }
}

impl PromptHistory {
    pub fn remember_response(&self, service: &str, id: String, tokens: u64) {
        if id.len() <= MAX_MODEL {
            let key = (service.to_owned(), id);
            let tokens = tokens.max(self.responses.get(&key).unwrap_or(0));
            self.responses.insert(key, tokens);
        }
    }

    /// Gives the call the size of the response that it continues, if that is known.
    pub fn recall_response(&self, service: &str, call: &mut ModelCall) {
        let settings = &mut call.settings;
        let key = settings.continues.clone().map(|id| (service.to_owned(), id));
        if let Some(size) = key.and_then(|key| self.responses.get(&key)) {
            (settings.continues, settings.earlier_input) = (None, size);
        }
    }

    pub fn remember_prompt(&self, digest: Digest, tokens: u64) {
        self.prompts.insert(digest, tokens);
    }

    /// Gives the call the size of its longest prefix that an earlier call had whole, plus the rest.
    pub fn recall_prompt(&self, prompt: &Prompt, call: &mut ModelCall) {
        let sizable = prompt.prefixes.iter().rev().take_while(|prefix| !prefix.has_other_opaque);
        let mut sizes = sizable.filter_map(|prefix| {
            let bounded = call.bound_on(prefix.other_bytes, prefix.other_images);
            Some(Size { known: self.prompts.get(&prefix.digest)?, bounded })
        });
        if let Some(size) = sizes.next() {
            call.measure(size);
        }
    }

    pub fn quirks(&self, key: &QuirksKey) -> Quirks {
        self.quirks.get(&key.0).unwrap_or_default()
    }

    pub fn learn(&self, key: &QuirksKey, change: impl FnOnce(&mut Quirks)) {
        let old = self.quirks(key);
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            self.quirks.insert(key.0.clone(), new);
        }
    }
}
