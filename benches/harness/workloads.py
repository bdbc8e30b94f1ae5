"""The workloads on which Postern is compared with other proxies."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from . import standin
from .h2load import Load, Running
from .history import agent_prompt
from .lab import HOST, LARGE, MIB, SMALL, fleet
from .peers import LiteLLM
from .postern import JSON, Postern
from .process import expect
from .proxy import AUTHORIZATION, Proxy, fetch
from .table import Table, figure
from .turns import OTHER, POSTERN, Bench, LoadTurn, Samples, Turn, paired_ratio

BEST = "the best"
DOWNLOAD = Load(f"https://{HOST}/large", len(LARGE), connections=4)
MODEL_CALL = Load(
    f"https://{HOST}/v1/messages",
    len(standin.ANSWER),
    headers=AUTHORIZATION | JSON,
    body=standin.prompt(1024),
)
AGENT_CALL = replace(MODEL_CALL, body=agent_prompt(200_000))


@dataclass(frozen=True)
class Workload:
    title: str
    # The most that Postern may cost, as a share of each named peer's cost.
    targets: dict[str, float]
    # Takes a proxy and a turn's seconds. None: memory, for which each turn starts a new process.
    turn: Callable[[Proxy, float], Turn] | None
    http2: bool = False
    prompts: bool = False


def requests(load: Load, units_each: float = 1) -> Callable[[Proxy, float], Turn]:
    def prepare(proxy: Proxy, seconds: float) -> Turn:
        turn = LoadTurn(proxy, load, seconds)
        return lambda: turn() / units_each

    return prepare


def from_sessions(proxy: Proxy, seconds: float, load: Load) -> tuple[Turn, int]:
    """Gives each connection a session of its own. Also says how many requests a turn makes."""
    sources = fleet(load.connections)
    if isinstance(proxy, Postern):
        proxy.admit(sources)
    with proxy.lab.spread_over(sources):
        # Each of LiteLLM's calls takes tens of milliseconds.
        few = 2 * load.width if isinstance(proxy, LiteLLM) else 0
        turn = LoadTurn(proxy, load, seconds, requests=few)

    def spread() -> float:
        with proxy.lab.spread_over(sources):
            return turn()

    return spread, load.connections + turn.requests


def fleet_requests(proxy: Proxy, seconds: float) -> Turn:
    return from_sessions(proxy, seconds, Load())[0]


def fleet_calls(proxy: Proxy, seconds: float) -> Turn:
    load = replace(AGENT_CALL, url=f"https://{HOST}{proxy.messages_path}")
    turn, calls = from_sessions(proxy, seconds, load)
    if not isinstance(proxy, Postern):
        return turn
    metered = partial(proxy.metric, "postern_session_tokens_total", 'kind="output"')

    def checked() -> float:
        before, cost = metered(), turn()
        expect("output tokens metered", metered() - before, calls * standin.OUTPUT_TOKENS)
        return cost

    return checked


def first_contact(proxy: Proxy, _: float) -> Turn:
    """h2load resumes a session only when the same one of its clients connects again."""

    def turn() -> float:
        proxy.take_traffic()
        before, runs = proxy.cpu_seconds(), 30
        with proxy.recording(runs * 8):
            for _ in range(runs):
                Running(proxy.lab, Load(connections=8), 8).finish()
        return (proxy.cpu_seconds() - before) * 1e6 / (runs * 8)

    return turn


def events(proxy: Proxy, seconds: float) -> Turn:
    def turn() -> float:
        with open_streams(proxy, 200, "gap_ms=20"):
            time.sleep(0.1)
            sent, spent = standin.streams().events, proxy.cpu_seconds()
            time.sleep(seconds)
            return (proxy.cpu_seconds() - spent) * 1e6 / (standin.streams().events - sent)

    return turn


@contextmanager
def open_streams(proxy: Proxy, count: int, pace: str, *options: str) -> Iterator[None]:
    """Keeps model streams running, then checks that every byte arrived and was metered."""
    proxy.take_traffic()
    load = replace(
        MODEL_CALL,
        url=f"{MODEL_CALL.url}?{pace}",
        body=standin.prompt(1024, stream=True),
        connections=count,
        options=options,
    )
    before = standin.streams().bytes
    with proxy.metering(), proxy.recording(count):
        running = Running(proxy.lab, load, count)
        proxy.wait_until(f"{count} streams", lambda: standin.streams().open == count)
        yield
        standin.streams(finish=True)
        expect("bytes streamed", running.wait().received, standin.streams().bytes - before)


def idle_kib(start: Callable[[], Proxy], count: int) -> float:
    """The growth of a new process for each connection that has made one request and rests."""
    with start() as proxy, ExitStack() as held:
        proxy.take_traffic()

        def resident_after(more: int) -> int:
            for _ in range(more):
                connection = held.enter_context(closing(proxy.connect()))
                expect("an answer", fetch(connection, "/small"), (200, SMALL))
            time.sleep(1.5)
            return proxy.resident_kib()

        before = resident_after(50)
        grown = resident_after(count) - before
        expect("the connections are still open", proxy.descriptors() > count + 50, True)
        return grown / count


WORKLOADS = {
    "fleet": Workload(
        "1 KiB responses, HTTP/1.1, 64 sessions (µs a request)", {BEST: 0.9}, fleet_requests
    ),
    "calls": Workload(
        "Metered calls with 200 KB prompts, 64 sessions, under a budget (µs a call)",
        {BEST: 1.0},
        fleet_calls,
        prompts=True,
    ),
    "streams": Workload(
        "200 model streams, 50 events a second each (µs an event)", {BEST: 0.8}, events
    ),
    "download": Workload(
        "16 MiB downloads (µs a MiB)", {BEST: 0.95}, requests(DOWNLOAD, len(LARGE) / MIB)
    ),
    "http1": Workload(
        "1 KiB responses, HTTP/1.1, one session with 64 connections (µs a request)",
        {"nginx": 0.75, "Envoy": 0.5},
        requests(Load()),
    ),
    "http2": Workload(
        "The same over HTTP/2, 16 connections of 8 streams",
        {"HAProxy": 0.75, "Envoy": 0.4},
        requests(Load(connections=16, streams=8)),
        http2=True,
    ),
    "handshake": Workload(
        "A new TLS connection and one request (µs)",
        {"nginx": 0.6, "Envoy": 0.75},
        requests(Load(connections=16, headers=AUTHORIZATION | {"connection": "close"})),
    ),
    "first": Workload("The same with no TLS session to resume", {BEST: 0.9}, first_contact),
    "idle": Workload("An idle TLS connection (KiB)", {"HAProxy": 0.5}, None),
}


def compare(bench: Bench, chosen: Collection[str]) -> int:
    """Prints the chosen workloads, and returns how many targets were missed."""
    builds = list(bench.options.binaries)
    rivals = [*builds[1:], *dict.fromkeys(peer.name for peer in bench.options.peers)]
    table = Table("Beside other proxies", "Workload", *builds[:1], *rivals, "Target")
    for name, workload in WORKLOADS.items():
        if name not in chosen:
            continue
        samples = measure(bench, name, workload)
        ours = samples.pop(POSTERN)
        ratios = {rival: paired_ratio(ours, theirs) for rival, theirs in samples.items()}
        cells = [
            f"{figure(median(samples[rival]))} ({bench.ratio(ours, samples[rival])})"
            if rival in samples
            else "-"
            for rival in rivals
        ]
        ratios.pop(OTHER, None)
        if ratios:
            ratios[BEST] = max(ratios.values())
        verdicts = [
            f"{most} of {rival}: {table.verdict(met=ratios[rival] <= most)}"
            for rival, most in workload.targets.items()
            if rival in ratios
        ]
        table.row(workload.title, median(ours), *cells, "; ".join(verdicts))
    return table.missed


def measure(bench: Bench, name: str, workload: Workload) -> Samples:
    lab, options = bench.lab, bench.options
    peers = [peer for peer in options.peers if peer.http2 or not workload.http2]
    peers = [peer for peer in peers if workload.prompts or not peer.prompts_only]
    distant = [peer.label for peer in peers if peer.distant]
    turns: dict[str, Turn] = {}
    if workload.turn is None:
        for build, binary in options.binaries.items():
            turns[build] = partial(idle_kib, partial(Postern, lab, binary), 1000)
        for peer in peers:
            count = 300 if peer.distant else 1000
            turns[peer.label] = partial(idle_kib, partial(peer.start, lab), count)
        samples = bench.alternate(turns, most_rounds=1)
    else:
        proxies = {**bench.builds, **{peer.label: bench.peer(peer) for peer in peers}}
        turns = {label: workload.turn(proxy, options.seconds) for label, proxy in proxies.items()}
        samples = bench.alternate(turns, once=distant)
        bench.profile(name, bench.postern, turns[POSTERN])
        bench.postern.check_metrics()

    best = {build: samples[build] for build in options.binaries}
    for peer in sorted(peers, key=lambda peer: -median(samples[peer.label])):
        best[peer.name] = samples[peer.label]
    return best
