//! The `[run]` table, which has a key for each flag of `postern run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::config::value::{Table, Value};
use crate::config::{Agent, lists};
use crate::domain::{Segment, Usd};
use crate::policy::{Effect, Rule, ServiceGlob};
use crate::sandbox::confine::PublishedPort;

#[derive(Debug, Clone, Default)]
pub struct RunFlags {
    pub profile: Option<String>,
    /// As typed, where `none` turns recognition off.
    pub agent_names: Vec<String>,
    /// Their rules and variables. Their services are granted only through `services`.
    pub agents: Vec<&'static Agent>,
    pub allow: Vec<String>,
    pub tunnel: Vec<String>,
    pub services: Vec<String>,
    /// A service, and a reference whose path starts at the working folder.
    pub secrets: Vec<(String, String)>,
    pub provider_tools: Vec<String>,
    pub budget: Option<Usd>,
    pub observe: Option<bool>,
    pub ask: Option<bool>,
    pub capture: Option<bool>,
    pub pool: Option<Segment>,
    pub ports: Vec<PublishedPort>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub hide: Vec<PathBuf>,
    pub reveal: Vec<PathBuf>,
    pub env: Vec<OsString>,
    pub timeout: Option<Duration>,
    pub audit: Option<PathBuf>,
    pub summary: Option<PathBuf>,
    pub quiet: Option<bool>,
}

#[derive(Debug, Clone, Default)]
pub struct RunSettings {
    pub flags: RunFlags,
    /// The keys that the file has, down to those of a table, as in `upstream.proxy` and `profile.ci`.
    pub keys: Vec<String>,
    /// The chosen profile's. It ends the command, which would otherwise go on with no network.
    pub max_lifetime: Option<Duration>,
}

impl RunFlags {
    /// Lists add up. A single value of `upper` replaces this one's.
    pub fn under(self, upper: Self) -> Self {
        fn both<T: PartialEq>(mut lower: Vec<T>, upper: Vec<T>) -> Vec<T> {
            for item in upper {
                lower.retain(|it| *it != item);
                lower.push(item);
            }
            lower
        }
        Self {
            profile: upper.profile.or(self.profile),
            agent_names: if upper.agent_names.is_empty() {
                self.agent_names
            } else {
                upper.agent_names
            },
            agents: upper.agents,
            allow: both(self.allow, upper.allow),
            tunnel: both(self.tunnel, upper.tunnel),
            services: both(self.services, upper.services),
            secrets: both(self.secrets, upper.secrets),
            provider_tools: both(self.provider_tools, upper.provider_tools),
            budget: upper.budget.or(self.budget),
            observe: upper.observe.or(self.observe),
            capture: upper.capture.or(self.capture),
            ask: upper.ask.or(self.ask),
            pool: upper.pool.or(self.pool),
            ports: both(self.ports, upper.ports),
            read: both(self.read, upper.read),
            write: both(self.write, upper.write),
            hide: both(self.hide, upper.hide),
            reveal: both(self.reveal, upper.reveal),
            env: both(self.env, upper.env),
            timeout: upper.timeout.or(self.timeout),
            audit: upper.audit.or(self.audit),
            summary: upper.summary.or(self.summary),
            quiet: upper.quiet.or(self.quiet),
        }
    }
}

pub fn read(top: &Table<'_>) -> RunSettings {
    let table = top.table("run");
    let texts = |key: &str| table.list(key, Value::string);
    let paths = |key: &str| table.list(key, path);
    let flags = RunFlags {
        profile: table.read("profile", Value::string),
        agent_names: table.list("agents", agent_name),
        agents: Vec::new(),
        allow: table.list("allow", |value| rule(value, Effect::Allow)),
        tunnel: table.list("tunnel", |value| rule(value, Effect::Tunnel)),
        services: table.list("services", |it| it.parsed::<ServiceGlob>().and_then(|_| it.string())),
        secrets: table.entries("secrets").into_iter().filter_map(secret).collect(),
        provider_tools: texts("provider_tools"),
        budget: table.read("budget_usd", Value::dollars),
        observe: table.read("observe", Value::flag),
        capture: table.read("capture", Value::flag),
        ask: table.read("ask", Value::flag),
        pool: table.read("pool", Value::parsed),
        ports: table.list("ports", |value| value.accept(value.text_or_number()?.parse())),
        read: paths("read"),
        write: paths("write"),
        hide: paths("hide"),
        reveal: paths("reveal"),
        env: texts("env").into_iter().map(Into::into).collect(),
        timeout: table.read("timeout", Value::duration),
        audit: table.read("audit", path),
        summary: table.read("summary", path),
        quiet: table.read("quiet", Value::flag),
    };
    let mut keys = Vec::new();
    for entry in top.at.entries() {
        keys.push(entry.key.to_owned());
        let inner = if entry.is_table() { entry.entries() } else { Vec::new() };
        keys.extend(inner.iter().map(|inner| format!("{}.{}", entry.key, inner.key)));
    }
    RunSettings { flags, keys, max_lifetime: None }
}

fn path(value: Value<'_>) -> Option<PathBuf> {
    let text = value.text()?;
    match text.strip_prefix("~/").or((text == "~").then_some("")) {
        Some(rest) => std::env::home_dir()
            .map(|home| home.join(rest))
            .or_else(|| value.error("HOME is not set")),
        None => value.path(),
    }
}

fn agent_name(value: Value<'_>) -> Option<String> {
    let name = value.text()?.to_ascii_lowercase();
    let mut names = Agent::all().iter().map(|agent| agent.name).chain(["none"]);
    match names.clone().any(|it| it == name) {
        true => Some(name),
        false => value.unknown("agent", &name, &mut names),
    }
}

fn rule(value: Value<'_>, effect: Effect) -> Option<String> {
    let text = value.text()?;
    match text.strip_prefix('@').map(|name| name.trim().to_ascii_lowercase()) {
        Some(name) if lists().contains_key(&name) => {}
        Some(name) => {
            value.unknown::<()>("built-in list", &name, lists().keys().map(String::as_str))?
        }
        None => drop(value.accept(Rule::parse(text, effect, value.span().rule(text)))?),
    }
    Some(text.into())
}

fn secret(entry: Value<'_>) -> Option<(String, String)> {
    entry.secret()?;
    let text = entry.text()?;
    let reference = match text.split_once(':') {
        Some((scheme, path)) if scheme.trim().eq_ignore_ascii_case("file") => {
            format!("file:{}", entry.folder().join(path.trim()).display())
        }
        _ => text.into(),
    };
    Some((entry.key.into(), reference))
}
