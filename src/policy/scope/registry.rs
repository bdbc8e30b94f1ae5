//! A service's `registry` table: which repositories of a container registry, and which can be changed.

use std::sync::Arc;

use http::Method;
use http::request::Parts;

use super::{Details, Facts, MAX_NAME, ScopeKind, Unmet, details, json};
use crate::domain::{Code, Invalid, Refusal};
use crate::policy::evaluation::Evaluation;
use crate::policy::path::Path;
use crate::policy::service::Candidate;
use crate::policy::{Endpoint, Operation, Site, glob, variables};

/// Marks the name of a repository in an operation's path.
const REPOSITORY: &str = "{repository+}";

/// A limit that is absent limits nothing.
#[derive(Debug, Clone, Default)]
pub struct RegistryLimits {
    pub repos: Option<Vec<String>>,
    pub push: Option<Vec<String>>,
}

impl RegistryLimits {
    /// An entry of `repos` or `push`.
    pub fn pattern(text: &str) -> Result<String, Invalid> {
        match variables::blanked(text.trim(), "x") {
            Some(all) if all == "*" => Ok("**".to_owned()),
            Some(it) if is_name(&it.replace('*', "x").to_ascii_lowercase()) => {
                Ok(text.trim().to_owned())
            }
            _ => Err(Invalid::new(
                "write a repository as \"acme/app\", or several as \"acme/*\", with no host or tag",
            )),
        }
    }

    /// Refuses limits that would not hold as they read.
    pub fn validate(&self, sites: &[Site], operations: &[Arc<Operation>]) -> Result<(), Invalid> {
        if self.repos.is_none() && self.push.is_none() {
            return Ok(());
        }
        let hosts = sites.iter().filter_map(|site| Some(site.host.single()?.to_string()));
        // Clients write `docker.io` for `registry-1.docker.io`.
        let hosts = Vec::from_iter(hosts.flat_map(|it| [it.replace("registry-1.", ""), it]));
        for pattern in self.repos.iter().chain(&self.push).flatten() {
            let first = pattern.trim_start_matches('!').split_once('/').map_or("", |it| it.0);
            if first.contains('.') && hosts.iter().any(|host| host.eq_ignore_ascii_case(first)) {
                return Err(Invalid(format!("write {pattern:?} with no host")));
            }
        }
        for operation in operations {
            let needs_name = |it: &&Endpoint| {
                ["pull", "push", "delete"].contains(&&*operation.name)
                    || it.pattern().contains("/v2/{")
            };
            if !operation.endpoints.iter().filter(needs_name).all(names_repository) {
                let name = &operation.name;
                return Err(Invalid(format!(
                    "these limits would not hold for `{name}`: write {REPOSITORY} in its paths"
                )));
            }
        }
        if !operations.iter().flat_map(|it| &it.endpoints).any(names_repository) {
            return Err(Invalid(format!(
                "no operation has {REPOSITORY} in its path, so this limits nothing: add preset = \"registry\""
            )));
        }
        Ok(())
    }

    pub(super) fn check(
        &self,
        held: &Evaluation<'_>,
        facts: &Facts,
        found: Candidate<'_>,
    ) -> Result<(), Unmet> {
        if !names_repository(found.endpoint) || (self.repos.is_none() && self.push.is_none()) {
            return Ok(());
        }
        let check = |key: &str, patterns: &Option<Vec<String>>, name: &str| {
            let own = patterns.as_ref().map(|it| held.repos(it));
            if own.is_none_or(|it| glob::is_listed(&it, name, glob::matches_path)) {
                return Ok(());
            }
            let what = if key == "push" { "a change to the repository" } else { "the repository" };
            Err(Unmet::not_allowed(
                format!("{what} {name:?} is not allowed"),
                format!("add \"{name}\" to `registry.{key}` in [service.{}]", found.service.name),
            ))
        };
        let name = repository(found.endpoint, facts.target.path()).ok_or_else(no_name)?;
        check("repos", &self.repos, &name)?;
        if !matches!(facts.method, Method::GET | Method::HEAD) {
            check("push", &self.push, &name)?;
        }
        if facts.method != Method::POST || self.repos.is_none() {
            return Ok(());
        }
        let source = details(facts, ScopeKind::Mount)?.mounted_from.as_ref();
        source.map_or(Ok(()), |name| check("repos", &self.repos, name))
    }
}

pub fn names_repository(endpoint: &Endpoint) -> bool {
    endpoint.pattern().contains(REPOSITORY)
}

/// What stands for the repository in a path that matches the endpoint.
fn repository(endpoint: &Endpoint, sent: &str) -> Option<String> {
    let (before, after) = endpoint.pattern().split_once(REPOSITORY)?;
    let is_fixed = |part: &str| !part.contains("**") && !part.contains("+}");
    let path = Path::read(sent).ok().filter(|it| it.whole() == it.split())?;
    let segments = Vec::from_iter(path.whole().split('/'));
    let end = segments.len().checked_sub(after.trim_end_matches('/').matches('/').count())?;
    let name = segments.get(before.matches('/').count()..end)?.join("/");
    (is_fixed(before) && is_fixed(after) && is_name(&name)).then_some(name)
}

/// An upload can instead mount a blob of another repository, which is a way to read that one.
pub fn read_mount(head: &Parts, body: &[u8], complete: bool) -> Result<Option<Details>, Refusal> {
    // Go's servers take parameters from a form as well.
    if json::content_types(head).any(|it| it.contains("form") || it.contains("multipart")) {
        if !body.is_empty() {
            return Err(Refusal::bad_request("an upload to a registry cannot be a form")
                .fix("send it as application/octet-stream"));
        } else if !complete {
            return Ok(None);
        }
    }
    let query = head.uri.query().unwrap_or_default();
    // Servers differ on whether it separates parameters.
    if query.contains(';') {
        return Err(Refusal::bad_request("the query of an upload cannot hold a `;`"));
    }
    let values = |key: &'static str| {
        let pairs = form_urlencoded::parse(query.as_bytes());
        pairs.filter(move |(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    };
    let mounted_from = match &Vec::from_iter(values("from").take(2))[..] {
        [] if values("mount").next().is_none() => None,
        [name] if is_name(name) => Some(name.to_string()),
        _ => {
            let message = "a mount must name one repository in `from`, as the service limits them";
            return Err(Refusal::new(Code::NotAllowed, message).fix("upload the blob"));
        }
    };
    Ok(Some(Details { mounted_from, ..Details::default() }))
}

/// By the OCI distribution specification, but for the order of separators.
fn is_name(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= MAX_NAME
        && text.split('/').all(|part| {
            part.bytes().next().is_some_and(is_plain)
                && part.bytes().next_back().is_some_and(is_plain)
                && part.bytes().all(|byte| is_plain(byte) || b"._-".contains(&byte))
        })
}

fn no_name() -> Refusal {
    Refusal::bad_request("the name of a repository is small letters, digits and `._-/`")
}
