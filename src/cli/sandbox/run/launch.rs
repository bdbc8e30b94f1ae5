//! One command, one session and one proxy, from start to end.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use nix::sys::signal::{Signal, raise};
use tokio::task::spawn_blocking;

use super::environment::{self, Mask, Prepared};
use super::secrets::Secrets;
use super::summary::Summary;
use super::view::View;
use super::{asking, logins, loopback};
use crate::cli::user_files::UserFiles;
use crate::config::{Agent, Config, GH_LOGIN, REGION_VARIABLES, RunFlags};
use crate::domain::{Auth, Authority, Code, SecretRef, SessionState};
use crate::sandbox::confine::nofollow::path_of;
use crate::sandbox::confine::{CA_BUNDLE, Confined, Listeners, Plan, Setup, TrustPlan};
use crate::server::{Embedded, Node, RunStore, harden};
use crate::session::env::{self, Inputs, Way};
use crate::session::{NewSession, ServiceCredential, SessionSnapshot};
use crate::telemetry::{AuditSink, init_logging};
use crate::vault::{Material, Vault, stop_prompting};

/// In bytes, as the store allows.
const MAX_LABEL: usize = 1024;

pub struct Launch<'a> {
    /// With the flags laid over it.
    pub config: Config,
    pub flags: &'a RunFlags,
    pub command: Vec<OsString>,
    pub project: PathBuf,
    pub user: &'a UserFiles,
    pub host_ports: Vec<Authority>,
    /// For the summary.
    pub notes: Vec<String>,
}

pub async fn launch(mut confined: Confined, launch: Launch<'_>) -> anyhow::Result<Summary> {
    let Launch { mut config, flags, command, project, user, host_ports, mut notes } = launch;
    harden()?;
    // The terminal is the command's.
    init_logging("off");
    let secrets = Secrets::of(&config, user);
    let mut view = View::new(project, flags, &secrets, user)?;
    view.add_program(&command[0]);
    view.keep_config_folder(user)?;
    let settings = view.read_settings();
    let audit = flags.audit.as_ref().or(config.audit.as_ref());
    let audit = audit.map(|path| view.open_log(path)).transpose()?;
    let summary_file = flags.summary.as_ref().map(|path| view.real_path(path)).transpose()?;
    if let Some(folder) = summary_file.as_ref().and_then(|path| path.parent()) {
        std::fs::create_dir_all(folder).context("cannot make the folder for the summary")?;
    }
    let published = loopback::publish(&flags.ports, &host_ports)?;
    let host_ports = host_ports.iter().map(|to| to.port).collect();
    let setup = Setup { guard: view.guard_plan(&settings)?, host_ports };
    let Listeners { tcp, dns_udp, dns_tcp } = confined.listeners(&setup)?;

    config.upstream.extra_roots.extend(settings.roots.iter().cloned());
    let own_roots = config.upstream.extra_roots.iter().map(|root| as_pem(root)).collect();
    let timeout = flags.timeout.into_iter().chain(config.run.max_lifetime).min();
    let runs = RunStore::in_state(&user.state);
    let live = runs.register().context("cannot write to Postern's state folder")?;
    let session = NewSession {
        id: Some(live.id.clone()),
        profile: "run".into(),
        labels: labels(&view.project, &command, flags),
        // In the record, where the other commands can see it.
        budget: config.policy.profile("run").and_then(|profile| profile.budget),
        pool: flags.pool.clone(),
        ..NewSession::default()
    };
    let sink = audit.as_ref().map_or(AuditSink::Discard, |it| AuditSink::File(path_of(it)));
    let embedded = Embedded { runs: &runs, tcp, dns_udp, dns_tcp, audit: sink, session };
    let (node, snapshot) =
        Node::embedded(config, embedded).await.map_err(|why| explain(why, flags))?;
    let proxy = node.proxy().clone();

    live.list_operations(&snapshot.permissions)
        .context("cannot write to Postern's state folder")?;
    run_commands(&snapshot, &proxy.vault).await?;
    stop_prompting();
    let keys = read_keys(&snapshot, &proxy.vault).await?;
    let logins = logins::stand_ins(&snapshot, &proxy.vault).await?;
    let Prepared { mut variables, withheld, masks } = environment::prepare(
        std::env::vars_os().collect(),
        session_variables(&snapshot)?,
        keys,
        &secrets.variables,
        &flags.env,
    );
    if settings.signs {
        environment::turn_signing_off(&mut variables);
    }
    let hints = view.hints(&command, &settings);
    view.copy_settings(settings, &snapshot, &logins, &masks, &variables)?;
    for agent in Agent::of(&snapshot.permissions.profile) {
        view.copy_history(agent, &masks).context("cannot copy the agent's conversations")?;
    }
    view.mask_key_files(&masks);
    view.hide();
    notes.append(&mut view.notes);
    // These may name a place that the command can write, so they are read before it starts.
    if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some()) {
        crate::tls::has_system_roots();
    }
    let ca_pem = proxy.sessions.config().ca.pem().into();
    let plan = Plan {
        trust: TrustPlan { ca_pem, own_roots, nss_folder: view.nss_folder().map(Into::into) },
        env: variables.into_iter().collect(),
        published: flags.ports.iter().map(|port| port.inside).collect(),
        folder: view.project.clone(),
        mounts: view.into_mounts(),
        command,
    };

    let mut summary = Summary::new(&snapshot, withheld, summary_file);
    let mut lines = proxy.telemetry.subscribe();
    let store = proxy.store.clone();
    let run_and_stop = async {
        let suspend = move || store.between_writes(|| raise(Signal::SIGSTOP));
        let running = spawn_blocking(move || confined.run(&plan, published, timeout, suspend));
        let ending = asking::announce_during(running, &proxy, &live.id).await;
        // The store may have refused a call for an ending that this process has yet to read.
        let stored = proxy.store.session(&live.id).await.ok().flatten();
        let is_active = stored.is_none_or(|it| it.record.state == SessionState::Active);
        let last = proxy.sessions.snapshot(live.id.as_str()).filter(|_| is_active);
        live.end(&node).await;
        anyhow::Ok((ending??, last))
    };
    let (ending, last) = summary.follow(&mut lines, &runs, run_and_stop).await?;
    if last.is_none() {
        notes.push(
            "The session was ended from outside, and the command had no network after that.".into(),
        );
    }
    let has_failed = ending.status.code().is_some_and(|code| code != 0) && !ending.timed_out;
    notes.extend(hints.notes(has_failed && !summary.has_refusals()));
    // Closing the store would start a checkpoint, for whose `fsync` the exit would wait.
    std::mem::forget(proxy.store.clone());
    summary.finish(ending, proxy.telemetry.totals(), last.unwrap_or(snapshot).budget(), notes);
    Ok(summary)
}

