//! Putting a session's own values where a pattern has `${name}`. A value is never read as a pattern.

use std::borrow::Cow;

use super::path::Path;
use super::{Effect, Facts, GitLimits, PathPattern, Permissions, Profile, Rule, RuleSet};
use crate::domain::Host;

/// `None` if `value` has nothing for one of the names, or a brace is left open.
pub(super) fn fill<S: AsRef<str>>(text: &str, value: impl Fn(&str) -> Option<S>) -> Option<String> {
    let mut parts = text.split("${");
    let mut filled = parts.next()?.to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}')?;
        filled.extend([value(name)?.as_ref(), rest]);
    }
    Some(filled)
}

/// With `with` in the place of each variable. `None` if one is not written as `${name}`.
pub(super) fn blanked(text: &str, with: &str) -> Option<String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    fill(text, |name| is_name(name).then_some(with))
}

impl Permissions {
    /// Whether a request that matches `rule` has the session's own values for its variables.
    pub(super) fn is_own(&self, rule: &Rule, facts: &Facts, effect: Effect) -> bool {
        self.is_own_host(rule, &facts.origin.host, effect)
            && self.has_own_values(rule.path.as_deref(), facts, effect)
    }

    /// Where the session has no value, an `allow` is void and a denial covers every value.
    pub(super) fn has_own_values(
        &self,
        pattern: Option<&PathPattern>,
        facts: &Facts,
        effect: Effect,
    ) -> bool {
        let Some(pattern) = pattern.filter(|it| it.variables().next().is_some()) else {
            return true;
        };
        match (pattern.filled(|name| self.variable(name)), Path::read(facts.target.path())) {
            (Some(own), Ok(path)) if effect == Effect::Deny => own.might_match(&path.folded()),
            (Some(own), Ok(path)) => own.matches(&path),
            _ => effect == Effect::Deny,
        }
    }

    pub(super) fn is_own_host(&self, rule: &Rule, host: &Host, effect: Effect) -> bool {
        if rule.host_with_variables.is_none() {
            return true;
        }
        match rule.own_host(|name| self.variable(name)) {
            Some(own) if effect == Effect::Deny => own.in_deny().matches(host),
            Some(own) => own.matches(host),
            None => effect == Effect::Deny,
        }
    }

    /// Whether a rule could allow something at a host.
    pub(super) fn has_rule_at(&self, rules: &RuleSet, host: &Host) -> bool {
        rules.at(host).any(|rule| self.is_own_host(rule, host, Effect::Allow))
    }

    /// The session's own reading of patterns of repositories.
    pub(super) fn repos(&self, patterns: &[String]) -> Vec<String> {
        self.names(patterns).map(|pattern| pattern.to_ascii_lowercase()).collect()
    }

    /// The session's own reading of patterns of refs.
    pub(super) fn refs(&self, patterns: &[String]) -> Vec<String> {
        self.names(patterns).collect()
    }

    /// Where the session has no value, an entry is void and an exclusion covers every value.
    fn names(&self, patterns: &[String]) -> impl Iterator<Item = String> {
        patterns.iter().filter_map(|pattern| {
            fill(pattern, |name| self.variable(name).or(pattern.starts_with('!').then_some("*")))
        })
    }

    /// `None` where the profile's limits serve as they are.
    pub(super) fn own_git_limits(&self) -> Option<GitLimits> {
        let Profile { git, grants_repos, .. } = &*self.profile;
        let limits = git.as_ref().map_or(Cow::Owned(GitLimits::default()), Cow::Borrowed);
        let has_no_repos = limits.repos.is_none() && *grants_repos;
        let mut patterns = limits.repos.iter().chain(&limits.push).flatten();
        (has_no_repos || patterns.any(|pattern| pattern.contains("${"))).then(|| GitLimits {
            repos: limits.repos.as_ref().map(|it| self.repos(it)).or(has_no_repos.then(Vec::new)),
            push: limits.push.as_ref().map(|it| self.refs(it)),
        })
    }
}
