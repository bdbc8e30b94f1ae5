//! What a request asks for, in terms that are the same for every provider.

use serde_json::Value;

use super::{name, wrong};
use crate::domain::Refusal;

#[derive(Debug, Clone, Default)]
pub struct CallSettings {
    pub model: Option<String>,
    pub other_models: Vec<OtherModel>,
    pub provider_tools: Vec<String>,
    pub tier: Option<String>,
    /// Where Vertex AI runs it: `global`, or a region.
    pub location: Option<String>,
    pub streams: bool,
    /// It only fetches the response of an earlier call.
    pub retrieves: bool,
    pub has_no_output: bool,
    /// Its endpoint rejects an output limit, as does the one that summarizes a conversation.
    pub takes_no_limit: bool,
    /// The output limits that it sets, by path.
    pub limits: Vec<(&'static str, u64)>,
    /// Where a limit goes if it sets none.
    pub limit_path: Option<&'static str>,
    pub thinking: Option<Thinking>,
    /// How many answers it wants, beyond the first.
    pub more_choices: u64,
    /// Tokens that the provider adds to the prompt, as for its own tools.
    pub added_input: u64,
    /// The tokens of the earlier response that it continues, once those are known.
    pub earlier_input: u64,
    pub stored_input: bool,
    /// The id of a stored response, of unknown size, that becomes part of the input.
    pub continues: Option<String>,
    /// Lifts the context window that the price table gives.
    pub long_context: bool,
    pub caches_automatically: bool,
    /// How often the provider may run a tool and then the model again.
    pub tool_uses: u64,
    pub paid_searches: u64,
    /// It searches once on every call, and the response may not say so.
    pub always_searches: bool,
    /// A stream that will report usage only if Postern asks for it.
    pub must_ask_for_usage: bool,
    /// A part of it whose cost cannot be known.
    pub unmeterable: Option<String>,
}

/// A fallback or an advisor.
#[derive(Debug, Clone)]
pub struct OtherModel {
    pub name: String,
    pub runs: u64,
    pub output: Output,
}

/// What bounds one run of a model.
#[derive(Debug, Clone, Copy)]
pub enum Output {
    /// The call's own limit, which can be lowered.
    Shared,
    Own(u64),
    Unlimited,
}

#[derive(Debug, Clone, Copy)]
pub struct Thinking {
    pub path: &'static str,
    pub budget: u64,
    /// The provider takes no smaller budget.
    pub minimum: u64,
}

impl CallSettings {
    pub fn forbid_limit(&mut self) {
        (self.takes_no_limit, self.limit_path) = (true, None);
        self.limits.clear();
    }

    /// Notes a tool that the provider runs, and that reaches the network.
    pub(super) fn reaches(&mut self, tool: &str, uses: u64) {
        self.provider_tools.push(tool.to_owned());
        self.runs(uses);
        if tool == "web_search" {
            self.paid_searches = self.paid_searches.saturating_add(uses);
        }
    }

    pub(super) fn runs(&mut self, uses: u64) {
        self.tool_uses = self.tool_uses.saturating_add(uses);
    }

    pub(super) fn may_run(
        &mut self,
        model: &Value,
        runs: u64,
        output: Output,
    ) -> Result<(), Refusal> {
        let name =
            name(model).ok_or_else(|| wrong("model", "given for each fallback and advisor"))?;
        self.other_models.push(OtherModel { name, runs, output });
        Ok(())
    }

    pub(super) fn cannot_meter_tool(&mut self, tool: &str) {
        self.unmeterable = Some(format!("the tool {tool:?}"));
    }
}
