"""Spans in a real receiver. Every other test of the suite runs with that receiver down."""

import json
import os
import subprocess
import urllib.request

import pytest

from origins.web import Response
from world import COLLECTOR, eventually

CALL = """
import anthropic
anthropic.Anthropic().messages.create(
    model="claude-sonnet-4-5", max_tokens=99, messages=[{"role": "user", "content": "Hi"}])
"""
USAGE = {"input_tokens": 100, "cache_read_input_tokens": 1000, "output_tokens": 10}


def spans():
    try:
        with urllib.request.urlopen(f"{COLLECTOR}/v1/projects/default/spans") as response:
            return json.load(response)
    except OSError:
        return None


@pytest.fixture(scope="module")
def phoenix(world, tmp_path_factory):
    del world
    folder = str(tmp_path_factory.mktemp("phoenix"))
    settings = {"HOME": folder, "PHOENIX_HOST": "127.0.0.1", "PHOENIX_TELEMETRY_ENABLED": "false"}
    with subprocess.Popen(["phoenix", "serve"], env=os.environ | settings) as server:
        try:
            eventually(lambda: spans() or server.poll() is not None, 240)
            assert server.poll() is None, "Phoenix did not start"
            yield
        finally:
            server.kill()


@pytest.mark.usefixtures("phoenix")
def test_phoenix_reads_a_model_call(world, new_sandbox):
    message = {"type": "message", "model": "claude-sonnet-4-5", "content": [], "usage": USAGE}
    world.serve("api.anthropic.com", lambda _: Response.json(message))
    sandbox = new_sandbox(profile="models")
    (sandbox.home / "call.py").write_text(CALL)
    sandbox.run("python call.py")
    line = sandbox.record(model="claude-sonnet-4-5")

    def own():
        found = spans()["data"]
        return [it for it in found if it["attributes"]["postern.request_id"] == line["request_id"]]

    (span,) = eventually(own)
    assert (span["name"], span["span_kind"]) == ("chat claude-sonnet-4-5", "LLM")
    assert span["attributes"]["llm.token_count.prompt"] == 1100
    assert span["attributes"]["postern.cost_usd"] == float(line["cost_usd"])
