//! A request that is described and not sent, as in `[[test]]` and `postern explain`.

use std::str::FromStr;
use std::sync::Arc;

use http::{Method, Request, Uri};
use percent_encoding::percent_decode_str;

use super::diagnostic::{Diagnostic, Span};
use super::value::Value;
use super::{Config, keys};
use crate::domain::{
    Actor, Authority, Basis, Code, Grant, Host, Invalid, Origin, Permission, Postgres,
    PostgresLogin, Refusal, SessionId, Time, Vars,
};
use crate::meter::ModelCall;
use crate::policy::{
    Action, Decision, Details, Facts, GrantError, Inspection, Intent, Permissions, Policy,
    PostgresFacts, PostgresRequest, Profile, Verdict,
};
use crate::upstream::{AddressClass, classify};

#[derive(Debug, Clone)]
pub struct DescribedRequest {
    pub facts: Facts,
    /// What its body would say. What is left out is taken to be within the profile's limits.
    pub details: Details,
    /// Set for a `postgres://` URL. Of `facts`, only the host and the port then count.
    pub login: Option<PostgresLogin>,
    pub session: SessionId,
    pub vars: Vars,
    /// What the API has granted to the session.
    pub grants: Vec<Permission>,
}

#[derive(Debug, Clone)]
pub struct Explanation {
    pub decision: Decision,
    /// Whether the proxy would read the body before it decides.
    pub reads_body: bool,
}

impl DescribedRequest {
    /// A URL without a scheme is taken for https.
    pub fn new(method: &str, url: &str) -> Result<Self, Invalid> {
        let method: Method = (method.to_ascii_uppercase().parse())
            .map_err(|_| Invalid(format!("{method:?} is not a method")))?;
        let (scheme, rest) = url
            .split_once("://")
            .filter(|(scheme, _)| !scheme.contains('/'))
            .unwrap_or(("https", url));
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let invalid = || Invalid::new("write a URL such as https://example.com/path");
        if ["postgres", "postgresql"].iter().any(|it| it.eq_ignore_ascii_case(scheme)) {
            return Self::login(authority, target);
        }
        // Parsed apart, as a URL's own parser takes no international names.
        let url: Uri = format!("{scheme}://host{target}").parse().map_err(|_| invalid())?;
        let web = Origin::of_url(&url)?;
        let origin = Origin::new(Authority::parse(authority, Some(web.port))?, web.tls);
        let target =
            url.query().map_or(url.path().to_owned(), |query| format!("{}?{query}", url.path()));
        let mut facts = Facts::new(origin, method, target.parse().map_err(|_| invalid())?);
        facts.websocket = scheme.to_ascii_lowercase().starts_with("ws");
        Ok(Self {
            facts,
            details: Details::default(),
            login: None,
            session: "test".parse()?,
            vars: Vars::new(),
            grants: Vec::new(),
        })
    }

    /// Its password is taken to be the placeholder.
    fn login(authority: &str, target: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid::new("write a login as postgres://USER@HOST/DATABASE");
        let (user, host) = authority.rsplit_once('@').ok_or_else(invalid)?;
        let first = |text: &str, ends: &[char]| {
            let name = percent_decode_str(text.split(ends).next().unwrap_or_default());
            Some(name.decode_utf8_lossy().into_owned()).filter(|name| !name.is_empty())
        };
        let user = first(user, &[':']).ok_or_else(invalid)?;
        let database = first(target.trim_start_matches('/'), &['?', '#']).unwrap_or(user.clone());
        let to = Authority::parse(host, Some(Postgres::PORT))?;
        Ok(Self {
            login: Some(PostgresLogin { user, database }),
            ..Self::new("GET", &to.to_string())?
        })
    }

    /// By the steps that the proxy takes, up to the point where it would look the host up.
    pub fn explain(&self, config: &Config, profile: &Arc<Profile>) -> Explanation {
        let mut explanation = self.evaluate(&config.policy, profile);
        if explanation.decision.action.refusal().is_none()
            && let Some(refusal) = self.check_address(config)
        {
            explanation.decision.action = Action::Refuse(refusal);
        }
        explanation
    }

