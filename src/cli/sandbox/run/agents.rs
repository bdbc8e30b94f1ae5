//! Which agents the command runs, and which services they get.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::bail;
use clap::builder::{PossibleValue, PossibleValuesParser};
use nix::sys::memfd::{MFdFlags, memfd_create};
use zeroize::Zeroizing;

use super::view::expand;
use crate::cli::block_on;
use crate::cli::user_files::UserFiles;
use crate::config::{Agent, Config, RunFlags};
use crate::domain::{LoginName, Secret};
use crate::policy::{Cost, Policy, Profile, Service};
use crate::sandbox::confine::nofollow;
use crate::server::RunStore;

/// The value of `--agent` that turns recognition off.
const NONE: &str = "none";

pub fn names() -> PossibleValuesParser {
    let agents = Agent::all().iter().map(|agent| PossibleValue::new(agent.name));
    PossibleValuesParser::new(agents.chain([PossibleValue::new(NONE)]))
}

#[derive(Default)]
pub struct AddedAgents {
    /// One for each agent that is left without a service.
    pub warnings: Vec<String>,
    /// Keys from agents' own logins, in memory. The flags name them, so they must outlive the run.
    keys: Vec<File>,
}

/// Adds the command's agents to `flags`. `policy` is what the flags give without them.
pub fn add(
    flags: &mut RunFlags,
    command: &[OsString],
    policy: &Policy,
    user: &UserFiles,
) -> anyhow::Result<AddedAgents> {
    let mut added = AddedAgents::default();
    let Some(profile) = policy.profile("run") else { return Ok(added) };
    let (is_named, has_services) = (!flags.agent_names.is_empty(), !flags.services.is_empty());
    let agents = match is_named {
        true => flags.agent_names.iter().filter_map(|name| Agent::named(name)).collect(),
        false => Vec::from_iter(recognise(command, flags, profile, policy)),
    };
    for agent in agents {
        flags.agents.push(agent);
        let presets = agent.services.keys().map(|name| Config::sample_of_preset(name));
        let presets: Vec<Arc<Service>> = presets.collect::<Result<_, _>>()?;
        // A word of the command never adds to a choice of provider, such as Bedrock for Claude Code.
        if agent.is_served(profile, policy.services())
            || !is_named && calls_models(profile, policy)
            // An agent that is given a key would spend that in place of its subscription.
            || flags.reveal.iter().any(|path| agent.has_login_at(path))
        {
            continue;
        }
        if let Some(plan) = chosen_plan(agent, flags, policy, user)? {
            flags.services.push(plan.into());
            continue;
        }
        let has_key = |(name, preset): &(&String, &Arc<Service>)| match policy.service(name) {
            Some(declared) => agent.uses(declared),
            None => variables(agent, preset).any(is_set),
        };
        let keyed: Vec<_> = agent.services.keys().zip(&presets).filter(has_key).collect();
        flags.services.extend(keyed.iter().map(|(name, _)| (*name).clone()));
        if !keyed.is_empty() {
            continue;
        }
        match key_in_login(agent, user)?.zip(agent.services.keys().next()) {
            Some((key, service)) => {
                let reference = format!("file:{}", nofollow::path_of(&key).display());
                flags.secrets.push((service.clone(), reference));
                flags.services.push(service.clone());
                added.keys.push(key);
            }
            None => added.warnings.push(without_key(agent, &presets, profile, has_services)?),
        }
    }
    Ok(added)
}

