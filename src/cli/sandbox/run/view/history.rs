//! Copies an agent's conversations about this project into the sandbox's home, so that it can resume
//! them. Nothing is copied back.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::fcntl::OFlag;

use super::View;
use super::known::expand;
use crate::cli::sandbox::run::environment::{Mask, masked};
use crate::config::Agent;
use crate::sandbox::confine::nofollow::{self, FolderEntry};
use crate::sandbox::confine::redact::without_keys;

/// How far into a conversation the mark of its project is looked for.
const HEAD: u64 = 4096;

impl View {
    pub fn copy_history(&mut self, agent: &Agent, masks: &[Mask]) -> io::Result<()> {
        let Some(history) = &agent.files.history else { return Ok(()) };
        let project = self.project.to_string_lossy().into_owned();
        let slug = project.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let folder = expand(&history.folder.replace("{slug}", &slug), &self.home);
        let Some(folder) = folder.filter(|it| it.is_dir()).and_then(|it| self.link_to(&it)) else {
            return Ok(());
        };
        let quoted = serde_json::to_string(&project)?;
        let mark = history.mark.as_ref().map(|mark| mark.replace("{project}", &quoted));
        let stamp = self.own_folder.join(format!("history-{}", agent.name));
        let (since, now) = (modified(&stamp), SystemTime::now());
        for path in files_below(folder).filter(|it| modified(it) >= since && !self.is_hidden(it)) {
            let Some((base, copy)) = self.private_path(&path) else { continue };
            let Ok(file) = nofollow::open(&path, OFlag::O_RDONLY | OFlag::O_NONBLOCK) else {
                continue;
            };
            let (mut file, mut bytes) = (File::from(file), Vec::new());
            (&mut file).take(HEAD).read_to_end(&mut bytes)?;
            if mark.as_ref().is_some_and(|it| memchr::memmem::find(&bytes, it.as_bytes()).is_none())
            {
                continue;
            }
            let entry = FolderEntry::with_parents(base, &copy)?;
            // The conversation may have gone on in the sandbox since it was copied.
            if modified(entry.path()) >= modified(&path) {
                continue;
            }
            file.read_to_end(&mut bytes)?;
            let Ok(text) = String::from_utf8(bytes) else { continue };
            if is_of_another_project(&text, &quoted) {
                continue;
            }
            let text = without_keys(&masked(&text, masks).unwrap_or(text), |_| false);
            let mut beside = tempfile::NamedTempFile::new_in(entry.path().with_file_name(""))?;
            beside.write_all(text.as_bytes())?;
            // Agents list conversations by this time.
            beside.as_file().set_modified(modified(&path).unwrap_or(now))?;
            // The sandbox may have put a folder there.
            beside.persist(entry.path()).ok();
        }
        File::create(stamp)?.set_modified(now)
    }
}

/// `a-b` and `a/b` have the same slug, but a conversation names the folder that it began in.
fn is_of_another_project(text: &str, quoted_project: &str) -> bool {
    let project = &quoted_project[..quoted_project.len() - 1];
    text.split_once(r#""cwd":"#).is_some_and(|(_, folder)| {
        !folder.strip_prefix(project).is_some_and(|rest| rest.starts_with(['"', '/']))
    })
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().ok()?.modified().ok()
}

fn files_below(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let (mut pending, mut files) = (vec![folder], Vec::new());
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                Ok(kind) if kind.is_file() => files.push(entry.path()),
                _ => {}
            }
        }
    }
    files.into_iter()
}
