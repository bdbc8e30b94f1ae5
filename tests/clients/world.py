"""Postern, its origins and its sandboxes, inside the namespaces that `run` made."""

import asyncio
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import trustme
from hypercorn.asyncio import serve
from hypercorn.config import Config

from origins.web import Web

SUITE = Path(__file__).parent
PROGRAMS = SUITE / "programs"
POSTERN = os.environ["POSTERN"]

REAL_KEY = "real-key-that-no-sandbox-may-see"
AWS_KEYS = {"access_key_id": "AKIAREALKEYOFPOSTERN", "secret_access_key": "real-aws-secret-key"}
SECRETS = {"SUITE_KEY": REAL_KEY, "SUITE_AWS_KEYS": json.dumps(AWS_KEYS)}

# Postern dials only public addresses. Here these two are on loopback.
WEB_ADDRESS = "11.0.0.1"
GRPC_ADDRESS = "11.0.0.2"
RESOLVER = "127.0.0.53"
PROXY = "10.200.1.1:3128"
ADMIN = "127.0.0.1:15000"
COLLECTOR = "http://127.0.0.1:6006"
TIMEOUT = 240
NO_FEED = {"POSTERN_PRICES": "off"}
AS_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


def eventually(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


def listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


class StandIns:
    """A resolver, and one server for every name that it resolves."""

    def __init__(self, folder):
        if os.getpid() != 1 or socket.if_nameindex() != [(1, "lo")]:
            raise SystemExit("start this suite with its `run` script, which isolates it")
        self.folder = folder
        self.root_ca = trustme.CA()
        self.root_ca.cert_pem.write_to_path(folder / "roots.pem")
        self.web = Web()
        sh(f"""
            ip link set lo up
            ip address add {WEB_ADDRESS} dev lo
            ip address add {GRPC_ADDRESS} dev lo
        """)
        self._start_resolver()
        self._start_web()

    def serve(self, host, handler):
        """Answers requests to `host` with `handler`, and gives the list that records them."""
        return self.web.add(host, handler)

    def use_resolver(self, address):
        (self.folder / "resolv.conf").write_text(f"nameserver {address}\n")
        sh(f"""
            mount -t tmpfs tmpfs /run
            [ -e /etc/resolv.conf ] || install -D /dev/null "$(readlink -m /etc/resolv.conf)"
            mount --bind {self.folder}/resolv.conf /etc/resolv.conf
        """)

    def upstream_settings(self):
        roots = f"{self.folder}/roots.pem"
        return f'[upstream]\nextra_roots = ["{roots}"]\nresolvers = ["{RESOLVER}:53"]\n'

    def _start_resolver(self):
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((RESOLVER, 53))

        def answer():
            while True:
                query, client = server.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                address = GRPC_ADDRESS if question.lower().startswith(b"\4grpc") else WEB_ADDRESS
                wants_a = question.endswith(b"\0\1\0\1")
                head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, wants_a, 0, 0, 0, 0])
                record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(address)
                server.sendto(head + question + record * wants_a, client)

        threading.Thread(target=answer, daemon=True).start()

    def _start_web(self):
        def context_for(name):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["h2", "http/1.1"])
            self.root_ca.issue_cert(name).configure_cert(context)
            return context

        class AnyName(Config):
            ssl_enabled = True

            def create_ssl_context(self):
                context = context_for("default.test")
                context.sni_callback = lambda tls, name, _: setattr(
                    tls, "context", context_for(name)
                )
                return context

        config = AnyName.from_mapping(bind=f"{WEB_ADDRESS}:443", insecure_bind=f"{WEB_ADDRESS}:80")
        running = serve(self.web, config, mode="asgi", shutdown_trigger=asyncio.Future)
        threading.Thread(target=asyncio.run, args=[running], daemon=True).start()
        eventually(lambda: listening(WEB_ADDRESS, 80))


