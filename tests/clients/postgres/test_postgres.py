"""PostgreSQL's clients, against a real server."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from world import AS_USER, PROGRAMS, REAL_KEY, WEB_ADDRESS, RunSandbox, Sandbox, eventually

NEWEST = Path(shutil.which("psql")).resolve().parent
DEBIANS = max(Path("/usr/lib/postgresql").glob("*/bin"))
MODULES = Path(shutil.which("psql")).parent.parent / "node_modules"
JDBC = "/usr/share/java/postgresql.jar"
REFUSAL = "Postern refused this (foreign_credential)"
STRICT = "sslmode=verify-full channel_binding=require"
PSYCOPG = """
import os, sys, threading, psycopg
with psycopg.connect(os.environ["DATABASE_URL"] + sys.argv[1], autocommit=True) as db:
    user, pid = db.execute("SELECT user, pg_backend_pid()").fetchone()
    assert pid == db.info.backend_pid
    db.execute("CREATE TEMP TABLE notes (text text)")
    with db.cursor().copy("COPY notes FROM STDIN") as copy:
        copy.write(("x" * 999 + "\\n") * 8000)
    assert len(db.execute("SELECT * FROM notes").fetchall()) == 8000
    db.execute("LISTEN news; NOTIFY news, 'read'")
    assert next(db.notifies()).pid == pid
    for cancel in (db.cancel_safe, db.cancel):
        threading.Timer(1, cancel).start()
        try:
            db.execute("SELECT pg_sleep(60)")
        except psycopg.errors.QueryCanceled:
            print(user, "cancelled")
"""


@pytest.fixture(scope="module", autouse=True)
def server(world):
    """The newest release, where the e2e tests have Debian's."""
    data, password = world.folder / "pg", world.folder / "pg.password"
    password.write_text(REAL_KEY)
    options = ["-D", data, "-U", "agent", "-A", "scram-sha-256", "--pwfile", password, "-N"]
    subprocess.run([*AS_USER, NEWEST / "initdb", *options, "-E", "UTF8"], check=True)
    (data / "pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
    identity = world.root_ca.issue_cert("db.test")
    identity.cert_chain_pems[0].write_to_path(data / "server.crt")
    identity.private_key_pem.write_to_path(data / "server.key")
    (data / "server.key").chmod(0o600)
    command = [*AS_USER, NEWEST / "postgres", "-D", data, "-l", "-k", "", "-h", WEB_ADDRESS]
    with subprocess.Popen(command) as process:
        ready = [NEWEST / "pg_isready", "-q", "-h", WEB_ADDRESS, "-U", "agent"]
        eventually(lambda: subprocess.run(ready, check=False).returncode == 0)
        yield
        process.terminate()


@pytest.fixture(params=["transparent", "run"])
def redirected(request, world, tmp_path):
    """For clients that know of no proxy."""
    if request.param == "run":
        shown = ["--read", NEWEST.parent, "--read", MODULES]
        yield RunSandbox(world, tmp_path, ["--profile", "postgres", *shown])
    else:
        yield (sandbox := Sandbox(world, "transparent", tmp_path, "postgres", trusting_image=True))
        sandbox.end()


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        (DEBIANS, ["", "sslmode=disable", STRICT]),
        (NEWEST, ["", f"{STRICT} sslnegotiation=direct", "min_protocol_version=3.2"]),
    ],
    ids=["debians", "newest"],
)
def test_psql(redirected, folder, settings):
    script = "\n".join(f"{folder}/psql -At -d '{it}' -c 'SELECT user'" for it in settings)
    assert redirected.run(script).split() == ["agent"] * len(settings)
    interrupted = f"timeout -s INT 3 {folder}/psql -c 'SELECT pg_sleep(60)'"
    assert "canceling statement" in redirected.run(interrupted, succeeds=False)
    assert REFUSAL in redirected.run(f"PGPASSWORD=wrong {folder}/psql", succeeds=False)
    assert "CREATE ROLE agent" in redirected.run(f"{NEWEST}/pg_dumpall -g --no-role-passwords")


@pytest.mark.parametrize("query", ["", "?sslmode=verify-full&max_protocol_version=latest"])
def test_psycopg(redirected, query):
    (redirected.home / "job.py").write_text(PSYCOPG)
    assert redirected.run(f"python job.py '{query}'") == "agent cancelled\n" * 2


def check_node(sandbox):
    for settings in ({}, {"ssl": True, "enableChannelBinding": True}):
        command = f"NODE_PATH={MODULES} node {PROGRAMS}/query.cjs '{json.dumps(settings)}'"
        assert sandbox.run(command).startswith(f"agent 7\n{REFUSAL}")


def test_node_postgres(redirected):
    check_node(redirected)


def test_node_postgres_through_connect(world, tmp_path):
    check_node(sandbox := Sandbox(world, "connect", tmp_path, "postgres"))
    sandbox.record(kind="postgres", decision="allow")
    sandbox.end()


def check_jdbc(sandbox, flags=""):
    verified = "&sslmode=verify-full&sslfactory=org.postgresql.ssl.DefaultJavaSSLFactory"
    for more in ("", verified):
        printed = sandbox.run(f"java {flags} -cp {JDBC} {PROGRAMS}/Query.java '{more}'")
        assert printed.startswith(f"agent\n57014\nFATAL: {REFUSAL}")


def test_jdbc(redirected):
    check_jdbc(redirected)


def test_jdbc_through_socks(world, tmp_path):
    sandbox = Sandbox(world, "connect", tmp_path, "postgres", by_address=True, trusting_image=True)
    check_jdbc(sandbox, "-DsocksProxyHost=10.200.1.1 -DsocksProxyPort=3128")
    sandbox.record(kind="postgres", via="socks", cancel=True)
    sandbox.end()
