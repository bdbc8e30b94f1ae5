"""Each command of the CLI on the clock, on a nearly empty node and on a full one."""

import shlex
import subprocess
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from .grants import PROFILES
from .h2load import Load, Running
from .lab import fleet
from .postern import Postern
from .process import expect
from .table import Table
from .turns import POSTERN, Bench
from .workloads import MODEL_CALL

ROWS = ["commands"]
TURNS = 3
# `{n}` is the turn. Those that change the node come last, and `s-{n}` is one of its sessions.
COMMANDS = [
    "check",
    "explain GET https://allowed.names.test/ --profile granting",
    "learn access.log",
    "replay access.log",
    "env --profile bench",
    "presets",
    "prices claude-opus-5",
    "openapi",
    "ca",
    "session list",
    "session list --label team=t-1",
    "session show s-{n}",
    "session env s-{n}",
    "session grants s-{n}",
    "session export {own}",
    "approvals --all",
    "pool list",
    "token list",
    "usage --by session,day",
    "ledger",
    "ledger --csv --label team",
    "events",
    "events --type pool.*",
    "events --session s-{n}",
    "tail --no-follow -n 1000",
    "tail --no-follow --decision deny",
    "session create --profile granting --pool p-0 --allow new.names.test",
    "session update s-{n} --budget 7",
    "session grant s-{n} --allow more.names.test",
    "session rotate s-{n}",
    "session keepalive s-{n}",
    "pool set p-{n} --budget 9",
    "token create new-{n} --role viewer",
    "token revoke new-{n}",
    "session end s-{n}",
    "session end --label team=t-{n}",
]


@dataclass(frozen=True)
class Size:
    """Each session has three grants. There is a pool for ten sessions, and a token for fifty."""

    rules: int
    sessions: int
    requests: int
    calls: int
    captured: int


SMALL = Size(rules=10, sessions=50, requests=640, calls=64, captured=64)
LARGE = Size(rules=20_000, sessions=10_000, requests=200_000, calls=50_000, captured=2_000)


def filled(bench: Bench, stack: ExitStack, size: Size) -> Postern:
    binary = bench.options.binaries[POSTERN]
    postern = stack.enter_context(Postern(bench.lab, binary, size.rules, more_config=PROFILES))
    pools = size.sessions // 10
    for number in range(pools):
        postern.admin("PUT", f"/v1/pools/p-{number}", {"budget_usd": 100})
    for number in range(size.sessions // 50):
        postern.admin("POST", "/v1/tokens", {"name": f"token-{number}", "role": "viewer"})
    postern.create_sessions(
        [
            {
                "id": f"s-{number}",
                "profile": "granting",
                "source": source,
                "pool": f"p-{number % pools}",
                "labels": {"team": f"t-{number % 4}", "job": f"j-{number}"},
                "allow": [f"s{number}-{n}.names.test" for n in range(3)],
            }
            for number, source in enumerate(fleet(size.sessions))
        ]
    )
    postern.take_traffic()
    with postern.recording(size.requests + size.calls + size.captured):
        Running(bench.lab, Load(), size.requests).finish()
        Running(bench.lab, MODEL_CALL, size.calls).finish()
        postern.admin("PATCH", f"/v1/sessions/{postern.session['id']}", {"capture": True})
        Running(bench.lab, MODEL_CALL, size.captured).finish()
    return postern


def milliseconds(postern: Postern, command: str, turn: int) -> float:
    words = shlex.split(command.format(n=turn, own=postern.session["id"]))
    began = time.monotonic()
    done = subprocess.run(
        [postern.binary, "--config", postern.config, *words],
        cwd=postern.folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=False,
    )
    expect(f"the status of {command} ({done.stderr!r:.300})", done.returncode, 0)
    return (time.monotonic() - began) * 1000


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    table = Table("Commands (ms)", "Command", "Small node", "Large node")
    with ExitStack() as stack:
        nodes = [filled(bench, stack, size) for size in (SMALL, LARGE)]
        for command in COMMANDS:
            times = [[milliseconds(it, command, turn) for turn in range(TURNS)] for it in nodes]
            table.row(f"`{command.format(n='N', own='ID')}`", *map(median, times))
    return 0
