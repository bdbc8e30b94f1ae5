//! The most that grants can add to a profile: its `grantable`, or its `ask`.

use std::sync::{Arc, LazyLock};

use super::{Effect, Operation, Profile, Rule, RuleSet, RuleSource, Service, ServiceGlob};
use crate::domain::Basis;

#[derive(Debug, Clone, Default)]
pub struct Ceiling {
    pub allow: Arc<RuleSet>,
    pub services: Vec<ServiceGlob>,
    /// Patterns as in `git.repos`.
    pub repos: Vec<String>,
    /// Patterns as in `git.push`.
    pub push: Vec<String>,
    /// A person may raise the session's budget. Only `ask` has this.
    pub budget: bool,
    /// It belongs to the owner of a run, and counts as naming every operation.
    pub is_unlimited: bool,
}

static UNLIMITED: LazyLock<Arc<Ceiling>> = LazyLock::new(|| {
    let rule = Rule::parse("*:*", Effect::Allow, RuleSource::new("*:*", "flags", 1));
    Arc::new(Ceiling {
        allow: Arc::new(RuleSet::new(vec![rule.expect("it is a valid rule")])),
        services: vec![ServiceGlob { service: "*".into(), operation: Some("*".into()) }],
        repos: vec!["**".into()],
        push: vec!["refs/*/**".into()],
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
