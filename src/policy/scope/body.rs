//! What a service lets a request's body do beyond its operation. It is checked once the request is
//! otherwise allowed, by whatever rule or operation.

use std::sync::Arc;

use serde::Deserialize;

use super::{ScopeKind, Unmet, check_operation, details, github, slack};
use crate::domain::{Code, Refusal};
use crate::policy::evaluation::Evaluation;
use crate::policy::service::Candidate;
use crate::policy::{Action, Decision, Endpoint, Facts, Inspector, Profile, Service};

/// The operation that a request also is when it starts an agent.
const START_AGENT: &str = "startAgent";

/// A service's `inspect`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BodyCheck {
    Github,
    Slack,
}

/// A request that starts an agent becomes that operation, with its cost.
pub(in crate::policy) fn check_body(
    permissions: &Evaluation<'_>,
    facts: &Facts,
    decision: &mut Decision,
) -> Result<(), Unmet> {
    if !permissions.policy.has_body_checks {
        return Ok(());
    }
    let mut slacks = permissions.policy.services_at(&facts.origin.host).filter(|service| {
        service.body_check == Some(BodyCheck::Slack) && !permissions.profile.takes_foreign(service)
    });
    if let Some(service) = slacks.next().filter(|_| slack::is_api_call(facts))
        && details(facts, ScopeKind::SlackToken)?.foreign_in_body
    {
        return Err(foreign_credential(&permissions.profile, service, facts).into());
    }
    let Some((service, operation)) = &decision.operation else { return Ok(()) };
    if service.body_check != Some(BodyCheck::Github) || decision.action != Action::Swap {
        return Ok(());
    }
    let starts_agent = match operation.mutations {
        Some(_) => facts.details(Inspector::Graphql).is_some_and(|it| it.starts_agent),
        None => github::can_start_agent(facts) && details(facts, ScopeKind::Agents)?.starts_agent,
    };
    if starts_agent {
        as_start_of_agent(permissions, facts, service.clone(), decision)
    } else {
        Ok(())
    }
}

fn as_start_of_agent(
    permissions: &Evaluation<'_>,
    facts: &Facts,
    service: Arc<Service>,
    decision: &mut Decision,
) -> Result<(), Unmet> {
    let index = service.index_of(START_AGENT);
    decision.operation = index.map(|index| (service.clone(), service.operations[index].clone()));
    let Some((index, held)) =
        index.zip(index.and_then(|it| permissions.operation(&service, it, true)))
    else {
        let name = format!("{}.{START_AGENT}", service.name);
        let message = format!(
            "the request assigns or mentions one of GitHub's agents, so it is {name}, which this \
             session does not hold"
        );
        let fix = format!("add \"{name}\" to {}", permissions.profile.place_of("services"));
        return Err(Unmet::not_allowed(message, fix));
    };
    decision.rule = Some(held.source.clone());
    let (operation, endpoint) = (&service.operations[index], &Endpoint::EVERYTHING);
    let found = Candidate { service: &service, index, operation, endpoint, is_sure: true };
    check_operation(permissions, facts, found, held.by_name)
}

pub(in crate::policy) fn foreign_credential(
    profile: &Profile,
    service: &Service,
    facts: &Facts,
) -> Refusal {
    let (host, variable) = (&facts.origin.host, service.env.first());
    let message =
        format!("the request carries a credential that this session was not given for {host}");
    Refusal::new(Code::ForeignCredential, message).fix(format!(
        "use the session's placeholder for `{}`{}, or set foreign_credentials = \"allow\" in [profile.{}]",
        service.name,
        variable.map(|name| format!(" (in ${name})")).unwrap_or_default(),
        profile.name_in_config(),
    ))
}
