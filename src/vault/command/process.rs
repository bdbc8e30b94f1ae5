//! Runs a program in a process group of its own, for a bounded time and a bounded output.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgrp, setpgid, setsid, tcgetpgrp, tcsetpgrp};
use parking_lot::{Mutex, MutexGuard};
use zeroize::Zeroizing;

use crate::vault::Unavailable;

const MAX_OUTPUT: usize = 64 << 10;
const POLL_MILLIS: u8 = 5;

static MAY_PROMPT: AtomicBool = AtomicBool::new(true);

/// From now on no command gets this process's terminal. A sandbox that shares it could read the
/// passphrase, and a server has nobody there.
pub fn stop_prompting() {
    MAY_PROMPT.store(false, Ordering::Relaxed);
}

/// The controlling terminal, lent to one command. Dropping it takes the terminal back as it was.
struct Terminal {
    file: File,
    modes: Termios,
    _turn: MutexGuard<'static, ()>,
}

/// Blocks, and changes the calling thread's signal mask.
pub fn run(mut command: Command, timeout: Duration) -> Result<Zeroizing<Vec<u8>>, Unavailable> {
    let terminal = Terminal::borrow();
    let started = attach(&mut command, terminal.as_ref()).and_then(|()| command.spawn());
    let mut child =
        started.map_err(|why| Unavailable::Outage(format!("it cannot be started: {why}")))?;
    let group = Pid::from_raw(child.id().cast_signed());
    let printed = match child.stdout.take() {
        Some(pipe) => follow(group, pipe, timeout, terminal.as_ref()),
        None => Err(ErrorKind::BrokenPipe.into()),
    };
    if printed.is_err() {
        // Its leader is not reaped yet, so the number is still this group's.
        let _ = killpg(group, Signal::SIGKILL);
    }
    match (printed, child.wait()) {
        (Ok(printed), Ok(status)) if status.success() => Ok(printed),
        (Ok(_), Ok(status)) => {
            let advice = if terminal.is_some() { "" } else { ". Run it yourself to see why" };
            Err(Unavailable::Outage(format!("it failed ({status}){advice}")))
        }
        (Err(why), _) | (_, Err(why)) => Err(Unavailable::Outage(why.to_string())),
    }
}

/// Standard error may hold a secret, so it goes to a person or nowhere.
#[expect(unsafe_code, reason = "the standard library cannot start a session, or set a signal mask")]
fn attach(command: &mut Command, terminal: Option<&Terminal>) -> io::Result<()> {
    command.stdout(Stdio::piped());
    match terminal {
        Some(Terminal { file, .. }) => {
            // gpg's agent opens the terminal by the name of this one, so `/dev/tty` comes last.
            let (input, errors) = (io::stdin(), io::stderr());
            let named =
                [input.as_fd(), errors.as_fd()].into_iter().find(|it| tcgetpgrp(it).is_ok());
            command
                .stdin(named.unwrap_or(file.as_fd()).try_clone_to_owned()?)
                .stderr(file.try_clone()?)
        }
        // Or gpg's agent would ask at the terminal that it was started from.
        None => command.stdin(Stdio::null()).stderr(Stdio::null()).env("GPG_TTY", "/dev/null"),
    };
    let (has_terminal, unblocked) = (terminal.is_some(), SigSet::empty());
    let set_up = move || {
        match has_terminal {
            true => setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
            false => drop(setsid()?),
        }
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(unblocked.thread_set_mask()?)
    };
    // SAFETY: it makes only system calls that are safe after a fork, and allocates nothing.
    unsafe { command.pre_exec(set_up) };
    Ok(())
}

/// Waits for the exit and not for the pipe's end, as an agent that the program starts may keep that open.
fn follow(
    group: Pid,
    mut pipe: ChildStdout,
    timeout: Duration,
    terminal: Option<&Terminal>,
) -> io::Result<Zeroizing<Vec<u8>>> {
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // In a pipeline a pager may be reading the terminal, so there it is lent only on demand.
    terminal.filter(|_| io::stdout().is_terminal()).inspect(|it| it.give_to(group));
    let (began, mut printed) = (Instant::now(), Zeroizing::new(Vec::with_capacity(MAX_OUTPUT + 1)));
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED;
    loop {
        let status = waitid(Id::Pid(group), flags | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)?;
        let room = MAX_OUTPUT + 1 - printed.len();
        let is_open = match pipe.by_ref().take(room as u64).read_to_end(&mut printed) {
            Err(why) if why.kind() == ErrorKind::WouldBlock => true,
            other => other.map(|_| false)?,
        };
        if printed.len() > MAX_OUTPUT {
            return Err(io::Error::other(format!("it printed over {} KiB", MAX_OUTPUT >> 10)));
        }
        match (status, terminal) {
            (WaitStatus::Exited(..) | WaitStatus::Signaled(..), _) => return Ok(printed),
            (WaitStatus::Stopped(..), Some(terminal)) => terminal.give_to(group),
            _ => {}
        }
        if began.elapsed() >= timeout {
            let timeout = humantime::format_duration(timeout);
            return Err(io::Error::other(format!(
                "it did not end within its --timeout of {timeout}"
            )));
        }
        let mut waited_for = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut waited_for[..usize::from(is_open)], POLL_MILLIS);
    }
}

impl Terminal {
    fn borrow() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = MAY_PROMPT.load(Ordering::Relaxed).then(|| TURN.lock())?;
        let file = File::options().read(true).write(true).open("/dev/tty").ok()?;
        let modes = tcgetattr(&file).ok().filter(|_| tcgetpgrp(&file) == Ok(getpgrp()))?;
        // Or taking the terminal back would stop this process.
        SigSet::from(Signal::SIGTTOU).thread_block().ok()?;
        Some(Self { file, modes, _turn })
    }

    fn give_to(&self, group: Pid) {
        let _ = tcsetpgrp(&self.file, group);
        let _ = killpg(group, Signal::SIGCONT);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if tcgetpgrp(&self.file) != Ok(getpgrp()) {
            let _ = tcsetpgrp(&self.file, getpgrp());
            // A prompt that was killed leaves the echo off, and half a passphrase unread.
            let is_changed = tcgetattr(&self.file).is_ok_and(|it| it != self.modes);
            let when = if is_changed { SetArg::TCSAFLUSH } else { SetArg::TCSANOW };
            let _ = tcsetattr(&self.file, when, &self.modes);
        }
    }
}
