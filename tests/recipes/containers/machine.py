"""The machine that tests/recipes/docker has booted: its images, and its servers."""

import json
import subprocess
from pathlib import Path

from common import KEY, eventually, image_layer, sh, start_servers

HOST_RESOLVER, DOCKER_RESOLVER = "127.0.0.53", "192.0.2.53"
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


def import_image(engine, name, *changes, program="/usr/bin/curl", prepare="true"):
    image_layer("/root/image.tar", program, prepare)
    command = [engine, "import", *(f"--change={it}" for it in changes), "/root/image.tar", name]
    subprocess.run(command, check=True, capture_output=True)


def import_agent(engine, name, *changes):
    job = f"echo '{JOB}' >job"
    import_image(engine, name, f"CMD {json.dumps(['sh', '/job'])}", *changes, prepare=job)


def prepare():
    state = "systemctl is-system-running"
    eventually("systemd", lambda: sh(state, check=False) in ("running", "degraded"))
    ca = start_servers("/root", HOST_RESOLVER, DOCKER_RESOLVER)
    Path(BUNDLE).write_text(Path(BUNDLE).read_text() + ca)
    Path("/etc/resolv.conf").write_text(f"nameserver {HOST_RESOLVER}\n")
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
