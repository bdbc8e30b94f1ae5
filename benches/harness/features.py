"""What each of Postern's features costs through each way in, on a small and a large input."""

import itertools
import json
import socket
import struct
import sys
import time
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from . import standin
from .diagnosis import Capturing, Traced
from .h2load import Load
from .lab import AWS_PLACEHOLDER, GATEWAY, HOST, KEY, LARGE, MIB, ORIGIN, PLACEHOLDER, SMALL, Lab
from .postern import JSON, Postern
from .process import Process, expect
from .table import Table, figure
from .turns import OTHER, POSTERN, Bench, LoadTurn, Turn
from .workloads import AGENT_CALL, DOWNLOAD, MODEL_CALL

# Takes the size, and gives a turn that measures microseconds for one unit of work.
Feature = Callable[[Postern, float, bool], Turn]


def by_load(vary: Callable[[Postern, Load], Load], *, tunnel: bool = False) -> Feature:
    def prepare(postern: Postern, seconds: float, large: bool) -> Turn:
        load = vary(postern, DOWNLOAD if large else Load())
        turn = LoadTurn(postern, load, seconds, tunnel=tunnel)
        return lambda: turn() / (len(LARGE) / MIB if large else 1)

    return prepare


def text(postern: Postern, seconds: float, large: bool) -> Turn:
    load = replace(DOWNLOAD, url=f"{DOWNLOAD.url}?as={'code' if large else 'json'}")
    return by_load(lambda _, __: load)(postern, seconds, True)  # noqa: FBT003


def name_of(load: Load) -> str:
    return load.url.rpartition("/")[2]


def connect(postern: Postern, load: Load) -> Load:
    lab, port = postern.lab, next(postern.lab.ports)
    onward = f"PROXY:{GATEWAY}:{HOST}:443,proxyport={postern.ports['proxy']},nodelay"
    command = ["socat", "-b262144", f"TCP-LISTEN:{port},fork,nodelay,backlog=256", onward]
    with lab.inside():
        lab.stack.enter_context(Process(command, lab.folder("socat"))).wait_for_port(port)
    return replace(load, address=f"127.0.0.1:{port}")


def socks(postern: Postern, load: Load) -> Load:
    lab, port = postern.lab, next(postern.lab.ports)
    proxy = [GATEWAY, str(postern.ports["proxy"]), postern.session["token"]]
    command = [sys.executable, "-m", "harness.socks", str(port), HOST, *proxy]
    with lab.inside():
        lab.stack.enter_context(Process(command, lab.folder("socks"))).wait_for_port(port)
    return replace(load, address=f"127.0.0.1:{port}")


def on_listener(postern: Postern, load: Load, path: str) -> Load:
    address = f"{GATEWAY}:{postern.ports['proxy']}"
    return replace(load, url=f"http://{address}{path}", address=address)


def gateway(postern: Postern, load: Load) -> Load:
    load = replace(load, headers={"authorization": f"Bearer {postern.session['token']}"})
    return on_listener(postern, load, f"/gateway/api/{name_of(load)}")


def call(postern: Postern, load: Load) -> Load:
    body = {"token": postern.session["token"], "service": "api", "method": name_of(load)}
    load = replace(load, headers=JSON, body=json.dumps(body).encode())
    return on_listener(postern, load, "/api/proxy")


def tunnel(_: Postern, load: Load) -> Load:
    url = f"https://tunnel.test/{name_of(load)}"
    return replace(load, url=url, headers={"authorization": f"Bearer {KEY}"})


def signed(_: Postern, load: Load) -> Load:
    scope = f"{AWS_PLACEHOLDER}/20270101/us-east-1/s3/aws4_request"
    headers = {
        "authorization": f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0",
        "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
    }
    return replace(load, url=f"https://s3.test/bench/shared/{name_of(load)}", headers=headers)


def posting(path: str) -> Feature:
    def prepare(postern: Postern, seconds: float, large: bool) -> Turn:
        load = replace(
            MODEL_CALL,
            url=f"https://{HOST}{path}",
            body=standin.prompt(MIB if large else 1024),
            connections=8 if large else 64,
        )
        return LoadTurn(postern, load, seconds)

    return prepare


def cpu_each(postern: Postern, seconds: float, work: Callable[[], int]) -> float:
    """`work` says how many units it did."""
    before, end, units = postern.cpu_seconds(), time.monotonic() + seconds, 0
    while time.monotonic() < end:
        units += work()
    return (postern.cpu_seconds() - before) * 1e6 / units


