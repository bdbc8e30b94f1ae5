//! What a person is asked about a request, and what their answer is bound to.
//!
//! The words are Postern's own. Only names that a parser found go between them, escaped.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{Context, SHA256};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::scope::{self, Push};
use super::{Details, Facts, Inspector, Intent};
use crate::domain::{
    ApprovalKeys, ApprovalKind, ApprovalRequest, Authority, Permission, RefUpdate, excerpt,
};

/// The longest body that `once` can be bound to.
pub const MAX_BOUND_BODY: usize = 1 << 20;
/// How much of a path, and of any other name, an approval shows.
const MAX_PATH: usize = 400;
const MAX_NAME: usize = 120;
/// How many names of one kind an approval lists. Its summary has fewer, but all that need approval.
const MAX_LISTED: usize = 100;
const MAX_IN_SUMMARY: usize = 5;

/// What tells a request from another with the same head.
pub enum Content {
    /// The commands of a push. Its object ids stand for the pack.
    Push(Push),
    Body {
        length: usize,
        digest: String,
        mcp_tools: Vec<String>,
    },
    /// Too long to bind to.
    Unread,
}

pub struct Question {
    pub kind: ApprovalKind,
    pub summary: String,
    pub request: ApprovalRequest,
    pub keys: ApprovalKeys,
}

impl Content {
    pub fn of_body(head: &Parts, text: &[u8]) -> Self {
        let labels = [CONTENT_TYPE, CONTENT_ENCODING].map(|name| {
            Vec::from_iter(head.headers.get_all(name).iter().map(|it| it.as_bytes())).join(&b'\n')
        });
        let (mcp_tools, call) = scope::tool_calls(head, text).unwrap_or_default();
        let digest = digest([&labels[0], &labels[1], call.as_deref().unwrap_or(text)]);
        Self::Body { length: text.len(), digest, mcp_tools }
    }

    pub fn of_connection() -> Self {
        Self::Body { length: 0, digest: String::new(), mcp_tools: Vec::new() }
    }

    /// Of all that a `once` for this request is bound to.
    pub fn digest_with(&self, intent: &Intent) -> String {
        let facts = match intent {
            Intent::Request(facts) => facts,
            Intent::Tunnel(to) => return digest([to.to_string().as_bytes()]),
            Intent::Postgres(facts) => {
                return digest_of(&(facts.to.to_string(), &facts.placeholder));
            }
        };
        let (kind, content) = match self {
            Self::Push(push) => ("push", push.digest.as_str()),
            Self::Body { digest, .. } => ("body", digest.as_str()),
            Self::Unread => ("unread", ""),
        };
        let Facts { origin, method, method_override, target, websocket, credential, .. } = &**facts;
        // S3 takes the key to copy from in a header.
        let s3 = facts.inspections.iter().find_map(|(_, details)| details.s3.as_ref());
        let (origin, method) = (origin.to_string(), method.as_str());
        let method_override = method_override.as_ref().map(|it| it.as_str());
        let head = (origin, method, method_override, target.as_str(), websocket, credential, s3);
        digest_of(&(head, kind, content))
    }
}

impl Question {
    /// `needed` is what would let the request through, and `for_session` what `session` would add.
    pub fn new(
        intent: &Intent,
        operation: Option<String>,
        content: &Content,
        needed: &[Permission],
        for_session: &[Permission],
    ) -> Self {
        let mut request = ApprovalRequest { operation, ..describe(intent, content) };
        // Or the sandbox could hide what is to be approved behind what it may do already.
        request.refs.sort_by_key(|it| !is_named(needed, &it.name));
        request.mcp_tools.sort_by_key(|it| !is_named(needed, it));
        let needs = |test: fn(&Permission) -> bool| needed.iter().any(test);
        let kind = match (intent, content) {
            (Intent::Tunnel(_), _) => ApprovalKind::Tunnel,
            (_, Content::Push(_)) if !request.refs.is_empty() => ApprovalKind::Push,
            _ if needs(|it| matches!(it, Permission::Service(_) | Permission::McpTool(_))) => {
                ApprovalKind::Operation
            }
            _ if needs(|it| matches!(it, Permission::Push(_))) => ApprovalKind::Push,
            _ if needs(|it| matches!(it, Permission::Allow(_))) => ApprovalKind::Host,
            _ => ApprovalKind::Repo,
        };
        let keys = ApprovalKeys {
            request: content.digest_with(intent),
            topic: topic(kind, &request, needed),
            grants: (!for_session.is_empty()).then(|| digest_of(&for_session)),
        };
        Self { kind, summary: summary(intent, &request, needed), request: shortened(request), keys }
    }

