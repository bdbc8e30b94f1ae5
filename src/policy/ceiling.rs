//! The most that grants can add to a profile: its `grantable`, or its `ask`.

use std::sync::{Arc, LazyLock};

use super::{Effect, Globs, Operation, Profile, Rule, RuleSet, RuleSource, Service, ServiceGlob};
use crate::domain::{Authority, Basis};

#[derive(Debug, Clone, Default)]
pub struct Ceiling {
    pub allow: Arc<RuleSet>,
    pub services: Vec<ServiceGlob>,
    /// Patterns as in `git.repos`.
    pub repos: Vec<String>,
    /// Patterns as in `git.push`.
    pub push: Vec<String>,
    /// Only `ask` has this and the next two.
    pub mcp_tools: Globs,
    pub tunnel: Arc<RuleSet>,
    /// A person may raise the session's budget.
    pub budget: bool,
    /// It belongs to the owner of a run, and counts as naming every operation.
    pub is_unlimited: bool,
}

static UNLIMITED: LazyLock<Arc<Ceiling>> = LazyLock::new(|| {
    let everywhere = |effect| {
        let rule = Rule::parse("*:*", effect, RuleSource::new("*:*", "flags", 1));
        Arc::new(RuleSet::new(vec![rule.expect("it is a valid rule")]))
    };
    Arc::new(Ceiling {
        allow: everywhere(Effect::Allow),
        services: vec![ServiceGlob { service: "*".into(), operation: Some("*".into()) }],
        repos: vec!["**".into()],
        push: vec!["refs/*/**".into()],
        mcp_tools: Globs(vec!["*".into()]),
        tunnel: everywhere(Effect::Tunnel),
        budget: true,
        is_unlimited: true,
    })
});

impl Ceiling {
    pub fn unlimited() -> Arc<Self> {
        UNLIMITED.clone()
    }

    /// Whether no grant fits under it.
    pub fn is_empty(&self) -> bool {
        self.allow.rules().is_empty()
            && self.services.is_empty()
            && self.repos.is_empty()
            && self.push.is_empty()
            && self.mcp_tools.0.is_empty()
            && self.tunnel.rules().is_empty()
    }

    pub(super) fn has_tunnel(&self, to: &Authority) -> bool {
        self.tunnel.at(&to.host).any(|rule| rule.site.ports.contains(to.port))
    }

    pub fn has_operation(&self, service: &Service, operation: &Operation) -> bool {
        self.services.iter().any(|glob| glob.matches(service, operation))
    }

    /// Whether one of its entries for a service spells something out.
    pub(super) fn names(&self, service: &Service, names: impl Fn(&ServiceGlob) -> bool) -> bool {
        self.is_unlimited || self.services.iter().any(|it| it.matches_service(service) && names(it))
    }
}

impl Profile {
    /// What binds the grants that the admin API makes. The owner of a run can grant anything.
    pub fn basis_of_api(&self) -> Basis {
        if self.base_of_run.is_some() { Basis::Owner } else { Basis::Grantable }
    }

    pub fn ceiling(&self, under: Basis) -> &Ceiling {
        match under {
            Basis::Grantable => &self.grantable,
            Basis::Ask => &self.ask,
            Basis::Owner => &UNLIMITED,
        }
    }
}