def websocket(postern: Postern, seconds: float, large: bool) -> Turn:
    payload = LARGE[:MIB] if large else SMALL
    length = struct.pack("!BQ", 127, MIB) if large else struct.pack("!BH", 126, len(SMALL))
    # The mask is zero, which leaves the payload as it is.
    frame = b"\x82" + bytes([length[0] | 128]) + length[1:] + bytes(4) + payload
    upgrade = (
        f"GET /socket HTTP/1.1\r\nhost: {HOST}\r\nauthorization: Bearer {PLACEHOLDER}\r\n"
        "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
        f"sec-websocket-key: {standin.SOCKET_KEY}\r\n\r\n"
    )

    def turn() -> float:
        postern.take_traffic()
        with postern.recording(1), postern.dial() as stream, stream.makefile("rb") as reader:
            stream.sendall(upgrade.encode())
            expect("the upgrade", reader.readline()[:12], b"HTTP/1.1 101")
            while reader.readline().strip():
                pass

            def echo() -> int:
                stream.sendall(frame)
                echoed = reader.read(len(frame) - 4)
                expect("the echo is whole", echoed == b"\x82" + length + payload, True)
                return 1

            return cpu_each(postern, seconds, echo)

    return turn


def dns_query(name: str) -> bytes:
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack("!B2H", 0, 1, 1)


def dns(postern: Postern, seconds: float, large: bool) -> Turn:
    """Paced, to stay inside the session's share."""
    numbers = itertools.count()

    def turn() -> float:
        postern.take_traffic()
        with closing(postern.lab.socket(kind=socket.SOCK_DGRAM)) as client:
            client.connect((ORIGIN, 53))

            def ask() -> int:
                for _ in range(20):
                    client.send(dns_query(f"n{next(numbers)}.w0.example" if large else HOST))
                for _ in range(20):
                    expect("the address", socket.inet_ntoa(client.recv(512)[-4:]), ORIGIN)
                time.sleep(0.05)
                return 20

            return cpu_each(postern, seconds, ask)

    return turn


def traced(postern: Postern, seconds: float, large: bool) -> Turn:
    return LoadTurn(postern, AGENT_CALL if large else Load(), seconds)


def captured(postern: Postern, seconds: float, large: bool) -> Turn:
    """A turn fits in the 16 MiB of a session's captures that may wait to be stored."""
    load, requests = (replace(AGENT_CALL, connections=4), 60) if large else (Load(), 4096)
    return LoadTurn(postern, load, seconds, requests=requests)


SIZES = "a 1 KiB response; a MiB of a download"
CALLS = "a 1 KiB response; a metered call with a 200 KB prompt"
FEATURES: dict[str, tuple[str, str, Feature]] = {
    "transparent": ("Transparent", SIZES, by_load(lambda _, load: load)),
    "text": ("Text", "a MiB of JSON on one line; of source code", text),
    "connect": ("CONNECT", SIZES, by_load(connect)),
    "socks": ("SOCKS5", SIZES, by_load(socks)),
    "gateway": ("Gateway", SIZES, by_load(gateway)),
    "call": ("`/api/proxy`", SIZES, by_load(call)),
    "tunnel": ("Tunnel", SIZES, by_load(tunnel, tunnel=True)),
    "sigv4": ("S3, signed again", SIZES, by_load(signed)),
    "post": ("POST", "a body of 1 KiB; of 1 MiB", posting("/v1/unmetered")),
    "metered": ("Metered call", "a prompt of 1 KiB; of 1 MiB", posting("/v1/messages")),
    "websocket": ("WebSocket", "an echo of 1 KiB; of 1 MiB", websocket),
    "dns": ("DNS", "a cached name; a new name", dns),
    "tracing": ("With tracing", CALLS, traced),
    "capture": ("With capture", CALLS, captured),
}
# Each has a Postern of its own, and is compared with the same build without it.
SWITCHED_ON: dict[str, Callable[[Lab, Path], Postern]] = {"tracing": Traced, "capture": Capturing}
OFF = "off"


def measure(bench: Bench, chosen: Collection[str]) -> int:
    table = Table("Each feature (µs)", "Feature", "Small; large", "Small", "Large")
    for name, (title, sizes, feature) in FEATURES.items():
        if name not in chosen:
            continue
        if name in SWITCHED_ON:
            with SWITCHED_ON[name](bench.lab, bench.options.binaries[POSTERN]) as postern:
                cells = compare(bench, name, feature, {POSTERN: postern, OFF: bench.postern})
        else:
            cells = compare(bench, name, feature, bench.builds)
        table.row(title, sizes, *cells)
    return table.missed


def compare(bench: Bench, name: str, feature: Feature, builds: dict[str, Postern]) -> list[str]:
    """Gives the cells of the small and the large input."""
    turns = {
        f"{build} {size}": feature(postern, bench.options.seconds, size == "large")
        for size in ("small", "large")
        for build, postern in builds.items()
    }
    samples = bench.alternate(turns, most_rounds=bench.most_rounds(5))
    rival, words = (OFF, " times its cost when off") if OFF in builds else (OTHER, "")
    cells = []
    for size in ("small", "large"):
        bench.profile(f"{name}-{size}", builds[POSTERN], turns[f"{POSTERN} {size}"])
        ours, theirs = samples[f"{POSTERN} {size}"], samples.get(f"{rival} {size}")
        ratio = f" ({bench.ratio(ours, theirs)}{words})" if theirs else ""
        cells.append(figure(median(ours)) + ratio)
    return cells
