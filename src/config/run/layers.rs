//! A project's config, laid over the user's.

use std::sync::Arc;

use super::{RunFlags, RunSettings, both_rule_sets};
use crate::config::Config;
use crate::domain::{CaptureSettings, PriceSettings, VaultSettings};
use crate::policy::{Ceiling, Globs, Granted, Policy, Profile, RuleSet, Service};
use crate::upstream::UpstreamSettings;

/// A run has a CA, a store and listeners of its own. It sends no webhooks: its store has the events
/// of the user's other projects too.
const FOR_SERVERS: [&str; 14] = [
    "admin_read_token",
    "admin_token",
    "ca",
    "drain_timeout",
    "event_retention",
    "fleet",
    "ledger_retention",
    "listen",
    "max_events",
    "session_metrics",
    "state_dir",
    "upgrade_timeout",
    "webhook",
    "workers",
];

impl Config {
    /// Rules and grants add up. Any other setting that `upper` has replaces this one's.
    pub fn under(self, upper: Self) -> Self {
        let has = |key: &str| upper.run.keys.iter().any(|it| it == key);
        macro_rules! pick {
            ($table:ident . $field:ident, $key:literal) => {
                if has($key) { upper.$table.$field.clone() } else { self.$table.$field.clone() }
            };
        }
        let upstream = UpstreamSettings {
            extra_roots: [&self.upstream.extra_roots[..], &upper.upstream.extra_roots].concat(),
            connect_to: self
                .upstream
                .connect_to
                .clone()
                .into_iter()
                .chain(upper.upstream.connect_to.clone())
                .collect(),
            private_hosts: pick!(upstream.private_hosts, "upstream.private_hosts"),
            proxy: pick!(upstream.proxy, "upstream.proxy"),
            resolvers: pick!(upstream.resolvers, "upstream.resolvers"),
            connect_timeout: pick!(upstream.connect_timeout, "upstream.connect_timeout"),
            response_timeout: pick!(upstream.response_timeout, "upstream.answer_timeout"),
        };
        let vault: VaultSettings =
            if has("vault") { upper.vault.clone() } else { self.vault.clone() };
        let prices = PriceSettings {
            source: pick!(prices.source, "prices.source"),
            estimates_unknown: pick!(prices.estimates_unknown, "prices.unknown"),
            overrides: self
                .prices
                .overrides
                .clone()
                .into_iter()
                .chain(upper.prices.overrides.clone())
                .collect(),
        };
        let capture = CaptureSettings {
            max_body: pick!(capture.max_body, "captures.max_body"),
            max_session_size: pick!(capture.max_session_size, "captures.max_session_size"),
            max_size: pick!(capture.max_size, "captures.max_size"),
            retention: pick!(capture.retention, "captures.retention"),
        };
        let run = RunSettings {
            flags: self.run.flags.under(upper.run.flags),
            keys: [self.run.keys, upper.run.keys].concat(),
            max_lifetime: None,
        };
        // Without a file, `watched` names the default path, which was not read.
        let watched = [(self.path.is_some(), self.watched), (upper.path.is_some(), upper.watched)];
        Self {
            policy: Arc::new(policy(&self.policy, &upper.policy)),
            capture,
            watched: watched.into_iter().filter(|it| it.0).flat_map(|it| it.1).collect(),
            path: upper.path.or(self.path),
            max_memory: upper.max_memory.or(self.max_memory),
            audit: upper.audit.or(self.audit),
            upstream,
            vault,
            prices,
            run,
            ..upper
        }
    }

    /// The keys in the files that mean nothing to a run, for the user to be told.
    pub fn keys_for_servers(&self, flags: &RunFlags) -> Option<String> {
        let mut keys = Vec::from_iter(
            FOR_SERVERS.into_iter().filter(|key| self.run.keys.iter().any(|it| it == key)),
        );
        if let Some(profile) = self.policy.profile(flags.profile.as_deref().unwrap_or("default")) {
            keys.extend(profile.idle_timeout.map(|_| "idle_timeout"));
            keys.extend(profile.sources.first().map(|_| "sources"));
        }
        (!keys.is_empty()).then(|| keys.join(", "))
    }
}