/// What `postern usage` groups runs by. The arguments are left out, as they may hold a prompt or a key.
fn labels(project: &Path, command: &[OsString], flags: &RunFlags) -> BTreeMap<String, String> {
    let program = Path::new(&command[0]).file_name().unwrap_or_default();
    let program = flags.agents.first().map_or(program, |agent| agent.name.as_ref());
    let label = |(key, value): (&str, &OsStr)| {
        let value = value.to_string_lossy();
        (
            key.to_owned(),
            value[value.ceil_char_boundary(value.len().saturating_sub(MAX_LABEL))..].into(),
        )
    };
    [("project", project.as_os_str()), ("command", program)].map(label).into()
}

/// The store's own advice is for callers of the API.
fn explain(error: anyhow::Error, flags: &RunFlags) -> anyhow::Error {
    match &flags.pool {
        Some(pool) if error.to_string().contains("there is no pool") => anyhow!(
            "there is no pool {pool}: make it with `postern pool set {pool} --budget USD --period day --runs`"
        ),
        _ => error,
    }
}

fn session_variables(snapshot: &SessionSnapshot) -> anyhow::Result<BTreeMap<String, String>> {
    let issued = snapshot.placeholders();
    let agents: Vec<_> = Agent::of(&snapshot.permissions.profile).collect();
    let mut variables = env::environment(&Inputs {
        way: Way::Transparent,
        token: snapshot.token(),
        placeholders: issued.iter().map(|it| (&it.service, placeholder(it))).collect(),
        agents: agents.clone(),
        permissions: Some(&snapshot.permissions),
        proxy_url: None,
        ca_bundle: CA_BUNDLE,
    })?;
    // An agent's settings are only defaults.
    for name in agents.iter().flat_map(|agent| agent.variables.keys()) {
        if std::env::var_os(name).is_some() {
            variables.remove(name);
        }
    }
    // The caller's choice of a region stays. One that the service lacks is refused, and never replaced.
    if issued.iter().any(|it| it.service.authenticator.project().is_some()) {
        let is_chosen = |name: &&str| std::env::var_os(name).is_some_and(|it| !it.is_empty());
        for name in REGION_VARIABLES.into_iter().filter(is_chosen) {
            variables.remove(name);
        }
    }
    Ok(variables)
}

