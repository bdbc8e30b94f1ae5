"""The servers at the far end of the link, in a network namespace of their own.

nginx serves the files. Run as a process, this module is the resolver and git's backend.
"""

import gzip
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Network
from pathlib import Path

from . import link, standin
from .lab import Lab, configure
from .process import Process, expect

# Looks public. It exists only in that namespace.
NETWORK = IPv4Network("93.184.216.0/24")
RESOLVER, NEAR_END, FAR_END = str(NETWORK[1]), "10.203.0.1", "10.203.0.2"
DOMAIN = "names.test"
# With one address for all, a browser would use one connection for all.
ADDRESSES = {
    f"{name}.{DOMAIN}": str(NETWORK[number])
    for number, name in enumerate(["npm", "git", "www", "static", "images", "widget", "cdn"], 2)
}
GIT_PORT = 4000


@contextmanager
def serving(lab: Lab) -> Iterator[Path]:
    """Gives the folder that is served, in which each host has a folder of its name."""
    folder, namespace = lab.folder("remote"), lab.new_namespace()
    with ExitStack() as stack:
        stack.callback(os.close, namespace)
        ends = [link.open_device("far")]
        configure(link_commands("far", NEAR_END, str(NETWORK)))
        stack.enter_context(setting("ipv4/ip_forward", "1"))
        with lab.within(namespace):
            ends.append(link.open_device("eth0"))
            configure(f"""{link_commands("eth0", FAR_END, "default")}
                route add local {NETWORK} dev lo""")
            # No turn starts with what TCP learned in the last.
            Path("/proc/sys/net/ipv4/tcp_no_metrics_save").write_text("1")
            stack.enter_context(Process([sys.executable, "-m", __name__], folder)).wait_for_port(
                GIT_PORT
            )
            config = lab.render("remote.conf", folder, git_port=GIT_PORT)
            stack.enter_context(Process(lab.nginx(config), folder)).wait_for_port(443)
        relay = [sys.executable, "-m", link.__name__, *map(str, ends)]
        stack.enter_context(Process(relay, lab.folder("link"), keep=ends))
        for end in ends:
            os.close(end)
        check_delay(lab)
        yield folder


def publish(path: Path, content: str | bytes) -> None:
    """Text is also served compressed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        content = content.encode()
        Path(f"{path}.gz").write_bytes(gzip.compress(content, 6))
    path.write_bytes(content)


def link_commands(device: str, address: str, route: str) -> str:
    return f"""
        address add {address}/30 dev {device}
        link set {device} txqueuelen 10000 up
        route add {route} dev {device}"""


@contextmanager
def setting(name: str, value: str) -> Iterator[None]:
    path = Path("/proc/sys/net", name)
    before = path.read_text()
    path.write_text(value)
    try:
        yield
    finally:
        path.write_text(before)


def check_delay(lab: Lab) -> None:
    def handshake() -> float:
        with lab.socket() as client:
            start = time.monotonic()
            client.connect((RESOLVER, 443))
            return time.monotonic() - start

    lab.redirect(None)
    took = min(handshake() for _ in range(10))
    is_right = link.ROUND_TRIP <= took < link.ROUND_TRIP * 1.1
    expect(f"a TCP handshake takes one round trip ({took:.4f} s)", is_right, True)


class GitBackend(socketserver.StreamRequestHandler):
    """Takes a request from nginx over SCGI, and leaves its body and its response to git."""

    rbufsize = 0

    def handle(self) -> None:
        length = int(b"".join(iter(lambda: self.rfile.read(1), b":")))
        fields = self.connection.recv(length + 1, socket.MSG_WAITALL).decode().split("\0")
        variables = dict(zip(fields[::2], fields[1::2], strict=False))
        variables |= {"PATH": os.environ["PATH"], "GIT_HTTP_EXPORT_ALL": "1"}
        stream = self.connection.fileno()
        command = ["git", "http-backend"]
        subprocess.run(command, env=variables, stdin=stream, stdout=stream, check=True)


def main() -> None:
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))
    git = socketserver.ThreadingTCPServer(("127.0.0.1", GIT_PORT), GitBackend)
    threading.Thread(target=git.serve_forever, daemon=True).start()
    while True:
        standin.resolve(resolver, ADDRESSES.get)


if __name__ == "__main__":
    main()
