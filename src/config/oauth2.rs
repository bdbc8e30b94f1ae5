//! A service's `oauth2` table.

use http::Uri;

use super::keys;
use super::value::{Table, Value};
use crate::domain::{OAuth2, OAuthGrant, OAuthSettings, Origin, Template, VarValue};

const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
const GRANTS: &[&str] = &["client_credentials", "refresh_token", "token_exchange"];
/// The keys that belong to one grant.
const OWN_KEYS: [(&str, &[&str]); 2] = [
    ("refresh_token", &["account", "issuer", "authorization_url", "device_url", "redirect_url"]),
    ("token_exchange", &["subject_token", "subject_token_type"]),
];

/// `whole` is the table as a value, for a mistake that lies in no one key.
pub fn read(service: &Table<'_>, whole: Value<'_>) -> Option<OAuth2> {
    let mut table = service.table("oauth2");
    service.all("oauth2").skip(1).for_each(|preset| table.fall_back_on(preset.table(keys::OAUTH2)));
    let name = table.get("grant").map_or(Some(GRANTS[0]), |value| value.choice(GRANTS))?;
    for (grant, keys) in OWN_KEYS.into_iter().filter(|(grant, _)| *grant != name) {
        for value in keys.iter().filter_map(|key| table.get(key)) {
            value.error::<()>(format!("`{}` goes only with grant = \"{grant}\"", value.key));
        }
    }
    let has = |key: &str| table.get(key).is_some();
    let as_typed = |value: Value<'_>| value.private_url().and_then(|_| value.string());
    let client = OAuthSettings {
        token_url: table.read("token_url", Value::private_url),
        client_id: table.read("client_id", Value::text_or_number).map(str::to_owned),
        scopes: table.list("scopes", Value::string),
        audience: table.read("audience", Value::string),
        resource: table.read("resource", Value::string),
        issuer: table.read("issuer", as_typed),
        authorization_url: table.read("authorization_url", Value::private_url),
        device_url: table.read("device_url", Value::private_url),
        redirect_url: table.read("redirect_url", loopback_url),
    };
    let client_secret = service.read("secret", Value::secret);
    let grant = match name {
        "refresh_token" => {
            if !has("token_url") && !has("issuer") {
                let Some(resource) = table.get("resource") else {
                    return whole.error(
                        "a login needs `token_url`, `issuer`, or an MCP server's URL in `resource`",
                    );
                };
                resource.private_url()?;
                if let Some(secret) = service.get("secret") {
                    return secret.error(
                        "the MCP server could name any server to send this to: add `issuer` or `token_url`",
                    );
                }
            } else if !has("issuer") {
                table.need("client_id")?;
            }
            let account = table.get("account").map_or_else(|| "default".parse().ok(), account);
            OAuthGrant::RefreshToken { account: account? }
        }
        "token_exchange" => {
            let (url, subject) = (table.need("token_url"), table.need("subject_token"));
            let subject_type =
                table.read("subject_token_type", Value::text).unwrap_or(ACCESS_TOKEN);
            url?;
            OAuthGrant::TokenExchange {
                subject: subject?.secret()?,
                subject_type: subject_type.into(),
            }
        }
        _ => {
            let needed = [service.need("secret"), table.need("token_url"), table.need("client_id")];
            needed.iter().all(Option::is_some).then_some(OAuthGrant::ClientCredentials)?
        }
    };
    if client_secret.is_some() {
        table.need("client_id")?;
    }
    Some(OAuth2 { grant, client_secret, client })
}

fn account(value: Value<'_>) -> Option<Template> {
    let template: Template = value.parsed()?;
    value.accept(template.as_str().replace(['{', '}'], "x").parse::<VarValue>())?;
    Some(template)
}

fn loopback_url(value: Value<'_>) -> Option<Uri> {
    match value.url()? {
        (url, origin @ Origin { tls: false, .. }) if origin.is_confidential() => Some(url),
        _ => value.expected("a URL on this machine, such as \"http://127.0.0.1:8976/callback\""),
    }
}