/// The service of the agent's plan, if the user has logged in to it and gave this agent no key. A
/// provider's usual variable does not count, as it is often set for other programs.
fn chosen_plan(
    agent: &'static Agent,
    flags: &RunFlags,
    policy: &Policy,
    user: &UserFiles,
) -> anyhow::Result<Option<&'static str>> {
    let is_given = |(service, own): (&String, &Vec<String>)| {
        own.iter().any(is_set) || flags.secrets.iter().any(|it| it.0.eq_ignore_ascii_case(service))
    };
    let Some(plan) = agent.plan.as_ref().filter(|_| !agent.services.iter().any(is_given)) else {
        return Ok(None);
    };
    let account = match policy.service(&plan.preset) {
        None => Some("default"),
        Some(own) if plan.is_of(own) => {
            own.auth.as_ref().and_then(|it| Some(it.login()?.1.as_str()))
        }
        Some(_) => None,
    };
    let Some(account) = account.and_then(|it| it.parse().ok()) else { return Ok(None) };
    let name = LoginName { service: plan.preset.parse()?, account };
    let runs = RunStore::in_state(&user.state);
    Ok(block_on(runs.has_login(&name))?.then_some(&plan.preset))
}

/// The key with which the agent is logged in on the host.
fn key_in_login(agent: &Agent, user: &UserFiles) -> anyhow::Result<Option<File>> {
    let key = agent.files.key_login.as_ref().and_then(|login| {
        let text = Zeroizing::new(fs::read(expand(&login.path, &user.home)?).ok()?);
        let fields: serde_json::Value = serde_json::from_slice(&text).ok()?;
        // A plan's login may come with a key, which the agent itself would not spend.
        let is_for_key = |(name, value): (&String, &String)| {
            fields.get(name).map_or(fields["tokens"].is_null(), |own| own == value)
        };
        login.others.iter().all(is_for_key).then_some(())?;
        Some(Secret::new(fields[&login.field].as_str().filter(|key| !key.is_empty())?))
    });
    let Some(key) = key else { return Ok(None) };
    let mut file = File::from(memfd_create("key", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(key.expose().as_bytes())?;
    Ok(Some(file))
}

/// The program is enough to tell an agent by, unless a profile was asked for. An argument, as in
/// `timeout 60 claude`, may be a mere word, so it counts only if the agent's service is granted.
fn recognise(
    command: &[OsString],
    flags: &RunFlags,
    profile: &Profile,
    policy: &Policy,
) -> Option<&'static Agent> {
    command.iter().enumerate().find_map(|(place, word)| {
        let agent = Agent::named(Path::new(word).file_name()?.to_str()?)?;
        let is_sure = place == 0 && flags.profile.is_none();
        (is_sure || agent.is_served(profile, policy.services())).then_some(agent)
    })
}

fn calls_models(profile: &Profile, policy: &Policy) -> bool {
    let mut granted = profile.granted.operations(policy.services());
    granted.any(|(_, operation)| matches!(operation.cost, Cost::Metered(_)))
}

fn variables<'a>(agent: &'a Agent, preset: &'a Service) -> impl Iterator<Item = &'a str> {
    preset.env.iter().chain(agent.key_variables(preset)).map(String::as_str)
}

fn is_set(variable: impl AsRef<OsStr>) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// A warning if the flags open some host, which may be that of the agent's models. Else an error.
fn without_key(
    agent: &Agent,
    presets: &[Arc<Service>],
    profile: &Profile,
    has_services: bool,
) -> anyhow::Result<String> {
    let variables: Vec<_> = presets.iter().flat_map(|preset| variables(agent, preset)).collect();
    let problem = format!("there is no key for {} in {}", agent.title, variables.join(" or "));
    let opens_a_host = profile.observe
        || !profile.tunnel.rules().is_empty()
        || profile.allow.rules().iter().any(|rule| !rule.is_from_list())
        || has_services;
    if opens_a_host {
        return Ok(format!("{problem}, so its model calls are neither metered nor capped"));
    }
    let service = agent.services.keys().next().map_or("SERVICE", String::as_str);
    let on_plan = agent.plan.iter().map(|it| {
        format!("To use your plan, log in once with `postern login --runs {}`\n", it.preset)
    });
    let on_plan: String = on_plan.collect();
    bail!(
        "{problem}\n\
         Put it there, or say where it is with --secret {service}=env:NAME or {service}=file:PATH\n\
         {on_plan}\
         To start the command without a key, add --agent {NONE}"
    )
}
