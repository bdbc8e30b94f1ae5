"""Codex on a ChatGPT plan, through a login of Postern's own."""

import json
import time

import pytest
from agents.support import PROBED, refusals, spent
from agents.test_codex import EXEC, SEARCH, SHELL

from origins.providers.chatgpt import EMAIL, USER_CODE, Accounts, ChatGPT
from world import REAL_KEY, SUITE

RUN = f"postern run --budget 5 -- {EXEC}"
RESPONSES = "/backend-api/codex/responses"
# The user's own login, with the key that Codex obtains beside it.
OWN_LOGIN = {
    "auth_mode": "chatgpt",
    "OPENAI_API_KEY": "sk-of-the-host",
    "tokens": {"access_token": "access-of-the-host", "refresh_token": "refresh-of-the-host"},
}
CALL = """
key=$(sed 's/.*"access_token":"\\([^"]*\\)".*/\\1/' ~/.codex/auth.json)
workspace=$(sed 's/.*"account_id":"\\([^"]*\\)".*/\\1/' ~/.codex/auth.json)
call() {
    path=$1; shift
    curl -sS "https://chatgpt.com/backend-api/$path" --path-as-is "$@" \\
        -H "authorization: Bearer $key" -H "chatgpt-account-id: $workspace"
}
"""


@pytest.fixture
def accounts(world, seen):
    seen["auth.openai.com"] = world.serve("auth.openai.com", accounts := Accounts())
    return accounts


@pytest.fixture(autouse=True)
def chatgpt(world, developer, model, accounts, seen):
    """Afterwards, no token is in the home folder, which holds the store and the sandbox's home."""
    developer.env["BROWSER"] = str(SUITE / "logins/browser.py")
    (own := developer.home / ".codex/auth.json").parent.mkdir()
    own.write_text(json.dumps(OWN_LOGIN))
    seen["chatgpt.com"] = world.serve("chatgpt.com", chatgpt := ChatGPT(model, accounts))
    yield chatgpt
    assert json.loads(own.read_text()) == OWN_LOGIN
    shown = developer.summary + developer.run("postern login; postern events --json")
    files = [it.read_bytes() for it in developer.home.rglob("*") if it.is_file() and it != own]
    everything = b"".join([*files, shown.encode(), model.history().encode()])
    assert b"SQLite" in everything
    canaries = [*(token[-40:] for token in accounts.issued), EMAIL, "of-the-host"]
    assert not [it for it in canaries if it.encode() in everything]


def inside(developer, script, flags=""):
    (developer.home / "project/script").write_text(CALL + script)
    return developer.run(f"postern run --agent codex {flags} -- sh script")


def audited(developer, path):
    lines = map(json.loads, (developer.home / "audit").read_text().splitlines())
    return [line for line in lines if line.get("path") == path]


def ledger(developer):
    return [json.loads(line) for line in developer.run("postern ledger").splitlines()]


def test_without_a_login_it_says_what_to_do(developer):
    assert "`postern login --runs chatgpt`" in developer.run(RUN, succeeds=False)
    developer.run("postern login --runs chatgpt")
    assert "All done." in developer.run(RUN)
    developer.run("postern logout chatgpt")
    assert "`postern login --runs chatgpt`" in developer.run(RUN, succeeds=False)


@pytest.mark.parametrize("has_sockets", [True, False])
def test_a_turn_is_metered(developer, model, chatgpt, seen, has_sockets):
    model.calls, chatgpt.has_sockets = [SHELL], has_sockets
    assert developer.run("postern login chatgpt") == "logged in to chatgpt as default\n"
    assert "All done." in developer.run(f"postern run --budget 5 --audit ~/audit -- {EXEC}")
    assert PROBED in model.history()
    assert refusals(developer.summary) == []
    assert spent(developer.summary) > 0
    assert "200 out" in developer.summary
    assert {entry["estimated"] for entry in ledger(developer)} == {False}
    posts = [it for it in seen["chatgpt.com"] if (it.method, it.path) == ("POST", RESPONSES)]
    assert len(posts) == (0 if has_sockets else 2)
    if posts:
        sent = [it for it in audited(developer, RESPONSES) if it["method"] == "POST"]
        assert 0 < sent[0]["bytes_sent"] < len(posts[0].body) / 2, "Codex no longer compresses"


def test_a_turn_in_a_terminal_after_a_device_code(developer, terminal, model):
    developer.run(f"""
        postern login chatgpt --device 2>~/prompt &
        until $BROWSER https://auth.openai.com/codex/device?user_code={USER_CODE} 2>/dev/null; do
            kill -0 $!; sleep 0.3
        done
        wait $!
    """)
    prompt = (developer.home / "prompt").read_text()
    assert f"https://auth.openai.com/codex/device and enter {USER_CODE}" in prompt
    model.calls = [SHELL]
    terminal.start("postern run --budget 5 -- codex")
    terminal.answer("for agents", "Hello", "Enter")
    terminal.answer("All done.", "/quit", "Enter")
    terminal.answer("postern: Spent")
    assert PROBED in model.history()
    assert refusals(terminal.screen()) == []


