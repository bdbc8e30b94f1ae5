"""Instructions and allocations for each request, counted under Callgrind.

Unlike times, these hardly change with the machine's load, so a stored baseline can be a gate.
They leave out the kernel's work.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from . import standin
from .h2load import Load, Running
from .lab import HOST, LARGE, MIB
from .postern import Postern
from .process import expect, run
from .table import Table
from .turns import POSTERN, Bench
from .workloads import DOWNLOAD, MODEL_CALL

BASELINE = Path(__file__).parent.parent / "counts.json"
# How far above its baseline a count may be. One that is as far below should become the baseline.
TOLERANCE = 0.03
ALLOCATING = re.compile(r"mi_w?(malloc|zalloc|realloc)(_small|_aligned)?")


class Row(NamedTuple):
    title: str
    # With one request at a time, nothing depends on which of two came first.
    load: Load
    requests: int
    units_each: int = 1


SMALL_REQUEST = Load(connections=1)
CALL = replace(MODEL_CALL, connections=1)
ROWS = {
    "count-http1": Row("A 1 KiB response, HTTP/1.1", SMALL_REQUEST, 1000),
    "count-http2": Row("The same over HTTP/2", replace(SMALL_REQUEST, streams=1), 1000),
    "count-handshake": Row(
        "A new TLS connection and one request",
        replace(SMALL_REQUEST, headers={**SMALL_REQUEST.headers, "connection": "close"}),
        100,
    ),
    "count-download": Row(
        "A MiB of a download", replace(DOWNLOAD, connections=1), 2, len(LARGE) // MIB
    ),
    "count-call": Row("A metered call with a 1 KiB prompt", CALL, 200),
    "count-prompt": Row(
        "A metered call with a 200 KB prompt", replace(CALL, body=standin.prompt(200_000)), 50
    ),
    "count-event": Row(
        "An event of a metered stream",
        replace(
            CALL,
            url=f"https://{HOST}/v1/messages?gap_ms=10&events=300",
            body=standin.prompt(1024, stream=True),
        ),
        1,
        300,
    ),
}


def totals(profile: str) -> dict[str, int]:
    """From Callgrind's format, with its names uncompressed."""
    allocations = 0
    for block in profile.split("\nfn=")[1:]:
        # The allocator's functions also call each other.
        if not block.startswith(("mi_", "_mi_")):
            calls = re.findall(r"^cfn=(\S+)\ncalls=(\d+)", block, re.MULTILINE)
            allocations += sum(int(count) for name, count in calls if ALLOCATING.fullmatch(name))
    instructions = sum(map(int, re.findall(r"^totals: (\d+)", profile, re.MULTILINE)))
    expect("allocations were counted (is the binary stripped?)", allocations > 0, True)
    return {"instructions": instructions, "allocations": allocations}


def count(postern: Postern, row: Row, saved: Path | None) -> dict[str, float]:
    def load() -> None:
        with postern.recording(row.requests):
            Running(postern.lab, row.load, row.requests).wait()

    postern.take_traffic()
    load()
    run("callgrind_control", "--zero", str(postern.pid))
    load()
    run("callgrind_control", "--dump", str(postern.pid))
    (dump,) = postern.folder.glob("callgrind.*.*")
    profile = dump.read_text()
    dump.unlink()
    if saved:
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(profile)
    return {name: it / row.requests / row.units_each for name, it in totals(profile).items()}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    options = bench.options
    baseline = json.loads(BASELINE.read_text())
    table = Table("Counted", "Work", "Instructions", "Allocations", "Against the baseline")
    runner = [
        *("valgrind", "--tool=callgrind", "--compress-strings=no", "--fair-sched=yes"),
        "--callgrind-out-file=callgrind.%p",
    ]
    with Postern(bench.lab, options.binaries[POSTERN], runner=runner) as postern:
        postern.verify()
        for name in chosen:
            counts = count(postern, ROWS[name], options.perf and options.perf / f"{name}.callgrind")
            if options.save_counts:
                baseline[name] = {kind: round(it, 2) for kind, it in counts.items()}
                BASELINE.write_text(json.dumps(baseline, indent=2) + "\n")
            ratios = [it / baseline[name][kind] for kind, it in counts.items()]
            verdict = table.verdict(met=max(ratios) <= 1 + TOLERANCE)
            shown = ", ".join(f"{ratio:.3f}" for ratio in ratios)
            table.row(ROWS[name].title, *counts.values(), f"{shown}: {verdict}")
    return table.missed
