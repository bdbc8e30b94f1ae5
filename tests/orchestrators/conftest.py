import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from postern import Postern

from support import CALL, WEBHOOK_SECRET, Node, Relay, environment, model
from world import RESOLVER, StandIns, eventually

# The examples have the default ports.
CONFIG = """
[listen]
admin = "127.0.0.1:16000"
proxy = "127.0.0.1:16001"
transparent = "127.0.0.1:16002"
dns = "127.0.0.1:16003"
metrics = "127.0.0.1:16004"

[service.anthropic]
preset = "anthropic"
secret = "env:ANTHROPIC_API_KEY"

[profile.default]
services = ["anthropic"]
grantable = { allow = ["**.example.com"] }

[[webhook]]
url = "http://127.0.0.1:16005/"
secret = "env:WEBHOOK_SECRET"
events = ["pool.created"]
"""


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    stand_ins = StandIns(tmp_path_factory.mktemp("stand-ins"))
    stand_ins.use_resolver(RESOLVER)
    stand_ins.serve("api.anthropic.com", model)
    return stand_ins


@pytest.fixture(scope="session")
def deliveries(stand_ins):
    """The body and headers of each webhook delivery."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((body, dict(self.headers)))
            self.send_response_only(204)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 16005), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return received


@pytest.fixture(scope="session")
def node(stand_ins, deliveries, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    (folder / "postern.toml").write_text(CONFIG)
    node = Node(folder, environment(stand_ins, WEBHOOK_SECRET=WEBHOOK_SECRET))
    node.url = "http://127.0.0.1:16000"
    node.token = (folder / "state/admin.token").read_text().strip()
    yield node
    node.kill()


@pytest.fixture(scope="session")
def admin(node):
    """A client that no fault of the relay's touches."""
    with Postern(node.url, node.token) as client:
        yield client


@pytest.fixture
def relay(node):
    return Relay(16000)


@pytest.fixture(scope="session")
def ledger(admin):
    """Makes the ledger's five entries."""
    with admin.session(profile="default", labels={"team": "red"}, way="gateway") as session:
        url = f"{session.env['ANTHROPIC_BASE_URL']}/v1/messages"
        with httpx.Client(headers={"x-api-key": session.token}) as http:
            for _ in range(5):
                http.post(url, json=CALL).raise_for_status()
    eventually(lambda: len(admin.read_ledger().entries) == 5)


@pytest.fixture(scope="session")
def delivery(admin, deliveries):
    """Postern's own delivery of the event that a pool was made."""
    admin.put_pool("delivered", budget_usd="12.5")
    return eventually(
        lambda: [it for it in deliveries if json.loads(it[0])["pool"] == "delivered"]
    )[0]
