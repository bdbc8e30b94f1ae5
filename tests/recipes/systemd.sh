# shellcheck shell=bash disable=SC2154
# Boots systemd on a minimal Debian 12 that has the package at /postern.deb. It needs root, and scripts/lib.sh.
# POSTERN names the binary to package; without it, a debug build is made.

# need_tree NAME [MORE_PACKAGES] sets $tree.
need_tree() {
    local packages=systemd,systemd-sysv,adduser,ca-certificates,iproute2,nftables${2:+,$2}
    tree=$cache/$1
    [ "$(id -u)" = 0 ] || fail "run this as root"
    need_debian binutils debootstrap iproute2 procps python3 systemd-container
    # shellcheck disable=SC2329
    make_tree() {
        rm -rf "$tree"
        debootstrap --variant=minbase --include="$packages" bookworm "$tree" >/dev/null
    }
    once "$tree.installed" "$packages" make_tree
}

# isolate ARGUMENT... runs the calling script again in new namespaces, and returns only there.
# They have no route out, and nothing in them outlives the script. The machine's files are at /run/root.
isolate() {
    if [ $$ != 1 ]; then
        if [ -n "${POSTERN:-}" ]; then postern=$(realpath "$POSTERN"); else build_postern; fi
        work=$(mktemp -d)
        trap 'rm -rf "$work"' EXIT
        PACKAGE=$("$root/deploy/debian/build" "$postern" "$work") \
            unshare --net --mount --pid --uts --cgroup --fork --kill-child --mount-proc "$0" "$@"
        exit
    fi
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir /run/{root,upper,work}
    mount -t overlay overlay -o "lowerdir=$tree,upperdir=/run/upper,workdir=/run/work" /run/root
    cp "$PACKAGE" /run/root/postern.deb
}

# boot NSPAWN_FLAG... sets $init to systemd's process. It gets a control group of its own, and sees no other.
boot() {
    mkdir /run/cgroups
    mount -t cgroup2 cgroup2 /run/cgroups
    group=$(mktemp -d /run/cgroups/postern-test-XXXXXX)
    # shellcheck disable=SC2329
    remove_group() {
        echo 1 >"$group/cgroup.kill"
        while grep -q 'populated 1' "$group/cgroup.events"; do sleep 0.1; done
        find "$group" -depth -type d -delete
    }
    trap remove_group EXIT
    (
        echo "$BASHPID" >"$group/cgroup.procs"
        exec unshare --cgroup --mount --pid --fork --mount-proc sh -ec '
            umount -l /sys/fs/cgroup
            mount -t cgroup2 cgroup2 /sys/fs/cgroup
            exec systemd-nspawn -qb -D /run/root --register=no --keep-unit --console=passive "$@"' - "$@"
    ) &
    local machine=$!
    disown
    # shellcheck disable=SC2034
    until init=$(pgrep --oldest --full '^(/usr)?/lib/systemd/systemd( |$)'); do
        kill -0 "$machine"
        sleep 0.1
    done
}
