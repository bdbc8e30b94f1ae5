//! Gives the sandbox its copies of the user's settings.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;

use serde_json::{Value, json};

use super::View;
use super::formats::{Format, Redactor};
use super::known::expand;
use super::settings::{SettingsFile, UserSettings};
use crate::cli::sandbox::run::environment::Mask;
use crate::cli::sandbox::run::logins::StandInLogin;
use crate::domain::sha256_hex;
use crate::sandbox::confine::git_config::GitConfig;
use crate::sandbox::confine::nofollow::{self, FolderEntry};
use crate::sandbox::confine::redact::without_secrets;
use crate::sandbox::confine::{Mount, MountSource};
use crate::session::SessionSnapshot;

/// For each copy that the last run made, a hash of its content. The sandbox cannot reach this.
const RECORD: &str = "copies.json";

impl View {
    pub fn copy_settings(
        &mut self,
        settings: UserSettings,
        snapshot: &SessionSnapshot,
        logins: &[StandInLogin],
        masks: &[Mask],
        variables: &BTreeMap<OsString, OsString>,
    ) -> anyhow::Result<()> {
        let record = self.own_folder.join(RECORD);
        let before: BTreeMap<String, String> = fs::read(&record)
            .ok()
            .and_then(|it| serde_json::from_slice(&it).ok())
            .unwrap_or_default();
        let (redactor, mut now) = (Redactor { masks, variables }, BTreeMap::new());
        let issued = snapshot.placeholders();
        let git_hosts: Vec<_> = issued
            .iter()
            .flat_map(|it| it.service.git_hosts())
            .map(|it| it.host.to_string())
            .collect();
        for file in settings.files {
            if self.is_hidden(&file.real)
                || self.is_revealed(&file.real)
                || self.is_writable(&file.real)
            {
                continue;
            }
            let text = match file.format {
                Format::Git => git_config(&file.text, &git_hosts),
                _ if !file.parts.is_empty() => self.excerpt(&file),
                _ => Some(file.text.clone()),
            };
            let text = text.and_then(|text| redactor.redact(&text, file.format));
            if self.is_visible(&file.real) {
                let is_in_git =
                    self.repository.as_ref().is_some_and(|it| file.real.starts_with(&it.top));
                if text.as_ref() != Some(&file.text) && !is_in_git {
                    self.mounts
                        .push(Mount::new(file.real, MountSource::Text(text.unwrap_or_default())));
                }
                continue;
            }
            let Some(mut text) = text else { continue };
            let (name, hash) = (file.real.display().to_string(), sha256_hex(text.as_bytes()));
            let old =
                self.private_path(&file.real).and_then(|(_, path)| nofollow::read(&path).ok());
            let is_current = file.is_agents && old.is_some() && before.get(&name) == Some(&hash);
            now.insert(name, hash);
            if let Some(old) = old.filter(|_| !file.parts.is_empty()) {
                text = merged(&old, &text).unwrap_or(text);
            }
            if !is_current {
                self.mounts.push(Mount::new(file.real, MountSource::Text(text)));
            }
        }
        for login in logins {
            let Some((real, text)) = self.place_login(login) else { continue };
            now.insert(real.display().to_string(), String::new());
            self.mounts.push(Mount::new(real, MountSource::Text(text)));
        }
        for gone in before.keys().filter(|name| !now.contains_key(*name)) {
            let entry =
                self.private_path(gone.as_ref()).and_then(|(_, it)| FolderEntry::at(&it).ok());
            entry.inspect(|entry| drop(fs::remove_file(entry.path())));
        }
        if now != before {
            FolderEntry::at(&record)?.write(&serde_json::to_vec(&now)?)?;
        }
        Ok(())
    }

    /// An agent that takes its key only from its login finds the placeholder there.
    fn place_login(&mut self, login: &StandInLogin) -> Option<(std::path::PathBuf, String)> {
        let real = self.link_to(&expand(login.path, &self.home)?)?;
        self.private_path(&real).is_some().then(|| (real, login.content.to_string()))
    }

    /// A part is a path of keys, with `/` between them. `{project}` stands for the project's folder.
    fn excerpt(&self, file: &SettingsFile) -> Option<String> {
        let (whole, mut excerpt) = (serde_json::from_str::<Value>(&file.text).ok()?, json!({}));
        for part in file.parts {
            let keys = part
                .split('/')
                .map(|key| key.replace("{project}", &self.project.to_string_lossy()));
            if let Some(value) = keys.clone().try_fold(&whole, |value, key| value.get(key)) {
                *keys.fold(&mut excerpt, |place, key| &mut place[key]) = value.clone();
            }
        }
        Some(excerpt.to_string())
    }
}

/// The sandbox's file, with the host's values laid over it.
fn merged(old: &[u8], new: &str) -> Option<String> {
    fn lay_over(under: &mut Value, over: Value) {
        match (under, over) {
            (Value::Object(under), Value::Object(over)) => {
                for (key, value) in over {
                    lay_over(under.entry(key).or_insert(Value::Null), value);
                }
            }
            (under, over) => *under = over,
        }
    }
    let mut value = serde_json::from_slice(old).ok()?;
    lay_over(&mut value, serde_json::from_str(new).ok()?);
    Some(value.to_string())
}

/// Postern can put a key only into HTTPS, so a rewrite to one of its hosts over SSH goes there instead.
fn git_config(text: &str, git_hosts: &[String]) -> Option<String> {
    let mut settings = without_secrets(&GitConfig::parse(text.into())?);
    for base in
        settings.iter_mut().filter(|it| it.section == "url").filter_map(|it| it.subsection.as_mut())
    {
        for host in git_hosts {
            let over_ssh = [format!("git@{host}:"), format!("ssh://git@{host}/")];
            if let Some(rest) = over_ssh.iter().find_map(|it| base.strip_prefix(it)) {
                *base = format!("https://{host}/{rest}");
            }
        }
    }
    Some(GitConfig::render(&settings))
}
