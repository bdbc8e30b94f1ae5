"""`postern run` on the clock: its start, and everyday work inside it against the same outside."""

import json
import os
import time
from collections.abc import Collection, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

from .lab import KEY
from .process import expect, run
from .registry import tarball
from .table import Row, Table, figure
from .turns import POSTERN, Bench, paired_ratio

START_MS = 60
SLOWDOWN = 1.1
SOURCE_FOLDERS, FILES_IN_EACH = 2_000, 25
PACKAGES, UNITS = 200, 60
# Prints the microseconds that its arguments take, so that the start of the run is not counted.
TIMED = 'start=${EPOCHREALTIME/[.,]}; "$@" >&2 || exit; echo $((${EPOCHREALTIME/[.,]} - start))'


class Developer:
    """A throwaway home folder, with projects in it."""

    def __init__(self, bench: Bench) -> None:
        self.home = bench.lab.folder("home")
        self.postern = str(bench.options.binaries[POSTERN])
        variables = {"HOME": self.home, "PATH": os.environ["PATH"], "POSTERN_PRICES": "off"}
        self.env = ["env", "-i", f"ANTHROPIC_API_KEY={KEY}"]
        self.env += [f"{name}={value}" for name, value in variables.items()]
        (self.home / ".gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.com\n")
        (self.home / ".npmrc").write_text("audit=false\nfund=false\nupdate-notifier=false\n")
        (self.home / ".bashrc").write_text("export EDITOR=vi\n")

    def project(self, name: str) -> Path:
        (folder := self.home / name).mkdir(exist_ok=True)
        self.run(folder, "git", "init", "-q")
        return folder

    def run(self, folder: Path, *command: str) -> str:
        return run(*self.env, *command, cwd=folder)

    def start_ms(self, folder: Path, *flags: str) -> float:
        start = time.monotonic()
        self.run(folder, self.postern, "run", *flags, "--", "true")
        return (time.monotonic() - start) * 1000


def fill(folder: Path, folders: int, files_in_each: int) -> None:
    for number in range(folders):
        (inner := folder / f"part{number % 50}/folder{number}").mkdir(parents=True)
        # Links take no inodes or blocks, and are as much work to list.
        (first := inner / "file0").write_text(f"{number}\n")
        for name in range(1, files_in_each):
            os.link(first, inner / f"file{name}")


@cache
def large_project(bench: Bench) -> tuple[Developer, Path]:
    developer = Developer(bench)
    folder = developer.project("large")
    fill(folder / "src", SOURCE_FOLDERS, FILES_IN_EACH)
    developer.run(folder, "sh", "-ec", "git add -A; git -c gc.auto=0 commit -qm First; git gc -q")
    return developer, folder


def start_row(bench: Bench, title: str, developer: Developer, folder: Path, *flags: str) -> Row:
    turn = partial(developer.start_ms, folder, *flags)
    turn()
    took = median(bench.alternate({title: turn})[title])
    return f"`postern run -- true`{title}", f"{figure(took)} ms", f"{START_MS} ms", took < START_MS


def start(bench: Bench) -> Iterator[Row]:
    developer = Developer(bench)
    folder = developer.project("small")
    yield start_row(bench, "", developer, folder)
    flags = ["--service", "anthropic", "--allow", "@npm", "--budget", "5"]
    yield start_row(bench, ", with a service and a budget", developer, folder, *flags)


def full_home(bench: Bench) -> Iterator[Row]:
    developer = Developer(bench)
    for name in ("Documents", ".nvm"):
        fill(developer.home / name, 1_000, 500)
    title = ", with a million files in the home folder"
    yield start_row(bench, title, developer, developer.project("small"))


def large_start(bench: Bench) -> Iterator[Row]:
    title = f", in a project of {SOURCE_FOLDERS * FILES_IN_EACH:,} files"
    # Each folder is listed before the command starts, so this grows with the project.
    yield *start_row(bench, title, *large_project(bench))[:2], "", True


def compare(bench: Bench, title: str, command: str, *, first: str = "true") -> Row:
    developer, folder = large_project(bench)

    def turn(*wrapper: str) -> float:
        developer.run(folder, "sh", "-ec", first)
        timed = ["bash", "-c", TIMED, "bash", *command.split()]
        return int(developer.run(folder, *wrapper, *timed)) / 1000

    turns = {"inside": partial(turn, developer.postern, "run", "--"), "outside": partial(turn)}
    for warm_up in turns.values():
        warm_up()
    inside, outside = bench.alternate(turns).values()
    ratio = paired_ratio(inside, outside)
    found = f"{ratio:.2f} times its {figure(median(outside))} ms outside"
    return title, found, f"{SLOWDOWN}", ratio <= SLOWDOWN


def git_status(bench: Bench) -> Iterator[Row]:
    yield compare(bench, "`git status` in that project", "git status --short")


def npm_install(bench: Bench) -> Iterator[Row]:
    _, folder = large_project(bench)
    (folder / "packages").mkdir()
    names = [f"package{number}" for number in range(PACKAGES)]
    for name in names:
        members = {f"lib/{number}.js": f"exports.{name} = {number}\n" * 50 for number in range(25)}
        members["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
        (folder / f"packages/{name}.tgz").write_bytes(tarball(members))
    wanted = {name: f"file:packages/{name}.tgz" for name in names}
    (folder / "package.json").write_text(json.dumps({"dependencies": wanted}))
    title = f"`npm install` of {PACKAGES} packages from disk"
    yield compare(bench, title, "npm install --offline", first="rm -rf node_modules")
    expect("installed packages", len(list(folder.glob("node_modules/package*"))), PACKAGES)


def build(bench: Bench) -> Iterator[Row]:
    _, folder = large_project(bench)
    (folder / "c").mkdir()
    for number in range(UNITS):
        source = f'#include <stdio.h>\n#include <stdlib.h>\nvoid f{number}(void) {{ puts("a"); }}\n'
        (folder / f"c/unit{number}.c").write_text(source)
    (folder / "c/Makefile").write_text("all: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    yield compare(bench, f"`make` of {UNITS} C files", "make -sC c", first="rm -f c/*.o")
    expect("objects", len(list(folder.glob("c/*.o"))), UNITS)


TARGETS = {
    "run-start": start,
    "run-home": full_home,
    "run-project": large_start,
    "run-git": git_status,
    "run-npm": npm_install,
    "run-build": build,
}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    table = Table("`postern run`", "Work", "On the clock", "Target")
    with bench.lab.all_cores():
        return table.against_targets(row for name in chosen for row in TARGETS[name](bench))
