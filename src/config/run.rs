//! The flags of `postern run`, laid over a config.

mod layers;
mod settings;

use std::path::Path;
use std::sync::Arc;

use super::{Config, Diagnostic, Problems, preset_names, suggest};
use crate::domain::{Auth, Invalid, SecretRef};
use crate::policy::{Ceiling, Granted, Policy, Profile, RuleSet, RuleSource, Service, ServiceGlob};
pub use settings::{RunFlags, RunSettings, read};

/// Stands for a file's name in messages and audit lines.
const FLAGS: &str = "flags";
/// The key of the `github` preset when none of its variables is set.
pub const GH_LOGIN: &str = "command:gh auth token --hostname github.com";
/// Where the SDKs read these, and so where `--service vertex` does.
const PROJECT_VARIABLES: [&str; 2] = ["GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"];
pub const REGION_VARIABLES: [&str; 2] = ["GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"];

impl Config {
    /// The file if one is named, and no other, with the flags laid over it.
    pub fn for_run(path: Option<&Path>, flags: &RunFlags) -> Result<Self, Problems> {
        Self::load_or_empty(path)?.with_flags(flags)
    }

    pub fn load_or_empty(path: Option<&Path>) -> Result<Self, Problems> {
        if path.is_some() { Self::load(path) } else { Self::empty() }
    }

    /// A config whose one profile, `run`, is the chosen one with the flags added.
    ///
    /// A service that the flags name and the file lacks is made from the preset of that name.
    pub fn with_flags(&self, flags: &RunFlags) -> Result<Self, Problems> {
        let config = self.clone();
        let globs =
            flags.services.iter().map(|text| Ok((text.parse()?, RuleSource::new(text, FLAGS, 1))));
        let globs: Vec<(ServiceGlob, _)> = globs.collect::<Result<_, Invalid>>()?;
        let named =
            globs.iter().map(|(glob, _)| glob.service.clone()).filter(|name| !name.contains('*'));
        let named = named.chain(flags.secrets.iter().map(|(name, _)| name.to_ascii_lowercase()));
        let added = compile(flags, named.filter(|name| config.policy.service(name).is_none()))?;

        let mut services = Vec::new();
        for service in config.policy.services().iter().chain(added.services()) {
            let mut service = Service { index: services.len(), ..(**service).clone() };
            set_secret(&mut service, flags, config.policy.services().len())?;
            fix_placeholder(&mut service);
            services.push(Arc::new(service));
        }
        let mut profile = chosen(&config.policy, flags)?;
        if let Some(added) = added.profile("run") {
            profile.allow = both_rule_sets(&profile.allow, &added.allow);
            profile.tunnel = both_rule_sets(&profile.tunnel, &added.tunnel);
        }
        let run = RunSettings { max_lifetime: profile.max_lifetime.take(), ..config.run };
        profile.granted =
            Arc::new(Granted::new([&profile.granted.globs[..], &globs].concat(), &services));
        let policy = Policy::new(services, vec![Arc::new(profile)]);
        policy
            .profiles()
            .try_for_each(|profile| policy.check_narrowing(profile, &flags.services))?;
        Ok(Self { policy: Arc::new(policy), tests: Vec::new(), run, ..config })
    }
}

fn both_rule_sets(one: &RuleSet, other: &RuleSet) -> Arc<RuleSet> {
    Arc::new(RuleSet::new([one.rules(), other.rules()].concat()))
}

/// The flags' rules and presets, checked as a file's would be.
fn compile(
    flags: &RunFlags,
    presets: impl Iterator<Item = String>,
) -> Result<Arc<Policy>, Problems> {
    let mut services = toml::Table::new();
    for name in presets {
        if !preset_names().any(|preset| preset == name) {
            let message = format!("there is no service or preset {name:?}");
            return Err(Diagnostic::error(None, message)
                .help(suggest(&name, preset_names()))
                .into());
        }
        let mut service = if name == "vertex" { vertex_keys()? } else { toml::Table::new() };
        service.insert("preset".into(), name.clone().into());
        services.insert(name, service.into());
    }
    let (allow, tunnel) = (flags.allow.clone(), flags.tunnel.clone());
    let file = toml::toml! {
        service = services
        [profile.run]
        allow = allow
        tunnel = tunnel
    };
    Ok(Config::from_toml(&file.to_string(), Path::new(FLAGS))?.policy)
}