    /// Whether the approval shows all that the request would change.
    pub fn is_complete(&self) -> bool {
        let ApprovalRequest { refs, mutations, mcp_tools, .. } = &self.request;
        refs.len().max(mutations.len()).max(mcp_tools.len()) < MAX_LISTED
    }

    /// For a model call that its session's budget has no room for. `budget` says how that stands.
    pub fn of_budget(intent: &Intent, operation: Option<String>, budget: &str) -> Self {
        let request = ApprovalRequest { operation, ..describe(intent, &Content::Unread) };
        let model = request.model.as_ref().map(|model| format!(" to {model:?}"));
        let (model, host) = (model.unwrap_or_default(), &request.host);
        let summary = format!("more budget for a call{model} at {host}: {budget}");
        Self { kind: ApprovalKind::Budget, summary, request, keys: ApprovalKeys::of_budget() }
    }
}

fn describe(intent: &Intent, content: &Content) -> ApprovalRequest {
    let facts = match intent {
        Intent::Request(facts) => facts,
        Intent::Tunnel(to) => return connection(to),
        Intent::Postgres(facts) => return connection(&facts.to),
    };
    let name = |text: &str| excerpt(text, MAX_NAME);
    let found = || facts.inspections.iter().map(|(_, details)| details);
    let names = |of: fn(&Details) -> Option<&Vec<String>>| {
        Vec::from_iter(found().filter_map(of).flatten().map(|it| name(it)))
    };
    let refs = match content {
        Content::Push(push) => Vec::from_iter(
            push.updates.iter().map(|it| RefUpdate { name: name(&it.name), ..it.clone() }),
        ),
        _ => Vec::from_iter((names(|it| it.refs.as_ref()).into_iter()).map(|name| RefUpdate {
            name,
            old: None,
            new: None,
        })),
    };
    // The server may act on either.
    let method = match facts.method_override.as_ref().filter(|it| **it != facts.method) {
        Some(other) => format!("{} or {other}", facts.method),
        None => facts.method.to_string(),
    };
    ApprovalRequest {
        method: Some(name(&method)),
        host: facts.origin.host.to_string(),
        port: facts.origin.port,
        path: Some(excerpt(facts.target.path(), MAX_PATH)),
        operation: None,
        repo: scope::repo_in_url(facts).map(|repo| name(&repo)),
        refs,
        mutations: names(|it| it.mutations.as_ref()),
        mcp_tools: match content {
            Content::Body { mcp_tools, .. } if facts.details(Inspector::Mcp).is_none() => {
                mcp_tools.iter().map(|it| name(it)).collect()
            }
            _ => names(|it| Some(&it.mcp_tools)),
        },
        model: found().find_map(|it| it.model.as_deref()).map(name),
        query_bytes: facts.target.query().map_or(0, str::len) as u64,
        body_bytes: match content {
            Content::Body { length, .. } => Some(*length as u64),
            _ => None,
        },
    }
}

fn connection(to: &Authority) -> ApprovalRequest {
    ApprovalRequest { host: to.host.to_string(), port: to.port, ..ApprovalRequest::default() }
}

/// Whether one of `needed` is for this ref or tool.
fn is_named(needed: &[Permission], shown: &str) -> bool {
    needed.iter().any(|permission| excerpt(permission.text(), MAX_NAME) == shown)
}

fn shortened(mut request: ApprovalRequest) -> ApprovalRequest {
    request.refs.truncate(MAX_LISTED);
    request.mutations.truncate(MAX_LISTED);
    request.mcp_tools.truncate(MAX_LISTED);
    request
}

