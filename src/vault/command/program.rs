//! Finds a command's program, and keeps it from all that a sandbox can write.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::domain::SecretCommand;
use crate::files::Writable;
use crate::vault::Unavailable;

const FOLDER: &str = "/";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// With these, the program would speak to systemd as Postern.
const OF_SYSTEMD: [&str; 4] = ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_FDNAMES", "LISTEN_PID"];
/// The kernel reads no more of a script's first line.
const MAX_SHEBANG: u64 = 256;
/// Each may end a path, in a list, an option or a shell's line. It may also be part of a name.
const SEPARATORS: &[u8] = b" \t\n:;,=@'\"<>|&()";
/// The most words that one path is taken to span.
const MAX_WORDS: usize = 8;

pub fn prepare(command: &SecretCommand) -> Result<Command, Unavailable> {
    let writable = Writable::read();
    let search = env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    let folders = env::split_paths(&search).filter(|folder| folder.is_absolute());
    let (unsafe_folders, folders): (Vec<_>, Vec<_>) =
        folders.partition(|folder| writable.around(folder).is_some());
    let name = in_home(&command.program);
    let found = match name.is_absolute() {
        true => Some(name),
        false => folders.iter().chain(&unsafe_folders).map(|it| it.join(&name)).find(|it| {
            it.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        }),
    };
    let program = found.ok_or_else(|| Unavailable::Withheld("it is not on PATH".into()))?;
    let arguments = Vec::from_iter(command.arguments.iter().map(|it| in_home(it)));

    check(&writable, &program, "the program")?;
    if program.metadata().is_ok_and(|it| it.permissions().mode() & 0o002 != 0) {
        return Err(Unavailable::Withheld("anybody can write the program".into()));
    }
    for path in paths_in(first_line(&program).strip_prefix("#!").unwrap_or_default().as_ref()) {
        check(&writable, &path, "its interpreter")?;
    }
    for argument in &arguments {
        let is_path = |it: &PathBuf| it.is_absolute() || Path::new(FOLDER).join(it).exists();
        for path in paths_in(argument.as_ref()).into_iter().filter(is_path) {
            check(&writable, &path, "a path in its arguments")?;
        }
    }

    let mut prepared = Command::new(program);
    prepared.args(arguments).current_dir(FOLDER);
    // A project's venv or `.envrc` leaves variables such as PYTHONPATH that lead into it.
    for (name, value) in env::vars_os().filter(|(name, _)| name != "HOME") {
        if is_named_in(&writable, &value) || OF_SYSTEMD.iter().any(|it| name == *it) {
            prepared.env_remove(name);
        }
    }
    prepared.env("PWD", FOLDER).env("PATH", env::join_paths(folders).unwrap_or_default());
    Ok(prepared)
}

fn in_home(word: &str) -> PathBuf {
    word.strip_prefix("~/").zip(env::home_dir()).map_or(word.into(), |(rest, home)| home.join(rest))
}

/// Each part of a text that a program could take for a path, as in `--config=PATH`, `-IPATH`,
/// `PATH:PATH` and `sh -c 'cat "PATH"'`.
fn paths_in(text: &OsStr) -> Vec<PathBuf> {
    let (text, home) = (text.as_bytes(), env::home_dir());
    let as_path = |part: &[u8]| {
        let mut homes = ["~/", "$HOME/", "${HOME}/"].into_iter();
        match homes.find_map(|it| part.strip_prefix(it.as_bytes())).zip(home.as_ref()) {
            Some((rest, home)) => home.join(OsStr::from_bytes(rest)),
            None => OsStr::from_bytes(part).into(),
        }
    };
    let is_end = |at: &usize| text.get(*at).is_none_or(|byte| SEPARATORS.contains(byte));
    let ends = Vec::from_iter((0..=text.len()).filter(is_end));
    let (mut paths, mut next) = (vec![as_path(text)], 0);
    for (word, end) in ends.iter().enumerate() {
        let mut start = std::mem::replace(&mut next, end + 1);
        if text[start..].starts_with(b"-") {
            let is_option = |byte: &&u8| **byte == b'-' || byte.is_ascii_alphabetic();
            start += text[start..].iter().take_while(is_option).count();
        }
        // The `//app/key` of `op://app/key` is no file, but the rest of `file:///app/key` is.
        let (before, rest) = text.split_at(start);
        if !(before.ends_with(b":") && rest.starts_with(b"//") && !rest.starts_with(b"///")) {
            paths
                .extend(ends[word..].iter().take(MAX_WORDS).map(|end| as_path(&text[start..*end])));
        }
    }
    paths
}

fn first_line(program: &Path) -> String {
    let mut start = Vec::new();
    if program.is_file() {
        let _ = File::open(program).and_then(|it| it.take(MAX_SHEBANG).read_to_end(&mut start));
    }
    String::from_utf8_lossy(&start).lines().next().unwrap_or_default().into()
}

fn is_named_in(writable: &Writable, text: &OsStr) -> bool {
    paths_in(text).iter().any(|path| path.is_absolute() && writable.around(path).is_some())
}

fn check(writable: &Writable, path: &Path, what: &str) -> Result<(), Unavailable> {
    let Some(place) = writable.around(path) else { return Ok(()) };
    let why = format!("{what} is in {place:?}, which a sandbox can write or could before");
    Err(Unavailable::Withheld(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writable_path_is_found_however_a_text_holds_it() {
        let writable = Writable(vec!["/app".into(), "/srv/my app, v2".into(), in_home("~/app")]);
        for text in [
            "/usr/lib:/srv/my app, v2/src",
            "--config=/srv/my app, v2/a.toml",
            "-Mstrict -I/app/lib",
            "--require \"/app/a.js\"",
            "--import file:///app/a.js",
            "/usr/lua/?.lua;/app/?.lua",
            "cat </app/key",
            ". \"$HOME/app/env\"",
        ] {
            assert!(is_named_in(&writable, text.as_ref()), "{text}");
        }
        for text in ["", "-", "op://app/key", "team/app/key", "/application:/usr/app", "/srv/my"] {
            assert!(!is_named_in(&writable, text.as_ref()), "{text}");
        }
    }
}
