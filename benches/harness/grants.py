"""What grants cost a request, and how soon another node has one."""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from .h2load import Load
from .lab import KEY, SMALL, Lab, fleet
from .postern import Postern
from .process import Process, WrongResultError, expect, run
from .proxy import fetch
from .table import Row, Table, figure
from .turns import POSTERN, Bench, LoadTurn, paired_ratio

GRANTS = 10
# No service has these hosts, so the client itself sends the key that the origin wants.
HEADERS = {"authorization": f"Bearer {KEY}"}
PROFILES = """
[profile.fixed]
extends = "bench"
allow = ["allowed.names.test", "granted.names.test"]

[profile.granting]
extends = "bench"
allow = ["allowed.names.test"]
grantable = { allow = ["*.names.test"] }
"""
FLEET = """
[ca]
cert = "file:../ca.crt"
key = "file:../ca.key"

[fleet]
store = "file:../database.url"
token_key = "file:../token.key"
network = "{network}"
"""
DATABASE_PORT = 5432


def cost(bench: Bench) -> Iterator[Row]:
    count = bench.options.sessions
    sources = fleet(count)
    with ExitStack() as stack:

        def start(profile: str, allow: Callable[[int], list[str]]) -> Postern:
            postern = Postern(bench.lab, bench.options.binaries[POSTERN], more_config=PROFILES)
            stack.enter_context(postern).create_sessions(
                [
                    {"profile": profile, "source": source, "allow": allow(index)}
                    for index, source in enumerate(sources)
                ]
            )
            expect("sessions", postern.metric("postern_sessions_active"), count + 1)
            return postern

        def own_hosts(index: int) -> list[str]:
            # The one that the load needs comes last, after all the others have been tried.
            return [*(f"s{index}-{n}.names.test" for n in range(GRANTS - 1)), "granted.names.test"]

        nodes = {"grants": start("granting", own_hosts), "none": start("fixed", lambda _: [])}
        stack.enter_context(bench.lab.spread_over(sources))
        for host, how in {
            "granted.names.test": "a grant",
            "allowed.names.test": "the profile",
        }.items():
            load = replace(Load(), url=f"https://{host}/small", headers=HEADERS)
            turns = {name: LoadTurn(it, load, bench.options.seconds) for name, it in nodes.items()}
            ratio = paired_ratio(*bench.alternate(turns).values())
            title = f"A request that {how} allows, with ten grants on each of {count:,} sessions"
            yield f"{title}, against none", f"{ratio:.2f} times", "1.1", ratio <= 1.1
        log = (nodes["grants"].folder / "access.log").read_bytes()
        expect("the audit log names a grant", b'"allow":"granted.names.test"' in log, True)
        each = (nodes["grants"].resident_kib() - nodes["none"].resident_kib()) / count / GRANTS
        yield "The memory of each of those grants", f"{each:.2f} KiB", "", True


def start_database(lab: Lab, stack: ExitStack) -> None:
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    initdb = shutil.which("initdb", path=os.pathsep.join(folders))
    if initdb is None:
        raise WrongResultError("PostgreSQL is not installed: run scripts/setup")
    # PostgreSQL refuses to run as root.
    as_user, folder = ["unshare", "--map-user=nobody", "--map-group=1000"], lab.folder("postgres")
    run(*as_user, initdb, "-D", "data", "-U", "postern", "-A", "trust", "-E", "UTF8", cwd=folder)
    postgres = Path(initdb).with_name("postgres")
    options = ["-D", "data", "-k", "", "-h", "127.0.0.1", "-p", str(DATABASE_PORT)]
    server = stack.enter_context(Process([*as_user, postgres, *options], folder))
    server.wait_until("its start", lambda: "ready to accept" in (folder / "stderr").read_text())
    url = f"postgres://postern@127.0.0.1:{DATABASE_PORT}/postgres?sslmode=disable"
    (lab.scratch / "database.url").write_text(url)
    (lab.scratch / "token.key").write_text(os.urandom(32).hex())


def spread(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        start_database(bench.lab, stack)
        start = partial(Postern, bench.lab, bench.options.binaries[POSTERN])
        here, there = (
            stack.enter_context(start(more_config=PROFILES + FLEET.format(network=network)))
            for network in ("here", "there")
        )
        session = f"/v1/sessions/{there.session['id']}"
        there.admin("PATCH", session, {"profile": "granting"})
        there.take_traffic()
        host = "granted.names.test"
        connection = stack.enter_context(closing(there.connect(host=host)))

        def seconds_until(status: int) -> float:
            began = time.monotonic()
            there.wait_until(
                f"status {status}", lambda: fetch(connection, "/small", HEADERS)[0] == status
            )
            return time.monotonic() - began

        times: dict[str, list[float]] = {"A grant": [], "A revocation": []}
        for index in range(2 * bench.options.rounds):
            # So that the calls fall at different points between two readings of the feed.
            time.sleep(index * 0.037 % 0.25)
            expect("a request with no grant", fetch(connection, "/small", HEADERS)[0], 403)
            grant = here.admin("POST", f"{session}/grants", {"allow": host})
            times["A grant"].append(seconds_until(200))
            expect("a request with one", fetch(connection, "/small", HEADERS), (200, SMALL))
            here.admin("DELETE", f"{session}/grants/{grant['id']}")
            times["A revocation"].append(seconds_until(403))
    for what, seconds in times.items():
        found = f"{figure(median(seconds) * 1000)} ms; slowest {figure(max(seconds) * 1000)} ms"
        yield f"{what} is in force on another node, on PostgreSQL", found, "1 s", max(seconds) <= 1


TARGETS = {"grant-cost": cost, "grant-spread": spread}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    table = Table("Grants", "Load", "Measured", "Target")
    return table.against_targets(row for name in chosen for row in TARGETS[name](bench))
