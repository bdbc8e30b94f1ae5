//! What one test has to itself.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use nix::mount::{MsFlags, mount};
use tokio::process::Command;

use super::{Namespace, Output, POSTERN, Process, Resolver, Run, TestCa, tool};

const LOG_LINES_SHOWN: usize = 40;

pub struct World {
    /// A scratch folder in memory. Commands start here.
    pub dir: PathBuf,
    /// Where the test and Postern run. It forwards packets, as a host of sandboxes would.
    pub host: Namespace,
    /// Where origins run. Any address from [`World::addresses`] can be bound there.
    pub internet: Namespace,
    /// Signs the origins' certificates. Its own is in `test-ca.crt`.
    pub ca: TestCa,
    pub dns: Resolver,
    pub(super) nodes: Counter,
    pub(super) sandboxes: Counter,
    pub(super) firewalls: tokio::sync::Mutex<HashSet<u16>>,
    addresses: Counter,
    processes: Counter,
}

/// A host on the test's internet. They look public, so that the address guard lets them pass.
#[derive(Debug, Clone, Copy)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl World {
    /// The host's address, as sandboxes know it.
    pub const HOST: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);

    pub(super) async fn new(dir: PathBuf) -> Self {
        mount_private_files(&dir);
        let host = Namespace::host(&dir);
        let internet = host.add("internet").await;
        host.sysctl("ipv4/ip_forward", "1");
        host.sysctl("ipv6/conf/all/forwarding", "1");
        internet.sysctl("ipv6/ip_nonlocal_bind", "1");
        // The kernel takes a second to start a veth pair whose ends have the same index.
        host.ip(&format!(
            "link set lo up
             address add {}/32 dev lo
             link add uplink index 900 up type veth peer name eth0 index 901 netns internet
             address add 11.1.0.2/24 dev uplink
             address add 2a0b:1::2/64 dev uplink
             route add 11.0.0.0/16 via 11.1.0.1
             route add 2a0b::/64 via 2a0b:1::1",
            Self::HOST
        ))
        .await;
        internet
            .ip("link set eth0 up
                 address add 11.1.0.1/24 dev eth0
                 address add 2a0b:1::1/64 dev eth0
                 route add local 11.0.0.0/16 dev lo
                 route add local 2a0b::/64 dev lo
                 route add 10.0.0.0/8 via 11.1.0.2
                 route add fd00::/8 via 2a0b:1::2")
            .await;

        let ca = TestCa::new("Test root");
        fs::write(dir.join("test-ca.crt"), ca.pem()).unwrap();
        Self {
            dns: Resolver::start(&internet),
            dir,
            host,
            internet,
            ca,
            nodes: Counter::default(),
            sandboxes: Counter::default(),
            firewalls: Default::default(),
            addresses: Counter::default(),
            processes: Counter::default(),
        }
    }

    /// Takes new addresses on the internet, and points `names` at the IPv4 one.
    pub fn addresses(&self, names: &[&str]) -> Addresses {
        let number = self.addresses.next() + 1;
        let [high, low] = (256 + number).to_be_bytes();
        let v4 = Ipv4Addr::new(11, 0, high, low);
        names.iter().for_each(|name| self.dns.set(name, &[v4.into()]));
        Addresses { v4, v6: Ipv6Addr::new(0x2a0b, 0, 0, 0, 0, 0, 1, number) }
    }

    /// Writes a file in the scratch folder, with any folders above it.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut beside = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
        std::io::Write::write_all(&mut beside, content.as_ref()).unwrap();
        beside.persist(&path).unwrap().set_permissions(Permissions::from_mode(0o644)).unwrap();
        path
    }

    /// A command on the host.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        self.host.command(program)
    }

    /// For servers that refuse root, as PostgreSQL does. It sees the test's files as its own.
    pub fn command_as_user(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.command("unshare");
        command.args(["--map-user=1000", "--map-group=1000"]).arg(tool(program));
        command
    }

    /// Runs `postern ARGS` in the scratch folder.
    pub async fn cli(&self, args: &[&str]) -> Output {
        self.command(POSTERN).args(args).run().await
    }

    /// Starts a program in the background. The end of its output is shown if the test fails.
    pub fn spawn(&self, command: &mut Command) -> Process {
        let program = Path::new(command.as_std().get_program()).file_name().unwrap();
        let name = format!("{}-{}", self.processes.next(), program.display());
        Process::start(command, self.dir.join("logs").join(name))
    }

    pub(super) fn print_logs(dir: &Path) {
        for pattern in ["logs/*", "postern-*/audit.jsonl"] {
            for path in glob::glob(dir.join(pattern).to_str().unwrap()).unwrap().flatten() {
                // A test may have put a pipe or a device there.
                let bytes = if path.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
                let text = String::from_utf8_lossy(&bytes);
                let skipped = text.lines().count().saturating_sub(LOG_LINES_SHOWN);
                eprintln!("--- {}", path.strip_prefix(dir).unwrap().display());
                text.lines().skip(skipped).for_each(|line| eprintln!("{line:.600}"));
            }
        }
    }
}

/// Gives the test its own scratch folder, `/run`, user and resolver setting.
fn mount_private_files(dir: &Path) {
    let resolv_conf = fs::canonicalize("/etc/resolv.conf").unwrap();
    for folder in [dir, Path::new("/run")] {
        mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
    }
    for folder in ["home", "tmp", "logs"] {
        fs::create_dir(dir.join(folder)).unwrap();
    }
    // PostgreSQL and ssh need a name for their user, and a machine may have only root.
    if !matches!(nix::unistd::User::from_uid(1000.into()), Ok(Some(_))) {
        let (ours, users) = (dir.join("passwd"), fs::read_to_string("/etc/passwd").unwrap());
        fs::write(&ours, users + "dev:x:1000:1000::/nonexistent:/bin/sh\n").unwrap();
        mount(Some(&ours), "/etc/passwd", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    }
    let ours = dir.join("resolv.conf");
    fs::write(&ours, format!("nameserver {}\n", Resolver::ADDRESS.ip())).unwrap();
    if resolv_conf.starts_with("/run") {
        fs::create_dir_all(resolv_conf.parent().unwrap()).unwrap();
        fs::write(&resolv_conf, "").unwrap();
    }
    mount(Some(&ours), &resolv_conf, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
}

#[derive(Default)]
pub(super) struct Counter(AtomicU16);

impl Counter {
    pub(super) fn count(&self) -> u16 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn next(&self) -> u16 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}
