"""The relay of a PostgreSQL connection beside PgBouncer's, under `pgbench -S`."""

import re
import shutil
import socket
import statistics
from pathlib import Path

from .features import dns_query
from .lab import GATEWAY, HOST, KEY, ORIGIN, PLACEHOLDER, SANDBOX, Lab
from .peers import Command
from .postern import Postern
from .process import Process, expect, run
from .proxy import Proxy
from .table import Table
from .turns import POSTERN, Bench, paired_ratio

# The number of clients in each row.
ROWS = {"pgbench": 16, "pgbench-one": 1}
TARGET = 0.8
PEER = "PgBouncer"
# Both servers refuse root.
AS_USER: Command = ["unshare", "--map-user=1000", "--map-group=1000"]
CONFIG = f"""
[service.db]
hosts = ["{HOST}"]
secret = "file:../key"
placeholder = "{PLACEHOLDER}"
postgres = {{ user = "bench", database = "bench" }}

[profile.postgres]
extends = "bench"
services = ["db"]
"""


def measure(bench: Bench, rows: list[str]) -> int:
    if not rows:
        return 0
    lab, options = bench.lab, bench.options
    start_database(lab)
    proxies: dict[str, Proxy] = {PEER: start_pgbouncer(lab)}
    builds = {name: start_postern(lab, binary) for name, binary in options.binaries.items()}
    proxies |= builds
    table = Table("PostgreSQL: µs of CPU a query", "Load", *proxies, "Ratio", "Target")
    for row in rows:
        turns = {name: Turn(it, ROWS[row], options.seconds) for name, it in proxies.items()}
        samples = bench.alternate(turns)
        bench.profile(row, builds[POSTERN], turns[POSTERN])
        ratio = paired_ratio(samples[POSTERN], samples[PEER])
        table.row(
            f"`pgbench -S -c {ROWS[row]}`, TLS on both sides",
            *(statistics.median(samples[name]) for name in proxies),
            ratio,
            f"{TARGET}: {table.verdict(met=ratio <= TARGET)}",
        )
    return table.missed


class Turn:
    """The proxy's CPU time for each query, in microseconds, less what connecting costs."""

    def __init__(self, proxy: Proxy, clients: int, seconds: float) -> None:
        self.proxy, self.clients = proxy, clients
        self.address = resolve(proxy) if isinstance(proxy, Postern) else ORIGIN
        _, rate = self._run(200)
        self.queries = max(1000, round(rate * seconds / clients))

    def __call__(self) -> float:
        connecting, _ = self._run(1)
        working, _ = self._run(self.queries)
        return (working - connecting) * 1e6 / ((self.queries - 1) * self.clients)

    def _run(self, queries: int) -> tuple[float, float]:
        proxy = self.proxy
        proxy.take_traffic()
        password = PLACEHOLDER if isinstance(proxy, Postern) else KEY
        load = ["-S", "-n", "-c", str(self.clients), "-t", str(queries)]
        before = proxy.cpu_seconds()
        # pgbench makes one more connection, to read the scale.
        with proxy.recording(self.clients + 1), proxy.lab.inside():
            report = run(program("pgbench"), *load, login(self.address, password, proxy.trust))
        total = queries * self.clients
        expect("the queries that ran", f"processed: {total}/{total}" in report, True)
        return proxy.cpu_seconds() - before, float(re.findall(r"tps = (\S+)", report)[0])


def resolve(postern: Postern) -> str:
    """The address that Postern gives a sandbox for the database."""
    postern.take_traffic()
    with postern.lab.socket(kind=socket.SOCK_DGRAM) as client:
        client.sendto(dns_query(HOST), (GATEWAY, 53))
        return socket.inet_ntoa(client.recv(512)[-4:])


def program(name: str) -> Path:
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


def login(address: str, password: str, trust: Path) -> str:
    tls = f"sslmode=verify-full sslrootcert={trust}"
    return f"host={HOST} hostaddr={address} user=bench dbname=bench password={password} {tls}"


def start_database(lab: Lab) -> None:
    folder = lab.folder("postgres")
    options = ["-D", "data", "-U", "bench", "-A", "scram-sha-256", "--pwfile", "../key", "-N"]
    run(*AS_USER, program("initdb"), *options, cwd=folder)
    create: Command = [*AS_USER, program("postgres"), "--single", "-D", "data", "postgres"]
    run(*create, stdin="CREATE DATABASE bench\n", cwd=folder)
    (folder / "data/pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
    for kind in ("crt", "key"):
        Path(shutil.copy(lab.scratch / f"origin.{kind}", folder / f"data/server.{kind}")).chmod(
            0o600
        )
    command: Command = [*AS_USER, program("postgres"), "-D", "data", "-l", "-k", "", "-h", ORIGIN]
    server = lab.stack.enter_context(Process(command, folder))
    server.wait_until("its start", lambda: "ready to accept" in (folder / "stderr").read_text())
    run(program("pgbench"), "-i", login(ORIGIN, KEY, lab.scratch / "ca.crt"))


def start_pgbouncer(lab: Lab) -> Proxy:
    folder, port = lab.folder("pgbouncer"), next(lab.ports)
    (folder / "users.txt").write_text(f'"bench" "{KEY}"\n')
    config = lab.render("pgbouncer.ini", folder, port=port)
    binary = lab.peers / "pgbouncer/usr/sbin/pgbouncer"
    proxy = lab.stack.enter_context(Proxy(lab, [*AS_USER, binary, config], folder))
    proxy.port, proxy.trust = port, lab.scratch / "ca.crt"
    proxy.wait_for_port(port)
    return proxy


def start_postern(lab: Lab, binary: Path) -> Postern:
    postern = lab.stack.enter_context(Postern(lab, binary, more_config=CONFIG))
    postern.admin("DELETE", f"/v1/sessions/{postern.session['id']}")
    postern.admin("POST", "/v1/sessions", {"profile": "postgres", "source": SANDBOX})
    return postern
