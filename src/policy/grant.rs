//! A session's grants as patterns, and whether a new one fits under its ceiling.

use std::sync::{Arc, OnceLock};

use super::{
    Ceiling, Effect, GitLimits, Operation, PathName, Permissions, Rule, RuleSource, Service,
    ServiceGlob, glob, lists,
};
use crate::domain::{Authority, Basis, Grant, Host, Invalid, Permission, Time};

/// The longest text of a permission, in bytes.
pub const MAX_PERMISSION: usize = 1024;

/// They are parsed on first use, so that a reload costs little for each session.
#[derive(Debug)]
pub(super) struct Grants {
    stored: Vec<Arc<Grant>>,
    parsed: OnceLock<Vec<ParsedGrant>>,
}

#[derive(Debug)]
pub(super) struct ParsedGrant {
    pub grant: Arc<Grant>,
    pub source: Arc<RuleSource>,
    /// A copy, so that passing over a grant reads less memory.
    pub under: Basis,
    pub pattern: Pattern,
}

/// With the session's variables filled in.
#[derive(Debug)]
pub(super) enum Pattern {
    Rules(Box<[Rule]>),
    Service(ServiceGlob),
    Repo(String),
    Push(String),
    /// One name, not a glob.
    McpTool(String),
    Tunnel(Authority),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    #[error("{0}")]
    Malformed(String),
    #[error("{0}")]
    AboveCeiling(String),
}

impl Permissions {
    /// Replaces its grants with those that have not expired.
    #[must_use]
    pub fn with_grants(mut self, grants: &[Arc<Grant>], now: Time) -> Self {
        let mut stored = Vec::from_iter(grants.iter().filter(|it| !it.has_expired(now)).cloned());
        // The first that matches is taken. So a use is taken last, and from the grant worth least.
        stored.sort_by_key(|it| {
            (it.uses.is_some(), it.digest.is_none(), it.expires_at.is_none(), it.expires_at)
        });
        self.grants =
            (!stored.is_empty()).then(|| Arc::new(Grants { stored, parsed: OnceLock::new() }));
        self
    }

    /// Those that are used up too.
    pub fn grants(&self) -> &[Arc<Grant>] {
        self.grants.as_ref().map_or(&[], |grants| &grants.stored)
    }

    /// Whether a request's digest could make a difference.
    pub fn has_bound_grants(&self) -> bool {
        self.grants().iter().any(|grant| grant.digest.is_some() && !grant.is_used_up())
    }

    /// One that no longer parses, as its list is gone, grants nothing.
    pub(super) fn parsed_grants(&self) -> &[ParsedGrant] {
        let Some(grants) = &self.grants else { return &[] };
        grants.parsed.get_or_init(|| {
            let parsed = grants.stored.iter().filter_map(|grant| {
                let source = RuleSource::of_grant(grant);
                let pattern = self.parse(&grant.permission, &source).ok()?;
                Some(ParsedGrant { grant: grant.clone(), source, under: grant.under, pattern })
            });
            parsed.collect()
        })
    }

    /// Those with a use left, each with its ceiling.
    pub(super) fn live_grants(&self) -> impl Iterator<Item = (&ParsedGrant, &Ceiling)> {
        let live = self.parsed_grants().iter().filter(|it| !it.grant.is_used_up());
        live.map(|it| (it, self.profile.ceiling(it.grant.under)))
    }

    pub(super) fn grants_operation(&self, service: &Service, operation: &Operation) -> bool {
        self.live_grants().any(|(it, ceiling)| {
            matches!(&it.pattern, Pattern::Service(glob) if glob.matches(service, operation))
                && ceiling.has_operation(service, operation)
        })
    }

    pub(super) fn grants_host(&self, host: &Host) -> bool {
        self.live_grants().any(|(it, ceiling)| {
            if let Pattern::Tunnel(to) = &it.pattern {
                return to.host == *host && ceiling.has_tunnel(to);
            }
            let Pattern::Rules(rules) = &it.pattern else { return false };
            rules.iter().any(|rule| rule.site.host.matches(host))
                && self.has_rule_at(&ceiling.allow, host)
        })
    }

    /// The services that it holds, and then those that only a ceiling names. A sandbox's environment
    /// cannot change later, so it gets the placeholders of all these at the start.
    pub fn possible_services(&self) -> Vec<&Arc<Service>> {
        let mut services = Vec::from_iter(self.services());
        let ceilings = [&self.profile.grantable, &self.profile.ask].into_iter();
        for ceiling in ceilings.filter(|it| !it.is_unlimited && !it.services.is_empty()) {
            for service in self.policy.services() {
                if service.operations.iter().any(|it| ceiling.has_operation(service, it))
                    && !services.iter().any(|it| it.index == service.index)
                {
                    services.push(service);
                }
            }
        }
        services
    }

