"""Everyday work on the clock, through Postern and without it, over a link with delay.

Each turn has a new client with an empty home folder, and a new Postern: its pool, its cache of
names and its cache of certificates are empty.
"""

import os
import random
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from . import corpus, link, registry, remote, website
from .browser import Browser
from .confined import TIMED, Developer
from .lab import MIB
from .postern import Postern
from .process import expect
from .table import Table, figure
from .turns import OTHER, POSTERN, Bench, paired_ratio

MOST = 1.05
DIRECT = "direct"
# Runs its arguments with the first as their /etc/resolv.conf.
RESOLVING = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'


class Client(Developer):
    """It trusts one CA alone, so a turn fails if it takes the other way."""

    def __init__(self, bench: Bench, trust: Path) -> None:
        super().__init__(bench)
        self.trust = trust
        (resolvers := self.home / "resolv.conf").write_text(f"nameserver {remote.RESOLVER}\n")
        self.env += [f"NODE_EXTRA_CA_CERTS={trust}", f"GIT_SSL_CAINFO={trust}"]
        self.env += ["GIT_CONFIG_NOSYSTEM=1", "npm_config_globalconfig=/dev/null"]
        self.env += ["npm_config_fetch_retries=0", f"TMPDIR={self.home}"]
        self.env += ["unshare", "--mount", "sh", "-c", RESOLVING, str(resolvers)]

    def time_ms(self, *command: str) -> float:
        return int(self.run(self.home, "bash", "-c", TIMED, "bash", *command)) / 1000


# Does the work once, checks it, and gives its milliseconds.
Work = Callable[[Client], float]


def npm_install(_: Bench, served: Path) -> Work:
    manifest = registry.build(served)

    def work(client: Client) -> float:
        (client.home / "package.json").write_text(manifest)
        took = client.time_ms("npm", "install", f"--registry=https://{registry.HOST}")
        installed = {path.parts[-3] for path in client.home.glob("node_modules/*/lib/0.js")}
        expect("missing packages", set(registry.PACKAGES) - installed, set())
        return took

    return work


def git_clone(bench: Bench, served: Path) -> Work:
    author, chance, host = Developer(bench), random.Random(7), f"git.{remote.DOMAIN}"
    project, sources = author.project("project"), list(corpus.source().items())
    for commit in range(20):
        for path, text in sources if commit == 0 else chance.sample(sources, 30):
            (project / path).parent.mkdir(parents=True, exist_ok=True)
            (project / path).write_text(text + corpus.excerpt(corpus.source(), chance, 2000))
        (project / f"picture{commit}.png").write_bytes(chance.randbytes(MIB // 5))
        author.run(project, "sh", "-ec", f"git add -A; git commit -qm 'Step {commit}'")
    author.run(project, "git", "gc", "-q")
    author.run(project, "git", "clone", "-q", "--bare", ".", f"{served}/{host}/project.git")
    head = author.run(project, "git", "rev-parse", "HEAD")

    def work(client: Client) -> float:
        took = client.time_ms("git", "clone", "-q", f"https://{host}/project.git")
        expect("the commit", client.run(client.home / "project", "git", "rev-parse", "HEAD"), head)
        return took

    return work


def page_load(_: Bench, served: Path) -> Work:
    website.build(served)

    def work(client: Client) -> float:
        client.run(client.home, f"{corpus.ROOT}/certs/trust.sh", str(client.trust), "chromium")
        with Browser(client.env) as browser:
            # The browser's own start is not part of the load.
            time.sleep(0.5)
            took = browser.load_ms(website.URL)
            expect("resources loaded", browser.number(website.LOADED), website.RESOURCES)
        return took

    return work


@dataclass(frozen=True)
class Task:
    title: str
    # Puts its files in the folder that is served.
    prepare: Callable[[Bench, Path], Work]
    requests: int
    most_rounds: int


TASKS = {
    "npm-install": Task(
        f"`npm install` of {len(registry.PACKAGES)} packages, with no lockfile",
        npm_install,
        requests=2 * len(registry.PACKAGES),
        most_rounds=3,
    ),
    "git-clone": Task("`git clone` of about 6 MB", git_clone, requests=3, most_rounds=11),
    "page-load": Task(
        f"A page in Chromium, with {website.RESOURCES} resources",
        page_load,
        requests=1 + website.RESOURCES,
        most_rounds=7,
    ),
}


def as_client(bench: Bench, work: Work, trust: Path) -> float:
    client = Client(bench, trust)
    with bench.lab.inside():
        took = work(client)
    shutil.rmtree(client.home, ignore_errors=True)
    return took


def direct(bench: Bench, work: Work) -> float:
    bench.lab.redirect(None)
    return as_client(bench, work, bench.lab.scratch / "ca.crt")


def proxied(bench: Bench, work: Work, binary: Path, requests: int) -> float:
    with Postern(
        bench.lab,
        binary,
        runner=["taskset", "--cpu-list", ",".join(map(str, os.sched_getaffinity(0)))],
        more_config=f'resolvers = ["{remote.RESOLVER}:53"]\n',
        template="clock.toml",
    ) as postern:
        postern.take_traffic()
        with postern.recording(requests):
            return as_client(bench, work, postern.trust)


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    title = f"On the clock, over a round trip of {link.ROUND_TRIP * 1000:.0f} ms (ms)"
    table = Table(title, "Work", "Direct", "Through Postern", "Ratio", "Target")
    with bench.lab.all_cores(), remote.serving(bench.lab) as served:
        for task in (TASKS[name] for name in chosen):
            work = task.prepare(bench, served)
            turns = {
                build: partial(proxied, bench, work, binary, task.requests)
                for build, binary in bench.options.binaries.items()
            }
            # Last, so that it is not the one to bring the client's files into the page cache.
            turns[DIRECT] = partial(direct, bench, work)
            samples = bench.alternate(turns, most_rounds=bench.most_rounds(task.most_rounds))
            ours, alone = samples[POSTERN], samples[DIRECT]
            cell = figure(median(ours))
            if OTHER in samples:
                cell += f" ({bench.ratio(ours, samples[OTHER])})"
            verdict = f"{MOST}: {table.verdict(met=paired_ratio(ours, alone) <= MOST)}"
            table.row(task.title, median(alone), cell, bench.ratio(ours, alone), verdict)
    return table.missed
