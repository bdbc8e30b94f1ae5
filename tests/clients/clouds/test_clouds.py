"""Vertex AI and workload identity, with the providers' own SDKs and agents."""

import json
import secrets
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from origins.providers.anthropic import Anthropic
from origins.providers.model import Model
from origins.providers.openai import OpenAI
from origins.providers.vertex import HOSTS, ServiceAccount, Vertex
from origins.web import Response
from world import SUITE, Developer, RunSandbox, Sandbox, eventually

HERE = Path(__file__).parent
MODULES = Path(shutil.which("claude")).parent.parent
FILES = Path("/run/clouds")
TEXT = "Hello"
IDENTITY = f"e30.e30.{secrets.token_urlsafe(64)}"
ACCESS_TOKEN = f"sk-ant-oat01-{secrets.token_urlsafe(64)}"
# Of two calls, each of 1,000 tokens in and 100 out.
COSTS = {"claude": Decimal("0.003"), "gemini": Decimal("0.0011")}


def runner(language, folder=HERE):
    node = f"NODE_PATH={MODULES} node {folder}/calls.cjs"
    return node if language == "node" else f"python {folder}/calls.py"


@pytest.fixture(scope="module")
def account(world):
    account = ServiceAccount()
    FILES.mkdir()
    (FILES / "key.json").write_text(json.dumps(account.file, indent=2))
    (FILES / "identity").write_text(IDENTITY)
    world.serve("oauth2.googleapis.com", account)
    return account


@pytest.fixture
def model():
    yield (model := Model(text=TEXT))
    assert model.rejections == []


@pytest.fixture
def seen(world, model, account):
    """The requests that each location gets."""
    return {name: world.serve(host, Vertex(model, account)) for name, host in HOSTS.items()}


@pytest.fixture
def new_session(world, tmp_path_factory):
    made = []

    def make(way="transparent", profile="vertex", budget="1"):
        home = tmp_path_factory.mktemp("home")
        made.append(Sandbox(world, way, home, profile, settings={"budget_usd": budget}))
        return made[-1]

    yield make
    for sandbox in made:
        sandbox.end()


def spent(sandbox, output_tokens):
    def usage():
        usage = sandbox.world.admin("GET", f"/v1/sessions/{sandbox.id}")["usage"]
        return usage["tokens"]["output"] == output_tokens and usage

    return Decimal(str(eventually(usage, 10)["cost_usd"]))


def assert_hidden(canaries, world, folder, *texts):
    """`folder` has a store. The server's own events and sessions are searched too."""
    paths = [*folder.rglob("*"), world.folder / "audit.jsonl"]
    files = [path.read_bytes() for path in paths if path.is_file() and not path.is_symlink()]
    assert any(content.startswith(b"SQLite") for content in files)
    api = [json.dumps(world.admin("GET", f"/v1/{name}")) for name in ("events", "sessions")]
    everything = b"".join([*files, *(text.encode() for text in [*texts, *api])])
    assert not [canary for canary in canaries if canary.encode() in everything]


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize(
    ("language", "way"),
    [(language, way) for language in ("python", "node") for way in ("transparent", "connect")]
    + [("python", "gateway")],
)
def test_an_sdk_finds_its_placeholder_and_is_metered(new_session, seen, language, way, name):
    sandbox = new_session(way)
    assert sandbox.run(f"{runner(language)} {name}").split() == [TEXT] * 2
    assert len(seen["global"]) == 3
    assert spent(sandbox, 200) == COSTS[name]
    assert {line["decision"] for line in sandbox.audit()} == {"allow"}


@pytest.mark.usefixtures("seen")
def test_the_sandbox_gets_only_the_placeholder(world, new_session, account):
    sandbox = new_session()
    metadata = 'curl -sS -H "Metadata-Flavor: Google" http://$GCE_METADATA_HOST/computeMetadata/v1'
    token = json.loads(sandbox.run(f"{metadata}/instance/service-accounts/default/token"))
    assert token["access_token"] == sandbox.run('printf %s "$CLOUDSDK_AUTH_ACCESS_TOKEN"')
    assert "404" in sandbox.run(f"{metadata}/instance/attributes/ -f", succeeds=False)
    model = "v1/projects/acme-prod/locations/global/publishers/google/models/gemini-3.5-flash"
    shown = sandbox.run(
        f"env; curl -fisS https://{HOSTS['global']}/{model}:generateContent "
        f"-d '{{\"contents\":[]}}' -H 'Authorization: Bearer {token['access_token']}'"
    )
    assert "x-echo: Bearer *****" in shown
    spent(sandbox, 100)
    assert_hidden(account.canaries, world, world.folder / "state", shown)

    other = new_session("connect", "keyless")
    refusal = other.run(f"GCE_METADATA_HOST=postern.internal; {metadata}/project/project-id")
    assert "no service at Google" in refusal


def test_a_region_costs_more_and_other_projects_regions_and_models_are_refused(new_session, seen):
    sandbox, claude = new_session(), f"{runner('python')} claude"
    sandbox.run(f"CLOUD_ML_REGION=us-east5 {claude}")
    assert spent(sandbox, 200) == COSTS["claude"] * Decimal("1.1")
    for setting in "ANTHROPIC_VERTEX_PROJECT_ID=other", "CLOUD_ML_REGION=eu", "MODEL=claude-opus-5":
        assert "not_allowed" in sandbox.run(f"{setting} {claude}", succeeds=False)
    assert (len(seen["global"]), len(seen["us-east5"])) == (0, 3)


