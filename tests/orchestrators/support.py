"""Servers to test the clients against, inside the namespaces that `run` made."""

import base64
import json
import os
import re
import select
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from origins.web import Response
from world import POSTERN, REAL_KEY, eventually

ROOT = Path(__file__).parents[2]
INSTALLED = Path(os.environ["INSTALLED"])
MANUAL = (ROOT / "docs/orchestrators.md").read_text()
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"a key of at least 24 bytes").decode()
KEYS = {"ANTHROPIC_API_KEY": REAL_KEY, "GITHUB_TOKEN": REAL_KEY}
CALL = {"model": "claude-haiku-4-5", "max_tokens": 500, "messages": []}
COST_OF_A_CALL = "0.002007"


def blocks(language):
    """The manual's code blocks."""
    return re.findall(f"^```{language}\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


def model(request):
    if request.headers["x-api-key"] != REAL_KEY:
        return Response(status=401)
    usage = {"input_tokens": 7, "output_tokens": min(400, request.json()["max_tokens"])}
    return Response.json({"type": "message", "model": CALL["model"], "content": [], "usage": usage})


def environment(stand_ins, **more):
    """With no PYTHONPATH, so that `python3` has only what the wheel brought."""
    inherited = {name: os.environ[name] for name in ["PATH", "POSTERN_PRICES"]}
    roots = {"SSL_CERT_FILE": f"{stand_ins.folder}/roots.pem", "HOME": str(stand_ins.folder)}
    return inherited | roots | KEYS | more


class Node:
    """`postern serve`, with the config in `folder`."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        self.start()

    def start(self):
        listeners = self.folder / "state/listeners.json"
        listeners.unlink(missing_ok=True)
        self.process = subprocess.Popen([POSTERN, "serve"], cwd=self.folder, env=self.env)
        eventually(lambda: listeners.exists() or self.process.poll())
        assert self.process.poll() is None, "postern serve failed"

    def kill(self):
        self.process.kill()
        self.process.wait()


class Relay:
    """Passes TCP on to a port, with the fault that was last set.

    `down` closes every connection. `silent` never responds. `lose_response` lets one request
    through, and closes the connection in place of its response.
    """

    def __init__(self, port):
        self._port, self._fault, self._open = port, None, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        # All that clients have sent since the fault was set.
        self.sent = b""
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, fault):
        self._fault, self.sent = fault, b""
        for client in list(self._open) if fault == "down" else []:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        self._open.add(client)
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as node:
            while self._fault != "down":
                source = select.select([client, node], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    break
                if source is node and self._fault == "lose_response":
                    self._fault = None
                    break
                if self._fault not in ("silent", "down"):
                    (node if source is client else client).sendall(data)
                self.sent += data if source is client else b""
        self._open.discard(client)


def operation_ids():
    document = json.loads(subprocess.check_output([POSTERN, "openapi"]))
    return [it["operationId"] for path in document["paths"].values() for it in path.values()]
