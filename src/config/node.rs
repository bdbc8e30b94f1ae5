//! The tables that set up a node: `[listen]`, `[ca]`, `[fleet]`, `[vault]`, `[upstream]`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::value::{Table, Value};
use super::{files, keys};
use crate::domain::{
    Authority, CaSettings, Fleet, Listen, ListenerTls, SecretRef, Segment, VaultAuth, VaultSettings,
};
use crate::policy::HostSet;
use crate::upstream::{CorporateProxy, UpstreamSettings};

/// Where Kubernetes mounts a pod's token and the cluster's CA.
pub const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn service_account_token() -> SecretRef<String> {
    SecretRef::File { base: Path::new("/").into(), path: format!("{SERVICE_ACCOUNT}/token") }
}

pub fn listen(table: &Table<'_>) -> Listen {
    let mut taken: Vec<(&str, SocketAddr)> = Vec::new();
    let mut listener = |key: &'static str, address: Ipv4Addr, port: u16| {
        let value = table.get(key);
        let own = match value {
            Some(value) if value.is_off() => return None,
            Some(value) => socket_address(value, None)?,
            None => (address, port).into(),
        };
        let clashes = |other: &SocketAddr| {
            let shares_address =
                other.ip() == own.ip() || other.ip().is_unspecified() || own.ip().is_unspecified();
            own.port() != 0 && other.port() == own.port() && shares_address
        };
        if let Some((other, _)) = taken.iter().find(|(_, other)| clashes(other)) {
            value
                .or(table.get(other))?
                .error::<()>(format!("`{key}` and `{other}` cannot share a port"));
        }
        taken.push((key, own));
        Some(own)
    };
    let listen = Listen {
        transparent: listener("transparent", Ipv4Addr::UNSPECIFIED, 15001),
        dns: listener("dns", Ipv4Addr::UNSPECIFIED, 15053),
        proxy: listener("proxy", Ipv4Addr::LOCALHOST, 3128),
        admin: listener("admin", Ipv4Addr::LOCALHOST, 15000),
        metrics: listener("metrics", Ipv4Addr::LOCALHOST, 9464),
        public_url: table.read("public_url", Value::url).map(|(url, _)| url),
        proxy_tls: pair(table, "proxy_tls"),
        admin_tls: pair(table, "admin_tls"),
        proxy_protocol_from: table.list("proxy_protocol_from", Value::range),
    };
    let may_be_clear = table.read("admin_in_clear", Value::flag).unwrap_or(false);
    let is_exposed = listen.admin.is_some_and(|address| !address.ip().to_canonical().is_loopback());
    if let Some(admin) = table
        .get("admin")
        .filter(|_| is_exposed && !may_be_clear && table.get("admin_tls").is_none())
    {
        admin.error_with::<()>(
            "the admin token would cross the network in the clear",
            "add admin_tls = { cert = \"file:…\", key = \"file:…\" }, or admin_in_clear = true if something else encrypts it".to_owned(),
        );
    }
    listen
}

fn socket_address(value: Value<'_>, default_port: Option<u16>) -> Option<SocketAddr> {
    let text = value.text_or_number()?.to_ascii_lowercase().replace("localhost", "127.0.0.1");
    let bare = || Some((text.parse::<IpAddr>().ok()?, default_port?).into());
    let address = text.parse().ok().or_else(bare);
    let wanted = "an address and a port, such as \"127.0.0.1:3128\" or \"[::1]:3128\"";
    address.or_else(|| value.expected(wanted))
}

fn pair(parent: &Table<'_>, key: &str) -> Option<ListenerTls> {
    parent.get(key)?;
    cert_and_key(&parent.table(key))
}

fn cert_and_key(table: &Table<'_>) -> Option<ListenerTls> {
    let [cert, key] = ["cert", "key"].map(|key| table.need(key)?.own_secret());
    Some(ListenerTls { cert: cert?, key: key? })
}

pub fn ca(top: &Table<'_>) -> Option<CaSettings> {
    let table = top.table("ca");
    if top.entries("ca").is_empty() {
        return None;
    }
    let previous = pair(&table, "previous");
    cert_and_key(&table).map(|ListenerTls { cert, key }| CaSettings { cert, key, previous })
}

