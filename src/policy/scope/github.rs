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
/// Top-level REST fields that may well hold `copilot`, and name no account.
const NOT_ACCOUNTS: [&str; 9] =
    ["labels", "name", "title", "body", "comments", "head", "base", "path", "type"];
/// Stands on each side of a resolved reference. Markdown's escapes have it too, as in `a\-b`.
const MAY_VANISH: char = '\\';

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
    let starts_agent = !body.trim_ascii().is_empty() && is_in_rest(head, json::parse(body)?)?;
    Ok(Details { starts_agent, ..Details::default() })
}

fn is_in_rest(head: &Parts, body: &RawValue) -> Result<bool, Refusal> {
    if !json::is_object(body) {
        return is_in_value(body, !head.uri.path().ends_with("/labels"));
    }
    for (key, value) in json::members(body) {
        let key: String = serde_json::from_str(key.get()).map_err(json::unreadable)?;
        if is_agent_field(&key) || is_in_value(value, !NOT_ACCOUNTS.contains(&&*key))? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_in_value(value: &RawValue, may_be_account: bool) -> Result<bool, Refusal> {
    for string in json::strings(value) {
        let (text, is_key) = string?;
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
        let before_word = text[..at].trim_end_matches(|c: char| c.is_ascii_alphanumeric());
        // In HTML, `&nbsp` is a space.
        let is_email = before_word.len() < at && !before_word.ends_with('&');
        let after = |name: &&str| {
            let next = |rest, c| str::trim_start_matches(rest, MAY_VANISH).strip_prefix(c);
            name.chars().try_fold(&text[at + 1..], next)
        };
        // As a longer name, a team or a package's scope does.
        let goes_on = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '/');
        !is_email && AGENTS.iter().filter_map(after).any(|rest| !rest.starts_with(goes_on))
    })
}

/// GitHub looks for mentions once it has resolved references such as `&#64;`. HTML resolves some that
/// Markdown leaves, such as `&#64`, so a reference can be a part of a name or the end of one.
fn rendered(markdown: &str) -> String {
    let mut parts = markdown.split('&');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match reference(part) {
            Some((character, rest)) => {
                text.extend([MAY_VANISH, character, MAY_VANISH]);
                text.push_str(rest);
            }
            None => text.extend(["&", part]),
        }
    }
    text
}

/// The character that `text` spells after a `&`, and what follows it.
fn reference(text: &str) -> Option<(char, &str)> {
    let Some(number) = text.strip_prefix('#') else {
        return Some(('@', text.strip_prefix("commat;")?));
    };
    let (number, radix) = number.strip_prefix(['x', 'X']).map_or((number, 10), |hex| (hex, 16));
    let rest = number.trim_start_matches(|c: char| c.is_digit(radix));
    let code = u32::from_str_radix(&number[..number.len() - rest.len()], radix).ok()?;
    Some((char::from_u32(code)?, rest.strip_prefix(';').unwrap_or(rest)))
}
