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
use crate::files::nofollow::ResolvedPath;
use crate::files::{WritableRecord, user_folder};
use crate::vault::Unavailable;

const FOLDER: &str = "/";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// With these, the program would speak to systemd as Postern.
const OF_SYSTEMD: [&str; 4] = ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_FDNAMES", "LISTEN_PID"];
/// The kernel reads no more of a script's first line.
const MAX_SHEBANG: u64 = 256;

/// What any run of this user could write. They are read each time, as another run may have begun.
struct Writable(Vec<PathBuf>);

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

    writable.check(&program, "the program")?;
    if program.metadata().is_ok_and(|it| it.permissions().mode() & 0o002 != 0) {
        return Err(Unavailable::Withheld("anybody can write the program".into()));
    }
    for word in first_line(&program).strip_prefix("#!").unwrap_or_default().split_whitespace() {
        writable.check(word.as_ref(), "its interpreter")?;
    }
    for argument in &arguments {
        let text = argument.to_string_lossy();
        // As in `--config=PATH`, and `sh -c 'cat PATH'`.
        let parts = text.split(['=', ' ', '\'', '"']).map(in_home);
        let is_path = |it: &PathBuf| it.is_absolute() || Path::new(FOLDER).join(it).exists();
        for path in parts.chain([argument.clone()]).filter(is_path) {
            writable.check(&path, "a path in its arguments")?;
        }
    }

    let mut prepared = Command::new(program);
    prepared.args(arguments).current_dir(FOLDER);
    // A project's venv or `.envrc` leaves variables such as PYTHONPATH that lead into it.
    for (name, value) in env::vars_os().filter(|(name, _)| name != "HOME") {
        let mut parts = value.as_bytes().split(|byte| b": =".contains(byte));
        let is_unsafe = |part: &[u8]| {
            part.starts_with(b"/") && writable.around(OsStr::from_bytes(part).as_ref()).is_some()
        };
        if is_unsafe(value.as_bytes())
            || parts.any(is_unsafe)
            || OF_SYSTEMD.iter().any(|it| name == *it)
        {
            prepared.env_remove(name);
        }
    }
    prepared.env("PWD", FOLDER).env("PATH", env::join_paths(folders).unwrap_or_default());
    Ok(prepared)
}

fn in_home(word: &str) -> PathBuf {
    word.strip_prefix("~/").zip(env::home_dir()).map_or(word.into(), |(rest, home)| home.join(rest))
}

fn first_line(program: &Path) -> String {
    let mut start = Vec::new();
    if program.is_file() {
        let _ = File::open(program).and_then(|it| it.take(MAX_SHEBANG).read_to_end(&mut start));
    }
    String::from_utf8_lossy(&start).lines().next().unwrap_or_default().into()
}

impl Writable {
    fn read() -> Self {
        let Some(state) = user_folder().and_then(|it| it.canonicalize().ok()) else {
            return Self(Vec::new());
        };
        let recorded = WritableRecord::in_state(&state).read().into_iter().map(|(_, place)| place);
        // The sandboxes' home folders are there.
        Self(recorded.chain([state.join("projects")]).collect())
    }

    /// The place that holds the path, or a symlink on the way to it.
    fn around(&self, path: &Path) -> Option<&Path> {
        let path = Path::new(FOLDER).join(path);
        let mut steps = ResolvedPath::of(&path).into_steps().chain([path]);
        steps.find_map(|step| self.0.iter().find(|place| step.starts_with(place))).map(|it| &**it)
    }

    fn check(&self, path: &Path, what: &str) -> Result<(), Unavailable> {
        let Some(place) = self.around(path) else { return Ok(()) };
        let why = format!("{what} is in {place:?}, which a sandbox can write or could before");
        Err(Unavailable::Withheld(why))
    }
}