def test_a_user_who_keeps_their_own_login_in_a_keyring_needs_no_change(developer):
    (developer.home / ".codex/config.toml").write_text('cli_auth_credentials_store = "keyring"')
    developer.run("postern login chatgpt")
    assert "All done." in developer.run(RUN)


def test_only_a_key_that_is_meant_for_codex_goes_before_the_plan(developer, seen):
    developer.run("postern login chatgpt")
    for line, has_key in [
        (f"OPENAI_API_KEY={REAL_KEY} postern run", False),
        (f"CODEX_API_KEY={REAL_KEY} postern run", True),
        (f"OPENAI_API_KEY={REAL_KEY} postern run --service openai", True),
        (f"KEY={REAL_KEY} postern run --secret openai=env:KEY", True),
    ]:
        login = json.loads(developer.run(f"{line} --agent codex -- cat ~/.codex/auth.json"))
        assert (login["auth_mode"] == "apikey") == has_key, line


def test_it_compacts_and_searches(developer, model):
    developer.run("postern login chatgpt")
    model.calls, model.usage = [SEARCH], (30_000, 100)

    async def shrink(body):
        if "compaction_trigger" in str(body["input"]):
            model.calls, model.usage = [], (1000, 100)

    model.wait = shrink
    run = "postern run --budget 5 --provider-tool web_search"
    assert "All done." in developer.run(f"{run} -- {EXEC} -c model_auto_compact_token_limit=20000")
    assert "Results for postern" in model.history()
    assert "compaction" in [item["type"] for item in model.requests[-1]["input"]]
    assert refusals(developer.summary) == []


@pytest.mark.parametrize("has_sockets", [True, False])
def test_it_stops_below_the_cap(developer, model, chatgpt, has_sockets):
    developer.run("postern login chatgpt")
    model.calls, model.usage, chatgpt.has_sockets = [SHELL] * 9, (1000, 30_000), has_sockets
    developer.run(f"{RUN} || test $? = 123")
    assert 2 < spent(developer.summary) <= 5
    assert len(model.requests) < 5


def test_the_account_is_out_of_reach(developer, seen):
    developer.run("postern login chatgpt")
    paths = (
        "conversations me wham/usage wham/tasks/list codex/../conversations codex/models/../../me"
    )
    script = f"for path in {paths}; do call $path -o /dev/null -w '%{{http_code}} '; done"
    for flags in ["", "--allow chatgpt.com", "--observe"]:
        assert set(inside(developer, script, flags).split()) <= {"400", "403"}
    assert seen["chatgpt.com"] == []
    everything = (
        "call codex/models >models; env >env; cat /proc/[0-9]*/environ >environ; cat models"
    )
    assert set(json.loads(inside(developer, everything))["for"]) == {"*"}


def test_a_logout_inside_leaves_the_login_alone(developer, seen):
    developer.run("postern login chatgpt")
    seen["auth.openai.com"].clear()
    assert inside(developer, "codex logout; test -e ~/.codex/auth.json || echo gone") == "gone\n"
    assert seen["auth.openai.com"] == []
    assert "All done." in developer.run(RUN)


def test_a_rejected_token_starts_no_storm(developer, accounts, chatgpt, model, seen):
    developer.run("postern login chatgpt")
    seen["auth.openai.com"].clear()
    model.calls, chatgpt.has_sockets = [SHELL], False

    async def revoke(_):
        accounts.access.clear()

    model.wait = revoke
    developer.run(f"postern run --audit ~/audit -- {EXEC}", succeeds=False)
    assert seen["auth.openai.com"] == []
    assert "Failed to refresh token: 403" in developer.summary
    assert 0 < len(audited(developer, "/oauth/token")) <= 6
    assert len(audited(developer, RESPONSES)) <= 14


def test_postern_refreshes_the_login_until_it_is_revoked(developer, accounts):
    accounts.lifetime = 4
    developer.run("postern login chatgpt")
    assert "All done." in inside(developer, f"sleep 5; {EXEC}")
    assert accounts.refreshes > 1
    accounts.refresh.clear()
    time.sleep(2)
    output = developer.run(f"OPENAI_API_KEY={REAL_KEY} {RUN}", succeeds=False)
    assert "`chatgpt` needs a login" in output
    assert "revoked" in developer.run("postern login")


def test_an_organizations_requirements_reach_it(developer, accounts, chatgpt):
    accounts.plan, chatgpt.requirements = "enterprise", 'allowed_sandbox_modes = ["read-only"]'
    developer.run("postern login chatgpt")
    developer.run(f"{RUN} --sandbox workspace-write || true")
    assert "Company" in developer.summary, developer.summary
