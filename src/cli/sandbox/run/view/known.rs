//! The lists in `home.toml`, and the paths that they stand for.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;

use super::formats::Format;

pub static KNOWN: LazyLock<KnownPaths> =
    LazyLock::new(|| toml::from_str(include_str!("home.toml")).expect("home.toml is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownPaths {
    pub toolchains: Vec<String>,
    pub settings: BTreeMap<Format, Vec<String>>,
    pub folders: BTreeMap<String, String>,
    pub host: HostPaths,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostPaths {
    pub obeys: Vec<String>,
    pub commands: Vec<String>,
}

/// `None` if it starts at a variable that has no value.
pub fn expand(entry: &str, home: &Path) -> Option<PathBuf> {
    let Some(entry) = entry.strip_prefix('$') else { return Some(home.join(entry)) };
    let (name, rest) = entry.split_once('/').unwrap_or((entry, ""));
    let folder = path_in(name).or_else(|| Some(home.join(KNOWN.folders.get(name)?)))?;
    Some(if rest.is_empty() { folder } else { folder.join(rest) })
}

pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

pub fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).filter_map(|it| std::path::absolute(it).ok()).collect()
}
