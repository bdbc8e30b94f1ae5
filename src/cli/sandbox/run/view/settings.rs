//! Reads the user's settings files, and what they say about git and about CAs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::View;
use super::formats::{Format, ca_files_in};
use super::known::{KNOWN, expand, path_in};
use crate::config::Agent;
use crate::sandbox::confine::git_config::GitConfig;
use crate::sandbox::confine::{MountSource, nofollow};

/// Each names CAs that the caller trusts. Inside, each names the sandbox's bundle.
const CA_VARIABLES: [&str; 9] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// Settings that a toolchain keeps in its own folder.
const IN_TOOLCHAINS: [&str; 4] = [".condarc", ".npmrc", "etc/npmrc", "pip.conf"];
const OF_SYSTEM: [(&str, Format); 4] = [
    ("/etc/gitconfig", Format::Git),
    ("/etc/npmrc", Format::Lines),
    ("/etc/pip.conf", Format::Lines),
    ("/usr/local/etc/npmrc", Format::Lines),
];
/// As in git.
const MAX_INCLUDE_DEPTH: u32 = 10;

#[derive(Default)]
pub struct UserSettings {
    pub(super) files: Vec<SettingsFile>,
    pub(super) hooks_path: Option<String>,
    /// Some git config has commits or tags signed. The keys for that are out of the sandbox's reach.
    pub signs: bool,
    /// The CAs that the user has added, such as a company's.
    pub roots: Vec<CertificateDer<'static>>,
    ca_files: Vec<PathBuf>,
}

pub(super) struct SettingsFile {
    pub real: PathBuf,
    pub text: String,
    pub format: Format,
    /// An agent changes its own settings, so its copy is replaced only when the host's file changes.
    pub is_agents: bool,
    /// If there are any, only these parts of a JSON file are copied.
    pub parts: &'static [String],
}

impl View {
    pub fn read_settings(&mut self) -> UserSettings {
        let mut settings = UserSettings::default();
        for (path, format) in
            OF_SYSTEM.map(|(path, it)| (path.into(), it)).into_iter().chain(self.listed_settings())
        {
            self.read_file(&path, format, &mut settings, MAX_INCLUDE_DEPTH);
        }
        for files in Agent::all().iter().map(|agent| &agent.files) {
            let whole = files.settings.iter().map(|entry| (entry, &[][..]));
            let in_part = files
                .excerpts
                .iter()
                .flat_map(|it| it.paths.iter().map(|entry| (entry, &it.parts[..])));
            for (entry, parts) in whole.chain(in_part) {
                let Some(path) = expand(entry, &self.home) else { continue };
                let file = self.open_settings(&path, Format::of(&path));
                settings.files.extend(file.map(|file| SettingsFile {
                    is_agents: true,
                    parts,
                    ..file
                }));
            }
        }
        let own = self.repository.as_ref().map(|it| it.config()).unwrap_or_default();
        settings.signs |= own.settings().any(|it| it.name == "gpgsign" && it.is_true());
        settings.ca_files.extend(CA_VARIABLES.into_iter().filter_map(path_in));
        self.read_roots(&mut settings);
        settings
    }

    fn listed_settings(&self) -> Vec<(PathBuf, Format)> {
        let known = KNOWN.settings.iter().flat_map(|(format, entries)| {
            entries.iter().filter_map(|entry| Some((expand(entry, &self.home)?, *format)))
        });
        let shown = self.mounts.iter().filter(|it| matches!(it.source, MountSource::Overlay));
        let prefixes =
            super::known::search_path().into_iter().filter_map(|it| Some(it.parent()?.to_owned()));
        let nested = shown
            .map(|it| it.path.clone())
            .chain(prefixes)
            .flat_map(|it| IN_TOOLCHAINS.map(|name| it.join(name)));
        let nested = nested.filter(|it| self.is_visible(it)).map(|it| (it, Format::Lines));
        known.chain(nested).collect()
    }

    fn open_settings(&mut self, path: &Path, format: Format) -> Option<SettingsFile> {
        let real = path.is_file().then(|| self.link_to(path))??;
        let text = String::from_utf8_lossy(&nofollow::read(&real).ok()?).into_owned();
        Some(SettingsFile { real, text, format, is_agents: false, parts: &[] })
    }

    fn read_file(&mut self, path: &Path, format: Format, settings: &mut UserSettings, depth: u32) {
        let Some(file) = self.open_settings(path, format) else { return };
        if depth == 0 || settings.files.iter().any(|it| it.real == file.real) {
            return;
        }
        // What a sandbox may have written names no further file to show or to trust.
        let is_trusted = !self.places.is_suspect(&file.real);
        let config = GitConfig::parse(file.text.clone().into()).filter(|_| format == Format::Git);
        if is_trusted && matches!(format, Format::Lines | Format::Toml) {
            settings.ca_files.extend(ca_files_in(&file.text).map(|it| self.in_home(it)));
        }
        settings.files.push(file);
        for setting in config.iter().flat_map(GitConfig::settings) {
            let named = path.with_file_name("").join(self.in_home(setting.text()));
            match (&*setting.section, &*setting.name) {
                (_, "gpgsign") => settings.signs |= setting.is_true(),
                ("core", "hookspath") => {
                    let hooks = self.in_home(setting.text());
                    settings.hooks_path = hooks.to_str().map(Into::into);
                    self.show(Some(hooks).filter(|it| it.is_absolute() && is_trusted));
                }
                ("include" | "includeif", "path") => {
                    self.protect(&named);
                    if is_trusted {
                        self.read_file(&named, Format::Git, settings, depth - 1);
                    }
                }
                _ if !is_trusted => {}
                ("core", "excludesfile" | "attributesfile") | ("commit", "template") => {
                    self.read_file(&named, Format::Plain, settings, depth);
                }
                ("http", "sslcainfo") => settings.ca_files.push(named),
                _ => {}
            }
        }
    }

    fn in_home(&self, text: &str) -> PathBuf {
        text.strip_prefix("~/").map_or(text.into(), |rest| self.home.join(rest))
    }

    /// Only the certificates are taken, as such a file may hold a key too.
    fn read_roots(&mut self, settings: &mut UserSettings) {
        let real = settings.ca_files.iter().filter_map(|it| it.canonicalize().ok());
        let is_systems =
            |it: &PathBuf| it.ends_with("ssl/certs/ca-certificates.crt") && it.starts_with("/etc");
        let real: HashSet<_> = real.filter(|it| !is_systems(it)).collect();
        // Postern trusts them too, so a CA that the command added would be given real keys.
        let folders = env::var_os("SSL_CERT_DIR").unwrap_or_default();
        let folders = env::split_paths(&folders).filter(|it| !it.as_os_str().is_empty());
        settings.ca_files.iter().cloned().chain(folders).for_each(|path| self.protect(&path));
        for pem in real.into_iter().filter_map(|path| fs::read(path).ok()) {
            for root in CertificateDer::pem_slice_iter(&pem).flatten() {
                if !settings.roots.contains(&root)
                    && RootCertStore::empty().add(root.clone()).is_ok()
                {
                    settings.roots.push(root);
                }
            }
        }
    }
}
