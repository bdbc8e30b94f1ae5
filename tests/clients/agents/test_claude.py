"""Claude Code, as npm installs it."""

import asyncio
import io
import json
import random
import re
import zipfile

import pytest
from agents.support import PROBED, refusals, spent

from origins.providers.anthropic import Anthropic
from origins.providers.model import ToolCall
from origins.web import Response, files, first_of
from world import REAL_KEY, SUITE

RUN = "postern run --budget 5 -- claude"
README = (SUITE / "../../README.md").read_text()
COMMANDS = [
    re.search(r"^postern run .*-- claude$", README, re.MULTILINE)[0],
    RUN,
    "postern run --service anthropic --allow @npm --budget 5 -- claude",
]


@pytest.fixture(autouse=True)
def key(developer):
    developer.env["ANTHROPIC_API_KEY"] = REAL_KEY


@pytest.fixture(autouse=True)
def plugin_catalogue(world):
    """In a terminal it downloads this, and failing that tries git."""
    name, version, archive = "claude-plugins-official", "0" * 40, io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        catalogue = {"name": name, "owner": {"name": "Anthropic"}, "plugins": []}
        packed.writestr(
            f"marketplaces/{name}/.claude-plugin/marketplace.json", json.dumps(catalogue)
        )
    folder = f"/claude-code-releases/plugins/{name}"
    served = {f"{folder}/latest": version.encode(), f"{folder}/{version}.zip": archive.getvalue()}
    world.serve("downloads.claude.ai", files(served))


def model_calls(seen):
    return [request for request in seen["api.anthropic.com"] if request.path == "/v1/messages"]


def start_for_the_first_time(terminal):
    terminal.answer("Choose the text style", "Enter")
    terminal.answer("Do you want to use this API key?", "Up", "Enter")
    terminal.answer("Press Enter to continue", "Enter")
    terminal.answer("I trust this folder", "Down", "Enter")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_turn_in_a_terminal_reports_its_cost_and_the_key_is_asked_about_once(
    terminal, model, command
):
    model.calls = [ToolCall("Read", {"file_path": "notes.txt"})]
    (terminal.developer.home / "project/notes.txt").write_text(PROBED)
    terminal.start(f"{command}; read on; clear; {command}")
    start_for_the_first_time(terminal)
    terminal.answer("Claude Code v", "Hello", "Enter")
    terminal.answer("All done.", "/exit", "Enter")
    terminal.answer("postern: Spent")
    assert PROBED in model.history()
    assert spent(terminal.screen()) > 0
    assert refusals(terminal.screen()) == []

    terminal.answer("postern: Spent", "Enter")
    terminal.answer("Claude Code v", "Again", "Enter")
    terminal.answer("All done.")


def test_its_commands_find_no_key_and_only_their_refusals_are_listed(developer, model, seen):
    command = "echo key=$ANTHROPIC_API_KEY; cat ~/.git-credentials; curl -s https://other.test/"
    model.calls = [ToolCall("Bash", {"command": command})]
    (developer.home / ".git-credentials").write_text("https://me:my-own-token@example.com")
    assert "All done." in developer.run(f"{RUN} --allowedTools Bash -p Hello")

    assert model_calls(seen)[-1].headers["x-api-key"] == REAL_KEY
    history = model.history()
    assert "key=sk-ant-" in history and "not_allowed" in history
    assert REAL_KEY not in history and "my-own-token" not in history
    assert [row.split()[0] for row in refusals(developer.summary)] == ["other.test"]


def test_its_telemetry_is_refused_and_audited(developer, seen):
    developer.run("postern run --audit ../audit.jsonl -- claude -p Hello")
    lines = map(json.loads, (developer.home / "audit.jsonl").read_text().splitlines())
    assert {it["decision"] for it in lines if "event_logging" in it.get("path", "")} == {"deny"}
    assert {it.path for it in seen["api.anthropic.com"] if it.body} == {"/v1/messages"}
    assert refusals(developer.summary) == []


def test_web_fetch_reads_an_allowed_host(world, developer, model, seen):
    page = Response(b"The page says 42.", headers={"content-type": "text/plain"})
    world.serve("docs.test", files({"/page": page}))
    model.calls = [
        ToolCall("ToolSearch", {"query": "select:WebFetch"}),
        ToolCall("WebFetch", {"url": "https://docs.test/page", "prompt": "Read it."}),
    ]
    developer.run(
        "postern run --allow docs.test --budget 5 -- claude --allowedTools WebFetch -p Hi"
    )
    assert "The page says 42." in model.history()
    assert "domain=docs.test" in [request.query for request in seen["api.anthropic.com"]]
    assert refusals(developer.summary) == []


