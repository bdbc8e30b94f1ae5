"""Postern with tracing or capture on, and the checks that nothing is left out."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .lab import Lab
from .postern import Postern
from .process import expect


class Traced(Postern):
    def __init__(self, lab: Lab, binary: Path) -> None:
        self.collector = lab.stack.enter_context(Collector())
        threading.Thread(target=self.collector.serve_forever, daemon=True).start()
        lab.stack.callback(self.collector.shutdown)
        runner = [
            "env",
            f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{self.collector.server_port}",
            "OTEL_BSP_MAX_QUEUE_SIZE=262144",
            # A turn waits for its last batch.
            "OTEL_BSP_SCHEDULE_DELAY=100",
        ]
        super().__init__(lab, binary, runner=runner)

    @contextmanager
    def recording(self, records: int) -> Iterator[None]:
        wanted = self.collector.spans + records
        with super().recording(records):
            yield
        self.wait_until(f"{records} spans", lambda: self.collector.spans >= wanted)
        expect("spans", self.collector.spans, wanted)


class Capturing(Postern):
    def __init__(self, lab: Lab, binary: Path) -> None:
        limits = '[captures]\nmax_session_size = "16 GiB"\nmax_size = "16 GiB"\n'
        super().__init__(lab, binary, more_config=limits)
        self.admin("PATCH", f"/v1/sessions/{self.session['id']}", {"capture": True})

    @contextmanager
    def recording(self, records: int) -> Iterator[None]:
        wanted = self._captures() + records
        with super().recording(records):
            yield

        def all_counted() -> bool:
            # Each scrape adds to the time that is measured, so there are few.
            time.sleep(0.15)
            return self._captures() >= wanted

        self.wait_until(f"{records} captures", all_counted)
        expect("captures stored", self._captures('result="stored"'), wanted)

    def _captures(self, label: str = "") -> int:
        return self.metric("postern_captures_total", label)


class Collector(ThreadingHTTPServer):
    """Counts the spans that it is sent over OTLP."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Export)
        self.spans = 0


class Export(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        request = memoryview(self.rfile.read(int(self.headers["content-length"])))
        for resource in fields(request, 1):
            for scope in fields(resource, 2):
                self.server.spans += sum(1 for _ in fields(scope, 2))
        self.send_response_only(200)
        self.send_header("content-length", "0")
        self.end_headers()


def fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The values of one field, in a protobuf message that holds only messages and strings."""
    while message:
        tag, message = varint(message)
        length, message = varint(message)
        if tag >> 3 == number:
            yield message[:length]
        message = message[length:]


def varint(data: memoryview) -> tuple[int, memoryview]:
    size = next(at for at, byte in enumerate(data, 1) if byte < 128)
    return sum((byte & 127) << 7 * at for at, byte in enumerate(data[:size])), data[size:]
