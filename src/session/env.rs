//! The variables that make ordinary tools in a sandbox work through Postern.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::config::Agent;
use crate::domain::{Authority, Host, Invalid, Origin, PostgresLogin, Secret};
use crate::policy::{Permissions, Service};

/// Where `postern ca trust` leaves the public roots and Postern's CA, on every distribution.
pub const DEFAULT_CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

const CA_VARIABLES: [&str; 14] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// How a sandbox's traffic reaches Postern.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Way {
    /// Firewall rules redirect it
    #[default]
    Transparent,
    /// Its tools are told to use the proxy listener
    Connect,
    /// Its SDKs are given base URLs on the proxy listener
    Gateway,
}

pub struct Inputs<'a> {
    pub way: Way,
    pub token: &'a Secret,
    pub placeholders: Vec<(&'a Arc<Service>, &'a str)>,
    pub agents: Vec<&'static Agent>,
    /// Fills in the names of databases.
    pub permissions: Option<&'a Permissions>,
    /// The proxy listener, as the sandbox reaches it.
    pub proxy_url: Option<&'a Uri>,
    /// A path in the sandbox.
    pub ca_bundle: &'a str,
}

type Variables = BTreeMap<String, String>;

pub fn environment(inputs: &Inputs<'_>) -> Result<Variables, Invalid> {
    let token = inputs.token.expose();
    let mut env = Environment::default();
    env.set("POSTERN_TOKEN", token);
    let proxy_url = || {
        inputs.proxy_url.ok_or_else(|| {
            Invalid::new("this way of connecting needs the proxy listener: set `proxy` in [listen]")
        })
    };
    if inputs.way == Way::Gateway {
        let url = proxy_url()?.to_string();
        env.gateway(url.trim_end_matches('/'), inputs);
    } else {
        env.interception(inputs)?;
    }
    if inputs.way == Way::Connect {
        env.proxy(&Origin::of_url(proxy_url()?)?, token);
    }
    env.google(inputs);
    env.agents(inputs);
    match env.0.iter().find(|(name, value)| !is_name(name) || value.contains(char::is_control)) {
        Some((name, _)) => Err(Invalid(format!(
            "cannot set {name:?}: a variable has a name like API_KEY, and a value on one line"
        ))),
        None => Ok(env.0),
    }
}

#[derive(Default)]
struct Environment(Variables);

impl Environment {
    /// Where two services name one variable, the first has it.
    fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    fn interception(&mut self, inputs: &Inputs<'_>) -> Result<(), Invalid> {
        if !inputs.ca_bundle.starts_with('/') {
            return Err(Invalid::new("the CA bundle needs its absolute path in the sandbox"));
        }
        self.set("POSTERN_URL", "http://postern.internal");
        for name in CA_VARIABLES {
            self.set(name, inputs.ca_bundle);
        }
        let mut git = BTreeMap::new();
        for (service, placeholder) in &inputs.placeholders {
            self.credential(service, placeholder);
            for host in service.git_hosts() {
                git.entry(host.clone()).or_insert(*placeholder);
            }
            if let Some((name, url)) = service.kind.endpoint_variable() {
                self.set(name, url);
            }
        }
        let git =
            git.into_iter().flat_map(|(host, key)| git_settings(&Origin::new(host, true), key));
        self.git(git.collect());
        self.databases(inputs);
        Ok(())
    }

    /// The first has the variables that every client reads.
    fn databases(&mut self, inputs: &Inputs<'_>) {
        const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let mut first = None;
        for (service, placeholder) in &inputs.placeholders {
            let Some(postgres) = service.kind.postgres() else { continue };
            let Some(PostgresLogin { user, database }) =
                inputs.permissions.and_then(|it| it.login_to(postgres))
            else {
                continue;
            };
            let server @ Authority { host, port } = &postgres.servers[0];
            let [name, password, path] = [&*user, placeholder, &database]
                .map(|it| utf8_percent_encode(it, IN_URL).to_string());
            let url = format!("postgresql://{name}:{password}@{server}/{path}");
            postgres.url_env.iter().for_each(|variable| self.set(variable, url.clone()));
            let jdbc = format!("jdbc:postgresql://{server}/{path}?user={name}&password={password}");
            // An IPv6 address goes without its brackets.
            let host = if let Host::Ip(it) = host { it.to_string() } else { host.to_string() };
            first.get_or_insert([
                ("DATABASE_URL", url),
                ("JDBC_DATABASE_URL", jdbc),
                ("PGHOST", host),
                ("PGPORT", port.to_string()),
                ("PGUSER", user),
                ("PGDATABASE", database),
                ("PGPASSWORD", placeholder.to_string()),
                ("PGSSLROOTCERT", inputs.ca_bundle.into()),
            ]);
        }
        // Last, as a variable keeps its first value and `url_env` may name one of these.
        first.into_iter().flatten().for_each(|(variable, value)| self.set(variable, value));
    }

    /// Placeholders identify nobody, so here each key variable holds the token.
    fn gateway(&mut self, url: &str, inputs: &Inputs<'_>) {
        self.set("POSTERN_URL", url);
        for (service, _) in inputs.placeholders.iter().filter(|it| it.0.kind.postgres().is_none()) {
            self.credential(service, inputs.token.expose());
            for (name, path) in &service.base_url_env {
                self.set(name, format!("{url}/gateway/{}{path}", service.name));
            }
        }
    }

    fn credential(&mut self, service: &Service, key: &str) {
        for (name, value) in service.authenticator.variables(key) {
            self.set(name, value);
        }
        for name in &service.env {
            self.set(name, key);
        }
    }

