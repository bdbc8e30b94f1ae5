//! `[kubernetes]`.

use std::path::Path;

use super::keys;
use super::node::{SERVICE_ACCOUNT, service_account_token};
use super::value::{Table, Value};
use super::watched::label_rules;
use crate::domain::{KubernetesSettings, is_dns_label};
use crate::policy::Policy;

pub fn read(top: &Table<'_>, policy: &Policy) -> Option<KubernetesSettings> {
    let table = top.get("kubernetes")?.table(keys::KUBERNETES);
    let namespace = |value: Value<'_>| {
        let rules = label_rules(&value.table(keys::NAMESPACE), policy);
        Some((value.accept(value.key.parse())?, rules))
    };
    let namespaces = table.need("namespace").map(Value::entries).unwrap_or_default();
    Some(KubernetesSettings {
        namespaces: namespaces.into_iter().filter_map(namespace).collect(),
        label_prefix: table.read("label_prefix", label_prefix).unwrap_or_default(),
        outage_grace: table.read("outage_grace", Value::duration).unwrap_or_default(),
        api: table.read("api", |value| value.tls_url().map(|(url, _)| url)),
        ca_file: (table.read("ca_file", Value::path))
            .unwrap_or_else(|| Path::new(SERVICE_ACCOUNT).join("ca.crt")),
        token: table.read("token", Value::own_secret).unwrap_or_else(service_account_token),
    })
}

fn label_prefix(value: Value<'_>) -> Option<String> {
    match value.text()?.strip_suffix('/') {
        Some(domain) if domain.split('.').all(is_dns_label) => value.string(),
        _ => value.expected("a domain and a slash, such as \"sandbox.users.io/\""),
    }
}