/// Runs each `command:` while the terminal is still the user's.
async fn run_commands(snapshot: &SessionSnapshot, vault: &Vault) -> anyhow::Result<()> {
    let of_gh = SecretRef::parse(GH_LOGIN, Path::new(""))?;
    for service in snapshot.placeholders().iter().map(|issued| &issued.service) {
        let secrets = service.auth.iter().flat_map(Auth::secrets);
        for secret in secrets.filter(|it| matches!(it, SecretRef::Command(_))) {
            let advice =
                if *secret == of_gh { "\nRun `gh auth login`, or set GH_TOKEN" } else { "" };
            let missing = |why| anyhow!("there is no key for `{}`: {why}{advice}", service.name);
            vault.read(&secret.fixed()?).await.map_err(missing)?;
        }
    }
    Ok(())
}

/// Fails now, rather than in the middle of the command's work, if a key is missing.
async fn read_keys(snapshot: &SessionSnapshot, vault: &Arc<Vault>) -> anyhow::Result<Vec<Mask>> {
    let mut keys = Vec::new();
    for issued in snapshot.placeholders() {
        let (name, auth) = (&issued.service.name, issued.service.auth.as_ref());
        let missing = |why: &dyn Display| {
            anyhow!(
                "there is no key for `{name}`: {why}\n\
                 Put it there, or say where it is with --secret {name}=env:NAME or {name}=file:PATH"
            )
        };
        if let Some(Auth::OAuth2(oauth)) =
            auth.filter(|it| it.login().is_some() || it.secret().is_none())
        {
            let refusal = snapshot.slot(vault, &issued).get().await.err();
            if refusal.is_some_and(|it| it.code == Code::LoginRequired) {
                anyhow::bail!("`{name}` needs a login: run `postern login --runs {name}`");
            }
            if oauth.client_secret.is_none() {
                continue;
            }
        }
        if matches!(auth, Some(Auth::Google { .. } | Auth::WorkloadIdentity { .. })) {
            access_token(snapshot, vault, &issued).await?;
        }
        let Some(reference) = auth.and_then(Auth::secret) else {
            // AWS's files are read now, before the command could write a `credential_process` there.
            let found = snapshot.slot(vault, &issued).get().await;
            found.map_err(|_| missing(&"the AWS credential chain gave none"))?;
            continue;
        };
        // A role is made only once the command logs in.
        if reference.lease_path().is_some() && issued.service.kind.postgres().is_some() {
            continue;
        }
        let reference = reference.fill(&snapshot.record.id, &snapshot.record.vars)?;
        let secret = vault.read(&reference).await.map_err(|why| missing(&why))?;
        keys.push(Mask { secret, stand_in: placeholder(&issued).into() });
    }
    Ok(keys)
}

/// Its error has the cause, as a run keeps no log.
pub async fn access_token(
    snapshot: &SessionSnapshot,
    vault: &Arc<Vault>,
    issued: &ServiceCredential,
) -> anyhow::Result<Arc<Material>> {
    let refusal = match snapshot.slot(vault, issued).get().await {
        Ok(material) => return Ok(material),
        Err(refusal) => refusal,
    };
    let why = vault.failure(&issued.service, &snapshot.record).await;
    let why = why.map_or(refusal.message, |it| it.to_string());
    anyhow::bail!("there is no access token for `{}`: {why}", issued.service.name)
}

pub fn placeholder(issued: &ServiceCredential) -> &str {
    issued.service.fixed_placeholder.as_ref().unwrap_or(&issued.placeholder)
}

fn as_pem(certificate: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), config)
}
