"""A real agent's run, read back as a HAR file and as a conversation."""

import json

import pytest
from agents.support import PROBE, PROBED, spent

from origins.providers.model import ToolCall
from world import REAL_KEY

AGENTS = {
    "claude": (
        "ANTHROPIC_API_KEY",
        "claude --allowedTools Bash -p Question-7",
        ToolCall("Bash", {"command": PROBE}),
    ),
    "codex": (
        "OPENAI_API_KEY",
        "codex exec --skip-git-repo-check Question-7",
        ToolCall("exec", f"text(await tools.exec_command({{cmd: '{PROBE}'}}))"),
    ),
}
READ = """
postern console --no-browser > address &
trap "kill $!" EXIT
until test -s address; do sleep 0.1; done
curl -fsS -H "authorization: Bearer $(sed 's/.*=//; s/%5F/_/g; s/%2D/-/g' address)" \
    "$(sed 's/#.*//' address)v1/sessions/$ID/conversation"
"""


@pytest.mark.parametrize("agent", AGENTS)
def test_a_run_is_read_back_turn_by_turn(developer, model, agent):
    variable, command, call = AGENTS[agent]
    developer.env[variable], model.calls = REAL_KEY, [call]
    developer.run(f"postern run --capture --budget 5 --summary ~/summary.json -- {command}")
    cost = spent(developer.summary)
    developer.env = {"ID": json.loads((developer.home / "summary.json").read_text())["session"]}

    har = developer.run("postern session export $ID")
    assert PROBED in har and REAL_KEY not in har
    assert json.loads(har)["log"]["entries"]

    turns = json.loads(developer.run(READ))["turns"]
    inputs, outputs = ([json.dumps(turn[side]) for turn in turns] for side in ("input", "output"))
    assert sum("Question-7" in text for text in inputs) == 1
    assert "All done." in outputs[-1] and PROBED in inputs[-1]
    assert any("probe-$" in text for text in outputs[:-1])
    assert sum(float(turn["cost_usd"]) for turn in turns) == pytest.approx(cost, abs=0.01)
