//! The secrets that configs name, which the command may not see.

use std::env;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::cli::user_files::UserFiles;
use crate::config::{Config, DEFAULT_PATHS};
use crate::credential::google::{Author, GoogleCredentials};
use crate::domain::{Auth, PriceSource, SecretRef, VaultAuth};
use crate::vault::{decode, google_ambient};

/// Where Postern's own configs keep what they keep.
#[derive(Default)]
pub struct Secrets {
    pub variables: Vec<String>,
    pub paths: Vec<PathBuf>,
    pub policies: Vec<PathBuf>,
    /// The files of the keys that this run reads.
    pub in_use: Vec<PathBuf>,
}

/// The files that say what a run may do, and the folders in which another could appear.
pub fn policy_files(config: &Config) -> Vec<PathBuf> {
    let mut files = config.path.as_ref().map(|_| config.watched.clone()).unwrap_or_default();
    if let Some(PriceSource::File(path)) = &config.prices.source {
        files.push(path.clone());
    }
    files
}

/// The identity token that a file of Google's credentials names.
fn subject_file(credentials: impl AsRef<Path>) -> Option<PathBuf> {
    // Reading a pipe would use it up.
    let path = Some(credentials.as_ref()).filter(|path| path.is_file())?;
    let text = decode(&Zeroizing::new(std::fs::read(path).ok()?)).ok()?;
    std::path::absolute(GoogleCredentials::parse(&text, Author::Operator).ok()?.subject_file()?)
        .ok()
}

impl Secrets {
    /// Those of this run, those of the user's config that a project's overrides, and those of a
    /// `postern serve` that was set up here.
    pub fn of(config: &Config, user: &UserFiles) -> Self {
        let mut secrets = Self { policies: policy_files(config), ..Self::default() };
        secrets.add(config);
        secrets.in_use = secrets.paths.iter().filter(|it| it.is_file()).cloned().collect();
        let own = Some(user.config()).filter(|path| path.exists());
        own.iter()
            .flat_map(|path| Config::despite_mistakes(Some(path)))
            .for_each(|it| secrets.add(&it));
        // A server goes on running with the last good config when its file has a mistake.
        let served = DEFAULT_PATHS.map(|path| Config::despite_mistakes(Some(Path::new(path))));
        for config in served.iter().flatten() {
            secrets.add(config);
            secrets.policies.extend(policy_files(config));
        }
        // Without a file, a server keeps its state in the current folder.
        if let Ok(bare) = Config::from_toml("", Path::new(DEFAULT_PATHS[0])) {
            secrets.add(&bare);
        }
        secrets
    }

    fn add(&mut self, config: &Config) {
        let state = &config.state_dir;
        // The folder may be a project's own `state`, or hold the current one.
        match state.join("ca.key").exists() || state.join("admin.token").exists() {
            true if env::current_dir().is_ok_and(|here| here.starts_with(state)) => {
                let names =
                    ["ca.key", "admin.token", "admin-read.token", "token.key", "secret.key"];
                self.paths.extend(names.map(|name| state.join(name)));
            }
            true => self.paths.push(state.clone()),
            false => {}
        }
        let auths = config.policy.services().iter().filter_map(|it| it.auth.as_ref());
        for auth in auths {
            let before = self.paths.len();
            auth.secrets().for_each(|secret| self.note(secret));
            if let Auth::Google { credentials } = auth {
                let ambient = credentials.is_none().then(google_ambient::file).flatten();
                self.paths.extend(ambient.and_then(|path| std::path::absolute(path).ok()));
                let subjects = Vec::from_iter(self.paths[before..].iter().filter_map(subject_file));
                self.paths.extend(subjects);
                // With these, an SDK would look for that file, and not ask Postern.
                self.variables.extend(google_ambient::FILE_VARIABLES.map(String::from));
            }
        }

        let Config { ca, fleet, listen, upstream, vault, .. } = config;
        let pairs = [&listen.proxy_tls, &listen.admin_tls].into_iter();
        let pairs = pairs.chain(ca.iter().map(|ca| &ca.previous)).flatten();
        let own = [
            ca.as_ref().map(|ca| &ca.key),
            fleet.store.as_ref(),
            fleet.token_key.as_ref(),
            config.admin_token.as_ref(),
            config.admin_read_token.as_ref(),
            upstream.proxy.as_ref().and_then(|proxy| proxy.credentials.as_ref()),
            vault.auth.as_ref().map(|auth| match auth {
                VaultAuth::Token { token: secret }
                | VaultAuth::AppRole { secret_id: secret, .. }
                | VaultAuth::Kubernetes { jwt: secret, .. } => secret,
            }),
        ];
        config.webhooks.iter().flat_map(|it| &it.secrets).for_each(|it| self.note(it));
        fleet.secret_keys.iter().for_each(|key| self.note(key));
        own.into_iter().flatten().chain(pairs.map(|pair| &pair.key)).for_each(|it| self.note(it));
    }

    fn note(&mut self, secret: &SecretRef<impl ToString>) {
        match secret {
            SecretRef::Env(name) => self.variables.push(name.to_string()),
            SecretRef::File { base, path } => {
                // Every tenant's file: `{tenant}` stands for any name.
                let text = path.to_string();
                let parts = text.split(['{', '}']).step_by(2).map(glob::Pattern::escape);
                let base = PathBuf::from(glob::Pattern::escape(&base.to_string_lossy()));
                let pattern = base.join(parts.collect::<Vec<_>>().join("*"));
                let found = glob::glob(&pattern.to_string_lossy());
                self.paths.extend(found.into_iter().flatten().flatten());
            }
            SecretRef::Command(_)
            | SecretRef::Vault { .. }
            | SecretRef::VaultLease { .. }
            | SecretRef::Aws { .. }
            | SecretRef::Session { .. } => {}
        }
    }
}
