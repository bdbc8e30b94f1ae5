//! What each coding agent needs: the files in `agents`, which are compiled into the binary.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use crate::policy::{Effect, Profile, Rule, RuleSet, RuleSource, Service, ServiceGlob};

const FILES: &[(&str, &str)] = embed! { "agents":
    "aider"
    "claude"
    "codex"
    "copilot"
    "gemini"
    "opencode"
};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// The name of its file, and of its program.
    #[serde(skip)]
    pub name: &'static str,
    #[serde(skip)]
    text: &'static str,
    pub title: String,
    /// The name of the file in which it keeps a login of its own.
    pub login: Option<String>,
    /// The presets of which it needs at least one. With each, the variables in which the agent
    /// looks for that key, beside the preset's own.
    pub services: BTreeMap<String, Vec<String>>,
    pub plan: Option<Plan>,
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// Rules for the requests that it makes with no key.
    #[serde(default)]
    allow: Vec<String>,
    /// Rules for the requests that it works without, whose refusal `postern run` does not report.
    #[serde(default)]
    quiet: Vec<String>,
    #[serde(default)]
    pub files: AgentFiles,
}

/// A subscription that it can use in place of a key, after `postern login`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub preset: String,
    /// The claims of the access token that the agent has to know, and the one that holds them.
    pub claims: Vec<String>,
    pub claims_under: String,
    /// What the sandbox finds at the path of [`KeyLogin`]. A value may be `{placeholder}`, one of the
    /// claims in braces, or `{id_token}`, which is an unsigned JWT of those claims.
    pub login: serde_json::Value,
}

impl Plan {
    pub fn is_of(&self, service: &Service) -> bool {
        service.preset.as_ref() == Some(&self.preset)
    }
}

/// What `postern run` gives it of the real home folder. A path starts there, or at a variable.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentFiles {
    /// Copied, less their secrets.
    pub settings: Vec<String>,
    pub excerpts: Vec<Excerpt>,
    /// Folders that are shown whole: its program, commands and skills.
    pub shown: Vec<String>,
    pub history: Option<Conversations>,
    pub key_login: Option<KeyLogin>,
}

/// Of a JSON file that mixes settings with logins and other projects, only some parts are copied.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Excerpt {
    pub paths: Vec<String>,
    pub parts: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conversations {
    /// `{slug}` is the project's path, with `-` for all but letters and digits.
    pub folder: String,
    /// Where projects share the folder: the text near the start of this project's files.
    pub mark: Option<String>,
}

/// A JSON file in which it keeps an API key. The sandbox gets one that holds the placeholder.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyLogin {
    pub path: String,
    pub field: String,
    pub others: BTreeMap<String, String>,
}

impl Agent {
    pub fn all() -> &'static [Self] {
        static AGENTS: LazyLock<Vec<Agent>> = LazyLock::new(|| {
            let read = |&(name, text)| Agent {
                name,
                text,
                ..toml::from_str(text).expect("the agents' files are valid")
            };
            FILES.iter().map(read).collect()
        });
        &AGENTS
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().iter().find(|agent| agent.name == name)
    }

    pub fn of(profile: &Profile) -> impl Iterator<Item = &'static Self> {
        profile.agents.iter().filter_map(|name| Self::named(name))
    }

    /// Whether this is the file of its login, or the folder that holds it.
    pub fn has_login_at(&self, path: &Path) -> bool {
        self.login.as_ref().is_some_and(|login| path.ends_with(login) || path.join(login).exists())
    }

    /// Whether the service is made from one of its presets.
    pub fn uses(&self, service: &Service) -> bool {
        self.takes_key_of(service) || self.plan.as_ref().is_some_and(|plan| plan.is_of(service))
    }

    pub fn takes_key_of(&self, service: &Service) -> bool {
        service.preset.as_ref().is_some_and(|preset| self.services.contains_key(preset))
    }

    /// The variables in which it looks for the service's key, beside the service's own.
    pub fn key_variables(&self, service: &Service) -> &[String] {
        let variables = service.preset.as_ref().and_then(|preset| self.services.get(preset));
        variables.map_or(&[], Vec::as_slice)
    }

    /// Whether the profile has already chosen how the agent reaches its models. If so, no service is
    /// added for the agent: that would undo a narrow grant such as `anthropic.messages`.
    pub fn is_served(&self, profile: &Profile, services: &[Arc<Service>]) -> bool {
        let mut granted = profile.granted.operations(services);
        granted.any(|(service, operation)| operation.everyday && self.uses(service))
    }

    /// Adds its rules to a profile.
    pub(super) fn allow_in(&self, profile: &mut Profile) {
        let rules = self.rules(&self.allow);
        profile.allow = Arc::new(RuleSet::new([profile.allow.rules(), &rules].concat()));
        let quiet = [profile.never_ask.rules(), &self.quiet_rules()].concat();
        profile.never_ask = Arc::new(RuleSet::new(quiet));
    }

    /// The services that are named after its presets, unless the profile serves it already.
    pub(super) fn grants(
        &self,
        profile: &Profile,
        services: &[Arc<Service>],
    ) -> Vec<(ServiceGlob, Arc<RuleSource>)> {
        if self.is_served(profile, services) {
            return Vec::new();
        }
        let named =
            services.iter().filter(|it| self.uses(it) && self.services.contains_key(&*it.name));
        named.filter_map(|it| Some((it.name.parse().ok()?, self.source(&it.name)))).collect()
    }

    pub fn quiet_rules(&self) -> Vec<Rule> {
        self.rules(&self.quiet)
    }

    fn rules(&self, texts: &[String]) -> Vec<Rule> {
        let rules = texts.iter().map(|text| Rule::parse(text, Effect::Allow, self.source(text)));
        rules.collect::<Result<_, _>>().expect("the agents' rules are valid")
    }

    fn source(&self, entry: &str) -> Arc<RuleSource> {
        let holds = |line: &str| !line.starts_with('#') && line.contains(entry);
        let line = self.text.lines().zip(1..).find(|(line, _)| holds(line));
        RuleSource::new(entry, format!("agent {}", self.name), line.map_or(1, |(_, number)| number))
    }
}
