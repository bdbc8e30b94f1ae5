//! A profile's `git` table: which repositories, and which refs.

use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::{
    Details, Facts, MAX_NAME, ScopeKind, Unmet, details, is_post, json, not_listed, push, unread,
};
use crate::domain::{Auth, Invalid, Refusal};
use crate::policy::evaluation::Evaluation;
use crate::policy::path::Path;
use crate::policy::service::Candidate;
use crate::policy::{Moves, Operation, Service, glob, variables};

/// GitHub takes a file of 100 MB in such a body, as base64.
pub const BODY_LIMIT: usize = 144 << 20;
pub const EVERY_REF: &str = "refs/*/**";
const PUSH: &str = "/git-receive-pack";
/// What follows a repository's name in the URLs of the smart and the dumb protocol.
const ENDINGS: &[&str] = &["/info/refs", "/git-upload-pack", "/git-upload-archive", PUSH];
const INSIDE: &[&str] = &[".git/", "/info/lfs/", "/objects/pack/", "/objects/info/"];

/// A limit that is absent limits nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct GitLimits {
    pub repos: Option<Vec<String>>,
    pub push: Option<Vec<String>>,
}

impl GitLimits {
    /// An entry of `repos`: `owner/name`, or a pasted clone URL.
    pub fn repo_pattern(text: &str) -> Result<String, Invalid> {
        // The name of a variable keeps its case.
        let parts = text.trim().split_inclusive(['{', '}']);
        let lower = |it: &str| if it.ends_with('}') { it.into() } else { it.to_ascii_lowercase() };
        let text: String = parts.map(lower).collect();
        let path = match (text.split_once("://"), text.split_once(':')) {
            (Some((_, rest)), _) => rest.split_once('/').map_or("", |(_, path)| path),
            (None, Some((_, path))) => path,
            _ => text.strip_prefix("github.com/").unwrap_or(&text),
        };
        match without_git(path.trim_matches('/')) {
            "*" => Ok("**".to_owned()),
            path if is_pattern(&path.replace("/.", "/x")) => Ok(path.to_owned()),
            _ => Err(Invalid::new("write a repository as \"acme/app\", or several as \"acme/*\"")),
        }
    }

    /// An entry of `push`: a full ref, or the name of a branch.
    pub fn ref_pattern(text: &str) -> Result<String, Invalid> {
        let pattern = match text.trim() {
            "*" | "**" => "refs/**".to_owned(),
            full if full.starts_with("refs/") => full.to_owned(),
            branch => format!("refs/heads/{branch}"),
        };
        if !is_pattern(&pattern) {
            return Err(Invalid::new(
                "write refs as \"refs/heads/agent/**\", or branches as \"agent/**\"",
            ));
        }
        // `agent/**` is what lies below `agent`, not the branch of that name.
        Ok(pattern.strip_suffix("/**").map_or(pattern.clone(), |stem| format!("{stem}/*/**")))
    }

    /// For an operation of a forge's API.
    pub(super) fn check_operation(
        &self,
        held: &Evaluation<'_>,
        facts: &Facts,
        found: Candidate<'_>,
        by_name: bool,
    ) -> Result<(), Unmet> {
        let Candidate { service, operation, endpoint, .. } = found;
        let name = || format!("{}.{}", service.name, operation.name);
        if self.can_leave_repos(service, operation) && !by_name {
            let message = format!("{} can reach repositories outside `git.repos`", name());
            let fix = format!(
                "give the service a GitHub App, or add \"{}\" to {}",
                name(),
                held.profile.place_of("services")
            );
            return Err(Unmet::not_allowed(message, fix));
        }
        let path = Path::read(facts.target.path()).ok();
        let capture = |name| endpoint.path.as_ref()?.capture(name, path.as_ref()?);
        if let (Some(owner), Some(repo)) = (capture("owner"), capture("repo")) {
            self.check_repo(held, &format!("{owner}/{repo}"))?;
        }
        match operation.moves.as_ref().filter(|_| self.limits_refs()) {
            None => Ok(()),
            Some(Moves::AnyRef) if held.may_move_any_ref(service, operation) => Ok(()),
            Some(Moves::AnyRef) => {
                let message = format!("{} could move a ref outside `git.push`", name());
                Err(Unmet::not_allowed(
                    message,
                    "push the branch with git, and open a pull request",
                ))
            }
            Some(Moves::Ref { prefix, name }) => match capture(name) {
                Some(value) => Ok(self.check_refs(held, &[format!("{prefix}{value}")])?),
                None => {
                    let kind = ScopeKind::RefInBody { prefix: prefix.clone(), field: name.clone() };
                    let refs = details(facts, kind)?.refs.as_ref();
                    Ok(self.check_refs(held, refs.ok_or_else(|| unread(&format!("`{name}`")))?)?)
                }
            },
        }
    }