fn policy(lower: &Policy, upper: &Policy) -> Policy {
    let kept = lower.services().iter().filter(|it| upper.service(&it.name).is_none());
    let numbered = |(index, service): (usize, &Arc<Service>)| {
        Arc::new(Service { index, ..(**service).clone() })
    };
    let services: Vec<_> = kept.chain(upper.services()).enumerate().map(numbered).collect();
    let only_lower = lower.profiles().filter(|it| upper.profile(&it.name).is_none());
    let profiles = only_lower.chain(upper.profiles()).map(|named| {
        let [lower, upper] = [lower, upper].map(|policy| match policy.profile(&named.name) {
            Some(profile) => Profile::clone(profile),
            None => Profile { deny: denied_in_all(policy), ..Profile::new(&named.name) },
        });
        Arc::new(profile(lower, upper, &services))
    });
    let profiles = profiles.collect();
    Policy::new(services, profiles)
}

/// The file's top-level `deny`, which also binds the other file's profiles.
fn denied_in_all(policy: &Policy) -> Vec<Arc<RuleSet>> {
    let first = policy.profiles().next().and_then(|profile| profile.deny.first());
    let is_in_all = |set: &&Arc<RuleSet>| {
        policy.profiles().all(|it| it.deny.iter().any(|own| Arc::ptr_eq(own, set)))
    };
    first.filter(is_in_all).cloned().into_iter().collect()
}

fn profile(lower: Profile, upper: Profile, services: &[Arc<Service>]) -> Profile {
    let globs = [&lower.granted.globs[..], &upper.granted.globs].concat();
    let max_budget = lower.max_budget.into_iter().chain(upper.max_budget).min();
    let stated = upper.stated;
    let stated_or =
        |upper: Arc<Ceiling>, lower| if upper.is_empty() && !upper.budget { lower } else { upper };
    let mut agents = lower.agents;
    agents.retain(|agent| !upper.agents.contains(agent));
    Profile {
        agents: [agents, upper.agents].concat(),
        allow: both_rule_sets(&lower.allow, &upper.allow),
        deny: [lower.deny, upper.deny].concat(),
        tunnel: both_rule_sets(&lower.tunnel, &upper.tunnel),
        granted: Arc::new(Granted::new(globs, services)),
        provider_tools: Globs([lower.provider_tools.0, upper.provider_tools.0].concat()),
        models: upper.models.or(lower.models),
        mcp_tools: upper.mcp_tools.or(lower.mcp_tools),
        git: upper.git.or(lower.git),
        grantable: stated_or(upper.grantable, lower.grantable),
        ask: stated_or(upper.ask, lower.ask),
        grants_repos: upper.grants_repos || lower.grants_repos,
        never_ask: both_rule_sets(&lower.never_ask, &upper.never_ask),
        ask_timeout: upper.ask_timeout.or(lower.ask_timeout),
        budget: upper.budget.or(lower.budget).into_iter().chain(max_budget).min(),
        max_budget,
        requests_per_second: upper.requests_per_second.or(lower.requests_per_second),
        max_connections: if stated.max_connections {
            upper.max_connections
        } else {
            lower.max_connections
        },
        max_memory: if stated.max_memory { upper.max_memory } else { lower.max_memory },
        capture: upper.capture.or(lower.capture),
        allows_foreign: upper.allows_foreign.or(lower.allows_foreign),
        idle_timeout: upper.idle_timeout.or(lower.idle_timeout),
        max_lifetime: upper.max_lifetime.or(lower.max_lifetime),
        observe: if stated.mode { upper.observe } else { lower.observe },
        ..upper
    }
}