pub fn fleet(top: &Table<'_>) -> Fleet {
    let table = top.table("fleet");
    let store = table.get("store");
    if let Some(store) =
        store.filter(|_| table.get("token_key").is_none() || top.get("ca").is_none())
    {
        store.warn(
            "a second node on this store would make its own token key or CA, and not serve this one's sessions",
            "give every node the same `token_key` and [ca]".to_owned(),
        );
    }
    // Hosts often reuse one private range, so nodes share addresses only if they are told to.
    let own_network = || {
        let name = store.and_then(|_| std::fs::read_to_string("/proc/sys/kernel/hostname").ok());
        name.map_or("local".to_owned(), |name| name.trim().to_owned())
    };
    Fleet {
        store: store.and_then(|value| match value.text()? {
            url if url.starts_with("postgres") => value.error(
                "the database's URL is a secret: put it in a variable or a file, and write store = \"env:DATABASE_URL\"",
            ),
            _ => value.own_secret(),
        }),
        token_key: table.read("token_key", Value::own_secret),
        secret_keys: table.list("secret_key", Value::own_secret),
        network: table
            .read("network", Value::parsed::<Segment>)
            .map_or_else(own_network, |name| name.to_string()),
        lease: table.duration_or("lease", Duration::from_secs(30)),
    }
}

pub fn vault(table: &Table<'_>) -> VaultSettings {
    VaultSettings {
        address: table.read("address", Value::private_url),
        namespace: table.read("namespace", Value::string),
        auth: table.read("auth", |_| login(&table.table("auth"))),
        refresh: table.duration_or("refresh", Duration::from_secs(60)),
        outage_grace: table.duration_or("outage_grace", Duration::from_secs(3600)),
    }
}

fn login(table: &Table<'_>) -> Option<VaultAuth> {
    let method = table.need("method")?.choice(keys::LOGINS)?;
    let mount = table.read("mount", Value::text).unwrap_or(method).trim_matches('/').to_owned();
    let outside = |value: Value<'_>| match value.own_secret()? {
        SecretRef::Vault { .. } => value.error("the vault's own credential cannot be stored in it"),
        SecretRef::Command(_) => value.error("the vault's own credential is an env: or a file:"),
        secret => Some(secret),
    };
    Some(match method {
        "token" => VaultAuth::Token { token: outside(table.need("token")?)? },
        "approle" => {
            let role_id = table.need("role_id").and_then(Value::string);
            VaultAuth::AppRole {
                mount,
                secret_id: outside(table.need("secret_id")?)?,
                role_id: role_id?,
            }
        }
        _ => {
            let jwt = table.read("jwt", outside).unwrap_or_else(service_account_token);
            VaultAuth::Kubernetes { mount, role: table.need("role")?.string()?, jwt }
        }
    })
}

pub fn upstream(table: &Table<'_>, watched: &mut Vec<PathBuf>) -> UpstreamSettings {
    let defaults = UpstreamSettings::default();
    let hosts = |key: &str| HostSet::from_iter(table.list(key, Value::parsed));
    let overrides = table.entries("connect_to").into_iter().filter_map(|entry| {
        let from = entry.accept(Authority::parse(entry.key, Some(443)))?;
        let to = entry.accept(Authority::parse(entry.text()?, Some(from.port)))?;
        Some((from, to))
    });
    let (credentials, bypass) =
        (table.read("proxy_credentials", Value::own_secret), hosts("no_proxy"));
    let resolves = table.read("proxy_resolves", Value::flag).unwrap_or(false);
    let proxy = table.read("proxy", |value| {
        if value.text()?.contains('@') {
            return value
                .error("give the proxy's user:password as a reference in `proxy_credentials`");
        }
        match value.url()? {
            (_, origin) if origin.tls => value
                .error("a corporate proxy is reached over http://, with TLS inside its tunnels"),
            (_, origin) => {
                Some(CorporateProxy { address: origin.authority(), credentials, resolves, bypass })
            }
        }
    });
    UpstreamSettings {
        extra_roots: table.list("extra_roots", |value| roots(value, watched)).concat(),
        private_hosts: hosts("private_hosts"),
        connect_to: overrides.collect(),
        proxy,
        resolvers: table.list("resolvers", |value| socket_address(value, Some(53))),
        connect_timeout: table.duration_or("connect_timeout", defaults.connect_timeout),
        response_timeout: table.duration_or("answer_timeout", defaults.response_timeout),
    }
}

fn roots(value: Value<'_>, watched: &mut Vec<PathBuf>) -> Option<Vec<CertificateDer<'static>>> {
    let path = value.path()?;
    let text = value.accept(files::read(&path))?;
    watched.push(path);
    let pem = text.trim_start_matches('\u{feff}').as_bytes();
    let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    roots
        .ok()
        .filter(|roots| !roots.is_empty())
        .or_else(|| value.error("the file is not a list of certificates in PEM"))
}
