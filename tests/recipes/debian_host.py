"""Running commands in the container that systemd.sh has booted."""

import subprocess
import sys
from pathlib import Path

from common import ORIGIN, ROOT, eventually, sh

CONTAINER_INIT = sys.argv[1]
MANUAL = ROOT / "docs/deployment.md"


def inside(script, *, check=True):
    enter = ["nsenter", "--all", "--root", "--wd", "--target", CONTAINER_INIT]
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin"]
    done = subprocess.run(
        [*enter, *clean, "bash", "-ec", script], text=True, capture_output=True, check=False
    )
    assert not (check and done.returncode), f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def install():
    sh(f"ip link set lo up; ip address replace {ORIGIN} dev lo")
    with Path("/run/root/etc/hosts").open("a") as hosts:
        print(ORIGIN, "origin.test", file=hosts)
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
