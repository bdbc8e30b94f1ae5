"""The time that attaching a container adds to its first request, on real Docker and Podman."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import median

from .process import run
from .table import Row, Table, figure
from .turns import POSTERN, Bench

ADDED_MS = 200
RECIPE = Path(__file__).parents[2] / "tests/recipes/docker"
TARGETS = ["container-first"]


def first_requests(bench: Bench) -> Iterator[Row]:
    timed = run("env", f"POSTERN={bench.options.binaries[POSTERN]}", RECIPE, "time")
    for engine, starts in json.loads(timed).items():
        added = [(first - second) * 1000 for first, second in starts]
        found = f"{figure(median(added))} ms; at most {figure(max(added))} ms"
        title = f"A new container's first request, less its second, on {engine.title()}"
        yield title, found, f"{ADDED_MS} ms", median(added) < ADDED_MS


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    with bench.lab.all_cores():
        return Table("Containers", "Work", "Added", "Target").against_targets(first_requests(bench))
