"""The official MCP SDK on both sides of Postern."""

import subprocess
import sys
from pathlib import Path

import pytest

from world import WEB_ADDRESS, eventually, listening

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def tools_that_ran(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    identity = world.root_ca.issue_cert("mcp.tools.test").private_key_and_cert_chain_pem
    identity.write_to_path(folder / "identity.pem")
    command = [sys.executable, HERE / "notes_server.py", WEB_ADDRESS, folder / "identity.pem"]
    with (folder / "ran").open("w") as log, subprocess.Popen(command, stdout=log) as server:
        eventually(lambda: listening(WEB_ADDRESS, 8443) or server.poll() is not None)
        yield lambda: set((folder / "ran").read_text().split())
        server.kill()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_refused_tool_is_an_error_that_the_client_shows(new_sandbox, tools_that_ran, mode):
    sandbox = new_sandbox(profile="mcp")
    listed, first, refused, last = sandbox.run(f"python {HERE}/notes_client.py {mode}").splitlines()
    assert (listed, first, last) == ("delete_notes search_notes", "found 1", "found 1000000")
    assert 'the MCP tool "delete_notes" is not allowed' in refused
    assert tools_that_ran() == {"search_notes"}
    sandbox.record(decision="deny", mcp_tools=["delete_notes"])
