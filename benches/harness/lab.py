"""The network: a sandbox namespace, joined by a veth pair to the proxies and the origin."""

import ctypes
import itertools
import json
import os
import random
import resource
import socket
import string
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ipaddress import IPv4Network
from pathlib import Path

from . import corpus, standin
from .process import Process, run

HOST = "api.test"
ORIGIN = standin.ADDRESS
GATEWAY = "10.200.0.1"
SANDBOX = "10.200.0.2"
# More addresses of the sandbox namespace, for loads with many sessions.
FLEET = IPv4Network("10.201.0.0/16")
# A second sandbox, on a link of its own that has this many addresses routed to it.
OTHER_LINK, OTHER_NETWORK = "sandbox-other", IPv4Network("10.202.0.0/16")
OTHER_GATEWAY, OTHER_SANDBOX = str(OTHER_NETWORK[1]), str(OTHER_NETWORK[2])

# Unlike the keys in the source, which is served as text: parts of a key would slow the scrub.
KEY = "sk-bench-XuoYhDILjNF0b7kYFZltfWHmlfmIBRe08TU0fCeW"
PLACEHOLDER = "sk-bench-placeholder-0000000000000000000000000000"
AWS_KEY_ID = "AKIABENCHREALKEY0001"
AWS_PLACEHOLDER = "AKIABENCHPLACEHOLDER"

MIB = 1 << 20
SMALL = "".join(random.Random(1).choices(string.ascii_letters + " ,.-", k=1024)).encode()
LARGE = random.Random(2).randbytes(16 * MIB)

CONFIGS = Path(__file__).parent.parent / "configs"
CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)


class Template(string.Template):
    delimiter = "@"


