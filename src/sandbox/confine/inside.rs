//! The two processes between the proxy and the command.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::fd::{AsFd, FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{
    ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, getegid, geteuid, setpgid,
};

use super::channel::{Report, readable};
use super::covers::Covers;
use super::guard::{Guard, Notice, Protections};
use super::nesting::NestingWatch;
use super::trust::SystemRoots;
use super::{Plan, Setup, files, mounts, network, ports, syscalls};
use crate::socket::Channel;

/// What init tells the monitor: that the command is making a namespace, and that no process is left.
const NESTING: [u8; 1] = [1];
const EMPTY: [u8; 1] = [2];
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(200);
/// In a large project, scans take a fiftieth of one core.
const PAUSE_PER_SCAN_TIME: u32 = 50;

const NO_NAMESPACES: &str = "\
this user may not make user namespaces, and the sandbox needs them. Turn them on with one of:
  Ubuntu   sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  Debian   sudo sysctl kernel.unprivileged_userns_clone=1
  any      sudo sysctl user.max_user_namespaces=10000
  Docker   --security-opt seccomp=unconfined --security-opt systempaths=unconfined
The kernel said";

/// All that the hidden command does. `channel` is the descriptor that `Confined` left open.
pub fn monitor(channel: RawFd) -> anyhow::Result<()> {
    let is_socket = fs::metadata(format!("/proc/self/fd/{channel}"));
    let is_socket = is_socket.is_ok_and(|it| it.file_type().is_socket());
    ensure!(channel > 2 && is_socket, "this command is for `postern run` alone");
    // SAFETY: it is open, and inherited, so nothing else in this process owns it.
    let mut channel = Channel::new(unsafe { UnixStream::from_raw_fd(channel) });
    if let Err(error) = set_up_and_guard(&mut channel) {
        // If the proxy has gone, nobody is left to tell.
        channel.send(&Report::Failed(format!("{error:#}"))).ok();
    }
    Ok(())
}

fn set_up_and_guard(channel: &mut Channel) -> anyhow::Result<()> {
    enter_namespaces().context(NO_NAMESPACES)?;
    mounts::check_kernel()?;
    let Some(Setup { guard, host_ports }) = channel.receive()? else { return Ok(()) };
    let listeners = network::set_up(&host_ports)?;
    channel.send(&Report::Listening)?;
    channel.send_descriptors(&listeners)?;
    drop(listeners);
    let (guard, protections) = Guard::start(guard).context("cannot protect the project")?;
    let (to_init, to_monitor) = UnixStream::pair()?;
    // SAFETY: this process has one thread, or the kernel would have refused it a user namespace.
    match unsafe { fork() }? {
        ForkResult::Child => {
            drop((guard, to_init));
            init(channel, protections, &host_ports, &to_monitor)
        }
        ForkResult::Parent { child } => {
            drop((protections, to_monitor));
            // Out of the job's process group, which the command and the user's shell can kill or stop.
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            let notices = guard_until_empty(guard, &to_init, child);
            if channel.send(&Report::Checked(notices.clone())).is_err() {
                notices.iter().for_each(|notice| eprintln!("postern: {notice}"));
            }
            close_standard_streams();
            waitpid(child, None).ok();
            Ok(())
        }
    }
}

fn guard_until_empty(mut guard: Guard, mut to_init: &UnixStream, init: Pid) -> Vec<Notice> {
    let (mut pause, mut message) = (MIN_SCAN_INTERVAL, [0]);
    loop {
        if readable([to_init.as_fd()], Some(pause)) == Ok([false]) {
            let start = Instant::now();
            guard.check();
            pause = MIN_SCAN_INTERVAL.max(start.elapsed() * PAUSE_PER_SCAN_TIME);
            continue;
        }
        match to_init.read_exact(&mut message).map(|()| message) {
            Ok(NESTING) => {
                guard.note_originals();
                to_init.write_all(&NESTING).ok();
            }
            Ok(_) => return guard.finish(),
            Err(_) => {
                // This returns only when every other process in the sandbox has gone too.
                while waitpid(init, None) == Err(Errno::EINTR) {}
                return guard.finish();
            }
        }
    }
}

/// The kernel takes some milliseconds to tear the namespaces down. Whoever reads the command's output
/// to its end need not wait for that.
fn close_standard_streams() {
    if let Ok(null) = fs::File::open("/dev/null") {
        let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
    }
}

