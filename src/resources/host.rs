//! How much memory this process may use.

use std::fs::read_to_string;
use std::path::Path;

/// The tightest limit of its cgroup and those above it, or else the machine's memory.
pub fn memory() -> Option<usize> {
    memory_under(Path::new("/"))
}

fn memory_under(root: &Path) -> Option<usize> {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let (groups, mounts) = (read("proc/self/cgroup"), read("proc/self/mountinfo"));
    let limits = mounts.lines().filter_map(|mount| cgroup_limit(root, mount, &groups));
    limits.chain(physical(&read("proc/meminfo"))).min()
}

fn physical(meminfo: &str) -> Option<usize> {
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    total.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

/// `mount` is a line of mountinfo, and `groups` the text of /proc/self/cgroup: see proc(5).
fn cgroup_limit(root: &Path, mount: &str, groups: &str) -> Option<usize> {
    let (place, filesystem) = mount.split_once(" - ")?;
    let has = |list: &str, name: &str| list.split(',').any(|item| item == name);
    let (controller, files) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => ("", &["memory.max", "memory.high"][..]),
        ["cgroup", _, options] if has(options, "memory") => {
            ("memory", &["memory.limit_in_bytes"][..])
        }
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has(controllers, controller).then_some(Path::new(path))
    })?;
    // A container sees only its own part of the tree, which is then the root of the mount.
    let mut fields = place.split(' ').skip(3);
    let (mounted, at) = (fields.next()?, root.join(fields.next()?.trim_start_matches('/')));
    let folders = group.strip_prefix(mounted).ok()?.ancestors().map(|folder| at.join(folder));
    let limits = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    limits.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:    1000 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        memory_under(root.path())
    }

    #[test]
    fn the_tightest_cgroup_of_either_version_counts_or_else_the_machine() {
        assert_eq!(memory_with(&[]), Some(1_024_000));
        let version_2 = |parent| {
            memory_with(&[
                ("proc/self/cgroup", "0::/system.slice/postern.service\n"),
                (
                    "proc/self/mountinfo",
                    "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
                ),
                ("sys/fs/cgroup/system.slice/memory.max", parent),
                ("sys/fs/cgroup/system.slice/postern.service/memory.max", "max\n"),
            ])
        };
        assert_eq!([version_2("4096\n"), version_2("max\n")], [Some(4096), Some(1_024_000)]);
        let version_1 = |limit| {
            memory_with(&[
                ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/ab\n0::/\n"),
                (
                    "proc/self/mountinfo",
                    "9 8 0:3 /docker/ab /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
                ),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
            ])
        };
        let unlimited = "9223372036854771712\n";
        assert_eq!([version_1("8192\n"), version_1(unlimited)], [Some(8192), Some(1_024_000)]);
    }
}
