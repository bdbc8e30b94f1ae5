//! What every sandbox sees of the system: programs and settings, a few devices, and its own `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::geteuid;

use super::files::{Mount, MountSource};
use super::mounts::MountTree;

/// Read-only. Any other folder of the host's is absent, unless the plan lists it.
pub const SYSTEM_FOLDERS: [&str; 26] = [
    "/bin",
    "/etc",
    "/gnu",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix",
    "/opt",
    "/run/booted-system",
    "/run/current-system",
    "/run/opengl-driver",
    "/run/opengl-driver-32",
    "/run/wrappers",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
    "/var/cache",
    "/var/db",
    "/var/empty",
    "/var/lib",
    "/var/lock",
    "/var/opt",
    "/var/run",
    "/var/usrlocal",
];
const IN_MEMORY: [&str; 5] = ["/dev", "/dev/shm", "/run", "/tmp", "/var/tmp"];
/// No disk, and none of the user's other terminals.
const DEVICES: [&str; 9] =
    ["full", "null", "random", "tty", "urandom", "zero", "dri", "dxg", "kfd"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];
/// Root owns these, and so needs no capability to read them.
const SECRETS_OF_ROOT: [&str; 6] = [
    "/etc/shadow*",
    "/etc/gshadow*",
    "/etc/ssh/ssh_host_*_key",
    "/etc/ssl/private",
    "/var/lib/docker",
    "/var/lib/kubelet",
];
/// The same for writing. `/proc/sys/kernel/core_pattern` alone would run a program on the host.
const KERNEL_SETTINGS: [&str; 7] = ["acpi", "bus", "fs", "irq", "scsi", "sys", "sysrq-trigger"];

pub fn mounts() -> Vec<Mount> {
    let mut mounts = Vec::from(IN_MEMORY.map(|path| Mount::new(path, MountSource::Memory)));
    for path in SYSTEM_FOLDERS.map(Path::new) {
        match path.read_link() {
            Ok(target) => mounts.push(Mount::new(path, MountSource::Link(target))),
            Err(_) if path.is_dir() => mounts.push(Mount::new(path, MountSource::ReadOnly)),
            Err(_) => {}
        }
    }
    let devices = DEVICES.iter().map(|name| Path::new("/dev").join(name));
    let devices = devices.chain(matching("/dev/nvidia*")).filter(|path| path.exists());
    mounts.extend(devices.map(|path| Mount::new(path, MountSource::Writable)));
    mounts.extend(DEVICE_LINKS.map(|(path, to)| Mount::new(path, MountSource::Link(to.into()))));
    // `ttyname` looks for the caller's terminal in /dev, as it is not in the sandbox's /dev/pts.
    if let Some(terminal) = nix::unistd::ttyname(std::io::stdin()).ok().filter(|it| it.exists()) {
        mounts.push(Mount::new("/dev/console", MountSource::Private(terminal)));
    }
    if is_root_of_host() {
        let secrets = SECRETS_OF_ROOT.into_iter().flat_map(matching);
        mounts.extend(secrets.map(|path| Mount::new(path, MountSource::Hidden)));
    }
    mounts.extend(network_files());
    mounts
}

/// Called in the new root.
pub fn finish() -> anyhow::Result<()> {
    fs::create_dir("/dev/pts")?;
    MountTree::new("devpts", &[("ptmxmode", "666"), ("mode", "620")])
        .and_then(|terminals| terminals.attach("/dev/pts".as_ref()))
        .context("cannot give the sandbox its own /dev/pts")?;
    // Only for root, as it also keeps a nested sandbox from mounting a /proc of its own.
    if is_root_of_host() {
        let paths = KERNEL_SETTINGS.map(|name| Path::new("/proc").join(name));
        for path in paths.iter().filter(|path| path.exists()) {
            MountTree::copy_at(path)?.read_only()?.attach(path)?;
        }
    }
    Ok(())
}

/// Whatever number a user namespace has given it.
fn is_root_of_host() -> bool {
    fs::metadata("/proc/sys").is_ok_and(|it| it.uid() == geteuid().as_raw())
}

fn network_files() -> Vec<Mount> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let others = fs::read_to_string("/etc/hosts").unwrap_or_default();
    let loopback = "127.0.0.1 localhost localhost.localdomain\n::1 localhost ip6-localhost";
    let is_own = |line: &&str| line.split_whitespace().any(|word| word == name.trim());
    let is_kept = |line: &&str| line.starts_with("127.") || !is_own(line);
    let others = Vec::from_iter(others.lines().filter(is_kept)).join("\n");
    let hosts = format!("{loopback}\n127.0.0.1 {}\n{others}\n", name.trim());
    // Without the host's search domains, each of which would show as a refusal.
    let resolver = "nameserver 127.0.0.1\n".to_owned();
    let mut files = vec![("/etc/hosts".into(), hosts), ("/etc/resolv.conf".into(), resolver)];
    // ssh refuses an included file that is neither root's nor the user's, and root's show as nobody's.
    let included = matching("/etc/ssh/ssh_config.d/*")
        .chain(matching("/etc/crypto-policies/*/openssh.config"));
    files.extend(included.filter_map(|path| Some((path.clone(), fs::read_to_string(path).ok()?))));
    let text = |(path, text): (PathBuf, _)| {
        Some(Mount::new(path.canonicalize().ok()?, MountSource::Text(text)))
    };
    files.into_iter().filter_map(text).collect()
}

fn matching(pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(pattern).into_iter().flatten().flatten()
}
