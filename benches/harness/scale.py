"""Cost that must not grow with the policy or the fleet."""

import os
import re
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from statistics import median

from . import features, standin
from .h2load import Load, Running
from .lab import SMALL, fleet
from .peers import PEERS
from .postern import Postern
from .process import expect, run
from .proxy import Proxy, fetch
from .table import Row, Table, figure
from .turns import POSTERN, Bench, LoadTurn, paired_ratio, percentile
from .workloads import open_streams


@cache
def crowded(bench: Bench) -> Postern:
    postern = bench.start(bench.options.binaries[POSTERN], rules=100_000)
    postern.admit(fleet(10_000))
    return postern


@contextmanager
def probing(proxy: Proxy) -> Iterator[list[float]]:
    """Sends a request every 2 ms meanwhile, and gives the milliseconds that each took."""
    proxy.take_traffic()
    times: list[float] = []
    answers: set[tuple[int, bytes]] = set()
    done = threading.Event()
    with closing(proxy.connect()) as connection:

        def probe() -> None:
            while not done.wait(0.002):
                start = time.monotonic()
                answers.add(fetch(connection, "/small"))
                times.append((time.monotonic() - start) * 1000)

        fetch(connection, "/small")
        thread = threading.Thread(target=probe)
        thread.start()
        try:
            yield times
            expect("the probe's connection lasts", thread.is_alive(), True)
        finally:
            done.set()
            thread.join()
    expect("the probe's answers", answers, {(200, SMALL)})


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def crowd(bench: Bench) -> Iterator[Row]:
    proxies = {"crowded": crowded(bench), "alone": bench.postern}
    turns = {name: LoadTurn(it, Load(), bench.options.seconds) for name, it in proxies.items()}
    ratio = paired_ratio(*bench.alternate(turns).values())
    bench.profile("crowd", crowded(bench), turns["crowded"])
    title = "A request with 10,000 sessions and 100,000 rules, against one session and ten rules"
    yield title, f"{ratio:.2f} times", "1.1", ratio <= 1.1