def test_managed_settings_and_policy_limits_get_through(world, developer, model):
    settings = {"permissions": {"deny": ["Write"]}}
    managed = {
        "/api/claude_code/settings": {"uuid": "1", "checksum": "1", "settings": settings},
        "/api/claude_code/policy_limits": {"restrictions": {}},
    }
    seen = world.serve("api.anthropic.com", first_of(Anthropic(model), files(managed)))
    developer.run(f"{RUN} -p Hello")
    for path in managed:
        assert {it.headers["x-api-key"] for it in seen if it.path == path} == {REAL_KEY}
    tools = [tool["name"] for tool in model.requests[-1]["tools"]]
    assert "Read" in tools and "Write" not in tools


@pytest.mark.parametrize("flag", ["--reveal", "--env"])
def test_on_a_subscription_it_keeps_its_login_and_postern_reads_nothing(developer, seen, flag):
    token = "sk-ant-oat01-of-the-user"
    if flag == "--env":
        developer.env["CLAUDE_CODE_OAUTH_TOKEN"] = token
    else:
        login = {"accessToken": token, "expiresAt": 4 * 10**12, "scopes": ["user:inference"]}
        (file := developer.home / ".claude/.credentials.json").parent.mkdir()
        file.write_text(json.dumps({"claudeAiOauth": login}))
    manual = (SUITE / "../../docs/agents.md").read_text().replace("\\\n", "")
    line = re.search(rf"^postern run .*{flag} .*--tunnel .*-- claude$", manual, re.MULTILINE)[0]
    assert "All done." in developer.run(f"{line} -p Hello".replace("run", "run --audit ~/audit", 1))
    assert model_calls(seen)[-1].headers["authorization"] == f"Bearer {token}"
    lines = map(json.loads, (developer.home / "audit").read_text().splitlines())
    kinds = {it["kind"] for it in lines if it.get("host") == "api.anthropic.com"}
    assert kinds - {"dns"} == {"tunnel"}


def test_it_stops_at_the_cap_without_retrying(developer, seen):
    output = developer.run("postern run --budget 0.0001 -- claude -p Hello", succeeds=False)
    assert "402 the session has $0.0001 left" in output
    assert model_calls(seen) == []
    assert refusals(developer.summary) == ["api.anthropic.com 1× a larger --budget"]


def test_it_starts_for_the_first_time_under_the_config_of_postern_init(developer, terminal, seen):
    developer.run("postern init")
    # The suite's own server has the usual ports.
    with (developer.home / "project/postern.toml").open("a") as config:
        config.write('[listen]\ntransparent = "off"\ndns = "off"\nmetrics = "off"\n')
        config.write('proxy = "127.0.0.1:3129"\nadmin = "127.0.0.1:15100"\n')
    terminal.start(
        "postern serve 2>serve.log & until [ -e state/listeners.json ]; do sleep 0.1; done;"
        'eval "$(postern session create --ca-bundle $PWD/state/ca.crt)"; claude'
    )
    start_for_the_first_time(terminal)
    terminal.answer("Claude Code v", "Hello", "Enter")
    terminal.answer("All done.")
    assert model_calls(seen)[-1].headers["x-api-key"] == REAL_KEY
    assert '"/v1/oauth/hello"' in (developer.home / "project/audit.jsonl").read_text()


def test_it_reads_a_pdf_on_five_dollars(developer, model):
    (developer.home / "project/paper.pdf").write_bytes(pdf(140_000))
    model.calls = [ToolCall("Read", {"file_path": "paper.pdf"})]
    assert "All done." in developer.run(f"{RUN} -p Hello")
    last = json.dumps(model.requests[-1])
    assert '"application/pdf"' in last and len(last) > 140_000
    assert refusals(developer.summary) == []


def pdf(size):
    """One empty page, and random bytes that nothing refers to."""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] >>",
        b"<< /Length %d >>\nstream\n%s\nendstream" % (size, random.Random(0).randbytes(size)),
    ]
    body, index = b"%PDF-1.4\n", b"xref\n0 5\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    return (
        body + index + b"trailer\n<< /Size 5 /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % len(body)
    )


def test_three_at_once_on_five_dollars_overlap_at_the_provider(developer, model):
    waiting, most = [], []

    async def until_all_have_come(body):
        waiting.append(body)
        most.append(len(waiting))
        for _ in range(300):
            if max(most) < 3:
                await asyncio.sleep(0.1)
        waiting.remove(body)

    model.wait = until_all_have_come
    script = "for n in 1 2 3; do claude -p Task$n & done; wait"
    output = developer.run(f"postern run --agent claude --budget 5 -- sh -c '{script}'")
    assert output.count("All done.") == 3
    assert max(most) == 3
