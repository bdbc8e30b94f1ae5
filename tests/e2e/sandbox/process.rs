//! `postern run` stands in for its command: status, signals, terminal and a clean end.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::sync::Arc;

use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::user::User;
use crate::support::*;

fn is_running(marker: &str) -> bool {
    let lines = glob::glob("/proc/[0-9]*/cmdline").unwrap().flatten();
    lines.filter_map(|path| fs::read_to_string(path).ok()).any(|line| line.contains(marker))
}

#[test]
fn input_output_and_status_pass_through() {
    in_world(async |world| {
        let user = User::new(world);
        let output = user.run("--quiet", "cat; echo said >&2; exit 42").run_with_input(b"in").await;
        assert_eq!((output.code, &*output.stdout, &*output.stderr), (42, "in", "said\n"));
        assert_eq!(user.run("", "kill -KILL $$").run().await.code, 137);
        for (program, code) in [("no-such-program", 127), ("/etc/passwd", 126)] {
            let output = user.command(&user.postern).args(["run", program]).run().await;
            assert!(output.code == code && output.stderr.contains(program), "{output:?}");
        }
        let script = "postern run -- cat <(echo substituted); postern run echo --flag";
        assert_eq!(user.command("bash").args(["-c", script]).ok().await, "substituted\n--flag\n");
    });
}

#[test]
fn signals_reach_the_command() {
    in_world(async |world| {
        let user = User::new(world);
        let script = "trap 'echo reloaded' HUP; trap 'exit 7' TERM; echo ready
            while :; do sleep 0.02; done";
        let mut run = world.spawn(&mut user.run("", script));
        run.until_printed("ready").await;
        run.signal(Signal::SIGHUP);
        run.until_printed("reloaded").await;
        run.signal(Signal::SIGTERM);
        assert_eq!(run.wait().await, 7);
    });
}

#[test]
fn nothing_is_left_behind() {
    in_world(async |world| {
        let user = User::new(world);
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        user.run("", "setsid sleep 98765 >/dev/null 2>&1 &").ok().await;
        assert!(!is_running("98765"));

        let mut run = world.spawn(&mut user.run("", "setsid sleep 98765 & echo ready; wait"));
        run.until_printed("ready").await;
        assert!(is_running("98765"));
        run.kill().await;
        eventually("the sandbox's end", async || !is_running("98765") && !is_running("keep-"))
            .await;
        assert_eq!(fs::read_to_string("/proc/self/mounts").unwrap(), mounts);
        for folder in [user.project.clone(), world.dir.join("tmp")] {
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        }
    });
}

/// An interactive shell, with job control.
pub struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<String>>,
    _shell: tokio::process::Child,
}

impl Terminal {
    pub async fn open(user: &User<'_>) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        // So that pinentry can open it by its name, as a user's own terminal.
        nix::sys::stat::fchmod(&pty.slave, nix::sys::stat::Mode::from_bits_truncate(0o666))
            .unwrap();
        let side = || pty.slave.try_clone().unwrap();
        // A suite that runs in the background ignores SIGINT and SIGQUIT, and children inherit that.
        let mut shell = user.command("env");
        shell.args(["--default-signal", "setsid"]);
        shell.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("PS1", "outside> ");
        let shell = shell.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let (keyboard, screen) = (File::from(pty.master), Arc::<Mutex<String>>::default());
        let (mut display, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut bytes) {
                let text = String::from_utf8_lossy(&bytes[..length]);
                print!("{text}");
                shown.lock().push_str(&text);
            }
        });
        let mut terminal = Self { keyboard, screen, _shell: shell };
        terminal.type_until("stty -echo; echo qu''iet\n", "quiet").await;
        terminal
    }

    /// Gives all that was shown meanwhile.
    pub async fn type_until(&mut self, keys: &str, wanted: &str) -> String {
        self.screen.lock().clear();
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        eventually(wanted, async || self.screen.lock().contains(wanted)).await;
        self.screen.lock().clone()
    }
}

#[test]
fn the_terminal_and_job_control_work() {
    in_world(async |world| {
        let user = User::new(world);
        let echo = "test -t 0 && echo ready; while read -r line; do echo \"heard $line\"; done";
        user.write("echo", echo);
        let mut terminal = Terminal::open(&user).await;
        terminal.type_until("for round in 1 2; do postern run sh echo; done\n", "ready").await;
        terminal.type_until("one\n", "heard one").await;
        terminal.type_until("\x03", "outside> ").await;

        terminal.type_until("postern run sh echo\n", "ready").await;
        terminal.type_until("\x1a", "Stopped").await;
        terminal.type_until("fg\n", "postern run").await;
        terminal.type_until("two\n", "heard two").await;
        terminal.type_until("\x03", "Nothing used the network").await;
        terminal.type_until("echo status $?\n", "status 130").await;
    });
}

#[test]
fn a_shell_inside_gives_the_terminal_back() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(
            "wrapper",
            "PS1='inside> ' postern run bash --norc -i; read line; echo got $line",
        );
        let mut terminal = Terminal::open(&user).await;
        terminal.type_until("sh wrapper\n", "inside> ").await;
        terminal.type_until("exit\n", "Nothing used the network").await;
        terminal.type_until("it\n", "got it").await;
    });
}

#[test]
fn the_command_cannot_type_into_the_terminal() {
    in_world(async |world| {
        let user = User::new(world);
        // On a pipe the call fails either way; how it fails shows whether the filter saw it.
        let script = format!("perl -e 'ioctl(STDIN, {}, $key = 1); print 0+$!'", libc::TIOCSTI);
        let outside = user.command("sh").args(["-c", &script]).ok().await;
        assert_eq!(outside, libc::ENOTTY.to_string());
        assert_eq!(user.run("", &script).ok().await, libc::EPERM.to_string());
    });
}

#[test]
fn the_filter_fails_each_listed_call_with_its_own_error() {
    in_world(async |world| {
        let user = User::new(world);
        let high_bits = 1_i64 << 32;
        // With these arguments, a call that got past the filter would fail with another error.
        for (call, first, second, errno) in [
            (libc::SYS_keyctl, -1, 0, libc::ENOSYS),
            (libc::SYS_add_key, 0, 0, libc::ENOSYS),
            (libc::SYS_request_key, 0, 0, libc::ENOSYS),
            (libc::SYS_io_uring_setup, 0, 0, libc::ENOSYS),
            (libc::SYS_socket, i64::from(libc::AF_VSOCK), -1, libc::EAFNOSUPPORT),
            (libc::SYS_socket, i64::from(libc::AF_VSOCK) | high_bits, -1, libc::EAFNOSUPPORT),
            (libc::SYS_ioctl, -1, libc::TIOCLINUX as i64, libc::EPERM),
            (libc::SYS_ioctl, -1, libc::TIOCSTI as i64 | high_bits, libc::EPERM),
            // Other uses of the same calls reach the kernel.
            (libc::SYS_socket, i64::from(libc::AF_INET), -1, libc::EINVAL),
            (libc::SYS_ioctl, -1, libc::TIOCGWINSZ as i64, libc::EBADF),
        ] {
            let script = format!("perl -e 'syscall({call}, {first}, {second}, 0, 0); print 0+$!'");
            assert_eq!(user.run("", &script).ok().await, errno.to_string(), "{script}");
        }
    });
}
