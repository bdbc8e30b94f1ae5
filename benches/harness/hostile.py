"""While one session does its worst, another's requests must all succeed, and soon."""

import resource
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from pathlib import Path

from .attacks import HELD, MULTIPLEXED, SOURCE, SOURCES, TABLE_FLOODS
from .lab import HOST, ORIGIN, OTHER_LINK, OTHER_SANDBOX, PLACEHOLDER, SMALL
from .postern import Postern
from .process import Process, expect, run, wait_until
from .proxy import fetch
from .scale import probing, timed
from .table import Table
from .turns import POSTERN, Bench, percentile

MOST_P99_MS = 50
# The default of a session, and what the config gives the node. A peak may be twice as high.
SESSION_MIB, NODE_MIB = 256, 1024
# Of private memory, mapped or not. Postern would abort on passing it.
MEMORY_CAP = 4 << 30
# For each flood of a kernel table: the command that lists its entries, how many show that it has
# begun, and the most that it may have. Closed connections stay for a second past its share.
SHARES = {
    "conntrack": (f"conntrack --dump --src {OTHER_SANDBOX}", 2048, 32_768),
    "neighbours": (f"ip neighbour show dev {OTHER_LINK}", 8, 64),
}


def h2load(path: str) -> list[str]:
    options = f"-D 600 -c 500 -m 256 --npn-list=h2 --connect-to={ORIGIN}:443"
    return [
        "h2load",
        f"https://{HOST}{path}",
        *options.split(),
        f"-Hauthorization: Bearer {PLACEHOLDER}",
    ]


ATTACKS: dict[str, tuple[str, list[str] | None]] = {
    "requests": ("128,000 HTTP/2 requests at once", h2load("/small")),
    "refusals": ("The same, all refused", h2load("/other")),
    "resets": ("Streams reset as soon as opened", None),
    "stalled": ("6,000 stalled handshakes", None),
    "hellos": ("A flood of handshakes", None),
    "names": ("A flood of new names", None),
    "lookups": ("A flood of DNS queries", None),
    "headers": ("Headers of 1 MiB", None),
    "slow-senders": ("500 prompts of 1 MiB that never end", None),
    "slow-readers": ("500 downloads that are never read", None),
    "prompts": ("20 prompts of 30 MiB at once", None),
    "endless": ("100 events that never end", None),
    "bomb": ("100 compression bombs", None),
    "brotli": ("200 prompts of 20 MiB, each in 90 bytes of Brotli", None),
    "unread": ("2,048 HTTP/2 downloads that are never read", None),
    "unread-ten": ("The same from ten sessions, on a node with 1 GiB", None),
    "wide-heads": ("25,600 heads of 2,500 fields", None),
    "tiny-frames": ("2,000 uploads in frames of one byte", None),
    "sparse-frames": ("200 uploads with 8 KiB of filler after each byte", None),
    "messages": ("50 WebSocket messages of 30 MiB that never end", None),
    "held": ("1,000 requests of 16 KiB that wait for approval", None),
    "descriptors": ("2,048 slow requests, with 1,024 descriptors", None),
    "conntrack": ("Connections and DNS queries to 131,000 addresses", None),
    "neighbours": ("ARP requests from 65,000 addresses", None),
}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    columns = ("Postern's CPU (%)", "Peak (MiB)", "Other's p99 (ms)", "Slowest new connection (ms)")
    targets = ("Peak within twice the limit", "p99 under 50 ms")
    table = Table("Under a hostile session", "One session sends", *columns, *targets)
    for name in chosen:
        runner = ["prlimit", "--nofile=1024"] if name == "descriptors" else []
        with Postern(bench.lab, bench.options.binaries[POSTERN], runner=runner) as postern:
            resource.prlimit(postern.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            postern.admit([*SOURCES, OTHER_SANDBOX], "asking" if name == "held" else "stock")
            busy, p99, connecting = suffer(bench, postern, name)
            status = Path(f"/proc/{postern.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
            postern.wait_until("its connections to close", lambda: not open_connections(postern))  # noqa: B023
        limit = NODE_MIB if name == "unread-ten" else SESSION_MIB
        verdicts = [table.verdict(met=met) for met in (peak <= 2 * limit, p99 < MOST_P99_MS)]
        table.row(ATTACKS[name][0], busy, peak, p99, connecting, *verdicts)
    return table.missed


def suffer(bench: Bench, postern: Postern, name: str) -> tuple[int, float, float]:
    lab, seconds = bench.lab, 20 * bench.options.seconds
    command = ATTACKS[name][1] or [sys.executable, "-m", "harness.attacks", name]
    # It shares a core with the other session's client, whose waits would be counted as Postern's.
    command = ["env", f"SSL_CERT_FILE={postern.trust}", "nice", "-n", "19", *command]

    def connect() -> None:
        with closing(postern.connect()) as connection:
            expect("an answer on a new connection", fetch(connection, "/small"), (200, SMALL))

    # Starts the sandbox's connection tracking, which would else take the probe's for a new one.
    with lab.spread_over([SOURCE]):
        pass
    with ExitStack() as stack:
        stack.callback(postern.check_alive)
        times = stack.enter_context(probing(postern))
        if name in TABLE_FLOODS:
            stack.enter_context(lab.other_link())
            load_firewall(postern)
        with lab.spread_over([SOURCE]):
            with lab.inside(other=name in TABLE_FLOODS):
                attacker = stack.enter_context(Process(command, lab.folder(name)))
            # h2load cannot choose its address, so it connects while that is chosen for it.
            time.sleep(2)
        if name in TABLE_FLOODS:
            attacker.wait_until("the flood", lambda: entries(name) >= SHARES[name][1])
        if name == "held":
            wait_until("all requests to be held", lambda: held_requests(postern) == HELD, 240)
        before, end, slowest = postern.cpu_seconds(), time.monotonic() + seconds, 0.0
        while time.monotonic() < end:
            slowest = max(slowest, timed(connect))
            time.sleep(0.1)
        busy = round(100 * (postern.cpu_seconds() - before) / seconds)
        bench.profile(name, postern, lambda: timed(lambda: time.sleep(2)))
        attacker.check_alive()
        if name in MULTIPLEXED or name == "messages":
            held = postern.metric("postern_memory_largest_session_bytes")
            expect("the load makes Postern hold 16 MiB", held > 16 << 20, True)
        if name == "held":
            expect("held requests", held_requests(postern), HELD)
        if name in TABLE_FLOODS:
            taken = entries(name)
            expect(f"{taken} entries are within its share", taken <= SHARES[name][2], True)
    return busy, percentile(times, 0.99), slowest * 1000


def load_firewall(postern: Postern) -> None:
    """Postern's own rules, on both links, until `take_traffic` replaces them."""
    ports = (f'{name} = "0.0.0.0:{postern.ports[name]}"' for name in ("transparent", "dns"))
    config = postern.folder / "firewall.toml"
    config.write_text("\n".join(["[listen]", *ports]))
    rules = run(postern.binary, "firewall", "--interface", "sandbox*", "--config", config)
    run("nft", "-f", "-", stdin=rules)


def entries(name: str) -> int:
    """How many the flood has in the kernel's table."""
    return run(*SHARES[name][0].split()).count("\n")


def held_requests(postern: Postern) -> int:
    # Asked without a pause, the scrapes would be a load of their own.
    time.sleep(0.2)
    return postern.metric("postern_requests_held")


def open_connections(postern: Postern) -> int:
    return postern.metric("postern_connections_open")
