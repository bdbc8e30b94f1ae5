"""Users' programs: the manual's, a TypeScript test suite, and some that must not type-check."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from origins.web import Response
from support import COST_OF_A_CALL, INSTALLED, WEBHOOK_SECRET, blocks, environment, operation_ids
from world import WEB_ADDRESS

HERE = Path(__file__).parent


def run(command, folder, env=None):
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(language):
    """The manual's first program in that language, which reads the ledger and ends."""
    return blocks(language)[0]


@pytest.fixture
def env(stand_ins, node, ledger):
    return environment(stand_ins, POSTERN_ADMIN_URL=node.url, POSTERN_ADMIN_TOKEN=node.token)


@pytest.fixture(scope="module")
def project():
    """Compiles with `strict`, and checks the package's own declarations too."""
    project = INSTALLED / "typescript"
    for folder in ["src", "out"]:
        shutil.rmtree(project / folder, ignore_errors=True)
    shutil.copytree(HERE / "typescript/src", project / "src")
    shutil.copy(HERE / "typescript/tsconfig.json", project)
    (project / "src/manual.ts").write_text(example("ts"))
    run(["node", "node_modules/typescript/bin/tsc"], project)
    return project


def test_python_programs_are_type_checked(tmp_path):
    shutil.copy(HERE / "typed.py", tmp_path)
    (tmp_path / "manual.py").write_text(example("python"))
    options = ["--python-executable", INSTALLED / "python/bin/python"]
    options += ["--cache-dir", INSTALLED / "mypy-cache"]
    run([sys.executable, "-m", "mypy", "--strict", *options, "."], tmp_path, env={})


def test_the_manuals_python_runs(env, tmp_path):
    check_manual_output(run(["python3", "-c", example("python")], tmp_path, env))


def test_the_manuals_typescript_runs(env, project):
    check_manual_output(run(["node", "out/manual.js"], project, env))


def check_manual_output(output):
    assert "HTTPS_PROXY" in output
    assert output.count(COST_OF_A_CALL) == 5


def test_the_typescript_client(stand_ins, env, project, relay, delivery):
    def control(request):
        if request.method == "PUT":
            relay.set(request.body.decode() or None)
        return Response(relay.sent)

    stand_ins.serve(WEB_ADDRESS, control)
    stand_ins.serve("other.test", lambda _: Response(b"<html>", 502))
    given = {
        "relay": relay.url,
        "control": f"http://{WEB_ADDRESS}",
        "operations": operation_ids(),
        "cost": COST_OF_A_CALL,
        "secret": WEBHOOK_SECRET,
        "body": delivery[0].decode(),
        "headers": delivery[1],
    }
    command = ["node", "--test-reporter=tap", "out/client.test.js"]
    report = run(command, project, env | {"GIVEN": json.dumps(given)})
    assert re.search(r"^# pass [1-9]", report, re.MULTILINE), report
