"""The machine that tests/recipes/docker has booted: its images, and its servers."""

import http.server
import json
import re
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from pathlib import Path

KEY = "sk-real-7Hq2mVd9XbR4tLc8NfJ3hYp6GsA1uE5o"
ORIGIN, HOST_RESOLVER, DOCKER_RESOLVER = "11.0.0.1", "127.0.0.53", "192.0.2.53"
CONFIG = Path("/etc/postern/postern.toml")
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
POLICY = """
[service.api]
hosts = ["api.test"]
secret = "env:API_KEY"
env = "API_KEY"
operations.all = "GET /**"

[profile.default]
services = ["api"]
allow = ["web.test:80"]
budget_usd = 5
idle_timeout = "2s"

[profile.narrow]
[profile.unlisted]
allow = ["web.test:80"]
"""
JOB = 'curl -sS -m 20 -H "authorization: Bearer $API_KEY" https://api.test/job'

# The paths that the origin was asked for, and the names that either resolver was.
requested, looked_up = [], []


def sh(script, *, check=True):
    done = subprocess.run(["bash", "-ec", script], text=True, capture_output=True, check=False)
    assert not (check and done.returncode), f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def eventually(what, condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def manual(heading):
    """The blocks of code under a heading of the manual, by their language."""
    section = Path("/src/docs/docker.md").read_text().split(f"\n## {heading}\n")[1]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section.split("\n## ")[0], re.DOTALL))


class Origin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        requested.append(self.path)
        keys = {self.headers["authorization"], self.headers["x-api-key"]}
        body = b"the real key" if keys & {KEY, f"Bearer {KEY}"} else b"hello"
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def resolve(server):
    """Gives every name the origin's address."""
    while True:
        query, client = server.recvfrom(512)
        end = query.index(0, 12)
        looked_up.append(query[12:end])
        is_a = query[end + 1 : end + 3] == b"\0\1"
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_a, 0, 0, 0, 0])
        answer = bytes([0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]) + socket.inet_aton(ORIGIN)
        server.sendto(head + query[12 : end + 5] + answer * is_a, client)


def start_servers():
    sh(f"""
        ip address add {ORIGIN} dev lo
        ip address add {DOCKER_RESOLVER} dev lo
        echo nameserver {HOST_RESOLVER} >/etc/resolv.conf
        cd /root
        new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=root -keyout ca.key -out ca.crt
        $new -subj /CN=origin -CA ca.crt -CAkey ca.key -keyout origin.key -out origin.crt \
            -addext basicConstraints=CA:FALSE \
            -addext subjectAltName=DNS:api.test,DNS:api.anthropic.com
        cat ca.crt >>{BUNDLE}""")
    plain, secure = (http.server.ThreadingHTTPServer((ORIGIN, port), Origin) for port in (80, 443))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/root/origin.crt", "/root/origin.key")
    secure.socket = tls.wrap_socket(secure.socket, server_side=True)
    for server in (plain, secure):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    for address in (HOST_RESOLVER, DOCKER_RESOLVER):
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((address, 53))
        threading.Thread(target=resolve, args=[server], daemon=True).start()


def import_image(engine, name, *changes, program="/usr/bin/curl", prepare="true"):
    """BusyBox, and one program of this machine with its libraries."""
    with tempfile.TemporaryDirectory() as tree:
        Path(tree).chmod(0o755)
        sh(f"""
            cd {tree}
            install -D /bin/busybox bin/busybox
            for name in $(busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
            cp -L --parents {program} $(ldd {program} | grep -o '/[^ ]*') .
            mkdir -p etc && echo root:x:0:0::/:/bin/sh >etc/passwd
            {prepare}""")
        archive = shutil.make_archive("/root/image", "tar", tree)
    flags = [f"--change={change}" for change in changes]
    subprocess.run([engine, "import", *flags, archive, name], check=True, capture_output=True)


def import_agent(engine, name, *changes):
    job = f"echo '{JOB}' >job"
    import_image(engine, name, f"CMD {json.dumps(['sh', '/job'])}", *changes, prepare=job)


def prepare():
    state = "systemctl is-system-running"
    eventually("systemd", lambda: sh(state, check=False) in ("running", "degraded"))
    start_servers()
    # Podman's default limits need privileges and controllers that a nested machine may lack.
    Path("/etc/containers/containers.conf").write_text("""
        engine.runtime = "runc"
        containers.pids_limit = 0
        containers.default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]""")
    sh(f"""
        echo 127.0.0.1 $(uname -n) >>/etc/hosts
        dpkg --install /postern.deb
        printf 'POSTERN_PRICES=off\nAPI_KEY={KEY}\n' >>/etc/postern/secrets.env
        cp {CONFIG} /root/postern.toml""")
    Path("/etc/postern/policy.d/agents.toml").write_text(POLICY)
