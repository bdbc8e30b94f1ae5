//! A PostgreSQL server on a Unix socket, which lasts as long as the test process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use crate::domain::Segment;

/// The end of its input is the end of the tests, however they end. PostgreSQL refuses to run as
/// root, so root gives it a user namespace in which it is somebody else.
const SERVE: &str = r#"
    set -e
    dir=$(mktemp -d)
    trap 'rm -rf "$dir"' EXIT
    user=; [ "$(id -u)" != 0 ] || user='unshare --map-user=nobody --map-group=1000'
    $user initdb -D "$dir" -U postgres -A trust -E UTF8 --no-sync --no-locale >/dev/null
    $user pg_ctl start -s -w -D "$dir" -l "$dir/log" -o "-F -h '' -k $dir -N 300"
    echo "$dir"
    read -r _ || $user pg_ctl stop -s -D "$dir" -m immediate
"#;

static SERVER: LazyLock<(Child, String)> = LazyLock::new(|| {
    let mut shell = command("sh");
    shell.args(["-c", SERVE]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = shell.spawn().unwrap();
    let folder = BufReader::new(child.stdout.take().unwrap()).lines().next();
    (child, folder.expect("PostgreSQL did not start: run scripts/setup").unwrap())
});

/// The URL of an empty database.
pub fn new_database() -> String {
    let (folder, name) = (&SERVER.1, Segment::random("test"));
    let made = command("createdb").args(["-h", folder, "-U", "postgres", name.as_str()]).status();
    assert!(made.unwrap().success());
    format!("postgres://postgres@/{name}?host={folder}")
}

fn command(program: &str) -> Command {
    let debian = glob::glob("/usr/lib/postgresql/*/bin").unwrap().flatten();
    let path = std::env::var_os("PATH").unwrap();
    let mut command = Command::new(program);
    command.env("PATH", std::env::join_paths(debian.chain(std::env::split_paths(&path))).unwrap());
    command
}