    /// A grant above the ceiling is no mistake: it shows what the ceiling leaves of it.
    pub fn check_grants(
        &self,
        policy: &Arc<Policy>,
        profile: &Arc<Profile>,
    ) -> Result<(), GrantError> {
        let permissions = Permissions::new(policy, profile, &self.session, &self.vars);
        self.grants.iter().try_for_each(|it| match permissions.check_grant(it, Basis::Grantable) {
            Err(GrantError::AboveCeiling(_)) => Ok(()),
            outcome => outcome,
        })
    }

    /// What the address guard would say to a request that the policy allows.
    fn check_address(&self, config: &Config) -> Option<Refusal> {
        let (upstream, to) = (&config.upstream, self.facts.origin.authority());
        let Host::Ip(address) = to.host else { return None };
        let refusal =
            Refusal::new(Code::PrivateAddress, format!("{address} is not a public address"));
        match classify(address) {
            _ if upstream.connect_to.contains_key(&to) => None,
            AddressClass::Never => Some(refusal),
            AddressClass::Private if !upstream.private_hosts.contains(&to.host) => {
                Some(refusal.fix("add it to `private_hosts` in [upstream]"))
            }
            _ => None,
        }
    }

    fn evaluate(&self, policy: &Arc<Policy>, profile: &Arc<Profile>) -> Explanation {
        let grant =
            |it: &Permission| Arc::new(Grant::new(it.clone(), Basis::Grantable, &Actor::System));
        let permissions = Permissions::new(policy, profile, &self.session, &self.vars)
            .with_grants(&Vec::from_iter(self.grants.iter().map(grant)), Time::now());
        let mut facts = self.facts.clone();
        let (host, path) = (&self.facts.origin.host, self.facts.target.path());
        policy.redact(&mut facts);
        let connection = self.connection(&permissions);
        let strict = policy.services_at(host).find(|service| {
            service.requires_placeholder || service.path_places().any(|it| it.find(path).is_some())
        });
        facts.credential.placeholder =
            facts.credential.placeholder.or(strict.map(|service| service.name.clone()));
        let decision = loop {
            let intent =
                connection.clone().unwrap_or_else(|| Intent::Request(facts.clone().into()));
            match permissions.evaluate(&intent, profile.budget.is_some()) {
                Verdict::Decided(decision) => break decision,
                Verdict::Inspect(inspection) => match self.inspect(&inspection, profile) {
                    Ok(details) => facts.inspections.push((inspection.inspector(), details)),
                    Err(refusal) => break Decision::plain(Action::Refuse(refusal)),
                },
            }
        };
        Explanation { decision, reads_body: !facts.inspections.is_empty() }
    }

    /// `None` if it would be read as HTTP.
    fn connection(&self, permissions: &Permissions) -> Option<Intent> {
        let to = self.facts.origin.authority();
        if !permissions.logs_in_at(&to) {
            return (self.login.is_some() || permissions.tunnels_to(&to))
                .then_some(Intent::Tunnel(to));
        }
        let request =
            self.login.clone().map_or(PostgresRequest::Unreadable, PostgresRequest::Login);
        let mut facts = PostgresFacts::new(to, request);
        let own = permissions.database_for(&facts).map(|service| service.name.clone());
        facts.placeholder = self.facts.credential.placeholder.clone().or(own);
        Some(Intent::Postgres(facts.into()))
    }

