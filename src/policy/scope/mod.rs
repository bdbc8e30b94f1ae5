//! The limits that narrow a permission, and reading from a request what they check.

mod body;
mod field;
mod git;
mod github;
mod graphql;
mod json;
mod mcp;
mod push;
mod registry;
mod slack;

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Response, StatusCode};

pub use body::BodyCheck;
pub(super) use body::{check_body, foreign_credential};
pub use field::CredentialField;
pub(super) use git::EVERY_REF;
pub use git::GitLimits;
pub(super) use git::repo_in_url;
pub use push::Push;
pub use registry::RegistryLimits;
pub(super) use registry::names_repository;

use super::advice::is_plain_name;
use super::evaluation::Evaluation;
use super::service::Candidate;
use super::{Cost, Details, Facts, Inspection, Inspector, Permissions, Profile, Service, s3};
use crate::domain::{Bucket, Code, Origin, Refusal};

/// The longest name of a ref, tool or mutation. Such names go in the audit log.
const MAX_NAME: usize = 512;

/// A way to read a request's [`Details`].
#[derive(Debug, Clone)]
pub struct Scope(ScopeKind);

#[derive(Debug, Clone)]
enum ScopeKind {
    Push { limits_refs: bool },
    RefInBody { prefix: String, field: String },
    Graphql { service: Arc<Service>, is_optional: bool },
    Agents,
    SlackToken,
    Mount,
    Mcp,
    S3(Box<(Bucket, Origin)>),
}

/// What is needed to refuse a request in its own protocol.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Reply {
    #[default]
    Http,
    Push(push::Capabilities),
    Mcp(mcp::Calls),
}

impl Details {
    /// About how many bytes its lists take.
    pub fn memory(&self) -> usize {
        let keys = self.s3.as_ref().map(|access| &access.keys);
        let lists = [self.refs.as_ref(), self.mutations.as_ref(), Some(&self.mcp_tools), keys];
        let names = lists.into_iter().flatten().flatten();
        let ids = if let Reply::Mcp(calls) = &self.reply { calls.memory() } else { 0 };
        ids + names.map(|name| size_of::<String>() + name.len()).sum::<usize>()
    }
}

impl Scope {
    pub const MCP: Self = Self(ScopeKind::Mcp);

    pub fn inspector(&self) -> Inspector {
        match self.0 {
            ScopeKind::Push { .. } | ScopeKind::RefInBody { .. } => Inspector::Git,
            ScopeKind::Graphql { .. } => Inspector::Graphql,
            ScopeKind::Agents | ScopeKind::SlackToken | ScopeKind::Mount => Inspector::Fields,
            ScopeKind::Mcp => Inspector::Mcp,
            ScopeKind::S3(_) => Inspector::S3,
        }
    }

    /// Whether the request is refused whatever this finds, which only improves the advice.
    pub fn is_optional(&self) -> bool {
        matches!(self.0, ScopeKind::Graphql { is_optional: true, .. })
    }

    /// The most of a body that is read before the request is refused as too large.
    pub fn body_limit(&self) -> usize {
        match self.0 {
            ScopeKind::Push { .. } => push::BODY_LIMIT,
            ScopeKind::RefInBody { .. } => git::BODY_LIMIT,
            ScopeKind::Graphql { .. } => graphql::BODY_LIMIT,
            ScopeKind::Agents => github::BODY_LIMIT,
            ScopeKind::SlackToken => slack::BODY_LIMIT,
            ScopeKind::Mount => 1,
            ScopeKind::Mcp => mcp::BODY_LIMIT,
            ScopeKind::S3(..) => s3::BODY_LIMIT,
        }
    }

    /// `body` is all that has come so far, decoded. `None` asks for more, unless it is `complete`.
    pub fn read(
        &self,
        head: &Parts,
        body: &[u8],
        complete: bool,
    ) -> Result<Option<Details>, Refusal> {
        match &self.0 {
            ScopeKind::S3(at) => {
                let (bucket, origin) = &**at;
                let access = s3::read(bucket, origin, head, body, complete)?;
                Ok(access.map(|access| Details { s3: Some(access), ..Details::default() }))
            }
            _ if self.is_compressed_form(head) => {
                Err(Refusal::bad_request("Postern cannot inspect a compressed form")
                    .fix("send it plain"))
            }
            ScopeKind::Mount => registry::read_mount(head, body, complete),
            _ if is_brotli(head) => {
                Err(Refusal::bad_request("Postern cannot inspect a body in Brotli")
                    .fix("send it plain, or as gzip"))
            }
            ScopeKind::Push { limits_refs } => push::read(body, complete, *limits_refs),
            ScopeKind::Mcp => mcp::read(head, body, complete),
            _ if !complete => Ok(None),
            ScopeKind::RefInBody { prefix, field } => {
                git::read_ref(head, body, prefix, field).map(Some)
            }
            ScopeKind::Graphql { service, .. } => graphql::read(service, head, body).map(Some),
            ScopeKind::Agents => github::read(head, body).map(Some),
            ScopeKind::SlackToken => slack::read(head, body).map(Some),
        }
    }