    /// For git's own protocols, on any host.
    pub(super) fn check_transport(
        &self,
        held: &Evaluation<'_>,
        facts: &Facts,
    ) -> Result<(), Unmet> {
        let sent = facts.target.path();
        let Ok(path) = Path::read(sent) else {
            let once = percent_decode_str(sent).decode_utf8_lossy();
            let twice = percent_decode_str(&once).decode_utf8_lossy().to_lowercase();
            if ["git-", ".git", "refs", "objects"].iter().any(|sign| twice.contains(sign)) {
                return Err(Refusal::bad_request(
                    "servers differ on which repository this path names",
                )
                .into());
            }
            return Ok(());
        };
        let folded = path.folded();
        let Some(repo) = repo_of(folded.split()) else { return Ok(()) };
        // Read first, so that a refusal of the repository too can be shown in git's own output.
        let kind = ScopeKind::Push { limits_refs: self.limits_refs() };
        let details = is_push(facts).then(|| details(facts, kind)).transpose()?;
        self.check_repo(held, repo)?;
        if self.limits_refs() && is_webdav_push(facts, folded.split()) {
            let message = "a push over WebDAV could move a ref outside `git.push`";
            let fix = "push to a server that speaks git's smart protocol";
            return Err(Unmet::not_allowed(message, fix));
        }
        match details {
            Some(details) => {
                Ok(self.check_refs(held, details.refs.as_ref().ok_or_else(|| unread("refs"))?)?)
            }
            None => Ok(()),
        }
    }

    /// A GitHub App's token is itself narrowed to `repos`.
    pub(in crate::policy) fn can_leave_repos(
        &self,
        service: &Service,
        operation: &Operation,
    ) -> bool {
        operation.any_repo
            && self.limits_repos()
            && !matches!(service.auth, Some(Auth::GitHubApp { .. }))
    }

    fn limits_repos(&self) -> bool {
        self.repos.as_ref().is_some_and(|repos| !glob::lists_all(repos, "**"))
    }

    pub fn limits_refs(&self) -> bool {
        self.push.as_ref().is_some_and(|refs| !glob::lists_all(refs, EVERY_REF))
    }

    fn check_repo(&self, held: &Evaluation<'_>, repo: &str) -> Result<(), Refusal> {
        let repo = repo.to_ascii_lowercase();
        let repo = without_git(&repo);
        if is_listed(self.repos.as_deref(), repo) || held.has_granted_repo(repo) {
            return Ok(());
        }
        Err(not_listed(&held.profile, "the repository", repo, "git.repos"))
    }

    fn check_refs(&self, held: &Evaluation<'_>, refs: &[String]) -> Result<(), Refusal> {
        let may_move =
            |name: &str| is_listed(self.push.as_deref(), name) || held.has_granted_ref(name);
        match refs.iter().find(|name| !is_ref_name(name) || !may_move(name)) {
            Some(name) => Err(not_listed(&held.profile, "a push to", name, "git.push")),
            None if self.limits_refs() => {
                refs.iter().try_for_each(|it| push::check_options_in_ref(it))
            }
            None => Ok(()),
        }
    }
}

fn is_pattern(text: &str) -> bool {
    variables::blanked(text, "x").is_some_and(|text| is_ref_name(&text.replace('*', "x")))
}

fn is_listed(patterns: Option<&[String]>, name: &str) -> bool {
    patterns.is_none_or(|patterns| glob::is_listed(patterns, name, glob::matches_path))
}

fn without_git(repo: &str) -> &str {
    repo.strip_suffix(".git").unwrap_or(repo)
}

fn repo_of(path: &str) -> Option<&str> {
    let smart = ENDINGS.iter().find_map(|ending| path.strip_suffix(ending));
    let inside = || INSIDE.iter().filter_map(|sign| path.rfind(sign)).min().map(|end| &path[..end]);
    let loose_object = || {
        let (repo, id) = path.rsplit_once("/objects/")?;
        let (fan, rest) = id.split_once('/')?;
        (fan.len() == 2 && rest.len() >= 38 && rest.bytes().all(|b| b.is_ascii_hexdigit()))
            .then_some(repo)
    };
    smart.or_else(inside).or_else(loose_object).map(|repo| repo.trim_matches('/'))
}

/// The repository of a request in one of git's own protocols.
pub fn repo_in_url(facts: &Facts) -> Option<String> {
    let path = Path::read(facts.target.path()).ok()?;
    let folded = path.folded();
    repo_of(folded.split()).map(|repo| without_git(repo).to_owned())
}

pub fn is_push(facts: &Facts) -> bool {
    is_post(facts)
        && Path::read(facts.target.path()).is_ok_and(|path| path.folded().split().ends_with(PUSH))
}

/// Where a server has only the dumb protocol, git locks and writes each ref as a file.
fn is_webdav_push(facts: &Facts, folded: &str) -> bool {
    !facts.method.is_safe()
        && !is_post(facts)
        && (folded.contains("/refs/") || folded.ends_with("refs"))
}

/// The first request of a fetch or a push.
pub fn is_discovery(facts: &Facts) -> bool {
    facts.target.path().ends_with("/info/refs")
        && facts.target.query().is_some_and(|query| query.starts_with("service=git-"))
}

/// Whether git would take it as the name of one ref, and not as a way to another.
pub fn is_ref_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && !name.contains("..")
        && !name.contains("@{")
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

/// The ref that a field of a JSON body names. Without the field, a forge would pick the default branch.
pub fn read_ref(head: &Parts, body: &[u8], prefix: &str, field: &str) -> Result<Details, Refusal> {
    json::check_only_source(head, body, &[field])?;
    let [value] = json::fields(json::parse(body)?, [field])?;
    let name = value.map(|value| json::name(value, field)).transpose()?;
    // A forge may take `refs/heads/main`, or `heads/main`, for the branch `main`.
    if !prefix.is_empty()
        && name.as_ref().is_some_and(|name| name.starts_with("refs/") || name.starts_with("heads/"))
    {
        return Err(Refusal::bad_request(format!(
            "`{field}` must be a short name, without `{prefix}`"
        )));
    }
    Ok(Details { refs: name.map(|name| vec![format!("{prefix}{name}")]), ..Details::default() })
}