def beside_requests(bench: Bench, name: str, work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that `work` takes, and the milliseconds of the slowest request meanwhile."""
    with probing(crowded(bench)) as times:
        seconds = median(timed(work) for _ in range(5))
    bench.profile(name, crowded(bench), partial(timed, work))
    return seconds, max(times)


def reload(bench: Bench) -> Iterator[Row]:
    work = partial(crowded(bench).admin, "POST", "/v1/reload")
    seconds, slowest = beside_requests(bench, "reload", work)
    found = f"{seconds:.2f} s; slowest request {figure(slowest)} ms"
    yield "A reload of those", found, "1 s", seconds <= 1


def scrape(bench: Bench) -> Iterator[Row]:
    seconds, slowest = beside_requests(bench, "scrape", crowded(bench).scrape)
    found = f"{figure(seconds * 1000)} ms; slowest request {figure(slowest)} ms"
    yield "A scrape of those", found, "100 ms", seconds <= 0.1


def upgrade(bench: Bench) -> Iterator[Row]:
    """Each probe makes a new connection, as those are what a restart would hold up."""
    with Postern(bench.lab, bench.options.binaries[POSTERN]) as postern, ExitStack() as successors:
        postern.admit(fleet(1000))
        postern.take_traffic()
        times: list[float] = []
        done = threading.Event()

        def probe() -> None:
            with closing(postern.connect()) as connection:
                expect("a response during an upgrade", fetch(connection, "/small"), (200, SMALL))

        def load() -> None:
            while not done.wait(0.002):
                times.append(timed(probe) * 1000)

        def replace_process() -> None:
            said = run(postern.binary, "upgrade", "--config", postern.config)
            process = os.pidfd_open(int(re.findall(r"process (\d+)", said)[0]))
            successors.callback(end, process)

        def end(process: int) -> None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(process, signal.SIGKILL)

        probe()
        with ThreadPoolExecutor() as pool:
            loads = [pool.submit(load) for _ in range(4)]
            took = []
            try:
                for _ in range(5):
                    took.append(timed(replace_process))
                    time.sleep(0.5)
            finally:
                done.set()
            for it in loads:
                it.result()
    found = f"{figure(median(took) * 1000)} ms; slowest new connection {figure(max(times))} ms"
    yield (
        "An upgrade under load, with 1,000 sessions",
        found,
        "100 ms a connection",
        max(times) <= 100,
    )


def burst(bench: Bench) -> Iterator[Row]:
    with Postern(bench.lab, bench.options.binaries[POSTERN]) as postern:
        seconds = timed(partial(postern.admit, fleet(5000)))
        expect("sessions", postern.metric("postern_sessions_active"), 5001)
    yield "5,000 sessions created, by 64 callers", f"{seconds:.2f} s", "2 s", seconds <= 2


def report(bench: Bench) -> Iterator[Row]:
    entries = """
        INSERT INTO ledger (seq, time, request_id, session, profile, service, operation, model,
            input, cache_read, cache_write, output, cost, estimated, lines)
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 10000000)
        SELECT n, n, printf('%032x', n), printf('s%04d', n / 10000), 'bench', 'api', 'messages',
            'bench-model', 1, 0, 0, 1, 1, 0, '[]' FROM numbers"""
    with Postern(bench.lab, bench.options.binaries[POSTERN]) as postern:
        with closing(sqlite3.connect(postern.folder / "state/postern.db")) as database, database:
            database.execute(entries)
        slowest = 0.0
        with ThreadPoolExecutor(1) as pool:
            sums = pool.submit(postern.admin, "GET", "/v1/usage/report?by=model")
            while not sums.done():
                for path in ("/v1/sessions", "/v1/usage?after=5000000"):
                    slowest = max(slowest, timed(partial(postern.admin, "GET", path)))
                time.sleep(0.1)
        expect("calls in the report", sums.result()["rows"][0]["calls"], 10_000_000)
    title = "The slowest list or page of the export, during a report over 10 million entries"
    yield title, f"{figure(slowest * 1000)} ms", "1 s", slowest <= 1


def open_model_streams(bench: Bench) -> Iterator[Row]:
    sources = fleet(100)
    with Postern(bench.lab, bench.options.binaries[POSTERN]) as postern:
        postern.admit(sources)
        pace = "gap_ms=2000&words=200"
        with bench.lab.spread_over(sources), open_streams(postern, 8000, pace, "-r", "1000"):
            time.sleep(5)
            early, events = postern.resident_kib() / 1024, standin.streams().events
            postern.wait_until("ten events each", lambda: standin.streams().events > events + 80000)
            late = postern.resident_kib() / 1024
    found = f"{early:.0f} MiB; {late:.0f} MiB ten events later"
    yield "8,000 open model streams", found, "400 MiB", late <= 400


def prompt(bench: Bench) -> Iterator[Row]:
    paths = ["/v1/messages", "/v1/unmetered"]
    seconds = bench.options.seconds
    turns = {path: features.posting(path)(bench.postern, seconds, True) for path in paths}
    ratio = paired_ratio(*bench.alternate(turns).values())
    yield "A metered 1 MiB prompt, against unmetered", f"{ratio:.2f} times", "1.5", ratio <= 1.5


def latency(bench: Bench) -> Iterator[Row]:
    nginx = bench.peer(PEERS[0])
    top = LoadTurn(nginx, Load(), bench.options.seconds)
    top()
    each = round(top.rate / 2 / Load().connections)
    log = bench.lab.scratch / "latencies"
    load = replace(Load(), options=("--rps", str(each), "--log-file", str(log)))

    def p99(proxy: Proxy) -> float:
        proxy.take_traffic()
        log.unlink(missing_ok=True)
        requests = 2 * each * load.connections
        with proxy.recording(requests):
            Running(bench.lab, load, requests).finish()
        return percentile([int(line.split()[2]) for line in log.read_text().splitlines()], 0.99)

    samples = bench.alternate({"ours": partial(p99, bench.postern), "nginx": partial(p99, nginx)})
    ours, theirs = (median(figures) / 1000 for figures in samples.values())
    title = (
        f"p99 latency at {each * load.connections:,} requests a second, half of nginx's top rate"
    )
    yield title, f"{ours:.2f} ms", f"nginx's {theirs:.2f} ms", ours <= theirs


TARGETS = {
    "crowd": crowd,
    "reload": reload,
    "scrape": scrape,
    "upgrade": upgrade,
    "burst": burst,
    "report": report,
    "open-streams": open_model_streams,
    "prompt": prompt,
    "latency": latency,
}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    table = Table("At scale", "Load", "Measured", "Target")
    return table.against_targets(row for name in chosen for row in TARGETS[name](bench))
