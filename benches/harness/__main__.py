"""The command line of benches/run."""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from . import (
    clock,
    commands,
    confined,
    containers,
    counts,
    features,
    grants,
    hostile,
    logins,
    postgres,
    scale,
    workloads,
)
from .lab import Lab
from .peers import PEERS
from .process import WrongResultError
from .turns import OTHER, POSTERN, Bench, Options

GROUPS = {
    "peers": (list(workloads.WORKLOADS), workloads.compare),
    "clock": (list(clock.TASKS), clock.measure),
    "features": (list(features.FEATURES), features.measure),
    "scale": (list(scale.TARGETS), scale.measure),
    "grants": (list(grants.TARGETS), grants.measure),
    "commands": (commands.ROWS, commands.measure),
    "run": (list(confined.TARGETS), confined.measure),
    "containers": (list(containers.TARGETS), containers.measure),
    "logins": (list(logins.KINDS), logins.measure),
    "counts": (list(counts.ROWS), counts.measure),
    "postgres": (list(postgres.ROWS), postgres.measure),
    "hostile": (list(hostile.ATTACKS), hostile.measure),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/run",
        description="Measures Postern. Exits with 1 on a missed target, 2 on a wrong result.",
        epilog="\n".join(f"{group}: {' '.join(rows)}" for group, (rows, _) in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="GROUP or ROW", help="default: all")
    parser.add_argument("--against", type=Path, help="another build, measured as a peer")
    parser.add_argument("--peers", default="nginx,haproxy,envoy,squid,mitmproxy,litellm")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument("--sessions", type=int, default=10_000, help="of grant-cost")
    parser.add_argument("--perf", type=Path, metavar="FOLDER", help="also record profiles")
    parser.add_argument("--perf-options", default="-e cpu-clock -F 10000")
    parser.add_argument("--save-counts", action="store_true", help="as the new baseline")
    parser.add_argument("--verbose", action="store_true", help="show each turn's figure")
    given = parser.parse_args()
    known = {*GROUPS, *(row for rows, _ in GROUPS.values() for row in rows)}
    if unknown := set(given.rows) - known:
        parser.error(f"no group or row is called {', '.join(unknown)}")
    return given


def main() -> int:
    given = arguments()
    binaries = {POSTERN: Path(os.environ["POSTERN_BINARY"]), OTHER: given.against}
    options = Options(
        binaries={name: path.resolve() for name, path in binaries.items() if path},
        peers=[peer for peer in PEERS if peer.name.lower() in given.peers.lower().split(",")],
        rounds=given.rounds,
        seconds=given.seconds,
        sessions=given.sessions,
        perf=given.perf and given.perf.resolve(),
        perf_options=given.perf_options,
        save_counts=given.save_counts,
        verbose=given.verbose,
    )
    missed = 0
    with ExitStack() as stack:
        bench = Bench(Lab(stack), options)
        for group, (rows, measure) in GROUPS.items():
            chosen = [row for row in rows if not given.rows or {group, row} & set(given.rows)]
            try:
                missed += measure(bench, chosen)
            except WrongResultError as error:
                print(f"A wrong result: {error}", file=sys.stderr)
                return 2
    return min(missed, 1)


sys.exit(main())
