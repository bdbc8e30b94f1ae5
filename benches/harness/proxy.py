"""What every measured proxy can do, and the check that it does the same job as the others."""

import http.client
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from .lab import HOST, LARGE, ORIGIN, PLACEHOLDER, SANDBOX, SMALL, Lab
from .process import Process, expect

AUTHORIZATION = {"authorization": f"Bearer {PLACEHOLDER}"}


class Proxy(Process):
    port: int
    # The CA behind the certificates that it shows the sandbox.
    trust: Path
    # Where it takes a call to the model.
    messages_path = "/v1/messages"

    def __init__(self, lab: Lab, command: Sequence[str | Path], folder: Path) -> None:
        super().__init__(command, folder, lab.proxy_cpu)
        self.lab = lab

    def take_traffic(self) -> None:
        self.check_alive()
        self.lab.redirect(self.port)

    @contextmanager
    def recording(self, records: int) -> Iterator[None]:
        """Surrounds work that leaves so many records. Only Postern's are counted."""
        del records
        yield

    @contextmanager
    def metering(self) -> Iterator[None]:
        """Surrounds model streams. Only Postern meters them."""
        yield

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.trust)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols(["http/1.1"])
        return context

    def dial(self, source: str = SANDBOX, host: str = HOST) -> ssl.SSLSocket:
        plain = self.lab.socket(source)
        plain.connect((ORIGIN, 443))
        return self.tls.wrap_socket(plain, server_hostname=host)

    def connect(self, source: str = SANDBOX, host: str = HOST) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(host)
        connection.auto_open = False
        connection.sock = self.dial(source, host)
        return connection

    def verify(self) -> None:
        """The origin answers only to the real key, so a right answer also shows the swap."""
        self.take_traffic()
        with self.recording(2), closing(self.connect()) as connection:
            expect("the small answer", fetch(connection, "/small"), (200, SMALL))
            expect("the large answer is whole", fetch(connection, "/large") == (200, LARGE), True)
            status, _ = fetch(connection, "/small", {"host": "other.test"})
            expect(f"another host is refused ({status})", status >= 400, True)
        log = self.folder / "access.log"
        self.wait_until("a line in its log", lambda: b"/large" in log.read_bytes())


def fetch(
    connection: http.client.HTTPConnection,
    path: str,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
) -> tuple[int, bytes]:
    method = "GET" if body is None else "POST"
    connection.request(method, path, body, {**AUTHORIZATION, **(headers or {})})
    answer = connection.getresponse()
    return answer.status, answer.read()
