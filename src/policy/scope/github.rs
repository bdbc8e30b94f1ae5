//! What starts one of GitHub's agents. They run outside the sandbox, cost money that Postern cannot
//! see, and can be sent to any repository.

use http::request::Parts;
use serde_json::value::RawValue;

use super::{Details, Facts, json};
use crate::domain::Refusal;
use crate::policy::path::Path;

/// An issue or a comment holds 65,536 characters, and a review may hold many comments.
pub const BODY_LIMIT: usize = 16 << 20;
const AGENTS: [&str; 7] = [
    "copilot",
    "copilot-swe-agent",
    "copilot-pull-request-reviewer",
    "claude",
    "anthropic-code-agent",
    "codex",
    "openai-code-agent",
];
/// How a bot's node id starts, in the new form and in the old.
const BOT_IDS: [&str; 2] = ["BOT_", "MDM6Qm90"];
/// What can be assigned or commented on, as it follows a repository in a path.
const SUBJECTS: [&str; 4] = ["issues", "pulls", "dependabot", "code-scanning"];
/// REST fields that may well be `copilot`, and name no account.
const NOT_ACCOUNTS: [&str; 8] = ["labels", "name", "title", "body", "head", "base", "path", "type"];

pub fn can_start_agent(facts: &Facts) -> bool {
    let is_harmless = |method: &http::Method| method.is_safe() || method == http::Method::DELETE;
    if is_harmless(&facts.method) && facts.method_override.iter().all(is_harmless) {
        return false;
    }
    let Ok(path) = Path::read(facts.target.path()) else { return true };
    let folded = path.folded();
    let mut segments = folded.split().split('/').skip_while(|it| !it.starts_with("repos"));
    let name_length = if segments.next() == Some("repos") { 2 } else { 1 };
    segments.nth(name_length).is_some_and(|subject| SUBJECTS.contains(&subject))
}

pub fn read(head: &Parts, body: &[u8]) -> Result<Details, Refusal> {
    let fields = ["agent_assignment", "assignee", "assignees", "reviewers", "body", "comments"];
    json::check_only_source(head, body, &fields)?;
    let starts_agent = !body.trim_ascii().is_empty() && is_in_rest(json::parse(body)?)?;
    Ok(Details { starts_agent, ..Details::default() })
}

fn is_in_rest(body: &RawValue) -> Result<bool, Refusal> {
    // A bare list is one of labels.
    let mut may_be_account = false;
    for string in json::strings(body) {
        let (text, is_key) = string?;
        if is_key {
            may_be_account = !NOT_ACCOUNTS.contains(&&*text);
        }
        if is_key && is_agent_field(&text)
            || mentions_agent(&text)
            || may_be_account && is_agent(&text)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// For a name or a string of a GraphQL mutation. A variable can stand in any field, so the field
/// makes no difference.
pub fn is_in_graphql(text: &str) -> bool {
    is_agent_field(text)
        || text == "requestCopilotCodeReview"
        || is_agent(text)
        || mentions_agent(text)
}

fn is_agent_field(name: &str) -> bool {
    ["agent_assignment", "agentAssignment"].iter().any(|it| name.eq_ignore_ascii_case(it))
}

/// Whether it is an agent's login or id. The only bots that can be assigned are agents.
fn is_agent(text: &str) -> bool {
    let text = text.trim();
    let login = text.to_ascii_lowercase();
    !text.contains(' ')
        && (AGENTS.contains(&&*login)
            || login.ends_with("[bot]")
            || BOT_IDS
                .iter()
                .any(|start| text.starts_with(start) && text.contains(char::is_lowercase)))
}

fn mentions_agent(markdown: &str) -> bool {
    if !markdown.contains(['@', '&']) {
        return false;
    }
    let text = rendered(markdown).to_ascii_lowercase();
    text.match_indices('@').any(|(at, _)| {
        let rest = &text[at + 1..];
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '-').unwrap_or(rest.len());
        // Not an email address, a team or a package's scope.
        !text[..at].ends_with(|c: char| c.is_ascii_alphanumeric())
            && !rest[end..].starts_with('/')
            && AGENTS.contains(&&rest[..end])
    })
}

/// GitHub looks for mentions once it has resolved references such as `&#64;`.
fn rendered(markdown: &str) -> String {
    let character = |name: &str| match name.strip_prefix('#') {
        Some(number) => char::from_u32(match number.strip_prefix(['x', 'X']) {
            Some(digits) => u32::from_str_radix(digits, 16).ok()?,
            None => number.parse().ok()?,
        }),
        None => (name == "commat").then_some('@'),
    };
    let mut parts = markdown.split('&');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let reference =
            part.split_once(';').and_then(|(name, rest)| Some((character(name)?, rest)));
        let (first, rest) = reference.unwrap_or(('&', part));
        text.push(first);
        text.push_str(rest);
    }
    text
}
