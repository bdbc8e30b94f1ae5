//! What a request needs, beside the swap, when it carries Anthropic's or Google's credential.

use http::HeaderValue;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::swap;
use crate::domain::{Place, Refusal, Secret};

/// Anthropic takes an access token only in a request that names this beta.
pub const ANTHROPIC_OAUTH_BETA: &str = "oauth-2025-04-20";
const BETAS: &str = "anthropic-beta";
/// Google's system parameters that choose only the form of a response. Each follows a `$`.
const OF_THE_RESPONSE: [&str; 4] = ["alt", "fields", "prettyPrint", ".xgafv"];

/// SDKs send the placeholder as an API key, which is no place for an access token.
pub fn for_anthropic(head: &mut Parts, bearer: &Place, token: &Secret) -> Result<(), Refusal> {
    head.headers.remove("x-api-key");
    head.headers.remove(AUTHORIZATION);
    let lists = head.headers.get_all(BETAS).iter().map(HeaderValue::as_bytes);
    let own = lists.flat_map(|list| list.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    let oauth = ANTHROPIC_OAUTH_BETA.as_bytes();
    let all = Vec::from_iter(own.filter(|it| !it.is_empty() && *it != oauth).chain([oauth]));
    let all = HeaderValue::from_bytes(&all.join(&b','))
        .map_err(|_| Refusal::bad_request("`anthropic-beta` is not a list of names"))?;
    head.headers.insert(BETAS, all);
    swap::add(head, std::slice::from_ref(bearer), token.expose())
}

/// Any Google API can be told to bill another project than the one in its path. SDKs send that header
/// by themselves, so it is only dropped. Parameters such as `$userProject`, `$httpHeaders` and
/// `$httpMethod` would make it another request than the one that was evaluated.
pub fn for_google(head: &mut Parts) -> Result<(), Refusal> {
    head.headers.remove("x-goog-user-project");
    let changes_request = |name: &str| match name.strip_prefix('$') {
        Some(name) => !OF_THE_RESPONSE.contains(&name),
        None => name.replace('_', "").eq_ignore_ascii_case("userProject"),
    };
    let parts = head.uri.query().unwrap_or("").split(';');
    let mut query = parts.flat_map(|part| form_urlencoded::parse(part.as_bytes()));
    match query.find(|(name, _)| changes_request(name)) {
        Some((name, _)) => Err(Refusal::bad_request(format!(
            "Google would take the parameter {:?} for a change of the request",
            format!("{name:.40}")
        ))
        .fix("send the request without it")),
        None => Ok(()),
    }
}
