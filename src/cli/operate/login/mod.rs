//! `postern login` and `postern logout`

mod browser;
mod device;
mod discovery;
mod openai;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use serde_json::json;

use super::client::{AdminClient, query};
use super::output::{self, row};
use super::secret_flag;
use crate::admin::logins::{Login, LoginPaging, Logins as Page, MAX_PAGE};
use crate::cli::user_files::UserFiles;
use crate::cli::{CommandResult, Global, NO, sandbox};
use crate::config::{Config, RunFlags, preset_names};
use crate::domain::{LoginName, OAuth2, OAuthSettings, Secret, Segment, VarValue};
use crate::server::{RunStore, local_user, upstream_and_vault};
use crate::upstream::Upstream;
use crate::vault::oauth2::{OAuthClient, Tokens};
use crate::vault::{LoginSecrets, Logins, Vault};
use browser::Redirect;

#[derive(clap::Args)]
pub struct Args {
    /// chatgpt, or a service whose `oauth2` has grant = "refresh_token" [default: list the logins]
    service: Option<Segment>,
    /// Whose login it is, if the service's `account` has a {var}
    #[arg(long, value_name = "NAME", requires = "service")]
    account: Option<VarValue>,
    /// Log in with a code on another device
    #[arg(long, requires = "service")]
    device: bool,
    /// Print the address, and start no browser
    #[arg(long, requires = "service")]
    no_browser: bool,
    /// Take over a refresh token, read from env:VAR, file:PATH or - (standard input)
    #[arg(long, value_name = "FROM", requires = "service", conflicts_with = "device")]
    refresh_token: Option<String>,
}

#[derive(clap::Args)]
pub struct LogoutArgs {
    service: Segment,
    /// Whose login it is, if the service's `account` has a {var}
    #[arg(long, value_name = "NAME")]
    account: Option<VarValue>,
}

/// Where the logins are kept.
enum Keeper {
    Server(Box<AdminClient>),
    Runs(Box<Logins>),
}

pub async fn log_in(global: &Global, runs: Option<RunStore>, args: Args) -> CommandResult {
    let config = config(global, runs.is_some(), args.service.as_ref())?;
    let (upstream, vault) = upstream_and_vault(&config, &BTreeMap::new()).await?;
    let keeper = Keeper::find(global, runs, &vault).await?;
    let Some(service) = &args.service else { return list(&keeper).await };
    let policy = &config.policy;
    let login = policy.service(service.as_str()).and_then(|it| it.auth.as_ref()?.login());
    let (oauth, _) = login.with_context(|| {
        let advice = if is_login_preset(service) { ". For your own runs, add --runs" } else { "" };
        format!(
            "the config has no service `{service}` whose `oauth2` has grant = \"refresh_token\"{advice}"
        )
    })?;
    let name = name(&config, service, args.account.clone())?;
    // So that nobody logs in only to hear that the server is down.
    keeper.page(String::new()).await?;
    let secrets = obtain(&upstream, &vault, oauth, &args).await?;
    let saved = keeper.save(&name, &oauth.client, &secrets).await?;
    ensure!(saved.lost.is_none(), "that token was given before, and its login is lost");
    if let (None, Some(end)) = (&secrets.tokens.refresh, saved.expires_at) {
        eprintln!("postern: the server gave no refresh token, so this login ends at {end}");
    }
    output::text(&format!("logged in to {service} as {}\n", name.account))
}

pub async fn log_out(global: &Global, runs: Option<RunStore>, args: LogoutArgs) -> CommandResult {
    let config = config(global, runs.is_some(), Some(&args.service))?;
    let name = name(&config, &args.service, args.account)?;
    let (_, vault) = upstream_and_vault(&config, &BTreeMap::new()).await?;
    match Keeper::find(global, runs, &vault).await? {
        Keeper::Server(admin) => {
            admin.call::<Login>(Method::DELETE, &path(&name), &()).await?;
        }
        Keeper::Runs(logins) => {
            if logins.remove(&name, &local_user()).await?.is_none() {
                eprintln!("postern: there is no login {name}");
                return Ok(NO);
            }
        }
    }
    output::text(&format!("erased the login {name}\n"))
}

fn is_login_preset(name: &Segment) -> bool {
    let preset = preset_names().find(|preset| *preset == name.as_str());
    let service = preset.and_then(|preset| Config::sample_of_preset(preset).ok());
    service.is_some_and(|it| it.auth.as_ref().is_some_and(|auth| auth.login().is_some()))
}

fn config(global: &Global, is_for_runs: bool, service: Option<&Segment>) -> Result<Config> {
    if is_for_runs {
        let config = sandbox::load_run_config(global, None, &UserFiles::find()?)?;
        // As in a run, a name that the config lacks is taken from the presets.
        let is_lacking = |name: &&Segment| config.policy.service(name.as_str()).is_none();
        let Some(name) = service.filter(is_lacking).filter(|it| is_login_preset(it)) else {
            return Ok(config);
        };
        let flags = RunFlags {
            services: vec![name.to_string()],
            profile: config.run.flags.profile.clone(),
            ..RunFlags::default()
        };
        return Ok(config.with_flags(&flags)?);
    }
    // The folder may have come with untrusted code, and would choose where the tokens go.
    let is_chosen = match Config::locate(None) {
        _ if global.config.is_some() => true,
        Some(path) => path.is_absolute() || sandbox::is_trusted_here(&UserFiles::find()?)?,
        None => AdminClient::is_in_environment(),
    };
    ensure!(
        is_chosen,
        "this folder's postern.toml and its server are not trusted with logins.\n\
         Read the file, and then run `postern trust` or give it with --config. \
         For your own runs, add --runs"
    );
    Config::despite_mistakes(global.config.as_deref())
        .map_err(|problems| anyhow::anyhow!("{problems}"))
}

