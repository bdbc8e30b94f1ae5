"""Measuring in short alternating turns, so that a machine's drift falls on all alike."""

import random
import shlex
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .h2load import Load, Running
from .lab import Lab
from .peers import Peer
from .postern import Postern
from .process import wait_until
from .proxy import Proxy

POSTERN, OTHER = "Postern", "other build"
Turn = Callable[[], float]
Samples = dict[str, list[float]]


class Bench:
    """The options of a run, and its proxies. Each is started and verified on first use."""

    def __init__(self, lab: Lab, options: "Options") -> None:
        self.lab, self.options = lab, options
        self._peers: dict[Peer, Proxy] = {}

    @cached_property
    def builds(self) -> dict[str, Postern]:
        return {name: self.start(binary) for name, binary in self.options.binaries.items()}

    @property
    def postern(self) -> Postern:
        return self.builds[POSTERN]

    def start(self, binary: Path, rules: int = 10) -> Postern:
        postern = self.lab.stack.enter_context(Postern(self.lab, binary, rules))
        postern.verify()
        return postern

    def peer(self, peer: Peer) -> Proxy:
        if peer not in self._peers:
            self._peers[peer] = self.lab.stack.enter_context(peer.start(self.lab))
            self._peers[peer].verify()
        return self._peers[peer]

    def alternate(
        self, turns: Mapping[str, Turn], once: Collection[str] = (), most_rounds: int = 1000
    ) -> Samples:
        samples: Samples = {name: [] for name in turns}
        for index in range(min(self.options.rounds, most_rounds)):
            for name in list(turns)[:: -1 if index % 2 else 1]:
                if index == 0 or name not in once:
                    samples[name].append(turns[name]())
        if self.options.verbose:
            for name, figures in samples.items():
                print(f"  {name}:", *(f"{figure:.1f}" for figure in figures), file=sys.stderr)
        return samples

    def most_rounds(self, usual: int) -> int:
        """Two builds differ by little, so comparing them takes all the rounds that were asked."""
        return self.options.rounds if OTHER in self.options.binaries else usual

    def ratio(self, ours: list[float], theirs: list[float]) -> str:
        """With --against, it has its standard error."""
        ratio = paired_ratio(ours, theirs)
        if OTHER not in self.options.binaries or min(len(ours), len(theirs)) < 2:
            return f"{ratio:.2f}"
        return f"{ratio:.3f} ± {standard_error(ours, theirs):.3f}"

    def profile(self, name: str, postern: Postern, turn: Turn) -> None:
        """With --perf, records one more turn, which counts in no figure."""
        if self.options.perf is None:
            return
        self.options.perf.mkdir(parents=True, exist_ok=True)
        data = self.options.perf / f"{name}.data"
        data.unlink(missing_ok=True)
        with perf_record(postern.pid, data, self.options.perf_options):
            turn()
        print(f"  perf report -i {data}", file=sys.stderr)


@dataclass(frozen=True)
class Options:
    binaries: dict[str, Path]
    peers: list[Peer]
    rounds: int
    seconds: float
    sessions: int
    perf: Path | None
    perf_options: str
    save_counts: bool
    verbose: bool


class LoadTurn:
    """The proxy's CPU time for each request of a load, in microseconds.

    The first run warms the proxy up and finds how many requests fill a turn, unless `requests`
    is given.
    """

    def __init__(
        self, proxy: Proxy, load: Load, seconds: float, *, tunnel: bool = False, requests: int = 0
    ) -> None:
        self.proxy, self.load, self.tunnel = proxy, load, tunnel
        proxy.take_traffic()
        self._run(load.width)
        self.requests = requests or self._requests_in(seconds)

    def _requests_in(self, seconds: float) -> int:
        load, waves = self.load, 2
        while (filled := waves * load.width / self._run(waves * load.width)[1]) < seconds / 4:
            waves *= 4
        return load.width * max(4, round(waves * seconds / filled))

    def __call__(self) -> float:
        self.proxy.take_traffic()
        # A run of one request a connection costs what connecting does, which is taken off.
        connecting, _ = self._run(self.load.connections)
        working, self.rate = self._run(self.requests)
        return (working - connecting) * 1e6 / (self.requests - self.load.connections)

    def _run(self, requests: int) -> tuple[float, float]:
        before = self.proxy.cpu_seconds()
        with self.proxy.recording(self.load.connections if self.tunnel else requests):
            rate = Running(self.proxy.lab, self.load, requests).finish().rate
        return self.proxy.cpu_seconds() - before, rate


def paired_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(_ratios(ours, theirs))


def standard_error(ours: list[float], theirs: list[float]) -> float:
    """Of the paired ratio, by the bootstrap."""
    ratios, chance = _ratios(ours, theirs), random.Random(0)
    resampled = (chance.choices(ratios, k=len(ratios)) for _ in range(2000))
    return statistics.stdev(map(statistics.median, resampled))


def _ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=False)]


def percentile(figures: list[float], share: float) -> float:
    return sorted(figures)[int(len(figures) * share)]


@contextmanager
def perf_record(pid: int, data: Path, options: str) -> Iterator[None]:
    command = ["perf", "record", "-q", *shlex.split(options), "-p", str(pid), "-o", str(data)]
    with subprocess.Popen(command) as perf:
        try:
            wait_until("perf to start", lambda: data.exists() and data.stat().st_size, 10)
            yield
        finally:
            perf.send_signal(signal.SIGINT)