    fn inspect(&self, inspection: &Inspection, profile: &Profile) -> Result<Details, Refusal> {
        let mut details = self.details.clone();
        details.refs.get_or_insert_default();
        details.mutations.get_or_insert_default();
        let (mut head, ()) = Request::new(()).into_parts();
        (head.method, head.uri) = (self.facts.method.clone(), self.facts.target.clone().into());
        match inspection {
            Inspection::Scope(scope) => {
                // What is refused before the body has come is refused for its URL.
                scope.read(&head, b"", false)?;
                let read = scope.read(&head, b"", true).ok().flatten().unwrap_or_default();
                (details.s3, details.mounted_from) = (read.s3, read.mounted_from);
            }
            Inspection::Prompt => {}
            Inspection::Model(dialect) => {
                // Some APIs name the model in the path.
                let call = ModelCall::read(*dialect, &head, "{}".into()).ok();
                let in_path = call.and_then(|call| call.model().map(str::to_owned));
                let allowed = profile.models.as_ref().and_then(|models| models.0.first());
                details.model = in_path.or(details.model).or(allowed.cloned());
            }
        }
        Ok(details)
    }
}

/// `METHOD URL`, or a URL alone for GET.
impl FromStr for DescribedRequest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (method, url) = text.trim().split_once(char::is_whitespace).unwrap_or(("GET", text));
        Self::new(method, url.trim())
    }
}

/// A `[[test]]`.
#[derive(Debug, Clone)]
pub struct Case {
    profile: Arc<Profile>,
    request: DescribedRequest,
    expect: &'static str,
    span: Span,
}

impl Case {
    pub(super) fn read(entry: Value<'_>, policy: &Policy, services: &[Value<'_>]) -> Option<Self> {
        let table = entry.table(keys::TEST);
        let name = table.read("profile", Value::text).unwrap_or("default");
        let profile = super::profile_named(policy, name).map_or_else(
            |why| table.get("profile").unwrap_or(entry).error_with(why.message, why.help),
            Some,
        );
        let expect = table.need("expect").and_then(|value| value.choice(keys::EXPECTATIONS));
        let entry = table.need("request")?;
        let mut request: DescribedRequest = entry.parsed()?;
        request.facts.credential.placeholder = table.read("service", |value| {
            let name = value.text()?.to_ascii_lowercase();
            if services.iter().any(|service| service.key.eq_ignore_ascii_case(&name)) {
                return Some(name.into());
            }
            value.error(format!("there is no service {name:?}"))
        });
        request.details = Details {
            model: table.read("model", Value::string),
            provider_tools: table.list("provider_tools", Value::string),
            mcp_tools: table.list("mcp_tools", Value::string),
            refs: Some(table.list("refs", Value::string)),
            mutations: Some(table.list("mutations", Value::string)),
            ..Details::default()
        };
        let vars = table
            .entries("vars")
            .into_iter()
            .filter_map(|var| Some((var.key.to_owned(), var.parsed()?)));
        request.vars = vars.collect();
        request.grants = table.list("grants", Value::parsed);
        Some(Self { profile: profile?.clone(), request, expect: expect?, span: entry.span() })
    }

    /// `None` if it passes. A tunnel counts as allowed.
    pub fn failure(&self, config: &Config) -> Option<Diagnostic> {
        if let Err(why) = self.request.check_grants(&config.policy, &self.profile) {
            return Some(Diagnostic::error(Some(self.span.clone()), why.to_string()));
        }
        let decision = self.request.explain(config, &self.profile).decision;
        let found = decision.action.as_str();
        if found == self.expect || (found, self.expect) == ("tunnel", "allow") {
            return None;
        }
        let why = match (&decision.action, &decision.rule) {
            (Action::Refuse(refusal), Some(rule)) if refusal.code == Code::Denied => {
                format!("it is denied by {rule}")
            }
            (Action::Refuse(refusal), _) => refusal.message.clone(),
            (_, Some(rule)) => format!("it matches {rule}"),
            _ => "the profile is in `observe` mode".to_owned(),
        };
        let (expect, profile) = (self.expect, &self.profile.name);
        let message = format!("the test expects {expect}, but `{profile}` gives {found}");
        Some(Diagnostic::error(Some(self.span.clone()), message).help(why))
    }
}
