//! The TOML config: parsed, checked and compiled. Start at [`Config::load`].

/// The name and the text of each of these TOML files in a folder.
macro_rules! embed {
    ($folder:literal: $($name:literal)*) => {
        &[$(($name, include_str!(concat!($folder, "/", $name, ".toml")))),*]
    };
}

mod agent;
mod auth;
mod builtin;
mod capture;
mod case;
mod diagnostic;
mod docker;
mod events;
mod files;
mod issuer;
mod keys;
mod kubernetes;
mod lint;
mod lint_ceilings;
mod node;
mod oauth2;
mod prices;
mod profile;
mod redact;
mod run;
mod service;
#[cfg(test)]
mod tests;
mod value;
mod variables;
mod watched;
mod workload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use crate::policy::lists;
pub use agent::{Agent, Plan};
pub use builtin::{list_allowing, preset_names};
pub use case::{Case, DescribedRequest, Explanation};
pub use diagnostic::{Diagnostic, Problems, suggest};
pub use events::event_types;
pub use keys::schema;
pub use run::{GH_LOGIN, REGION_VARIABLES, RunFlags};

use crate::domain::{
    CaSettings, CaptureSettings, EventRetention, Fleet, JwtIssuer, KubernetesSettings, Listen,
    PriceSettings, SecretRef, VaultSettings, Webhook,
};
use crate::policy::{Policy, Profile};
use crate::sandbox::docker::DockerSettings;
use crate::upstream::UpstreamSettings;
use diagnostic::{Diagnostics, SourceFile};
use files::{included, read};
use value::{Table, Value};

/// Where a config is looked for when none is named, in this order.
pub const DEFAULT_PATHS: [&str; 2] = ["postern.toml", "/etc/postern/postern.toml"];

#[derive(Debug, Clone)]
pub struct Config {
    /// `None` if there is no file: nothing is allowed then.
    pub path: Option<PathBuf>,
    /// It was not named, and lies in a project. It may have come with untrusted code.
    pub is_projects: bool,
    /// The files that were read, and the folders in which an included file could appear.
    pub watched: Vec<PathBuf>,
    /// Of the text of its file and of those that it includes.
    pub digest: String,
    pub state_dir: PathBuf,
    /// Without one, standard output.
    pub audit: Option<PathBuf>,
    pub listen: Listen,
    pub issuers: Vec<JwtIssuer>,
    pub docker: Option<DockerSettings>,
    pub kubernetes: Option<KubernetesSettings>,
    pub ca: Option<CaSettings>,
    pub fleet: Fleet,
    pub vault: VaultSettings,
    pub upstream: UpstreamSettings,
    pub prices: PriceSettings,
    pub policy: Arc<Policy>,
    /// Without a number, one for each core.
    pub workers: Option<usize>,
    /// In bytes. Without a number, half of what the process may use.
    pub max_memory: Option<usize>,
    pub drain_timeout: Duration,
    pub upgrade_timeout: Duration,
    /// Without one, everything is kept.
    pub ledger_retention: Option<Duration>,
    pub event_retention: EventRetention,
    pub webhooks: Vec<Webhook>,
    pub capture: CaptureSettings,
    pub session_metrics: bool,
    /// Without one, a token made in the state folder.
    pub admin_token: Option<SecretRef<String>>,
    pub admin_read_token: Option<SecretRef<String>>,
    pub run: run::RunSettings,
    pub tests: Vec<Case>,
    pub warnings: Problems,
}

impl Config {
    /// The file that was named, or else the first of [`DEFAULT_PATHS`] that exists.
    pub fn locate(named: Option<&Path>) -> Option<PathBuf> {
        let mut usual = DEFAULT_PATHS.iter().map(Path::new);
        named.or_else(|| usual.find(|path| path.symlink_metadata().is_ok())).map(Path::to_owned)
    }

    /// Reads files only: no secret, and nothing from the network.
    pub fn load(named: Option<&Path>) -> Result<Self, Problems> {
        match Self::locate(named) {
            Some(path) => {
                let text = read(&path).map_err(|why| Diagnostic::error(None, why))?;
                Self::checked(&text, &path, is_projects(named, &path))
            }
            None => Self::empty(),
        }
    }

    fn empty() -> Result<Self, Problems> {
        Ok(Self { path: None, ..Self::from_toml("", Path::new(DEFAULT_PATHS[0]))? })
    }

    /// A best-effort reading of a file that may have errors. Only for finding a server and its secrets.
    pub fn despite_mistakes(named: Option<&Path>) -> Result<Self, Problems> {
        let Some(path) = Self::locate(named) else { return Self::empty() };
        let text = read(&path).map_err(|why| Diagnostic::error(None, why))?;
        Ok(Self::compile(&text, &path, is_projects(named, &path)).0)
    }

    /// `path` is for messages and relative paths. It need not exist.
    pub fn from_toml(text: &str, path: &Path) -> Result<Self, Problems> {
        Self::checked(text, path, false)
    }

    fn checked(text: &str, path: &Path, is_projects: bool) -> Result<Self, Problems> {
        let (config, warnings) = Self::compile(text, path, is_projects);
        Ok(Self { warnings: warnings?, ..config })
    }

