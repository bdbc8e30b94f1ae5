"""Codex, as npm installs it."""

import pytest
from agents.support import PROBE, PROBED, refusals, spent

from origins.providers.model import ToolCall
from world import REAL_KEY

EXEC = "codex exec --skip-git-repo-check Hello"
SHELL = ToolCall("exec", f"text(await tools.exec_command({{cmd: '{PROBE}'}}))")
SEARCH = ToolCall("exec", "text(await tools.web__run({search_query: [{q: 'postern'}]}))")


@pytest.fixture(autouse=True)
def key(developer):
    developer.env["OPENAI_API_KEY"] = REAL_KEY


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "CODEX_API_KEY"])
def test_exec_needs_only_one_variable(developer, model, seen, variable):
    developer.env, model.calls = {variable: REAL_KEY}, [SHELL]
    assert "All done." in developer.run(f"postern run --budget 5 -- {EXEC}")
    assert PROBED in model.history()
    assert {it.headers["authorization"] for it in seen["api.openai.com"]} == {f"Bearer {REAL_KEY}"}
    assert spent(developer.summary) > 0
    assert refusals(developer.summary) == []


def test_exec_works_when_the_host_is_logged_in(developer, seen):
    developer.run("echo sk-the-login-of-the-host | codex login --with-api-key")
    login = developer.run("cat ~/.codex/auth.json")
    assert "All done." in developer.run(f"postern run --budget 5 -- {EXEC}")
    assert "All done." in developer.run(f"env -u OPENAI_API_KEY postern run --budget 5 -- {EXEC}")
    assert seen["api.openai.com"][-1].headers["authorization"] == "Bearer sk-the-login-of-the-host"
    assert developer.run("cat ~/.codex/auth.json") == login


def test_it_compacts_a_long_conversation(developer, model):
    model.calls, model.usage = [SHELL], (30_000, 100)

    async def shrink(body):
        if "compaction_trigger" in str(body["input"]):
            model.calls, model.usage = [], (1000, 100)

    model.wait = shrink
    line = f"postern run --budget 5 -- {EXEC} -c model_auto_compact_token_limit=20000"
    assert "All done." in developer.run(line)
    assert "compaction" in [item["type"] for item in model.requests[-1]["input"]]
    assert refusals(developer.summary) == []


def test_the_compact_endpoint_of_older_releases_is_metered(developer, model):
    call = "OpenAI().responses.compact(model='gpt-5.4', input='Hello').output[0].type"
    script = f'python -c "from openai import OpenAI; print({call})"'
    assert developer.run(f"postern run --agent codex --budget 5 -- {script}") == "compaction\n"
    assert spent(developer.summary) > 0


def test_its_web_search_needs_a_flag_and_the_turn_goes_on_without(developer, model, seen):
    model.calls = [SEARCH]
    assert "All done." in developer.run(f"postern run --budget 5 -- {EXEC}")
    assert "/v1/alpha/search" not in [request.path for request in seen["api.openai.com"]]
    assert refusals(developer.summary) == ["api.openai.com 1× --provider-tool web_search"]
    without = spent(developer.summary)

    developer.run(f"postern run --budget 5 --provider-tool web_search -- {EXEC}")
    assert "Results for postern" in model.history()
    assert spent(developer.summary) > without
    assert refusals(developer.summary) == []


def test_an_older_model_is_always_offered_the_providers_search(developer):
    older = f"{EXEC} --model gpt-5.5"
    developer.run(f"postern run --budget 5 -- {older}", succeeds=False)
    assert all("--provider-tool web_search" in row for row in refusals(developer.summary))
    assert refusals(developer.summary)
    assert "All done." in developer.run(f"postern run --budget 5 -- {older} -c web_search=disabled")
    assert "All done." in developer.run(f"postern run --provider-tool web_search -- {older}")


def test_a_turn_in_a_terminal(terminal, model):
    model.calls = [SHELL]
    terminal.start("postern run --budget 5 -- codex")
    # The prompt is shown, and drops Enter, before Codex has finished starting.
    terminal.answer("for agents", "Hello", "Enter")
    terminal.answer("All done.", "/quit", "Enter")
    terminal.answer("postern: Spent")
    assert PROBED in model.history()
    assert spent(terminal.screen()) > 0
    assert refusals(terminal.screen()) == []


def test_a_profile_that_names_it_needs_nothing_else(new_sandbox, model):
    model.calls = [SHELL]
    sandbox = new_sandbox(profile="codex")
    assert "All done." in sandbox.run(EXEC)
    assert PROBED in model.history()
    sandbox.record(service="openai", operation="responses", decision="allow")
