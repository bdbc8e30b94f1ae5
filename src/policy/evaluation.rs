//! What a session holds during one evaluation: its profile's entries first, and then each grant, as
//! far as its ceiling goes.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use super::advice::{is_plain_name, suggest_rule};
use super::grant::Pattern;
use super::path::{Ambiguity, Path};
use super::scope::EVERY_REF;
use super::{Ceiling, Effect, Facts, Operation, Permissions, Rule, RuleSource, Service, glob};
use crate::domain::{Authority, Basis, Grant, Permission};

pub(super) struct Evaluation<'a> {
    permissions: &'a Permissions,
    is_usable: &'a dyn Fn(&Grant) -> bool,
    /// The grants that have matched. The decision may not need them all.
    pub matched: RefCell<Vec<Arc<Grant>>>,
    pub proposal: Option<&'a Proposal>,
}

/// Makes an evaluation go on as if what it lacks had been granted, and collects that.
pub(super) struct Proposal {
    pub under: Basis,
    /// The grants would be bound to this request.
    pub once: bool,
    /// Also an operation that a rule could stand in for, or that runs any mutation.
    pub takes_wide: bool,
    pub permissions: RefCell<Vec<Permission>>,
    /// Stands for the grants that do not exist yet.
    pub source: Arc<RuleSource>,
}

/// The entry or grant by which a session holds an operation.
#[derive(Clone, Copy)]
pub(super) struct Held<'a> {
    pub source: &'a Arc<RuleSource>,
    /// It spells the operation out, and so does its ceiling.
    pub by_name: bool,
}

impl Deref for Evaluation<'_> {
    type Target = Permissions;

    fn deref(&self) -> &Permissions {
        self.permissions
    }
}

impl<'a> Evaluation<'a> {
    pub fn new(permissions: &'a Permissions, is_usable: &'a dyn Fn(&Grant) -> bool) -> Self {
        Self { permissions, is_usable, matched: RefCell::default(), proposal: None }
    }