    /// A server that ignores `Content-Encoding` would find fields in a gzip file's name.
    fn is_compressed_form(&self, head: &Parts) -> bool {
        let is_labelled = |kind| json::content_types(head).any(|label| label.contains(kind));
        let is_form_by_default = matches!(self.0, ScopeKind::SlackToken) && !is_labelled("json");
        codings(head).any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
            && (is_labelled("form-") || is_labelled("multipart/") || is_form_by_default)
    }
}

/// Brotli starts with no signature, so one body could say one thing decoded and another to a
/// server that ignores the header, as git's does.
fn is_brotli(head: &Parts) -> bool {
    codings(head).any(|coding| coding.eq_ignore_ascii_case(b"br"))
}

fn codings(head: &Parts) -> impl Iterator<Item = &[u8]> {
    let lists = head.headers.get_all(http::header::CONTENT_ENCODING).iter();
    lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// A refusal in a form that git or an MCP client shows to its user, if the request came from one.
pub fn in_protocol(facts: &Facts, refusal: &Refusal) -> Option<Response<Bytes>> {
    let text = match refusal.fix_for_sandbox() {
        Some(fix) => format!("Postern: {}. To allow it, {fix}.", refusal.message),
        None => format!("Postern: {}.", refusal.message),
    };
    let mut results = facts.inspections.iter().map(|(_, details)| (&details.reply, &details.refs));
    let (status, content_type, body) = match results.find(|(reply, _)| **reply != Reply::Http) {
        _ if refusal.code == Code::NoSession => return None,
        Some((Reply::Push(capabilities), Some(refs))) => {
            (StatusCode::OK, push::REPORT_TYPE, push::report(*capabilities, refs, &text)?)
        }
        Some((Reply::Mcp(calls), _)) => {
            (StatusCode::OK, "application/json", mcp::errors(calls, refusal.code, &text))
        }
        // git shows the body of an error only if it is plain text.
        _ if git::is_discovery(facts) => {
            (refusal.code.status(), "text/plain; charset=utf-8", format!("{text}\n").into())
        }
        _ => return None,
    };
    let response = (Response::builder().status(status))
        .header(http::header::CONTENT_TYPE, content_type)
        .header(http::header::CACHE_CONTROL, "no-store")
        .header("x-postern-refusal", refusal.code.as_str());
    response.body(body.into()).ok()
}

/// What to read of a request that will be refused. git shows the reason only in a report on each
/// ref, and the operation to advise for GraphQL depends on the mutations.
pub(super) fn for_refusal(
    permissions: &Permissions,
    facts: &Facts,
    limited: Option<Candidate<'_>>,
) -> Option<Inspection> {
    let graphql = limited.filter(|found| found.operation.mutations.is_some());
    let kind = match facts.inspections.is_empty() {
        true if git::is_push(facts) => ScopeKind::Push { limits_refs: false },
        true if permissions.git().is_some() => {
            ScopeKind::Graphql { service: graphql?.service.clone(), is_optional: true }
        }
        _ => return None,
    };
    Some(Inspection::Scope(Scope(kind)))
}

/// Why a permission does not let a request through.
pub(super) enum Unmet {
    Unread(Inspection),
    Limit(Refusal),
}

impl Unmet {
    pub(super) fn not_allowed(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Limit(Refusal::new(Code::NotAllowed, message).fix(fix))
    }
}

impl From<Refusal> for Unmet {
    fn from(refusal: Refusal) -> Self {
        Self::Limit(refusal)
    }
}

/// The limits on a granted operation. `by_name`: the profile spells its name out.
pub(super) fn check_operation(
    permissions: &Evaluation<'_>,
    facts: &Facts,
    found: Candidate<'_>,
    by_name: bool,
) -> Result<(), Unmet> {
    let (profile, Candidate { service, operation, .. }) = (&*permissions.profile, found);
    if let Some(bucket) = service.kind.bucket() {
        let details =
            details(facts, ScopeKind::S3(Box::new((bucket.clone(), facts.origin.clone()))))?;
        let access = details.s3.as_ref().ok_or_else(|| unread("keys"))?;
        let may_read = || permissions.operation(service, service.index_of("getObject")?, true);
        let may_read = access.copies && may_read().is_some();
        return Ok(s3::check(access, permissions.prefixes(service), may_read)?);
    }
    if let Some(limits) = service.kind.registry() {
        limits.check(permissions, facts, found)?;
    }
    let git = permissions.git();
    // Once the mutations are known, their refusal comes first: it names the operation to grant.
    let is_read = facts.details(Inspector::Graphql).is_some_and(|it| it.mutations.is_some());
    if let Some(allowed) = operation.mutations.as_ref().filter(|_| is_read && git.is_some()) {
        graphql::check(allowed, facts, service, git)?;
    }
    if let Some(limits) = git {
        limits.check_operation(permissions, facts, found, by_name)?;
    }
    match operation.cost {
        Cost::Metered(dialect) => {
            let details =
                facts.details(Inspector::Model).ok_or(Unmet::Unread(Inspection::Model(dialect)))?;
            return Ok(check_model(profile, details, facts.method == Method::GET)?);
        }
        Cost::Unmetered if profile.models.is_some() => {
            let message = format!(
                "Postern cannot tell which model {}.{} would use",
                service.name, operation.name
            );
            let fix = format!("take `models` out of [profile.{}]", profile.name_in_config());
            return Err(Unmet::not_allowed(message, fix));
        }
        _ => {}
    }
    if operation.counts_tokens {
        let details = facts.details(Inspector::Model).ok_or(Unmet::Unread(Inspection::Prompt))?;
        check_provider_tools(profile, details)?;
    }
    match &operation.mutations {
        Some(allowed) => graphql::check(allowed, facts, service, git),
        None => {
            check_request(permissions, facts, !found.endpoint.names_repo() || git::is_push(facts))
        }
    }
}

/// The limits on any request, which may be git's or an MCP client's whatever its host.
pub(super) fn check_request(
    permissions: &Evaluation<'_>,
    facts: &Facts,
    under_git: bool,
) -> Result<(), Unmet> {
    if let Some(limits) = permissions.git().filter(|_| under_git) {
        limits.check_transport(permissions, facts)?;
    }
    let profile = &*permissions.profile;
    let Some(allowed) = profile.mcp_tools.as_ref().filter(|_| is_post(facts) || facts.websocket)
    else {
        return Ok(());
    };
    let mut tools = details(facts, ScopeKind::Mcp)?.mcp_tools.iter();
    match tools.find(|tool| !allowed.contains(tool) && !permissions.has_granted_tool(tool)) {
        Some(tool) => Err(not_listed(profile, "the MCP tool", tool, "mcp_tools").into()),
        None => Ok(()),
    }
}

/// The tools that a body calls, whether or not the profile limits them, and what a retry would repeat.
pub(super) fn tool_calls(head: &Parts, body: &[u8]) -> Option<(Vec<String>, Option<Vec<u8>>)> {
    let tools =
        (head.method == Method::POST).then(|| mcp::read(head, body, true))?.ok()??.mcp_tools;
    (!tools.is_empty()).then(|| (tools, mcp::without_id(body)))
}

fn check_model(profile: &Profile, details: &Details, is_get: bool) -> Result<(), Refusal> {
    if let Some(model) =
        profile.models.as_ref().and_then(|it| it.first_missing(&details.other_models))
    {
        return Err(not_listed(profile, "the model", model, "models"));
    }
    match (&profile.models, &details.model) {
        (Some(allowed), Some(model)) if !allowed.contains(model) => {
            return Err(not_listed(profile, "the model", model, "models"));
        }
        // A GET fetches an earlier response, or opens a WebSocket whose messages are each evaluated.
        (Some(_), None) if !is_get => return Err(unread("model")),
        _ => {}
    }
    check_provider_tools(profile, details)
}

fn check_provider_tools(profile: &Profile, details: &Details) -> Result<(), Refusal> {
    match profile.provider_tools.first_missing(&details.provider_tools) {
        Some(tool) => Err(not_listed(profile, "the provider's own tool", tool, "provider_tools")),
        None => Ok(()),
    }
}

fn details(facts: &Facts, kind: ScopeKind) -> Result<&Details, Unmet> {
    let scope = Scope(kind);
    facts.details(scope.inspector()).ok_or(Unmet::Unread(Inspection::Scope(scope)))
}

fn is_post(facts: &Facts) -> bool {
    facts.method.as_str().eq_ignore_ascii_case("POST")
}

fn not_listed(profile: &Profile, kind: &str, name: &str, key: &str) -> Refusal {
    let message = format!("{kind} {:?} is not allowed", format!("{name:.MAX_NAME$}"));
    // A tool that is called `*` must not be advised as an entry.
    let fix = (name.len() <= MAX_NAME && is_plain_name(name))
        .then(|| format!("add \"{name}\" to {}", profile.place_of(key)));
    Refusal { fix, ..Refusal::new(Code::NotAllowed, message) }
}

fn unread(what: &str) -> Refusal {
    Refusal::new(
        Code::NotAllowed,
        format!("the request does not name its {what}, which the profile limits"),
    )
}
