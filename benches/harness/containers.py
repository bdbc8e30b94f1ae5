"""What attaching a sandbox adds to its first request, on real Docker, Podman and Kubernetes."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from .process import run
from .table import Row, Table, figure
from .turns import POSTERN, Bench

FIRST_MS, UPGRADE_MS = 200, 100
RECIPES = Path(__file__).parents[2] / "tests/recipes"


def timed(bench: Bench, recipe: str) -> dict[str, Any]:
    binary = bench.options.binaries[POSTERN]
    times: dict[str, Any] = json.loads(run("env", f"POSTERN={binary}", RECIPES / recipe, "time"))
    return times


def first_request(sandbox: str, starts: list[list[float]]) -> Row:
    added = [(first - second) * 1000 for first, second in starts]
    found = f"{figure(median(added))} ms; at most {figure(max(added))} ms"
    return f"The first request of {sandbox}", found, f"{FIRST_MS} ms", median(added) < FIRST_MS


def containers(bench: Bench) -> Iterator[Row]:
    for engine, starts in timed(bench, "docker").items():
        yield first_request(f"a container on {engine.title()}", starts)


def pods(bench: Bench) -> Iterator[Row]:
    times = timed(bench, "kubernetes")
    for kind, starts in times["first"].items():
        yield first_request(kind, starts)
    added = (max(times["upgrade"]) - median(times["upgrade"])) * 1000
    title = f"The slowest of {len(times['upgrade']):,} requests during `helm upgrade`"
    yield title, f"{figure(added)} ms", f"{UPGRADE_MS} ms", added < UPGRADE_MS


TARGETS = {"container-first": containers, "pod-first": pods}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    rows = (row for name in chosen for row in TARGETS[name](bench))
    with bench.lab.all_cores():
        return Table("Containers and pods", "Work", "Added", "Target").against_targets(rows)
