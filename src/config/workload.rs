//! A service's `workload_identity` table.

use http::Uri;

use super::value::{Table, Value};
use crate::domain::{Auth, Federation, FederationProvider};

const TOKEN_TYPE: &str = "subject_token_type";
const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";

/// What one provider's token endpoint takes.
struct Endpoint {
    name: &'static str,
    provider: FederationProvider,
    url: &'static str,
    needed: [&'static str; 2],
    optional: &'static [&'static str],
}

static ENDPOINTS: [Endpoint; 2] = [
    Endpoint {
        name: "anthropic",
        provider: FederationProvider::Anthropic,
        url: "https://api.anthropic.com/v1/oauth/token",
        needed: ["federation_rule_id", "organization_id"],
        optional: &["service_account_id", "workspace_id"],
    },
    Endpoint {
        name: "openai",
        provider: FederationProvider::Openai,
        url: "https://auth.openai.com/oauth/token",
        needed: ["identity_provider_id", "service_account_id"],
        optional: &[TOKEN_TYPE],
    },
];

impl Endpoint {
    fn keys(&self) -> impl Iterator<Item = &'static str> {
        self.needed.into_iter().chain(self.optional.iter().copied())
    }
}

/// `whole` is the table as a value, for a mistake that lies in no one key.
pub fn read(service: &Table<'_>, whole: Value<'_>) -> Option<Auth> {
    let name = service.read("provider", Value::text);
    let Some(endpoint) = ENDPOINTS.iter().find(|it| Some(it.name) == name) else {
        return whole.error_with(
            "`workload_identity` goes with the presets \"anthropic\" and \"openai\"",
            "for another service, use oauth2 = { grant = \"token_exchange\" }".to_owned(),
        );
    };
    let table = service.table("workload_identity");
    for key in ENDPOINTS.iter().flat_map(Endpoint::keys) {
        if let Some(stray) = table.get(key).filter(|_| !endpoint.keys().any(|own| own == key)) {
            stray.error::<()>(format!("{} takes no `{key}`", endpoint.name));
        }
    }
    let needed = endpoint.needed.map(|key| table.need(key));
    let token = service.need("secret").and_then(Value::secret);
    let given = endpoint.keys().filter_map(|key| Some((key, table.read(key, Value::string)?)));
    let mut fields = Vec::from_iter(given);
    if endpoint.optional.contains(&TOKEN_TYPE) && table.get(TOKEN_TYPE).is_none() {
        fields.push((TOKEN_TYPE, JWT.into()));
    }
    let token_url = table.read("token_url", Value::private_url);
    let token_url = token_url.unwrap_or(Uri::from_static(endpoint.url));
    let federation = Box::new(Federation { provider: endpoint.provider, token_url, fields });
    let token = token.filter(|_| needed.iter().all(Option::is_some))?;
    Some(Auth::WorkloadIdentity { token, federation })
}
