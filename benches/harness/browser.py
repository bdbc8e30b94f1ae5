"""Headless Chromium, driven over the DevTools protocol on a pipe."""

import json
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from typing import Self

from .postern import Json
from .process import WrongResultError, expect

# The harness is root in its namespaces, where Chromium will not start with its own sandbox.
CHROMIUM = """chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --remote-debugging-pipe"""
ON_PIPES = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]


class Browser:
    """Starts under the command `runner`, with one empty tab."""

    def __init__(self, runner: Sequence[str]) -> None:
        self.child = subprocess.Popen(
            [*runner, *ON_PIPES, *CHROMIUM.split(), "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.child.stdin and self.child.stdout
        self._to, self._from = self.child.stdin.fileno(), self.child.stdout.fileno()
        self._unread = b""
        self._tab: Json = {}
        tab = self._call("Target.createTarget", url="about:blank")
        self._tab = self._call("Target.attachToTarget", flatten=True, **tab)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self.child.pid, signal.SIGKILL)
        self.child.communicate()

    def load_ms(self, url: str) -> float:
        """From the start of the navigation to the load event, by the page's own clock."""
        failure = self._call("Page.navigate", url=url).get("errorText")
        expect(f"the failure of {url}", failure, None)
        return self.number("""new Promise(done => {
            const report = () => done(performance.getEntriesByType("navigation")[0].loadEventStart);
            document.readyState == "complete" ? report() : addEventListener("load", report);
        })""")

    def number(self, expression: str) -> float:
        result = self._call("Runtime.evaluate", expression=expression, awaitPromise=True)["result"]
        expect(f"the type of {result}", result["type"], "number")
        return float(result["value"])

    def _call(self, method: str, **params: object) -> Json:
        message = {"id": 1, "method": method, "params": params} | self._tab
        os.write(self._to, json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._receive()):
            pass
        expect(f"the error of {method}", answer.get("error"), None)
        result: Json = answer["result"]
        return result

    def _receive(self) -> Json:
        while b"\0" not in self._unread:
            more = select.select([self._from], [], [], 60)[0] and os.read(self._from, 65536)
            if not more:
                raise WrongResultError("Chromium exited, or did not answer")
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message: Json = json.loads(text)
        return message