fn name(config: &Config, service: &Segment, account: Option<VarValue>) -> Result<LoginName> {
    let login = config.policy.service(service.as_str()).and_then(|it| it.auth.as_ref()?.login());
    let usual = login.map_or("default", |(_, account)| account.as_str());
    let Some(account) = account.or_else(|| usual.parse().ok()) else {
        bail!("each session fills in the account {usual}: say whose login this is with --account");
    };
    Ok(LoginName { service: service.clone(), account })
}

fn path(LoginName { service, account }: &LoginName) -> String {
    let account: String = form_urlencoded::byte_serialize(account.as_str().as_bytes()).collect();
    format!("logins/{service}/{account}")
}

async fn obtain(
    upstream: &Upstream,
    vault: &Vault,
    oauth: &OAuth2,
    args: &Args,
) -> Result<LoginSecrets> {
    let found = discovery::discover(upstream, &oauth.client).await?;
    let settings = &found.settings;
    let mut client = OAuthClient::of(settings, None).context("it has no `token_url`")?;
    client.configured = found.configured.clone();
    // The config's own secret is read anew for each refresh, so it is not stored.
    let with_secret = async |client: &OAuthClient| {
        let Some(reference) = &oauth.client_secret else { return anyhow::Ok(client.clone()) };
        Ok(OAuthClient { secret: Some(vault.read(&reference.fixed()?).await?), ..client.clone() })
    };
    let register = async |client: &mut OAuthClient, redirect_url: Option<&str>| {
        if client.id.is_none() {
            let (id, secret) = found.register(upstream, redirect_url).await?;
            (client.id, client.secret) = (Some(id), secret);
        }
        with_secret(client).await
    };
    let tokens = match (&args.refresh_token, &settings.authorization_url, &settings.device_url) {
        (Some(from), ..) => {
            ensure!(
                client.id.is_some(),
                "set `client_id` to the client that the token was issued to"
            );
            Tokens { refresh: Some(secret_flag::read(from).await?), ..Tokens::default() }
        }
        (None, Some(page), _) if !args.device => {
            let redirect = Redirect::listen(settings.redirect_url.as_ref()).await?;
            let client = register(&mut client, Some(&redirect.url)).await?;
            browser::log_in(upstream, &found, &client, page, redirect, !args.no_browser).await?
        }
        (None, _, Some(url)) if url.path() == openai::CODE_PATH => {
            openai::log_in(upstream, &register(&mut client, None).await?, url).await?
        }
        (None, _, Some(url)) => {
            device::log_in(upstream, settings, &register(&mut client, None).await?, url).await?
        }
        _ if args.device => bail!("the service has no device codes: set `device_url` in `oauth2`"),
        _ => bail!("the service has no login with PKCE: set `authorization_url` in `oauth2`"),
    };
    let is_in_config = oauth.client.token_url.is_some() && oauth.client.client_id.is_some();
    Ok(LoginSecrets { tokens, client: (!is_in_config).then_some(client) })
}

async fn list(keeper: &Keeper) -> CommandResult {
    let mut rows = vec![row!["SERVICE", "ACCOUNT", "STATE", "SINCE"]];
    let mut next = Some(String::new());
    while let Some(after) = next {
        let page = keeper.page(after).await?;
        rows.extend(page.logins.iter().map(|it| {
            row![it.service, it.account, it.lost.map_or("active", |it| it.as_str()), it.created_at]
        }));
        next = page.next;
    }
    output::table(rows)
}

impl Keeper {
    async fn find(global: &Global, runs: Option<RunStore>, vault: &Vault) -> Result<Self> {
        Ok(match runs {
            Some(runs) => Self::Runs(Box::new(runs.logins(vault).await?)),
            None => Self::Server(Box::new(AdminClient::find(global).await?)),
        })
    }

    async fn page(&self, after: String) -> Result<Page> {
        match self {
            Self::Runs(logins) => {
                Ok(Page::page(logins.list(&after, MAX_PAGE + 1).await?, MAX_PAGE))
            }
            Self::Server(admin) => {
                let after = Some(after).filter(|after| !after.is_empty());
                let paging = LoginPaging { after, limit: Some(MAX_PAGE) };
                admin.get(&format!("logins?{}", query(&paging)?)).await
            }
        }
    }

    async fn save(
        &self,
        name: &LoginName,
        settings: &OAuthSettings,
        secrets: &LoginSecrets,
    ) -> Result<Login> {
        let admin = match self {
            Self::Server(admin) => admin,
            Self::Runs(logins) => {
                return Ok(logins.save(name, settings, secrets, &local_user()).await?.into());
            }
        };
        let client = secrets.client.as_ref().map(OAuthClient::exposed);
        let Tokens { access, refresh, lifetime } = &secrets.tokens;
        let body = json!({
            "access_token": access.as_ref().map(Secret::expose),
            "refresh_token": refresh.as_ref().map(Secret::expose),
            "expires_in": lifetime.map(|time| time.as_secs().clamp(1, 1 << 30)),
            "client": client,
        });
        admin.call(Method::PUT, &path(name), &body).await
    }
}
