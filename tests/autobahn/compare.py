"""Autobahn's verdicts, directly and through Postern. `run` starts this in namespaces of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POSTERN, PROGRAMS = os.environ["POSTERN"], os.environ["AUTOBAHN"]
WSTEST = [f"{PROGRAMS}/wstest", "--webport", "0", "--mode"]
# Postern dials only public addresses. Here this one is on loopback.
ADDRESS = "11.0.0.1"
URL = "wss://ws.test"
# Sections 12 and 13 are compression, which is not offered to a host with a secret.
CASES = sys.argv[1:] or [f"{section}.*" for section in range(1, 11)]
CONFIG = """
state_dir = "state"
audit = "audit.jsonl"
upstream = { extra_roots = ["origin.crt"], connect_to = { "ws.test:443" = "11.0.0.1:443" } }
service.ws = { hosts = "ws.test", secret = "env:KEY" }
profile.default = { services = "ws", sources = "10.200.0.0/24" }
"""
KEY = "sk-live-Zq7wK2mVd9XbR4tLc8NfJ3hYp6GsA1uE5oTiB0xD"
SET_UP = f"""
    mount -t tmpfs tmpfs /run
    echo '{ADDRESS} ws.test' >hosts
    mount --bind hosts /etc/hosts
    echo 'nameserver 10.200.0.1' >resolv.conf
    [ -e /etc/resolv.conf ] || install -D /dev/null "$(readlink -m /etc/resolv.conf)"
    mount --bind resolv.conf /etc/resolv.conf
    ip link set lo up
    ip address add {ADDRESS} dev lo
    ip netns add sandbox
    ip link add sandbox type veth peer name eth0 netns sandbox
    ip address add 10.200.0.1/24 dev sandbox
    ip link set sandbox up
    nsenter --net=/run/netns/sandbox sh -ec '
        ip address add 10.200.0.2/24 dev eth0
        ip link set eth0 up
        ip route add default via 10.200.0.1'
    openssl req -x509 -newkey rsa:2048 -nodes -keyout origin.key -out origin.crt \\
        -subj /CN=ws.test -addext subjectAltName=DNS:ws.test \\
        -addext basicConstraints=critical,CA:FALSE 2>/dev/null
"""
# wstest gives its own echo server no certificate.
ECHO_SERVER = f"""
from autobahntestsuite.testee import TesteeServerFactory, listenWS
from twisted.internet import reactor, ssl
listenWS(TesteeServerFactory("{URL}"), ssl.DefaultOpenSSLContextFactory("origin.key", "origin.crt"))
reactor.run()
"""
# The sandbox asks Postern for the name.
IN_SANDBOX = ["nsenter", "--net=/run/netns/sandbox", "unshare", "--mount", "sh", "-ec"]
IN_SANDBOX += ['mount --bind /dev/null /etc/hosts; exec "$@"', "sh"]

Verdicts = dict[str, tuple[str, str]]


def wait_until(is_ready: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 60
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"did not start: {process.args!r}")
        time.sleep(0.1)


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((ADDRESS, 443)) == 0


@contextmanager
def serving(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening, server)
            yield
        finally:
            server.kill()


def verdicts(tested: str, wrapper: list[str]) -> Verdicts:
    """Autobahn plays the other side, and judges how the `tested` one behaves."""
    reports = Path(tempfile.mkdtemp(dir="."))
    spec = {"url": URL, "servers": [{"url": URL}], "outdir": str(reports), "cases": CASES}
    Path("spec.json").write_text(json.dumps(spec | {"key": "origin.key", "cert": "origin.crt"}))
    server, client = {
        "client": ([*WSTEST, "fuzzingserver", "-s", "spec.json"], ["testeeclient", "-w", URL]),
        "server": ([f"{PROGRAMS}/python", "-c", ECHO_SERVER], ["fuzzingclient", "-s", "spec.json"]),
    }[tested]
    with serving(server):
        command = [*wrapper, *WSTEST, *client]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=3600)
    (cases,) = json.loads((reports / "index.json").read_text()).values()
    return {case: (it["behavior"], it["behaviorClose"]) for case, it in cases.items()}


def compare(tested: str) -> int:
    direct, proxied = verdicts(tested, []), verdicts(tested, IN_SANDBOX)
    different = [case for case in direct | proxied if direct.get(case) != proxied.get(case)]
    for case in different:
        print(f"{tested} {case}: {direct.get(case)} directly, {proxied.get(case)} through Postern")
    counts = dict(Counter(behavior for behavior, _ in proxied.values()))
    print(f"{tested}: {len(direct)} cases, {len(different)} differ. Through Postern: {counts}")
    return len(different)


def main() -> None:
    if os.getpid() != 1 or socket.if_nameindex() != [(1, "lo")]:
        raise SystemExit("start this with tests/autobahn/run, which isolates it")
    subprocess.run(["sh", "-ec", SET_UP], check=True)
    Path("postern.toml").write_text(CONFIG)
    postern = subprocess.Popen([POSTERN, "serve"], env=os.environ | {"KEY": KEY})
    wait_until(Path("state/listeners.json").exists, postern)
    subprocess.run([POSTERN, "firewall", "--interface", "sandbox", "--apply"], check=True)
    differences = compare("client") + compare("server")
    postern.terminate()
    postern.wait()
    if '"status":101' not in Path("audit.jsonl").read_text():
        raise SystemExit("no WebSocket went through Postern")
    sys.exit(1 if differences else 0)


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    os.chdir(folder)
    main()
