//! Takes away privileges, and the few system calls that lead out of a network namespace.

#![allow(unsafe_code)]

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use nix::errno::Errno;
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
const CAP_SETFCAP: libc::c_ulong = 31;
const X32_SYSCALL_BIT: u32 = 0x4000_0000;

/// Applies to this process and its children. The process keeps its capabilities until it execs.
pub fn restrict() -> anyhow::Result<()> {
    // Without this one, user 0 cannot make a user namespace, as a nested sandbox must.
    let is_dropped = |it: &libc::c_ulong| *it != CAP_SETFCAP || !nix::unistd::geteuid().is_root();
    for capability in (0..64).filter(is_dropped) {
        // SAFETY: this request takes one number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            Ok(_) | Err(Errno::EINVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // The kernel reads only the low 32 bits of these arguments, so the filter compares only those.
    let argument_is = |index, value| {
        SeccompRule::new(vec![SeccompCondition::new(index, Dword, SeccompCmpOp::Eq, value)?])
    };
    // The caller's keyring holds logins, and io_uring makes sockets without passing any filter.
    let calls =
        [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_io_uring_setup];
    deny(&calls, &[], Errno::ENOSYS)?;
    // vsock connects a virtual machine to its host.
    deny(&[libc::SYS_socket], &[argument_is(0, libc::AF_VSOCK as u64)?], Errno::EAFNOSUPPORT)?;
    // These push input into the terminal, which the caller's shell would then run.
    let typing = [argument_is(1, libc::TIOCSTI as _)?, argument_is(1, libc::TIOCLINUX as _)?];
    deny(&[libc::SYS_ioctl], &typing, Errno::EPERM)
}

/// Sets `no_new_privs`, and installs a filter that fails `calls` with `errno` when any of `rules`
/// matches, or always if there are no rules.
fn deny(calls: &[i64], rules: &[SeccompRule], errno: Errno) -> anyhow::Result<()> {
    let rules = calls.iter().map(|call| (*call, rules.to_vec())).collect();
    let (action, arch) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into()?);
    let filter =
        BpfProgram::try_from(SeccompFilter::new(rules, SeccompAction::Allow, action, arch)?)?;
    Ok(seccompiler::apply_filter(&[deny_other_abis(), filter].concat())?)
}

/// Fails each 32-bit or x32 call with `ENOSYS`. seccompiler cannot express this: it kills a process
/// that calls through another architecture, and it lets x32 calls pass.
fn deny_other_abis() -> BpfProgram {
    let op = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| op(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    vec![
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        op(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 0, 2),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        op(BPF_JMP | BPF_JGE, X32_SYSCALL_BIT, 0, 1),
        op(BPF_RET, libc::SECCOMP_RET_ERRNO | Errno::ENOSYS as u32, 0, 0),
    ]
}
