//! Where a service's credential comes from, how it is presented, and the bucket of an S3 service.

use std::collections::BTreeMap;

use http::Uri;

use super::value::{Table, Value};
use super::{oauth2, service, workload};
use crate::domain::{Auth, Authenticator, Authority, Bucket, FederationProvider, Origin, Template};

/// `None` for a service that has no credential.
pub fn read(table: &Table<'_>) -> Option<Auth> {
    let mut methods = ["aws", "oauth2", "github_app", "google", "workload_identity"]
        .into_iter()
        .filter_map(|key| table.get(key).filter(|method| !method.is_off()));
    let Some(method) = methods.next() else {
        return table.read("secret", Value::secret).map(Auth::Key);
    };
    if let Some(second) = methods.next() {
        return second
            .error(format!("a service cannot have both `{}` and `{}`", method.key, second.key));
    }
    if method.key == "aws" {
        return Some(Auth::Aws { keys: table.read("secret", Value::secret) });
    }
    if method.key == "google" {
        method.flag()?;
        return Some(Auth::Google { credentials: table.read("secret", Value::secret) });
    }
    if method.key == "workload_identity" {
        return workload::read(table, method);
    }
    if method.key == "oauth2" {
        return oauth2::read(table, method).map(Box::new).map(Auth::OAuth2);
    }
    let (secret, table) = (table.need("secret").and_then(Value::secret), table.table(method.key));
    let id = |key: &str| table.need(key)?.text_or_number().map(str::to_owned);
    let app_id = id("app_id");
    let installation = table
        .need("installation_id")
        .and_then(|value| value.accept(value.text_or_number()?.parse()));
    let permissions = table.entries("permissions").into_iter().filter_map(|entry| {
        Some((entry.key.to_owned(), entry.choice(&["read", "write", "admin"])?.to_owned()))
    });
    Some(Auth::GitHubApp {
        permissions: BTreeMap::from_iter(permissions),
        api_url: table
            .read("api_url", Value::private_url)
            .unwrap_or(Uri::from_static("https://api.github.com")),
        app_id: app_id?,
        installation_id: installation?,
        private_key: secret?,
    })
}

pub fn authenticator(table: &Table<'_>, auth: Option<&Auth>) -> Option<Authenticator> {
    if table.get("google").is_some_and(|it| !it.is_off()) {
        return service::google::project(table).map(Authenticator::Google);
    }
    if let Some(stray) = table.get("project") {
        return stray.error("`project` goes with preset = \"vertex\"");
    }
    if let Some(Auth::WorkloadIdentity { federation, .. }) = auth
        && federation.provider == FederationProvider::Anthropic
    {
        return Some(Authenticator::AnthropicOAuth);
    }
    let Some(name) = table.get("aws").filter(|name| !name.is_off()) else {
        return Some(Authenticator::Token);
    };
    let signing_name = word(name);
    Some(Authenticator::SigV4 { region: region(table)?, signing_name: signing_name? })
}

pub fn region(table: &Table<'_>) -> Option<String> {
    word(table.need("region")?)
}

/// It becomes part of a host name or of a signature's scope.
pub fn word(value: Value<'_>) -> Option<String> {
    let word = value.text()?.to_ascii_lowercase();
    if word.len() <= 40 && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-') {
        return Some(word);
    }
    value.error(format!("`{}` holds only letters, digits and `-`", value.key))
}

/// The bucket, and the origins that serve it. The first of them takes the bucket in the path.
pub fn bucket(table: &Table<'_>) -> Option<(Bucket, Vec<Origin>)> {
    let prefixes = table.list("prefixes", prefix);
    if let Some(list) = table.get("prefixes").filter(|list| list.items().is_empty()) {
        list.error::<()>("a bucket needs at least one prefix");
    }
    let (at, region) = (table.need("bucket"), region(table));
    let (at, region) = (at?, region?);
    let name = at.text()?.trim_start_matches("s3://").trim_end_matches('/').to_owned();
    let is_plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-.".contains(&b);
    if !(3..=63).contains(&name.len()) || !name.bytes().all(is_plain) {
        return at.error("a bucket's name is 3 to 63 small letters, digits, `-` and `.`");
    }
    let origins = match table.get("endpoint") {
        Some(endpoint) => match endpoint.tls_url()? {
            (url, origin) if url.path() == "/" => vec![origin],
            _ => {
                return endpoint
                    .error("an endpoint has no path: the bucket's name goes in `bucket`");
            }
        },
        None => amazon_origins(at, &name, &region)?,
    };
    // Amazon's certificates do not cover a bucket with a dot in its name.
    let in_host = origins.get(1).filter(|_| !name.contains('.'));
    let endpoint = in_host.unwrap_or(&origins[0]).clone();
    let kms_keys = table.list("kms_keys", Value::string);
    Some((Bucket { name, endpoint, path_style: in_host.is_none(), prefixes, kms_keys }, origins))
}

fn amazon_origins(at: Value<'_>, bucket: &str, region: &str) -> Option<Vec<Origin>> {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let hosts = [format!("s3.{region}.{domain}"), format!("s3.{domain}")];
    let origins = hosts.iter().flat_map(|host| [host.clone(), format!("{bucket}.{host}")]);
    origins
        .map(|host| Some(Origin::new(at.accept(Authority::parse(&host, Some(443)))?, true)))
        .collect()
}

/// Without its final slash, `sessions/{id}` would open `sessions/a1` to the session `a`.
fn prefix(value: Value<'_>) -> Option<Template> {
    let text = value.text()?.trim_end_matches('*').trim_matches('/');
    if text.split('/').any(|part| ["", ".", ".."].contains(&part) || part.contains('*')) {
        return value.error("a prefix is a folder, such as \"sessions/{id}/\"");
    }
    value.accept(format!("{text}/").parse())
}
