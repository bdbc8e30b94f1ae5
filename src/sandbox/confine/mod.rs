//! The sandbox of `postern run`: namespaces whose only way out is three listeners.
//!
//! ```text
//! postern run        the proxy; outside                         `Confined`, in this file
//! └─ monitor         makes the namespaces; guards the project   `inside::monitor`
//!    └─ init         process 1: mounts, relays ports, reaps     `inside::init`
//!       └─ CMD       no capabilities
//! ```
//!
//! The monitor is this program started again with an empty environment, so no key is ever in the
//! memory of a process that the sandbox can see.

mod channel;
mod covers;
mod files;
pub mod git_config;
mod git_index;
mod guard;
mod inside;
mod mounts;
mod nesting;
mod network;
mod nss;
mod ports;
pub mod redact;
mod syscalls;
mod system;
mod trust;

use std::ffi::OsString;
use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpgrp, tcgetpgrp, tcsetpgrp};
use serde::{Deserialize, Serialize};

pub use crate::files::nofollow;
use crate::socket::Channel;
use channel::{Report, readable};
pub use files::{Mount, MountSource};
pub use guard::{GuardPlan, Notice, linked_folders, real_parent};
pub use inside::monitor;
pub use network::Listeners;
pub use ports::{PublishedPort, listen};
pub use system::SYSTEM_FOLDERS;
pub use trust::{CA_BUNDLE, JAVA_TRUST_STORE, SystemRoots, TrustPlan};

/// The hidden command that calls [`monitor`].
pub const MONITOR_COMMAND: &str = "monitor-sandbox";

const FORWARDED_SIGNALS: [Signal; 11] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
];

/// How long a command that has run out of time has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// What the monitor works on while the proxy starts.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub guard: GuardPlan,
    /// The ports of the host's loopback that the sandbox is led to, through the proxy.
    pub host_ports: Vec<u16>,
}

/// What to run, and what it sees beside the system.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub command: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    #[serde(with = "channel::any_path")]
    pub folder: PathBuf,
    /// Of two at one path, the later is on top.
    pub mounts: Vec<Mount>,
    pub trust: TrustPlan,
    /// The sandbox's ports that the host's listeners lead to, in the same order.
    pub published: Vec<u16>,
}

pub struct Ending {
    pub status: ExitStatus,
    pub timed_out: bool,
    pub notices: Vec<Notice>,
}

/// Dropping it ends every process in the sandbox, and waits for that.
pub struct Confined {
    monitor: Child,
    /// No process is left in the sandbox, and the monitor has made its last report.
    is_checked: bool,
    channel: Channel,
    signals: SignalFd,
    /// The controlling terminal, if this job has it.
    terminal: Option<File>,
    /// Until the command runs, one thread leaves signals unblocked, so that Ctrl-C ends the start.
    signal_thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Confined {
    /// Starts making the namespaces. Call it before any thread starts: it blocks signals, and for
    /// a moment holds a descriptor that children inherit.
    pub fn start() -> anyhow::Result<Self> {
        let (release, released) = mpsc::channel();
        let signal_thread = Some((release, thread::spawn(move || released.recv().unwrap_or(()))));
        let forwarded = SigSet::from_iter(FORWARDED_SIGNALS);
        forwarded.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC;
        let signals = SignalFd::with_flags(&forwarded, flags)?;
        let (ours, theirs) = UnixStream::pair()?;
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        let mut monitor = Command::new("/proc/self/exe");
        monitor.arg0("postern").args([MONITOR_COMMAND, &theirs.as_raw_fd().to_string()]);
        let monitor = monitor.env_clear().spawn().context("cannot start the sandbox")?;
        let terminal = File::open("/dev/tty").ok().filter(|tty| tcgetpgrp(tty) == Ok(getpgrp()));
        Ok(Self {
            monitor,
            is_checked: false,
            channel: Channel::new(ours),
            signals,
            terminal,
            signal_thread,
        })
    }

    pub fn listeners(&mut self, setup: &Setup) -> anyhow::Result<Listeners> {
        // If the monitor has failed, its report says why.
        self.channel.send(setup).ok();
        match self.channel.receive()? {
            Some(Report::Listening) => {
                Listeners::of(self.channel.receive_descriptors()?).context("a listener is missing")
            }
            Some(Report::Failed(why)) => bail!(why),
            _ => bail!("the sandbox ended before it was made"),
        }
    }

    /// Blocks until the command ends. Forwards signals to it, and calls `suspend` whenever it stops.
    pub fn run(
        mut self,
        plan: &Plan,
        published: Vec<Vec<TcpListener>>,
        timeout: Option<Duration>,
        suspend: impl Fn() -> nix::Result<()>,
    ) -> anyhow::Result<Ending> {
        if let Some((release, thread)) = self.signal_thread.take() {
            drop(release);
            thread.join().ok();
        }
        if self.channel.send(plan).is_ok() {
            published.into_iter().try_for_each(|it| self.channel.send_descriptors(&it))?;
        }
        let mut deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut status, mut timed_out) = (None, false);
        loop {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let [signalled, reported] =
                readable([self.signals.as_fd(), self.channel.as_fd()], left)?;
            if left == Some(Duration::ZERO) && !reported {
                self.forward_signal(if timed_out { libc::SIGKILL } else { libc::SIGTERM });
                (deadline, timed_out) = (Some(Instant::now() + GRACE), true);
            }
            if signalled && let Some(signal) = self.signals.read_signal()? {
                let number = signal.ssi_signo as i32;
                // The terminal signals the command directly, but sends SIGHUP only to the leader.
                if signal.ssi_code != libc::SI_KERNEL || number == libc::SIGHUP {
                    self.forward_signal(number);
                }
            }
            if !reported {
                continue;
            }
            match self.channel.receive()? {
                Some(Report::Exited(raw)) => {
                    (status, deadline) = (Some(ExitStatus::from_raw(raw)), None)
                }
                Some(Report::Checked(notices)) => {
                    self.is_checked = true;
                    // Without a status, the sandbox's first process was killed from outside.
                    let status = status.unwrap_or(ExitStatus::from_raw(libc::SIGKILL));
                    return Ok(Ending { status, timed_out, notices });
                }
                // Nobody may be there to continue it, and the time must still run out.
                Some(Report::Stopped) if deadline.is_some() && self.terminal.is_none() => {}
                Some(Report::Stopped) => {
                    suspend()?;
                    self.forward_signal(libc::SIGCONT);
                }
                Some(Report::Failed(why)) => bail!(why),
                _ => bail!("the sandbox was ended from outside"),
            }
        }
    }

    fn forward_signal(&mut self, signal: i32) {
        // If the command has just ended, the report of that is still to be read.
        self.channel.send(&signal).ok();
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        self.channel.close();
        if !self.is_checked {
            self.monitor.wait().ok();
        }
        // A shell in the sandbox cannot hand the terminal back to a job that it cannot see.
        if let Some(terminal) = &self.terminal
            && let Ok(holder) = tcgetpgrp(terminal)
            && nix::sys::signal::killpg(holder, None) == Err(nix::errno::Errno::ESRCH)
        {
            tcsetpgrp(terminal, getpgrp()).ok();
        }
    }
}

/// Ends this process as the command ended, so that a shell's loop stops at Ctrl-C.
pub fn exit_like(status: ExitStatus) -> std::process::ExitCode {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        SigSet::from(signal).thread_unblock().and_then(|()| raise(signal)).ok();
    }
    let code = status.code().or(status.signal().map(|number| 128 + number));
    u8::try_from(code.unwrap_or(2)).unwrap_or(2).into()
}
