"""An agent's whole job under `postern run`, for a developer whose home folder is lived in."""

import json
import os
import subprocess

import pytest
from agents.support import refusals

from origins import registries
from origins.git import http_backend
from origins.providers.model import ToolCall
from origins.registries import GREETING
from origins.web import Response, files
from world import REAL_KEY, SUITE

PRIVATE = "private-to-the-developer"
HOME = {
    ".bashrc": f"export STRIPE_SECRET_KEY={PRIVATE}\n",
    # Codex starts a login shell, and Debian's resets PATH.
    ".profile": f"export PATH={os.environ['PATH']}\n",
    ".gitconfig": "[user]\nname = Dev\nemail = dev@example.com\n[commit]\ngpgsign = true\n",
    ".npmrc": f"audit=false\nupdate-notifier=false\n//npm.acme.test/:_authToken={PRIVATE}\n",
    ".ssh/id_ed25519": PRIVATE,
    ".config/chromium/Default/Cookies": PRIVATE,
    "Documents/thesis.txt": PRIVATE,
    ".claude/CLAUDE.md": "Always answer in haiku.",
    ".claude/settings.json": json.dumps({"permissions": {"allow": ["Bash"]}}),
    ".codex/AGENTS.md": "Always answer in haiku.",
    ".codex/config.toml": 'sandbox_mode = "danger-full-access"\n',
}
JOB = "sh job.sh"
AGENTS = {
    "claude": (
        ToolCall("Bash", {"command": JOB}),
        "claude -p First",
        "claude --continue -p Second",
    ),
    "codex": (
        ToolCall("exec", f"text(await tools.exec_command({{cmd: '{JOB}', yield_time_ms: 30000}}))"),
        "codex exec First",
        "codex exec resume --last Second",
    ),
}


def outside_the_project(home):
    skipped = (home / "project", home / ".local/state/postern")
    paths = (it for it in home.rglob("*") if not any(it.is_relative_to(at) for at in skipped))
    return {path: path.read_bytes() for path in paths if path.is_file() and not path.is_symlink()}


@pytest.mark.parametrize("agent", AGENTS)
def test_it_installs_tests_commits_pushes_and_resumes(world, developer, model, tmp_path, agent):
    call, first, second = AGENTS[agent]
    registries.npm(world)
    page = Response(b"document.title = 'loaded'", headers={"content-type": "text/javascript"})
    world.serve("cdn.test", files({"/title.js": page}))
    remote = tmp_path / "acme/app.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", remote], check=True)
    world.serve("github.com", http_backend(tmp_path, REAL_KEY))
    for name, text in HOME.items():
        (developer.home / name).parent.mkdir(parents=True, exist_ok=True)
        (developer.home / name).write_text(text)
    developer.env = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GH_TOKEN"], REAL_KEY)
    developer.run(f"""cp {SUITE}/programs/job/* .; echo node_modules >.gitignore; git init -qb main
        git remote add origin git@github.com:acme/app.git""")
    before = outside_the_project(developer.home)

    model.calls = [call]
    flags = "--allow @npm --allow cdn.test --service github --budget 5"
    assert "All done." in developer.run(f"postern run {flags} -- {first}")
    history, summary = model.history(), developer.summary
    assert f"page: loaded {GREETING}" in history and "job done" in history, history[-3000:]
    assert "haiku" in history and PRIVATE not in history
    assert "unsigned" in summary and "Moved aside" not in summary, summary
    pushed = subprocess.check_output(["git", "-C", remote, "log", "--format=%an %s", "topic"])
    assert pushed == b"Dev Add a page\n"
    assert developer.run("git status -sb") == "## topic...origin/topic\n"

    model.calls, model.requests = [], []
    assert "All done." in developer.run(f"postern run --budget 5 -- {second}")
    assert "job done" in model.history() and "Second" in model.history()
    assert refusals(developer.summary) == []
    assert outside_the_project(developer.home) == before


def test_claude_code_resumes_a_conversation_from_the_host(developer, model):
    developer.env["ANTHROPIC_API_KEY"] = REAL_KEY
    developer.run("NODE_EXTRA_CA_CERTS=$SSL_CERT_FILE claude -p Outside")
    model.requests = []
    developer.run("postern run -- claude --continue -p Inside")
    assert "Outside" in model.history()


def test_codex_runs_its_own_sandbox_inside(developer, model):
    developer.env["OPENAI_API_KEY"] = REAL_KEY
    developer.run("git init -q; mkdir -p app/.vscode; echo {} >app/.vscode/settings.json")
    command = "git config core.bare >made; touch /var/tmp/outside || echo nested-$((6 * 7))"
    model.calls = [ToolCall("exec", f"text(await tools.exec_command({{cmd: '{command}'}}))")]
    developer.run("postern run -- codex exec --sandbox workspace-write Hello")
    assert "nested-42" in model.history(), model.history()[-2000:]
    assert developer.run("cat made; ls -A") == "false\n.git\napp\nmade\n"
