//! Reading a config's file, and those that it includes.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_lc_rs::digest::{Context, SHA256};

use super::Config;
use super::diagnostic::{Diagnostic, Problems, SourceFile};
use super::value::Table;
use crate::files::{RECHECK_AFTER, StillOpen, is_whole};

const MAX_FILE: u64 = 64 << 20;
const EXPLAIN_AFTER: Duration = Duration::from_millis(500);

impl Config {
    /// Like [`Self::load`], once no process has any of the files open for writing. After `timeout`
    /// it fails with [`StillOpen`]. `known` are files that it is likely to read.
    pub fn load_whole(
        named: Option<&Path>,
        known: &[PathBuf],
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let Some(path) = Self::locate(named) else { return Ok(Self::load(None)?) };
        Self::load_whole_at(&path, super::is_projects(named, &path), known, timeout)
    }

    /// The same, for a file that has been located.
    pub fn load_whole_at(
        path: &Path,
        is_projects: bool,
        known: &[PathBuf],
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let (began, mut has_explained) = (Instant::now(), false);
        let mut files = [known, &[path.to_owned()]].concat();
        loop {
            let started = SystemTime::now();
            let unfinished =
                |files: &[PathBuf]| files.iter().find(|file| !is_whole(file, started)).cloned();
            let mut open = unfinished(&files);
            // A file that was known may no longer be included, which only a reading shows.
            let is_late = began.elapsed() >= timeout;
            if open.is_none() || is_late {
                let text =
                    read(path).map_err(|why| Problems::from(Diagnostic::error(None, why)))?;
                let (config, outcome) = Self::compile(&text, path, is_projects);
                files.clone_from(&config.watched);
                open = unfinished(&files);
                if open.is_none() {
                    return Ok(Self { warnings: outcome?, ..config });
                }
            }
            if let Some(file) = open {
                if is_late {
                    return Err(StillOpen(file).into());
                }
                if timeout == Duration::MAX && began.elapsed() > EXPLAIN_AFTER && !has_explained {
                    eprintln!("postern: waiting, since {}", StillOpen(file));
                    has_explained = true;
                }
            }
            std::thread::sleep(RECHECK_AFTER);
        }
    }
}

pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let outcome = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    let name = path.display();
    if outcome.map_err(|why| format!("cannot read {name}: {why}"))? as u64 > MAX_FILE {
        return Err(format!("{name} is larger than 64 MiB"));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| {
        format!("{name} is not UTF-8, as TOML must be: save it again in that encoding")
    })
}

/// For one file, what `sha256sum` prints.
pub fn digest<'a>(sources: impl Iterator<Item = &'a Arc<SourceFile>>) -> String {
    let mut digest = Context::new(&SHA256);
    sources.for_each(|source| digest.update(source.text.as_bytes()));
    hex::encode(digest.finish())
}

pub fn included(top: &Table<'_>, main: &Path, watched: &mut Vec<PathBuf>) -> Vec<Arc<SourceFile>> {
    let beside = main.parent().unwrap_or(main);
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut seen = std::collections::HashSet::from([main.canonicalize().ok()]);
    let mut sources = Vec::new();
    for entry in top.list("include", Some) {
        let Some(text) = entry.text() else { continue };
        let is_glob = |text: &str| text.contains(['*', '?', '[']);
        let mut paths = vec![beside.join(text)];
        if is_glob(text) {
            let fixed: PathBuf = Path::new(text)
                .iter()
                .take_while(|part| !is_glob(&part.to_string_lossy()))
                .collect();
            watched.extend(std::path::absolute(beside.join(fixed).join(".")));
            let pattern = Path::new(&glob::Pattern::escape(&beside.to_string_lossy())).join(text);
            let found = entry.accept(glob::glob_with(&pattern.to_string_lossy(), options));
            paths = found.into_iter().flatten().filter_map(|path| entry.accept(path)).collect();
        }
        for path in paths {
            let real = path.canonicalize().ok();
            if real.is_none() || seen.insert(real) {
                watched.extend(std::path::absolute(&path));
                sources.extend(entry.accept(read(&path)).map(|text| SourceFile::new(&path, &text)));
            }
        }
    }
    sources
}
