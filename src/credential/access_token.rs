//! What a request needs, beside the swap, when it carries a provider's access token.

use http::HeaderValue;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::swap;
use crate::domain::{Place, Refusal, Secret};

/// Anthropic takes an access token only in a request that names this beta.
pub const ANTHROPIC_OAUTH_BETA: &str = "oauth-2025-04-20";
const BETAS: &str = "anthropic-beta";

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

/// Any Google API can be told to bill another project than the one in its path. SDKs send the
/// header by themselves, so that is only dropped.
pub fn without_user_project(head: &mut Parts) -> Result<(), Refusal> {
    head.headers.remove("x-goog-user-project");
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes());
    match query.any(|(name, _)| name.replace(['$', '_'], "").eq_ignore_ascii_case("userProject")) {
        true => Err(Refusal::bad_request("a request cannot name another project to bill")),
        false => Ok(()),
    }
}
