"""Boots a VM on the tap that the manual's commands make, and tries its ways out."""

import http.server
import lzma
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from pathlib import Path

from debian_host import from_manual, inside, install, start

KERNEL, HOST, GUEST = Path(os.environ["KERNEL"]), Path("/run/root"), Path("/run/guest")
REAL_KEY = "sk-real-7Hq2mVd9XbR4tLc8NfJ3"
MODULES = """virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci
    failover net_failover virtio_net""".split()
POLICY = """
profile.default.services = ["api"]
service.api = { hosts = ["origin.test"], secret = "env:API_KEY", env = "API_KEY" }
"""
# Debian's kernel ignores `ip=`, so the guest sets the manual's addresses itself.
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in {" ".join(MODULES)}; do insmod /$module.ko; done
ip link set eth0 up
ip address add 10.200.0.30/30 dev eth0
ip route add default via 10.200.0.29
. /guest.env
stty -echo
echo 'status 0'
while read -r line; do eval "$line" </dev/null 2>&1; printf '\\nstatus %s\\n' $?; done
"""
keys_seen = []


class Origin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        keys_seen.append(self.headers["authorization"])
        self.send_response(200)
        self.send_header("content-length", str(len(keys_seen[-1])))
        self.end_headers()
        self.wfile.write(keys_seen[-1].encode())

    def log_message(self, *_):
        pass


def shell(script, **options):
    return subprocess.check_output(["bash", "-ec", script], text=True, **options)


def serve_origin():
    shell(
        """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca \
            -keyout ca.key -out origin.crt
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=origin \
            -CA origin.crt -CAkey ca.key -addext basicConstraints=CA:false \
            -addext subjectAltName=DNS:origin.test -keyout leaf.key -out leaf.crt""",
        cwd="/run",
        stderr=subprocess.DEVNULL,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/run/leaf.crt", "/run/leaf.key")
    origin = http.server.ThreadingHTTPServer(("11.0.0.1", 443), Origin)
    origin.socket = tls.wrap_socket(origin.socket, server_side=True)
    threading.Thread(target=origin.serve_forever, daemon=True).start()


def build_image():
    """BusyBox and curl, with the resolver, the CA and the variables that the manual names."""
    programs = {"/bin/busybox", "/usr/bin/curl", *re.findall(r"/\S+", shell("ldd /usr/bin/curl"))}
    files = {path: Path(path).read_bytes() for path in programs}
    for name in MODULES:
        module = next(KERNEL.rglob(f"{name}.ko*"))
        read = lzma.open if module.suffix == ".xz" else open
        with read(module, "rb") as file:
            files[f"/{name}.ko"] = file.read()
    files |= {
        "/init": INIT.encode(),
        "/guest.env": (HOST / "guest.env").read_bytes(),
        "/etc/resolv.conf": b"nameserver 10.200.0.29\n",
        "/etc/ssl/certs/ca-certificates.crt": (HOST / "var/lib/postern/ca.crt").read_bytes(),
    }
    for path, content in files.items():
        assert REAL_KEY.encode() not in content, path
        file = GUEST / path[1:]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        file.chmod(0o755)
    shell("find . | busybox cpio -o -H newc >/run/initrd 2>/dev/null", cwd=GUEST)


def boot():
    options = """-accel tcg -m 512 -nodefaults -display none -serial stdio -no-reboot
        -netdev tap,id=net,ifname=tap7,script=no,downscript=no
        -device virtio-net-pci,netdev=net,romfile= -initrd /run/initrd"""
    kernel = ["-kernel", next(KERNEL.glob("boot/vmlinuz*"))]
    arguments = ["-append", "console=ttyS0 quiet panic=-1"]
    command = ["qemu-system-x86_64", *options.split(), *kernel, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def in_guest(command):
    """Its exit status and its output."""
    if command:
        print(command, file=vm.stdin, flush=True)
    output = ""
    for line in vm.stdout:
        if status := re.search(r"status (\d+)$", line):
            return int(status[1]), output.strip()
        output += line
    raise AssertionError(f"the guest has stopped:\n{output}")


def call_service():
    return in_guest('curl -sS -m 30 -H "Authorization: Bearer $API_KEY" https://origin.test/')


def check_ways_out():
    masked = (0, f"Bearer {'*' * len(REAL_KEY)}")
    assert (found := call_service()) == masked, found
    assert keys_seen == [f"Bearer {REAL_KEY}"]
    with socket.create_server(("0.0.0.0", 8080)) as on_host:
        for url in ["https://other.test/", "http://11.0.0.1:8080/", "http://10.200.0.29:8080/"]:
            assert "not_allowed" in (found := in_guest(f"curl -sS -m 30 {url}"))[1], found
        assert not select.select([on_host], [], [], 0)[0], "the guest reached the host"
    assert in_guest("ping -c 1 -W 2 11.0.0.1")[0] != 0
    inside("postern upgrade")
    assert (found := call_service()) == masked, found


def check_endings():
    inside("systemctl stop postern")
    assert in_guest("curl -sS -m 5 -k https://11.0.0.1/")[0] == 7
    inside("systemctl start postern; postern session end vm-7-run-1")
    assert "no_session" in (found := call_service())[1], found
    assert len(keys_seen) == 2


signal.alarm(600)
install()
serve_origin()
shutil.copy("/run/origin.crt", HOST / "etc/postern")
(HOST / "etc/postern/policy.d/agents.toml").write_text(POLICY)
inside(f"""echo 'upstream.extra_roots = ["origin.crt"]' >>/etc/postern/postern.toml
    echo API_KEY={REAL_KEY} >>/etc/postern/secrets.env""")
start()
inside(from_manual("ip tuntap add"))
build_image()
vm = boot()
in_guest("")
check_ways_out()
check_endings()
print("A VM on a tap reaches its service with a placeholder, and nothing else.")