/// The same for a retry with another body, query or commit, so that a denial covers those too.
fn topic(kind: ApprovalKind, request: &ApprovalRequest, needed: &[Permission]) -> String {
    let ApprovalRequest { method, host, port, path, repo, mutations, mcp_tools, .. } = request;
    // Neither another spelling nor another order makes a new question.
    let [path, repo] = [path, repo].map(|text| {
        let decoded = percent_decode_str(text.as_deref().unwrap_or_default()).decode_utf8_lossy();
        decoded.trim_end_matches('/').to_lowercase()
    });
    let [mutations, mcp_tools] = [mutations, mcp_tools].map(BTreeSet::from_iter);
    let needed = BTreeSet::from_iter(needed.iter().map(Permission::text));
    match kind {
        // A login to a database.
        ApprovalKind::Operation if method.is_none() => digest_of(&needed),
        ApprovalKind::Operation => digest_of(&(host, port, method, path, mutations, mcp_tools)),
        ApprovalKind::Push | ApprovalKind::Repo => digest_of(&(host, port, repo, needed)),
        _ => digest_of(&(kind, host, port)),
    }
}

fn summary(intent: &Intent, request: &ApprovalRequest, needed: &[Permission]) -> String {
    let facts = match intent {
        Intent::Request(facts) => facts,
        Intent::Tunnel(to) => return format!("a connection to {to} that Postern does not read"),
        Intent::Postgres(facts) => {
            return format!("{}: {facts}", request.operation.as_deref().unwrap_or_default());
        }
    };
    let ApprovalRequest { method, host, path, operation, repo, refs, .. } = request;
    let moves = listed(refs.iter().map(|it| (in_words(it), is_named(needed, &it.name))));
    if let Some(repo) = repo.as_ref().filter(|_| refs.iter().any(|it| it.new.is_some())) {
        let ids = match &refs[..] {
            [RefUpdate { old: Some(old), new: Some(new), .. }] => format!(" ({old:.7}..{new:.7})"),
            _ => String::new(),
        };
        return format!("{moves} in {repo} at {host}{ids}");
    }
    let quoted = |name: &String| format!("\"{}\"", name.replace('"', "\\\""));
    let tool = |name: &String| (format!("MCP tool {}", quoted(name)), is_named(needed, name));
    let tools = listed(request.mcp_tools.iter().map(tool));
    let model = request.model.as_ref().map(|name| format!("model {}", quoted(name)));
    let parts = [
        operation.clone().unwrap_or_default(),
        listed(request.mutations.iter().map(|name| (name.clone(), true))),
        tools,
        model.unwrap_or_default(),
        moves,
        if facts.websocket { "a WebSocket".into() } else { String::new() },
    ];
    let what = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(", ");
    let [method, path] = [method, path].map(|it| it.as_deref().unwrap_or_default());
    let colon = if what.is_empty() { "" } else { ": " };
    let sizes = match (request.query_bytes, request.body_bytes) {
        (0, Some(0)) => String::new(),
        (0, Some(body)) => format!(" (body of {body} bytes)"),
        (0, None) => " (large body)".into(),
        (query, Some(0)) => format!(" (query of {query} bytes)"),
        (query, Some(body)) => format!(" (query of {query} bytes, body of {body})"),
        (query, None) => format!(" (query of {query} bytes, large body)"),
    };
    format!("{what}{colon}{method} {}{path}{sizes}", facts.origin)
}

fn in_words(update: &RefUpdate) -> String {
    let is_none = |id: &Option<String>| id.as_ref().is_some_and(|id| id.bytes().all(|b| b == b'0'));
    let name = match update.name.strip_prefix("refs/heads/") {
        // Or the branch `refs/tags/v1` would read as the tag.
        Some(branch) if !branch.starts_with("refs/") => branch,
        _ => &update.name,
    };
    match () {
        _ if update.new.is_none() => format!("change {name}"),
        _ if is_none(&update.new) => format!("delete {name}"),
        _ => format!("push to {name}"),
    }
}

/// Each text comes with whether it must be shown. Repeats are left out.
fn listed(texts: impl Iterator<Item = (String, bool)>) -> String {
    let (mut shown, mut more) = (Vec::new(), 0);
    for (text, must_show) in texts {
        match shown.len() < if must_show { MAX_LISTED } else { MAX_IN_SUMMARY } {
            _ if shown.contains(&text) => {}
            true => shown.push(text),
            false => more += 1,
        }
    }
    if more > 0 { format!("{} and {more} more", shown.join(", ")) } else { shown.join(", ") }
}

fn digest_of(value: &impl serde::Serialize) -> String {
    digest([&serde_json::to_vec(value).expect("plain values always serialise")[..]])
}

/// Each part goes in with its length, so that no two lists have the same bytes.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    hex::encode(context.finish())
}