    fn compile(text: &str, path: &Path, is_projects: bool) -> (Self, Result<Problems, Problems>) {
        let report = Diagnostics::new(!is_projects);
        let source = SourceFile::new(path, text);
        let tree = value::parse(&source, &report);
        // What is left of a broken file would give errors that are not there.
        let is_broken = report.count() > 0;
        let discarded = Diagnostics::new(!is_projects);
        let top = Value::root(&source, &tree, if is_broken { &discarded } else { &report })
            .table(keys::TOP);

        let mut watched = vec![std::path::absolute(path).unwrap_or(path.into())];
        let sources = included(&top, path, &mut watched);
        let trees: Vec<_> = sources.iter().map(|source| value::parse(source, &report)).collect();
        let others = sources
            .iter()
            .zip(&trees)
            .map(|(source, tree)| Value::root(source, tree, top.at.report).table(keys::INCLUDED));
        let others: Vec<Table<'_>> = others.collect();
        let files: Vec<&Table<'_>> = [&top].into_iter().chain(&others).collect();

        let service_entries = named(&files, "service");
        let services = service::read_all(&service_entries);
        let profiles = profile::read_all(
            &named(&files, "profile"),
            top.get("deny"),
            &services,
            &service_entries,
        );
        let wildcards = variables::check(&files, &services);
        let policy = Arc::new(Policy::new(services, profiles).with_wildcards(wildcards));
        let tests = files
            .iter()
            .flat_map(|file| file.list("test", |test| Case::read(test, &policy, &service_entries)));
        let config = Self {
            path: Some(path.into()),
            is_projects,
            digest: files::digest([&source].into_iter().chain(&sources)),
            state_dir: top.read("state_dir", Value::path).unwrap_or(source.dir.join("state")),
            audit: top.read("audit", |value| value.path().filter(|path| !path.ends_with("-"))),
            listen: node::listen(&top.table("listen")),
            issuers: issuer::read(&top),
            docker: docker::read(&top, &policy),
            kubernetes: kubernetes::read(&top, &policy),
            ca: node::ca(&top),
            fleet: node::fleet(&top),
            vault: node::vault(&top.table("vault")),
            upstream: node::upstream(&top.table("upstream"), &mut watched),
            prices: prices::read(&top),
            workers: top.read("workers", |value| value.count(1..=1024)).map(|count| count as usize),
            max_memory: top.read("max_memory", |value| value.size(64)),
            drain_timeout: top.duration_or("drain_timeout", Duration::from_secs(30)),
            upgrade_timeout: top.duration_or("upgrade_timeout", Duration::from_secs(3600)),
            ledger_retention: top.read("ledger_retention", Value::duration),
            event_retention: events::retention(&top),
            webhooks: events::webhooks(&top),
            capture: capture::read(&top.table("captures")),
            session_metrics: top.read("session_metrics", Value::flag).unwrap_or(true),
            admin_token: top.read("admin_token", Value::own_secret),
            admin_read_token: top.read("admin_read_token", Value::own_secret),
            run: run::read(&top),
            tests: tests.collect(),
            warnings: Problems::default(),
            policy,
            watched,
        };
        (config, report.finish())
    }
}

fn is_projects(named: Option<&Path>, located: &Path) -> bool {
    let is_here = |folder: &Path| {
        folder.canonicalize().is_ok_and(|it| std::env::current_dir().is_ok_and(|here| here == it))
    };
    let is_own = || {
        Path::new(DEFAULT_PATHS[1]).parent().is_some_and(is_here)
            || crate::files::user_config_folder().as_deref().is_some_and(is_here)
    };
    named.is_none() && located.is_relative() && !is_own()
}

/// The error suggests a name that exists.
pub fn profile_named<'a>(policy: &'a Policy, name: &str) -> Result<&'a Arc<Profile>, Diagnostic> {
    policy.profile(name).ok_or_else(|| {
        let help = suggest(name, policy.profiles().map(|profile| &*profile.name));
        Diagnostic::error(None, format!("there is no profile {name:?}")).help(help)
    })
}

/// The `[kind.NAME]` tables of all the files. No name may come twice.
fn named<'a>(files: &[&Table<'a>], kind: &str) -> Vec<Value<'a>> {
    let mut seen = BTreeMap::new();
    let mut entries: Vec<Value<'a>> = files.iter().flat_map(|file| file.entries(kind)).collect();
    entries.retain(|entry| {
        let name = entry.key;
        let is_plain = |b: u8| b.is_ascii_alphanumeric() || b"-_".contains(&b);
        let why = match seen.insert(name.to_ascii_lowercase(), entry.key_span()) {
            Some(first) => format!("the {kind} `{name}` is already defined at {first}"),
            None if (1..=64).contains(&name.len()) && name.bytes().all(is_plain) => return true,
            None => format!("the name of a {kind} is 1 to 64 letters, digits, `-` and `_`"),
        };
        entry.report.add(Diagnostic::error(Some(entry.key_span()), why));
        false
    });
    entries
}
