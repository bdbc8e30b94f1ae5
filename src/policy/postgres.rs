//! Whether a session may log in to a PostgreSQL database. A login is its service's one operation.

use std::sync::Arc;

use super::evaluation::Evaluation;
use super::{Action, Decision, Permissions, Policy, Service};
use crate::domain::{
    Authority, Basis, Code, Grant, HostName, Permission, Postgres, PostgresLogin, Refusal,
};

/// Everything that the policy reads of a PostgreSQL connection.
#[derive(Debug, Clone)]
pub struct PostgresFacts {
    pub to: Authority,
    pub request: PostgresRequest,
    /// The service whose placeholder the client has shown as its password.
    pub placeholder: Option<Arc<str>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PostgresRequest {
    Login(PostgresLogin),
    /// Of a query on another connection.
    Cancel,
    Unreadable,
}

impl PostgresFacts {
    pub fn new(to: Authority, request: PostgresRequest) -> Self {
        Self { to, request, placeholder: None }
    }
}

impl std::fmt::Display for PostgresFacts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let to = &self.to;
        match &self.request {
            PostgresRequest::Login(login) => write!(f, "a login at {to} as {login}"),
            PostgresRequest::Cancel => write!(f, "a cancel request to {to}"),
            PostgresRequest::Unreadable => write!(f, "a PostgreSQL connection to {to}"),
        }
    }
}

impl Policy {
    pub fn database_servers(&self) -> impl Iterator<Item = &Authority> {
        self.databases.keys()
    }

    /// They have no `sites`, so no HTTP request is ever an operation of theirs.
    fn databases_at(&self, to: &Authority) -> impl Iterator<Item = (&Arc<Service>, &Postgres)> {
        let services = self.databases.get(to).into_iter().flatten().map(|at| &self.services[*at]);
        services.filter_map(|service| Some((service, service.kind.postgres()?)))
    }
}

impl Permissions {
    /// Whether a connection to `to` is read as PostgreSQL. A profile that has none of the services
    /// there keeps its `tunnel` rule.
    pub fn logs_in_at(&self, to: &Authority) -> bool {
        let mut here = self.policy.databases_at(to).peekable();
        here.peek().is_some() && (!self.tunnels_to(to) || here.any(|(it, _)| self.may_hold(it)))
    }

    /// Whether a `tunnel` rule applies, as no database's login takes its place.
    pub fn relays_unread(&self, to: &Authority) -> bool {
        self.tunnels_to(to) && !self.logs_in_at(to)
    }

    /// [`Self::logs_in_at`], on any port.
    pub fn logs_in_at_name(&self, name: &HostName) -> bool {
        self.policy.database_servers().any(|to| to.host.name() == Some(name) && self.logs_in_at(to))
    }

    /// Whether the sandbox is given its placeholder.
    pub fn may_hold(&self, service: &Service) -> bool {
        self.possible_services().iter().any(|it| it.index == service.index)
    }

    /// `None` if the session's `vars` do not fill it in.
    pub fn login_to(&self, postgres: &Postgres) -> Option<PostgresLogin> {
        postgres.login(self.id(), self.vars()).ok()
    }

    /// The service that a login is for. The session need not hold it.
    pub fn database_for(&self, facts: &PostgresFacts) -> Option<&Arc<Service>> {
        let PostgresRequest::Login(login) = &facts.request else { return None };
        let named = self
            .policy
            .databases_at(&facts.to)
            .filter(|(_, it)| self.login_to(it).as_ref() == Some(login));
        named.map(|(service, _)| service).min_by_key(|service| !self.may_hold(service))
    }

    pub(super) fn evaluate_postgres(
        &self,
        facts: &PostgresFacts,
        is_usable: &dyn Fn(&Grant) -> bool,
    ) -> Decision {
        if let Some(denial) = self.deny_connection(&facts.to) {
            return denial;
        }
        let evaluation = Evaluation::new(self, is_usable);
        let held = |service: &Service| evaluation.operation(service, 0, true);
        let is_cancel = facts.request == PostgresRequest::Cancel;
        let service = match is_cancel {
            true => {
                self.policy.databases_at(&facts.to).map(|it| it.0).find(|it| held(it).is_some())
            }
            false => self.database_for(facts),
        };
        let Some(service) = service else {
            return Decision::plain(Action::Refuse(self.no_database(facts)));
        };
        let (name, rule) = (&service.name, held(service).map(|held| held.source.clone()));
        let action = match rule {
            None => Action::Refuse(self.database_not_held(service, facts)),
            Some(_) if is_cancel => Action::Forward,
            Some(_) if facts.placeholder.as_ref() == Some(name) => Action::Swap,
            Some(_) => {
                let message =
                    format!("the password is not this session's placeholder for `{name}`");
                let fix = "use the PGPASSWORD or the DATABASE_URL of `postern session env`";
                Action::Refuse(Refusal::new(Code::ForeignCredential, message).fix(fix))
            }
        };
        let operation = Some((service.clone(), service.operations[0].clone()));
        Decision { action, rule, operation, grants: evaluation.matched.into_inner() }
    }

    /// The grant under that ceiling with which a login would pass.
    pub(super) fn grant_for_login(
        &self,
        facts: &PostgresFacts,
        under: Basis,
    ) -> Option<Permission> {
        let service = self.database_for(facts)?;
        let (name, operation) = (&service.name, &service.operations[0]);
        (facts.placeholder.as_ref() == Some(name)
            && self.profile.ceiling(under).has_operation(service, operation))
        .then(|| Permission::Service(format!("{name}.{}", operation.name)))
    }

    fn database_not_held(&self, service: &Service, facts: &PostgresFacts) -> Refusal {
        let name = &service.name;
        let list = self.list_for(service, 0);
        let mut fix = format!("add \"{name}\" to {list}");
        self.advise(&mut fix, self.grant_for_login(facts, self.profile.basis_of_api()));
        let message = format!("{facts} is the service `{name}`, which this session does not hold");
        Refusal::new(Code::NotAllowed, message).fix(fix)
    }

    fn no_database(&self, facts: &PostgresFacts) -> Refusal {
        let own = self.policy.databases_at(&facts.to).filter(|(it, _)| self.may_hold(it));
        let own = own.filter_map(|(_, it)| self.login_to(it));
        let message = match Vec::from_iter(own.map(|login| login.to_string())).join(" or ") {
            own if own.is_empty() => format!("no service allows {facts}"),
            own => format!("no service allows {facts}, only as {own}"),
        };
        let fix = format!(
            "add a service with `postgres`, and its name to {}",
            self.profile.place_of("services")
        );
        Refusal::new(Code::NotAllowed, message).fix(fix)
    }
}