class Lab:
    """Its files and servers last until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.peers = Path(os.environ["POSTERN_PEERS"])
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postern-")))
        self.ports = itertools.count(20000)
        self.proxy_cpu, *others = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, others or [self.proxy_cpu])
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._make_network()
        self._make_files()
        self._start_origin()

    def _make_network(self) -> None:
        if run("ip", "route", "show", "table", "all"):
            raise SystemExit("start this with benches/run, which makes an empty network namespace")
        self._outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self._inside, self._other = self.new_namespace(), self.new_namespace()
        configure(f"""
            link add sandbox type veth peer name eth0 netns /proc/{os.getpid()}/fd/{self._inside}
            address add {ORIGIN}/32 dev lo
            address add {GATEWAY}/30 dev sandbox
            link set sandbox up
            route add {FLEET} via {SANDBOX}""")
        with self.inside():
            configure(f"""
                address add {SANDBOX}/30 dev eth0
                link set eth0 up
                route add local {FLEET} dev lo
                route add default via {GATEWAY}""")

    def new_namespace(self) -> int:
        _checked(LIBC.unshare(CLONE_NEWNET))
        made = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        _checked(LIBC.setns(self._outside, CLONE_NEWNET))
        return made

    @contextmanager
    def other_link(self) -> Iterator[None]:
        """Joins the second sandbox meanwhile."""
        namespace, prefix = f"/proc/{os.getpid()}/fd/{self._other}", OTHER_NETWORK.prefixlen
        configure(f"""
            link add {OTHER_LINK} type veth peer name eth0 netns {namespace}
            address add {OTHER_GATEWAY}/{prefix} dev {OTHER_LINK}
            link set {OTHER_LINK} up""")
        try:
            with self.inside(other=True):
                configure(f"""
                    address add {OTHER_SANDBOX}/{prefix} dev eth0
                    link set eth0 up
                    route add default via {OTHER_GATEWAY}""")
            yield
        finally:
            run("ip", "link", "delete", OTHER_LINK)

    def _make_files(self) -> None:
        request = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        root = "-subj /CN=bench -addext keyUsage=critical,keyCertSign -keyout ca.key -out ca.crt"
        names = (HOST, "s3.test", "tunnel.test", "off.test", "*.names.test")
        leaf = f"""-subj /CN={HOST} -CA ca.crt -CAkey ca.key -keyout origin.key -out origin.crt
            -addext basicConstraints=CA:FALSE
            -addext subjectAltName=IP:{ORIGIN},{",".join(f"DNS:{name}" for name in names)}"""
        for options in (root, leaf):
            run(*request.split(), *options.split(), cwd=self.scratch)
        for name in ("origin", "ca"):
            parts = [(self.scratch / f"{name}.{kind}").read_text() for kind in ("crt", "key")]
            (self.scratch / f"{name}.pem").write_text("".join(parts))
        aws = {"access_key_id": AWS_KEY_ID, "secret_access_key": KEY[::-1]}
        (self.scratch / "aws.json").write_text(json.dumps(aws))
        (self.scratch / "key").write_text(KEY)
        (self.scratch / "large").write_bytes(LARGE)
        # Real text of both kinds, which the scrub reads more closely than it does binary data.
        prices = json.loads((corpus.ROOT / "src/meter/prices/built_in.json").read_text())
        code = "".join(corpus.source().values()).encode()
        for name, text in {"json": json.dumps(prices).encode(), "code": code}.items():
            repeated = text * (len(LARGE) // len(text) + 1)
            (self.scratch / f"large{name}").write_bytes(repeated[: len(LARGE)])

    def _start_origin(self) -> None:
        command = [sys.executable, "-m", standin.__name__]
        self.stack.enter_context(Process(command, self.folder("standin"))).wait_for_port(
            standin.PORT
        )
        folder = self.folder("origin")
        config = self.render("origin.conf", folder, small=SMALL.decode(), standin_port=standin.PORT)
        self.stack.enter_context(Process(self.nginx(config), folder)).wait_for_port(443)

    def nginx(self, config: Path) -> list[str | Path]:
        return [self.peers / "bin/nginx", "-e", "stderr", "-p", config.parent, "-c", config]

    def folder(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.scratch))

    def render(self, name: str, folder: Path, **values: object) -> Path:
        text = Template((CONFIGS / name).read_text()).substitute(
            values,
            host=HOST,
            origin=ORIGIN,
            key=KEY,
            placeholder=PLACEHOLDER,
            aws_key_id=AWS_KEY_ID,
            aws_placeholder=AWS_PLACEHOLDER,
        )
        (folder / name).write_text(text)
        return folder / name

    def inside(self, *, other: bool = False) -> AbstractContextManager[None]:
        """Within the sandbox."""
        return self.within(self._other if other else self._inside)

    @contextmanager
    def within(self, namespace: int) -> Iterator[None]:
        """Sockets and processes that this thread makes meanwhile belong to that namespace."""
        _checked(LIBC.setns(namespace, CLONE_NEWNET))
        try:
            yield
        finally:
            _checked(LIBC.setns(self._outside, CLONE_NEWNET))

    @contextmanager
    def all_cores(self) -> Iterator[None]:
        """For work that is timed on the clock, and so keeps no core for the proxy."""
        for_load = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {self.proxy_cpu, *for_load})
        try:
            yield
        finally:
            os.sched_setaffinity(0, for_load)

    def socket(self, source: str = SANDBOX, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with self.inside():
            made = socket.socket(socket.AF_INET, kind)
        made.bind((source, 0))
        made.settimeout(60)
        if kind == socket.SOCK_STREAM:
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made

    def redirect(self, tcp: int | None, dns: int | None = None) -> None:
        """Sends the sandbox's new connections to these ports, by the same rule for every proxy."""
        rules = [f"tcp dport {{ 443, 5432 }} redirect to :{tcp};"] if tcp else []
        rules += [f"udp dport 53 redirect to :{dns};"] if dns else []
        _load_nat("prerouting", "".join(rules))
        # A connection that reuses a half-closed one's port would otherwise go to the last proxy.
        run("conntrack", "--flush")

    @contextmanager
    def spread_over(self, sources: list[str]) -> Iterator[None]:
        """Gives new connections each source address in turn, for clients that cannot bind one."""
        table = ", ".join(f"{index}: {source}" for index, source in enumerate(sources))
        with self.inside():
            _load_nat(
                "postrouting",
                f"ip saddr {SANDBOX} snat to numgen inc mod {len(sources)} map {{ {table} }};",
            )
        try:
            yield
        finally:
            # A rule that matches nothing keeps the connections that were made meanwhile translated.
            with self.inside():
                _load_nat("postrouting", "ip saddr 0.0.0.0 masquerade;")


def fleet(count: int, first: int = 0) -> list[str]:
    return [str(FLEET[first + index + 1]) for index in range(count)]


def _load_nat(hook: str, rules: str) -> None:
    chain = f"chain nat {{ type nat hook {hook} priority 0; {rules} }}"
    run("nft", "-f", "-", stdin=f"flush ruleset\ntable ip bench {{\n{chain}\n}}\n")


def configure(commands: str) -> None:
    run("ip", "-batch", "-", stdin=f"link set lo up{commands}\n")
    # Closed connections would otherwise use up ports and tracking entries from turn to turn.
    for name, value in {
        "core/somaxconn": 16384,
        "ipv4/tcp_max_tw_buckets": 0,
        "netfilter/nf_conntrack_tcp_timeout_time_wait": 1,
    }.items():
        Path("/proc/sys/net", name).write_text(str(value))


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "cannot change network namespace")
