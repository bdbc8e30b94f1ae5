//! What one kind of sandbox may do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Ceiling, GitLimits, Globs, Operation, RuleSet, RuleSource, Service, ServiceGlob};
use crate::domain::Usd;

/// What it inherits is shared with the profile that it extends, not copied.
#[derive(Debug, Clone)]
pub struct Profile {
    pub name: Arc<str>,
    /// For the profile of a `postern run`, which no file has: the one that its flags were added to.
    pub base_of_run: Option<Arc<str>>,
    /// Their rules and services are part of `allow` and `granted`.
    pub agents: Vec<&'static str>,
    pub allow: Arc<RuleSet>,
    /// The top level's, those of the profiles that it extends, and its own.
    pub deny: Vec<Arc<RuleSet>>,
    pub tunnel: Arc<RuleSet>,
    pub granted: Arc<Granted>,
    pub provider_tools: Globs,
    pub models: Option<Globs>,
    pub mcp_tools: Option<Globs>,
    pub git: Option<GitLimits>,
    /// The most that the API may grant to a session.
    pub grantable: Arc<Ceiling>,
    /// The most that a person may approve.
    pub ask: Arc<Ceiling>,
    /// Nobody is asked about these, which are what its agents work without.
    pub never_ask: Arc<RuleSet>,
    /// How long a request waits for that person. `None` if the config does not say.
    pub ask_timeout: Option<Duration>,
    /// A ceiling has `repos`, here or in a profile that it extends. An absent `git.repos` then means none.
    pub grants_repos: bool,
    /// In place of each service's own setting.
    pub allows_foreign: Option<bool>,
    pub budget: Option<Usd>,
    pub max_budget: Option<Usd>,
    pub requests_per_second: Option<u32>,
    pub max_connections: u32,
    /// In bytes.
    pub max_memory: usize,
    pub idle_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    pub sources: Vec<IpNet>,
    pub observe: bool,
    /// `None` if the config does not say.
    pub capture: Option<bool>,
    pub stated: StatedSettings,
}

/// Which of the settings that have a default were written in the file, and so replace another file's.
#[derive(Debug, Clone, Copy, Default)]
pub struct StatedSettings {
    pub mode: bool,
    pub max_connections: bool,
    pub max_memory: bool,
}

impl Profile {
    pub const DEFAULT_MEMORY: usize = 256 << 20;

    pub fn is_captured(&self) -> bool {
        self.capture == Some(true)
    }

    /// The name under which a config changes it.
    pub fn name_in_config(&self) -> &str {
        self.base_of_run.as_ref().unwrap_or(&self.name)
    }

    /// Where the user adds an entry to the list `key`, for a refusal's advice.
    pub fn place_of(&self, key: &str) -> String {
        let flag = match key {
            "allow" | "tunnel" => Some(key),
            "services" => Some("service"),
            "provider_tools" => Some("provider-tool"),
            _ => None,
        };
        match flag.filter(|_| self.base_of_run.is_some()) {
            Some(flag) => format!("`{key}` in [run] (the flag --{flag})"),
            None => format!("`{key}` in [profile.{}]", self.name_in_config()),
        }
    }

    /// A profile that allows nothing.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            base_of_run: None,
            agents: Vec::new(),
            allow: Arc::default(),
            deny: Vec::new(),
            tunnel: Arc::default(),
            granted: Arc::default(),
            provider_tools: Globs::default(),
            models: None,
            mcp_tools: None,
            git: None,
            grantable: Arc::default(),
            ask: Arc::default(),
            never_ask: Arc::default(),
            ask_timeout: None,
            grants_repos: false,
            allows_foreign: None,
            budget: None,
            max_budget: None,
            requests_per_second: None,
            max_connections: 512,
            max_memory: Self::DEFAULT_MEMORY,
            idle_timeout: None,
            max_lifetime: None,
            sources: Vec::new(),
            observe: false,
            capture: None,
            stated: StatedSettings::default(),
        }
    }

    /// Whether a sandbox may send the service credentials that Postern did not give out.
    pub(super) fn takes_foreign(&self, service: &Service) -> bool {
        self.allows_foreign.unwrap_or(service.allows_foreign)
    }

    /// What it grants, as written in the config. The sandbox reads this, so it names no file, and
    /// leaves out `deny`, which as a rule names what is internal.
    pub fn describe(&self) -> Value {
        json!({
            "mode": if self.observe { "observe" } else { "enforce" },
            "allow": self.allow.config_entries(),
            "tunnel": self.tunnel.config_entries(),
            "services": self.granted.config_entries(),
            "provider_tools": self.provider_tools,
            "models": self.models,
            "mcp_tools": self.mcp_tools,
            "git": self.git,
        })
    }
}

/// A profile's `services`, worked out for each operation.
#[derive(Debug, Default)]
pub struct Granted {
    pub globs: Vec<(ServiceGlob, Arc<RuleSource>)>,
    /// From the indices of a service and of its operation, to that of the glob that grants it.
    operations: BTreeMap<(usize, usize), usize>,
}

impl Granted {
    pub fn new(globs: Vec<(ServiceGlob, Arc<RuleSource>)>, services: &[Arc<Service>]) -> Self {
        let mut operations = BTreeMap::new();
        for (place, (glob, _)) in globs.iter().enumerate() {
            for service in services.iter().filter(|service| glob.matches_service(service)) {
                for (index, operation) in service.operations.iter().enumerate() {
                    if glob.names(operation) {
                        operations.insert((service.index, index), place);
                    } else if glob.matches(service, operation) {
                        operations.entry((service.index, index)).or_insert(place);
                    }
                }
            }
        }
        Self { globs, operations }
    }

    /// Its entries as they stand in the config.
    pub fn config_entries(&self) -> Vec<&str> {
        self.globs.iter().map(|(_, source)| source.text.as_str()).collect()
    }

    /// The entry that grants an operation: one that spells it out, if any does.
    pub(super) fn entry(
        &self,
        service: &Service,
        operation: usize,
    ) -> Option<&(ServiceGlob, Arc<RuleSource>)> {
        self.operations.get(&(service.index, operation)).map(|&place| &self.globs[place])
    }

    /// In the order of `services`.
    pub fn operations<'a>(
        &'a self,
        services: &'a [Arc<Service>],
    ) -> impl Iterator<Item = (&'a Arc<Service>, &'a Arc<Operation>)> {
        self.operations.keys().map(|&(service, operation)| {
            (&services[service], &services[service].operations[operation])
        })
    }
}
