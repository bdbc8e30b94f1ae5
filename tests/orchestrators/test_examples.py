"""The worked orchestrator and receiver, run by the manual's own commands."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from postern import Postern

from origins.web import Response
from support import ROOT, WEBHOOK_SECRET, Node, blocks, environment
from world import REAL_KEY, eventually, listening

EXAMPLES = ROOT / "clients/examples"
*_, START, RECEIVE, ORCHESTRATE = blocks("sh")
FLEET_TOKEN = "the-admin-token-of-the-whole-fleet"
FLEET = """
admin_token = "env:FLEET_TOKEN"

[fleet]
store = "env:DATABASE_URL"
token_key = "env:TOKEN_KEY"

[ca]
cert = "file:../ca.crt"
key = "file:../ca.key"

[listen]
admin = "127.0.0.1:{0}0"
proxy = "127.0.0.1:{0}1"
transparent = "127.0.0.1:{0}2"
dns = "127.0.0.1:{0}3"
metrics = "127.0.0.1:{0}4"
public_url = "http://127.0.0.1:18001"
"""


def test_the_manual_shows_the_examples_as_they_are():
    for name, language in [
        ("orchestrator.py", "python"),
        ("receiver.py", "python"),
        ("postern.toml", "toml"),
    ]:
        assert (EXAMPLES / name).read_text() in blocks(language)
    assert len((EXAMPLES / "orchestrator.py").read_text().splitlines()) < 60


class Story:
    """One job, in a copy of the examples' folder."""

    def __init__(self, stand_ins, folder):
        self.folder, self.examples = folder, folder / "clients/examples"
        shutil.copytree(EXAMPLES, self.examples, ignore=shutil.ignore_patterns("state"))
        self.site = stand_ins.serve("docs.example.com", lambda _: Response(b"Hello"))
        self.github = stand_ins.serve("api.github.com", self._github)
        self._output = folder / "output"

    def output(self):
        return self._output.read_text()

    def _github(self, request):
        if request.headers["authorization"] != f"Bearer {REAL_KEY}":
            return Response(status=401)
        if request.method == "PUT":
            # A real job lasts longer than a delivery takes.
            eventually(lambda: "80%" in self.output(), 30)
        return Response.json({})

    @contextmanager
    def running(self, script, env):
        """Runs the script to its end, and leaves its background jobs until the block's."""
        with self._output.open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-ec", script], cwd=self.folder, env=env, stdout=output, process_group=0
            )
        try:
            assert shell.wait(120) == 0, self.output()
            yield
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
            eventually(lambda: not listening("127.0.0.1", 9001))

    def check(self, postern):
        printed = eventually(lambda: "deny: " in self.output() and self.output()).splitlines()
        # Three programs print, and the order between them varies.
        for line in blocks("text")[-1].splitlines():
            assert printed.count(line) == 1, self.output()
        assert len(self.site) == 1
        assert [(it.method, it.path) for it in self.github] == [
            ("GET", "/repos/acme/app"),
            ("PUT", "/repos/acme/app/pulls/1/merge"),
        ]
        [session] = postern.list_sessions().sessions
        pool = postern.get_pool("acme")
        assert (session.state, session.pool, pool.period) == ("ended", "acme", "month")
        spent = sum(it.cost_usd for it in postern.export_ledger())
        assert pool.budget_usd * 8 / 10 <= spent == pool.spent_usd <= pool.budget_usd
        events = postern.list_events().events
        decided = [
            (it.data.decision, it.actor.name) for it in events if it.type == "approval.decided"
        ]
        assert decided == [("once", "reviewer"), ("deny", "reviewer")]
        assert [it.actor.name for it in events if it.type == "session.created"] == ["jobs"]
        assert httpx.post("http://127.0.0.1:9001/approvals", content="{}").status_code == 401


@pytest.fixture
def story(stand_ins, tmp_path):
    return Story(stand_ins, tmp_path)


def test_on_sqlite(stand_ins, story):
    with story.running(START + RECEIVE + ORCHESTRATE, environment(stand_ins)):
        story.check(Postern(token=(story.examples / "state/admin.token").read_text()))


@pytest.fixture
def database(stand_ins, tmp_path):
    options = ["--username=postern", "--auth=trust", "--encoding=UTF8", "--no-sync"]
    as_user = ["unshare", "--map-user=nobody", "--map-group=1000"]
    subprocess.run([*as_user, "initdb", *options, tmp_path / "pg"], check=True)
    server = subprocess.Popen([*as_user, "postgres", "-D", tmp_path / "pg", "-k", "", "-F"])
    url = "postgres://postern@127.0.0.1/postgres"
    eventually(lambda: subprocess.run(["pg_isready", "-qd", url]).returncode == 0)
    yield url
    server.send_signal(signal.SIGQUIT)
    server.wait()


@pytest.fixture
def fleet(stand_ins, database, node, tmp_path):
    for name in ["ca.crt", "ca.key"]:
        shutil.copy(node.folder / "state" / name, tmp_path)
    secrets = {"FLEET_TOKEN": FLEET_TOKEN, "TOKEN_KEY": "5a" * 32, "WEBHOOK_SECRET": WEBHOOK_SECRET}
    env = environment(stand_ins, DATABASE_URL=database, **secrets)
    _, _, policy = (EXAMPLES / "postern.toml").read_text().partition("\n\n")
    nodes = []
    for ports in ["1700", "1800"]:
        (folder := tmp_path / ports).mkdir()
        (folder / "postern.toml").write_text(FLEET.format(ports) + policy)
        nodes.append(Node(folder, env))
    yield
    for each in nodes:
        each.kill()


@pytest.mark.usefixtures("fleet")
def test_on_two_nodes_with_postgresql(stand_ins, story):
    """Sessions and decisions are made on the first node. The job's requests wait on the second."""
    first, second = "http://127.0.0.1:17000", "http://127.0.0.1:18000"
    admin = {"POSTERN_ADMIN_URL": first, "POSTERN_ADMIN_TOKEN": FLEET_TOKEN}
    env = environment(stand_ins, WEBHOOK_SECRET=WEBHOOK_SECRET, **admin)
    with story.running(f"cd clients/examples\n{RECEIVE}{ORCHESTRATE}", env):
        story.check(Postern(second, FLEET_TOKEN))
        assert Postern(first, FLEET_TOKEN).get_status().totals.requests == 0