    /// What a GitHub App's token may reach: the repositories that any of these lists has. It serves
    /// GraphQL too, so a counted grant widens it only for the request that is `using` that grant.
    pub fn repo_lists(&self, using: &[Arc<Grant>]) -> Option<Vec<Vec<String>>> {
        let mut lists = vec![self.git()?.repos.clone()?];
        for ParsedGrant { grant, pattern, under, .. } in self.parsed_grants() {
            let Pattern::Repo(own) = pattern else { continue };
            if !grant.is_standing() && !using.iter().any(|it| it.id == grant.id) {
                continue;
            }
            let ceiling = self.repos(&self.profile.ceiling(*under).repos);
            let overlap = |most: &String| match most {
                _ if most.starts_with('!') => Some(most.clone()),
                _ if glob::covers_path(most, own) => Some(own.clone()),
                _ => glob::covers_path(own, most).then(|| most.clone()),
            };
            lists.push(match own.contains('*') {
                true => ceiling.iter().filter_map(overlap).collect(),
                false => Vec::from_iter(glob::lists_each(&ceiling, own).then(|| own.clone())),
            });
        }
        Some(lists)
    }

    /// Whether all that it would allow lies under the ceiling.
    pub fn check_grant(&self, permission: &Permission, under: Basis) -> Result<(), GrantError> {
        let (text, ceiling) = (permission.text(), self.profile.ceiling(under));
        let malformed = |why: Invalid| {
            GrantError::Malformed(format!("`{}` cannot be {text:.200?}: {why}", permission.key()))
        };
        let is_variable = |name: &str| name != "id" && self.variable(name).is_some();
        for name in PathName::all_in(text) {
            if let PathName::Wildcard(name) = name
                && is_variable(name)
            {
                let why = format!(
                    "`{{{name}}}` matches any value: write `${{{name}}}` for the session's own"
                );
                return Err(malformed(Invalid(why)));
            }
        }
        let pattern = self.parse(permission, &RuleSource::new(text.trim(), "", 0));
        let (key, is_under) = match pattern.map_err(malformed)? {
            Pattern::Rules(rules) => ("allow", rules.iter().all(|it| self.covers(ceiling, it))),
            Pattern::Service(glob) => {
                let services = self.policy.services().iter();
                let all = services.flat_map(|it| it.operations.iter().map(move |op| (it, op)));
                let mut named = all.filter(|(service, it)| glob.matches(service, it)).peekable();
                // Only the run itself knows its services.
                if named.peek().is_none() && under != Basis::Owner {
                    return Err(malformed(Invalid::new("no service has such an operation")));
                }
                ("services", named.all(|(service, it)| ceiling.has_operation(service, it)))
            }
            Pattern::Repo(repo) => ("repos", glob::lists_each(&self.repos(&ceiling.repos), &repo)),
            Pattern::Push(name) => ("push", glob::lists_each(&self.refs(&ceiling.push), &name)),
            Pattern::McpTool(name) => ("mcp_tools", ceiling.mcp_tools.contains(&name)),
            Pattern::Tunnel(to) => ("tunnel", ceiling.has_tunnel(&to)),
        };
        if is_under {
            return Ok(());
        }
        Err(GrantError::AboveCeiling(format!(
            "{text:?} is not within `{}.{key}` in [profile.{}]",
            under.as_str(),
            self.profile.name
        )))
    }

    fn covers(&self, ceiling: &Ceiling, rule: &Rule) -> bool {
        ceiling.allow.rules().iter().any(|most| match most.has_variables() {
            true => {
                let own = most.clone().filled(|name| self.variable(name));
                own.is_some_and(|own| own.covers(rule))
            }
            false => most.covers(rule),
        })
    }

    fn parse(&self, permission: &Permission, source: &Arc<RuleSource>) -> Result<Pattern, Invalid> {
        let text = permission.text();
        if text.len() > MAX_PERMISSION || text.contains(char::is_control) {
            return Err(Invalid(format!(
                "a permission is at most {MAX_PERMISSION} bytes, with no control character"
            )));
        }
        let text = text.trim();
        let unfilled = || Invalid::new("the session's `vars` have no value that fits there");
        let name = |pattern: String, fill: fn(&Self, &[String]) -> Vec<String>| {
            let filled = fill(self, &[pattern]).pop().ok_or_else(unfilled)?;
            if text.starts_with('!') || filled.contains(['{', '}']) {
                return Err(Invalid::new("a grant has one name or glob, with no `!` or `{a,b}`"));
            }
            Ok(filled)
        };
        Ok(match permission {
            Permission::Allow(_) => {
                let rule = |text: &str| {
                    let rule = Rule::parse(text, Effect::Allow, source.clone())?;
                    rule.filled(|name| self.variable(name)).ok_or_else(unfilled)
                };
                let list = text.strip_prefix('@').map(|name| {
                    let list = lists().get(&name.to_ascii_lowercase());
                    list.ok_or_else(|| Invalid::new("there is no such built-in list"))
                });
                Pattern::Rules(match list.transpose()? {
                    Some(list) => list.iter().map(|text| rule(text)).collect::<Result<_, _>>()?,
                    None => [rule(text)?].into(),
                })
            }
            Permission::Service(_) => Pattern::Service(text.parse()?),
            Permission::McpTool(_) => Pattern::McpTool(text.into()),
            Permission::Tunnel(_) => Pattern::Tunnel(text.parse()?),
            Permission::Repo(_) => {
                Pattern::Repo(name(GitLimits::repo_pattern(text)?, Self::repos)?)
            }
            Permission::Push(_) => Pattern::Push(name(GitLimits::ref_pattern(text)?, Self::refs)?),
        })
    }
}