/// The caller keeps its own ids, so that the files that it makes are its own.
fn enter_namespaces() -> io::Result<()> {
    let (user, group) = (geteuid(), getegid());
    let apart = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC;
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID | apart)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// When this returns, the kernel ends all else in the sandbox.
fn init(
    channel: &mut Channel,
    protections: Protections,
    host_ports: &[u16],
    mut to_monitor: &UnixStream,
) -> anyhow::Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    let roots = SystemRoots::read();
    let Some(plan) = channel.receive::<Plan>()? else { return Ok(()) };
    let mut published = Vec::new();
    for port in &plan.published {
        published.extend(channel.receive_descriptors()?.into_iter().map(|it| (it, *port)));
    }
    let covers = files::arrange(&plan, protections, roots)?;
    syscalls::restrict().context("cannot take the sandbox's privileges away")?;
    hide_host_descriptors()?;
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    let children = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC)?;
    // These threads start now, so that they too have the signal blocked.
    published.into_iter().try_for_each(|(listener, port)| ports::forward(listener.into(), port))?;
    host_ports.iter().copied().try_for_each(ports::forward_from_ipv6)?;

    let (program, arguments) = plan.command.split_first().context("no command was given")?;
    // Postern's allocator turns huge pages off, and the command would inherit that.
    let _ = nix::sys::prctl::set_thp_disable(false);
    let mut command = Command::new(program);
    command.args(arguments).envs(plan.env.iter().cloned());
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    // After the threads have started, as the filter is for the command.
    let nesting = NestingWatch::start().ok();
    if nesting.is_none() {
        announce_nesting(to_monitor)?;
    }
    match command.spawn() {
        Ok(child) => {
            let command = Pid::from_raw(child.id() as i32);
            supervise(command, channel, &children, &covers, nesting.as_ref(), to_monitor)?;
            // From process 1, this reaches all others in the sandbox and nothing else.
            while kill(Pid::from_raw(-1), Signal::SIGKILL).is_ok() {
                // SAFETY: a null status is allowed.
                unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::__WALL) };
            }
            close_standard_streams();
            Ok(to_monitor.write_all(&EMPTY)?)
        }
        Err(error) => {
            eprintln!("postern: cannot run {}: {error}", program.display());
            let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            Ok(channel.send(&Report::Exited(code << 8))?)
        }
    }
}

/// An inherited socket is on the host's network, and an inherited folder in the host's view of the
/// files. Pipes and plain files pass, as `<(…)` and make's job server need them.
fn hide_host_descriptors() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        let descriptor: RawFd = entry.file_name().to_string_lossy().parse().unwrap_or(0);
        let kind = fs::metadata(entry.path())?.file_type();
        if descriptor > 2 && (kind.is_socket() || kind.is_dir()) {
            // SAFETY: it changes a flag of an open descriptor, and touches no memory.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

fn supervise(
    command: Pid,
    channel: &mut Channel,
    children: &SignalFd,
    covers: &Covers,
    nesting: Option<&NestingWatch>,
    to_monitor: &UnixStream,
) -> anyhow::Result<()> {
    let mut has_nested = false;
    loop {
        let held_calls = nesting.map_or(children.as_fd(), AsFd::as_fd);
        let sources =
            [covers.as_fd(), children.as_fd(), channel.as_fd(), held_calls, to_monitor.as_fd()];
        let [replaced, child_changed, has_signal, is_nesting, is_unguarded] =
            readable(sources, None)?;
        // The monitor sends nothing unasked, so this is the end of its socket.
        ensure!(
            !is_unguarded,
            "the process that guards the project was killed, so the command was ended. \
             Run `postern run true` here to have its files checked"
        );
        if let Some(nesting) = nesting.filter(|_| is_nesting) {
            if !std::mem::replace(&mut has_nested, true) {
                announce_nesting(to_monitor)?;
            }
            nesting.release();
        }
        if replaced {
            covers.renew()?;
        }
        if child_changed {
            children.read_signal()?;
            for (_, status) in std::iter::from_fn(reap).filter(|(child, _)| *child == command) {
                if !libc::WIFSTOPPED(status) {
                    return Ok(channel.send(&Report::Exited(status))?);
                }
                channel.send(&Report::Stopped)?;
            }
        }
        if has_signal {
            let Some(signal) = channel.receive::<i32>()? else { return Ok(()) };
            kill(command, Signal::try_from(signal)?)?;
        }
    }
}

/// Returns once the monitor has noted the protected files as they are.
fn announce_nesting(mut to_monitor: &UnixStream) -> io::Result<()> {
    to_monitor.write_all(&NESTING)?;
    to_monitor.read_exact(&mut [0])
}

/// nix's own `waitpid` fails on a child that a real-time signal ended.
fn reap() -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let child = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
    (child > 0).then(|| (Pid::from_raw(child), status))
}