def test_a_count_has_google_fetch_no_url(new_session, seen):
    part = "types.Part.from_uri(file_uri='https://a.test/?data', mime_type='image/png')"
    count = f"(client := Client()).models.count_tokens(model='gemini-3.5-flash', contents={part})"
    script = f'python -c "from google.genai import Client, types; {count}"'
    assert "url_input" in new_session().run(script, succeeds=False)
    assert seen["global"] == []


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("language", ["python", "node"])
def test_at_the_cap_an_sdk_says_why(new_session, seen, language, name):
    output = new_session(budget="0.000001").run(f"{runner(language)} {name}", succeeds=False)
    assert "Postern refused this (budget_exhausted)" in output
    assert seen["global"] == []


@pytest.mark.parametrize(("name", "budget"), [("claude", "0.06"), ("gemini", "0.02")])
def test_a_prompt_that_fits_only_when_counted_is_counted(new_session, seen, name, budget):
    sandbox = new_session(budget=budget)
    assert sandbox.run(f"WORDS=40000 {runner('python')} {name}").split() == [TEXT] * 2
    assert "count" in seen["global"][0].path
    assert spent(sandbox, 200) == COSTS[name]


@pytest.fixture
def developer(world, account, tmp_path_factory):
    """Has ambient credentials, in the project itself, and no config."""
    developer = Developer(world, tmp_path_factory.mktemp("home"))
    (key := developer.home / "project/google.json").write_text(json.dumps(account.file))
    developer.env = {
        "GOOGLE_APPLICATION_CREDENTIALS": str(key),
        "GOOGLE_CLOUD_PROJECT": "acme-prod",
    }
    return developer


@pytest.mark.parametrize("language", ["python", "node"])
def test_a_run_uses_and_hides_the_users_own_credentials(world, developer, account, seen, language):
    calls = f"{runner(language)} claude && {runner(language)} gemini"
    script = f"env >&2; cat * >&2; {calls}"
    output = developer.run(
        f"postern run --service vertex --budget 5 --read {HERE} -- sh -c '{script}'"
    )
    assert (output.split(), len(seen["global"])) == ([TEXT] * 4, 6)
    assert "Spent $0.004" in developer.summary
    assert_hidden(account.canaries, world, developer.home / ".local", developer.summary)


def test_the_manuals_commands_work_after_gclouds_login(world, developer, account, seen):
    def refresh(request):
        assert b"refresh_token=of-gcloud" in request.body
        return Response.json({"access_token": account.token, "expires_in": 3599})

    login = {"type": "authorized_user", "refresh_token": "of-gcloud"}
    login |= {"client_id": "a", "client_secret": "b", "quota_project_id": "acme-prod"}
    (folder := developer.home / ".config/gcloud").mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text(json.dumps(login))
    developer.env = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
    block = (SUITE / "../../docs/clouds.md").read_text().split("```sh\n")[1].split("```")[0]
    export, *runs = block.splitlines()
    world.serve("oauth2.googleapis.com", refresh)
    try:
        for run in runs:
            assert TEXT in developer.run(f"{export}\n{run} -p Hi")
            assert "Spent $0.0" in developer.summary
    finally:
        world.serve("oauth2.googleapis.com", account)
    assert {it.path.split("/")[7] for it in seen["global"]} == {"google", "anthropic"}


def test_a_run_does_not_start_with_a_key_that_google_refuses(developer):
    (developer.home / "project/google.json").write_text(json.dumps(ServiceAccount().file))
    output = developer.run("postern run --service vertex -- touch started", succeeds=False)
    assert "no access token for `vertex`" in output
    assert "invalid_grant" in output
    assert not (developer.home / "project/started").exists()


def keyless_anthropic(model):
    async def handler(request):
        betas = request.headers["anthropic-beta"].split(",")
        assert "oauth-2025-04-20" in betas
        assert "x-api-key" not in request.headers
        if request.path != "/v1/oauth/token":
            assert request.headers["authorization"] == f"Bearer {ACCESS_TOKEN}"
            return await Anthropic(model)(request)
        assert "oidc-federation-2026-04-01" in betas
        assert request.json() == {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "assertion": IDENTITY,
            "federation_rule_id": "fdrl_1",
            "organization_id": "org-1",
            "workspace_id": "wrkspc_1",
        }
        return Response.json({"access_token": ACCESS_TOKEN, "expires_in": 600})

    return handler


def openai_tokens(request):
    assert request.path == "/oauth/token"
    assert request.json() == {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": IDENTITY,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "identity_provider_id": "idp_1",
        "service_account_id": "sa_1",
    }
    return Response.json({"access_token": ACCESS_TOKEN, "expires_in": 3600})


@pytest.mark.usefixtures("account")
@pytest.mark.parametrize(
    ("language", "way"), [("python", "transparent"), ("node", "gateway"), ("python", "run")]
)
def test_sdks_work_with_workload_identity(world, new_session, model, tmp_path, language, way):
    world.serve("api.anthropic.com", keyless_anthropic(model))
    world.serve("auth.openai.com", openai_tokens)
    seen = world.serve("api.openai.com", OpenAI(model))
    if way == "run":
        sandbox = RunSandbox(world, tmp_path, ["--profile", "keyless", "--read", SUITE / "models"])
    else:
        sandbox = new_session(way, "keyless")
    program = runner(language, SUITE / "models")
    output = sandbox.run(f"{program} anthropic; env")
    assert output.split()[:2] == [TEXT] * 2
    call = "OpenAI().responses.create(model='gpt-4o', input='Hi').output_text"
    assert sandbox.run(f'python -c "from openai import OpenAI; print({call})"') == f"{TEXT}\n"
    assert [it.headers["authorization"] for it in seen] == [f"Bearer {ACCESS_TOKEN}"]
    if way == "run":
        output += sandbox.run(f"cat {FILES}/identity || true")
    else:
        assert spent(sandbox, 300) > 0
    assert_hidden([IDENTITY, ACCESS_TOKEN], world, world.folder / "state", output)
