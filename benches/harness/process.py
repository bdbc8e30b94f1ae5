"""Child processes, and what they cost."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self


class WrongResultError(Exception):
    """Something other than the work was done, so its time means nothing."""


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongResultError(f"{what}: expected {wanted!r:.300}, got {got!r:.300}")


def wait_until(what: str, condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise WrongResultError(f"waited {seconds:g} s for {what}")
        time.sleep(0.01)


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    done = subprocess.run(
        command, input=stdin, cwd=cwd, text=True, capture_output=True, check=False
    )
    if done.returncode:
        raise WrongResultError(f"{command[0]} exited with {done.returncode}: {done.stderr}")
    return done.stdout


class Process:
    """A server that runs in `folder`, and writes its output there. It inherits `keep`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        folder: Path,
        cpu: int | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self.folder = folder
        pinned = [] if cpu is None else ["taskset", "--cpu-list", str(cpu)]
        with (folder / "access.log").open("ab") as out, (folder / "stderr").open("ab") as errors:
            self.child = subprocess.Popen(
                [*pinned, *command],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                pass_fds=keep,
            )
        self.pid = self.child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.wait()

    def check_alive(self) -> None:
        if self.child.poll() is not None:
            errors = (self.folder / "stderr").read_text()[-3000:]
            raise WrongResultError(
                f"{self.folder.name} exited with {self.child.returncode}:\n{errors}"
            )

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        def met() -> object:
            self.check_alive()
            return condition()

        wait_until(f"{self.folder.name}: {what}", met)

    def wait_for_port(self, port: int) -> None:
        self.wait_until(f"port {port}", lambda: run("ss", "-Hltn", f"sport = {port}"))

    def cpu_seconds(self) -> float:
        """User and kernel time of all its threads, from the clock of clock_getcpuclockid(3)."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def resident_kib(self) -> int:
        rollup = Path(f"/proc/{self.pid}/smaps_rollup").read_text()
        return int(rollup.partition("Rss:")[2].split()[0])

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))
