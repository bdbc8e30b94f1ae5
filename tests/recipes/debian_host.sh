# shellcheck shell=bash disable=SC2154
# Boots systemd on a minimal Debian 12 that has the package at /postern.deb, and runs the Python file
# that is named after the calling script. It needs root, and scripts/lib.sh.
# POSTERN names the binary to package; without it, a debug build is made.
tree=$cache/debian-12

if [ $$ != 1 ]; then
    [ "$(id -u)" = 0 ] || fail "run this as root"
    if [ -n "${POSTERN:-}" ]; then postern=$(realpath "$POSTERN"); else build_postern; fi
    need_debian debootstrap iproute2 procps python3 systemd-container
    packages=systemd,systemd-sysv,adduser,ca-certificates,iproute2,nftables
    # shellcheck disable=SC2329
    make_tree() {
        rm -rf "$tree"
        debootstrap --variant=minbase --include="$packages" bookworm "$tree" >/dev/null
    }
    once "$tree.installed" "$packages" make_tree
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    # The namespaces have no route out, and nothing in them outlives this script.
    unshare --net --mount --pid --uts --cgroup --fork --kill-child --mount-proc \
        "$0" "$("$root/deploy/debian/build" "$postern" "$work")"
    exit
fi

mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/{root,upper,work}
mount -t overlay overlay -o "lowerdir=$tree,upperdir=/run/upper,workdir=/run/work" /run/root
cp "$1" /run/root/postern.deb
ip link set lo up
ip address add 11.0.0.1 dev lo
echo '11.0.0.1 origin.test' >>/run/root/etc/hosts

# systemd gets a control group of its own, and sees no other.
mkdir /run/cgroups
mount -t cgroup2 cgroup2 /run/cgroups
group=$(mktemp -d /run/cgroups/postern-test-XXXXXX)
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
        exec systemd-nspawn -qb -D /run/root --register=no --keep-unit --capability=CAP_NET_ADMIN --console=passive'
) &
machine=$!
disown
until init=$(pgrep --oldest --full '^(/usr)?/lib/systemd/systemd( |$)'); do
    kill -0 "$machine"
    sleep 0.1
done
python3 -B "$0.py" "$init"