    /// `needs_grant`: no `allow` rule could let the request through instead.
    pub fn operation(
        &self,
        service: &Service,
        index: usize,
        needs_grant: bool,
    ) -> Option<Held<'a>> {
        let operation = &service.operations[index];
        if let Some((glob, source)) = self.permissions.entry(service, index) {
            let by_name = glob.names(operation);
            // A grant that names the operation takes it further than a glob in the profile does.
            let is_enough =
                by_name || !self.git().is_some_and(|git| git.can_leave_repos(service, operation));
            let named = || self.granted_operation(service, operation, true, true);
            return if is_enough { None } else { named() }.or(Some(Held { source, by_name }));
        }
        let must_name = self.git().is_some_and(|git| git.can_leave_repos(service, operation));
        self.granted_operation(service, operation, must_name, needs_grant)
    }

    fn granted_operation(
        &self,
        service: &Service,
        operation: &Operation,
        by_name: bool,
        needs_grant: bool,
    ) -> Option<Held<'a>> {
        let is_under = |ceiling: &Ceiling| {
            ceiling.has_operation(service, operation)
                && (!by_name || ceiling.names(service, |glob| glob.names(operation)))
        };
        let source = self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::Service(glob)
                if glob.matches(service, operation) && (!by_name || glob.names(operation)))
                && is_under(ceiling)
        });
        let source = source.or_else(|| {
            self.propose(|ceiling, proposal| {
                let mut mutations = operation.mutations.iter().flat_map(|globs| &globs.0);
                let is_wide = !needs_grant || mutations.any(|name| name.contains('*'));
                ((proposal.takes_wide || !is_wide) && is_under(ceiling))
                    .then(|| permission_for(service, operation))
            })
        });
        Some(Held { source: source?, by_name })
    }

    /// Whether a grant lets an operation that could move any ref pass `git.push`. Either a person saw
    /// this very request, or both the grant and its ceiling name the operation.
    pub fn may_move_any_ref(&self, service: &Service, operation: &Operation) -> bool {
        let is_under = |ceiling: &Ceiling, is_bound: bool| {
            ceiling.has_operation(service, operation)
                && (is_bound || ceiling.names(service, |glob| glob.names_any_form(operation)))
        };
        let granted = self.granted(|pattern, grant, ceiling| match pattern {
            Pattern::Service(glob) => {
                glob.matches_service(service)
                    && glob.names_any_form(operation)
                    && is_under(ceiling, grant.digest.is_some())
            }
            Pattern::Push(refs) => refs == EVERY_REF && glob::lists_all(&ceiling.push, EVERY_REF),
            _ => false,
        });
        let proposed = || {
            self.propose(|ceiling, proposal| {
                is_under(ceiling, proposal.once).then(|| permission_for(service, operation))
            })
        };
        granted.or_else(proposed).is_some()
    }

    /// The grant of a rule that matches. With `from_list`, only a built-in list's rules count.
    pub fn granted_rule(&self, facts: &Facts, from_list: bool) -> Option<&'a Arc<RuleSource>> {
        let is_under = |ceiling: &Ceiling| {
            let wanted = |rule: &Rule| {
                (!from_list || rule.is_from_list() || ceiling.is_unlimited)
                    && self.is_own(rule, facts, Effect::Allow)
            };
            matches!(ceiling.allow.granting(facts, wanted), Ok(Some(_)))
        };
        let matches = |rule: &Rule| {
            let fits = |pattern: &super::PathPattern| {
                Path::read(facts.target.path()).is_ok_and(|path| pattern.matches(&path))
            };
            rule.site.matches(&facts.origin.host, facts.origin.port)
                && rule.methods.contains(&facts.method)
                && (!from_list || rule.is_from_list())
                && rule.path.as_deref().is_none_or(fits)
        };
        let granted = self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::Rules(rules) if rules.iter().any(matches))
                && is_under(ceiling)
        });
        granted.or_else(|| {
            self.propose(|ceiling, _| {
                (!from_list && is_under(ceiling)).then(|| Permission::Allow(suggest_rule(facts)))
            })
        })
    }

    /// The entry or grant of an operation that has this request among its signed URLs.
    pub fn signed_url(&self, facts: &Facts) -> Result<Option<&'a Arc<RuleSource>>, Ambiguity> {
        let is_own = |rule: &Rule| self.is_own(rule, facts, Effect::Allow);
        let all = || self.permissions.policy.with_signed_urls();
        for (service, index) in all() {
            if let Some((_, source)) = self.permissions.entry(service, index)
                && service.operations[index].signed_urls.granting(facts, is_own)?.is_some()
            {
                return Ok(Some(source));
            }
        }
        let has_it = |(service, index): &(&Arc<Service>, usize)| {
            matches!(service.operations[*index].signed_urls.granting(facts, is_own), Ok(Some(_)))
        };
        let mut granted = all().filter(|_| !self.grants().is_empty()).filter(has_it);
        Ok(granted.find_map(|(service, index)| {
            self.granted(|pattern, _, ceiling| {
                let operation = &service.operations[index];
                matches!(pattern, Pattern::Service(glob) if glob.matches(service, operation))
                    && ceiling.has_operation(service, operation)
            })
        }))
    }

    /// Whether a grant adds this repository, given in lower case.
    pub fn has_granted_repo(&self, repo: &str) -> bool {
        let is_under =
            |it: &Ceiling| glob::is_listed(&self.repos(&it.repos), repo, glob::matches_path);
        let granted = self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::Repo(own) if glob::matches_path(own, repo))
                && is_under(ceiling)
        });
        let proposed = || {
            self.propose(|ceiling, _| {
                (is_plain_name(repo) && is_under(ceiling)).then(|| Permission::Repo(repo.into()))
            })
        };
        granted.or_else(proposed).is_some()
    }

    /// Whether a grant lets this ref be moved.
    pub fn has_granted_ref(&self, name: &str) -> bool {
        let is_under =
            |it: &Ceiling| glob::is_listed(&self.refs(&it.push), name, glob::matches_path);
        let granted = self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::Push(own) if glob::matches_path(own, name))
                && is_under(ceiling)
        });
        let proposed = || {
            self.propose(|ceiling, _| {
                (is_plain_name(name) && is_under(ceiling)).then(|| Permission::Push(name.into()))
            })
        };
        granted.or_else(proposed).is_some()
    }

    /// Whether a grant lets this MCP tool be called.
    pub fn has_granted_tool(&self, name: &str) -> bool {
        let granted = self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::McpTool(own) if own == name)
                && ceiling.mcp_tools.contains(name)
        });
        let proposed = || {
            self.propose(|ceiling, _| {
                ceiling.mcp_tools.contains(name).then(|| Permission::McpTool(name.into()))
            })
        };
        granted.or_else(proposed).is_some()
    }

    pub fn granted_tunnel(&self, to: &Authority) -> Option<&'a Arc<RuleSource>> {
        self.granted(|pattern, _, ceiling| {
            matches!(pattern, Pattern::Tunnel(own) if own == to) && ceiling.has_tunnel(to)
        })
    }

    /// Notes the first usable grant that `matches`.
    fn granted(
        &self,
        matches: impl Fn(&Pattern, &Grant, &Ceiling) -> bool,
    ) -> Option<&'a Arc<RuleSource>> {
        let found = self.permissions.parsed_grants().iter().find(|it| {
            matches(&it.pattern, &it.grant, self.profile.ceiling(it.under))
                && (self.is_usable)(&it.grant)
        })?;
        let matched = &mut *self.matched.borrow_mut();
        if !matched.iter().any(|other| Arc::ptr_eq(other, &found.grant)) {
            matched.push(found.grant.clone());
        }
        Some(&found.source)
    }

    fn propose(
        &self,
        needed: impl FnOnce(&Ceiling, &Proposal) -> Option<Permission>,
    ) -> Option<&'a Arc<RuleSource>> {
        let proposal = self.proposal?;
        let permission = needed(self.profile.ceiling(proposal.under), proposal)?;
        let permissions = &mut *proposal.permissions.borrow_mut();
        if !permissions.contains(&permission) {
            permissions.push(permission);
        }
        (permissions.len() <= super::remedy::MAX_PROPOSED).then_some(&proposal.source)
    }
}

fn permission_for(service: &Service, operation: &Operation) -> Permission {
    Permission::Service(format!("{}.{}", service.name, operation.name))
}
