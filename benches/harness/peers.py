"""The proxies that Postern is compared with. Their settings are in benches/configs."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import standin
from .lab import HOST, KEY, ORIGIN, PLACEHOLDER, Lab
from .postern import JSON
from .process import expect
from .proxy import Proxy, fetch

Command = list[str | Path]


@dataclass(frozen=True)
class Peer:
    name: str
    command: Callable[[Lab, Path, int], Command]
    # Where one peer has several set-ups, the better counts.
    upstream: str = ""
    # Far behind on every workload, so one turn places it.
    distant: bool = False
    http2: bool = True
    # Measured only with long prompts.
    prompts_only: bool = False
    kind: type[Proxy] = Proxy

    @property
    def label(self) -> str:
        return f"{self.name} {self.upstream}".strip()

    def start(self, lab: Lab) -> Proxy:
        folder, port = lab.folder(self.name), next(lab.ports)
        proxy = self.kind(lab, self.command(lab, folder, port), folder)
        proxy.port, proxy.trust = port, lab.scratch / "ca.crt"
        proxy.wait_for_port(port)
        return proxy


def nginx(lab: Lab, folder: Path, port: int) -> Command:
    return lab.nginx(lab.render("nginx.conf", folder, port=port))


def haproxy(alpn: str, lab: Lab, folder: Path, port: int) -> Command:
    return ["haproxy", "-db", "-f", lab.render("haproxy.cfg", folder, port=port, alpn=alpn)]


def envoy(alpn: str, lab: Lab, folder: Path, port: int) -> Command:
    # The origin takes 128 streams a connection, and refuses any sent before it has said so.
    options = {
        "h2": "http2_protocol_options: { max_concurrent_streams: 128 }",
        "http/1.1": "http_protocol_options: {}",
    }
    config = lab.render("envoy.yaml", folder, port=port, alpn=alpn, protocol_options=options[alpn])
    flags = "--concurrency 1 --disable-hot-restart --file-flush-interval-msec 1000 -l warn -c"
    return [next(lab.peers.glob("lib/*/site-packages/envoy/_bin/envoy")), *flags.split(), config]


def squid(lab: Lab, folder: Path, port: int) -> Command:
    root = lab.peers / "squid"
    config = lab.render(
        "squid.conf", folder, port=port, spare_port=next(lab.ports), squid=root, folder_path=folder
    )
    # Squid will not run as root. In this namespace it has another id, and the same files.
    not_root = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
    return [*not_root, root / "usr/sbin/squid", "-N", "-d1", "-n", f"bench{port}", "-f", config]


def mitmproxy(lab: Lab, folder: Path, port: int) -> Command:
    shutil.copy(lab.scratch / "ca.pem", folder / "mitmproxy-ca.pem")
    settings = {
        "confdir": folder,
        "mode": "transparent",
        "listen_port": port,
        "showhost": "true",
        "ssl_verify_upstream_trusted_ca": lab.scratch / "ca.crt",
        "stream_large_bodies": 1,
        "block_list": f"/!~d {HOST}/403",
        "modify_headers": f"/~q/authorization/Bearer {KEY}",
    }
    return [
        lab.peers / "bin/mitmdump",
        *(f"--set={name}={value}" for name, value in settings.items()),
    ]


class LiteLLM(Proxy):
    """Its pass-through to Anthropic, with no database and so no budget."""

    messages_path = "/anthropic/v1/messages"

    def verify(self) -> None:
        self.take_traffic()
        call, stranger = standin.prompt(1024), JSON | {"authorization": "Bearer sk-other"}
        with closing(self.connect()) as connection:
            answer = fetch(connection, self.messages_path, JSON, call)
            expect("a model call", answer, (200, standin.ANSWER))
            status, _ = fetch(connection, self.messages_path, stranger, call)
            expect(f"another key is refused ({status})", status >= 400, True)


def litellm(lab: Lab, folder: Path, port: int) -> Command:
    # It would otherwise download these.
    local = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"]
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in local} | {
        "HOME": folder,
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_MASTER_KEY": PLACEHOLDER,
        "ANTHROPIC_API_BASE": f"https://{ORIGIN}",
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "SSL_CERT_FILE": lab.scratch / "ca.crt",
    }
    return [
        *("env", "-i", *(f"{name}={value}" for name, value in variables.items())),
        *(lab.peers / "litellm/bin/litellm", f"--port={port}", "--telemetry=False"),
        *("--ssl_certfile_path=../origin.crt", "--ssl_keyfile_path=../origin.key"),
    ]


PEERS = [
    Peer("nginx", nginx),
    Peer("HAProxy", partial(haproxy, "http/1.1"), "h1"),
    Peer("HAProxy", partial(haproxy, "h2"), "h2"),
    Peer("Envoy", partial(envoy, "http/1.1"), "h1"),
    Peer("Envoy", partial(envoy, "h2"), "h2"),
    Peer("Squid", squid, distant=True, http2=False),
    Peer("mitmproxy", mitmproxy, distant=True),
    Peer("LiteLLM", litellm, distant=True, prompts_only=True, kind=LiteLLM),
]
