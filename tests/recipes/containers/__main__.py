"""Runs in the machine that tests/recipes/docker has booted."""

import json
import sys

import checks
import compose
import machine
from common import sh
from engine import LABEL, Engine

STARTS = 15


def check(engine):
    if engine.name == "docker":
        checks.no_network_is_made_while_dockers_resolver_would_leak(engine)
    engine.follow_the_manual()
    engine.choose_subnet()
    for each in checks.ALL:
        engine.remove_containers()
        each(engine)
        print(f"ok: {engine.name}: {each.__name__}")
    engine.reset()


def first_requests(engine):
    """For each new container, the seconds of its first request and of its second."""
    engine.follow_the_manual()
    job = f'{machine.JOB} -w ",%{{time_total}}\\n"'
    run = f"run --rm --network sandboxes {LABEL} {engine.flags} agent sh -c '{job}; {job}'"
    starts = [[line.split(",") for line in engine(run).splitlines()] for _ in range(STARTS)]
    assert {body for start in starts for body, _ in start} == {"the real key"}, starts
    engine.reset()
    return [[float(seconds) for _, seconds in start] for start in starts]


def main(parts):
    machine.prepare()
    if parts == ["time"]:
        print(json.dumps({name: first_requests(Engine(name)) for name in ("docker", "podman")}))
        return
    for part in parts:
        if part == "compose":
            compose.check()
            print("ok: compose")
        else:
            check(Engine(part))


try:
    main(sys.argv[1:] or ["docker", "podman", "compose"])
except AssertionError:
    log = "journalctl --no-pager -n 15 -o cat -u postern -u postern-firewall; postern doctor"
    print(sh(log, check=False), file=sys.stderr)
    raise