class World(StandIns):
    def __init__(self, folder):
        super().__init__(folder)
        self._wire()
        self._start_postern()
        self._make_image()

    def policy_settings(self):
        policies = [str(path) for path in sorted(SUITE.glob("**/postern.toml"))]
        return f"include = {json.dumps(policies)}\n"

    def cli(self, *arguments):
        command = [POSTERN, *arguments, "--config", self.folder / "postern.toml"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def admin(self, method, path, body=None):
        token = (self.folder / "state/admin.token").read_text().strip()
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://{ADMIN}{path}", data, headers, method=method)
        with urllib.request.urlopen(request) as answer:
            return json.loads(answer.read() or "null")

    def _wire(self):
        """The sandbox for CONNECT and the gateway has a route to the proxy listener alone."""
        self.use_resolver("10.200.0.1")
        for number, name in enumerate(["routed", "proxied"]):
            sh(f"""
                ip netns add {name}
                ip link add {name} type veth peer name eth0 netns {name}
                ip address add 10.200.{number}.1/24 dev {name}
                ip link set {name} up
                nsenter --net=/run/netns/{name} sh -ec '
                    ip link set lo up
                    ip address add 10.200.{number}.2/24 dev eth0
                    ip link set eth0 up'
            """)
        sh("nsenter --net=/run/netns/routed ip route add default via 10.200.0.1")

    def _start_postern(self):
        (self.folder / "postern.toml").write_text(
            f'state_dir = "state"\naudit = "audit.jsonl"\n{self.policy_settings()}'
            f'[listen]\nproxy = "{PROXY}"\nadmin = "{ADMIN}"\n{self.upstream_settings()}'
        )
        env = os.environ | SECRETS | {"OTEL_EXPORTER_OTLP_ENDPOINT": COLLECTOR}
        self.postern = subprocess.Popen([POSTERN, "serve"], cwd=self.folder, env=env)
        eventually(lambda: (self.folder / "state/listeners.json").exists() or self.postern.poll())
        assert self.postern.poll() is None, "postern serve failed"
        self.cli("firewall", "--interface", "routed", "--apply")
        shutil.copy(self.folder / "state/ca.crt", self.folder / "ca.crt")

    def _make_image(self):
        """Runs certs/trust.sh on copies of this machine's trust stores."""
        image = self.folder / "image"
        shutil.copytree("/etc/ssl/certs", image / "certs", symlinks=True)
        (image / "home").mkdir()
        sh(f"""unshare --mount sh -ec '
            mount --bind {image}/certs /etc/ssl/certs
            mount -t tmpfs tmpfs /usr/local/share
            mount -t tmpfs tmpfs /etc/ca-certificates/update.d
            HOME={image}/home {SUITE}/../../certs/trust.sh {self.folder}/ca.crt'
        """)


@dataclass
class Sandbox:
    """One session. Its commands get PATH, an empty HOME, and what `postern session env` prints."""

    world: World
    way: str
    home: Path
    profile: str = "clients"
    # Whether the session is tied to the sandbox's address, for clients that cannot send a token.
    by_address: bool = False
    # Whether certs/trust.sh has run in the sandbox's image, for clients that read no variable.
    trusting_image: bool = False
    settings: dict = field(default_factory=dict)

    def __post_init__(self):
        routed = self.way == "transparent"
        self.namespace = "routed" if routed else "proxied"
        request = {"profile": self.profile} | self.settings
        if routed or self.by_address:
            request["source"] = "10.200.0.2" if routed else "10.200.1.2"
        self.id = self.world.admin("POST", "/v1/sessions", request)["id"]
        if self.trusting_image:
            shutil.copytree(self.world.folder / "image/home", self.home, dirs_exist_ok=True)
        self.exports = self.printed_env("shell")

    def printed_env(self, form):
        bundle = [] if self.trusting_image else ["--ca-bundle", self.world.folder / "ca.crt"]
        return self.world.cli(
            "session", "env", self.id, "--way", self.way, "--format", form, *bundle
        )

    def run(self, script, *, succeeds=True):
        """Runs a shell script, and gives its output; if it is to fail, its errors too."""
        mount = f"mount --bind {self.world.folder}/image/certs /etc/ssl/certs\n"
        script = mount * self.trusting_image + self.exports + script
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--mount"]
        done = run_script(enter, script, self.home, {})
        return checked_output(done, succeeds, self.audit)

    def audit(self):
        lines = (self.world.folder / "audit.jsonl").read_text().split("\n")[:-1]
        return [line for line in map(json.loads, lines) if line.get("session") == self.id]

    def record(self, **fields):
        """Waits for an audit line of this session and way in that has these fields."""
        wanted = ({"via": self.way} | fields).items()
        try:
            return eventually(lambda: [it for it in self.audit() if wanted <= it.items()], 10)[0]
        except AssertionError:
            raise AssertionError(f"no line has {fields}: {self.audit()}") from None

    def end(self):
        self.world.admin("DELETE", f"/v1/sessions/{self.id}")


@dataclass
class RunSandbox:
    """Each script runs inside `postern run`, as a user who is not root. `home` is its project."""

    world: World
    home: Path
    flags: list = field(default_factory=lambda: ["--profile", "clients"])
    env: dict = field(default_factory=lambda: dict(SECRETS))
    summary: str = ""

    def run(self, script, *, succeeds=True):
        config = self.world.folder / "run.toml"
        policy = self.world.policy_settings() if "--profile" in self.flags else ""
        config.write_text(policy + self.world.upstream_settings())
        postern = [POSTERN, "run", "--config", config, "--read", PROGRAMS, *self.flags, "--"]
        (real_home := self.home.with_name(f"user-{self.home.name}")).mkdir(exist_ok=True)
        done = run_script(AS_USER + postern, script, self.home, {"HOME": str(real_home)} | self.env)
        self.summary = done.stderr
        return checked_output(done, succeeds, lambda: "see the summary")


@dataclass
class Developer:
    """Types whole command lines. The stand-ins come from the system's resolver and roots."""

    world: World
    home: Path
    env: dict = field(default_factory=dict)
    # What the last command wrote to standard error.
    summary: str = ""

    def __post_init__(self):
        (self.home / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        (self.home / "project").mkdir()
        (self.home / "bin").mkdir()
        (self.home / "bin/postern").symlink_to(POSTERN)

    def run(self, line, *, succeeds=True):
        mount = 'mount --bind resolv.conf /etc/resolv.conf; cd project; exec "$@"'
        wrapper = ["unshare", "--mount", "sh", "-ec", mount, "sh", *AS_USER]
        env = {
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "SSL_CERT_FILE": f"{self.world.folder}/roots.pem",
        }
        done = run_script(wrapper, line, self.home, env | self.env)
        self.summary = done.stderr
        return checked_output(done, succeeds, lambda: "see the summary")


def run_script(wrapper, script, home, env):
    return subprocess.run(
        [*wrapper, "sh", "-ec", script],
        env={"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8"} | NO_FEED | env,
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def checked_output(done, succeeds, audit):
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, f"{output}\naudit: {audit()}"
    assert REAL_KEY not in output
    return done.stdout if succeeds else output
