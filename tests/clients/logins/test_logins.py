"""`postern login` against oidc-provider and the MCP SDK's server, with real clients."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from world import REAL_KEY, WEB_ADDRESS, Developer, Sandbox, eventually, listening

HERE = Path(__file__).parent
PROVIDER = "https://id.logins.test:8444"
ME = f'curl -sS {PROVIDER}/me -H "Authorization: Bearer $IDENTITY_TOKEN"'
ALICE = '{"sub":"alice"}'
# Of an access token, in seconds.
LIFETIME = 8


@contextmanager
def serving(world, folder, port, program, *arguments):
    """Gives a function that lists the responses of the server's token endpoint."""
    names = [f"{name}.logins.test" for name in ("id", "exchanged", "mcp")]
    world.root_ca.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    modules = Path(shutil.which("node")).parents[1] / "node_modules"
    command = [*program, WEB_ADDRESS, folder / "pem", *arguments]
    env = os.environ | {"NODE_PATH": str(modules)}

    def responses():
        lines = (folder / "log").read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, env=env) as it:
        try:
            eventually(lambda: listening(WEB_ADDRESS, port) or it.poll() is not None)
            yield responses
        finally:
            it.kill()


@pytest.fixture
def provider(world, tmp_path):
    with serving(world, tmp_path, 8444, ["node", HERE / "provider.cjs"], REAL_KEY) as responses:
        yield responses


@pytest.fixture
def notes(world, tmp_path):
    with serving(world, tmp_path, 8445, [sys.executable, HERE / "notes_server.py"]) as responses:
        yield responses


@pytest.fixture
def user(world, tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    (home / ".config/postern").mkdir(parents=True)
    shutil.copy(HERE / "postern.toml", home / ".config/postern")
    return Developer(world, home, {"BROWSER": str(HERE / "browser.py")})


@pytest.fixture
def new_session(world, tmp_path_factory):
    def make(**settings):
        home = tmp_path_factory.mktemp("home")
        return Sandbox(world, "connect", home, profile="logins", settings=settings)

    return make


def assert_hidden(responses, folder, *texts):
    kinds = ("access_token", "refresh_token")
    tokens = [response[kind] for response in responses for kind in kinds if kind in response]
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert tokens
    assert any(content.startswith(b"SQLite") for content in files)
    everything = b"".join([*files, *(text.encode() for text in texts)])
    assert not [token for token in tokens if token.encode() in everything]


def refreshes(responses):
    return [it for it in responses if it["grant"] == "refresh_token"]


def test_runs_side_by_side_share_a_login_until_it_is_revoked(user, provider):
    run = f"postern run --service identity -- sh -c 'env >&2; {ME}'"
    assert "postern login --runs identity" in user.run(run, succeeds=False)
    assert user.run("postern login identity") == "logged in to identity as default\n"
    time.sleep(LIFETIME)
    side_by_side = "".join(f"(mkdir {name}; cd {name}; {run}) &\n" for name in "abc") + "wait"
    assert user.run(side_by_side) == ALICE * 3
    assert refreshes(provider())
    assert not [it for it in provider() if "error" in it]
    assert_hidden(provider(), user.home, user.summary)

    last = provider()[-1]
    form = f"-d client_id={last['client']} -d token={last['refresh_token']}"
    user.run(f'curl -fsS --cacert "$SSL_CERT_FILE" {form} {PROVIDER}/token/revocation')
    time.sleep(LIFETIME / 2)
    assert "needs a login" in user.run(run, succeeds=False)
    assert "revoked" in user.run("postern login")
    assert '"login.lost"' in user.run("postern events --json")
    user.run("postern logout identity")
    assert "identity" not in user.run("postern login")


def test_a_server_takes_a_device_code_and_exchanges_a_users_token(
    world, user, provider, new_session
):
    assert "login_required" in (sandbox := new_session()).run(ME)
    user.run(f"""
        postern login identity --device --config {world.folder}/postern.toml 2>prompt &
        until grep -q enter prompt; do kill -0 $!; sleep 0.1; done
        $BROWSER "$(sed 's/.*open \\(.*\\) and enter /\\1?user_code=/' prompt)"
        wait $!
    """)
    assert sandbox.run(ME) == ALICE
    eventually(lambda: len(refreshes(provider())) > 1)
    assert sandbox.run(ME) == ALICE
    assert all("access_token" in it for it in refreshes(provider()))

    exchanged = ME.replace("//id.", "//exchanged.").replace("IDENTITY", "EXCHANGED")
    assert "no_credential" in sandbox.run(exchanged)
    assert "login_required" in new_session(secrets={"user": "wrong"}).run(exchanged)
    acting = new_session(secrets={"user": refreshes(provider())[-1]["access_token"]})
    assert acting.run(exchanged) == ALICE
    shown = [str(world.admin("GET", f"/v1/{path}")) for path in ("events", "logins", "sessions")]
    assert_hidden(provider(), world.folder, acting.run("env"), user.summary, *shown)
    acting.end()
    world.cli("logout", "identity")


def test_an_mcp_servers_url_is_all_that_its_login_needs(world, user, notes, new_session):
    user.run(f"postern login notes --config {world.folder}/postern.toml")
    sandbox, search = new_session(), f"python {HERE}/notes_client.py"
    assert sandbox.run(search) == "found milk\n"
    eventually(lambda: len(refreshes(notes())) > 2)
    assert sandbox.run(search) == "found milk\n"
    assert_hidden(notes(), world.folder, sandbox.run("env"), user.summary)
    world.cli("logout", "notes")
