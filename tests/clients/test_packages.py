"""Package managers and git, with their default addresses and the built-in lists."""

import os
import subprocess

import pytest

from origins import registries
from origins.git import http_backend
from origins.registries import GREETING
from world import REAL_KEY


@pytest.mark.parametrize("pip", ["pip", "uv --no-config pip"], ids=["pip", "uv"])
def test_pypi(world, any_sandbox, pip):
    registries.pypi(world)
    script = f"PIP_CONFIG_FILE=/dev/null {pip} install -q --target lib greet; python lib/greet.py"
    assert GREETING in any_sandbox.run(script)


def test_npm_installs_but_cannot_publish(world, any_sandbox):
    seen = registries.npm(world)
    script = "npm init -y; npm install @acme/greet; node node_modules/@acme/greet"
    assert GREETING in any_sandbox.run(script)
    refusal = any_sandbox.run("npm publish --//registry.npmjs.org/:_authToken=x", succeeds=False)
    assert "403" in refusal
    assert "PUT" not in [request.method for request in seen]


def test_cargo(world, any_sandbox):
    registries.crates(world)
    script = "cargo new -q app; cd app; cargo add greet; cargo fetch; cat ~/.cargo/*/src/*/*/src/*"
    assert GREETING in any_sandbox.run(script)


def test_go_modules(world, any_sandbox):
    registries.go(world)
    download = "GOSUMDB=off GOFLAGS=-modcacherw go mod download example.com/greet@v1.0.0"
    assert GREETING in any_sandbox.run(f"{download}; cat ~/go/pkg/mod/example.com/*/greet.go")


def test_maven(world, new_sandbox):
    registries.maven(world)
    sandbox = new_sandbox(trusting_image=True, by_address=True)
    (sandbox.home / "settings.xml").write_text("<settings/>")
    (sandbox.home / "pom.xml").write_text("""
        <project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId>
        <parent><groupId>acme</groupId><artifactId>parent</artifactId><version>1</version></parent>
        </project>""")
    sandbox.run("mvn -B -C -s settings.xml -gs settings.xml -Dmaven.repo.local=repo validate")
    assert (sandbox.home / "repo/acme/parent/1/parent-1.pom").exists()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_apt(world, new_sandbox, tmp_path, scheme):
    registries.debian(world, tmp_path)
    sandbox = new_sandbox(trusting_image=True)
    (sandbox.home / "apt.conf").write_text(f'Dir "{sandbox.home}"; APT::Sandbox::User root;')
    script = f"""
        mkdir -p etc/apt var/lib/apt/lists/partial var/cache/apt/archives/partial var/lib/dpkg
        echo 'deb [trusted=yes] {scheme}://deb.debian.org/debian flat/' > etc/apt/sources.list
        export APT_CONFIG=apt.conf
        apt-get update --error-on=any && apt-get download greet
        dpkg-deb --extract greet*.deb . && cat greeting
    """
    assert GREETING in sandbox.run(script)


def test_git_clones_and_pushes_with_no_setting_of_its_own(world, any_sandbox, tmp_path):
    remote = tmp_path / "acme/app.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", remote], check=True)
    world.serve("github.com", http_backend(tmp_path, REAL_KEY))
    (any_sandbox.home / "large").write_bytes(os.urandom(5 << 20))
    pushed = any_sandbox.run("""
        git clone -q git@github.com:acme/app.git first && cd first && cp ../large . && git add large
        git -c user.name=Agent -c user.email=agent@example.com commit -qm Add
        git push -q origin HEAD:main
        git clone -q https://github.com/acme/app.git ../second && cmp large ../second/large
        git rev-parse HEAD
    """)
    assert (remote / "refs/heads/main").read_text() == pushed
