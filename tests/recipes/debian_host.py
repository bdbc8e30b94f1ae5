"""Running commands in the container that debian_host.sh has booted."""

import subprocess
import sys
import time
from pathlib import Path

CONTAINER_INIT = sys.argv[1]
MANUAL = Path(__file__).parents[2] / "docs/deployment.md"


def eventually(what, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def inside(script, *, check=True):
    enter = ["nsenter", "--all", "--root", "--wd", "--target", CONTAINER_INIT]
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin"]
    done = subprocess.run(
        [*enter, *clean, "bash", "-ec", script], text=True, capture_output=True, check=False
    )
    assert not (check and done.returncode), f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def install():
    state = "systemctl is-system-running"
    eventually("systemd", lambda: inside(state, check=False) in ("running", "degraded"))
    inside("dpkg --install /postern.deb; echo POSTERN_PRICES=off >>/etc/postern/secrets.env")


def from_manual(text):
    """The manual's block of commands that has this text. The container has only root."""
    blocks = [it.split("```")[0] for it in MANUAL.read_text().split("```sh\n")[1:]]
    (block,) = [it for it in blocks if text in it]
    return block.replace("sudo ", "")


def start():
    """Runs the commands of the manual's Debian host that follow the edits."""
    inside(from_manual("firewall.env").rpartition("sudoedit")[2].partition("\n")[2])
