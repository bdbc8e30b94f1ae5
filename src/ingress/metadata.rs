//! The part of Google's metadata server that its SDKs use to get a token. They get the placeholder.

use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::json;

use crate::credential::google::METADATA_FLAVOR;
use crate::domain::{Code, Refusal};
use crate::session::SessionSnapshot;

const ROOT: &str = "/computeMetadata/v1/";
/// For an address at gserviceaccount.com, SDKs would ask Google about the account.
const EMAIL: &str = "sandbox@postern.internal";
const LIFETIME_SECONDS: u32 = 3600;
const JSON: &str = "application/json";
const TEXT: &str = "text/plain";

/// Python's SDK first asks for `/`, to see whether there is such a server.
pub fn is_asked(head: &Parts) -> bool {
    let ((name, flavor), path) = (METADATA_FLAVOR, head.uri.path());
    head.method == Method::GET
        && (path == "/" || path.starts_with(ROOT))
        && head.headers.get(name).is_some_and(|it| it == flavor)
}

/// The status, the content type and the body.
pub fn look_up(
    snapshot: &SessionSnapshot,
    path: &str,
) -> Result<(StatusCode, &'static str, String), Refusal> {
    let issued = snapshot.placeholders();
    let found = issued.iter().find_map(|it| Some((it, it.service.authenticator.project()?)));
    let (issued, project) = found
        .ok_or_else(|| Refusal::new(Code::NotAllowed, "this session has no service at Google"))?;
    let path = path.strip_prefix(ROOT).unwrap_or("").trim_end_matches('/');
    let found = match Vec::from_iter(path.splitn(5, '/'))[..] {
        [""] | ["instance"] => Some((TEXT, String::new())),
        ["project", "project-id"] => Some((TEXT, project.id.clone())),
        ["universe", "universe-domain" | "universe_domain"] => {
            Some((TEXT, "googleapis.com".into()))
        }
        ["instance", "service-accounts", _] => {
            let account = json!({ "aliases": ["default"], "email": EMAIL, "scopes": [] });
            Some((JSON, account.to_string()))
        }
        ["instance", "service-accounts", _, "email"] => Some((TEXT, EMAIL.into())),
        ["instance", "service-accounts", _, "token"] => {
            let token = json!({
                "access_token": issued.placeholder,
                "expires_in": LIFETIME_SECONDS,
                "token_type": "Bearer",
            });
            Some((JSON, token.to_string()))
        }
        _ => None,
    };
    let status = if found.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let (kind, body) = found.unwrap_or((TEXT, "Postern gives only an access token here\n".into()));
    Ok((status, kind, body))
}