fn vertex_keys() -> Result<toml::Table, Invalid> {
    let values = |names: [&'static str; 2]| {
        names.into_iter().flat_map(std::env::var).filter(|it| !it.is_empty())
    };
    let project = values(PROJECT_VARIABLES).next().ok_or_else(|| {
        Invalid::new("`vertex` needs a project: set GOOGLE_CLOUD_PROJECT to its id")
    })?;
    let (mut keys, mut regions) =
        (toml::toml! { project = project }, Vec::from_iter(values(REGION_VARIABLES)));
    regions.dedup();
    keys.extend((!regions.is_empty()).then(|| ("region".to_owned(), regions.into())));
    Ok(keys)
}

/// Without `--secret`, a service made from a preset takes its key from the usual variable,
/// and GitHub's else from `gh`.
fn set_secret(service: &mut Service, flags: &RunFlags, in_file: usize) -> Result<(), Invalid> {
    let given = flags.secrets.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(&service.name));
    let of_agents = flags.agents.iter().flat_map(|agent| agent.key_variables(service));
    let is_set = |name: &&String| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let variable = service.env.iter().chain(of_agents).find(is_set).or(service.env.first());
    let text = match (given, variable) {
        (Some((_, text)), _) => text.clone(),
        (None, Some(name)) if service.index >= in_file && service.auth.is_none() => {
            let has_gh_login = &*service.name == "github" && !is_set(&name);
            if has_gh_login { GH_LOGIN.into() } else { format!("env:{name}") }
        }
        _ => return Ok(()),
    };
    let new = SecretRef::parse(&text, Path::new("."))?;
    match &mut service.auth {
        None => service.auth = Some(Auth::Key(new)),
        Some(auth) => auth.set_secret(new),
    }
    Ok(())
}

/// The same in every run, as agents ask their user to approve each new key. It is worth nothing
/// outside the run, whose proxy only its own sandbox can reach.
fn fix_placeholder(service: &mut Service) {
    // Runs in one project also share the file in which an agent finds its login.
    let is_kept = |auth: &Auth| {
        matches!(auth, Auth::Key(_) | Auth::WorkloadIdentity { .. }) || auth.login().is_some()
    };
    if service.auth.as_ref().is_some_and(is_kept) && service.fixed_placeholder.is_none() {
        let name = service.name.chars().filter(char::is_ascii_alphanumeric);
        let letters = name.chain("Placeholder".chars()).chain(std::iter::repeat('0'));
        service.fixed_placeholder = Some(service.shape.fill(letters));
    }
}

fn chosen(policy: &Policy, flags: &RunFlags) -> Result<Profile, Problems> {
    let name = flags.profile.as_deref().unwrap_or("default");
    let mut profile = Profile::clone(super::profile_named(policy, name)?);
    if let Some(most) = profile.max_budget.filter(|most| flags.budget > Some(*most)) {
        return Err(
            Invalid(format!("the profile `{name}` allows a budget of at most {most}")).into()
        );
    }
    profile.budget = flags.budget.or(profile.budget);
    profile.observe = flags.observe.unwrap_or(profile.observe);
    profile.capture = flags.capture.or(profile.capture);
    match flags.ask {
        Some(true) => profile.ask = Ceiling::unlimited(),
        Some(false) => profile.ask = Arc::default(),
        None => {}
    }
    profile.provider_tools.0.extend(flags.provider_tools.iter().cloned());
    for agent in &flags.agents {
        if !profile.agents.contains(&agent.name) {
            profile.agents.push(agent.name);
            agent.allow_in(&mut profile);
        }
    }
    // A run lasts as long as its command, however long that waits for its user.
    profile.base_of_run = Some(name.into());
    Ok(Profile { name: "run".into(), sources: Vec::new(), idle_timeout: None, ..profile })
}
