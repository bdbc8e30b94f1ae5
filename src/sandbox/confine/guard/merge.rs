//! Brings remotes and upstreams back from the sandbox's copy of a repository's config.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use super::git::{GitLock, PrivateConfig, overwrite};
use super::git_keys::{has_url, is_merged, is_remote_url};
use super::{Guard, Notice};
use crate::sandbox::confine::git_config::{GitConfig, GitSetting};
use crate::sandbox::confine::nofollow::{self, path_of, read_regular};
use crate::sandbox::confine::redact::setting_without_keys;

impl Guard {
    pub(super) fn merge_configs(&mut self) {
        for (number, config) in std::mem::take(&mut self.configs).iter().enumerate() {
            if let Err(error) = self.merge(config, number) {
                self.notices.add_failure(
                    &config.path,
                    format!("new remotes and upstreams are lost: {error}"),
                );
            }
        }
    }

    /// Applies the sandbox's changes to the listed keys, beside any that the host has made.
    fn merge(&mut self, config: &PrivateConfig, number: usize) -> io::Result<()> {
        let copy = path_of(&self.git_configs).join(number.to_string());
        let copy =
            File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(copy);
        let now = GitConfig::parse(read_regular(copy?)?)
            .ok_or_else(|| io::Error::other("the command left it invalid, or not in UTF-8"))?;
        let (path, folder) = (&config.path, config.path.parent().unwrap_or(&config.path));
        let (added, dropped): (Vec<_>, Vec<_>) = (now.settings().filter(|it| !config.copy.has(it)))
            .partition(|it| {
                is_merged(it) && (has_url(&config.copy, it) || self.is_harmless(it, folder))
            });
        // A refused URL may have been meant to take the place of a remote of any name.
        let is_url_refused = dropped.iter().any(|it| is_remote_url(it));
        let refused: HashSet<_> = dropped.iter().map(|it| it.key()).collect();
        let is_replacement_refused = |old: &GitSetting| {
            refused.contains(&old.key()) || is_url_refused && old.section == "remote"
        };
        let removed = config.copy.settings().filter(|it| is_merged(it) && !now.has(it));
        let removed: HashSet<_> = removed.filter(|it| !is_replacement_refused(it)).collect();
        let shown = path.display().to_string();
        if !dropped.is_empty() {
            let keys = dropped.iter().map(|it| it.key()).collect();
            self.notices.add(Notice::SettingsDropped { path: shown.clone(), keys, saved: None });
        }
        if added.is_empty() && removed.is_empty() || !self.is_known(path) {
            return Ok(());
        }
        let _lock = GitLock::take(path, Duration::from_secs(1))?;
        let real = GitConfig::parse(nofollow::read(path)?).ok_or(io::ErrorKind::InvalidData)?;
        // The copy had no logins in its URLs.
        let gone: Vec<_> =
            real.settings().filter(|it| removed.contains(&setting_without_keys(it))).collect();
        let added = with_old_logins(added, &gone);
        let added: Vec<_> = added.iter().filter(|it| !real.has(it)).collect();
        let merged = real.edited(&gone, &added);
        // The next run could not tell which of its settings are secret, or where its hooks are.
        if !GitConfig::parse(merged.clone().into()).is_some_and(|it| it.is_small()) {
            return Err(io::Error::other("they would make it too large"));
        }
        overwrite(path, &merged)?;
        for (settings, is_added) in [(gone, false), (added, true)] {
            for setting in settings.into_iter().filter(|it| is_remote_url(it)) {
                let setting = setting_without_keys(setting);
                let (path, key, url) = (shown.clone(), setting.key(), setting.text().to_owned());
                self.notices.add(match is_added {
                    true => Notice::RemoteChanged { path, key, url },
                    false => Notice::RemoteRemoved { path, key, url },
                });
            }
        }
        Ok(())
    }
}

/// A remote that was renamed keeps the login in its URL.
fn with_old_logins(added: Vec<&GitSetting>, gone: &[&GitSetting]) -> Vec<GitSetting> {
    let urls = gone.iter().rev().filter(|it| is_remote_url(it));
    let urls: HashMap<_, _> =
        urls.map(|old| ((&old.name, setting_without_keys(old).value), &old.value)).collect();
    let with_login = |new: &GitSetting| {
        let old = urls.get(&(&new.name, new.value.clone())).filter(|_| is_remote_url(new));
        GitSetting { value: old.map_or(&new.value, |it| it).clone(), ..new.clone() }
    };
    added.into_iter().map(with_login).collect()
}