    /// Google's SDKs read no token from a variable, so they are sent to ask Postern for one.
    fn google(&mut self, inputs: &Inputs<'_>) {
        if inputs.placeholders.iter().all(|(it, _)| it.authenticator.project().is_none()) {
            return;
        }
        if !self.0.contains_key("GEMINI_API_KEY") {
            self.set("GOOGLE_GENAI_USE_VERTEXAI", "true");
        }
        if inputs.way != Way::Gateway {
            for name in ["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"] {
                self.set(name, "postern.internal");
            }
            self.set("METADATA_SERVER_DETECTION", "assume-present");
        }
    }

    /// Comes last, so that no service loses a variable to an agent.
    fn agents(&mut self, inputs: &Inputs<'_>) {
        for agent in &inputs.agents {
            for (service, placeholder) in &inputs.placeholders {
                let is_gateway = inputs.way == Way::Gateway;
                let key = if is_gateway { inputs.token.expose() } else { placeholder };
                agent.key_variables(service).iter().for_each(|name| self.set(name, key));
            }
            agent.variables.iter().for_each(|(name, value)| self.set(name, value));
        }
    }

    fn git(&mut self, settings: Vec<(String, String)>) {
        if !settings.is_empty() {
            self.set("GIT_CONFIG_COUNT", settings.len().to_string());
        }
        for (index, (key, value)) in settings.into_iter().enumerate() {
            self.set(format!("GIT_CONFIG_KEY_{index}"), key);
            self.set(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
    }

    fn proxy(&mut self, proxy: &Origin, token: &str) {
        let scheme = if proxy.tls { "https" } else { "http" };
        let login = if token.is_empty() { String::new() } else { format!("postern:{token}@") };
        // Always with its port: curl assumes 1080 for a proxy.
        let url = format!("{scheme}://{login}{}", proxy.authority());
        let local = "localhost,127.0.0.1,::1";
        for (name, value) in [("http_proxy", &*url), ("https_proxy", &url), ("no_proxy", local)] {
            self.set(name, value);
            self.set(name.to_uppercase(), value);
        }
        self.set("NODE_USE_ENV_PROXY", "1");
        // Or git would first try without the token, and be refused.
        self.set("GIT_HTTP_PROXY_AUTHMETHOD", "basic");
        if !proxy.tls {
            // The JVM prints this variable at every start, so the token stays out of it.
            let Origin { host, port, .. } = proxy;
            let option =
                |scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}");
            self.set("JAVA_TOOL_OPTIONS", ["http", "https"].map(option).join(" "));
        }
    }
}

fn git_settings(origin: &Origin, placeholder: &str) -> [(String, String); 5] {
    let helper = format!("credential.{origin}.helper");
    let over_https = format!("url.{origin}/.insteadOf");
    let print = "printf \"username=x-access-token\\npassword=%s\\n\"";
    [
        // The empty value clears other helpers, which might offer a stale key or store this one.
        (helper.clone(), String::new()),
        (helper, format!("!f() {{ {print} {}; }}; f", shell_word(placeholder))),
        // Postern cannot put a secret into SSH.
        (over_https.clone(), format!("git@{}:", origin.host)),
        (over_https, format!("ssh://git@{}/", origin.host)),
        // Over HTTP/2, libcurl 7.88 (Debian 12's) corrupts or stalls some large pushes, to any server.
        (format!("http.{origin}.version"), "HTTP/1.1".into()),
    ]
}

/// For `eval` in any POSIX shell.
pub fn as_shell(variables: &Variables) -> String {
    variables.iter().map(|(name, value)| format!("export {name}={}\n", shell_word(value))).collect()
}

/// In the quoting that Compose, systemd, python-dotenv and a shell's `.` have in common.
pub fn as_dotenv(variables: &Variables) -> String {
    let line = |(name, value): (&String, &String)| {
        if !value.contains('\'') && !value.contains("\\\\") && !value.ends_with('\\') {
            return format!("{name}={}\n", shell_word(value));
        }
        let escape = |text: String, special| text.replace(special, &format!("\\{special}"));
        format!("{name}=\"{}\"\n", ['\\', '"', '$', '`'].into_iter().fold(value.clone(), escape))
    };
    variables.iter().map(line).collect()
}

fn shell_word(text: &str) -> String {
    match text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.,:/@%+=".contains(&b)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_any_value() {
        for value in
            ["", "plain", "two words", "it's", "\"$HOME\" `id` \\", "a\\\\b", "!f() { é; }"]
        {
            let variables = Variables::from([("NAME".into(), value.into())]);
            for text in [as_shell(&variables), as_dotenv(&variables)] {
                let script = format!("{text}printf %s \"$NAME\"");
                let output = Command::new("sh").args(["-c", &script]).output().unwrap();
                assert_eq!(output.stdout, value.as_bytes(), "{text}");
            }
        }
    }

    #[test]
    fn each_way_gets_only_what_it_needs() {
        let (token, url) = (Secret::new("token"), "http://egress.test".parse().unwrap());
        let variables = |way, proxy_url| {
            let (permissions, ca_bundle) = (None, "/ca");
            let (token, placeholders, agents) = (&token, Vec::new(), Vec::new());
            environment(&Inputs {
                way,
                token,
                placeholders,
                agents,
                permissions,
                proxy_url,
                ca_bundle,
            })
        };
        assert!(!variables(Way::Transparent, Some(&url)).unwrap().contains_key("https_proxy"));
        assert!(!variables(Way::Gateway, Some(&url)).unwrap().contains_key("SSL_CERT_FILE"));
        let connect = variables(Way::Connect, Some(&url)).unwrap();
        assert_eq!(connect["HTTPS_PROXY"], "http://postern:token@egress.test:80");
        assert!(variables(Way::Connect, None).is_err());
    }
}
